//! The first step of one call of `apply`. This step only reads what the planner needs: the API resources of the desired
//! kinds, the set's owner, and the live objects that carry the set's hash label.

mod coverage;
mod kind_scan;
mod members;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use kind_scan::scan_kinds;
use kube::core::{ApiResource, GroupVersionKind};
pub(crate) use members::{Search, is_empty_in_caches};
use remuda_rest::{Key, ResourceType, Verb};
use serde_json::Value;

use crate::{
    CachedObject, Error, KindName, ObjectCache, ObjectId, Result,
    kind::{self, CRD, GroupKind, Kinded},
    object_set::Entry,
    server::{Server, decode, json_of},
    set::{Availability, Child, Set},
};

/// How many kinds are listed concurrently when every kind has to be listed.
pub(crate) const AT_ONCE: usize = 8;

/// Events are never searched, because there are very many and they expire by themselves.
pub(crate) fn is_event(kind: &ResourceType) -> bool {
    matches!(kind.group_kind(), ("" | "events.k8s.io", "Event"))
}

/// A desired kind, as discovery or the set's own CRD describes it.
pub(crate) type DesiredKind = (ResourceType, Availability);

/// The result of searching one kind for the set's members.
pub(crate) struct ObservedKind {
    pub resource: ResourceType,
    /// The objects with the set's hash label, or with the one that the set had under a former id or owner API version.
    pub labelled: BTreeMap<Key, Arc<dyn CachedObject>>,
    /// The cache, if it shows every member in the namespaces that it watches.
    pub cache: Option<Arc<dyn ObjectCache>>,
    /// The namespaces that every pass searches, even if no child is in them; `None` for all.
    pub always_searched: Option<Vec<String>>,
}

impl ObservedKind {
    pub fn group_kind(&self) -> GroupKind<'_> {
        self.resource.group_kind()
    }

    /// The object, if it is known to exist. Without a cache, only objects with the set's label are known.
    pub fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>> {
        match (self.labelled.get(key), &self.cache) {
            (None, Some(cache)) if self.is_cached(key) => {
                cache.get(key).map_err(|cause| Error::cache(&self.resource, cause))
            }
            (found, _) => Ok(found.cloned()),
        }
    }

    pub fn is_cached(&self, key: &Key) -> bool {
        self.cache.as_ref().is_some_and(|cache| includes_namespace(cache.namespaces(), key.namespace()))
    }

    pub fn id(&self, key: &Key) -> ObjectId {
        ObjectId { resource: self.resource.clone(), key: key.clone() }
    }

    pub fn parse(&self, object: &dyn CachedObject) -> Result<Value> {
        decode(&json_of(&self.resource, object)?, Verb::Get, &self.resource)
    }
}

/// Whether `namespaces` (`None` for all) includes `namespace`. Always true for a cluster-scoped object (`None`).
pub(crate) fn includes_namespace(namespaces: Option<&[String]>, namespace: Option<&str>) -> bool {
    namespaces.zip(namespace).is_none_or(|(all, wanted)| all.iter().any(|known| known == wanted))
}

/// Resolves each desired kind once, in the order of first appearance.
pub(crate) async fn kinds<'e>(
    server: Server<'_>,
    entries: &'e [Entry],
) -> Vec<(&'e GroupVersionKind, Result<DesiredKind>)> {
    let mut kinds = Vec::new();
    for Entry { gvk, .. } in entries {
        if kinds.iter().all(|(known, _)| *known != gvk) {
            kinds.push((gvk, resolve(server, gvk, entries).await));
        }
    }
    kinds
}

async fn resolve(server: Server<'_>, gvk: &GroupVersionKind, entries: &[Entry]) -> Result<DesiredKind> {
    let rules = server.options.rules_for(gvk.group_kind());
    if !rules.declared && !server.options.accepts_any_kind() {
        return Err(Error::UndeclaredKind(KindName(gvk.clone())));
    }
    let cached = rules.cache.as_ref().map(|cache| cache.resource_type());
    if let Some(resource) = cached.filter(|resource| resource.api().version == gvk.version) {
        return Ok((resource.clone(), Availability::Served));
    }
    match server.rest.resolve(gvk).await {
        Ok(resource) => Ok((resource, Availability::Served)),
        Err(error) if error.is_not_served() => match defined_by(entries, gvk) {
            Some(resource) => Ok((resource, Availability::AfterCrd)),
            None if is_only_in_later_stages(entries, gvk) => {
                Ok((ResourceType::new(ApiResource::from_gvk(gvk), true), Availability::AfterEarlierStage))
            }
            None => Err(error.into()),
        },
        Err(error) => Err(error.into()),
    }
}

