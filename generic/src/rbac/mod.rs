//! Derives the RBAC permissions that a program needs from what it has registered on an offline factory.
//!
//! `controller` and `generating` say what each cache and handler needs, and `needs` adds it all up. A factory that is not
//! offline keeps none of this.

mod controller;
mod generating;
mod needs;
mod permission;

use controller::add_controller_needs;
use k8s_openapi::api::core::v1::Event;
use needs::namespaces_of;
pub use needs::{Grant, Needs};
use parking_lot::Mutex;
pub use permission::Permission;
use remuda_rest::{__private::is_typed, Representation, ResourceType, Verb};

use crate::{SharedControllerFactory, factory::Core};

impl SharedControllerFactory {
    /// Declares a permission that no registration shows, as that of a direct client call or of a kind that is found at run
    /// time. Call it beside the handlers' registration. Only an [offline](crate::FactoryBuilder::offline) factory keeps it.
    ///
    /// The error of a request that RBAC refuses shows this line.
    pub fn needs(&self, permission: Permission) {
        if let Some(declared) = declared_in(self) {
            declared.lock().push(permission);
        }
    }
}

/// `None` unless the factory is offline.
fn declared_in(factory: &SharedControllerFactory) -> Option<&Mutex<Vec<Permission>>> {
    let declared = factory.core.context.options.offline.then_some(&factory.core.declared)?;
    declared.get_or_init(|| Box::<Mutex<Vec<Permission>>>::default()).downcast_ref()
}

/// What an offline factory needs, with `shared_parents` as the parents of a set of clusters. `None` if it is not offline.
pub fn gather_needs(factory: &SharedControllerFactory, shared_parents: &[ResourceType]) -> Option<Needs> {
    let Core { context, kinds, assumed_kinds, .. } = &*factory.core;
    let default_namespaces = namespaces_of(&context.options.default_scope());
    let mut needs = Needs::new(default_namespaces.clone());
    declared_in(factory)?.lock().iter().for_each(|permission| needs.add(permission.clone()));
    for (resource, error) in assumed_kinds.lock().iter() {
        needs.faults.extend(error.iter().map(|error| format!("the handlers of {resource}: {error}")));
        if !is_typed(resource) {
            needs.note_guess(resource);
        }
    }
    for resource in shared_parents {
        kinds.keep(resource, Representation::Whole).informer.want();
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
