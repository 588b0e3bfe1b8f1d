//! Keeps a set in step with the Secrets that describe its clusters.
//!
//! They have a factory of their own, so that their selector and the program's options for Secrets do not meet.

use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use remuda_generic::{CacheOf, EventStream, NotReady, RunError, prelude::*};
use tokio_util::sync::CancellationToken;

use super::membership::{Membership, Source};

/// The second is Cluster API's.
const KEYS: [&str; 2] = ["kubeconfig", "value"];
/// Cluster API puts this label on every Secret of a cluster: its kubeconfigs, its CAs and its machines' bootstrap data.
const CLUSTER_API_LABEL: &str = "cluster.x-k8s.io/cluster-name";

pub(super) struct Secrets {
    factory: SharedControllerFactory,
    cache: CacheOf<Secret>,
    membership: Membership,
    /// Held from reading the cache to changing the set, so that an older read never replaces a newer one.
    syncing: Mutex<()>,
    /// Whether the set has shown the Secrets since this process began to lead.
    caught_up: AtomicBool,
    synced: AtomicBool,
}

impl Secrets {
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

    /// Whether a cluster that the set lacks is known to have no Secret.
    pub fn are_known(&self) -> bool {
        self.caught_up.load(Ordering::Acquire)
            && self.synced.load(Ordering::Acquire)
            && self.readiness().is_ok()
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

    /// A standby's watch may lag. A cache that cannot be listed is reported by its informer, and heals the set later.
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
        self.membership.describe(sources);
        self.synced.store(true, Ordering::Release);
    }
}

/// Of Cluster API's Secrets, only `<cluster>-kubeconfig` does. The key does not tell, since bootstrap data is in `value` too.
fn describes_a_cluster(secret: &Secret) -> bool {
    let Some(cluster) = secret.labels().get(CLUSTER_API_LABEL) else { return true };
    secret.name_any() == format!("{cluster}-kubeconfig")
        || secret.data.as_ref().is_some_and(|data| data.contains_key("kubeconfig"))
}

fn source_of(secret: &Secret) -> Source {
    let kubeconfig = KEYS.iter().find_map(|key| secret.data.as_ref()?.get(*key));
    Source::Secret { secret: Key::of(secret), kubeconfig: kubeconfig.map(|bytes| bytes.0.clone()) }
}
