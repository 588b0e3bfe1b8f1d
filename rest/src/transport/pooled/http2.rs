//! One HTTP/2 connection: sends requests on it, counts its streams, and pings it to notice when it has died.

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

use crate::transport::{CLOSED_UNUSED, Pinged, ResponseBody};

/// The time between two pings, and the time allowed for a ping's reply.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// How many bytes of one response may be in flight or unread. This also bounds how far one response can get ahead of
/// another.
const STREAM_WINDOW: u32 = 512 << 10;
/// So large that responses which nobody reads cannot block the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
/// If a request is abandoned after this long, and nothing has arrived on its connection meanwhile, the connection is
/// suspect.
const UNANSWERED: Duration = Duration::from_millis(250);

pub(super) struct Http2Connection {
    sender: SendRequest<Bytes>,
    streams: AtomicUsize,
    health: Arc<Health>,
}

/// The state that a connection shares with the task that drives it.
#[derive(Default)]
struct Health {
    /// The connection takes no new request, and closes after its last one.
    retired: AtomicBool,
    /// The connection takes no new request until a ping has been answered.
    suspect: AtomicBool,
    ping_now: Notify,
    /// Counts the header and data frames that have arrived.
    frames_received: AtomicUsize,
}

/// A reservation of one of the concurrent streams that the server allows.
pub(super) struct StreamSlot {
    owner: Arc<Http2Connection>,
    /// While the request waits for its response: since when, and the count of frames at that time.
    waiting_since: Option<(Instant, usize)>,
}

impl Http2Connection {
    /// Returns once the server has answered a ping. It has sent its limit of streams by then.
    pub async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Arc<Self>, BoxError> {
        let closed = |error: h2::Error| format!("{CLOSED_UNUSED}: {error}");
        let (sender, mut connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .enable_push(false)
            // Events that are in flight when their watch is cancelled would count toward this limit.
            .max_local_error_reset_streams(None)
            .handshake(stream)
            .await
            .map_err(closed)?;
        let mut pings = connection.ping_pong().ok_or("cannot send HTTP/2 pings")?;
        tokio::select! {
            biased;
            ended = &mut connection => return Err(ended.map_or_else(closed, |()| CLOSED_UNUSED.to_owned()).into()),
            answered = timeout(PING_INTERVAL, pings.ping(Ping::opaque())) => answered.map_err(|_| "the server does not answer HTTP/2 pings")?.map_err(closed)?,
        };
        if sender.current_max_send_streams() == 0 {
            return Err("the server allows no HTTP/2 streams".into());
        }
        let health = Arc::<Health>::default();
        let owner = Arc::new(Self { sender, streams: AtomicUsize::new(0), health: health.clone() });
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = until_silent(pings, &health) => tracing::warn!("closing a connection to the API server that has stopped answering pings"),
            }
            health.retired.store(true, Relaxed);
        });
        Ok(owner)
    }

    pub fn is_retired(&self) -> bool {
        self.health.retired.load(Relaxed)
    }

    /// Reserves a stream, if one is free. The caller must hold the pool's lock, since the check and the increment are
    /// not atomic.
    pub fn slot(self: &Arc<Self>) -> Option<StreamSlot> {
        let has_room = self.streams.load(Relaxed) < self.sender.current_max_send_streams();
        (has_room && !self.health.suspect.load(Relaxed)).then(|| {
            self.streams.fetch_add(1, Relaxed);
            StreamSlot { owner: self.clone(), waiting_since: None }
        })
    }
}

/// Pings for ever, and returns when neither a reply nor anything else has arrived in time.
async fn until_silent(mut pings: PingPong, health: &Health) {
    loop {
        timeout(PING_INTERVAL, health.ping_now.notified()).await.ok();
        let mut frames_received = health.frames_received.load(Relaxed);
        let mut response = std::pin::pin!(pings.ping(Ping::opaque()));
        // On a slow link the reply may be queued behind data, so any frame counts as a sign of life.
        while timeout(PING_INTERVAL, &mut response).await.is_err() {
            if std::mem::replace(&mut frames_received, health.frames_received.load(Relaxed))
                == frames_received
            {
                return;
            }
        }
        health.suspect.store(false, Relaxed);
    }
}

impl StreamSlot {
    pub async fn send(mut self, head: &Parts, body: Bytes) -> Result<Response<ResponseBody>, h2::Error> {
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (head.method.clone(), head.uri.clone());
        request.headers_mut().clone_from(&head.headers);
        if !body.is_empty() {
            request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
        }
        let opened = self.owner.sender.clone().send_request(request, body.is_empty());
        let (response, mut upload) = opened.inspect_err(|_| self.retire())?;
        if !body.is_empty() {
            // If the stream has already ended, the response says why.
            drop(upload.send_data(body, true));
        }
        self.waiting_since = Some((Instant::now(), self.owner.health.frames_received.load(Relaxed)));
        let response = response.await;
        self.waiting_since = None;
        let mut response = response.inspect_err(|error| {
            if !error.is_reset() {
                self.retire();
            }
        })?;
        self.owner.health.frames_received.fetch_add(1, Relaxed);
        // The API server sends neither header. A gateway that sends one answers the pings itself, so they prove nothing
        // about the API server.
        if [header::SERVER, header::VIA].iter().all(|name| !response.headers().contains_key(name)) {
            response.extensions_mut().insert(Pinged);
        }
        Ok(response.map(|data| ResponseBody::new(StreamBody { data, slot: self })))
    }

    fn retire(&self) {
        self.owner.health.retired.store(true, Relaxed);
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        // A Lease renewal cannot wait 30 s for the pings to fail, so its retry gets another connection unless this one
        // answers a ping first.
        let health = &self.owner.health;
        let frames_received = health.frames_received.load(Relaxed);
        if self
            .waiting_since
            .is_some_and(|(since, then)| then == frames_received && since.elapsed() >= UNANSWERED)
        {
            health.suspect.store(true, Relaxed);
            health.ping_now.notify_one();
        }
        self.owner.streams.fetch_sub(1, Relaxed);
    }
}

/// Whether the server has said that it did nothing with the request (RFC 9113, section 8.7).
pub(super) fn was_not_read(error: &h2::Error) -> bool {
    let reason = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(reason)
}

struct StreamBody {
    data: RecvStream,
    slot: StreamSlot,
}

impl Body for StreamBody {
    type Data = Bytes;
    type Error = kube::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<kube::Result<Frame<Bytes>>>> {
        let frame = ready!(self.data.poll_data(cx));
        if let Some(Ok(data)) = &frame {
            self.slot.owner.health.frames_received.fetch_add(1, Relaxed);
            drop(self.data.flow_control().release_capacity(data.len()));
        }
        Poll::Ready(
            frame.map(|frame| frame.map(Frame::data).map_err(|error| kube::Error::Service(error.into()))),
        )
    }
}
