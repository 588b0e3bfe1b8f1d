//! Everything that is specific to etcd: its arguments, calls to its JSON gateway, and copies of its data folder.

use std::{fs, io, net::SocketAddr, path::Path};

use kube::client::ConfigExt;
use serde_json::{Value, json};

use crate::{Result, admin::Admin, cleanup::TempFolder, credentials::Authority, error::Context, port::Port};

/// The name of etcd's data folder, inside the environment's folder.
pub(crate) const DATA: &str = "etcd";

const AUTHORITY: &str = "etcd-ca.crt";
const CERTIFICATE: &str = "etcd.crt";
const KEY: &str = "etcd.key";

/// etcd's ports and certificates. Both ports demand a certificate from etcd's own authority, so no credential for the
/// API server opens them.
pub(crate) struct Etcd {
    pub(crate) client: Port,
    peer: Port,
    /// The configuration of a client of etcd's JSON gateway.
    gateway: kube::Config,
    pub(crate) authority: Authority,
}

impl Etcd {
    /// Reserves the ports, and writes the certificates into the servers' folder.
    pub(crate) fn prepare(folder: &TempFolder) -> Result<Self> {
        let authority = Authority::generate()?;
        // The gateway is itself a client of etcd, and presents the serving certificate. The API server uses that one
        // too.
        let issued = authority.loopback(true)?;
        folder.write(AUTHORITY, authority.pem())?;
        folder.write(CERTIFICATE, issued.certificate.pem())?;
        folder.write(KEY, issued.key.serialize_pem())?;

        let client = Port::reserve()?;
        let mut gateway = authority.config(client.address, authority.client("gateway", None)?)?;
        gateway.read_timeout = Some(crate::wait::DEADLINE);
        Ok(Self { client, peer: Port::reserve()?, gateway, authority })
    }

    /// The TLS settings with which a proxy connects to etcd.
    pub(crate) fn client_tls(&self) -> Result<rustls::ClientConfig> {
        self.gateway.rustls_client_config().cannot("set up TLS")
    }

    /// The arguments with which an API server reaches etcd at `address`, which may be a proxy's.
    pub(crate) fn apiserver_args(address: SocketAddr) -> [String; 4] {
        [
            format!("--etcd-servers=https://{address}"),
            format!("--etcd-cafile={AUTHORITY}"),
            format!("--etcd-certfile={CERTIFICATE}"),
            format!("--etcd-keyfile={KEY}"),
        ]
    }

    pub(crate) fn args(&self) -> Vec<String> {
        let mut args = common_args("https", self.client.address, self.peer.address);
        args.extend([
            "--client-cert-auth".into(),
            format!("--trusted-ca-file={AUTHORITY}"),
            format!("--cert-file={CERTIFICATE}"),
            format!("--key-file={KEY}"),
            "--peer-client-cert-auth".into(),
            format!("--peer-trusted-ca-file={AUTHORITY}"),
            format!("--peer-cert-file={CERTIFICATE}"),
            format!("--peer-key-file={KEY}"),
        ]);
        args
    }

    pub(crate) async fn is_ready(&self) -> bool {
        tokio::net::TcpStream::connect(self.client.address).await.is_ok() && self.advance().await.is_ok()
    }

    /// Writes a key that Kubernetes does not use, and returns the new revision.
    pub(crate) async fn advance(&self) -> Result<Value> {
        // Keys are base64; this one is "testenv".
        let mut answer = self.call("put", json!({ "key": "dGVzdGVudg==" })).await?;
        Ok(answer["header"]["revision"].take())
    }

    pub(crate) async fn compact(&self) -> Result<()> {
        // A watch from version N needs revision N+1, so two more revisions are needed to expire the newest version.
        self.advance().await?;
        let revision = self.advance().await?;
        self.call("compaction", json!({ "revision": revision, "physical": true })).await.map(drop)
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let gateway = Admin(crate::credentials::client(self.gateway.clone())?);
        gateway.post(&format!("/v3/kv/{method}"), &body).await.cannot(format!("call etcd's {method}"))
    }
}

/// The arguments of a single etcd that starts quickly.
pub(crate) fn common_args(scheme: &str, client: SocketAddr, peer: SocketAddr) -> Vec<String> {
    let (client, peer) = (format!("{scheme}://{client}"), format!("{scheme}://{peer}"));
    vec![
        format!("--data-dir={DATA}"),
        format!("--listen-client-urls={client}"),
        format!("--advertise-client-urls={client}"),
        format!("--listen-peer-urls={peer}"),
        format!("--initial-advertise-peer-urls={peer}"),
        format!("--initial-cluster=default={peer}"),
        "--unsafe-no-fsync".into(),
        // Even a single member waits for an election timeout before it serves.
        "--heartbeat-interval=25".into(),
        "--election-timeout=125".into(),
        "--logger=zap".into(),
        "--log-level=warn".into(),
    ]
}

/// Copies a data folder, without the empty log segments that etcd preallocates.
pub(crate) fn copy_data(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::set_permissions(to, fs::metadata(from)?.permissions())?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            copy_data(&source, &target)?;
        } else if source.extension().is_none_or(|extension| extension != "tmp") {
            fs::copy(source, target)?;
        }
    }
    Ok(())
}
