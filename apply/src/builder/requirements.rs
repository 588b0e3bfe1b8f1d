//! Describes which requests an `Apply` can make with its options. `remuda-generic` derives an operator's RBAC rules
//! from this description.

use std::sync::Arc;

use kube::core::ApiResource;
use remuda_rest::ResourceType;

use super::Apply;
use crate::{
    ObjectCache,
    kind::{Kinded, PVC, STATEFUL_SET, contains_objects},
};

/// The options that decide which requests a pass can make.
pub struct Requirements {
    pub kinds: Vec<KindRequirements>,
    pub accepts_any_kind: bool,
    pub only_namespaced: bool,
    pub only_namespace: Option<String>,
    pub lister_namespace: Option<String>,
    pub forced_namespace: Option<String>,
    pub sets_reference: bool,
    pub blocks_owner: bool,
    /// CRD is a declared kind, and CRDs get no owner reference.
    pub has_unreferenced_crds: bool,
}

/// The requirements of one declared kind.
pub struct KindRequirements {
    pub resource: ResourceType,
    /// The kind was declared only by its name, so its plural and scope are guessed.
    pub is_guessed: bool,
    pub cache: Option<Arc<dyn ObjectCache>>,
    pub needs_delete: bool,
    /// The kind is StatefulSet, and a pass may list and patch the claims of one.
    pub expands_claims: bool,
    /// What else a pass may read for a child of this kind.
    pub reads: Option<ExtraRead>,
}

/// A read of another kind than the child's.
#[derive(Clone, Copy)]
pub enum ExtraRead {
    /// Lists of every kind, to check the contents of a Namespace or a CRD before it is deleted.
    Contents,
    /// A list of the Pods that a replaced StatefulSet has orphaned.
    Pods,
    /// A read of a PVC's StorageClass, which says when the PVC is bound.
    StorageClass,
}

/// What `apply` needs of the cluster, from which a factory derives its RBAC rules.
pub fn requirements(apply: &Apply) -> Requirements {
    let options = &apply.options;
    let kinds = options.declared().map(|(gvk, rules)| {
        let cached = rules.cache.as_ref().map(|cache| cache.resource_type());
        let known = cached.or(rules.resource.as_ref()).cloned();
        let may_delete = !options.rules.no_delete && !rules.no_delete;
        let reads = match gvk.group_kind() {
            kind if contains_objects(kind) && may_delete && (!rules.delete_contents || rules.replace) => {
                Some(ExtraRead::Contents)
            }
            STATEFUL_SET => Some(ExtraRead::Pods),
            PVC => Some(ExtraRead::StorageClass),
            _ => None,
        };
        KindRequirements {
            reads,
            expands_claims: options.rules.expands_claims && gvk.group_kind() == STATEFUL_SET,
            is_guessed: known.is_none(),
            resource: known.unwrap_or_else(|| ResourceType::new(ApiResource::from_gvk(gvk), true)),
            cache: rules.cache.clone(),
            // Where admission enforces owner reference permissions, setting a reference needs the verb `delete`.
            needs_delete: may_delete || rules.reconciler.is_some() || options.reference.is_some(),
        }
    });
    Requirements {
        kinds: kinds.collect(),
        accepts_any_kind: options.accepts_any_kind(),
        only_namespaced: options.only_namespaced,
        only_namespace: options.only_namespace.as_deref().map(str::to_owned),
        lister_namespace: options.lister_namespace.as_deref().map(str::to_owned),
        forced_namespace: options.forced_namespace.as_deref().map(str::to_owned),
        has_unreferenced_crds: options.declared().any(|(gvk, _)| options.guards_crd(gvk.group_kind())),
        sets_reference: options.reference.is_some(),
        blocks_owner: options.reference.is_some_and(|flags| flags.block),
    }
}
