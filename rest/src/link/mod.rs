//! The way from a request to the server: kube's credentials and headers, over connections of our own.
//!
//! kube's client speaks only HTTP/1.1, in which each watch takes a connection.

mod certificate;
mod dial;
mod lanes;
mod paced;
mod pool;
mod session;

use std::{error::Error, sync::Arc};

use http::{Request, Response, header, uri::Scheme};
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Config,
    client::{Body, ConfigExt},
};
use tokio::runtime::Handle;
use tower::{BoxError, ServiceBuilder, service_fn};

use self::{dial::Connector, lanes::Lanes, pool::Pool};
use crate::{
    connection::{Bulky, Incoming, Link},
    describe_chain,
    refusal::CLOSED_UNUSED,
};

/// The most headers in an answer over HTTP/1.1, where hyper's default is 100. The API server sends a header for each
/// warning, and stops once they hold 4,096 characters. Over HTTP/2 the limit is 16 MiB, whatever their number.
const MOST_HEADERS: usize = 4200;

struct Routes {
    shared: Option<Arc<Pool>>,
    /// They write no full URL, which a forwarding proxy needs.
    lanes: Option<Arc<Lanes>>,
    /// HTTP/1.1, on which a request has a connection to itself.
    single: legacy::Client<Connector, Body>,
}

/// Runs the credential plugin, if there is one. The present runtime drives the shared connections.
/// Also returns when the client certificate expires.
pub(crate) fn build(mut config: Config) -> kube::Result<(Link, Option<Timestamp>)> {
    let credentials = config.auth_layer()?;
    let tls = dial::tls(&config)?;
    let (single, shared) = dial::connectors(&config, &tls)?;
    let runtime = Handle::try_current().map_err(|error| kube::Error::Service(error.into()))?;
    let forwarding_proxy = dial::forwarding_proxy(&config).cloned();
    if let Some(mut password) = forwarding_proxy.as_ref().and_then(dial::authorization) {
        password.set_sensitive(true);
        config.headers.push((header::PROXY_AUTHORIZATION, password));
    }
    let routes = Arc::new(Routes {
        shared: may_try_http2(&config)
            .then(|| Arc::new(Pool::new(shared, config.cluster_url.clone(), runtime))),
        lanes: forwarding_proxy.is_none().then(|| Lanes::new(single.clone())),
        single: legacy::Builder::new(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .http1_max_headers(MOST_HEADERS)
            .build(single),
    });
    let service = ServiceBuilder::new()
        .map_err(|error: BoxError| error.downcast().map_or_else(kube::Error::Service, |error| *error))
        .layer(config.base_uri_layer())
        .option_layer(credentials)
        .layer(config.extra_headers_layer()?)
        .service(service_fn(move |request| Box::pin(routes.clone().send(request))));
    Ok((Link::new(service), certificate::expiry(&tls)))
}

fn may_try_http2(config: &Config) -> bool {
    let server = &config.cluster_url;
    // Only TLS says whether the server speaks it, and it has no place for a user in the URL.
    server.scheme() == Some(&Scheme::HTTPS)
        && !server.authority().is_some_and(|authority| authority.as_str().contains('@'))
        // That bound is on a connection, and is meant for one request.
        && config.read_timeout.is_none()
        && std::env::var_os("DISABLE_HTTP2").is_none_or(|value| value.is_empty())
}

impl Routes {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (head, body) = request.into_parts();
        if let Some(lanes) = self.lanes.as_ref().filter(|_| head.extensions.get::<Bulky>().is_some()) {
            return lanes.get(&head).await;
        }
        // An upgrade, as for `exec`, needs HTTP/1.1.
        let may_share = !head.headers.contains_key(header::CONNECTION);
        if let Some(pool) = self.shared.as_ref().filter(|_| may_share)
            && let Some(whole) = body.try_clone()
            && let Some(answer) = pool.send(&head, whole.collect_bytes().await?).await?
        {
            return Ok(answer);
        }
        let answer = self.single.request(Request::from_parts(head, body)).await.map_err(mark_if_unsent)?;
        Ok(answer.map(|body| body.map_err(|error| kube::Error::Service(error.into())).boxed_unsync()))
    }
}

/// hyper cancels only a request of which it has written nothing, and reports that only for a new connection.
fn mark_if_unsent(error: legacy::Error) -> BoxError {
    match error.source().and_then(|cause| cause.downcast_ref::<hyper::Error>()) {
        Some(cause) if cause.is_canceled() || cause.is_closed() => {
            format!("{CLOSED_UNUSED}: {}", describe_chain(cause)).into()
        }
        _ => error.into(),
    }
}
