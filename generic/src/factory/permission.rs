//! [`Permission`], with which a program declares an RBAC rule that cannot be derived from its handlers.

use std::collections::BTreeSet;

use remuda_rest::{ResourceType, Scope, Verb};

use super::SharedControllerFactory;
use crate::{Kind, cache::NamespaceScope};

/// Some namespaces, or with `None` the whole cluster.
pub(crate) type NamespaceSet = Option<BTreeSet<String>>;

/// A scope whose namespaces can change needs the permission in all namespaces.
pub(crate) fn namespaces_of(scope: &NamespaceScope) -> NamespaceSet {
    scope.fixed_names().map(|names| names.iter().cloned().collect())
}

/// Verbs on one resource, for [`needs`](crate::SharedControllerFactory::needs).
///
/// It holds in the fixed namespaces of the factory's [defaults](crate::FactoryBuilder::defaults). Without those, and for
/// a cluster-scoped kind, it holds everywhere.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
#[doc(alias = "RBAC", alias = "PolicyRule")]
pub struct Permission {
    pub(crate) group: String,
    pub(crate) plural: String,
    pub(crate) subresource: Option<String>,
    pub(crate) verbs: Vec<String>,
    pub(crate) names: Vec<String>,
    pub(crate) is_namespaced: bool,
    /// `None` leaves it to the factory.
    pub(crate) place: Option<NamespaceSet>,
}

impl Permission {
    /// These verbs on `K`.
    pub fn on<K: kube::Resource<DynamicType = (), Scope: Scope>>(
        verbs: impl IntoIterator<Item = Verb>,
    ) -> Self {
        Self::on_type(&ResourceType::of::<K>(), verbs)
    }

    /// These verbs on a resource that has no Rust type, such as `("example.com", "widgets")`. The core group is `""`.
    pub fn on_resource(group: &str, plural: &str, verbs: impl IntoIterator<Item = Verb>) -> Self {
        Self {
            group: group.to_owned(),
            plural: plural.to_owned(),
            subresource: None,
            verbs: verbs.into_iter().map(|verb| verb.as_str().to_owned()).collect(),
            names: Vec::new(),
            is_namespaced: true,
            place: None,
        }
    }

    pub(crate) fn on_type(resource: &ResourceType, verbs: impl IntoIterator<Item = Verb>) -> Self {
        let api = resource.api();
        Self { is_namespaced: resource.is_namespaced(), ..Self::on_resource(&api.group, &api.plural, verbs) }
    }

    /// Adds a verb that is no request's, such as `bind`, `escalate` or `impersonate`.
    pub fn verb(mut self, verb: &str) -> Self {
        self.verbs.push(verb.to_owned());
        self
    }

    /// On this subresource, such as `status` or `log`, in place of the object.
    pub fn subresource(self, name: &str) -> Self {
        Self { subresource: Some(name.to_owned()), ..self }
    }

    /// Only on the object of this name. Each call adds one.
    ///
    /// RBAC sees no name in a plain create or in `deletecollection`, nor in a list or watch that does not select by it.
    pub fn named(mut self, name: &str) -> Self {
        self.names.push(name.to_owned());
        self
    }

    /// Only in this namespace. Each call adds one.
    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.place.get_or_insert_default().get_or_insert_default().insert(namespace.to_owned());
        self
    }

    /// In the whole cluster, whatever the factory's defaults are.
    pub fn in_all_namespaces(self) -> Self {
        Self { place: Some(None), ..self }
    }

    /// A cluster-scoped kind is in no namespace, wherever its user is.
    pub(crate) fn within(self, place: &NamespaceSet) -> Self {
        Self { place: Some(place.clone().filter(|_| self.is_namespaced)), ..self }
    }
}

impl SharedControllerFactory {
    /// Declares a permission that no registration shows, as that of a direct client call or of a kind that is found at run
    /// time. Call it beside the handlers' registration. Only an [offline](crate::FactoryBuilder::offline) factory keeps it.
    ///
    /// The error of a request that RBAC refuses shows this line.
    pub fn needs(&self, permission: Permission) {
        if self.core.context.options.offline {
            self.core.declared.lock().push(permission);
        }
    }

    /// Like [`needs`](Self::needs), for a permission that holds in the namespaces in which `K` is watched.
    pub fn needs_for<K: Kind>(&self, permission: Permission) {
        let scope = self.core.context.options.settings_for(&ResourceType::of::<K>()).namespaces;
        self.needs(permission.within(&namespaces_of(&scope)));
    }
}
