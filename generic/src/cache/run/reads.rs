//! Tracks which keys have read what from one cache, so that a change wakes exactly the keys whose answers it alters.
//!
//! Each read is indexed under *lookup keys*: a name, a label or an index value that an object must have to be in the
//! answer. A change looks up only the lookup keys of its old and new state, so its cost depends on the keys that it may
//! wake. Only hashes are stored. A collision causes a needless run, and never a missed one.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    sync::{Arc, Weak},
};

use foldhash::{HashSet, quality::RandomState};
use parking_lot::Mutex;
use remuda_rest::Key;

use super::KeyRunner;
use crate::{
    Selector,
    cache::{Change, Entry, Origin},
    support::{Requirement, Test},
};

/// How many selectors under one lookup key are counted, when choosing the least shared lookup key.
const MOST_SELECTORS_COUNTED: usize = 32;

/// One read of a cache: a get, a list, or a lookup in an index.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum CacheQuery {
    Object(Key),
    List(Option<String>, Selector),
    Index(Arc<str>, String),
}

#[derive(Hash)]
enum LookupKey<'a> {
    Object(&'a Key),
    /// An index and a value. `None` stands for an object that the indexer could not decode.
    Index(&'a str, Option<&'a str>),
    /// A namespace or all, with a label key if the selector needs one, and with its value if that is fixed.
    Scope(Option<&'a str>, Option<(&'a str, Option<&'a str>)>),
}

/// The key that made a read, with its controller. All the reads of one run share one `Reader`.
pub(crate) struct Reader {
    pub controller: Weak<dyn KeyRunner>,
    pub key: Key,
}

struct TrackedRead {
    reader: Arc<Reader>,
    /// The hash of the namespace that was read, or of `None` for all.
    namespace: u64,
    /// The selector that an object must also match, unless the lookup key alone decides.
    selector: Option<Arc<Selector>>,
}

/// The hash of a lookup key, the [group](group_of), and the number of the subscription.
type ReadId = (u64, usize, u64);

#[derive(Default)]
struct Subscriptions {
    /// A tree frees its memory as reads are removed, which a hash table would not.
    reads: BTreeMap<ReadId, TrackedRead>,
    /// Each distinct selector once, so that a change tests it once for all the keys that use it.
    selectors: HashSet<Arc<Selector>>,
    subscriptions: u64,
}

impl Subscriptions {
    fn share(&mut self, selector: &Selector) -> Arc<Selector> {
        self.selectors.get(selector).cloned().unwrap_or_else(|| {
            let shared = Arc::new(selector.clone());
            self.selectors.insert(shared.clone());
            shared
        })
    }

    /// The groups of reads under `lookup_key`, each with its selector.
    fn groups(&self, lookup_key: u64) -> impl Iterator<Item = (usize, Option<&Selector>)> {
        let from = move |group| {
            let mut rest = self.reads.range((lookup_key, group, 0)..=(lookup_key, usize::MAX, u64::MAX));
            rest.next().map(|((_, group, _), read)| (*group, read.selector.as_deref()))
        };
        std::iter::successors(from(0), move |(group, _)| from(group + 1))
    }

    fn members(&self, lookup_key: u64, group: usize) -> impl Iterator<Item = &TrackedRead> {
        self.reads.range((lookup_key, group, 0)..=(lookup_key, group, u64::MAX)).map(|(_, read)| read)
    }
}

#[derive(Default)]
pub(crate) struct ReadTracker {
    subscribed: Mutex<Subscriptions>,
    hasher: RandomState,
}

/// One tracked read. Dropping it ends the tracking.
pub(crate) struct Subscription {
    read_tracker: Arc<ReadTracker>,
    number: u64,
    lookup_keys: LookupKeys,
    selector: Option<Arc<Selector>>,
}

enum LookupKeys {
    One(u64),
    Several(Box<[u64]>),
}

impl LookupKeys {
    fn as_slice(&self) -> &[u64] {
        match self {
            Self::One(lookup_key) => std::slice::from_ref(lookup_key),
            Self::Several(lookup_keys) => lookup_keys,
        }
    }
}

impl ReadTracker {
    pub fn subscribe(self: &Arc<Self>, topic: &CacheQuery, reader: &Arc<Reader>) -> Subscription {
        let (namespace, selector) = match topic {
            CacheQuery::Object(key) => (key.namespace(), None),
            CacheQuery::List(namespace, selector) => {
                (namespace.as_deref(), (!is_decided_by_lookup_key(selector)).then_some(selector))
            }
            CacheQuery::Index(..) => (None, None),
        };
        let namespace = self.hasher.hash_one(namespace);
        let mut subscribed = self.subscribed.lock();
        subscribed.subscriptions += 1;
        let number = subscribed.subscriptions;
        let lookup_keys = self.lookup_keys_for(topic, &subscribed);
        let selector = selector.map(|selector| subscribed.share(selector));
        for lookup_key in lookup_keys.as_slice() {
            let read = TrackedRead { reader: reader.clone(), namespace, selector: selector.clone() };
            subscribed.reads.insert((*lookup_key, group_of(selector.as_ref()), number), read);
        }
        Subscription { read_tracker: self.clone(), number, lookup_keys, selector }
    }

    /// The keys whose answers `change` alters. A key may come more than once.
    pub fn woken_by(&self, change: &Change) -> Vec<(Weak<dyn KeyRunner>, Key)> {
        let subscribed = self.subscribed.lock();
        if subscribed.reads.is_empty() || change.origin != Origin::Live {
            return Vec::new();
        }
        let indexed =
            change.index_changes.iter().map(|(index, value)| LookupKey::Index(index, value.as_deref()));
        let lookup_keys = change.sides().flat_map(|entry| lookup_keys_of(entry)).chain(indexed);
        let mut lookup_keys: Vec<_> = lookup_keys.map(|lookup_key| self.hash(lookup_key)).collect();
        lookup_keys.sort_unstable();
        lookup_keys.dedup();
        let passes = |selector: &Selector| change.sides().any(|entry| entry.is_selected(None, selector));
        let subscribed = &*subscribed;
        readers(lookup_keys.into_iter().flat_map(|lookup_key| {
            let woken = subscribed.groups(lookup_key).filter(|(_, selector)| selector.is_none_or(passes));
            woken.flat_map(move |(group, _)| subscribed.members(lookup_key, group))
        }))
    }

    /// The keys that have read `namespace`, or all namespaces.
    pub fn within(&self, namespace: &str) -> Vec<(Weak<dyn KeyRunner>, Key)> {
        let wanted = [Some(namespace), None].map(|namespace| self.hasher.hash_one(namespace));
        readers(self.subscribed.lock().reads.values().filter(|read| wanted.contains(&read.namespace)))
    }

    pub fn is_empty(&self) -> bool {
        self.subscribed.lock().reads.is_empty()
    }

    pub fn all(&self) -> Vec<(Weak<dyn KeyRunner>, Key)> {
        readers(self.subscribed.lock().reads.values())
    }

    fn hash(&self, lookup_key: LookupKey<'_>) -> u64 {
        self.hasher.hash_one(lookup_key)
    }

    fn lookup_keys_for(&self, topic: &CacheQuery, subscribed: &Subscriptions) -> LookupKeys {
        let (namespace, selector) = match topic {
            CacheQuery::Object(key) => return LookupKeys::One(self.hash(LookupKey::Object(key))),
            CacheQuery::Index(index, value) => {
                let lookup_key = |value| self.hash(LookupKey::Index(index, value));
                return LookupKeys::Several([lookup_key(Some(value)), lookup_key(None)].into());
            }
            CacheQuery::List(namespace, selector) => (namespace.as_deref(), selector),
        };
        let choices = selector.0.iter().filter(|wanted| !wanted.test.passes(None)).map(|wanted| {
            let lookup_key = |value| self.hash(LookupKey::Scope(namespace, Some((&wanted.key, value))));
            match &wanted.test {
                Test::In(values) if values.len() != 1 => {
                    LookupKeys::Several(values.iter().map(|one| lookup_key(Some(one))).collect())
                }
                Test::In(value) => LookupKeys::One(lookup_key(value.first().map(String::as_str))),
                _ => LookupKeys::One(lookup_key(None)),
            }
        });
        // Prefer the label that the fewest other selectors use. One that they all share, such as `app`, would narrow
        // nothing.
        let crowd = |lookup_keys: &LookupKeys| {
            let groups_of = |lookup_key: &u64| subscribed.groups(*lookup_key).take(MOST_SELECTORS_COUNTED);
            let groups = lookup_keys.as_slice().iter().flat_map(groups_of);
            groups.filter(|(_, other)| *other != Some(selector)).count()
        };
        choices
            .min_by_key(crowd)
            .unwrap_or_else(|| LookupKeys::One(self.hash(LookupKey::Scope(namespace, None))))
    }
}

/// Whether every object that has one of the selector's lookup keys matches the selector.
fn is_decided_by_lookup_key(selector: &Selector) -> bool {
    matches!(&selector.0[..], [] | [Requirement { test: Test::In(_) | Test::Exists, .. }])
}

/// A number that is the same for all the reads with one selector.
fn group_of(selector: Option<&Arc<Selector>>) -> usize {
    selector.map_or(0, |selector| Arc::as_ptr(selector).addr())
}

fn readers<'a>(reads: impl Iterator<Item = &'a TrackedRead>) -> Vec<(Weak<dyn KeyRunner>, Key)> {
    reads.map(|read| (read.reader.controller.clone(), read.reader.key.clone())).collect()
}

fn lookup_keys_of(entry: &Entry) -> impl Iterator<Item = LookupKey<'_>> {
    let namespaces = [None].into_iter().chain(entry.key().namespace().map(Some));
    let scopes = namespaces.flat_map(|namespace| {
        let tags = entry.tags().flat_map(|(key, value)| [Some((key, None)), Some((key, Some(value)))]);
        tags.chain([None]).map(move |tag| LookupKey::Scope(namespace, tag))
    });
    scopes.chain([LookupKey::Object(entry.key())])
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribed = self.read_tracker.subscribed.lock();
        for lookup_key in self.lookup_keys.as_slice() {
            subscribed.reads.remove(&(*lookup_key, group_of(self.selector.as_ref()), self.number));
        }
        // The only other owner is the `selectors` set.
        if let Some(last) = self.selector.take().filter(|selector| Arc::strong_count(selector) == 2) {
            subscribed.selectors.remove(&last);
            if subscribed.selectors.len() < subscribed.selectors.capacity() / 4 {
                subscribed.selectors.shrink_to_fit();
            }
        }
    }
}

#[cfg(test)]
mod tests;
