//! Finds the binaries of etcd and Kubernetes, and installs them into the user's cache if they are missing.
//!
//! `catalog` says what to install for a version and a platform. `conda` downloads prebuilt packages, and `go` builds
//! the servers from source where no package exists.

mod cache;
mod catalog;
mod conda;
mod go;
#[cfg(test)]
mod tests;

use std::{env, path::PathBuf, process::Command};

use self::catalog::{APISERVER, CONTROLLER_MANAGER, ETCD, Releases};
use crate::{Error, KubernetesVersion, Result, error::Context};

/// The paths of the three servers.
pub(crate) struct Binaries {
    pub(crate) etcd: PathBuf,
    pub(crate) apiserver: PathBuf,
    pub(crate) controller_manager: PathBuf,
}

impl Binaries {
    /// Takes the binaries from `KUBEBUILDER_ASSETS`, or else installs them, which can block for minutes.
    pub(crate) fn locate(version: KubernetesVersion, with_controller_manager: bool) -> Result<Self> {
        let [etcd, kubernetes] = match env::var_os("KUBEBUILDER_ASSETS").filter(|assets| !assets.is_empty()) {
            Some(assets) => {
                let assets = std::path::absolute(assets).cannot("resolve KUBEBUILDER_ASSETS")?;
                [assets.clone(), assets]
            }
            None => install(version)?,
        };
        let found = Self {
            etcd: etcd.join(ETCD),
            apiserver: kubernetes.join(APISERVER),
            controller_manager: kubernetes.join(CONTROLLER_MANAGER),
        };
        let optional = with_controller_manager.then_some(&found.controller_manager);
        let missing =
            [&found.etcd, &found.apiserver].into_iter().chain(optional).find(|path| !path.is_file()).cloned();
        missing.map_or(Ok(found), |path| Err(Error::MissingBinary { path }))
    }
}

/// Returns the folder of etcd and the folder of Kubernetes.
fn install(version: KubernetesVersion) -> Result<[PathBuf; 2]> {
    let cache = dirs::cache_dir().ok_or("set XDG_CACHE_HOME or HOME").cannot("find the cache folder")?;
    let cache = std::path::absolute(cache.join("remuda/testenv")).cannot("find the cache folder")?;
    Ok(match catalog::releases(version, env::consts::OS, env::consts::ARCH)? {
        Releases::Prebuilt([etcd, kubernetes]) => {
            let channel = conda::channel();
            [etcd.install(&cache, &channel)?, kubernetes.install(&cache, &channel)?]
        }
        Releases::Source(platform, [etcd, kubernetes]) => {
            let go = || Command::new("go");
            [etcd.install(&cache, platform, go)?, kubernetes.install(&cache, platform, go)?]
        }
    })
}
