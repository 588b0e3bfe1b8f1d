//! The builder methods of `Apply` that take a user's callbacks, and the code that runs the injectors.

use std::{borrow::Cow, sync::Arc};

use kube::{ResourceExt, api::DynamicObject, core::GroupVersionKind};
use parking_lot::Mutex;
use remuda_rest::ResourceType;

use super::Apply;
use crate::{
    DEPENDS_ON_ANNOTATION, Error, HookFailure, ObjectCache, ObjectSet, PatchRequest, Patched, Reconciled,
    Result, Update,
    cache::{CacheLender, CacheProvider},
    child_options::ChildOptions,
    dependency,
    object_set::{Entry, are_staged},
    options::{CacheFactory, hook},
};

/// A temporary annotation with the object's index in the original set. It is removed after the injectors have run.
const ORIGIN: &str = "objectset.rio.cattle.io/origin";

impl Apply {
    /// Makes apply call `patcher` to send the patches for a kind. A dry run does not call it.
    #[doc(alias = "WithPatcher")]
    pub fn with_patcher<F, Fut>(&self, gvk: GroupVersionKind, patcher: F) -> Self
    where
        F: FnOnce(PatchRequest) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Patched, HookFailure>> + Send + 'static,
    {
        self.with_kind_rules(gvk, |rules| rules.patcher = Some(hook(patcher)))
    }

    /// Makes apply ask `reconciler` about each update of a kind, in place of the built-in rule for replacing.
    ///
    /// It is not asked when only apply's own labels and annotations change, nor in a dry run.
    #[doc(alias = "WithReconciler")]
    pub fn with_reconciler<F, Fut>(&self, gvk: GroupVersionKind, reconciler: F) -> Self
    where
        F: FnOnce(Update) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Reconciled, HookFailure>> + Send + 'static,
    {
        self.with_kind_rules(gvk, |rules| rules.reconciler = Some(hook(reconciler)))
    }

    /// Makes apply call `factory` for a filled cache of each kind that has none. Every kind is then accepted.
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
        let factory = self.options.rules.cache_factory.as_ref();
        factory.map(|factory| factory.supplied.lock().clone()).unwrap_or_default()
    }

    /// Lets `injector` rewrite the desired objects. Objects that it adds become members like any other. They are in the
    /// first stage, unless they are copies of an object in another stage.
    #[doc(alias = "WithInjector")]
    pub fn with_injector(
        &self,
        injector: impl Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync + 'static,
    ) -> Self {
        self.with_rules(|rules| rules.injectors.push(Arc::new(injector)))
    }

    /// Runs a registered injector after the others. A pass fails if none has this name.
    #[doc(alias = "WithInjectorName")]
    pub fn with_injector_name(&self, name: &str) -> Self {
        self.with_rules(|rules| rules.injector_names.push(name.to_owned()))
    }

    /// Registers an injector under a name, for every builder that derives from the same [`Apply::new`].
    pub fn register_injector(
        &self,
        name: &str,
        injector: impl Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync + 'static,
    ) {
        self.shared.injectors.lock().insert(name.to_owned(), Arc::new(injector));
    }

    /// Runs the injectors on `desired`. Fails if an object could not be added, before or after them.
    pub(super) fn inject<'a>(&self, desired: &'a ObjectSet) -> Result<Cow<'a, ObjectSet>> {
        let origins = desired.entries()?;
        if self.options.rules.injectors.is_empty() && self.options.rules.injector_names.is_empty() {
            return Ok(Cow::Borrowed(desired));
        }
        let mut objects = desired.objects()?;
        let has_options = |entry: &Entry| entry.rule.is_some() || entry.options != ChildOptions::default();
        let needs_origins = are_staged(origins) || origins.iter().any(has_options);
        for (at, object) in objects.iter_mut().enumerate().filter(|_| needs_origins) {
            object.annotations_mut().insert(ORIGIN.to_owned(), at.to_string());
        }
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
        let set = if needs_origins { restore(origins, objects)? } else { objects.iter().collect() };
        set.entries()?;
        Ok(Cow::Owned(set))
    }
}

/// Gives each object the stage, readiness rule and options of its origin, which the injectors may have renamed or copied.
fn restore(origins: &[Entry], mut objects: Vec<DynamicObject>) -> Result<ObjectSet> {
    let marks: Vec<_> = objects.iter_mut().map(|object| object.annotations_mut().remove(ORIGIN)).collect();
    let mut set: ObjectSet = objects.iter().collect();
    let first_part = origins.iter().map(|entry| entry.part).min().unwrap_or_default();
    // This fails if an object could not be added, because the indexes would then be shifted.
    for ((entry, object), mark) in set.entries_mut()?.iter_mut().zip(&objects).zip(marks) {
        // An injector may have replaced all the annotations, so fall back to matching by kind and key.
        let namesake = || origins.iter().rfind(|origin| origin.gvk == entry.gvk && origin.key == entry.key);
        let origin = mark.and_then(|at| origins.get(at.parse::<usize>().ok()?)).or_else(namesake);
        entry.part = origin.map_or(first_part, |origin| origin.part);
        entry.rule = origin.and_then(|origin| origin.rule.clone());
        entry.options = origin.map(|origin| origin.options.clone()).unwrap_or_default();
        if let Some(loaded) = origin.and_then(|origin| origin.dependencies.clone()) {
            // An injector that renames objects may have rewritten `depends-on` too.
            entry.dependencies = match object.annotations().get(DEPENDS_ON_ANNOTATION) {
                Some(text) => dependency::parse(Some(text)).map_err(|problem| entry.invalid(problem))?,
                None => Some(loaded),
            };
        }
    }
    Ok(set)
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

/// Makes [`Error::changes`](crate::Error::changes) of a failed dry run tell what the pass would change nevertheless.
pub fn with_partial_plans(apply: &Apply) -> Apply {
    apply.with_rules(|rules| rules.reports_partial_plans = true)
}
