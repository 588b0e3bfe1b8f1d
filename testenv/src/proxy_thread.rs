//! A thread with its own runtime, on which the fault proxy, the etcd proxy or the kubelet serves a loopback port.
//!
//! A proxy thus adds no task to the test's runtime, and keeps serving while that runtime is blocked.

use std::{net::SocketAddr, sync::mpsc, thread::JoinHandle};

use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{self, Handle},
};
use tokio_util::sync::CancellationToken;

use crate::{Result, error::Context, wait::Backoff};

const ACTION: &str = "start the proxy";

/// Dropping it closes the port and every connection.
pub(crate) struct ProxyThread {
    pub(crate) runtime: Handle,
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl ProxyThread {
    pub(crate) fn start(name: &str) -> Result<Self> {
        let (stop, (report, started)) = (CancellationToken::new(), mpsc::channel());
        let stopped = stop.clone().cancelled_owned();
        let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = report.send(Ok(runtime.handle().clone()));
                runtime.block_on(stopped);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name(name.into()).spawn(run).cannot(ACTION)?;
        Ok(Self { runtime: started.recv().cannot(ACTION)?.cannot(ACTION)?, stop, thread: Some(thread) })
    }

    /// Listens on a free loopback port, and runs `serve` on this thread for each connection.
    pub(crate) fn listen<Serving: Future<Output: Send> + Send + 'static>(
        &self,
        serve: impl Fn(TcpStream) -> Serving + Send + 'static,
    ) -> Result<SocketAddr> {
        let _runtime = self.runtime.enter();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").cannot(ACTION)?;
        listener.set_nonblocking(true).cannot(ACTION)?;
        let address = listener.local_addr().cannot(ACTION)?;
        let listener = TcpListener::from_std(listener).cannot(ACTION)?;
        self.runtime.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(serve(stream))),
                    Err(error) => {
                        tracing::warn!(%error, "the proxy cannot accept a connection");
                        Backoff::default().wait().await;
                    }
                }
            }
        });
        Ok(address)
    }
}

impl Drop for ProxyThread {
    fn drop(&mut self) {
        self.stop.cancel();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
