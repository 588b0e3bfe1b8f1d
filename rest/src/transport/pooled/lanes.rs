//! HTTP/1.1 connections for the pages of long lists, each driven by the task that reads from it.
//!
//! In hyper's pool a connection has a task of its own, which wakes another thread for every object that it hands over.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, Uri, header, request::Parts};
use http_body::Frame;
use hyper::client::conn::http1;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    time::{Instant, sleep},
};
use tower::BoxError;

use super::{
    MOST_HEADERS,
    dial::{self, Connector, Stream},
};
use crate::transport::ResponseBody;

/// How long a connection waits for the next page.
const IDLE: Duration = Duration::from_secs(2);
/// It is also the limit on an answer's headers.
const BUFFER: usize = 64 << 10;

pub(super) struct Lanes {
    connector: Connector,
    idle: Mutex<Vec<(Instant, Lane)>>,
}

struct Lane {
    sender: http1::SendRequest<Body>,
    driver: Driver,
    /// Its socket and timers work only while this runtime lives.
    runtime: runtime::Id,
}

/// Empty once the connection has ended, which tells the request and its answer why.
struct Driver(Option<Box<http1::Connection<Stream, Body>>>);

impl Lanes {
    pub fn new(connector: Connector) -> Arc<Self> {
        Arc::new(Self { connector, idle: Mutex::default() })
    }

    /// For a read only: it is sent again if a connection that was idle fails.
    pub async fn get(self: &Arc<Self>, head: &Parts) -> Result<Response<ResponseBody>, BoxError> {
        let runtime = Handle::try_current()?.id();
        let idle = self.idle.lock().pop();
        if let Some((_, lane)) = idle.filter(|(_, lane)| lane.runtime == runtime)
            && let Ok(response) = self.ask(lane, head).await
        {
            return Ok(response);
        }
        let stream = dial::open(&self.connector, &head.uri).await?;
        let (sender, connection) =
            http1::Builder::new().max_buf_size(BUFFER).max_headers(MOST_HEADERS).handshake(stream).await?;
        self.ask(Lane { sender, driver: Driver(Some(Box::new(connection))), runtime }, head).await
    }

    async fn ask(self: &Arc<Self>, mut lane: Lane, head: &Parts) -> Result<Response<ResponseBody>, BoxError> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().clone_from(&head.headers);
        request.headers_mut().entry(header::HOST).or_insert(host(&head.uri).try_into()?);
        let response = {
            let mut response = pin!(async {
                lane.sender.ready().await?;
                lane.sender.send_request(request).await
            });
            poll_fn(|cx| {
                lane.driver.turn(cx);
                response.as_mut().poll(cx)
            })
            .await?
        };
        Ok(response.map(|body| ResponseBody::new(Page { body, lane: Some(lane), lanes: self.clone() })))
    }

    fn keep(self: &Arc<Self>, lane: Lane) {
        self.idle.lock().push((Instant::now(), lane));
        let lanes = Arc::downgrade(self);
        tokio::spawn(async move {
            sleep(IDLE).await;
            if let Some(lanes) = lanes.upgrade() {
                lanes.idle.lock().retain(|(since, _)| since.elapsed() < IDLE);
            }
        });
    }
}

/// As hyper's pool writes it for the first page.
fn host(server: &Uri) -> String {
    let name = server.host().unwrap_or_default();
    match (server.scheme_str(), server.port_u16()) {
        (_, None) | (Some("https"), Some(443)) | (Some("http"), Some(80)) => name.to_owned(),
        (_, Some(port)) => format!("{name}:{port}"),
    }
}

impl Driver {
    fn turn(&mut self, cx: &mut Context<'_>) {
        self.0.take_if(|connection| Pin::new(connection).poll(cx).is_ready());
    }
}

struct Page {
    body: hyper::body::Incoming,
    lane: Option<Lane>,
    lanes: Arc<Lanes>,
}

impl http_body::Body for Page {
    type Data = Bytes;
    type Error = kube::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<kube::Result<Frame<Bytes>>>> {
        if let Some(lane) = &mut self.lane {
            lane.driver.turn(cx);
        }
        let piece = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if piece.is_none()
            && let Some(lane) = self.lane.take().filter(|lane| lane.driver.0.is_some())
        {
            self.lanes.keep(lane);
        }
        Poll::Ready(piece.map(|piece| piece.map_err(|error| kube::Error::Service(error.into()))))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_host_has_no_user_and_no_default_port() {
        for (server, host) in [
            ("https://me:secret@a:443/api", "a"),
            ("http://a:443", "a:443"),
            ("https://[::1]:6443", "[::1]:6443"),
        ] {
            assert_eq!(super::host(&server.parse().unwrap()), host);
        }
    }
}
