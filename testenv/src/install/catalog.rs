//! The pinned releases of etcd and Kubernetes: which to install for each Kubernetes version and platform.

use super::{
    conda::Package,
    go::{Module, Platform},
};
use crate::{Error, KubernetesVersion, Result};

pub(super) const ETCD: &str = "etcd";
pub(super) const APISERVER: &str = "kube-apiserver";
pub(super) const CONTROLLER_MANAGER: &str = "kube-controller-manager";

/// A release of etcd, and then one of Kubernetes.
pub(super) enum Releases {
    Prebuilt([Package<'static>; 2]),
    Source(Platform, [Module<'static>; 2]),
}

/// The Go module in this crate's folder `go/NAME-VERSION`, which the script `go/pin` writes.
macro_rules! pinned {
    ($name:literal, $version:literal, $programs:expr) => {
        Module {
            name: $name,
            version: $version,
            go_mod: include_str!(concat!("../../go/", $name, "-", $version, "/go.mod")),
            go_sum: include_str!(concat!("../../go/", $name, "-", $version, "/go.sum")),
            programs: $programs,
        }
    };
}

/// Chooses conda-forge's packages where they exist, and Go modules elsewhere. `os` and `arch` are Rust's names.
pub(super) fn releases(version: KubernetesVersion, os: &str, arch: &str) -> Result<Releases> {
    let platform = match (os, arch) {
        ("linux", "x86_64") => Platform { os: "linux", arch: "amd64" },
        ("linux", "aarch64") => Platform { os: "linux", arch: "arm64" },
        ("macos", "x86_64") => Platform { os: "darwin", arch: "amd64" },
        ("macos", "aarch64") => Platform { os: "darwin", arch: "arm64" },
        _ => return Err(Error::UnsupportedPlatform { platform: format!("{os} on {arch}") }),
    };
    Ok(match packages(version).filter(|_| (os, arch) == ("linux", "x86_64")) {
        Some(packages) => Releases::Prebuilt(packages),
        None => Releases::Source(platform, modules(version)),
    })
}

fn packages(version: KubernetesVersion) -> Option<[Package<'static>; 2]> {
    let etcd = Package {
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        programs: &[ETCD],
    };
    let (file, sha256) = match version {
        KubernetesVersion::V1_33 => (
            "kubernetes-server-1.33.4-hc050d84_0.conda",
            "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9",
        ),
        KubernetesVersion::V1_34 => (
            "kubernetes-server-1.34.3-h6950dcc_0.conda",
            "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        ),
        KubernetesVersion::V1_37 => return None,
    };
    Some([etcd, Package { file, sha256, programs: &[APISERVER, CONTROLLER_MANAGER] }])
}

fn modules(version: KubernetesVersion) -> [Module<'static>; 2] {
    let programs = &[
        (APISERVER, "k8s.io/kubernetes/cmd/kube-apiserver"),
        (CONTROLLER_MANAGER, "k8s.io/kubernetes/cmd/kube-controller-manager"),
    ];
    let kubernetes = match version {
        KubernetesVersion::V1_33 => pinned!("kubernetes", "1.33.4", programs),
        KubernetesVersion::V1_34 => pinned!("kubernetes", "1.34.3", programs),
        KubernetesVersion::V1_37 => pinned!("kubernetes", "1.37.3", programs),
    };
    [pinned!("etcd", "3.7.5", &[(ETCD, "go.etcd.io/etcd/server/v3")]), kubernetes]
}
