//! A key's children: those of its last pass, and whatever else in the caches names its object as an owner.
//!
//! What the pass did not judge is judged here, from the caches, so that no run pays for it.

use std::sync::Arc;

use remuda_apply::Readiness;
use remuda_rest::{Key, Representation};
use serde_json::Value;

use super::ExplainedController;
use crate::{
    cache::{Entry, Phase, SharedInformer},
    explain::{Child, ChildState, Listed, RunRecord},
    support::OWNER_TAG,
};

const MOST_CHILDREN: usize = 50;

/// `runs` has the latest first.
pub(super) fn of(chain: &ExplainedController, key: &Key, runs: &[RunRecord]) -> Listed<Child> {
    let Some(parent) = chain.controller.informer.store.get(key) else { return Listed::default() };
    let mut caches = chain.core.kinds.wanted(|_| true);
    caches.sort_by_key(|cache| cache.representation != Representation::Whole);
    let mut children = runs.iter().find_map(|run| run.children.clone()).unwrap_or_default();
    children.items.iter_mut().filter(|child| child.is_local).for_each(|child| look_up(child, key, &caches));
    // Those that the pass left out cannot be told from others that the object owns.
    for cache in caches.iter().filter(|_| children.omitted == 0).collect::<Vec<_>>() {
        let api = cache.resource.api();
        for entry in
            cache.store.all().iter().filter(|entry| entry.tag(OWNER_TAG).any(|uid| uid == parent.uid()))
        {
            if !children.iter().any(|known| is_of(known, cache) && known.key == *entry.key()) {
                children.add(MOST_CHILDREN, || Child {
                    group: api.group.clone(),
                    kind: api.kind.clone(),
                    key: entry.key().clone(),
                    phase: Phase::Rollout,
                    state: judge(cache, entry),
                    is_local: true,
                });
            }
        }
    }
    children.items.sort_by_key(|child| (!child.state.is_unready(), child.state == ChildState::Ready));
    children
}

fn is_of(child: &Child, cache: &SharedInformer) -> bool {
    cache.resource.api().kind == child.kind && cache.resource.api().group == child.group
}

/// Completes a child as it was desired, which may have left its namespace to its parent.
fn look_up(child: &mut Child, parent: &Key, caches: &[Arc<SharedInformer>]) {
    for cache in caches.iter().filter(|cache| is_of(child, cache)).collect::<Vec<_>>() {
        let namespace =
            child.key.namespace().or(parent.namespace()).filter(|_| cache.resource.is_namespaced());
        let key = Key::new(namespace, child.key.name());
        if let Some(entry) = cache.store.get(&key) {
            if child.state == ChildState::Unknown {
                child.state = judge(cache, &entry);
            }
            child.key = key;
            return;
        }
        let would_have_it = cache.store.is_filled()
            && !cache.store.is_filtered()
            && key.namespace().map_or(!cache.resource.is_namespaced(), |own| cache.store.covers(own));
        if would_have_it && child.state == ChildState::Unknown {
            child.state = ChildState::Missing;
            child.key = key;
            return;
        }
    }
}

fn judge(cache: &SharedInformer, entry: &Entry) -> ChildState {
    let object = entry.with_json(|json| serde_json::from_slice::<Value>(json).ok());
    let Some(mut object) =
        object.filter(|object| object.is_object() && cache.representation == Representation::Whole)
    else {
        return ChildState::Unknown;
    };
    object["apiVersion"] = cache.resource.api().api_version.as_str().into();
    object["kind"] = cache.resource.api().kind.as_str().into();
    // Only discovery could tell whether a custom resource with no status is due to get one.
    let readiness = Readiness::of_json(&object, true);
    if readiness == Readiness::of_json(&object, false) {
        ChildState::of(&readiness)
    } else {
        ChildState::Unknown
    }
}
