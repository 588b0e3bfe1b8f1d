//! A real etcd and kube-apiserver on loopback, for tests and demos.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use remuda_testenv::TestEnv;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let env = TestEnv::start().await?;
//! let config_maps = kube::Api::<ConfigMap>::namespaced(env.client()?, &env.namespace().await?);
//! assert!(config_maps.list(&Default::default()).await?.items.is_empty());
//! # Ok(())
//! # }
//! ```
//!
//! A [`TestEnv`] gives clients, namespaces and [`User`]s, and can restart or roll back its server.
//! With [`Builder::workloads`] it makes [`Pods`], which become ready, succeed or fail as you say.
//! [`TestEnv::add_apiserver`] starts a second [`ApiServer`], whose etcd can be slow and whose watch cache can lag.
//! A [`FaultProxy`] stands between a client and the server, and breaks the requests you choose.
//! With the feature `explore`, `TestEnv::explore` crash-tests an operator.
//!
//! # Binaries
//!
//! `etcd`, `kube-apiserver` and `kube-controller-manager` come from the folder that `KUBEBUILDER_ASSETS`
//! names. Without it, on x86-64 Linux, they are installed once from conda-forge into `remuda/testenv` in the
//! user's cache folder. `REMUDA_TESTENV_CHANNEL` gives the URL of a mirror of that channel.
//! [`Builder::kubernetes`], or else `REMUDA_TESTENV_KUBERNETES`, chooses the version.

mod admin;
mod apiserver;
mod audit;
mod builder;
mod control_plane;
mod crds;
mod credentials;
mod deployed;
mod env;
mod error;
mod etcd;
mod etcd_proxy;
#[cfg(feature = "explore")]
pub mod explore;
mod folder;
mod install;
mod node;
mod pods;
mod port;
mod process;
mod proxy;
mod user;
mod version;
mod wait;
#[cfg(feature = "webhook")]
mod webhooks;

pub use apiserver::ApiServer;
pub use audit::AuditedRequest;
pub use builder::Builder;
pub use deployed::{Deployed, Grant, RoleReview};
pub use env::{Snapshot, TestEnv};
pub use error::{Error, Result};
pub use http::Method;
pub use pods::{PodRule, PodState, Pods};
pub use proxy::{Fault, FaultProxy, Hold, Match, ProxiedRequest, Rule};
pub use user::User;
pub use version::KubernetesVersion;
pub use wait::{eventually, eventually_within};
#[cfg(feature = "webhook")]
pub use webhooks::RunningWebhooks;
