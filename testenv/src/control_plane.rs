//! Configures, starts and stops the servers.

use std::{fs, net::SocketAddr, path::Path};

use bytes::Bytes;
use http::{Request, header::AUTHORIZATION};
use http_body_util::Empty;
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::client::ConfigExt;
use serde_json::json;
use tokio::sync::Mutex;

use crate::{
    Builder, Result,
    admin::{Admin, has_code, text},
    audit,
    credentials::{Access, Authority, Credential, random_hex},
    error::{Context, blocking},
    etcd::{self, Etcd},
    folder::Folder,
    install::Binaries,
    port::Port,
    process::{Process, Sandbox},
};

const ADMIN: &str = "remuda-testenv";

#[derive(Default)]
struct Running {
    controller_manager: Option<Process>,
    apiserver: Option<Process>,
    etcd: Option<Process>,
}

pub(crate) struct ControlPlane {
    running: Mutex<Running>,
    sandbox: Sandbox,
    pub(crate) options: Builder,
    binaries: Binaries,
    pub(crate) etcd: Etcd,
    port: Port,
    token: String,
    pub(crate) authority: Authority,
    pub(crate) admin: Access,
}

impl ControlPlane {
    pub(crate) async fn start(options: Builder) -> Result<Self> {
        let runs_controllers = !options.controllers().is_empty();
        let chosen = options.chosen_version()?;
        let binaries =
            blocking(move || Binaries::locate(chosen.unwrap_or_default(), runs_controllers)).await?;
        let sandbox = Sandbox::create_in(&options.data_dir)?;
        let (port, authority, token) = (Port::reserve()?, Authority::generate()?, random_hex::<32>()?);
        let admin =
            Access::new(&sandbox.folder, port.address, &authority, Credential::Token(token.clone()), None)?;
        let etcd = Etcd::prepare(&sandbox.folder)?;
        let running = Mutex::default();
        let plane = Self { running, sandbox, options, binaries, etcd, port, token, authority, admin };
        plane.write_apiserver_files()?;
        plane.start_missing().await?;
        if let Some(version) = chosen {
            version.verify(&Admin::new(&plane.admin)?).await?;
        }
        Ok(plane)
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.sandbox.folder
    }

    pub(crate) fn access(&self, credential: Credential, namespace: Option<&str>) -> Result<Access> {
        Access::new(self.folder(), self.port.address, &self.authority, credential, namespace)
    }

    pub(crate) fn admin_at(&self, server: SocketAddr) -> Result<Access> {
        Access::new(self.folder(), server, &self.authority, Credential::Token(self.token.clone()), None)
    }

    /// Starts whichever servers do not run.
    pub(crate) async fn start_missing(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        if running.etcd.is_none() {
            let process = self.sandbox.spawn("etcd", &self.binaries.etcd, &self.etcd.args())?;
            running.etcd = Some(process.ready(|| self.etcd.is_ready()).await?);
        }
        if running.apiserver.is_none() {
            running.apiserver =
                Some(self.start_apiserver(self.port.address, self.etcd.address(), "kube-apiserver").await?);
        }
        if !self.options.controllers().is_empty() && running.controller_manager.is_none() {
            let process = self.spawn_controller_manager()?;
            running.controller_manager =
                Some(if self.options.collects_garbage() { self.collecting(process).await? } else { process });
        }
        Ok(())
    }

    /// The controller manager goes too: left running, it would back off for up to a minute.
    pub(crate) async fn stop_apiserver(&self) {
        let mut running = self.running.lock().await;
        running.controller_manager = None;
        running.apiserver = None;
    }

    /// Makes the garbage collector see new kinds now. By itself it looks for them every 30 seconds.
    pub(crate) async fn rediscover(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        if running.controller_manager.take().is_some() {
            running.controller_manager = Some(self.spawn_controller_manager()?);
        }
        Ok(())
    }

    pub(crate) async fn compact(&self) -> Result<()> {
        let _one_at_a_time = self.running.lock().await;
        self.etcd.compact().await
    }

    pub(crate) async fn save_data(&self, to: &Path) -> Result<()> {
        let running = self.running.lock().await;
        let process = running.etcd.as_ref().ok_or("etcd is not running").cannot("take a snapshot")?;
        // etcd may answer a write just before logging it, but logs it before it answers the next.
        self.etcd.advance().await?;
        let data = self.folder().path().join(etcd::DATA);
        process.suspended(|| etcd::copy_data(&data, to).cannot("copy etcd's data"))
    }

