//! Turns the desired objects into children: each with its kind, namespace, marks and turn.

use foldhash::{HashMap, HashSet};
use kube::core::{ApiResource, GroupVersionKind};
use remuda_rest::{Key, ResourceType};
use serde_json::{Value, json};

use super::{Pass, identify};
use crate::{
    ALTERED_ANNOTATION, APPLIED_ANNOTATION, Apply, Error, KINDS_ANNOTATION_PREFIX, KindName, ObjectId,
    ObjectSet, PRUNE_LABEL, Result, json,
    kind::{CRD, GroupKind, Kinded, NAMESPACE, SECRET, SERVICE},
    memory::SetMemory,
    merge::SERVER_METADATA,
    object_set::Entry,
    secret,
};

pub(super) struct Child {
    pub id: ObjectId,
    pub entry: Entry,
    /// Its place in the set's memory.
    pub slot: u64,
    /// An owner reference is asked for, and can reach the owner from here.
    pub referenced: bool,
    /// The server does not serve its kind yet, but the set has the CRD.
    pub awaits_crd: bool,
}

impl Child {
    pub fn kind(&self) -> GroupKind<'_> {
        self.id.resource.group_kind()
    }
}

/// Kinds that hold others come first, and go last.
pub(super) fn holds_others(kind: GroupKind<'_>) -> bool {
    kind == NAMESPACE || kind == CRD
}

pub(super) fn has_prune_label(object: &Value) -> bool {
    json::label(object, PRUNE_LABEL) == Some("false")
}

/// The name of the CRD that defines a kind, if one does.
pub(super) fn crd_name(resource: &ResourceType) -> String {
    format!("{}.{}", resource.api().plural, resource.api().group)
}

impl Pass<'_> {
    pub async fn finds_unreferenced(apply: &Apply, desired: &ObjectSet) -> Result<bool> {
        let injected = apply.inject(desired)?;
        let entries = injected.as_ref().unwrap_or(desired).entries()?;
        if entries.is_empty() || can_refer_from_anywhere_allowed(apply) {
            return Ok(false);
        }
        let mut memory = SetMemory::default();
        let mut pass = Pass::new(apply, identify(apply)?, &mut memory);
        let children = Box::pin(pass.children(entries)).await;
        // A child that is refused is not created. One whose kind could not be looked up might be, a moment later.
        let unknown = |failure: &Error| failure.request().is_some_and(|error| !error.is_not_served());
        match pass.failures.into_iter().find(unknown) {
            Some(failure) => Err(failure),
            None => Ok(children.iter().any(|child| !child.referenced)),
        }
    }

    /// The children in the order of writing. Those that are refused are left out, and reported.
    pub(super) async fn children(&mut self, entries: &[Entry]) -> Vec<Child> {
        let mut kinds = HashMap::default();
        let mut children = Vec::with_capacity(entries.len());
        for entry in entries {
            if !kinds.contains_key(&entry.gvk) {
                let found =
                    self.resolve(&entry.gvk, entries).await.map_err(|error| self.failures.push(error));
                kinds.insert(&entry.gvk, (kinds.len(), found.ok()));
            }
            if let Some((turn, Some((resource, awaits_crd)))) = kinds.get(&entry.gvk) {
                match self.place(entry, resource, *awaits_crd) {
                    Ok(child) => children.push((*turn, child)),
                    Err(error) => self.failures.push(error),
                }
            }
        }
        let mut seen = HashSet::default();
        children.reverse();
        children.retain(|(_, child)| seen.insert(child.slot));
        children
            .sort_by_cached_key(|(turn, child)| (!holds_others(child.kind()), *turn, child.id.key.clone()));
        children.into_iter().map(|(_, child)| child).collect()
    }

    async fn resolve(&self, gvk: &GroupVersionKind, entries: &[Entry]) -> Result<(ResourceType, bool)> {
        let rules = self.apply.rules_for(gvk.group_kind());
        if !rules.declared && !self.apply.accepts_any_kind() {
            return Err(Error::UndeclaredKind(KindName(gvk.clone())));
        }
        let cached = rules.cache.as_ref().map(|cache| cache.resource_type());
        if let Some(resource) = cached.filter(|resource| resource.api().version == gvk.version) {
            return Ok((resource.clone(), false));
        }
        match self.apply.rest().resolve(gvk).await {
            Ok(resource) => Ok((resource, false)),
            Err(error) if error.is_not_served() => Ok((defined_by(entries, gvk).ok_or(error)?, true)),
            Err(error) => Err(error.into()),
        }
    }

    fn place(&self, entry: &Entry, resource: &ResourceType, awaits_crd: bool) -> Result<Child> {
        let apply = self.apply;
        let referent = self.owner.as_ref().filter(|_| apply.reference.is_some()).map(|owner| &owner.id.key);
        let namespace = resource.is_namespaced().then(|| {
            (entry.key.namespace().or(apply.forced_namespace.as_deref()))
                .or(referent.and_then(Key::namespace))
                .or(apply.default_namespace.as_deref())
                .unwrap_or("default")
        });
        let key = if namespace == entry.key.namespace() {
            entry.key.clone()
        } else {
            Key::new(namespace, entry.key.name())
        };
        let id = ObjectId { resource: resource.clone(), key };
        match (namespace, apply.only_namespace.as_deref()) {
            (None, _) if apply.only_namespaced => Err(Error::ClusterScoped(id)),
            (Some(actual), Some(allowed))
                if actual != allowed && namespace != apply.forced_namespace.as_deref() =>
            {
                Err(Error::CrossNamespace { object: id, allowed: allowed.to_owned() })
            }
            _ => {
                let referenced = apply.rules.owner_cluster.is_none()
                    && referent
                        .is_some_and(|owner| owner.namespace().is_none() || owner.namespace() == namespace);
                let slot = apply.shared.memory.fingerprint((resource.group_kind(), &id.key));
                Ok(Child { id, entry: entry.clone(), slot, referenced, awaits_crd })
            }
        }
    }

    /// The child as it is to be stored, without its record.
    pub(super) fn desired(&self, child: &Child, live: Option<&Value>) -> Result<Value> {
        let mut object = child.entry.parse()?;
        // The object may be a copy of a live one.
        json::edit(&mut object, &["metadata"], |meta| {
            meta.retain(|field, _| !SERVER_METADATA.contains(&&**field));
            match child.id.key.namespace() {
                Some(namespace) if meta.get("namespace").is_some_and(|named| named == namespace) => None,
                Some(namespace) => meta.insert("namespace".into(), namespace.into()),
                None => meta.remove("namespace"),
            }
        });
        json::edit(&mut object, &["metadata", "annotations"], |annotations| {
            annotations.retain(|key, _| {
                key != APPLIED_ANNOTATION
                    && key != ALTERED_ANNOTATION
                    && !key.starts_with(KINDS_ANNOTATION_PREFIX)
            });
        });
        match child.kind() {
            SECRET => secret::fold(&mut object).map_err(|problem| Error::invalid(&child.id, problem))?,
            SERVICE => drop_unassigned(&mut object),
            _ => {}
        }
        self.set.stamp(&mut object);
        // A reference would have the garbage collector delete what the label protects.
        if child.referenced && !has_prune_label(&object) && !live.is_some_and(has_prune_label) {
            self.add_reference(&mut object);
        }
        Ok(object)
    }

    fn add_reference(&self, object: &mut Value) {
        let (Some(owner), Some(flags)) = (&self.owner, self.apply.reference) else { return };
        let (api, mut references) = (owner.id.resource.api(), json::owner_references(object).to_vec());
        if references.iter().all(|reference| reference["uid"].as_str() != owner.uid.as_deref()) {
            references.push(json!({
                "apiVersion": api.api_version, "kind": api.kind, "name": owner.id.key.name(), "uid": owner.uid,
                "controller": flags.controller, "blockOwnerDeletion": flags.block,
            }));
            json::edit(object, &["metadata"], |meta| {
                meta.insert("ownerReferences".into(), references.into())
            });
        }
    }
}

