//! The permissions that a kind's cache and its handlers need.

use k8s_openapi::api::core::v1::Namespace;
use remuda_rest::Verb;

use super::{Needs, generating::GeneratingNeeds, needs::namespaces_of};
use crate::{
    Permission,
    cache::NamespaceScope,
    controller::{HandlerDescription, SharedController},
};

pub(super) fn add_controller_needs(controller: &SharedController, needs: &mut Needs) {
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
                GeneratingNeeds { parents: informer, apply, allow_cross_namespace, may_tear_down }
                    .add_to(needs);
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
