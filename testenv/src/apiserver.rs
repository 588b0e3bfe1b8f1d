//! A further API server on an environment's etcd.

use std::{fmt, path::Path, time::Duration};

use tokio::sync::watch;

use crate::{
    Result, TestEnv,
    credentials::Access,
    etcd_proxy::{self, Faults},
    port::Port,
    process::Process,
    proxy::server::Server,
};

/// A further kube-apiserver on the etcd of a [`TestEnv`], as in a highly available cluster. It stops when it is dropped.
///
/// Its connection to etcd can be disturbed. The environment's own server is not affected, so a test can go on observing and
/// writing there. Drop it before a [`restore`](TestEnv::restore).
///
/// ```no_run
/// # async fn example(env: &remuda_testenv::TestEnv) -> remuda_testenv::Result<()> {
/// let second = env.add_apiserver().await?;
/// // ...start a replica with `second.config()`...
/// second.pause_watch_cache();
/// // ...write through `env.client()`, and check what the replica does...
/// second.resume_watch_cache();
/// # Ok(())
/// # }
/// ```
pub struct ApiServer {
    _process: Process,
    _port: Port,
    _proxy: Server,
    faults: watch::Sender<Faults>,
    admin: Access,
}

impl TestEnv {
    /// Starts a further API server with the same etcd, users and options, and waits until it serves.
    pub async fn add_apiserver(&self) -> Result<ApiServer> {
        let (faults, seen) = watch::channel(Faults::default());
        let proxy = etcd_proxy::start(&self.plane.etcd, seen).await?;
        let port = Port::reserve()?;
        let log = format!("kube-apiserver-{}", port.address.port());
        let process = self.plane.start_apiserver(port.address, proxy.address, &log).await?;
        let admin = self.plane.admin_at(port.address)?;
        Ok(ApiServer { _process: process, _port: port, _proxy: proxy, faults, admin })
    }
}

impl ApiServer {
    /// The configuration of a client of this server that may do anything. For another user, put its `cluster_url` into
    /// that user's configuration.
    pub fn config(&self) -> kube::Config {
        self.admin.config()
    }

    /// A new client of this server that may do anything, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.admin.client()
    }

    /// A kubeconfig file for this server that may do anything.
    pub fn kubeconfig(&self) -> &Path {
        self.admin.kubeconfig()
    }

    /// Makes each answer and each event from etcd reach this server `delay` late. Zero ends the delay.
    pub fn delay_etcd(&self, delay: Duration) {
        self.faults.send_modify(|faults| faults.delay = delay);
    }

    /// Holds back etcd's events. This server's watch cache and all its watches stand still, while writes and consistent
    /// reads go on.
    pub fn pause_watch_cache(&self) {
        self.faults.send_modify(|faults| faults.holds_events = true);
    }

    /// Delivers the events that were held back, and all later ones.
    pub fn resume_watch_cache(&self) {
        self.faults.send_modify(|faults| faults.holds_events = false);
    }
}

impl fmt::Debug for ApiServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiServer").field("kubeconfig", &self.kubeconfig()).finish_non_exhaustive()
    }
}
