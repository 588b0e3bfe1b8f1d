//! The permissions that a program needs, as data. No I/O.
//!
//! Only an offline factory gathers them, so a running program keeps none.

#![allow(missing_docs, reason = "only `__private` exports this module")]

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Event, Namespace};

use remuda_rest::{ResourceType, Verb};

use crate::{Permission, factory::NamespaceSet};

/// One verb on one resource. `None` stands for every namespace, and for every name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    pub namespace: Option<String>,
    pub group: String,
    /// With its subresource, as in `pods/log`.
    pub resource: String,
    pub name: Option<String>,
    pub verb: String,
}

/// All that has been found to be needed.
#[derive(Debug, Clone)]
pub struct Needs {
    /// The namespaces for a permission that names none.
    home: NamespaceSet,
    grants: BTreeSet<Grant>,
    /// What cannot be derived, for whoever reads the roles.
    pub notes: BTreeSet<String>,
    /// Why the result would be wrong.
    pub faults: Vec<String>,
}

impl Needs {
    pub(crate) fn new(home: NamespaceSet) -> Self {
        Self { home, grants: BTreeSet::new(), notes: BTreeSet::new(), faults: Vec::new() }
    }

    pub fn add(&mut self, permission: Permission) {
        let Permission { group, plural, subresource, verbs, names, is_namespaced, place } = permission;
        if plural.is_empty() || verbs.iter().chain(&names).chain(&subresource).any(String::is_empty) {
            return self
                .faults
                .push(format!("a permission on {plural:?} has an empty resource, verb or name"));
        }
        if group.contains('/') {
            return self.faults.push(format!("{group:?} is no API group; leave its version out"));
        }
        let resource = subresource.map_or_else(|| plural.clone(), |name| format!("{plural}/{name}"));
        let namespaces: Vec<_> = match place.unwrap_or_else(|| self.home.clone().filter(|_| is_namespaced)) {
            Some(namespaces) => namespaces.into_iter().map(Some).collect(),
            None => vec![None],
        };
        let names = if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() };
        for namespace in &namespaces {
            for name in &names {
                self.grants.extend(verbs.iter().map(|verb| Grant {
                    namespace: namespace.clone(),
                    group: group.clone(),
                    resource: resource.clone(),
                    name: name.clone(),
                    verb: verb.clone(),
                }));
            }
        }
    }

    /// Lets events be recorded about objects of `resource` in `place`.
    pub(crate) fn add_events(&mut self, resource: &ResourceType, place: &NamespaceSet) {
        let events = Permission::on::<Event>([Verb::Create, Verb::Patch]);
        self.add(if resource.is_namespaced() {
            events.within(place)
        } else {
            events.in_namespace("default")
        });
    }

    /// Allows reading the UID of `kube-system`, which identifies a cluster.
    pub(crate) fn add_cluster_id(&mut self) {
        self.add(Permission::on::<Namespace>([Verb::Get]).named("kube-system"));
    }

    pub(crate) fn note_guess(&mut self, resource: &ResourceType) {
        let api = resource.api();
        self.notes.insert(format!(
            "{} has no Rust type here, so it is taken to be the namespaced resource {}.",
            api.kind, api.plural
        ));
    }

    /// The grants that no wider one includes, in order.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| {
            let wider = [(None, None), (None, grant.name.clone()), (grant.namespace.clone(), None)];
            let wider = wider.map(|(namespace, name)| Grant { namespace, name, ..(*grant).clone() });
            !wider.iter().any(|wider| wider != *grant && self.grants.contains(wider))
        })
    }
}
