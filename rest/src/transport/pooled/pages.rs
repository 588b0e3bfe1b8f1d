//! A pool of HTTP/1.1 connections for the later pages of a list. The task that reads a page also drives its connection.
//!
//! In hyper's pool each connection has its own task, which wakes another thread for every object that it hands over.
//! Avoiding that saves about a tenth of the CPU that filling a cache takes.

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

/// How long an idle connection is kept for the next page.
const IDLE: Duration = Duration::from_secs(2);
/// The size of the read buffer, which also limits a response's headers.
const BUFFER: usize = 64 << 10;

pub(super) struct PagePool {
    connector: Connector,
    idle: Mutex<Vec<(Instant, PageConnection)>>,
}

struct PageConnection {
    sender: http1::SendRequest<Body>,
    driver: Driver,
    /// The connection's socket and timers work only while this runtime lives.
    runtime: runtime::Id,
}

/// hyper's side of the connection. It is dropped once it has ended, which makes the request or its body fail with the
/// cause.
struct Driver(Option<Box<http1::Connection<Stream, Body>>>);

impl PagePool {
    pub fn new(connector: Connector) -> Arc<Self> {
        Arc::new(Self { connector, idle: Mutex::default() })
    }

    /// Sends a GET. No other method is safe here, because the request is repeated if an idle connection turns out to be
    /// dead.
    pub async fn get(self: &Arc<Self>, head: &Parts) -> Result<Response<ResponseBody>, BoxError> {
        let runtime = Handle::try_current()?.id();
        let idle = self.idle.lock().pop();
        if let Some((_, conn)) = idle.filter(|(_, conn)| conn.runtime == runtime)
            && let Ok(response) = self.send(conn, head).await
        {
            return Ok(response);
        }
        let stream = dial::open(&self.connector, &head.uri).await?;
        let (sender, connection) =
            http1::Builder::new().max_buf_size(BUFFER).max_headers(MOST_HEADERS).handshake(stream).await?;
        self.send(PageConnection { sender, driver: Driver(Some(Box::new(connection))), runtime }, head).await
    }

    async fn send(
        self: &Arc<Self>,
        mut conn: PageConnection,
        head: &Parts,
    ) -> Result<Response<ResponseBody>, BoxError> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().clone_from(&head.headers);
        request.headers_mut().entry(header::HOST).or_insert(host(&head.uri).try_into()?);
        let response = {
            let mut response = pin!(async {
                conn.sender.ready().await?;
                conn.sender.send_request(request).await
            });
            poll_fn(|cx| {
                conn.driver.drive(cx);
                response.as_mut().poll(cx)
            })
            .await?
        };
        Ok(response.map(|body| ResponseBody::new(PageBody { body, conn: Some(conn), pool: self.clone() })))
    }

    fn keep(self: &Arc<Self>, conn: PageConnection) {
        self.idle.lock().push((Instant::now(), conn));
        let pool = Arc::downgrade(self);
        tokio::spawn(async move {
            sleep(IDLE).await;
            if let Some(pool) = pool.upgrade() {
                pool.idle.lock().retain(|(since, _)| since.elapsed() < IDLE);
            }
        });
    }
}

/// The `Host` header, in the form in which hyper's pool sends it for a list's first page.
fn host(server: &Uri) -> String {
    let name = server.host().unwrap_or_default();
    match (server.scheme_str(), server.port_u16()) {
        (_, None) | (Some("https"), Some(443)) | (Some("http"), Some(80)) => name.to_owned(),
        (_, Some(port)) => format!("{name}:{port}"),
    }
}

impl Driver {
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.0.take_if(|connection| Pin::new(connection).poll(cx).is_ready());
    }
}

/// A response body that drives its connection, and returns it to the pool at the end.
struct PageBody {
    body: hyper::body::Incoming,
    conn: Option<PageConnection>,
    pool: Arc<PagePool>,
}

impl http_body::Body for PageBody {
    type Data = Bytes;
    type Error = kube::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<kube::Result<Frame<Bytes>>>> {
        if let Some(conn) = &mut self.conn {
            conn.driver.drive(cx);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if frame.is_none()
            && let Some(conn) = self.conn.take().filter(|conn| conn.driver.0.is_some())
        {
            self.pool.keep(conn);
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|error| kube::Error::Service(error.into()))))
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
