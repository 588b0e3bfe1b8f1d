//! One HTTP/2 connection, and the requests on it.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, Reason, RecvStream, client::SendRequest};
use http::{Request, Response, header, request::Parts};
use http_body::{Body, Frame};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::Notify,
    time::{Instant, timeout},
};
use tower::BoxError;

use crate::{
    connection::{Incoming, Pinged},
    refusal::CLOSED_UNUSED,
};

/// The time from one ping to the next, and for its answer.
const PING: Duration = Duration::from_secs(15);
/// What one answer may have on its way, or waiting to be read. So it is also how far it can get ahead of another.
const STREAM_WINDOW: u32 = 512 << 10;
/// So large that answers which nobody reads hold up no other.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// A request that is given up after this long with no word of any answer speaks against its connection.
const UNANSWERED: Duration = Duration::from_millis(250);

pub(super) struct Session {
    sender: SendRequest<Bytes>,
    streams: AtomicUsize,
    signs: Arc<Signs>,
}

/// What a session shares with the task that drives it.
#[derive(Default)]
struct Signs {
    /// It takes no new request, and closes after its last.
    retired: AtomicBool,
    /// It takes no new request until it has answered a ping.
    suspect: AtomicBool,
    ping_now: Notify,
    /// Counts the pieces of answers that have come.
    heard: AtomicUsize,
}

/// One of the streams that the server allows.
pub(super) struct Slot {
    session: Arc<Session>,
    /// Since when it waits for its answer, and what had been heard then.
    waiting_since: Option<(Instant, usize)>,
}

impl Session {
    /// Returns once the server has answered a ping, before which it has sent its limits.
    pub async fn begin(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Arc<Self>, BoxError> {
        let closed = |error: h2::Error| format!("{CLOSED_UNUSED}: {error}");
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false)
            // Events that cross the cancelling of their watch would count toward it.
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await
            .map_err(closed)?;
        let mut pings = connection.ping_pong().ok_or("the connection takes no pings")?;
        tokio::select! {
            biased;
            ended = &mut connection => return Err(ended.map_or_else(closed, |()| CLOSED_UNUSED.to_owned()).into()),
            answered = timeout(PING, pings.ping(Ping::opaque())) => answered.map_err(|_| "the server is silent")?.map_err(closed)?,
        };
        if sender.current_max_send_streams() == 0 {
            return Err("the server takes no requests".into());
        }
        let signs = Arc::<Signs>::default();
        let session = Arc::new(Self { sender, streams: AtomicUsize::new(0), signs: signs.clone() });
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = until_silent(pings, &signs) => tracing::warn!("dropping a silent connection to the API server"),
            }
            signs.retired.store(true, Relaxed);
        });
        Ok(session)
    }

    pub fn is_retired(&self) -> bool {
        self.signs.retired.load(Relaxed)
    }

    /// Only one caller at a time may ask.
    pub fn slot(self: &Arc<Self>) -> Option<Slot> {
        let has_room = self.streams.load(Relaxed) < self.sender.current_max_send_streams();
        (has_room && !self.signs.suspect.load(Relaxed)).then(|| {
            self.streams.fetch_add(1, Relaxed);
            Slot { session: self.clone(), waiting_since: None }
        })
    }
}

async fn until_silent(mut pings: PingPong, signs: &Signs) {
    loop {
        timeout(PING, signs.ping_now.notified()).await.ok();
        let mut heard = signs.heard.load(Relaxed);
        let mut answer = std::pin::pin!(pings.ping(Ping::opaque()));
        // On a slow link the answer may be far back in the queue.
        while timeout(PING, &mut answer).await.is_err() {
            if std::mem::replace(&mut heard, signs.heard.load(Relaxed)) == heard {
                return;
            }
        }
        signs.suspect.store(false, Relaxed);
    }
}

impl Slot {
    pub async fn send(mut self, head: &Parts, body: Bytes) -> Result<Response<Incoming>, h2::Error> {
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (head.method.clone(), head.uri.clone());
        request.headers_mut().clone_from(&head.headers);
        if !body.is_empty() {
            request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
        }
        let opened = self.session.sender.clone().send_request(request, body.is_empty());
        let (answer, mut upload) = opened.inspect_err(|_| self.retire())?;
        if !body.is_empty() {
            // If the stream has ended already, its answer says why.
            drop(upload.send_data(body, true));
        }
        self.waiting_since = Some((Instant::now(), self.session.signs.heard.load(Relaxed)));
        let answer = answer.await;
        self.waiting_since = None;
        let mut answer = answer.inspect_err(|error| {
            if !error.is_reset() {
                self.retire();
            }
        })?;
        self.session.signs.heard.fetch_add(1, Relaxed);
        // The API server sends neither. A gateway that does answers the pings itself.
        if [header::SERVER, header::VIA].iter().all(|name| !answer.headers().contains_key(name)) {
            answer.extensions_mut().insert(Pinged);
        }
        Ok(answer.map(|data| Incoming::new(Download { data, slot: self })))
    }

    fn retire(&self) {
        self.session.signs.retired.store(true, Relaxed);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // A Lease cannot wait for the pings to fail, so the next try gets another connection unless this one answers.
        let signs = &self.session.signs;
        let heard = signs.heard.load(Relaxed);
        if self.waiting_since.is_some_and(|(since, then)| then == heard && since.elapsed() >= UNANSWERED) {
            signs.suspect.store(true, Relaxed);
            signs.ping_now.notify_one();
        }
        self.session.streams.fetch_sub(1, Relaxed);
    }
}

/// Whether the server has said that it did nothing with the request (RFC 9113, section 8.7).
pub(super) fn was_not_read(error: &h2::Error) -> bool {
    let reason = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(reason)
}

struct Download {
    data: RecvStream,
    slot: Slot,
}

impl Body for Download {
    type Data = Bytes;
    type Error = kube::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<kube::Result<Frame<Bytes>>>> {
        let piece = ready!(self.data.poll_data(cx));
        if let Some(Ok(data)) = &piece {
            self.slot.session.signs.heard.fetch_add(1, Relaxed);
            drop(self.data.flow_control().release_capacity(data.len()));
        }
        Poll::Ready(
            piece.map(|piece| piece.map(Frame::data).map_err(|error| kube::Error::Service(error.into()))),
        )
    }
}
