//! Watches that last while the last run of some parent needed them.
//!
//! A run subscribes to a watch as to a read. So a parent that no longer needs it, is deleted or leaves the scope lets go
//! by itself.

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

/// It ends when it is dropped.
pub(super) trait SharedWatch: Send + Sync + 'static {
    /// Why its holders must do without it, if they must.
    fn must_end(&self) -> Option<Cause> {
        None
    }
}

/// Each watch with those who hold it.
type Held<K, W> = HashMap<K, (Arc<W>, Arc<ReadTracker>)>;

/// The watches of one generating handler. `None` once it is unregistered. No watch is dropped under the lock.
pub(super) struct SharedWatches<K, W>(Arc<Mutex<Option<Held<K, W>>>>);

/// No change touches it, but it is woken with all who read the whole cache.
pub(super) fn whole_cache_query() -> CacheQuery {
    CacheQuery::Index("".into(), String::new())
}

impl<K: Clone + Eq + Hash + Send + 'static, W: SharedWatch> SharedWatches<K, W> {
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

    /// The watch, which the running parent does not come to hold.
    pub fn peek(&self, key: &K) -> Option<Arc<W>> {
        self.0.lock().as_ref()?.get(key).map(|(watch, _)| watch.clone())
    }

    /// Has the running parent hold the watch. It subscribes under the lock, so no sweep falls between.
    pub fn hold(&self, key: &K) -> Option<Arc<W>> {
        let watches = self.0.lock();
        let (watch, holders) = watches.as_ref()?.get(key)?;
        Run::track(holders, whole_cache_query);
        Some(watch.clone())
    }

    /// The same, with `fresh` unless another run came first.
    pub fn hold_or(&self, key: &K, fresh: &Arc<W>, tasks: &Tasks) -> Option<Arc<W>> {
        let mut watches = self.0.lock();
        let (watch, holders) =
            watches.as_mut()?.entry(key.clone()).or_insert_with(|| (fresh.clone(), Arc::default()));
        Run::track(holders, whole_cache_query);
        let watch = watch.clone();
        drop(watches);
        if Arc::ptr_eq(&watch, fresh) {
            tasks.spawn(Self(self.0.clone()).sweep(key.clone()));
        }
        Some(watch)
    }

    /// Each watch has one such task, and only that takes it out.
    async fn sweep(self, key: K) {
        loop {
            sleep(SWEEP_EVERY).await;
            let Some(watch) = self.peek(&key) else { return };
            let must_end = watch.must_end();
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
