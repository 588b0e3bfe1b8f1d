//! What the process remembers between calls of `apply` for one set, mostly to skip work.
//!
//! A restart loses this memory, which mostly costs time. One thing is lost for good: if the process stops after deleting an
//! object that it is replacing, the new object lacks the fields that other writers had set on the old one.

mod backoff;

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use remuda_rest::{RateLimit, ResourceType};
use serde_json::Value;
use tokio::time::Instant;

pub(crate) use self::backoff::{Recheck, RepairBackoff};
use crate::{KeepReason, format::owner::SearchLocation};

/// Bounds the memory: a set that is never cleaned up is forgotten once twice this many others have been applied.
const SETS_IN_A_GENERATION: usize = 100_000;

/// Locked for the length of a pass, so that the passes of one set never overlap.
pub(crate) type SetLock = Arc<tokio::sync::Mutex<SetMemory>>;

/// The memory of all sets, which the copies of one `Apply` share.
#[derive(Default)]
pub(crate) struct Memory {
    /// Randomly keyed, so that nobody can craft inputs that collide.
    hasher: RandomState,
    quick_hasher: foldhash::quality::RandomState,
    generations: Mutex<[HashMap<u64, SetLock>; 2]>,
    pub kinds_in_use: tokio::sync::Mutex<Option<KindsInUse>>,
    /// For each cache with a label selector, the sets that may have a member which the selector does not match.
    pub partly_cached_sets: tokio::sync::Mutex<HashMap<u64, HashSet<u64>>>,
}

/// The result of a scan for the kinds that have a member of any set.
#[derive(Clone)]
pub(crate) struct KindsInUse {
    pub at: Instant,
    /// The namespace in which a kind was searched if listing it in all namespaces was forbidden.
    pub fallback_namespace: Option<Arc<str>>,
    pub kinds: Vec<ResourceType>,
    /// No list failed during the scan.
    pub complete: bool,
}

/// What is remembered about one set.
#[derive(Default, Clone)]
pub(crate) struct SetMemory {
    /// By each child's `memory_key`.
    pub children: HashMap<u64, ChildMemory>,
    pub locations: BTreeSet<SearchLocation>,
    /// Every kind has been scanned, so `locations` is complete.
    pub is_scanned: bool,
    pub limit: Option<Arc<RateLimit>>,
    /// Boxed, since few sets need it.
    pub extras: Option<Box<Extras>>,
}

/// What only a few sets need to remember between passes.
#[derive(Default, Clone)]
pub(crate) struct Extras {
    /// By UID, the Namespaces and CRDs that were not pruned because of their contents.
    pub kept: HashMap<String, (KeepReason, Recheck)>,
    /// By the child's `memory_key`, each object that was deleted to be replaced, until its replacement exists.
    pub replaced: HashMap<u64, Value>,
    /// By name, whether a StorageClass is `WaitForFirstConsumer`. `None` if the class could not be read.
    pub late_binding: HashMap<String, (Option<bool>, Recheck)>,
    /// By a StatefulSet's `memory_key`, a fingerprint of the claim templates to which its claims have been grown.
    pub expanded: HashMap<u64, u64>,
    /// Fingerprints of the last pass's warnings, so that each warning is logged once.
    pub warned: HashSet<u64>,
}

/// What is remembered about one child.
#[derive(Clone)]
pub(crate) struct ChildMemory {
    /// A fingerprint of the desired JSON, the options, and the live UID and resourceVersion when they last matched.
    pub matched: Option<u64>,
    /// The [`Memory::digest`] of the desired value.
    pub desired: u64,
    pub backoff: Option<Box<RepairBackoff>>,
    pub dropped: Option<DroppedFields>,
}

/// The server is known to drop some of a child's desired fields.
#[derive(Clone, Copy)]
pub(crate) struct DroppedFields {
    /// When to check again whether the server still drops them, if ever.
    pub recheck: Option<Instant>,
}

