//! Makes a repeated list of everything cheap.
//!
//! Fetching each object from its entry costs a lock and several cache misses. A list cache keeps the decoded objects in
//! order beside their entries, so that a list need only compare addresses, and decode what has changed.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

use super::{Entry, Store, entry::READS_TO_PIN};

type ListCache<K> = Mutex<Vec<(Arc<Entry>, Option<Arc<K>>)>>;

/// One for each Rust type that is listed.
#[derive(Default)]
pub(super) struct ListCaches(Mutex<Vec<ListUsage>>);

struct ListUsage {
    cache: Arc<dyn Any + Send + Sync>,
    /// Lists since the last sweep.
    lists: u8,
    /// Whether there have been enough in one period to fill it.
    kept: bool,
}

impl ListCaches {
    /// Counts a list, and gives the list cache if lists are frequent enough to have one.
    fn note_list<K: Send + Sync + 'static>(&self) -> Option<Arc<ListCache<K>>> {
        let mut all = self.0.lock();
        if !all.iter().any(|usage| usage.cache.is::<ListCache<K>>()) {
            all.push(ListUsage { cache: Arc::<ListCache<K>>::default(), lists: 0, kept: false });
        }
        let usage = all.iter_mut().find(|usage| usage.cache.is::<ListCache<K>>())?;
        usage.lists = usage.lists.saturating_add(1);
        usage.kept |= usage.lists >= READS_TO_PIN;
        usage.kept.then(|| usage.cache.clone().downcast().ok())?
    }

    pub fn sweep(&self) {
        let _unused: Vec<_> =
            self.0.lock().extract_if(.., |usage| std::mem::take(&mut usage.lists) == 0).collect();
    }
}

impl Store {
    /// Every object in key order, as `decode` gives it. What it leaves out, it is asked about again next time.
    pub fn read_all<K: Send + Sync + 'static, E>(
        &self,
        decode: impl Fn(&Arc<Entry>) -> Result<Option<Arc<K>>, E>,
    ) -> Result<Vec<Arc<K>>, E> {
        let shared = self.list_caches.note_list::<K>().unwrap_or_default();
        let mut cache = shared.lock();
        let contents = self.contents.read();
        let is_current = cache.len() == contents.len()
            && contents.within(None).zip(&*cache).all(|(entry, (listed, _))| Arc::ptr_eq(entry, listed));
        if !is_current {
            let mut earlier = std::mem::take(&mut *cache).into_iter().peekable();
            cache.extend(contents.within(None).map(|entry| {
                let is_past = |(listed, _): &(Arc<Entry>, _)| {
                    !Arc::ptr_eq(listed, entry) && listed.key().as_str() <= entry.key().as_str()
                };
                while earlier.next_if(is_past).is_some() {}
                earlier
                    .next_if(|(listed, _)| Arc::ptr_eq(listed, entry))
                    .unwrap_or_else(|| (entry.clone(), None))
            }));
        }
        drop(contents);

        let mut objects = Vec::with_capacity(cache.len());
        let mut missing = Vec::new();
        for (position, (entry, object)) in cache.iter().enumerate() {
            objects.push(object.clone());
            if object.is_none() {
                missing.push((position, entry.clone()));
            }
        }
        drop(cache);

        for (position, entry) in &missing {
            objects[*position] = decode(entry)?;
        }
        // Another reader may have moved the entries meanwhile. What it has moved is decoded again next time.
        let mut cache = shared.lock();
        for (position, entry) in &missing {
            if let Some((_, object)) =
                cache.get_mut(*position).filter(|(listed, _)| Arc::ptr_eq(listed, entry))
            {
                object.clone_from(&objects[*position]);
            }
        }
        drop(cache);
        #[allow(clippy::filter_map_identity, reason = "unlike flatten, it collects in place")]
        Ok(objects.into_iter().filter_map(|object| object).collect())
    }
}
