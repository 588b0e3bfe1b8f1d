//! Setting hooks, and running the injectors.

use std::sync::Arc;

use kube::{api::DynamicObject, core::GroupVersionKind};
use parking_lot::Mutex;
use remuda_rest::ResourceType;

use super::{Apply, origins::Origins};
use crate::{
    Error, HookFailure, ObjectCache, ObjectSet, PatchRequest, Patched, Reconciled, Result, Update,
    cache::{CacheLender, CacheProvider},
    options::{CacheFactory, hook},
};

impl Apply {
    /// Has `patcher` send the patches for a kind. A dry run does not call it.
    #[must_use]
    #[doc(alias = "WithPatcher")]
    pub fn with_patcher<F, Fut>(&self, gvk: GroupVersionKind, patcher: F) -> Self
    where
        F: FnOnce(PatchRequest) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Patched, HookFailure>> + Send + 'static,
    {
        self.with_kind_rules(gvk, |rules| rules.patcher = Some(hook(patcher)))
    }

    /// Has `reconciler` decide about each update of a kind, in place of the rule for replacing.
    ///
    /// It is not asked when only apply's own marks change, nor in a dry run.
    #[must_use]
    #[doc(alias = "WithReconciler")]
    pub fn with_reconciler<F, Fut>(&self, gvk: GroupVersionKind, reconciler: F) -> Self
    where
        F: FnOnce(Update) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Reconciled, HookFailure>> + Send + 'static,
    {
        self.with_kind_rules(gvk, |rules| rules.reconciler = Some(hook(reconciler)))
    }

    /// Has `factory` supply a filled cache for each kind that has none. Every kind is then accepted.
    #[must_use]
    #[doc(alias = "WithCacheTypeFactory")]
    pub fn with_cache_type_factory<F, Fut>(&self, factory: F) -> Self
    where
        F: FnOnce(ResourceType) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Arc<dyn ObjectCache>, HookFailure>> + Send + 'static,
    {
        let factory = CacheFactory { make: hook(factory), supplied: Mutex::default() };
        self.with_rules(|rules| rules.cache_factory = Some(Arc::new(factory)))
    }

    /// The caches that the factory of [`Apply::with_cache_type_factory`] has supplied so far, the oldest first.
    pub fn supplied_caches(&self) -> Vec<Arc<dyn ObjectCache>> {
        self.options
            .rules
            .cache_factory
            .as_ref()
            .map(|factory| factory.supplied.lock().clone())
            .unwrap_or_default()
    }

    /// Has `injector` rewrite the desired objects. Those that it adds become members like any other, of the
    /// first stage unless they are copies.
    #[must_use]
    #[doc(alias = "WithInjector")]
    pub fn with_injector(
        &self,
        injector: impl Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync + 'static,
    ) -> Self {
        self.with_rules(|rules| rules.injectors.push(Arc::new(injector)))
    }

    /// Runs a registered injector after the others. A pass fails if none has this name.
    #[must_use]
    #[doc(alias = "WithInjectorName")]
    pub fn with_injector_name(&self, name: &str) -> Self {
        self.with_rules(|rules| rules.injector_names.push(name.to_owned()))
    }

    /// Names an injector, for every builder that stems from the same [`Apply::new`].
    pub fn register_injector(
        &self,
        name: &str,
        injector: impl Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync + 'static,
    ) {
        self.shared.injectors.lock().insert(name.to_owned(), Arc::new(injector));
    }

    /// What the injectors make of `desired`, if there are any.
    pub(super) fn inject(&self, desired: &ObjectSet) -> Result<Option<ObjectSet>> {
        if self.options.rules.injectors.is_empty() && self.options.rules.injector_names.is_empty() {
            return Ok(None);
        }
        let mut objects = desired.objects()?;
        let origins = Origins::mark(desired.entries()?, &mut objects);
        for injector in &self.options.rules.injectors {
            injector(&mut objects).map_err(|cause| Error::Hook { hook: "an injector".to_owned(), cause })?;
        }
        for name in &self.options.rules.injector_names {
            let injector = self.shared.injectors.lock().get(name).cloned();
            injector
                .ok_or_else(|| "it is not registered; call register_injector".into())
                .and_then(|injector| injector(&mut objects))
                .map_err(|cause| Error::Hook { hook: format!("injector {name:?}"), cause })?;
        }
        match origins {
            Some(origins) => origins.restore(objects).map(Some),
            None => Ok(Some(objects.iter().collect())),
        }
    }
}

/// Tells `apply` who can start caches that show its writes. This call starts none.
pub fn with_cache_provider(apply: &Apply, provider: Arc<dyn CacheProvider>) -> Apply {
    apply.with_rules(|rules| rules.cache_provider = Some(provider))
}

/// What [`with_cache_provider`] set.
pub fn cache_provider(apply: &Apply) -> Option<&Arc<dyn CacheProvider>> {
    apply.options.rules.cache_provider.as_ref()
}

/// Makes `apply` ask `lender` for a cache of each kind that it would otherwise list.
pub fn with_cache_lender(apply: &Apply, lender: Arc<dyn CacheLender>) -> Apply {
    apply.with_rules(|rules| rules.cache_lender = Some(lender))
}
