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

use foldhash::quality::RandomState;
use parking_lot::Mutex;
use remuda_rest::Key;

use super::Reconciler;
use crate::{
    Selector,
    selector::{Requirement, Test},
    store::{Change, Entry, Origin},
};

/// How many reads under an anchor are looked at, to tell how crowded it is.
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

/// By anchor, and then by the number of the subscription. A tree frees its memory as reads go, which a table would not.
type Reads = BTreeMap<(u64, u64), Read>;

#[derive(Default)]
struct Filed {
    reads: Reads,
    subscriptions: u64,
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
                (namespace.as_deref(), (!is_settled_by_anchor(selector)).then(|| Arc::new(selector.clone())))
            }
            Topic::Index(..) => (None, None),
        };
        let namespace = self.hasher.hash_one(namespace);
        let mut filed = self.filed.lock();
        filed.subscriptions += 1;
        let number = filed.subscriptions;
        let anchors = self.anchors_for(topic, &filed.reads);
        for anchor in anchors.as_slice() {
            let read = Read { reader: reader.clone(), namespace, selector: selector.clone() };
            filed.reads.insert((*anchor, number), read);
        }
        Subscription { dependents: self.clone(), number, anchors }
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
        let passes = |selector: &Arc<Selector>| change.sides().any(|entry| entry.is_selected(None, selector));
        let reads = anchors.into_iter().flat_map(|anchor| under(&filed.reads, anchor));
        readers(reads.filter(|read| read.selector.as_ref().is_none_or(passes)))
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

    fn anchors_for(&self, topic: &Topic, reads: &Reads) -> Anchors {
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
            let filed =
                anchors.as_slice().iter().flat_map(|anchor| under(reads, *anchor).take(LARGEST_CROWD));
            filed.filter(|read| read.selector.as_deref() != Some(selector)).count()
        };
        choices.min_by_key(crowd).unwrap_or_else(|| Anchors::One(self.hash(Anchor::Scope(namespace, None))))
    }
}

/// Whether every object with one of the selector's anchors is selected.
fn is_settled_by_anchor(selector: &Selector) -> bool {
    matches!(&selector.0[..], [] | [Requirement { test: Test::In(_) | Test::Exists, .. }])
}

fn under(reads: &Reads, anchor: u64) -> impl Iterator<Item = &Read> {
    reads.range((anchor, 0)..=(anchor, u64::MAX)).map(|(_, read)| read)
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
            filed.reads.remove(&(*anchor, self.number));
        }
    }
}

#[cfg(test)]
mod tests;
