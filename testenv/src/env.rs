//! [`TestEnv`], the entry point of this crate: a running control plane, and what a test can do with it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use k8s_openapi::{
    api::rbac::v1::PolicyRule,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::OnceCell;

use crate::{
    AuditedRequest, Builder, Pods, Result, User,
    admin::{Admin, collection, percent_encode, text},
    audit::{self, AuditLog},
    control_plane::ControlPlane,
    crds,
    credentials::{Credential, Kubeconfig},
    error::Context,
    kubelet::Kubelet,
    support::{blocking, debug_with, random_hex},
};

/// A running etcd and kube-apiserver.
///
/// It belongs to no runtime and no thread, so tests can share one through a static. Its processes and its folder are
/// removed when it is dropped, or when this process ends in any way.
#[doc(alias("Environment", "envtest"))]
pub struct TestEnv {
    pub(crate) plane: ControlPlane,
    pub(crate) audit: Arc<Mutex<AuditLog>>,
    /// Started when a test first answers logs or exec.
    kubelet: Arc<OnceCell<Kubelet>>,
    /// Explorer runs that write only in their own namespace share this lock. Any other run holds it exclusively.
    #[cfg(feature = "explore")]
    pub(crate) exploring: tokio::sync::RwLock<()>,
}

/// etcd's data at one moment, from [`TestEnv::snapshot`].
#[derive(Debug)]
pub struct Snapshot {
    data: PathBuf,
}

impl Builder {
    /// Starts the servers, installing them first if need be, and waits until they serve.
    pub async fn start(self) -> Result<TestEnv> {
        let plane = ControlPlane::start(self).await?;
        Ok(TestEnv {
            audit: Arc::new(AuditLog::new(plane.folder.path.join(audit::LOG)).into()),
            plane,
            kubelet: Arc::default(),
            #[cfg(feature = "explore")]
            exploring: Default::default(),
        })
    }
}

impl TestEnv {
    /// Starts an environment with the default options.
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// A builder, to start an environment with other options.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The configuration of an admin client, which may do anything.
    pub fn config(&self) -> kube::Config {
        self.plane.admin.config()
    }

