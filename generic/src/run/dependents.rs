//! Which keys read what from one cache.
//!
//! Each read is filed under *anchors*: facts that an object must have to be in the answer. A change looks up only the
//! anchors of its old and new state, so its cost follows the keys that it may wake. Of an anchor only a hash is kept. Two
//! that collide cost a needless run, and never a missed one.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    sync::{Arc, Weak},
};

use foldhash::{HashSet, quality::RandomState};
use parking_lot::Mutex;
use remuda_rest::Key;

use super::Reconciler;
use crate::{
    Selector,
    selector::{Requirement, Test},
    store::{Change, Entry, Origin},
};

/// How many selectors under an anchor are looked at, to tell how crowded it is.
const LARGEST_CROWD: usize = 32;

/// A question put to a cache.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Object(Key),
    List(Option<String>, Selector),
    Index(Arc<str>, String),
}

#[derive(Hash)]
enum Anchor<'a> {
    Object(&'a Key),
    /// An index and a value. Without a value, an object that the indexer could not place.
    Index(&'a str, Option<&'a str>),
    /// A namespace or all, with a label key if the selector needs one, and with its value if that is fixed.
    Scope(Option<&'a str>, Option<(&'a str, Option<&'a str>)>),
}

/// A key of a controller. All the reads of one run share one.
pub(crate) struct Reader {
    pub controller: Weak<dyn Reconciler>,
    pub key: Key,
}

struct Read {
    reader: Arc<Reader>,
    /// The hash of the namespace that was read, or of `None` for all.
    namespace: u64,
    /// What an object must pass, unless the anchor says it all.
    selector: Option<Arc<Selector>>,
}

/// An anchor, the [group](group_of) and the number of the subscription.
type Place = (u64, usize, u64);

#[derive(Default)]
struct Filed {
    /// A tree frees its memory as reads go, which a table would not.
    reads: BTreeMap<Place, Read>,
    /// One of each, so that a change tests it once for all the keys that read by it.
    selectors: HashSet<Arc<Selector>>,
    subscriptions: u64,
}

impl Filed {
    fn share(&mut self, selector: &Selector) -> Arc<Selector> {
        self.selectors.get(selector).cloned().unwrap_or_else(|| {
            let shared = Arc::new(selector.clone());
            self.selectors.insert(shared.clone());
            shared
        })
    }

    /// The groups of reads under `anchor`, each with its selector.
    fn groups(&self, anchor: u64) -> impl Iterator<Item = (usize, Option<&Selector>)> {
        let from = move |group| {
            let mut rest = self.reads.range((anchor, group, 0)..=(anchor, usize::MAX, u64::MAX));
            rest.next().map(|((_, group, _), read)| (*group, read.selector.as_deref()))
        };
        std::iter::successors(from(0), move |(group, _)| from(group + 1))
    }

    fn members(&self, anchor: u64, group: usize) -> impl Iterator<Item = &Read> {
        self.reads.range((anchor, group, 0)..=(anchor, group, u64::MAX)).map(|(_, read)| read)
    }
}

#[derive(Default)]
pub(crate) struct Dependents {
    filed: Mutex<Filed>,
    hasher: RandomState,
}

/// Ends when dropped.
pub(crate) struct Subscription {
    dependents: Arc<Dependents>,
    number: u64,
    anchors: Anchors,
    selector: Option<Arc<Selector>>,
}

enum Anchors {
    One(u64),
    Several(Box<[u64]>),
}

impl Anchors {
    fn as_slice(&self) -> &[u64] {
        match self {
            Self::One(anchor) => std::slice::from_ref(anchor),
            Self::Several(anchors) => anchors,
        }
    }
}

impl Dependents {
    pub fn subscribe(self: &Arc<Self>, topic: &Topic, reader: &Arc<Reader>) -> Subscription {
        let (namespace, selector) = match topic {
            Topic::Object(key) => (key.namespace(), None),
            Topic::List(namespace, selector) => {
                (namespace.as_deref(), (!is_settled_by_anchor(selector)).then_some(selector))
            }
            Topic::Index(..) => (None, None),
        };
        let namespace = self.hasher.hash_one(namespace);
        let mut filed = self.filed.lock();
        filed.subscriptions += 1;
        let number = filed.subscriptions;
        let anchors = self.anchors_for(topic, &filed);
        let selector = selector.map(|selector| filed.share(selector));
        for anchor in anchors.as_slice() {
            let read = Read { reader: reader.clone(), namespace, selector: selector.clone() };
            filed.reads.insert((*anchor, group_of(selector.as_ref()), number), read);
        }
        Subscription { dependents: self.clone(), number, anchors, selector }
    }

    /// The keys whose answers `change` alters. A key may come more than once.
    pub fn woken_by(&self, change: &Change) -> Vec<(Weak<dyn Reconciler>, Key)> {
        let filed = self.filed.lock();
        if filed.reads.is_empty() || change.origin != Origin::Live {
            return Vec::new();
        }
        let indexed = change.touched.iter().map(|(index, value)| Anchor::Index(index, value.as_deref()));
        let anchors = change.sides().flat_map(|entry| anchors_of(entry)).chain(indexed);
        let mut anchors: Vec<_> = anchors.map(|anchor| self.hash(anchor)).collect();
        anchors.sort_unstable();
        anchors.dedup();
        let passes = |selector: &Selector| change.sides().any(|entry| entry.is_selected(None, selector));
        let filed = &*filed;
        readers(anchors.into_iter().flat_map(|anchor| {
            let woken = filed.groups(anchor).filter(|(_, selector)| selector.is_none_or(passes));
            woken.flat_map(move |(group, _)| filed.members(anchor, group))
        }))
    }

    /// The keys that have read `namespace`, or all namespaces.
    pub fn within(&self, namespace: &str) -> Vec<(Weak<dyn Reconciler>, Key)> {
        let wanted = [Some(namespace), None].map(|namespace| self.hasher.hash_one(namespace));
        readers(self.filed.lock().reads.values().filter(|read| wanted.contains(&read.namespace)))
    }

    pub fn is_empty(&self) -> bool {
        self.filed.lock().reads.is_empty()
    }

    pub fn all(&self) -> Vec<(Weak<dyn Reconciler>, Key)> {
        readers(self.filed.lock().reads.values())
    }

    fn hash(&self, anchor: Anchor<'_>) -> u64 {
        self.hasher.hash_one(anchor)
    }

    fn anchors_for(&self, topic: &Topic, filed: &Filed) -> Anchors {
        let (namespace, selector) = match topic {
            Topic::Object(key) => return Anchors::One(self.hash(Anchor::Object(key))),
            Topic::Index(index, value) => {
                let anchors = [Some(&**value), None].map(|value| self.hash(Anchor::Index(index, value)));
                return Anchors::Several(anchors.into());
            }
            Topic::List(namespace, selector) => (namespace.as_deref(), selector),
        };
        let choices = selector.0.iter().filter(|wanted| !wanted.test.passes(None)).map(|wanted| {
            let anchor = |value| self.hash(Anchor::Scope(namespace, Some((&wanted.key, value))));
            match &wanted.test {
                Test::In(values) if values.len() == 1 => {
                    Anchors::One(anchor(values.first().map(|one| &**one)))
                }
                Test::In(values) => Anchors::Several(values.iter().map(|one| anchor(Some(one))).collect()),
                _ => Anchors::One(anchor(None)),
            }
        });
        // A label that all the selectors share, such as `app`, fills up at once; the label that tells them apart does not.
        let crowd = |anchors: &Anchors| {
            let groups =
                anchors.as_slice().iter().flat_map(|anchor| filed.groups(*anchor).take(LARGEST_CROWD));
            groups.filter(|(_, other)| *other != Some(selector)).count()
        };
        choices.min_by_key(crowd).unwrap_or_else(|| Anchors::One(self.hash(Anchor::Scope(namespace, None))))
    }
}

/// Whether every object with one of the selector's anchors is selected.
fn is_settled_by_anchor(selector: &Selector) -> bool {
    matches!(&selector.0[..], [] | [Requirement { test: Test::In(_) | Test::Exists, .. }])
}

/// The same for all reads by one selector.
fn group_of(selector: Option<&Arc<Selector>>) -> usize {
    selector.map_or(0, |selector| Arc::as_ptr(selector).addr())
}

fn readers<'a>(reads: impl Iterator<Item = &'a Read>) -> Vec<(Weak<dyn Reconciler>, Key)> {
    reads.map(|read| (read.reader.controller.clone(), read.reader.key.clone())).collect()
}

fn anchors_of(entry: &Entry) -> impl Iterator<Item = Anchor<'_>> {
    let namespaces = [None].into_iter().chain(entry.key().namespace().map(Some));
    let scopes = namespaces.flat_map(|namespace| {
        let tags = entry.tags().flat_map(|(key, value)| [Some((key, None)), Some((key, Some(value)))]);
        tags.chain([None]).map(move |tag| Anchor::Scope(namespace, tag))
    });
    scopes.chain([Anchor::Object(entry.key())])
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut filed = self.dependents.filed.lock();
        for anchor in self.anchors.as_slice() {
            filed.reads.remove(&(*anchor, group_of(self.selector.as_ref()), self.number));
        }
        // The other owner is the set.
        if let Some(last) = self.selector.take().filter(|selector| Arc::strong_count(selector) == 2) {
            filed.selectors.remove(&last);
            if filed.selectors.len() < filed.selectors.capacity() / 4 {
                filed.selectors.shrink_to_fit();
            }
        }
    }
}

#[cfg(test)]
mod tests;
