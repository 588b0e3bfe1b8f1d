use std::path::PathBuf;

use crate::{KubernetesVersion, Result, TestEnv};

/// The last two take away what workloads leave: finished Jobs with a time to live, and the finalizers of claims.
const WORKLOAD_CONTROLLERS: [&str; 9] = [
    "deployment",
    "replicaset",
    "replicationcontroller",
    "statefulset",
    "daemonset",
    "job",
    "cronjob",
    "ttl-after-finished",
    "pvc-protection",
];

/// The options of a [`TestEnv`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    kubernetes: Option<KubernetesVersion>,
    garbage_collector: bool,
    pub(crate) workloads: bool,
    controllers: Vec<String>,
    pub(crate) watch_cache: bool,
    pub(crate) apiserver_args: Vec<String>,
    pub(crate) data_dir: PathBuf,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            kubernetes: None,
            garbage_collector: false,
            workloads: false,
            controllers: Vec::new(),
            watch_cache: true,
            apiserver_args: Vec::new(),
            data_dir: std::env::temp_dir(),
        }
    }
}

impl Builder {
    /// The version to run. The default is the one that `REMUDA_TESTENV_KUBERNETES` names, such as `1.33`, or else
    /// 1.34. Once a version is chosen in either way, the start fails if `KUBEBUILDER_ASSETS` holds another.
    pub fn kubernetes(mut self, version: KubernetesVersion) -> Self {
        self.kubernetes = Some(version);
        self
    }

    /// The version that the test or the environment variable asks for.
    pub(crate) fn chosen_version(&self) -> Result<Option<KubernetesVersion>> {
        self.kubernetes.map_or_else(KubernetesVersion::from_env, |version| Ok(Some(version)))
    }

    /// Runs kube-controller-manager's garbage collector and namespace controller. Off by default, and then
    /// dependents outlive their owners and deleted namespaces stay `Terminating`.
    pub fn garbage_collector(mut self, enabled: bool) -> Self {
        self.garbage_collector = enabled;
        self
    }

    /// Runs the controllers of Deployments, ReplicaSets, ReplicationControllers, StatefulSets, DaemonSets, Jobs and
    /// CronJobs, and with them the garbage collector. Their Pods stay `Pending` until [`TestEnv::pods`] says otherwise.
    pub fn workloads(mut self, enabled: bool) -> Self {
        self.workloads = enabled;
        self
    }

    pub(crate) fn collects_garbage(&self) -> bool {
        self.garbage_collector || self.workloads
    }

    /// Runs one more of kube-controller-manager's controllers, such as `resourcequota`.
    pub fn controller(mut self, name: impl Into<String>) -> Self {
        self.controllers.push(name.into());
        self
    }

    /// The controllers to run. With none, kube-controller-manager is not needed.
    pub(crate) fn controllers(&self) -> Vec<&str> {
        let collectors = ["garbagecollector", "namespace"].into_iter().filter(|_| self.collects_garbage());
        let workloads = WORKLOAD_CONTROLLERS.into_iter().filter(|_| self.workloads);
        collectors.chain(workloads).chain(self.controllers.iter().map(String::as_str)).collect()
    }

    /// Whether the API server serves watches from memory, as it does by default. Turn it off to have
    /// [`TestEnv::compact`] expire resource versions.
    pub fn watch_cache(mut self, enabled: bool) -> Self {
        self.watch_cache = enabled;
        self
    }

    /// Adds an argument, such as `--min-request-timeout=5`, after kube-apiserver's usual ones.
    pub fn apiserver_arg(mut self, arg: impl Into<String>) -> Self {
        self.apiserver_args.push(arg.into());
        self
    }

    /// The folder inside which the environment makes its own, for etcd's data, logs and credentials.
    /// The default is the system's temporary folder; `/dev/shm` keeps etcd off the disk.
    pub fn data_dir(mut self, parent: impl Into<PathBuf>) -> Self {
        self.data_dir = parent.into();
        self
    }

    /// Starts the servers, installing them first if need be, and waits until they serve.
    pub async fn start(self) -> Result<TestEnv> {
        TestEnv::launch(self).await
    }
}
