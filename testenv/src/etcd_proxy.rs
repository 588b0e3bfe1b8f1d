//! A proxy between an API server and etcd, which can delay etcd's responses and hold back its watch events.
//!
//! The API server sends its watches and its other gRPC calls over one connection, so the proxy works on HTTP/2 streams.
//! Like etcd, the proxy demands a client certificate from etcd's authority.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use h2::{RecvStream, SendStream, client::SendRequest, server::SendResponse};
use http::{Request, Response};
use hyper::body::Frame;
use tokio::{
    net::TcpStream,
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Result, error::BoxError, etcd::Etcd, proxy_thread::ProxyThread};

const WATCH_CALL: &str = "/etcdserverpb.Watch/Watch";

#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    pub delay: Duration,
    pub holds_events: bool,
}

/// Returns the proxy, and the address at which an API server reaches etcd through it.
pub(crate) fn start(etcd: &Etcd, faults: watch::Receiver<Faults>) -> Result<(ProxyThread, SocketAddr)> {
    let (mut server, mut client) = (etcd.authority.server_tls(true)?, etcd.client_tls()?);
    server.alpn_protocols = vec![b"h2".to_vec()];
    client.alpn_protocols = vec![b"h2".to_vec()];
    let tls = (TlsAcceptor::from(Arc::new(server)), TlsConnector::from(Arc::new(client)));
    let (thread, etcd) = (ProxyThread::start("etcd-proxy")?, etcd.client.address);
    let address = thread.listen(move |stream| serve(stream, tls.clone(), etcd, faults.clone()))?;
    Ok((thread, address))
}

async fn serve(
    stream: TcpStream,
    (acceptor, connector): (TlsAcceptor, TlsConnector),
    etcd: SocketAddr,
    faults: watch::Receiver<Faults>,
) -> Result<(), BoxError> {
    stream.set_nodelay(true)?;
    let mut calls = h2::server::handshake(acceptor.accept(stream).await?).await?;
    let to_etcd = TcpStream::connect(etcd).await?;
    to_etcd.set_nodelay(true)?;
    let (sender, connection) =
        h2::client::handshake(connector.connect(etcd.ip().into(), to_etcd).await?).await?;
    let accept = async {
        while let Some((request, respond)) = calls.accept().await.transpose()? {
            tokio::spawn(forward(request, respond, sender.clone(), faults.clone()));
        }
        Ok(())
    };
    tokio::select! {
        ended = accept => ended,
        ended = connection => Ok(ended?),
    }
}

async fn forward(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    sender: SendRequest<Bytes>,
    faults: watch::Receiver<Faults>,
) -> Result<(), BoxError> {
    let is_watch = request.uri().path() == WATCH_CALL;
    let (head, body) = request.into_parts();
    let (response, to_etcd) = sender.ready().await?.send_request(Request::from_parts(head, ()), false)?;
    let answer = async {
        let (head, body) = response.await?.into_parts();
        let is_whole = body.is_end_stream();
        let to_caller = respond.send_response(Response::from_parts(head, ()), is_whole)?;
        if is_whole { Ok(()) } else { copy(body, to_caller, faults, is_watch).await }
    };
    let (_no_faults, undisturbed) = watch::channel(Faults::default());
    tokio::try_join!(copy(body, to_etcd, undisturbed, false), answer).map(drop)
}

/// Copies one direction of a call. Each frame is read as soon as it arrives, so that a stream that is held back does
/// not use up the flow-control window of the whole connection.
async fn copy(
    mut from: RecvStream,
    mut to: SendStream<Bytes>,
    mut faults: watch::Receiver<Faults>,
    is_watch: bool,
) -> Result<(), BoxError> {
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let read = async move {
        while let Some(data) = from.data().await.transpose()? {
            from.flow_control().release_capacity(data.len())?;
            arrivals.send((Instant::now(), Frame::data(data)))?;
        }
        if let Some(trailers) = from.trailers().await? {
            arrivals.send((Instant::now(), Frame::trailers(trailers)))?;
        }
        Ok::<_, BoxError>(())
    };
    let write = async {
        while let Some((at, frame)) = arrived.recv().await {
            let delay = faults.wait_for(|faults| !(is_watch && faults.holds_events)).await?.delay;
            if !delay.is_zero() {
                sleep_until(at + delay).await;
            }
            match frame.into_data() {
                Ok(data) => to.send_data(data, false)?,
                Err(trailers) => return Ok(to.send_trailers(trailers.into_trailers().unwrap_or_default())?),
            }
        }
        Ok(to.send_data(Bytes::new(), true)?)
    };
    tokio::try_join!(read, write).map(drop)
}
