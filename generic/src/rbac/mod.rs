//! Derives the RBAC permissions that a program needs from what it has registered on an offline factory.
//!
//! `generating` has the rules for generating handlers, and `needs` adds everything up. A factory that is not
//! offline keeps none of this.

mod generating;
mod needs;

use generating::add_generating_needs;
use k8s_openapi::api::core::v1::{Event, Namespace};
pub use needs::{Grant, Needs};
use remuda_rest::{__private::is_typed, Representation, ResourceType, Verb};

use crate::{
    Permission, SharedControllerFactory,
    cache::NamespaceScope,
    controller::{HandlerDescription, SharedController},
    factory::{Core, namespaces_of},
};

/// What an offline factory needs, with `shared_parents` as the parents of a set of clusters. `None` if it is not offline.
pub fn gather_needs(factory: &SharedControllerFactory, shared_parents: &[ResourceType]) -> Option<Needs> {
    let Core { context, kinds, assumed_kinds, declared, .. } = &*factory.core;
    if !context.options.offline {
        return None;
    }
    let default_namespaces = namespaces_of(&context.options.default_scope());
    let mut needs = Needs::new(default_namespaces.clone());
    declared.lock().iter().for_each(|permission| needs.add(permission.clone()));
    for (resource, error) in assumed_kinds.lock().iter() {
        needs.faults.extend(error.iter().map(|error| format!("the handlers of {resource}: {error}")));
        if !is_typed(resource) {
            needs.note_guess(resource);
        }
    }
    for resource in shared_parents {
        kinds.keep(resource, Representation::Whole).informer.request_watch();
        let namespaces = namespaces_of(&context.options.settings_for(resource).namespaces);
        needs.add(Permission::on_type(resource, [Verb::Get, Verb::Update, Verb::Patch]).within(&namespaces));
        needs.add_events(resource, &namespaces);
        needs.add_cluster_id();
    }
    let mut controllers = kinds.controllers();
    controllers.iter().for_each(|controller| add_controller_needs(controller, &mut needs));
    if context.events.get().is_some() {
        // Events are about the objects that have handlers. In a program with no handler, they are about the cached objects.
        let has_handlers = controllers.iter().any(|controller| controller.has_handlers());
        controllers.retain(|one| if has_handlers { one.has_handlers() } else { one.informer.is_wanted() });
        for informer in controllers.iter().map(|controller| &controller.informer) {
            needs.add_events(&informer.resource, &namespaces_of(&informer.settings.namespaces));
        }
        if controllers.is_empty() {
            needs.add_events(&ResourceType::of::<Event>(), &default_namespaces);
        }
    }
    Some(needs)
}

/// Adds what a kind's cache and its handlers need.
fn add_controller_needs(controller: &SharedController, needs: &mut Needs) {
    let informer = &controller.informer;
    let place = namespaces_of(&informer.settings.namespaces);
    let links = controller.links.lock().clone();
    if informer.is_wanted() || links.is_some() {
        let cache = Permission::on_type(&informer.resource, [Verb::List, Verb::Watch]).within(&place);
        let fields = informer.settings.fields.to_query().unwrap_or_default();
        needs.add(only_name(&fields).into_iter().fold(cache, Permission::named));
        if matches!(informer.settings.namespaces, NamespaceScope::Labelled(_)) {
            needs.add(Permission::on::<Namespace>([Verb::List, Verb::Watch]));
        }
    }
    for link in links.iter().flat_map(|links| links.iter()) {
        if link.writes_status {
            let status = Permission::on_type(&informer.resource, [Verb::Update]).subresource("status");
            needs.add(status.within(&place));
        }
        match link.hooks.as_ref().map(|hooks| hooks.describe()) {
            Some(HandlerDescription::Remove) => {
                needs.add(Permission::on_type(&informer.resource, [Verb::Update]).within(&place));
                needs.add_events(&informer.resource, &place);
            }
            Some(HandlerDescription::Generating { apply, allow_cross_namespace, may_tear_down }) => {
                add_generating_needs(informer, apply, allow_cross_namespace, may_tear_down, needs);
            }
            None => {}
        }
    }
}

/// The one name that a field selector asks for, which RBAC then sees in a list or a watch.
fn only_name(fields: &str) -> Option<&str> {
    let name = fields.split(',').find_map(|term| term.strip_prefix("metadata.name="))?;
    Some(name.trim_start_matches('=')).filter(|name| !name.is_empty() && !name.contains('\\'))
}