impl ChildMemory {
    /// Counts a write of the child as a repair, if another writer has been undoing apply's changes.
    pub fn count_write(&mut self) -> &mut Self {
        self.backoff.iter_mut().for_each(|backoff| backoff.repaired());
        self
    }

    /// Whether the server drops fields of the child, and may have stopped because time has passed or the CRD changes.
    pub fn is_recheck_due(&self, crd_changes: impl FnOnce() -> bool) -> bool {
        self.dropped
            .is_some_and(|dropped| dropped.recheck.is_some_and(|due| due <= Instant::now()) || crd_changes())
    }
}

impl SetMemory {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn replaced(&self, memory_key: u64) -> Option<&Value> {
        self.extras.as_ref()?.replaced.get(&memory_key)
    }

    /// Forgets the object that was deleted to be replaced, unless a cache still shows it, under `live_uid`.
    pub fn forget_replaced(&mut self, memory_key: u64, live_uid: Option<&str>) {
        if let Some(extras) = &mut self.extras {
            let is_live = |old: &Value| live_uid.is_some_and(|uid| old["metadata"]["uid"] == uid);
            extras.replaced.retain(|key, old| *key != memory_key || is_live(old));
        }
    }

    /// Stores `new`. The repair count and the dropped fields are kept if the desired object is unchanged.
    pub fn remember(&mut self, memory_key: u64, new: ChildMemory) -> &mut ChildMemory {
        let remembered = self.children.entry(memory_key).or_insert_with(|| new.clone());
        match remembered.desired == new.desired {
            true => remembered.matched = new.matched,
            false => *remembered = new,
        }
        remembered
    }
}

impl Memory {
    pub fn fingerprint(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    /// A faster and weaker hash than [`Memory::fingerprint`], for uses where a collision only delays a write.
    pub fn digest(&self, value: &Value) -> u64 {
        self.quick_hasher.hash_one(value)
    }

    /// The memory of a set. If the set is unknown, its new memory is stored only if `keep` is true.
    pub fn recall(&self, set: u64, keep: bool) -> SetLock {
        let [young, old] = &mut *self.generations.lock();
        if let Some(known) = young.get(&set) {
            return known.clone();
        }
        let known = old.remove(&set);
        let keep = keep || known.is_some();
        let lock = known.unwrap_or_default();
        if keep {
            if young.len() >= SETS_IN_A_GENERATION {
                *old = std::mem::take(young);
            }
            young.insert(set, lock.clone());
        }
        lock
    }

    /// Stores a memory that [`Memory::recall`] returned without storing it.
    pub fn keep(&self, set: u64, lock: &SetLock) {
        self.generations.lock()[0].entry(set).or_insert_with(|| lock.clone());
    }

    pub fn forget(&self, set: u64) {
        for sets in &mut *self.generations.lock() {
            if sets.remove(&set).is_some() && sets.len() < sets.capacity() / 8 {
                sets.shrink_to_fit();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(memory: &Memory) -> usize {
        memory.generations.lock().iter().map(HashMap::len).sum()
    }

    #[test]
    fn only_kept_sets_take_room_and_only_until_they_go() {
        let memory = Memory::default();
        memory.recall(1, false);
        assert_eq!(held(&memory), 0);
        assert!(Arc::ptr_eq(&memory.recall(1, true), &memory.recall(1, false)));
        memory.forget(1);
        assert_eq!(held(&memory), 0);
    }

    #[test]
    fn a_set_in_use_outlives_any_number_of_abandoned_ones() {
        let memory = Memory::default();
        let in_use = memory.recall(0, true);
        for set in 1..3 * SETS_IN_A_GENERATION as u64 {
            memory.recall(set, true);
            if set % 1000 == 0 {
                assert!(Arc::ptr_eq(&in_use, &memory.recall(0, true)));
            }
        }
        assert!(held(&memory) <= 2 * SETS_IN_A_GENERATION);
    }
}
