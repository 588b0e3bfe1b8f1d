//! Finds the servers' binaries, and installs them if need be.

mod download;
#[cfg(test)]
mod tests;
mod unpack;

use std::{
    env,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use rattler_conda_types::{Channel, ChannelConfig};

use crate::{Error, KubernetesVersion, Result, error::Context};

const ETCD: &str = "etcd";
const APISERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";

/// A pinned conda package, and the programs to take from its `bin` folder.
struct Package<'a> {
    subdir: &'a str,
    stem: &'a str,
    format: Format,
    sha256: &'a str,
    programs: &'a [&'a str],
}

#[derive(Clone, Copy)]
enum Format {
    TarBz2,
    Conda,
}

impl Package<'_> {
    fn file_name(&self) -> String {
        match self.format {
            Format::TarBz2 => format!("{}.tar.bz2", self.stem),
            Format::Conda => format!("{}.conda", self.stem),
        }
    }
}

/// The packages of etcd and of Kubernetes.
///
/// Each checksum is what `sha256sum` prints for the package's file.
fn packages(version: KubernetesVersion, os: &str, arch: &str) -> Result<[Package<'static>; 2]> {
    match (os, arch) {
        ("linux", "x86_64") => Ok([
            Package {
                subdir: "linux-64",
                stem: "etcd-3.4.16-ha8f183a_0",
                format: Format::TarBz2,
                sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
                programs: &[ETCD],
            },
            match version {
                KubernetesVersion::V1_33 => Package {
                    subdir: "linux-64",
                    stem: "kubernetes-server-1.33.4-hc050d84_0",
                    format: Format::Conda,
                    sha256: "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9",
                    programs: &[APISERVER, CONTROLLER_MANAGER],
                },
                KubernetesVersion::V1_34 => Package {
                    subdir: "linux-64",
                    stem: "kubernetes-server-1.34.3-h6950dcc_0",
                    format: Format::Conda,
                    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
                    programs: &[APISERVER, CONTROLLER_MANAGER],
                },
            },
        ]),
        _ => Err(Error::UnsupportedPlatform { platform: format!("{os} on {arch}") }),
    }
}

pub(crate) struct Binaries {
    pub(crate) etcd: PathBuf,
    pub(crate) apiserver: PathBuf,
    pub(crate) controller_manager: PathBuf,
}

impl Binaries {
    /// May block for as long as a download takes.
    pub(crate) fn locate(version: KubernetesVersion, with_controller_manager: bool) -> Result<Self> {
        let Some(assets) = env::var_os("KUBEBUILDER_ASSETS").filter(|assets| !assets.is_empty()) else {
            let [etcd, kubernetes] = packages(version, env::consts::OS, env::consts::ARCH)?;
            let installer = Installer::for_user()?;
            return Ok(Self::in_folders(&installer.install(&etcd)?, &installer.install(&kubernetes)?));
        };
        let assets = std::path::absolute(assets).cannot("resolve KUBEBUILDER_ASSETS")?;
        let found = Self::in_folders(&assets, &assets);
        let optional = with_controller_manager.then_some(&found.controller_manager);
        let missing =
            [&found.etcd, &found.apiserver].into_iter().chain(optional).find(|path| !path.is_file()).cloned();
        missing.map_or(Ok(found), |path| Err(Error::MissingBinary { path }))
    }

    fn in_folders(etcd: &Path, kubernetes: &Path) -> Self {
        Self {
            etcd: etcd.join(ETCD),
            apiserver: kubernetes.join(APISERVER),
            controller_manager: kubernetes.join(CONTROLLER_MANAGER),
        }
    }
}

struct Installer {
    cache: PathBuf,
    channel: String,
}

impl Installer {
    fn for_user() -> Result<Self> {
        let cache = dirs::cache_dir().ok_or("set XDG_CACHE_HOME or HOME").cannot("find the cache folder")?;
        let cache = std::path::absolute(cache.join("remuda/testenv")).cannot("find the cache folder")?;
        let channel =
            env::var("REMUDA_TESTENV_CHANNEL").ok().filter(|url| !url.is_empty()).unwrap_or_else(|| {
                let config = ChannelConfig::default_with_root_dir(cache.clone());
                Channel::from_name("conda-forge", &config).base_url.to_string()
            });
        Ok(Self { cache, channel })
    }

    /// Returns the folder that holds the package's programs. It appears by a rename, so it is whole or absent.
    fn install(&self, package: &Package<'_>) -> Result<PathBuf> {
        let parent = self.cache.join(package.subdir);
        let target = parent.join(package.stem);
        let installed = || package.programs.iter().all(|program| target.join(program).is_file());
        if installed() {
            return Ok(target);
        }
        let action = format!("install {} into {}", package.stem, parent.display());
        let _lock = lock(&parent).cannot(&action)?;
        if installed() {
            return Ok(target);
        }

        // One name for every attempt, so that the next clears what a killed one left.
        let staging = parent.join("partial");
        let attempt = || {
            let (archive, programs) = (staging.join("archive"), staging.join("bin"));
            remove(&staging).and_then(|()| fs::create_dir_all(&programs)).cannot(&action)?;
            download::fetch(&self.channel, package, &archive)?;
            unpack::programs(package, &archive, &programs).cannot(&action)?;
            remove(&target).and_then(|()| fs::rename(&programs, &target)).cannot(&action)
        };
        let result = attempt();
        let _ = remove(&staging);
        result?;
        report(format_args!("installed {}", target.display()));
        Ok(target)
    }
}

/// The kernel releases the lock when its holder dies.
fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join("lock"))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            report(format_args!("waiting for another installation into {}", folder.display()));
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}

fn remove(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Writes past the test harness, which would hold back `eprintln!`.
fn report(progress: std::fmt::Arguments<'_>) {
    if !cfg!(test) {
        let _ = writeln!(io::stderr(), "remuda-testenv: {progress}");
    }
}
