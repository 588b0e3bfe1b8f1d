//! [`EtcdServer`]: an etcd that no API server uses, as a real service for an operator to manage.

use std::{io, net::SocketAddr};

use serde_json::json;

use crate::{
    KubernetesVersion, Result,
    admin::Admin,
    cleanup::{TempFolder, Watchdog},
    credentials,
    error::Context,
    install::Binaries,
    port::Port,
    process::Process,
    support::{blocking, random_hex},
};

/// An empty etcd on loopback, with authentication on. It speaks plain HTTP, and stops when it is dropped.
pub struct EtcdServer {
    _process: Process,
    // Dropped before the folder, whose removal waits for the processes that this watchdog kills.
    _killer: Watchdog,
    _folder: TempFolder,
    ports: [Port; 2],
    root_password: String,
}

impl EtcdServer {
    /// Starts the same etcd as a [`TestEnv`](crate::TestEnv) does, and installs it first if necessary.
    pub async fn start() -> Result<Self> {
        let version = KubernetesVersion::chosen(None)?.unwrap_or_default();
        let binaries = blocking(move || Binaries::locate(version, false)).await?;
        let folder = TempFolder::create_in(&std::env::temp_dir())?;
        let (killer, ports) = (Watchdog::killer(&folder.path)?, [Port::reserve()?, Port::reserve()?]);
        let [client, peer] = ports.each_ref().map(|port| port.address);
        let mut args = crate::etcd::common_args("http", client, peer);
        args.push("--bcrypt-cost=4".into());
        let process = Process::server("etcd", "", &binaries.etcd, &args, &folder, &killer)?;

        let url = format!("http://{client}").parse().map_err(io::Error::other).cannot("make etcd's URL")?;
        let etcd = Admin(credentials::client(kube::Config::new(url))?);
        let process =
            process.ready(async || etcd.post("/v3/auth/user/list", &json!({})).await.is_ok()).await?;
        let root_password = random_hex::<16>()?;
        for (call, body) in [
            ("user/add", json!({"name": "root", "password": root_password})),
            ("user/grant", json!({"user": "root", "role": "root"})),
            ("enable", json!({})),
        ] {
            etcd.post(&format!("/v3/auth/{call}"), &body).await.cannot("turn on etcd's authentication")?;
        }
        Ok(Self { _process: process, _killer: killer, _folder: folder, ports, root_password })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.ports[0].address
    }

    /// The password of the user `root`.
    pub fn root_password(&self) -> &str {
        &self.root_password
    }
}
