//! Accepts HTTP connections for the probes and the webhooks, and limits how many are open and how long each lasts.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::Router;
use futures::future::join_all;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::yield_now,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::Error;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// How long to wait for a request's headers. The wait starts at the last response, so this is also the idle
    /// timeout.
    pub headers: Duration,
    /// A connection accepts requests for this long, and its client then has the same time to read the last response.
    pub lifetime: Duration,
}

/// Binds `HOST:PORT`, or `:PORT` for every interface.
pub fn bind(address: &str) -> Result<std::net::TcpListener, Error> {
    let bind = || {
        let listener = std::net::TcpListener::bind(&*candidates(address)?)?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    };
    bind().map_err(|cause| Error::Listen { address: address.to_owned(), cause })
}

/// The addresses to try, in order. On Linux, the IPv6 wildcard accepts IPv4 connections too.
fn candidates(address: &str) -> io::Result<Vec<SocketAddr>> {
    match address.strip_prefix(':').and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]),
        None => match address.to_socket_addrs() {
            Ok(found) => Ok(found.collect()),
            Err(error) => Err(io::Error::new(error.kind(), format!("{error}; write HOST:PORT or :PORT"))),
        },
    }
}

struct Connection {
    task: AbortOnDropHandle<()>,
    is_in_handshake: Arc<AtomicBool>,
}

/// The open connections of one listener. Dropping this value closes them.
pub struct Connections {
    limits: Limits,
    open: VecDeque<Connection>,
    closing: CancellationToken,
}

impl Connections {
    pub fn new(limits: Limits) -> Self {
        Self { limits, open: VecDeque::new(), closing: CancellationToken::new() }
    }

    /// Accepts connections for ever. `open` runs in each connection's own task, so a slow handshake holds up no other
    /// connection.
    ///
    /// At the limit, the oldest connection is closed. If the newest had to wait instead, idle connections would keep
    /// probes out.
    pub async fn serve<Stream, Fut>(
        &mut self,
        listener: TcpListener,
        open: impl FnOnce(TcpStream) -> Fut + Clone,
    ) -> Infallible
    where
        Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Fut: Future<Output = Option<(Stream, Router)>> + Send + 'static,
    {
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            self.open.retain(|connection| !connection.task.is_finished());
            if self.open.len() == self.limits.connections
                && let Some(oldest) = self.open.remove(self.next_to_close())
            {
                oldest.task.abort();
                // The socket is closed only once the task has ended.
                drop(oldest.task.await);
            }
            let opening = open.clone()(stream);
            let limits = self.limits;
            let closing = self.closing.child_token();
            let is_in_handshake = Arc::new(AtomicBool::new(true));
            let flag = is_in_handshake.clone();
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                if let Some((stream, routes)) = closing.run_until_cancelled(opening).await.flatten() {
                    flag.store(false, Ordering::Relaxed);
                    answer(stream, routes, limits, closing).await;
                }
            }));
            self.open.push_back(Connection { task, is_in_handshake });
            // Yielding lets a request that has arrived be answered before a burst of connections can make it the
            // oldest.
            yield_now().await;
        }
    }

    /// If most connections are in their handshake, the oldest of those is closed, so that a flood interrupts no
    /// request.
    fn next_to_close(&self) -> usize {
        let is_in_handshake = |connection: &Connection| connection.is_in_handshake.load(Ordering::Relaxed);
        let is_flooded = self.open.iter().filter(|one| is_in_handshake(one)).count() > self.open.len() / 2;
        self.open.iter().position(is_in_handshake).filter(|_| is_flooded).unwrap_or(0)
    }

    /// Closes the idle connections, and waits until the others have sent their responses.
    pub async fn drain(self) {
        self.closing.cancel();
        join_all(self.open.into_iter().map(|connection| connection.task)).await;
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    limits: Limits,
    closing: CancellationToken,
) {
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(limits.headers)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = sleep(limits.lifetime) => {}
        () = closing.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    drop(timeout(limits.lifetime, connection).await);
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
