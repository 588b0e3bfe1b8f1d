//! The owner of a set, and its `kinds-<hash>` annotation. That annotation lists the kinds and namespaces which a later
//! pass must search for members, and would not know of otherwise.

use std::collections::BTreeSet;

use kube::core::{GroupVersionKind, ObjectMeta};

use super::identity::{Identity, guess_other_versions};
use crate::{KINDS_ANNOTATION_PREFIX, KindName, ObjectId, kind::GroupKind};

/// A snapshot of the owner's metadata, which may be out of date.
#[derive(Clone)]
pub(crate) struct Owner {
    pub id: ObjectId,
    /// `None` if the caller gave only the owner's key.
    pub uid: Option<String>,
    pub terminating: bool,
    /// The owner is being deleted with the policy `Orphan`, so its dependents stay.
    pub orphaning: bool,
    /// The owner is being deleted with the policy `Foreground`, so the garbage collector deletes its dependents now.
    pub in_foreground: bool,
    /// The hash and the value of each `kinds-<hash>` annotation.
    kinds_annotations: Vec<(String, String)>,
}

impl Owner {
    pub fn new(id: ObjectId, meta: &ObjectMeta) -> Self {
        let terminating = meta.deletion_timestamp.is_some();
        let has_finalizer = |wanted: &str| meta.finalizers.iter().flatten().any(|name| name == wanted);
        let kinds_annotations = meta.annotations.iter().flatten().filter_map(|(key, text)| {
            Some((key.strip_prefix(KINDS_ANNOTATION_PREFIX)?.to_owned(), text.clone()))
        });
        Self {
            id,
            uid: meta.uid.clone().filter(|uid| !uid.is_empty()),
            terminating,
            orphaning: terminating && has_finalizer("orphan"),
            in_foreground: terminating && has_finalizer("foregroundDeletion"),
            kinds_annotations: kinds_annotations.collect(),
        }
    }

    /// The kinds and namespaces that the owner's `kinds-<hash>` annotations list, under any hash that the set has had.
    pub fn locations(&self, set: &Identity) -> BTreeSet<SearchLocation> {
        let others = match self.kinds_annotations.iter().any(|(hash, _)| *hash != set.hash) {
            true => set.other_hashes(&guess_other_versions(&self.id.resource.gvk())),
            false => Vec::new(),
        };
        let kinds_annotations =
            self.kinds_annotations.iter().filter(|(hash, _)| *hash == set.hash || others.contains(hash));
        kinds_annotations.flat_map(|(_, text)| text.split(',')).filter_map(SearchLocation::parse).collect()
    }
}

/// A kind to search for members, with a namespace if the search would not cover that namespace anyway.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SearchLocation {
    kind: [String; 3],
    pub namespace: Option<String>,
}

impl SearchLocation {
    pub fn new(gvk: GroupVersionKind, namespace: Option<&str>) -> Self {
        Self { kind: [gvk.group, gvk.version, gvk.kind], namespace: namespace.map(str::to_owned) }
    }

    pub fn gvk(&self) -> GroupVersionKind {
        GroupVersionKind::gvk(&self.kind[0], &self.kind[1], &self.kind[2])
    }

    pub fn group_kind(&self) -> GroupKind<'_> {
        (&self.kind[0], &self.kind[2])
    }

    fn parse(text: &str) -> Option<Self> {
        let (kind, namespace) = text.split_once('/').map_or((text, None), |(kind, rest)| (kind, Some(rest)));
        Some(Self::new(kind.trim().parse::<KindName>().ok()?.0, namespace))
    }

    /// The annotation's value, such as `Job.v1.batch,Secret.v1./prod`.
    pub fn list(locations: &BTreeSet<Self>) -> String {
        let texts = locations.iter().map(|location| match &location.namespace {
            Some(namespace) => format!("{}/{namespace}", KindName(location.gvk())),
            None => KindName(location.gvk()).to_string(),
        });
        texts.collect::<Vec<_>>().join(",")
    }
}
