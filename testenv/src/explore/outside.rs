//! The state outside the cluster that a user has described. Each entry joins a run's snapshot as if it were an object, so
//! that the same code compares it.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::LocalBoxFuture;
use serde_json::{Value, json};

use super::{Cluster, Outcome, journal::WrittenObject, objects::RunSnapshot, request::ObjectId};

type ListEntries<'a> = dyn Fn(Cluster) -> LocalBoxFuture<'a, Outcome<Vec<(String, Value)>>> + 'a;

/// One call of [`Exploration::outside`](super::Exploration::outside).
pub(super) struct OutsideKind<'a> {
    pub kind: String,
    pub list: Box<ListEntries<'a>>,
}

/// The entries that one run has seen so far.
#[derive(Default)]
pub(super) struct OutsideHistory(BTreeMap<ObjectId, WrittenObject>);

pub(super) async fn list(kinds: &[OutsideKind<'_>], cluster: &Cluster) -> Outcome<BTreeMap<ObjectId, Value>> {
    let mut live = BTreeMap::new();
    for OutsideKind { kind, list } in kinds {
        for (name, value) in list(cluster.clone()).await? {
            let id = ObjectId { resource: kind.clone(), namespace: cluster.namespace().to_owned(), name };
            if live.contains_key(&id) {
                return Err(format!("two entries of {kind} have the name {:?}", id.name).into());
            }
            live.insert(id, json!({ "kind": kind, "value": value }));
        }
    }
    Ok(live)
}

impl OutsideHistory {
    /// `live` was there before the run, so it counts only if the run changes it.
    pub fn starting_with(live: BTreeMap<ObjectId, Value>) -> Self {
        let original = |(id, entry)| {
            let written = WrittenObject { original: Some(entry), ..new_entry(&id) };
            (id, written)
        };
        Self(live.into_iter().map(original).collect())
    }

    pub fn add_to(&mut self, snapshot: &mut RunSnapshot, live: BTreeMap<ObjectId, Value>) {
        for (id, entry) in &live {
            let written = self.0.entry(id.clone()).or_insert_with(|| new_entry(id));
            if written.versions.last().is_none_or(|last| **last != *entry) {
                written.versions.push(Arc::new(entry.clone()));
            }
        }
        snapshot.written.extend(self.0.clone());
        snapshot.live.extend(live);
    }
}

fn new_entry(id: &ObjectId) -> WrittenObject {
    WrittenObject { kind: id.resource.clone(), is_outside: true, ..WrittenObject::default() }
}
