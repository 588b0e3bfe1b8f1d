use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use k8s_openapi::{
    api::rbac::v1::PolicyRule,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    AuditedRequest, Builder, Pods, Result, User,
    admin::{Admin, segment, text},
    audit::{self, AuditLog},
    control_plane::ControlPlane,
    crds,
    credentials::{Credential, random_hex},
    error::{Context, blocking},
    node,
};

/// A running etcd and kube-apiserver.
///
/// It belongs to no runtime and no thread, so tests can share one through a static. Its processes and its
/// folder go when it is dropped, or when this process ends in any way.
#[doc(alias("Environment", "envtest"))]
pub struct TestEnv {
    pub(crate) plane: ControlPlane,
    audit: Arc<Mutex<AuditLog>>,
    /// Shared by the explorer's runs that keep to their namespaces. Any other run holds it alone.
    #[cfg(feature = "explore")]
    pub(crate) exploring: tokio::sync::RwLock<()>,
}

/// etcd's data at one moment, from [`TestEnv::snapshot`].
#[derive(Debug)]
pub struct Snapshot {
    data: PathBuf,
}

impl TestEnv {
    /// Starts an environment with the default options.
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// Chooses options.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) async fn launch(options: Builder) -> Result<Self> {
        Ok(Self {
            plane: ControlPlane::start(options).await?,
            audit: Arc::default(),
            #[cfg(feature = "explore")]
            exploring: Default::default(),
        })
    }

    /// The configuration of a client that may do anything.
    pub fn config(&self) -> kube::Config {
        self.plane.admin.config()
    }

    /// A new client that may do anything, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.plane.admin.client()
    }

    /// A kubeconfig file that may do anything. The servers' logs are in the same folder.
    pub fn kubeconfig(&self) -> &Path {
        self.plane.admin.kubeconfig()
    }

    /// Creates a namespace and returns its name.
    pub async fn namespace(&self) -> Result<String> {
        let name = format!("test-{}", random_hex::<5>()?);
        let namespace = json!({ "metadata": { "name": name } });
        Admin::new(&self.plane.admin)?
            .post("/api/v1/namespaces", &namespace)
            .await
            .cannot("create a namespace")?;
        Ok(name)
    }

    /// Creates or updates CRDs, and waits until they are served. The garbage collector learns of them at once.
    pub async fn install_crds(&self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Result<()> {
        let crds: Vec<_> = crds.into_iter().collect();
        let admin = Admin::new(&self.plane.admin)?;
        let new = futures::future::try_join_all(crds.iter().map(|crd| crds::install(&admin, crd))).await?;
        if new.contains(&true) {
            self.plane.rediscover().await?;
        }
        Ok(())
    }

    /// The Pods in a namespace, to be made ready, succeed or fail.
    pub fn pods(&self, namespace: &str) -> Pods {
        Pods::new(self.plane.admin.clone(), Some(namespace))
    }

    /// The same for the Pods of every namespace.
    pub fn all_pods(&self) -> Pods {
        Pods::new(self.plane.admin.clone(), None)
    }

    /// Adds a ready Node, on which each DaemonSet then wants a Pod. No other workload needs one.
    pub async fn add_node(&self, name: &str) -> Result<()> {
        node::add(&Admin::new(&self.plane.admin)?, name).await
    }

    /// A new user who may do what `rules` allow, in `namespace` or else everywhere.
    ///
    /// `name` gets a random suffix, so that tests on one server never share a user; see [`User::name`].
    pub async fn user(&self, name: &str, namespace: Option<&str>, rules: Vec<PolicyRule>) -> Result<User> {
        let user = self.certified(name, None, namespace)?;
        user.grant(rules).await?;
        Ok(user)
    }

    /// A new user who may do anything, and whose requests can be told from everyone else's.
    pub async fn admin(&self, name: &str) -> Result<User> {
        self.certified(name, Some("system:masters"), None)
    }

    /// The identity of an existing ServiceAccount, valid for a day.
    pub async fn service_account(&self, namespace: &str, name: &str) -> Result<User> {
        let path =
            format!("/api/v1/namespaces/{}/serviceaccounts/{}/token", segment(namespace), segment(name));
        let request = json!({ "spec": { "expirationSeconds": 24 * 60 * 60 } });
        let answer = Admin::new(&self.plane.admin)?.post(&path, &request).await;
        let answer = answer.cannot(format!("get a token for the ServiceAccount {namespace}/{name}"))?;
        let token = Credential::Token(text(&answer["status"]["token"]).to_owned());
        self.identity(format!("system:serviceaccount:{namespace}:{name}"), token, Some(namespace))
    }

    /// Every request sent with this user's credentials that the server has answered, oldest first. A watch
    /// counts once, from when it starts.
    pub async fn requests_by(&self, user: &User) -> Result<Vec<AuditedRequest>> {
        let (audit, log) = self.audit();
        let name = user.name.clone();
        blocking(move || audit.lock().requests_by(&log, &name).cannot("read the audit log")).await
    }

    /// The reader of the audit log, and the log.
    pub(crate) fn audit(&self) -> (Arc<Mutex<AuditLog>>, PathBuf) {
        (self.audit.clone(), self.plane.folder().path().join(audit::LOG))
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

    /// Copies etcd's data folder. Open connections and watches go on.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let snapshot =
            Snapshot { data: self.plane.folder().path().join(format!("snapshot-{}", random_hex::<8>()?)) };
        self.plane.save_data(&snapshot.data).await?;
        Ok(snapshot)
    }

    /// Restarts the servers on a snapshot's data. Objects and resource versions go back to that moment.
    pub async fn restore(&self, snapshot: &Snapshot) -> Result<()> {
        if !snapshot.data.starts_with(self.plane.folder().path()) {
            return Err("it was taken of another environment").cannot("restore the snapshot");
        }
        self.plane.restore_data(&snapshot.data).await
    }

    /// Makes etcd forget its history. Without the [watch cache](Builder::watch_cache), a watch or a paged list
    /// from any earlier resource version then gets `410 Gone`.
    pub async fn compact(&self) -> Result<()> {
        self.plane.compact().await
    }

    pub(crate) fn requests(&self) -> Result<Admin> {
        Admin::new(&self.plane.admin)
    }

    fn certified(&self, name: &str, group: Option<&str>, namespace: Option<&str>) -> Result<User> {
        let name = format!("{name}-{}", random_hex::<4>()?);
        let certificate = self.plane.authority.client(&name, group)?;
        self.identity(name, certificate, namespace)
    }

    fn identity(&self, name: String, credential: Credential, namespace: Option<&str>) -> Result<User> {
        let access = self.plane.access(credential, namespace)?;
        Ok(User { name, namespace: namespace.map(String::from), access, admin: self.plane.admin.clone() })
    }
}

impl fmt::Debug for TestEnv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestEnv").field("kubeconfig", &self.kubeconfig()).finish_non_exhaustive()
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.data);
    }
}
