//! The permissions that a generating handler needs: for its children wherever its options let them go, and for its parent.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use remuda_apply::{
    __private::{ExtraRead, KindRequirements, Requirements, requirements},
    Apply,
};
use remuda_rest::Verb;

use super::Needs;
use crate::{
    Permission,
    cache::{NamespaceScope, SharedInformer, informer_of},
    factory::{NamespaceSet, namespaces_of},
};

fn only(namespace: &str) -> NamespaceSet {
    Some(BTreeSet::from([namespace.to_owned()]))
}

fn includes(outer: &NamespaceSet, inner: &NamespaceSet) -> bool {
    outer.as_ref().is_none_or(|outer| inner.as_ref().is_some_and(|inner| inner.is_subset(outer)))
}

/// Adds the needs of a generating handler on the kind of `parents`.
pub(super) fn add_generating_needs(
    parents: &SharedInformer,
    apply: &Apply,
    allow_cross_namespace: bool,
    may_tear_down: bool,
    needs: &mut Needs,
) {
    let requirements = requirements(apply);
    let parent_kind = &parents.resource.api().kind;
    let is_at_home = parents.rest().shares_connection_with(apply.rest());
    let is_confined = parents.resource.is_namespaced() && !allow_cross_namespace;
    let mut may_note = requirements.accepts_any_kind;
    let mut may_be_cluster_scoped = requirements.accepts_any_kind;
    for kind in &requirements.kinds {
        may_be_cluster_scoped |= kind.is_guessed || !kind.resource.is_namespaced();
        if is_at_home && (kind.resource.is_namespaced() || !requirements.only_namespaced) {
            may_note |= add_needs_of_kind(parents, is_confined, &requirements, kind, needs);
        }
    }
    if !is_at_home {
        // That tells whether the two connections reach the same cluster, and identifies the parents' cluster on the
        // children.
        needs.add_cluster_id();
        let note = format!("The children of {parent_kind} go through another connection, and are left out.");
        needs.notes.insert(note);
    } else if requirements.accepts_any_kind {
        let note = format!("{parent_kind} may have children of any kind. Only declared kinds are covered.");
        needs.notes.insert(note);
    }

    let may_leave_reach = parents.resource.is_namespaced()
        && (allow_cross_namespace || !requirements.only_namespaced && may_be_cluster_scoped);
    let may_have_crds = !requirements.only_namespaced
        && (requirements.has_unreferenced_crds || requirements.accepts_any_kind);
    let may_hold =
        may_tear_down || may_leave_reach || may_have_crds || !requirements.sets_reference || !is_at_home;
    let verbs = [(Verb::Get, true), (Verb::Update, may_hold), (Verb::Patch, may_note || !is_at_home)];
    let verbs = verbs.into_iter().filter_map(|(verb, is_needed)| is_needed.then_some(verb));
    let place = namespaces_of(&parents.settings.namespaces);
    needs.add(Permission::on_type(&parents.resource, verbs).within(&place));
    if requirements.blocks_owner {
        let finalizers = Permission::on_type(&parents.resource, [Verb::Update]).subresource("finalizers");
        needs.add(finalizers.within(&place));
    }
}

/// Returns whether a child may be in a namespace that apply does not search anyway. Apply then notes it on the
/// parent. `is_confined` says that the children stay in their parent's namespace.
fn add_needs_of_kind(
    parents: &SharedInformer,
    is_confined: bool,
    requirements: &Requirements,
    kind: &KindRequirements,
    needs: &mut Needs,
) -> bool {
    let resource = &kind.resource;
    let informer = kind.cache.as_ref().and_then(informer_of);
    let scope = match (&informer, &kind.cache) {
        (Some(informer), _) => informer.settings.namespaces.clone(),
        (None, Some(cache)) => {
            cache.namespaces().map_or(NamespaceScope::All, |fixed| NamespaceScope::Fixed(fixed.to_vec()))
        }
        (None, None) => parents.context.options.settings_for(resource).namespaces,
    };
    let place = match requirements.only_namespace.as_deref() {
        _ if is_confined => namespaces_of(&parents.settings.namespaces),
        Some(namespace) => only(namespace),
        None => namespaces_of(&scope).map(|mut namespaces| {
            namespaces.extend(namespaces_of(&parents.settings.namespaces).into_iter().flatten());
            namespaces.extend(requirements.forced_namespace.clone());
            namespaces
        }),
    };

    let verbs = [Verb::Get, Verb::List, Verb::Create, Verb::Patch];
    let verbs = verbs.into_iter().chain(kind.needs_delete.then_some(Verb::Delete));
    needs.add(Permission::on_type(resource, verbs).within(&place));
    if let Some(namespace) = &requirements.lister_namespace {
        needs.add(Permission::on_type(resource, [Verb::List]).within(&only(namespace)));
    }
    // A child that no informer covers gets its own watch if its readiness matters, and any set may have stages.
    if informer.is_none() || !includes(&namespaces_of(&scope), &place) {
        needs.add(Permission::on_type(resource, [Verb::Watch]).within(&place));
    }
    if informer.is_none() && kind.cache.is_some() {
        needs.add(Permission::on_type(resource, [Verb::List, Verb::Watch]).within(&namespaces_of(&scope)));
    }
    if kind.expands_claims {
        needs.add(Permission::on::<PersistentVolumeClaim>([Verb::List, Verb::Patch]).within(&place));
    }
    match kind.reads {
        Some(ExtraRead::Pods) => needs.add(Permission::on::<Pod>([Verb::List]).within(&place)),
        Some(ExtraRead::StorageClass) => needs.add(Permission::on::<StorageClass>([Verb::Get])),
        Some(ExtraRead::Contents) if !requirements.only_namespaced => {
            needs.add(Permission::on_resource("*", "*", [Verb::List]).in_all_namespaces());
            needs.notes.insert(format!(
                    "The operator lists every kind, Secrets included, to see what a {} holds before it deletes one. \
                     with_no_delete_gvk for that kind makes this unnecessary.",
                    resource.api().kind
                ));
        }
        _ => {}
    }
    if kind.is_guessed {
        needs.note_guess(resource);
    }
    if resource.api().group == "rbac.authorization.k8s.io" {
        let note = "The operator can create only roles and bindings that grant what it may do itself.";
        needs.notes.insert(note.to_owned());
    }

    let is_searched = match (&scope, &parents.settings.namespaces) {
        // With only Roles, a list of all namespaces is refused, and then apply searches only the parent's
        // namespace.
        _ if kind.cache.is_none() => is_confined || place.is_none(),
        (NamespaceScope::Labelled(ours), NamespaceScope::Labelled(theirs)) => is_confined && ours == theirs,
        (NamespaceScope::Labelled(_) | NamespaceScope::Listed(_), _) => false,
        _ => includes(&namespaces_of(&scope), &place),
    };
    resource.is_namespaced() && !is_searched
}
