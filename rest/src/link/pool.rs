//! The HTTP/2 connections to one server: as few as its limit of streams allows.
//!
//! hyper's pool keeps only one, on which a request would wait for ever behind as many watches as the server takes.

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
    session::{Session, Slot, was_not_read},
};
use crate::{connection::Incoming, describe_chain};

/// An attempt to connect that has taken this long no longer keeps another from starting.
const SLOW_DIAL: Duration = Duration::from_secs(5);
/// How often a request is sent that the server turns away unread.
const MOST_OFFERS: u32 = 5;

pub(super) struct Pool {
    connector: Connector,
    server: Uri,
    runtime: Handle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Oldest first, so that the newer ones fall idle and are closed by the server.
    sessions: Vec<Arc<Session>>,
    /// The latest attempt to connect, and when it began.
    dial: Option<(Instant, Dial)>,
    lacks_http2: bool,
}

/// Holds a result once it has ended.
type Dial = watch::Receiver<Option<Result<(), String>>>;

impl Pool {
    pub fn new(connector: Connector, server: Uri, runtime: Handle) -> Self {
        Self { connector, server, runtime, state: Mutex::default() }
    }

    /// `None` if the server does not speak HTTP/2.
    pub async fn send(
        self: &Arc<Self>,
        head: &Parts,
        body: Bytes,
    ) -> Result<Option<Response<Incoming>>, BoxError> {
        let mut offers = 1;
        loop {
            let Some(slot) = self.slot().await? else { return Ok(None) };
            match slot.send(head, body.clone()).await {
                Err(error) if was_not_read(&error) && offers < MOST_OFFERS => offers += 1,
                answer => return Ok(Some(answer?)),
            }
        }
    }

    async fn slot(self: &Arc<Self>) -> Result<Option<Slot>, String> {
        loop {
            let mut dial = {
                let mut state = self.state.lock();
                state.sessions.retain(|session| !session.is_retired());
                let slot = state.sessions.iter().find_map(Session::slot);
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

    fn dial(self: &Arc<Self>) -> Dial {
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

async fn connect(opening: Opening, pool: Weak<Pool>) -> Result<(), BoxError> {
    let stream = opening.await?;
    let session = match stream.connected().is_negotiated_h2() {
        true => Some(Session::begin(TokioIo::new(stream)).await?),
        false => None,
    };
    if let Some(pool) = pool.upgrade() {
        let mut state = pool.state.lock();
        state.lacks_http2 |= session.is_none();
        state.sessions.extend(session);
    }
    Ok(())
}
