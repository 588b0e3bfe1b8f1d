//! The options with which a test environment is started.

use std::path::PathBuf;

use crate::KubernetesVersion;

/// The last two clean up after workloads: they delete finished Jobs that have a time to live, and remove the finalizers
/// of PersistentVolumeClaims.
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

/// The options of a [`TestEnv`](crate::TestEnv).
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) kubernetes: Option<KubernetesVersion>,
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
    /// The version to run. The default is the version that `REMUDA_TESTENV_KUBERNETES` names, such as `1.37`, or else
    /// 1.34. If a version is chosen in either way and `KUBEBUILDER_ASSETS` holds another, the start fails.
    pub fn kubernetes(mut self, version: KubernetesVersion) -> Self {
        self.kubernetes = Some(version);
        self
    }

    /// Runs kube-controller-manager's garbage collector and namespace controller. By default they are off, so
    /// dependents outlive their owners and deleted namespaces stay `Terminating`.
    pub fn garbage_collector(mut self, enabled: bool) -> Self {
        self.garbage_collector = enabled;
        self
    }

    /// Runs the controllers of Deployments, ReplicaSets, ReplicationControllers, StatefulSets, DaemonSets, Jobs and
    /// CronJobs, and the garbage collector. Pods stay `Pending` until [`TestEnv::pods`](crate::TestEnv::pods) changes
    /// them.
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

    /// The controllers to run. If there are none, kube-controller-manager is not needed.
    pub(crate) fn controllers(&self) -> Vec<&str> {
        let collectors = ["garbagecollector", "namespace"].into_iter().filter(|_| self.collects_garbage());
        let workloads = WORKLOAD_CONTROLLERS.into_iter().filter(|_| self.workloads);
        collectors.chain(workloads).chain(self.controllers.iter().map(String::as_str)).collect()
    }

    /// Whether the API server serves watches from memory, as it does by default. Turn this off to have
    /// [`TestEnv::compact`](crate::TestEnv::compact) expire resource versions.
    pub fn watch_cache(mut self, enabled: bool) -> Self {
        self.watch_cache = enabled;
        self
    }

    /// Adds an argument, such as `--min-request-timeout=5`, after kube-apiserver's usual ones.
    pub fn apiserver_arg(mut self, arg: impl Into<String>) -> Self {
        self.apiserver_args.push(arg.into());
        self
    }

    /// The folder inside which the environment makes its own, for etcd's data, logs and credentials. The default is the
    /// system's temporary folder. On Linux, `/dev/shm` keeps etcd off the disk.
    pub fn data_dir(mut self, parent: impl Into<PathBuf>) -> Self {
        self.data_dir = parent.into();
        self
    }
}
