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
//! With [`Builder::workloads`] it makes [`Pods`], which become ready, succeed or fail as you say, and whose logs and
//! commands you answer.
//! [`TestEnv::add_apiserver`] starts a second [`ApiServer`], whose etcd can be slow and whose watch cache can lag.
//! A [`FaultProxy`] stands between a client and the server, and breaks the requests you choose.
//! With the feature `explore`, `TestEnv::explore` tries an operator with faults and with spec changes.
//!
//! # Binaries
//!
//! `etcd`, `kube-apiserver` and `kube-controller-manager` come from the folder that `KUBEBUILDER_ASSETS` names. Without
//! that variable they are installed once, into `remuda/testenv` in the user's cache folder. [`Builder::kubernetes`], or
//! else `REMUDA_TESTENV_KUBERNETES`, chooses the version.
//!
//! On x86-64 Linux, Kubernetes 1.33 and 1.34 are downloaded from conda-forge, or from the mirror whose URL is in
//! `REMUDA_TESTENV_CHANNEL`. Kubernetes 1.37, and every version on macOS and on Arm, is built from source. That needs
//! Go 1.26 or later, and takes minutes.

mod admin;
mod apiserver;
mod audit;
mod builder;
mod claims;
mod cleanup;
mod control_plane;
mod crds;
mod credentials;
mod deployed;
mod env;
mod error;
mod etcd;
mod etcd_proxy;
mod etcd_server;
#[cfg(feature = "explore")]
pub mod explore;
mod install;
mod kubelet;
mod pods;
mod port;
mod process;
mod proxy;
mod proxy_thread;
mod rule;
mod support;
mod user;
mod version;
mod wait;
#[cfg(feature = "webhook")]
mod webhooks;

pub use apiserver::ApiServer;
pub use audit::AuditedRequest;
pub use builder::Builder;
pub use claims::ClaimRule;
pub use deployed::{Deployed, Grant, RoleReview};
pub use env::{Snapshot, TestEnv};
pub use error::{Error, Result};
pub use etcd_server::EtcdServer;
pub use http::Method;
pub use kubelet::{ContainerRequest, ExecAnswer};
pub use pods::{PodRule, PodState, Pods};
pub use proxy::{Fault, FaultProxy, Hold, Match, ProxiedRequest, Rule};
pub use user::User;
pub use version::KubernetesVersion;
pub use wait::{eventually, eventually_within};
#[cfg(feature = "webhook")]
pub use webhooks::RunningWebhooks;
