//! [`Apply`], the crate's entry point, and the builder methods that set its options. `operations` runs the passes.

mod hooks;
mod operations;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod requirements;

use std::{any::type_name, collections::HashMap, fmt, sync::Arc, time::Duration};

pub use hooks::{cache_provider, with_cache_lender, with_cache_provider, with_partial_plans};
use json_patch::{Patch, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use k8s_openapi::ClusterResourceScope;
use kube::{
    Resource,
    api::ValidationDirective,
    core::{ApiResource, GroupVersionKind, ObjectMeta},
};
use parking_lot::Mutex;
use remuda_rest::{Key, ResourceType, Rest, Scope};
pub use requirements::{ExtraRead, KindRequirements, Requirements, requirements};
use tokio_util::sync::CancellationToken;

use crate::{
    Adoption, CacheSource, ObjectCache, ObjectId, ReadyRule,
    format::owner::Owner,
    kind::Kinded,
    memory::Memory,
    options::{Injector, KindRules, Options, ReferenceFlags, Rules},
};

/// Applies sets of objects. An immutable builder: each `with_` method returns a changed copy.
///
/// Copies are cheap, and share what earlier passes learnt. Options that name a kind match it in any version, and
/// [`gvk_of`](crate::gvk_of) gives the kind of a Rust type.
#[derive(Clone)]
#[must_use = "each `with_` method returns a changed copy, and leaves the original as it is"]
pub struct Apply {
    shared: Arc<Shared>,
    options: Options,
}

struct Shared {
    rest: Rest,
    strict_rest: Rest,
    memory: Memory,
    injectors: Mutex<HashMap<String, Injector>>,
    #[cfg(feature = "mock")]
    mock: Option<crate::mock::MockApply>,
}

impl Shared {
    fn new(rest: Rest) -> Self {
        Self {
            strict_rest: rest.clone().with_field_validation(ValidationDirective::Strict),
            rest,
            memory: Memory::default(),
            injectors: Mutex::default(),
            #[cfg(feature = "mock")]
            mock: None,
        }
    }
}

impl Apply {
    /// Applies through `rest`. The set still needs an id or an owner, and its kinds.
    pub fn new(rest: Rest) -> Self {
        Self { shared: Arc::new(Shared::new(rest)), options: Options::default() }
    }

    /// The connection in use.
    pub fn rest(&self) -> &Rest {
        &self.shared.rest
    }

    /// The caches given to [`Apply::with_cache_types`].
    pub fn caches(&self) -> impl Iterator<Item = &Arc<dyn ObjectCache>> {
        self.options.rules.kinds.iter().filter_map(|(_, rules)| rules.cache.as_ref())
    }

    /// Names the set. Together with the owner, this decides which objects are its members.
    #[doc(alias = "WithSetID")]
    pub fn with_set_id(&self, id: &str) -> Self {
        self.with(|options| options.set_id = non_empty(id))
    }

    /// Names the set's previous ids. Members under those ids are relabelled if they are desired, and pruned if not.
    pub fn with_former_set_ids(&self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_rules(|rules| rules.former_ids = ids.into_iter().map(Into::into).collect())
    }

    /// Reads the owner through `rest`, in another cluster than the children. Children then get no owner reference.
    ///
    /// Each child names that cluster in its [`HOME_ANNOTATION`](crate::HOME_ANNOTATION), so that an owner of the same
    /// name in a third cluster leaves it alone.
    pub fn with_owner_cluster(&self, rest: Rest) -> Self {
        self.with_rules(|rules| rules.owner_cluster = Some(rest))
    }

    /// Takes over the children whose [`HOME_ANNOTATION`](crate::HOME_ANNOTATION) is one of `homes`, as after the
    /// owner's cluster was restored into a new one. A desired child is annotated with the new cluster, and any other is
    /// pruned.
    pub fn with_former_homes(&self, homes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.with_rules(|rules| rules.former_homes = homes.into_iter().map(Into::into).collect())
    }

    /// Sets the owner. That alone adds no owner reference.
    #[doc(alias = "WithOwner")]
    pub fn with_owner<K: Resource<DynamicType = (), Scope: Scope>>(&self, owner: &K) -> Self {
        self.with_dynamic_owner(owner, ResourceType::of::<K>())
    }

    /// Sets an owner whose kind is known only at run time.
    pub fn with_dynamic_owner(&self, owner: &impl Resource, resource: ResourceType) -> Self {
        let id = ObjectId { resource, key: Key::of(owner) };
        self.with(|options| options.owner = Some(Arc::new(Owner::new(id, owner.meta()))))
    }

    /// Sets an owner that need not exist. It is read from the server if a pass needs more than its name.
    #[doc(alias = "WithOwnerKey")]
    pub fn with_owner_key(&self, key: Key, resource: ResourceType) -> Self {
        let owner = Owner::new(ObjectId { resource, key }, &ObjectMeta::default());
        self.with(|options| options.owner = Some(Arc::new(owner)))
    }

    /// Gives children an owner reference with these flags, so that they are deleted with the owner.
    ///
    /// A namespaced owner can be referred to only from its own namespace, so a child that names no namespace goes
    /// there. A CRD gets no reference, and neither does a child that is marked to be kept, as by the
    /// [`PRUNE_LABEL`](crate::PRUNE_LABEL).
    #[doc(alias = "WithSetOwnerReference")]
    pub fn with_set_owner_reference(&self, controller: bool, block: bool) -> Self {
        self.with(|options| options.reference = Some(ReferenceFlags { controller, block }))
    }

    /// Declares a kind, which is read from this cache and pruned even when none of it is desired.
    #[doc(alias = "WithCacheTypes")]
    pub fn with_cache_types(&self, source: &(impl CacheSource + ?Sized)) -> Self {
        #[cfg(feature = "mock")]
        if self.shared.mock.is_some() {
            return self.clone();
        }
        let cache = source.object_cache();
        self.with_kind_rules(cache.resource_type().gvk(), |rules| {
            rules.declared = true;
            rules.cache = Some(cache);
        })
    }

    /// Declares a kind, which is pruned even when none of it is desired. With no cache, each pass lists it.
    #[doc(alias = "WithGVK")]
    pub fn with_gvk(&self, gvk: GroupVersionKind) -> Self {
        self.with_kind_rules(gvk, |rules| rules.declared = true)
    }

    /// Declares `K`, as [`Apply::with_gvk`] does.
    pub fn with_kind<K: Resource<DynamicType = ()>>(&self) -> Self {
        // `Resource` puts no bound on its scope, so the scope can be told only by its type's name.
        let is_namespaced = type_name::<K::Scope>() != type_name::<ClusterResourceScope>();
        let resource = ResourceType::new(ApiResource::erase::<K>(&()), is_namespaced);
        self.with_kind_rules(resource.gvk(), |rules| {
            rules.declared = true;
            rules.resource = Some(resource);
        })
    }

    /// Accepts kinds that are not declared, and lists them from the server.
    ///
    /// Such kinds are still pruned once no child has them, because an annotation on the owner lists them. Without an
    /// owner, the first pass of a process searches every kind for members.
    #[doc(alias = "WithDynamicLookup")]
    pub fn with_dynamic_lookup(&self) -> Self {
        self.with(|options| options.dynamic_lookup = true)
    }

    /// Refuses kinds that are not declared. This is the default.
    #[doc(alias = "WithStrictCaching")]
    pub fn with_strict_caching(&self) -> Self {
        self.with(|options| options.dynamic_lookup = false)
    }

    /// Sets the namespace of children that name none, in place of `default`.
    ///
    /// With owner references, the namespace of the owner comes first.
    #[doc(alias = "WithDefaultNamespace")]
    pub fn with_default_namespace(&self, namespace: &str) -> Self {
        self.with(|options| options.default_namespace = non_empty(namespace))
    }

    /// Sets the namespace of children that name none, whatever the owner's or the restricted namespace is.
    pub fn with_forced_default_namespace(&self, namespace: &str) -> Self {
        self.with(|options| options.forced_namespace = non_empty(namespace))
    }

    /// Prunes namespaced kinds only in this namespace. Children may still be written elsewhere.
    #[doc(alias = "WithListerNamespace")]
    pub fn with_lister_namespace(&self, namespace: &str) -> Self {
        self.with(|options| options.lister_namespace = non_empty(namespace))
    }

    /// Refuses children in any other namespace. As elsewhere in Kubernetes, the empty name stands for all namespaces.
    pub fn with_restrict_namespace(&self, namespace: &str) -> Self {
        self.with(|options| options.only_namespace = non_empty(namespace))
    }

    /// Refuses cluster-scoped children, and prunes none.
    #[doc(alias = "WithRestrictClusterScoped")]
    pub fn with_restrict_cluster_scoped(&self) -> Self {
        self.with(|options| options.only_namespaced = true)
    }

    /// Says which existing objects may be taken into the set.
    pub fn with_adoption(&self, adoption: Adoption) -> Self {
        self.with_rules(|rules| rules.adoption = adoption)
    }

    /// Deletes nothing, neither to prune nor to replace.
    #[doc(alias = "WithNoDelete")]
    pub fn with_no_delete(&self) -> Self {
        self.with_rules(|rules| rules.no_delete = true)
    }

    /// Deletes nothing of this kind.
    #[doc(alias = "WithNoDeleteGVK")]
    pub fn with_no_delete_gvk(&self, gvk: GroupVersionKind) -> Self {
        self.with_kind_rules(gvk, |rules| rules.no_delete = true)
    }

    /// Deletes and recreates an object of this kind when the server will not change a field of it.
    ///
    /// Deployments, DaemonSets, StatefulSets, Jobs, Services, Secrets and role bindings are replaced without this.
    /// Replacing a PersistentVolumeClaim or a custom resource destroys the data that it stands for.
    pub fn with_replace_gvk(&self, gvk: GroupVersionKind) -> Self {
        self.with_kind_rules(gvk, |rules| rules.replace = true)
    }

    /// When the claim template of a StatefulSet asks for more storage, grows the PersistentVolumeClaims that were made from
    /// it too. No claim shrinks. Their StorageClass must allow expansion.
    pub fn with_claim_expansion(&self) -> Self {
        self.with_rules(|rules| rules.expands_claims = true)
    }

    /// For the kind CustomResourceDefinition or Namespace: deletes such a member even if other people's objects are
    /// lost with it. By default it stays while it holds any.
    pub fn with_delete_contents_gvk(&self, gvk: GroupVersionKind) -> Self {
        self.with_kind_rules(gvk, |rules| rules.delete_contents = true)
    }

    /// Lets the server drop the fields that it does not know, with a warning. By default such an object fails.
    pub fn with_unknown_fields_allowed(&self) -> Self {
        self.with_rules(|rules| rules.allow_unknown_fields = true)
    }

    /// Keeps the fields that were applied before and are no longer desired. The last-applied record is still written.
    #[doc(alias = "WithIgnorePreviousApplied")]
    pub fn with_ignore_previous_applied(&self) -> Self {
        self.with_rules(|rules| rules.ignore_record = true)
    }

    /// Runs `patch` over the recorded, desired and live versions of one object, or of all of a kind, before they are
    /// compared. It is skipped for a version on which it fails, and has no effect on what is created.
    #[doc(alias = "WithDiffPatch")]
    pub fn with_diff_patch(&self, gvk: GroupVersionKind, key: Option<Key>, patch: Patch) -> Self {
        self.with_kind_rules(gvk, |rules| rules.diff_patches.push((key, patch)))
    }

    /// Sets a field, such as `["spec", "replicas"]`, only when creating an object of this kind.
    pub fn with_ignored_field<'a>(
        &self,
        gvk: GroupVersionKind,
        path: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let remove = RemoveOperation { path: PointerBuf::from_tokens(path) };
        self.with_diff_patch(gvk, None, Patch(vec![PatchOperation::Remove(remove)]))
    }

    /// Checks the readiness of the last or only stage too, so that [`Report::is_ready`](crate::Report::is_ready) covers
    /// every object.
    pub fn with_readiness(&self) -> Self {
        self.with(|options| options.checks_last_stage = true)
    }

    /// Uses `rule` for the readiness of this kind, unless an object [has its own](crate::ObjectSet::with_ready_rule).
    pub fn with_ready_rule(&self, gvk: GroupVersionKind, rule: ReadyRule) -> Self {
        self.with_kind_rules(gvk, |rules| rules.ready = Some(rule))
    }

    /// Makes [`Apply::clean_up`] delete the stages in reverse, and not rely on the garbage collector. A stage is
    /// deleted once the next one is gone, so repeat the call until [`Report::is_ready`](crate::Report::is_ready).
    pub fn with_ordered_deletion(&self) -> Self {
        self.with(|options| options.ordered_deletion = true)
    }

    /// After a burst of 10, keeps the passes of one set `interval` apart. A pass with no desired objects never waits.
    #[doc(alias = "WithRateLimiting")]
    pub fn with_rate_limiting(&self, interval: Duration) -> Self {
        self.with_rules(|rules| rules.pass_interval = Some(interval))
    }

    /// Ends a pass when `token` is cancelled. Dropping its future does the same.
    #[doc(alias = "WithContext")]
    pub fn with_cancellation(&self, token: CancellationToken) -> Self {
        self.with_rules(|rules| rules.cancellation = Some(token))
    }

    /// Names the writer in `managedFields`, in place of the executable's name.
    pub fn with_field_manager(&self, name: &str) -> Self {
        self.with_rules(|rules| rules.field_manager = Some(name.to_owned()))
    }

    fn with(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut copy = self.clone();
        change(&mut copy.options);
        copy
    }

    fn with_rules(&self, change: impl FnOnce(&mut Rules)) -> Self {
        self.with(|options| change(Arc::make_mut(&mut options.rules)))
    }

    fn with_kind_rules(&self, gvk: GroupVersionKind, change: impl FnOnce(&mut KindRules)) -> Self {
        self.with_rules(|Rules { kinds, .. }| {
            let known = kinds.iter().position(|(known, _)| known.group_kind() == gvk.group_kind());
            let at = known.unwrap_or_else(|| {
                kinds.push((gvk, KindRules::default()));
                kinds.len() - 1
            });
            change(&mut kinds[at].1);
        })
    }
}

fn non_empty(text: &str) -> Option<Arc<str>> {
    (!text.is_empty()).then(|| text.into())
}

#[cfg(feature = "mock")]
impl From<crate::mock::MockApply> for Apply {
    fn from(mock: crate::mock::MockApply) -> Self {
        use remuda_rest::__private::RestInternals;
        let shared = Shared { mock: Some(mock), ..Shared::new(Rest::disconnected()) };
        Self { shared: Arc::new(shared), options: Options::default() }
    }
}

impl fmt::Debug for Apply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owner = self.options.owner.as_ref().map(|owner| owner.id.to_string());
        f.debug_struct("Apply")
            .field("set_id", &self.options.set_id)
            .field("owner", &owner)
            .finish_non_exhaustive()
    }
}
