//! The options that the `with_` methods of `Apply` set, as the data that a pass reads.

mod hooks;

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

pub(crate) use hooks::{CacheFactory, Hook, Injector, hook};
pub use hooks::{PatchRequest, Patched, Reconciled, Update};
use json_patch::Patch;
use kube::core::GroupVersionKind;
use remuda_rest::{__private::program_name, Key, ResourceType, Rest};
use tokio_util::sync::CancellationToken;

use crate::{
    ObjectCache, ReadyRule,
    cache::{CacheLender, CacheProvider},
    format::owner::Owner,
    kind::{CRD, GroupKind, Kinded},
};

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub rules: Arc<Rules>,
    // A handler sets the fields below for each parent. They are outside `rules`, so that setting them is cheap.
    pub set_id: Option<Arc<str>>,
    pub owner: Option<Arc<Owner>>,
    pub reference: Option<ReferenceFlags>,
    /// The namespace for a child that names none, unless `forced_namespace` or an ownerReference decides.
    pub default_namespace: Option<Arc<str>>,
    pub forced_namespace: Option<Arc<str>>,
    /// The only namespace in which members are searched and pruned. Children may be written elsewhere.
    pub lister_namespace: Option<Arc<str>>,
    /// The only namespace, besides `forced_namespace`, in which children may be written.
    pub only_namespace: Option<Arc<str>>,
    /// Cluster-scoped objects are neither written nor pruned.
    pub only_namespaced: bool,
    pub dynamic_lookup: bool,
    pub checks_last_stage: bool,
    pub ordered_deletion: bool,
}

#[derive(Debug, Clone, Copy, Hash)]
pub(crate) struct ReferenceFlags {
    pub controller: bool,
    pub block: bool,
}

/// The options that rarely change, and that copies of an `Apply` share.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub kinds: Vec<(GroupVersionKind, KindRules)>,
    pub cache_factory: Option<Arc<CacheFactory>>,
    pub cache_provider: Option<Arc<dyn CacheProvider>>,
    pub cache_lender: Option<Arc<dyn CacheLender>>,
    /// The error of a failed dry run lists the changes that would be made nevertheless.
    pub reports_partial_plans: bool,
    pub injectors: Vec<Injector>,
    pub injector_names: Vec<String>,
    pub adoption: Adoption,
    pub no_delete: bool,
    pub expands_claims: bool,
    pub ignore_record: bool,
    pub pass_interval: Option<Duration>,
    pub cancellation: Option<CancellationToken>,
    pub field_manager: Option<String>,
    pub allow_unknown_fields: bool,
    pub former_ids: Arc<[String]>,
    pub owner_cluster: Option<Rest>,
    /// Earlier ids of the owner's cluster, which the members' `home` annotation may still hold.
    pub former_homes: Arc<[String]>,
}

#[derive(Clone, Default)]
pub(crate) struct KindRules {
    /// The caller named the kind, as by `with_kind`, so it is searched even if no child has it.
    pub declared: bool,
    /// The kind's plural and scope, if it was declared by its Rust type.
    pub resource: Option<ResourceType>,
    pub cache: Option<Arc<dyn ObjectCache>>,
    pub no_delete: bool,
    pub replace: bool,
    pub delete_contents: bool,
    pub ready: Option<ReadyRule>,
    pub diff_patches: Vec<(Option<Key>, Patch)>,
    pub patcher: Option<Hook<PatchRequest, Patched>>,
    pub reconciler: Option<Hook<Update, Reconciled>>,
}

/// What to do with a desired object that exists and is not a member.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Adoption {
    /// Fail.
    #[default]
    Never,
    /// Take the object into the set, unless it belongs to another set.
    Unlabelled,
    /// Take the object, even from another set, as Go's wrangler does.
    Any,
}

impl Options {
    pub fn rules_for(&self, kind: GroupKind<'_>) -> &KindRules {
        static NONE: LazyLock<KindRules> = LazyLock::new(KindRules::default);
        self.rules.kinds.iter().find(|(gvk, _)| gvk.group_kind() == kind).map_or(&NONE, |(_, rules)| rules)
    }

    pub fn declared(&self) -> impl Iterator<Item = &(GroupVersionKind, KindRules)> {
        self.rules.kinds.iter().filter(|(_, rules)| rules.declared)
    }

    /// Whether the lister namespace, if there is one, lets a search cover the object with this key.
    pub fn searches(&self, key: &Key) -> bool {
        self.lister_namespace.as_deref().zip(key.namespace()).is_none_or(|(only, actual)| only == actual)
    }

    pub fn accepts_any_kind(&self) -> bool {
        self.dynamic_lookup || self.rules.cache_factory.is_some()
    }

    /// Whether the kind is CRD, and apply must check that a CRD has no objects before deleting it. Such a CRD gets no
    /// owner reference, because the garbage collector would delete it without that check.
    pub fn guards_crd(&self, kind: GroupKind<'_>) -> bool {
        kind == CRD && !self.rules_for(kind).delete_contents
    }

    pub fn field_manager(&self) -> &str {
        self.rules.field_manager.as_deref().unwrap_or(program_name())
    }
}
