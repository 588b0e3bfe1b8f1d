use std::path::PathBuf;

use crate::{Result, TestEnv};

/// The options of a [`TestEnv`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) garbage_collector: bool,
    pub(crate) watch_cache: bool,
    pub(crate) apiserver_args: Vec<String>,
    pub(crate) data_dir: PathBuf,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            garbage_collector: false,
            watch_cache: true,
            apiserver_args: Vec::new(),
            data_dir: std::env::temp_dir(),
        }
    }
}

impl Builder {
    /// Runs kube-controller-manager's garbage collector and namespace controller. Off by default, and then
    /// dependents outlive their owners and deleted namespaces stay `Terminating`.
    pub fn garbage_collector(mut self, enabled: bool) -> Self {
        self.garbage_collector = enabled;
        self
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
