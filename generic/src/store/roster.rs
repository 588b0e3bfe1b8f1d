//! Makes a repeated list of everything cheap.
//!
//! Fetching each object from its entry costs a lock and several cache misses. A roster keeps the decoded objects in
//! order beside their entries, so that a list need only compare addresses, and decode what has changed.

use std::{any::Any, sync::Arc};

use parking_lot::Mutex;

use super::{Entry, Store, entry::READS_TO_PIN};

type Roster<K> = Mutex<Vec<(Arc<Entry>, Option<Arc<K>>)>>;

/// One for each Rust type that is listed.
#[derive(Default)]
pub(super) struct Rosters(Mutex<Vec<Usage>>);

struct Usage {
    roster: Arc<dyn Any + Send + Sync>,
    /// Lists since the last sweep.
    lists: u8,
    /// Whether there have been enough in one period to fill the roster.
    kept: bool,
}

impl Rosters {
    /// Counts a list, and gives the roster if lists are frequent enough to have one.
    fn note_list<K: Send + Sync + 'static>(&self) -> Option<Arc<Roster<K>>> {
        let mut all = self.0.lock();
        if !all.iter().any(|usage| usage.roster.is::<Roster<K>>()) {
            all.push(Usage { roster: Arc::<Roster<K>>::default(), lists: 0, kept: false });
        }
        let usage = all.iter_mut().find(|usage| usage.roster.is::<Roster<K>>())?;
        usage.lists = usage.lists.saturating_add(1);
        usage.kept |= usage.lists >= READS_TO_PIN;
        usage.kept.then(|| usage.roster.clone().downcast().ok())?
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
        let roster = self.rosters.note_list::<K>().unwrap_or_default();
        let mut roster = roster.lock();
        let contents = self.contents.read();
        let is_current = roster.len() == contents.len()
            && contents.within(None).zip(&*roster).all(|(entry, (listed, _))| Arc::ptr_eq(entry, listed));
        if !is_current {
            let mut earlier = std::mem::take(&mut *roster).into_iter().peekable();
            roster.extend(contents.within(None).map(|entry| {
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

        let mut objects = Vec::with_capacity(roster.len());
        for (entry, object) in &mut *roster {
            if object.is_none() {
                *object = decode(entry)?;
            }
            objects.extend(object.clone());
        }
        Ok(objects)
    }
}
