//! etcd's arguments, its JSON gateway and its data folder.

use std::{fs, io, path::Path};

use http::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{Result, error::Context, port::Port};

/// The data folder, inside the sandbox.
pub(crate) const DATA: &str = "etcd";

pub(crate) struct Etcd {
    client: Port,
    peer: Port,
}

impl Etcd {
    pub(crate) fn reserve() -> Result<Self> {
        Ok(Self { client: Port::reserve()?, peer: Port::reserve()? })
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.client.address)
    }

    pub(crate) fn args(&self) -> Vec<String> {
        let peer = format!("http://{}", self.peer.address);
        vec![
            format!("--data-dir={DATA}"),
            format!("--listen-client-urls={}", self.url()),
            format!("--advertise-client-urls={}", self.url()),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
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
        let mut config = kube::Config::new(self.url().parse().cannot(&action)?);
        // Plain HTTP needs no roots, and loading the system's takes time.
        config.root_cert = Some(Vec::new());
        config.read_timeout = Some(crate::wait::DEADLINE);
        let request = Request::post(format!("/v3/kv/{method}")).header(CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).cannot(&action)?;
        crate::credentials::client(config)?.request(request).await.cannot(action)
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
