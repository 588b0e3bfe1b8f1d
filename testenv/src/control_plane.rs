//! Configures, starts and stops the processes of a test environment: etcd, kube-apiserver and kube-controller-manager.

use std::{fs, net::SocketAddr, path::Path};

use bytes::Bytes;
use http::{Request, header::AUTHORIZATION};
use http_body_util::Empty;
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::client::ConfigExt;
use serde_json::json;
use tokio::sync::Mutex;

use crate::{
    Builder, KubernetesVersion, Result,
    admin::{Admin, has_code, meta},
    audit,
    cleanup::{TempFolder, Watchdog},
    credentials::{Authority, Credential, Kubeconfig},
    error::Context,
    etcd::{self, Etcd},
    install::Binaries,
    port::Port,
    process::Process,
    support::{blocking, random_hex},
};

const ADMIN: &str = "remuda-testenv";

#[derive(Default)]
struct Servers {
    controller_manager: Option<Process>,
    apiserver: Option<Process>,
    etcd: Option<Process>,
}

pub(crate) struct ControlPlane {
    running: Mutex<Servers>,
    // Dropped before the folder, whose removal waits for the processes that this watchdog kills.
    killer: Watchdog,
    pub(crate) folder: TempFolder,
    pub(crate) options: Builder,
    binaries: Binaries,
    pub(crate) etcd: Etcd,
    pub(crate) port: Port,
    token: String,
    pub(crate) authority: Authority,
    pub(crate) admin: Kubeconfig,
}

impl ControlPlane {
    pub(crate) async fn start(options: Builder) -> Result<Self> {
        let runs_controllers = !options.controllers().is_empty();
        let chosen = KubernetesVersion::chosen(options.kubernetes)?;
        let binaries =
            blocking(move || Binaries::locate(chosen.unwrap_or_default(), runs_controllers)).await?;
        let folder = TempFolder::create_in(&options.data_dir)?;
        let killer = Watchdog::killer(&folder.path)?;
        let (port, authority, token) = (Port::reserve()?, Authority::generate()?, random_hex::<32>()?);
        let admin = Kubeconfig::new(&folder, port.address, &authority, Credential::token(&token), None)?;
        let etcd = Etcd::prepare(&folder)?;
        let running = Mutex::default();
        let plane = Self { running, killer, folder, options, binaries, etcd, port, token, authority, admin };
        plane.write_apiserver_files()?;
        plane.start_missing().await?;
        if let Some(version) = chosen {
            version.verify(&Admin::new(&plane.admin)?).await?;
        }
        Ok(plane)
    }

    pub(crate) fn admin_at(&self, server: SocketAddr) -> Result<Kubeconfig> {
        Kubeconfig::new(&self.folder, server, &self.authority, Credential::token(&self.token), None)
    }

    /// Starts each server that is not running.
    pub(crate) async fn start_missing(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        if running.etcd.is_none() {
            let process = self.spawn("etcd", "", &self.binaries.etcd, &self.etcd.args())?;
            running.etcd = Some(process.ready(|| self.etcd.is_ready()).await?);
        }
        if running.apiserver.is_none() {
            running.apiserver =
                Some(self.start_apiserver(self.port.address, self.etcd.client.address).await?);
        }
        if !self.options.controllers().is_empty() && running.controller_manager.is_none() {
            running.controller_manager = Some(self.await_collector(self.spawn_controller_manager()?).await?);
        }
        Ok(())
    }

    /// Stops the controller manager too. Left running, it would back off for up to a minute.
    pub(crate) async fn stop_apiserver(&self) {
        let mut running = self.running.lock().await;
        running.controller_manager = None;
        running.apiserver = None;
    }

    /// Restarts the controller manager, so that the garbage collector sees new kinds at once and not within 30 seconds.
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
        let etcd = running.etcd.as_ref().ok_or("etcd is not running").cannot("take a snapshot")?;
        // etcd may acknowledge a write just before it logs that write, but logs it before it acknowledges the next.
        self.etcd.advance().await?;
        etcd.signal("STOP")?;
        let copied = etcd::copy_data(&self.folder.path.join(etcd::DATA), to);
        etcd.signal("CONT")?;
        copied.cannot("copy etcd's data")
    }

    pub(crate) async fn restore_data(&self, from: &Path) -> Result<()> {
        let mut running = self.running.lock().await;
        *running = Servers::default();
        let data = self.folder.path.join(etcd::DATA);
        fs::remove_dir_all(&data)
            .and_then(|()| etcd::copy_data(from, &data))
            .cannot("replace etcd's data")?;
        drop(running);
        self.start_missing().await
    }

    fn write_apiserver_files(&self) -> Result<()> {
        let serving = self.authority.loopback(false)?;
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
            self.folder.write(name, content)?;
        }
        Ok(())
    }

    /// Starts an API server, and waits until it serves.
    pub(crate) async fn start_apiserver(&self, address: SocketAddr, etcd: SocketAddr) -> Result<Process> {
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
            // This plugin demands a default ServiceAccount for every Pod, and no controller here creates one.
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

        // Not a `kube::Client`, which would log each failed readiness probe as an error.
        let connector = self.admin.config().rustls_https_connector().cannot("make a client")?;
        let client = legacy::Client::builder(TokioExecutor::new()).build(connector);
        let answers = async |path: &str| {
            let request = Request::get(format!("https://{address}{path}"))
                .header(AUTHORIZATION, format!("Bearer {}", self.token))
                .body(Empty::<Bytes>::new());
            let Ok(request) = request else { return false };
            client.request(request).await.is_ok_and(|response| response.status().is_success())
        };
        let suffix =
            if address == self.port.address { String::new() } else { format!("-{}", address.port()) };
        let process = self.spawn("kube-apiserver", &suffix, &self.binaries.apiserver, &args)?;
        process
            .ready(|| async { answers("/readyz").await && answers("/api/v1/namespaces/default").await })
            .await
    }

    fn spawn_controller_manager(&self) -> Result<Process> {
        let args = [
            &format!("--kubeconfig={}", self.admin.path.display()),
            &format!("--controllers={}", self.options.controllers().join(",")),
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        ];
        self.spawn("kube-controller-manager", "", &self.binaries.controller_manager, &args.map(String::from))
    }

    /// Starts a server in the environment's folder, with its output in `<name><suffix>.log`.
    fn spawn(&self, name: &'static str, suffix: &str, program: &Path, args: &[String]) -> Result<Process> {
        Process::server(name, suffix, program, args, &self.folder, &self.killer)
    }

    /// If the garbage collector is on, waits until it has deleted an object whose owner never existed.
    async fn await_collector(&self, controller_manager: Process) -> Result<Process> {
        if !self.options.collects_garbage() {
            return Ok(controller_manager);
        }
        const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
        let owner = json!({ "apiVersion": "v1", "kind": "ConfigMap", "name": "absent", "uid": "absent" });
        let orphan = json!({ "metadata": { "generateName": "orphan-", "ownerReferences": [owner] } });
        let admin = Admin::new(&self.admin)?;
        let orphan = admin.post(CONFIG_MAPS, &orphan).await.cannot("probe the garbage collector")?;
        let path = format!("{CONFIG_MAPS}/{}", meta(&orphan, "name"));
        controller_manager.ready(|| async { admin.get(&path).await.is_err_and(|e| has_code(&e, 404)) }).await
    }
}
