//! Serves `/metrics`, `/healthz` and `/readyz`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
};

use axum::{
    Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};

use crate::{Error, connections, health::Health, thread::Thread};

/// A socket that is bound and not yet served.
pub(crate) struct Server {
    listener: TcpListener,
    pub address: SocketAddr,
}

impl Server {
    pub fn bind(address: &str) -> Result<Self, Error> {
        let bind = || {
            let listener = TcpListener::bind(&*candidates(address)?)?;
            listener.set_nonblocking(true)?;
            Ok(Self { address: listener.local_addr()?, listener })
        };
        bind().map_err(|cause| Error::Listen { address: address.to_owned(), cause })
    }

    pub fn serve(self, registry: Registry, health: Arc<Health>) -> Result<Thread<()>, Error> {
        let Self { listener, address } = self;
        let registry = Arc::new(registry);
        let live = health.clone();
        let routes = Router::new()
            .route("/metrics", get(async move || scrape(&registry)))
            .route("/healthz", get(async move || verdict(live.fatal_faults())))
            .route("/readyz", get(async move || verdict(health.obstacles())));
        tracing::info!("serving /metrics, /healthz and /readyz on {address}");
        Thread::spawn("remuda-http", async move |stop| {
            let listener = tokio::net::TcpListener::from_std(listener)
                .map_err(|cause| Error::Listen { address: address.to_string(), cause })?;
            tokio::select! {
                _ = stop => Ok(()),
                never = connections::serve(listener, routes) => match never {},
            }
        })
    }
}

/// The first of these that can be bound is used. On Linux the IPv6 wildcard takes IPv4 connections too.
fn candidates(address: &str) -> io::Result<Vec<SocketAddr>> {
    match address.strip_prefix(':').and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]),
        None => match address.to_socket_addrs() {
            Ok(found) => Ok(found.collect()),
            Err(error) => Err(io::Error::new(error.kind(), format!("{error}; write HOST:PORT or :PORT"))),
        },
    }
}

fn scrape(registry: &Registry) -> Response {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, registry) {
        Ok(()) => ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(_) => {
            (StatusCode::INTERNAL_SERVER_ERROR, "a collector failed to encode its metrics\n").into_response()
        }
    }
}

fn verdict(faults: Vec<String>) -> (StatusCode, String) {
    match faults.is_empty() {
        true => (StatusCode::OK, "ok\n".to_owned()),
        false => (StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_means_every_interface() {
        let shown =
            |address| candidates(address).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(shown(":8080"), ["[::]:8080", "0.0.0.0:8080"]);
        assert_eq!(shown("[::1]:80"), ["[::1]:80"]);
        assert!(candidates("8080").unwrap_err().to_string().contains("HOST:PORT"));
    }
}
