//! Which keys read what from one cache.
//!
//! Each read is filed under *anchors*: facts that an object must have to be in the answer. A change looks up only the
//! anchors of its old and new state, so its cost follows the keys that it may wake.

use std::{
    hash::{Hash, Hasher},
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use remuda_rest::Key;

use super::Reconciler;
use crate::{
    Selector,
    selector::Test,
    store::{Change, Entry, Origin},
};

/// A question put to a cache.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Object(Key),
    List(Option<String>, Selector),
    Index(Arc<str>, String),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Anchor {
    Object(Key),
    /// An index and a value. Without a value, an object that the indexer could not place.
    Index(Arc<str>, Option<String>),
    /// A namespace or all, with a label key if the selector needs one, and with its value if that is fixed.
    Scope(Option<String>, Option<(String, Option<String>)>),
}

#[derive(Clone)]
struct Subscriber(Weak<dyn Reconciler>, Key);

impl PartialEq for Subscriber {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0) && self.1 == other.1
    }
}

impl Eq for Subscriber {}

impl Hash for Subscriber {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.1.hash(state);
    }
}

/// Subscribers are counted, since a run subscribes before the run before it lets go.
type Filed = HashMap<Anchor, HashMap<Topic, HashMap<Subscriber, u32>>>;

#[derive(Default)]
pub(crate) struct Dependents(Mutex<Filed>);

/// Ends when dropped.
pub(crate) struct Subscription {
    dependents: Arc<Dependents>,
    anchors: Vec<Anchor>,
    topic: Topic,
    subscriber: Subscriber,
}

impl Dependents {
    pub fn subscribe(
        self: &Arc<Self>,
        topic: &Topic,
        controller: &Weak<dyn Reconciler>,
        key: &Key,
    ) -> Subscription {
        let subscriber = Subscriber(controller.clone(), key.clone());
        let mut filed = self.0.lock();
        let anchors = anchors_for(topic, &filed);
        for anchor in &anchors {
            let subscribers = filed.entry(anchor.clone()).or_default().entry(topic.clone()).or_default();
            *subscribers.entry(subscriber.clone()).or_default() += 1;
        }
        Subscription { dependents: self.clone(), anchors, topic: topic.clone(), subscriber }
    }

    /// The keys whose answers `change` alters. A key may come more than once.
    pub fn woken_by(&self, change: &Change) -> Vec<(Weak<dyn Reconciler>, Key)> {
        let filed = self.0.lock();
        if filed.is_empty() || change.origin != Origin::Live {
            return Vec::new();
        }
        let indexed = change.touched.iter().map(|(index, value)| Anchor::Index(index.clone(), value.clone()));
        let anchors = change.sides().flat_map(|entry| anchors_of(entry)).chain(indexed);
        let topics = anchors.filter_map(|anchor| filed.get(&anchor)).flatten();
        subscribers(topics.filter(|(topic, _)| match topic {
            Topic::List(namespace, selector) => {
                change.sides().any(|entry| entry.is_selected(namespace.as_deref(), selector))
            }
            Topic::Object(_) | Topic::Index(..) => true,
        }))
    }

    /// The keys that have read `namespace`, or all namespaces.
    pub fn within(&self, namespace: &str) -> Vec<(Weak<dyn Reconciler>, Key)> {
        subscribers(self.0.lock().values().flatten().filter(|(topic, _)| match topic {
            Topic::Object(key) => key.namespace() == Some(namespace),
            Topic::List(listed, _) => listed.as_deref().is_none_or(|listed| listed == namespace),
            Topic::Index(..) => true,
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn all(&self) -> Vec<(Weak<dyn Reconciler>, Key)> {
        subscribers(self.0.lock().values().flatten())
    }
}

fn subscribers<'a>(
    topics: impl Iterator<Item = (&'a Topic, &'a HashMap<Subscriber, u32>)>,
) -> Vec<(Weak<dyn Reconciler>, Key)> {
    topics.flat_map(|(_, subscribers)| subscribers.keys().cloned()).map(|found| (found.0, found.1)).collect()
}

fn anchors_for(topic: &Topic, filed: &Filed) -> Vec<Anchor> {
    let (namespace, selector) = match topic {
        Topic::Object(key) => return vec![Anchor::Object(key.clone())],
        Topic::Index(index, value) => {
            return [Some(value.clone()), None].map(|value| Anchor::Index(index.clone(), value)).into();
        }
        Topic::List(namespace, selector) => (namespace, selector),
    };
    let choices = selector.0.iter().filter(|wanted| !wanted.test.passes(None)).map(|wanted| {
        let anchor = |value| Anchor::Scope(namespace.clone(), Some((wanted.key.clone(), value)));
        match &wanted.test {
            Test::In(values) => values.iter().cloned().map(Some).map(anchor).collect(),
            _ => vec![anchor(None)],
        }
    });
    // A label that all the selectors share, such as `app`, fills up at once; the label that tells them apart does not.
    let others =
        |anchor| filed.get(anchor).map_or(0, |topics| topics.len() - usize::from(topics.contains_key(topic)));
    let choices: Vec<Vec<Anchor>> = choices.collect();
    let least_crowded = choices.iter().min_by_key(|anchors| anchors.iter().map(others).sum::<usize>());
    least_crowded.cloned().unwrap_or_else(|| vec![Anchor::Scope(namespace.clone(), None)])
}

fn anchors_of(entry: &Entry) -> Vec<Anchor> {
    let mut anchors = vec![Anchor::Object(entry.key().clone())];
    for namespace in [None].into_iter().chain(entry.key().namespace().map(Some)) {
        let tags = entry.tags().flat_map(|(key, value)| {
            [None, Some(value.to_owned())].map(|value| Some((key.to_owned(), value)))
        });
        anchors.extend(tags.chain([None]).map(|tag| Anchor::Scope(namespace.map(str::to_owned), tag)));
    }
    anchors
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut filed = self.dependents.0.lock();
        for anchor in &self.anchors {
            let Some(topics) = filed.get_mut(anchor) else { continue };
            let Some(subscribers) = topics.get_mut(&self.topic) else { continue };
            match subscribers.get_mut(&self.subscriber) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(subscribers.remove(&self.subscriber)),
            }
            if subscribers.is_empty() {
                topics.remove(&self.topic);
            }
            if topics.is_empty() {
                filed.remove(anchor);
            }
        }
    }
}

#[cfg(test)]
mod tests;