    pub(crate) async fn restore_data(&self, from: &Path) -> Result<()> {
        let mut running = self.running.lock().await;
        *running = Running::default();
        let data = self.folder().path().join(etcd::DATA);
        fs::remove_dir_all(&data)
            .and_then(|()| etcd::copy_data(from, &data))
            .cannot("replace etcd's data")?;
        drop(running);
        self.start_missing().await
    }

    fn write_apiserver_files(&self) -> Result<()> {
        let serving = self.authority.server()?;
        let signing = rcgen::KeyPair::generate().cannot("generate a key")?;
        for (name, content) in [
            ("ca.crt", self.authority.pem()),
            ("serving.crt", serving.certificate.pem()),
            ("serving.key", serving.key.serialize_pem()),
            ("service-account.key", signing.serialize_pem()),
            ("service-account.pub", signing.public_key_pem()),
            ("tokens.csv", format!("{},{ADMIN},{ADMIN},system:masters\n", self.token)),
            ("audit-policy.json", audit::policy(&[ADMIN, "system:apiserver"])),
        ] {
            self.folder().write(name, content)?;
        }
        Ok(())
    }

    /// `log` names its log file.
    pub(crate) async fn start_apiserver(
        &self,
        address: SocketAddr,
        etcd: SocketAddr,
        log: &str,
    ) -> Result<Process> {
        let fixed = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--tls-cert-file=serving.crt",
            "--tls-private-key-file=serving.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=service-account.pub",
            "--service-account-signing-key-file=service-account.key",
            // Nothing here makes the default ServiceAccount that this plugin demands of every Pod.
            "--disable-admission-plugins=ServiceAccount",
            "--allow-privileged=true",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-mode=blocking",
            // In megabytes. Rotation would lose requests, and cannot be turned off.
            "--audit-log-maxsize=1000000",
        ];
        let mut args = Vec::from(fixed.map(String::from));
        args.extend([
            format!("--secure-port={}", address.port()),
            format!("--watch-cache={}", self.options.watch_cache),
            format!("--audit-log-path={}", audit::LOG),
        ]);
        args.extend(Etcd::apiserver_args(etcd));
        args.extend_from_slice(&self.options.apiserver_args);

        // kube's own client would log each unready answer as an error.
        let connector = self.admin.config().rustls_https_connector().cannot("make a client")?;
        let client = legacy::Client::builder(TokioExecutor::new()).build(connector);
        let answers = async |path: &str| {
            let request = Request::get(format!("https://{address}{path}"))
                .header(AUTHORIZATION, format!("Bearer {}", self.token))
                .body(Empty::<Bytes>::new());
            let Ok(request) = request else { return false };
            client.request(request).await.is_ok_and(|response| response.status().is_success())
        };
        let process = self.sandbox.spawn_logging("kube-apiserver", log, &self.binaries.apiserver, &args)?;
        process
            .ready(|| async { answers("/readyz").await && answers("/api/v1/namespaces/default").await })
            .await
    }

    fn spawn_controller_manager(&self) -> Result<Process> {
        let args = [
            &format!("--kubeconfig={}", self.admin.kubeconfig().display()),
            &format!("--controllers={}", self.options.controllers().join(",")),
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        ];
        self.sandbox.spawn(
            "kube-controller-manager",
            &self.binaries.controller_manager,
            &args.map(String::from),
        )
    }

    /// Waits until the garbage collector has removed an object whose owner never existed.
    async fn collecting(&self, controller_manager: Process) -> Result<Process> {
        const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
        let owner = json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": "absent", "uid": "absent" });
        let orphan = json!({ "metadata": { "generateName": "orphan-", "ownerReferences": [owner] } });
        let admin = Admin::new(&self.admin)?;
        let orphan = admin.post(CONFIG_MAPS, &orphan).await.cannot("probe the garbage collector")?;
        let path = format!("{CONFIG_MAPS}/{}", text(&orphan["metadata"]["name"]));
        controller_manager.ready(|| async { admin.get(&path).await.is_err_and(|e| has_code(&e, 404)) }).await
    }
}
