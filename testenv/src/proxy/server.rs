//! The proxy's thread and its connections.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    thread::{self, JoinHandle},
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sha2::{Digest, Sha256};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{exchange::Forwarder, history::History, opaque::Disguise, rules::Rules};
use crate::{Result, credentials::Issued, error::Context, wait::Pause};

const ACTION: &str = "start the proxy";

/// What the proxy's handle and its thread both use.
pub(super) struct Shared {
    pub(super) rules: Rules,
    pub(super) history: Mutex<History>,
    pub(super) opaque_versions: AtomicBool,
    /// A digest, so that the time a comparison takes says nothing about the token.
    authorization: [u8; 32],
}

impl Shared {
    pub(super) fn new(token: &str, history: PathBuf) -> Self {
        Self {
            rules: Rules::default(),
            history: Mutex::new(History::new(history)),
            opaque_versions: AtomicBool::new(false),
            authorization: Sha256::digest(format!("Bearer {token}")).into(),
        }
    }

    pub(super) fn authorizes(&self, header: &[u8]) -> bool {
        Sha256::digest(header)[..] == self.authorization
    }
}

/// Runs on its own runtime, so that it adds no task to the test's and goes on while that one is blocked.
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves the fault proxy.
    pub(super) async fn forwarding(
        upstream: impl FnOnce() -> Result<kube::Client> + Send + 'static,
        identity: Issued,
        shared: Arc<Shared>,
    ) -> Result<Self> {
        let tls = acceptor(identity).cannot(ACTION)?;
        Self::start("fault-proxy", move || {
            let disguise = Disguise::new().cannot(ACTION)?;
            let forwarder = Arc::new(Forwarder { shared, upstream: upstream()?, disguise });
            Ok(move |stream| serve(stream, tls.clone(), forwarder.clone()))
        })
        .await
    }

    /// Listens on loopback. `prepare` is called on the server's runtime, and returns what serves one connection.
    pub(crate) async fn start<Serve, Serving>(
        thread_name: &str,
        prepare: impl FnOnce() -> Result<Serve> + Send + 'static,
    ) -> Result<Self>
    where
        Serve: Fn(TcpStream) -> Serving,
        Serving: Future<Output: Send> + Send + 'static,
    {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).cannot(ACTION)?;
        listener.set_nonblocking(true).cannot(ACTION)?;
        let address = listener.local_addr().cannot(ACTION)?;

        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let (report, started) = oneshot::channel();
        let thread = thread::Builder::new().name(thread_name.into()).spawn(move || {
            let set_up = || {
                let runtime =
                    tokio::runtime::Builder::new_current_thread().enable_all().build().cannot(ACTION)?;
                let _context = runtime.enter();
                let listener = TcpListener::from_std(listener).cannot(ACTION)?;
                let serving = accept(listener, prepare()?);
                Result::Ok((runtime, serving))
            };
            match set_up() {
                Ok((runtime, serving)) => {
                    let _ = report.send(Ok(()));
                    runtime.block_on(stopped.run_until_cancelled(serving));
                }
                Err(error) => drop(report.send(Err::<(), crate::Error>(error))),
            }
        });
        let server = Self { address, stop, thread: Some(thread.cannot(ACTION)?) };
        started.await.cannot(ACTION)??;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.cancel();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Leaves retries, deadlines and compression to the proxy's own client.
pub(crate) fn transparent(mut config: kube::Config) -> kube::Config {
    config.default_retry = false;
    config.read_timeout = None;
    config.disable_compression = true;
    config
}

fn acceptor(identity: Issued) -> Result<TlsAcceptor, rustls::Error> {
    let key = PrivatePkcs8KeyDer::from(identity.key.serialize_der());
    let config = rustls::ServerConfig::builder_with_provider(crate::credentials::cryptography())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.certificate.der().clone()], key.into())?;
    Ok(Arc::new(config).into())
}

async fn accept<Serving: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> Serving,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve(stream))),
            Err(error) => {
                tracing::warn!(%error, "the proxy cannot accept a connection");
                Pause::default().wait().await;
            }
        }
    }
}

async fn serve(stream: TcpStream, tls: TlsAcceptor, forwarder: Arc<Forwarder>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let stream = TokioIo::new(tls.accept(stream).await?);
    let cut = CancellationToken::new();
    let service = service_fn(|request| forwarder.clone().exchange(request, cut.clone()));
    tokio::select! {
        biased;
        () = cut.cancelled() => Ok(()),
        ended = http1::Builder::new().serve_connection(stream, service) => ended.map_err(io::Error::other),
    }
}
