//! Accepts HTTP connections, and bounds how many there are and how long each lasts.

use std::{collections::VecDeque, convert::Infallible, pin::pin, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

const MOST_CONNECTIONS: usize = 64;
/// The wait for a request's headers. It starts at the last answer, so it is the idle timeout too.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection takes requests for this long, and then has as long again to read its last answer.
const LIFETIME: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// At the limit the oldest connection is closed. If the newest had to wait, idle ones would keep probes out.
pub(crate) async fn serve(listener: TcpListener, routes: Router) -> Infallible {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            // Its socket is closed only once the task has ended.
            drop(oldest.await);
        }
        open.push_back(tokio::spawn(answer(stream, routes.clone())));
        // A request that has arrived is answered before a burst of connections can make it the oldest.
        yield_now().await;
    }
}

async fn answer(stream: TcpStream, routes: Router) {
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    if timeout(LIFETIME, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        drop(timeout(LIFETIME, connection).await);
    }
}
