//! The Kubernetes versions that a test environment can run, and how one is chosen.

use std::{env, fmt, str::FromStr};

use crate::{
    Error, Result,
    admin::{Admin, text},
    error::Context,
};

const VARIABLE: &str = "REMUDA_TESTENV_KUBERNETES";

/// A version of Kubernetes that a [`TestEnv`](crate::TestEnv) can install. It is written as in `1.33`.
///
/// It need not be the version that `k8s-openapi` is compiled for, so one build can be tested on every version.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum KubernetesVersion {
    /// Kubernetes 1.33.
    V1_33,
    /// Kubernetes 1.34.
    #[default]
    V1_34,
    /// Kubernetes 1.37, with etcd 3.7. Both are built from source, which needs Go.
    V1_37,
}

impl KubernetesVersion {
    const ALL: &[Self] = &[Self::V1_33, Self::V1_34, Self::V1_37];

    /// The version that the builder names, or else the one that `REMUDA_TESTENV_KUBERNETES` names, if any.
    pub(crate) fn chosen(by_builder: Option<Self>) -> Result<Option<Self>> {
        let named = env::var_os(VARIABLE).filter(|name| !name.is_empty());
        let named = named.map(|name| name.to_string_lossy().parse().cannot(format!("use {VARIABLE}")));
        by_builder.map(Ok).or(named).transpose()
    }

    /// Fails unless the server has this version. A server from `KUBEBUILDER_ASSETS` may have another.
    pub(crate) async fn verify(self, admin: &Admin) -> Result<()> {
        let answer = admin.get("/version").await.cannot("read the server's version")?;
        let actual = text(&answer["gitVersion"]);
        if actual.starts_with(&format!("v{self}.")) {
            return Ok(());
        }
        Err(format!("kube-apiserver is {actual}; unset KUBEBUILDER_ASSETS to have {self} installed"))
            .cannot(format!("start Kubernetes {self}"))
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V1_33 => "1.33",
            Self::V1_34 => "1.34",
            Self::V1_37 => "1.37",
        })
    }
}

impl FromStr for KubernetesVersion {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.iter().copied().find(|version| version.to_string() == name);
        let choices: Vec<_> = Self::ALL.iter().map(ToString::to_string).collect();
        known
            .ok_or(format!("the versions are {}", choices.join(", ")))
            .cannot(format!("find Kubernetes {name:?}"))
    }
}
