//! A pool of HTTP/2 connections to one server. It opens another only when those that it has are at the server's limit
//! of streams.
//!
//! hyper's pool keeps only one connection, so once watches had taken all of its streams, a request would wait for ever.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use http::{Response, Uri, request::Parts};
use hyper_util::{client::legacy::connect::Connection, rt::TokioIo};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch, time::Instant};
use tower::BoxError;

use super::{
    dial::{self, Connector, Opening},
    http2::{Http2Connection, StreamSlot, was_not_read},
};
use crate::{describe_chain, transport::ResponseBody};

/// If an attempt to connect has taken this long, a second one may start beside it.
const SLOW_DIAL: Duration = Duration::from_secs(5);
/// How often a request is sent if the server keeps turning it away without processing it.
const MOST_ATTEMPTS: u32 = 5;

pub(super) struct Http2Pool {
    connector: Connector,
    server: Uri,
    runtime: Handle,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    /// Oldest first. Requests prefer the oldest, so that the newer ones fall idle and are closed by the server.
    connections: Vec<Arc<Http2Connection>>,
    /// The latest attempt to connect, and when it began.
    dial: Option<(Instant, DialResult)>,
    lacks_http2: bool,
}

/// `None` until the attempt has ended.
type DialResult = watch::Receiver<Option<Result<(), String>>>;

impl Http2Pool {
    pub fn new(connector: Connector, server: Uri, runtime: Handle) -> Self {
        Self { connector, server, runtime, state: Mutex::default() }
    }

    /// `None` if the server does not speak HTTP/2.
    pub async fn send(
        self: &Arc<Self>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Option<Response<ResponseBody>>, BoxError> {
        let mut attempts = 1;
        loop {
            let Some(slot) = self.slot().await? else { return Ok(None) };
            match slot.send(head, body.clone()).await {
                Err(error) if was_not_read(&error) && attempts < MOST_ATTEMPTS => attempts += 1,
                response => return Ok(Some(response?)),
            }
        }
    }

    /// Reserves a stream, and connects first if none is free. `None` if the server does not speak HTTP/2.
    async fn slot(self: &Arc<Self>) -> Result<Option<StreamSlot>, String> {
        loop {
            let mut dial = {
                let mut state = self.state.lock();
                state.connections.retain(|connection| !connection.is_retired());
                let slot = state.connections.iter().find_map(Http2Connection::slot);
                if slot.is_some() || state.lacks_http2 {
                    return Ok(slot);
                }
                let under_way = state
                    .dial
                    .take()
                    .filter(|(began, dial)| dial.borrow().is_none() && began.elapsed() < SLOW_DIAL);
                state.dial.insert(under_way.unwrap_or_else(|| (Instant::now(), self.dial()))).1.clone()
            };
            let ended = dial.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
            ended.unwrap_or_else(|| Err("the runtime that made the client has shut down".to_owned()))?;
        }
    }

    fn dial(self: &Arc<Self>) -> DialResult {
        let (report, dial) = watch::channel(None);
        let connecting = connect(dial::open(&self.connector, &self.server), Arc::downgrade(self));
        self.runtime.spawn(async move {
            tokio::select! {
                () = report.closed() => {}
                ended = connecting => drop(report.send(Some(ended.map_err(|error| describe_chain(&*error))))),
            }
        });
        dial
    }
}

async fn connect(opening: Opening, pool: Weak<Http2Pool>) -> Result<(), BoxError> {
    let stream = opening.await?;
    let connection = match stream.connected().is_negotiated_h2() {
        true => Some(Http2Connection::handshake(TokioIo::new(stream)).await?),
        false => None,
    };
    if let Some(pool) = pool.upgrade() {
        let mut state = pool.state.lock();
        state.lacks_http2 |= connection.is_none();
        state.connections.extend(connection);
    }
    Ok(())
}
