//! Handles the finalizers that remote clusters' handlers have put on parents, when those handlers cannot run.
//!
//! - The finalizers of a cluster that has been out of the set for the whole grace period are removed. The time counts
//!   only in this process, and only while the set of clusters is known.
//! - A parent whose deletion waits for a failing cluster gets a warning and an event.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use remuda_rest::{Key, ResourceType, Rest};

use tokio::time::{Instant, MissedTickBehavior, interval};

use super::names;
use crate::{
    Backoff, Kind, SharedControllerFactory, When,
    cache::{Entry, SharedInformer},
    factory::set_finalizers,
    support::{Head, Queue, report_key},
};

/// How often the set of clusters is checked, and also a parent whose deletion waits for a cluster.
const PERIOD: Duration = Duration::from_secs(1);

/// The clusters of a set by name, each with whether it is failing.
pub type ClusterHealth = BTreeMap<String, bool>;

/// Answers `None` while the set is not known for sure.
pub type ClusterHealthFn = Arc<dyn Fn() -> Option<ClusterHealth> + Send + Sync>;

/// Starts the cache of `K`, and the task on the leader.
pub fn manage_cluster_finalizers<K: Kind>(
    home: &SharedControllerFactory,
    set: &str,
    grace: Duration,
    members: ClusterHealthFn,
) {
    let informer = home.core.controller::<K>(&ResourceType::of::<K>()).shared.informer.clone();
    informer.request_watch();
    let mut releaser = FinalizerRemover {
        informer,
        rest: home.rest().clone(),
        set: names::set_digest(set),
        grace,
        members,
        queue: Queue::new(Backoff::default()),
        present: None,
        absent_since: HashMap::new(),
        warned: HashSet::new(),
    };
    home.spawn("cluster finalizers", When::Leading, async move |stop| {
        stop.run_until_cancelled(releaser.run()).await;
        Ok(())
    });
}

struct FinalizerRemover {
    informer: Arc<SharedInformer>,
    rest: Rest,
    /// The set's digest.
    set: String,
    grace: Duration,
    members: ClusterHealthFn,
    queue: Queue<Key>,
    /// By digest, each cluster's name and whether it is failing.
    present: Option<HashMap<String, (String, bool)>>,
    /// By digest, when a finalizer was first found without its cluster.
    absent_since: HashMap<String, Instant>,
    /// The parents whose deletion is blocked, and that have had their warning.
    warned: HashSet<Key>,
}

impl FinalizerRemover {
    async fn run(&mut self) {
        let queue = self.queue.clone();
        let listening = self.informer.listen_if_served(move |change| {
            change.latest().into_iter().for_each(|entry| queue.add(entry.key().clone()));
        });
        let _listening = listening.guard();
        let queue = self.queue.clone();
        let mut ticks = interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let key = tokio::select! {
                biased;
                _ = ticks.tick() => None,
                key = queue.next() => key,
            };
            match key {
                Some(key) => self.visit(&key).await,
                None => self.refresh(),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn refresh(&mut self) {
        let by_digest = |(name, fails): (String, bool)| (names::cluster_digest(&name), (name, fails));
        let now = (self.members)().map(|members| members.into_iter().map(by_digest).collect());
        let before = std::mem::replace(&mut self.present, now);
        let Some(present) = &self.present else { return self.absent_since.clear() };
        // Keep an entry past the grace period, long enough to visit every parent. Dropping it early only delays them.
        let kept = self.grace.saturating_add(Duration::from_secs(600));
        self.absent_since.retain(|cluster, since| !present.contains_key(cluster) && since.elapsed() < kept);
        if before.is_none_or(|before| before.keys().any(|cluster| !present.contains_key(cluster))) {
            self.informer.store.all().iter().for_each(|entry| self.queue.add(entry.key().clone()));
        }
    }

    async fn visit(&mut self, key: &Key) {
        let Some(parent) = self.informer.store.get(key) else {
            self.warned.remove(key);
            return self.queue.forget(key);
        };
        let mut finalizers: Vec<String> = parent.with_json(|json| {
            Head::parse(json).map(|head| head.finalizers().map(str::to_owned).collect()).unwrap_or_default()
        });
        if parent.is_deleting() {
            self.warn_if_held(&parent, &finalizers);
        }
        if !finalizers.iter().any(|finalizer| self.is_due(key, finalizer)) {
            return self.queue.forget(key);
        }
        // The cluster may have come back since the last tick.
        self.refresh();
        let released: Vec<_> = finalizers.extract_if(.., |finalizer| self.is_due(key, finalizer)).collect();
        if released.is_empty() {
            return;
        }
        let resource = &self.informer.resource;
        let kind = resource.api().kind.as_str();
        let released = released.join(", ");
        match set_finalizers(&self.rest, resource, key, parent.version(), &finalizers).await {
            Ok(()) => {
                tracing::info!(kind, %key, "removed the finalizers {released}, because their cluster was removed; its children stay");
            }
            Err(error) => {
                self.queue.add_rate_limited(key.clone());
                if !error.is_conflict() && !error.is_not_found() {
                    report_key!(ERROR, resource, key, "cannot remove the finalizers {released}: {error}");
                }
            }
        }
    }

    /// Whether the finalizer's cluster is gone for good. If it may yet be, the parent is queued for then.
    fn is_due(&mut self, parent: &Key, finalizer: &str) -> bool {
        let is_absent = |cluster: &&str| self.present.as_ref().is_some_and(|all| !all.contains_key(*cluster));
        let Some(cluster) = names::cluster_of(finalizer, &self.set).filter(is_absent) else { return false };
        let since = self.absent_since.entry(cluster.to_owned()).or_insert_with(Instant::now);
        let left = self.grace.saturating_sub(since.elapsed());
        if !left.is_zero() {
            self.queue.add_after(parent.clone(), left);
        }
        left.is_zero()
    }

    fn warn_if_held(&mut self, parent: &Entry, finalizers: &[String]) {
        let key = parent.key();
        let clusters = finalizers.iter().filter_map(|finalizer| names::cluster_of(finalizer, &self.set));
        let clusters: Vec<_> = clusters.collect();
        if clusters.is_empty() {
            return;
        }
        self.queue.add_after(key.clone(), PERIOD);
        let mut present = clusters.into_iter().filter_map(|cluster| self.present.as_ref()?.get(cluster));
        let Some((cluster, _)) = present.find(|(_, fails)| *fails) else {
            self.warned.remove(key);
            return;
        };
        if !self.warned.insert(key.clone()) {
            return;
        }
        let note = format!(
            "the deletion waits for the cluster {cluster}, which is failing; restore the cluster, or remove it to orphan its children"
        );
        report_key!(WARN, self.informer.resource, key, "{note}");
        self.informer.context.record_warning(&self.informer.resource, parent, "ClusterFailing", note);
    }
}
