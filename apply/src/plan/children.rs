//! Turns the objects of an `ObjectSet` into [`Child`]ren: resolves each one's namespace, checks the set's restrictions,
//! decides whether it gets an owner reference, and sorts them into the order of writing.

use std::sync::OnceLock;

use foldhash::HashSet;
use kube::core::GroupVersionKind;
use remuda_rest::Key;

use crate::{
    Error, ObjectId, Result,
    kind::{Kinded, write_rank},
    object_set::Entry,
    observe::DesiredKind,
    options::Options,
    set::{Child, PassMode, Set},
};

/// The children in the order of writing, and an error for each kind or object that is refused.
///
/// Namespaces and CRDs come first, webhooks and the like last, and the other kinds in the order of `kinds`. A
/// workload comes after the objects that roll it. Of two entries for one object, the later wins.
pub(crate) fn arrange(
    set: &Set<'_>,
    entries: &[Entry],
    kinds: Vec<(&GroupVersionKind, Result<DesiredKind>)>,
) -> (Vec<Child>, Vec<Error>) {
    let mut refusals = Vec::new();
    let mut accepted = Vec::new();
    for (gvk, kind) in kinds {
        match kind {
            Ok(kind) => accepted.push((gvk, kind)),
            Err(error) => refusals.push(error),
        }
    }
    let mut children = Vec::with_capacity(entries.len());
    for entry in entries {
        let Some(kind_index) = accepted.iter().position(|(gvk, _)| **gvk == entry.gvk) else { continue };
        match resolve(set, entry, &accepted[kind_index].1) {
            Ok(child) => children.push((kind_index, child)),
            Err(error) => refusals.push(error),
        }
    }
    let mut seen = HashSet::default();
    children.reverse();
    children.retain(|(_, child)| seen.insert(child.memory_key));
    children.sort_by_cached_key(|(index, child)| {
        let is_rolled = !child.entry.options.inputs.is_empty();
        (write_rank(child.kind()), is_rolled, *index, child.id.key.clone())
    });
    (children.into_iter().map(|(_, child)| child).collect(), refusals)
}

fn resolve(set: &Set<'_>, entry: &Entry, &(ref resource, availability): &DesiredKind) -> Result<Child> {
    let options = set.options;
    let owner_key = set.owner.as_ref().filter(|_| options.reference.is_some()).map(|owner| &owner.id.key);
    let namespace =
        entry.key.namespace().or(Some(set.default_namespace())).filter(|_| resource.is_namespaced());
    let key = match namespace == entry.key.namespace() {
        true => entry.key.clone(),
        false => Key::new(namespace, entry.key.name()),
    };
    let id = ObjectId { resource: resource.clone(), key };
    if namespace.is_none() && options.only_namespaced {
        return Err(Error::ClusterScoped(id));
    }
    let is_restricted = namespace.is_some() && namespace != options.forced_namespace.as_deref();
    let only_namespace = options.only_namespace.as_deref().filter(|_| is_restricted);
    if let Some(allowed) = only_namespace.filter(|only| namespace != Some(only)) {
        return Err(Error::CrossNamespace { object: id, allowed: allowed.to_owned() });
    }
    let in_reach = |owner: &Key| owner.namespace().is_none() || owner.namespace() == namespace;
    // In a foreground delete, the garbage collector would delete a teardown object as soon as it is created.
    let would_be_collected =
        set.mode == PassMode::Teardown && set.owner.as_ref().is_some_and(|owner| owner.in_foreground);
    let gets_owner_reference = options.rules.owner_cluster.is_none()
        && owner_key.is_some_and(in_reach)
        && !would_be_collected
        && !options.guards_crd(id.kind());
    let memory_key = set.shared.fingerprint((id.kind(), &id.key));
    Ok(Child {
        id,
        entry: entry.clone(),
        memory_key,
        gets_owner_reference,
        availability,
        stage: 0,
        inputs: OnceLock::new(),
    })
}

/// Whether the options alone show that every accepted entry gets an owner reference, so that no discovery is needed.
pub(crate) fn are_all_referenced(options: &Options, entries: &[Entry]) -> bool {
    let confined_to = |allowed: &str| {
        options.only_namespaced
            && options.only_namespace.as_deref() == Some(allowed)
            && options.forced_namespace.as_deref().is_none_or(|forced| forced == allowed)
    };
    let referenced_owner = options.owner.as_ref().filter(|_| options.reference.is_some());
    options.rules.owner_cluster.is_none()
        && referenced_owner.is_some_and(|owner| owner.id.key.namespace().is_none_or(confined_to))
        && (options.only_namespaced
            || !entries.iter().any(|entry| options.guards_crd(entry.gvk.group_kind())))
}
