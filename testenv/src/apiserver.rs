//! An additional API server on an environment's etcd, whose connection to etcd a test can slow down or pause.

use std::{path::Path, time::Duration};

use tokio::sync::watch;

use crate::{
    Result, TestEnv,
    credentials::Kubeconfig,
    etcd_proxy::{self, Faults},
    port::Port,
    process::Process,
    proxy_thread::ProxyThread,
    support::debug_with,
};

/// An additional kube-apiserver on the etcd of a [`TestEnv`], as in a highly available cluster. It stops when it is
/// dropped.
///
/// A test can disturb this server's connection to etcd. The environment's own server is not affected, so the test can
/// go on reading and writing there. Drop this server before a [`restore`](TestEnv::restore).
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
    _proxy: ProxyThread,
    faults: watch::Sender<Faults>,
    admin: Kubeconfig,
}

impl TestEnv {
    /// Starts another API server with the same etcd, users and options, and waits until it serves.
    pub async fn add_apiserver(&self) -> Result<ApiServer> {
        let (faults, seen) = watch::channel(Faults::default());
        let (proxy, proxy_address) = etcd_proxy::start(&self.plane.etcd, seen)?;
        let port = Port::reserve()?;
        let process = self.plane.start_apiserver(port.address, proxy_address).await?;
        let admin = self.plane.admin_at(port.address)?;
        Ok(ApiServer { _process: process, _port: port, _proxy: proxy, faults, admin })
    }
}

impl ApiServer {
    /// The configuration of an admin client of this server. For another user, copy its `cluster_url` into that user's
    /// configuration.
    pub fn config(&self) -> kube::Config {
        self.admin.config()
    }

    /// A new admin client of this server, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.admin.client()
    }

    /// An admin's kubeconfig file for this server.
    pub fn kubeconfig(&self) -> &Path {
        &self.admin.path
    }

    /// Delays each response and each event from etcd to this server by `delay`. Zero ends the delay.
    pub fn delay_etcd(&self, delay: Duration) {
        self.faults.send_modify(|faults| faults.delay = delay);
    }

    /// Holds back etcd's events. This server's watch cache and all its watches stop advancing, while writes and
    /// consistent reads still work.
    pub fn pause_watch_cache(&self) {
        self.faults.send_modify(|faults| faults.holds_events = true);
    }

    /// Delivers the events that were held back, and all later ones.
    pub fn resume_watch_cache(&self) {
        self.faults.send_modify(|faults| faults.holds_events = false);
    }
}

debug_with!(ApiServer, kubeconfig());