/// Whether the server lacks the kind, and every desired object of it is wanted only if the kind is served.
pub(crate) fn is_left_out(
    set: &Set<'_>,
    entries: &[Entry],
    gvk: &GroupVersionKind,
    kind: &Result<DesiredKind>,
) -> bool {
    let cache = set.options.rules_for(gvk.group_kind()).cache.as_ref();
    let is_absent = match kind {
        Ok((_, Availability::Served)) => {
            cache.is_some_and(|cache| !cache.is_served() && cache.resource_type().gvk() == *gvk)
        }
        Ok((_, availability)) => *availability == Availability::AfterEarlierStage,
        Err(error) => error.is_not_served(),
    };
    is_absent && entries.iter().all(|entry| entry.gvk != *gvk || entry.options.is_optional)
}

fn is_only_in_later_stages(entries: &[Entry], gvk: &GroupVersionKind) -> bool {
    let first = entries.iter().map(Entry::part_and_phase).min();
    let mut of_kind = entries.iter().filter(|entry| entry.gvk == *gvk);
    // Stages are not assigned yet, so assume that an entry with `depends-on` comes in a stage after its targets.
    of_kind.all(|entry| entry.dependencies.is_some() || Some(entry.part_and_phase()) != first)
}

/// The kind as a CRD among `entries` defines it.
fn defined_by(entries: &[Entry], gvk: &GroupVersionKind) -> Option<ResourceType> {
    let of_group = |entry: &&Entry| entry.gvk.group_kind() == CRD && entry.key.name().ends_with(&gvk.group);
    entries.iter().rev().filter(of_group).find_map(|entry| {
        let crd = entry.parse().ok()?;
        let versions = crd["spec"]["versions"].as_array()?;
        let served = versions.iter().any(|v| v["name"] == gvk.version && v["served"] == true);
        kind::of_crd(&crd, &gvk.version).filter(|kind| served && kind.group_kind() == gvk.group_kind())
    })
}

/// Fills in the set's owner and, if the owner is in another cluster, the ids by which the `home` annotation may name
/// that cluster. The annotation keeps a same-named owner in a third cluster from changing or pruning the members.
pub(crate) async fn owner_and_its_cluster(
    server: Server<'_>,
    set: &mut Set<'_>,
    children: &[Child],
) -> Result<()> {
    let rules = &set.options.rules;
    let owner_cluster = rules.owner_cluster.as_ref().filter(|_| set.owner.is_some());
    let cluster_id = match owner_cluster {
        Some(cluster) => Box::pin(cluster.cluster_id()).await?,
        None => None,
    };
    // If the cluster's id may not be read, the owner's UID identifies the cluster, since no other has that UID.
    let uid_identifies_cluster = owner_cluster.is_some() && cluster_id.is_none();
    let needs_uid = children.iter().any(|child| child.gets_owner_reference);
    let is_needed = needs_uid || uid_identifies_cluster || set.options.accepts_any_kind();
    // If the caller gave only the owner's key, the owner is read when its UID or annotations are needed.
    if let Some(key_only) = set.owner.as_ref().filter(|owner| owner.uid.is_none() && is_needed) {
        match Box::pin(server.read_owner(&key_only.id)).await {
            Ok(Some(owner)) => set.owner = Some(Arc::new(owner)),
            Ok(None) if needs_uid => {
                let reference = format!("a reference to {}", key_only.id);
                return Err(Error::invalid(reference, "the owner does not exist"));
            }
            Err(error) if needs_uid || !error.is_not_served() => return Err(error),
            _ => {}
        }
    }
    if owner_cluster.is_some() {
        let ids = cluster_id.into_iter().chain(set.owner.as_ref().and_then(|owner| owner.uid.as_deref()));
        let ids = ids.map(str::to_owned).chain(rules.former_homes.iter().cloned());
        set.identity.owner_cluster_ids = Some(ids.collect());
    }
    Ok(())
}
