//! Watches the Secrets that hold kubeconfigs, and adds, updates and removes the clusters of a set to match.
//!
//! The Secrets are watched by a factory of their own, so that their selector and the program's options for Secrets do
//! not affect each other.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use remuda_generic::{CacheOf, EventStream, NotReady, RunError, prelude::*};
use tokio_util::sync::CancellationToken;

use super::membership::{ClusterAccess, Membership};

/// The keys that may hold the kubeconfig. Cluster API uses the second.
const KEYS: [&str; 2] = ["kubeconfig", "value"];
/// Cluster API puts this label on every Secret of a cluster: its kubeconfigs, its CAs and its machines' bootstrap data.
const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/cluster-name";

pub(super) struct KubeconfigSecrets {
    factory: SharedControllerFactory,
    cache: CacheOf<Secret>,
    membership: Membership,
    /// Held from reading the cache until the set is changed, so that an older read never replaces a newer one.
    syncing: Mutex<()>,
    /// Whether the cache of Secrets has caught up since this process became the leader.
    caught_up: AtomicBool,
    synced: AtomicBool,
}

impl KubeconfigSecrets {
    pub fn new(
        home: &SharedControllerFactory,
        namespace: String,
        labels: Selector,
        membership: Membership,
    ) -> Self {
        let options = KindOptions::new().namespace(namespace).labels(labels).resync(None);
        let factory =
            SharedControllerFactory::builder().defaults(options).build(home.rest().client().clone());
        Self {
            cache: factory.controller::<Secret>().cache().skipping_undecodable(),
            factory,
            membership,
            syncing: Mutex::default(),
            caught_up: AtomicBool::new(false),
            synced: AtomicBool::new(false),
        }
    }

    pub fn readiness(&self) -> Result<(), NotReady> {
        self.factory.readiness()
    }

    /// Whether the set is up to date, so that a cluster that it lacks is known to have no Secret.
    pub fn are_known(&self) -> bool {
        let is_current = self.caught_up.load(Ordering::Acquire) && self.synced.load(Ordering::Acquire);
        is_current && self.readiness().is_ok()
    }

    pub async fn follow(&self, stop: CancellationToken) -> Result<(), RunError> {
        let events: EventStream<Secret> = self.factory.controller::<Secret>().informer().events();
        let follow = async {
            drop(self.factory.ready().await);
            self.sync();
            let mut batches = events.ready_chunks(1024);
            while batches.next().await.is_some() {
                self.sync();
            }
        };
        tokio::join!(self.factory.run(stop.cancelled()), stop.run_until_cancelled(follow)).0
    }

    /// A new leader calls this, because a standby's watch may lag. If the Secrets cannot be listed, the informer
    /// reports that, and the set is corrected once they can.
    pub async fn catch_up(&self) {
        drop(self.factory.catch_up().await);
        self.sync();
        self.caught_up.store(true, Ordering::Release);
    }

    fn sync(&self) {
        let _syncing = self.syncing.lock();
        let Ok(secrets) = self.cache.list(None, &Selector::everything()) else { return };
        let secrets = secrets.iter().filter(|secret| describes_a_cluster(secret));
        let sources: Vec<_> = secrets.map(|secret| (secret.name_any(), source_of(secret))).collect();
        self.membership.replace_from_secrets(sources);
        self.synced.store(true, Ordering::Release);
    }
}

/// Of Cluster API's Secrets, only `<cluster>-kubeconfig` describes a cluster. The key `value` proves nothing, since
/// bootstrap data uses it too.
fn describes_a_cluster(secret: &Secret) -> bool {
    let Some(cluster) = secret.labels().get(CLUSTER_API_LABEL) else { return true };
    secret.name_any() == format!("{cluster}-kubeconfig")
        || secret.data.as_ref().is_some_and(|data| data.contains_key("kubeconfig"))
}

fn source_of(secret: &Secret) -> ClusterAccess {
    let kubeconfig = KEYS.iter().find_map(|key| secret.data.as_ref()?.get(*key));
    ClusterAccess::Secret { secret: Key::of(secret), kubeconfig: kubeconfig.map(|bytes| bytes.0.clone()) }
}
