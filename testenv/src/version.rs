//! The choice of a Kubernetes version.

use std::{env, fmt, str::FromStr};

use crate::{
    Error, Result,
    admin::{Admin, text},
    error::Context,
};

const VARIABLE: &str = "REMUDA_TESTENV_KUBERNETES";

/// A version of Kubernetes that a [`TestEnv`](crate::TestEnv) can install. It is written as in `1.33`.
///
/// It need not be the version that `k8s-openapi` is compiled for, so one build can be tested on each.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum KubernetesVersion {
    /// Kubernetes 1.33.
    V1_33,
    /// Kubernetes 1.34.
    #[default]
    V1_34,
}

impl KubernetesVersion {
    const ALL: &[Self] = &[Self::V1_33, Self::V1_34];

    /// The version that `REMUDA_TESTENV_KUBERNETES` names, if it is set.
    pub(crate) fn from_env() -> Result<Option<Self>> {
        let named = env::var_os(VARIABLE).filter(|name| !name.is_empty());
        named.map(|name| name.to_string_lossy().parse().cannot(format!("use {VARIABLE}"))).transpose()
    }

    /// Fails unless the server is of this version, which one from `KUBEBUILDER_ASSETS` need not be.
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