    /// A new admin client, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.plane.admin.client()
    }

    /// An admin's kubeconfig file. The servers' logs are in the same folder.
    pub fn kubeconfig(&self) -> &Path {
        &self.plane.admin.path
    }

    /// Creates a namespace and returns its name.
    pub async fn namespace(&self) -> Result<String> {
        let name = format!("test-{}", random_hex::<5>()?);
        let namespace = json!({ "metadata": { "name": name } });
        self.admin_client()?.post("/api/v1/namespaces", &namespace).await.cannot("create a namespace")?;
        Ok(name)
    }

    /// Creates or updates CRDs, and waits until they are served. The garbage collector learns of them at once.
    pub async fn install_crds(&self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Result<()> {
        let crds: Vec<_> = crds.into_iter().collect();
        let admin = self.admin_client()?;
        let new = futures::future::try_join_all(crds.iter().map(|crd| crds::install(&admin, crd))).await?;
        if new.contains(&true) {
            self.plane.rediscover().await?;
        }
        Ok(())
    }

    /// The Pods in a namespace, which a test can make ready, succeed or fail.
    pub fn pods(&self, namespace: &str) -> Pods {
        Pods::new(self.plane.admin.clone(), self.kubelet.clone(), Some(namespace))
    }

    /// Like [`pods`](Self::pods), for the Pods of every namespace.
    pub fn all_pods(&self) -> Pods {
        Pods::new(self.plane.admin.clone(), self.kubelet.clone(), None)
    }

    /// Adds a ready Node with no machine behind it, so that DaemonSets create a Pod. No other workload needs a Node.
    pub async fn add_node(&self, name: &str) -> Result<()> {
        let (admin, action) = (self.admin_client()?, format!("add the Node {name}"));
        let node = json!({
            "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name, "kubernetes.io/os": "linux" } },
            "status": { "conditions": [{ "type": "Ready", "status": "True" }] },
        });
        let mut node = admin.post("/api/v1/nodes", &node).await.cannot(&action)?;
        // Admission taints each new Node as not ready, and no controller here removes that taint.
        node["spec"]["taints"] = json!([]);
        admin.put(&format!("/api/v1/nodes/{}", percent_encode(name)), &node).await.cannot(&action).map(drop)
    }

    /// A new user who may do what `rules` allow, in `namespace` or else everywhere.
    ///
    /// `name` gets a random suffix, so that tests on one server never share a user; see [`User::name`].
    pub async fn user(&self, name: &str, namespace: Option<&str>, rules: Vec<PolicyRule>) -> Result<User> {
        let user = self.new_user(name, None, namespace)?;
        user.grant(rules).await?;
        Ok(user)
    }

    /// A new user who may do anything, and whose requests the audit log records under the user's own name.
    pub async fn admin(&self, name: &str) -> Result<User> {
        self.new_user(name, Some("system:masters"), None)
    }

    /// The identity of an existing ServiceAccount, valid for a day.
    pub async fn service_account(&self, namespace: &str, name: &str) -> Result<User> {
        let path = format!(
            "{}/{}/token",
            collection("v1", Some(namespace), "serviceaccounts"),
            percent_encode(name)
        );
        let request = json!({ "spec": { "expirationSeconds": 24 * 60 * 60 } });
        let answer = self.admin_client()?.post(&path, &request).await;
        let answer = answer.cannot(format!("get a token for the ServiceAccount {namespace}/{name}"))?;
        let token = Credential::token(text(&answer["status"]["token"]));
        self.user_with(format!("system:serviceaccount:{namespace}:{name}"), token, Some(namespace))
    }

    /// Every answered request that was sent with this user's credentials, oldest first. A watch is listed once, as soon
    /// as it starts.
    pub async fn requests_by(&self, user: &User) -> Result<Vec<AuditedRequest>> {
        let (audit, name) = (self.audit.clone(), user.name.clone());
        blocking(move || audit.lock().requests_by(&name)).await
    }

    /// Kills the API server, if it runs. Its connections break, and new ones are refused.
    pub async fn stop_apiserver(&self) -> Result<()> {
        self.plane.stop_apiserver().await;
        Ok(())
    }

    /// Starts a stopped API server, with the same port, certificates and data, and waits until it serves.
    pub async fn start_apiserver(&self) -> Result<()> {
        self.plane.start_missing().await
    }

    /// Stops the API server and starts it again.
    pub async fn restart_apiserver(&self) -> Result<()> {
        self.stop_apiserver().await?;
        self.start_apiserver().await
    }

    /// Copies etcd's data folder. Open connections and watches are not interrupted.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let snapshot =
            Snapshot { data: self.plane.folder.path.join(format!("snapshot-{}", random_hex::<8>()?)) };
        self.plane.save_data(&snapshot.data).await?;
        Ok(snapshot)
    }

    /// Restarts the servers on a snapshot's data. Objects and resource versions go back to that moment.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        if !snapshot.data.starts_with(&self.plane.folder.path) {
            return Err("it was taken of another environment").cannot("restore the snapshot");
        }
        self.plane.restore_data(&snapshot.data).await
    }

    /// Compacts etcd's history. Without the [watch cache](Builder::watch_cache), a watch or a paged list from any
    /// earlier resource version then gets `410 Gone`.
    pub async fn compact(&self) -> Result<()> {
        self.plane.compact().await
    }

    pub(crate) fn admin_client(&self) -> Result<Admin> {
        Admin::new(&self.plane.admin)
    }

    fn new_user(&self, name: &str, group: Option<&str>, namespace: Option<&str>) -> Result<User> {
        let name = format!("{name}-{}", random_hex::<4>()?);
        let certificate = self.plane.authority.client(&name, group)?;
        self.user_with(name, certificate, namespace)
    }

    fn user_with(&self, name: String, credential: Credential, namespace: Option<&str>) -> Result<User> {
        let ControlPlane { folder, port, authority, admin, .. } = &self.plane;
        let kubeconfig = Kubeconfig::new(folder, port.address, authority, credential, namespace)?;
        Ok(User { name, namespace: namespace.map(String::from), kubeconfig, admin: admin.clone() })
    }
}

debug_with!(TestEnv, kubeconfig());

impl Drop for Snapshot {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.data);
    }
}
