//! Gathers the permissions of all that is registered on an offline factory.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, Namespace};
use kube::Resource;
use remuda_rest::{__private::is_typed, Representation, ResourceType, Verb};

use super::SharedControllerFactory;
use crate::{
    ControllerOf, Family, HandlerError, Object, Registration,
    error::guarded,
    rights::{Needs, Permission, place_of},
};

impl SharedControllerFactory {
    /// Declares a permission that no registration shows, as that of a direct client call or of a kind that is found at run
    /// time. Call it beside the handlers' registration. Only an [offline](crate::FactoryBuilder::offline) factory keeps it.
    ///
    /// The error of a request that RBAC refuses shows this line.
    pub fn needs(&self, permission: Permission) {
        if let Some(declared) = &self.core.context.declared {
            declared.lock().add(permission);
        }
    }

    /// Whether it was made by [`offline`](crate::FactoryBuilder::offline).
    #[doc(hidden)]
    pub fn is_offline(&self) -> bool {
        self.core.context.declared.is_some()
    }

    /// How long running handlers get at shutdown.
    #[doc(hidden)]
    pub fn drain_time(&self) -> Duration {
        self.core.context.options.timeouts.shutdown
    }

    /// What it needs, with `shared_parents` as the parents of a set of clusters. `None` unless it is offline.
    #[doc(hidden)]
    pub fn gather_needs(&self, shared_parents: &[ResourceType]) -> Option<Needs> {
        let context = &self.core.context;
        let mut needs = context.declared.as_ref()?.lock().clone();
        for resource in shared_parents {
            self.core.kinds.keep(resource, Representation::Whole).informer.want();
        }
        let mut controllers = self.core.kinds.controllers();
        controllers.iter().for_each(|controller| controller.add_needs(&mut needs));

        if context.events.get().is_some() {
            // Events are about the objects that are handled. A program with no handler has only its caches to go by.
            let has_handlers = controllers.iter().any(|controller| controller.has_handlers());
            controllers
                .retain(|one| if has_handlers { one.has_handlers() } else { one.informer.is_wanted() });
            for informer in controllers.iter().map(|controller| &controller.informer) {
                needs.add_events(&informer.resource, &place_of(&informer.settings.namespaces));
            }
            if controllers.is_empty() {
                let home = needs.home().clone();
                needs.add_events(&ResourceType::of::<Event>(), &home);
            }
        }

        for resource in shared_parents {
            let place = place_of(&context.options.settings_for(resource).namespaces);
            needs.add(Permission::on_type(resource, [Verb::Get, Verb::Update, Verb::Patch]).within(&place));
            needs.add_events(resource, &place);
            // Its UID names the children's home.
            needs.add(Permission::on::<Namespace>([Verb::Get]).named("kube-system"));
        }
        Some(needs)
    }

    /// Registers an optional kind's handlers at once, as if it were served.
    pub(super) fn assume_served<K: Resource<Scope: Family> + Object>(
        &self,
        resource: &ResourceType,
        register: impl Fn(&ControllerOf<K>) -> Result<(), HandlerError>,
    ) -> Registration {
        let controller = self.core.controller::<K>(resource);
        controller.shared.informer.want();
        let outcome = guarded(|| register(&<K::Scope as Family>::controller::<K>(controller)));
        if let Some(declared) = &self.core.context.declared {
            let mut declared = declared.lock();
            declared.faults.extend(outcome.err().map(|error| format!("the handlers of {resource}: {error}")));
            if !is_typed(resource) {
                declared.note_guess(resource);
            }
        }
        Registration::default()
    }
}
