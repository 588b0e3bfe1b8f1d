//! Watches of children that the parents of one generating handler share, and that end when no parent needs them.
//!
//! A run *holds* a watch by recording a tracked read of it. Tracked reads end by themselves, so a parent lets go when
//! it stops needing the watch, is deleted, or leaves the scope. A watch with no holder ends.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    Registration,
    cache::{CacheQuery, Cause, ReadTracker, Run, wake_all},
    support::Tasks,
};

/// How often a watch is asked whether it is still of use.
const SWEEP_EVERY: Duration = Duration::from_secs(2);

/// If a watch must end although it has holders, gives the cause with which they run again.
type MustEnd<W> = fn(&W) -> Option<Cause>;

/// Each watch with those who hold it. A watch ends when it is dropped.
type Held<K, W> = HashMap<K, (Arc<W>, Arc<ReadTracker>)>;

/// The watches of one generating handler. `None` once it is unregistered. No watch is dropped under the lock.
pub(super) struct SharedWatches<K, W>(Arc<Mutex<Option<Held<K, W>>>>);

/// A query that no single change matches. Its key is woken only when all the readers of the cache are.
pub(super) fn whole_cache_query() -> CacheQuery {
    CacheQuery::Index("".into(), String::new())
}

impl<K: Clone + Eq + Hash + Send + 'static, W: Send + Sync + 'static> SharedWatches<K, W> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(HashMap::new()))))
    }

    /// Ends the watches.
    pub fn registration(&self) -> Registration {
        let watches = self.0.clone();
        Registration::new(move || {
            let _dropped = watches.lock().take();
        })
    }

    /// The watch, without making the running parent hold it.
    pub fn peek(&self, key: &K) -> Option<Arc<W>> {
        self.0.lock().as_ref()?.get(key).map(|(watch, _)| watch.clone())
    }

    /// Makes the running parent hold the watch. That happens under the lock, so the sweep cannot end the watch in
    /// between.
    pub fn hold(&self, key: &K) -> Option<Arc<W>> {
        let watches = self.0.lock();
        let (watch, holders) = watches.as_ref()?.get(key)?;
        Run::track(holders, whole_cache_query);
        Some(watch.clone())
    }

    /// The same, adding `fresh` as the watch unless another run has added one first.
    pub fn hold_or(&self, key: &K, fresh: &Arc<W>, must_end: MustEnd<W>, tasks: &Tasks) -> Option<Arc<W>> {
        let mut watches = self.0.lock();
        let (watch, holders) =
            watches.as_mut()?.entry(key.clone()).or_insert_with(|| (fresh.clone(), Arc::default()));
        Run::track(holders, whole_cache_query);
        let watch = watch.clone();
        drop(watches);
        if Arc::ptr_eq(&watch, fresh) {
            tasks.spawn(Self(self.0.clone()).sweep(key.clone(), must_end));
        }
        Some(watch)
    }

    /// Ends the watch when it has no holder. Each watch has one such task, and nothing else removes a single watch.
    async fn sweep(self, key: K, must_end: MustEnd<W>) {
        loop {
            sleep(SWEEP_EVERY).await;
            let Some(watch) = self.peek(&key) else { return };
            let must_end = must_end(&watch);
            let mut lock = self.0.lock();
            let Some(watches) = lock.as_mut() else { return };
            if must_end.is_none() && watches.get(&key).is_some_and(|(_, holders)| !holders.is_empty()) {
                continue;
            }
            let ended = watches.remove(&key);
            drop(lock);
            if let Some(((_, holders), cause)) = ended.zip(must_end) {
                wake_all(holders.all(), &cause.into());
            }
            return;
        }
    }
}
