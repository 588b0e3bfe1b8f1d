//! The owner of a set, and the note on it of where its members may be.

use std::collections::BTreeSet;

use kube::core::{GroupVersionKind, ObjectMeta};
use serde_json::Value;

use super::identity::{Identity, versions_around};
use crate::{
    KINDS_ANNOTATION_PREFIX, KindName, ObjectId, json,
    kind::{Kinded, split_api_version},
};

/// The owner as it was at some time.
#[derive(Clone)]
pub(crate) struct Owner {
    pub id: ObjectId,
    /// Absent when only the key is known.
    pub uid: Option<String>,
    pub terminating: bool,
    /// It is being deleted, and its dependents are to stay.
    pub orphaning: bool,
    /// It is being deleted, and the garbage collector deletes whatever refers to it.
    pub in_foreground: bool,
    /// The hash and the annotation's value, for each set that has one.
    notes: Vec<(String, String)>,
}

impl Owner {
    pub fn new(id: ObjectId, meta: Option<&ObjectMeta>) -> Self {
        let terminating = meta.is_some_and(|meta| meta.deletion_timestamp.is_some());
        let finalizers = meta.and_then(|meta| meta.finalizers.as_deref()).unwrap_or_default();
        let annotations = meta.and_then(|meta| meta.annotations.as_ref()).into_iter().flatten();
        Self {
            id,
            uid: meta.and_then(|meta| meta.uid.clone()).filter(|uid| !uid.is_empty()),
            terminating,
            orphaning: terminating && finalizers.iter().any(|name| name == "orphan"),
            in_foreground: terminating && finalizers.iter().any(|name| name == "foregroundDeletion"),
            notes: annotations
                .filter_map(|(key, text)| {
                    Some((key.strip_prefix(KINDS_ANNOTATION_PREFIX)?.to_owned(), text.clone()))
                })
                .collect(),
        }
    }

    /// The places that are noted for the set, under any of its hashes.
    pub fn places(&self, set: &Identity) -> BTreeSet<Place> {
        let others = match self.notes.iter().any(|(hash, _)| *hash != set.hash) {
            true => set.other_hashes(&versions_around(&self.id.resource.gvk())),
            false => Vec::new(),
        };
        let notes = self.notes.iter().filter(|(hash, _)| *hash == set.hash || others.contains(hash));
        notes.flat_map(|(_, text)| text.split(',')).filter_map(Place::parse).collect()
    }
}

/// Whether `reference` is to an owner of this kind and name, whatever its UID.
pub(crate) fn refers_to(reference: &Value, owner: &ObjectId) -> bool {
    let (group, _) = split_api_version(reference["apiVersion"].as_str().unwrap_or_default());
    (group, reference["kind"].as_str().unwrap_or_default()) == owner.resource.group_kind()
        && reference["name"] == owner.key.name()
}

/// Whether `live` has lost the reference that we gave it, which is how an orphaning delete leaves it.
pub(crate) fn is_orphaned(owner: &ObjectId, live: &Value, record: Option<&Value>) -> bool {
    let refers = |object: &Value| json::owner_references(object).iter().any(|found| refers_to(found, owner));
    record.is_some_and(refers) && !refers(live)
}

/// A kind to search for members, and a namespace if the usual search does not reach it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    kind: [String; 3],
    pub namespace: Option<String>,
}

impl Place {
    pub fn new(gvk: GroupVersionKind, namespace: Option<&str>) -> Self {
        Self { kind: [gvk.group, gvk.version, gvk.kind], namespace: namespace.map(str::to_owned) }
    }

    pub fn gvk(&self) -> GroupVersionKind {
        GroupVersionKind::gvk(&self.kind[0], &self.kind[1], &self.kind[2])
    }

    fn parse(text: &str) -> Option<Self> {
        let (kind, namespace) = text.split_once('/').map_or((text, None), |(kind, rest)| (kind, Some(rest)));
        Some(Self::new(kind.trim().parse::<KindName>().ok()?.0, namespace))
    }

    /// The annotation's value, such as `Job.v1.batch,Secret.v1./prod`.
    pub fn list(places: &BTreeSet<Self>) -> String {
        let texts = places.iter().map(|place| match &place.namespace {
            Some(namespace) => format!("{}/{namespace}", KindName(place.gvk())),
            None => KindName(place.gvk()).to_string(),
        });
        texts.collect::<Vec<_>>().join(",")
    }
}

impl Kinded for Place {
    fn group_kind(&self) -> crate::kind::GroupKind<'_> {
        (&self.kind[0], &self.kind[2])
    }
}
