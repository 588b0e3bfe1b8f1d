//! The shared record of which clusters a set has, how to reach each cluster, and its status. No I/O.

use std::{collections::BTreeMap, fmt, sync::Arc};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use remuda_generic::{__private::ClusterHealth, Key};
use remuda_rest::inline_config;
use tokio::sync::watch;

use super::{ClusterFault, ClusterStatus};

/// How to reach a cluster. This holds credentials, and so has no `Debug`. Each change makes a new `Arc`.
pub(super) enum ClusterAccess {
    Config(Box<kube::Config>),
    Secret { secret: Key, kubeconfig: Option<Vec<u8>> },
}

impl ClusterAccess {
    pub fn config(&self) -> Result<kube::Config, ClusterFault> {
        match self {
            Self::Config(config) => Ok(kube::Config::clone(config)),
            Self::Secret { secret, kubeconfig: None } => Err(ClusterFault::NoKubeconfig(secret.clone())),
            Self::Secret { secret, kubeconfig: Some(text) } => inline_config(text)
                .map_err(|cause| ClusterFault::InvalidKubeconfig { secret: secret.clone(), cause }),
        }
    }

    fn has_kubeconfig_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Secret { kubeconfig: one, .. }, Self::Secret { kubeconfig: other, .. }) => one == other,
            _ => false,
        }
    }
}

#[derive(Default)]
pub(super) struct MembershipState {
    inserted: BTreeMap<String, Arc<ClusterAccess>>,
    from_secrets: BTreeMap<String, Arc<ClusterAccess>>,
    /// The status of each cluster that has a supervisor. A change of status alone wakes no subscriber.
    statuses: BTreeMap<String, ClusterStatus>,
}

impl MembershipState {
    pub fn source(&self, name: &str) -> Option<&Arc<ClusterAccess>> {
        self.inserted.get(name).or_else(|| self.from_secrets.get(name))
    }

    /// A name appears twice if the cluster was inserted and also has a Secret.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.inserted.keys().chain(self.from_secrets.keys())
    }
}

/// Clones share the same state.
#[derive(Clone, Default)]
pub(super) struct Membership(watch::Sender<MembershipState>);

impl Membership {
    /// The receiver wakes whenever a cluster is added or removed, or its configuration changes.
    pub fn subscribe(&self) -> watch::Receiver<MembershipState> {
        self.0.subscribe()
    }

    pub fn source(&self, name: &str) -> Option<Arc<ClusterAccess>> {
        self.0.borrow().source(name).cloned()
    }

    /// Waits until the cluster is removed, or has another configuration than `source`.
    pub async fn outdated(&self, name: &str, source: &Arc<ClusterAccess>) {
        let is_outdated =
            |state: &MembershipState| state.source(name).is_none_or(|now| !Arc::ptr_eq(now, source));
        drop(self.subscribe().wait_for(is_outdated).await);
    }

    pub fn insert(&self, name: &str, source: ClusterAccess) {
        self.0.send_modify(|state| drop(state.inserted.insert(name.to_owned(), Arc::new(source))));
    }

    pub fn remove(&self, name: &str) -> bool {
        self.0.send_if_modified(|state| state.inserted.remove(name).is_some())
    }

    /// Replaces all clusters that come from Secrets. A cluster whose kubeconfig is unchanged keeps its `Arc`.
    pub fn replace_from_secrets(&self, sources: impl IntoIterator<Item = (String, ClusterAccess)>) {
        self.0.send_modify(|state| {
            let mut before = std::mem::take(&mut state.from_secrets);
            for (name, source) in sources {
                let same = before.remove(&name).filter(|known| known.has_kubeconfig_of(&source));
                state.from_secrets.insert(name, same.unwrap_or_else(|| Arc::new(source)));
            }
        });
    }

    /// Returns the previous status.
    pub fn set_status(&self, name: &str, status: Option<ClusterStatus>) -> Option<ClusterStatus> {
        let mut before = None;
        self.0.send_if_modified(|state| {
            before = match status {
                Some(status) => state.statuses.insert(name.to_owned(), status),
                None => state.statuses.remove(name),
            };
            false
        });
        before
    }

    pub fn statuses(&self) -> BTreeMap<String, ClusterStatus> {
        let state = self.0.borrow();
        let mut all: BTreeMap<_, _> =
            state.names().map(|name| (name.clone(), ClusterStatus::Standby)).collect();
        all.extend(state.statuses.clone());
        all
    }

    /// Each cluster's name, and whether it is failing. A removed cluster counts until its handlers have ended, since
    /// they may still add a finalizer.
    pub fn health(&self) -> ClusterHealth {
        let statuses = self.statuses().into_iter();
        statuses.map(|(name, status)| (name, matches!(status, ClusterStatus::Failing(_)))).collect()
    }
}

pub(super) struct ReadyGauge(pub Membership);

impl Collector for ReadyGauge {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "1 while the cluster answers and its caches are watching, and 0 otherwise";
        let mut family = encoder.encode_descriptor("remuda_cluster_ready", help, None, MetricType::Gauge)?;
        for (name, status) in self.0.statuses() {
            if !matches!(status, ClusterStatus::Standby) {
                let is_ready = i64::from(matches!(status, ClusterStatus::Ready));
                family.encode_family(&[("cluster", name.as_str())])?.encode_gauge(&is_ready)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for ReadyGauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadyGauge").finish_non_exhaustive()
    }
}