/// Whether every child that is not refused gets an owner reference.
fn can_refer_from_anywhere_allowed(apply: &Apply) -> bool {
    let confined_to = |home: &str| {
        apply.only_namespaced
            && apply.only_namespace.as_deref() == Some(home)
            && apply.forced_namespace.as_deref().is_none_or(|forced| forced == home)
    };
    let referent = apply.owner.as_ref().filter(|_| apply.reference.is_some());
    apply.rules.owner_cluster.is_none()
        && referent.is_some_and(|owner| owner.id.key.namespace().is_none_or(confined_to))
}

/// In these fields of a Service, zero asks the server to choose.
fn drop_unassigned(service: &mut Value) {
    let Some(Value::Object(spec)) = service.get_mut("spec") else { return };
    spec.retain(|field, value| field != "clusterIP" || *value != "");
    let ports = spec.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
    for port in ports.filter_map(Value::as_object_mut) {
        port.retain(|field, value| !matches!(&**field, "targetPort" | "nodePort") || *value != 0);
    }
}

/// The kind as a CRD among `entries` defines it.
fn defined_by(entries: &[Entry], gvk: &GroupVersionKind) -> Option<ResourceType> {
    let of_group = |entry: &&Entry| entry.gvk.group_kind() == CRD && entry.key.name().ends_with(&gvk.group);
    entries.iter().rev().filter(of_group).find_map(|entry| {
        let spec = entry.parse().ok()?.get_mut("spec")?.take();
        let served =
            spec["versions"].as_array()?.iter().any(|v| v["name"] == gvk.version && v["served"] == true);
        let api = ApiResource::from_gvk_with_plural(gvk, spec["names"]["plural"].as_str()?);
        (served && spec["group"] == gvk.group && spec["names"]["kind"] == gvk.kind)
            .then(|| ResourceType::new(api, spec["scope"] == "Namespaced"))
    })
}
