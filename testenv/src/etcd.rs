//! etcd's arguments, its JSON gateway and its data folder.

use std::{fs, io, net::SocketAddr, path::Path};

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{Result, credentials::Authority, error::Context, folder::Folder, port::Port};

/// The data folder, inside the sandbox.
pub(crate) const DATA: &str = "etcd";

const AUTHORITY: &str = "etcd-ca.crt";
const CERTIFICATE: &str = "etcd.crt";
const KEY: &str = "etcd.key";

/// Both ports demand a certificate from an authority of etcd's own, so no credential for the API server opens them.
pub(crate) struct Etcd {
    client: Port,
    peer: Port,
    gateway: kube::Config,
    pub(crate) authority: Authority,
}

impl Etcd {
    /// Reserves the ports, and writes the certificates into the servers' folder.
    pub(crate) fn prepare(folder: &Folder) -> Result<Self> {
        let authority = Authority::generate()?;
        // The gateway is a client of etcd itself, and shows the serving certificate. The API server shares it.
        let issued = authority.peer()?;
        folder.write(AUTHORITY, authority.pem())?;
        folder.write(CERTIFICATE, issued.certificate.pem())?;
        folder.write(KEY, issued.key.serialize_pem())?;

        let client = Port::reserve()?;
        let mut gateway = authority.config(client.address, &authority.client("gateway", None)?)?;
        gateway.read_timeout = Some(crate::wait::DEADLINE);
        Ok(Self { client, peer: Port::reserve()?, gateway, authority })
    }

    fn url(&self) -> String {
        format!("https://{}", self.client.address)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.client.address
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
        let peer = format!("https://{}", self.peer.address);
        vec![
            format!("--data-dir={DATA}"),
            format!("--listen-client-urls={}", self.url()),
            format!("--advertise-client-urls={}", self.url()),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
            "--client-cert-auth".into(),
            format!("--trusted-ca-file={AUTHORITY}"),
            format!("--cert-file={CERTIFICATE}"),
            format!("--key-file={KEY}"),
            "--peer-client-cert-auth".into(),
            format!("--peer-trusted-ca-file={AUTHORITY}"),
            format!("--peer-cert-file={CERTIFICATE}"),
            format!("--peer-key-file={KEY}"),
            "--unsafe-no-fsync".into(),
            // A lone member still waits out an election before it serves.
            "--heartbeat-interval=25".into(),
            "--election-timeout=125".into(),
            "--logger=zap".into(),
            "--log-level=warn".into(),
        ]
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
        // A watch from version N needs revision N+1, so it takes two more to expire the newest version.
        self.advance().await?;
        let revision = self.advance().await?;
        self.call("compaction", json!({ "revision": revision, "physical": true })).await.map(drop)
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let action = format!("call etcd's {method}");
        let request = Request::post(format!("/v3/kv/{method}")).header(CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).cannot(&action)?;
        crate::credentials::client(self.gateway.clone())?.request(request).await.cannot(action)
    }
}

/// Copies a data folder, without the empty log segments that etcd allocates ahead.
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
