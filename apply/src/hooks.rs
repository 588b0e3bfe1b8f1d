//! The places at which users' code can step into a pass.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use kube::{api::DynamicObject, core::GroupVersionKind};
use parking_lot::Mutex;
use remuda_rest::ResourceType;
use serde_json::Value;

use crate::{Apply, Error, ObjectCache, ObjectId, ObjectSet, Result};

/// The error of a hook.
pub type HookFailure = Box<dyn std::error::Error + Send + Sync>;

/// What a patcher is asked to do. It has no `Debug`, since the patch may hold a Secret's values.
#[non_exhaustive]
pub struct PatchRequest {
    /// The object to patch.
    pub object: ObjectId,
    /// A JSON merge patch, which includes the resourceVersion that it was computed for.
    pub patch: Value,
}

/// A patcher's answer.
pub enum Patched {
    /// The object as the server now has it.
    Done(Box<DynamicObject>),
    /// Delete the object and create it again.
    #[doc(alias = "ErrReplace")]
    Replace,
}

/// An update that a reconciler is asked about. It has no `Debug`, since it may hold a Secret's values.
#[non_exhaustive]
pub struct Update {
    /// The object as it is.
    pub live: DynamicObject,
    /// What was last desired, if that is recorded. Long strings are cut, and a Secret's values are empty.
    pub recorded: Option<DynamicObject>,
    /// What is desired now.
    pub desired: DynamicObject,
}

/// A reconciler's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reconciled {
    /// Nothing more is to be done.
    Handled,
    /// Send the patch.
    Patch,
    /// Delete the object and create it again.
    #[doc(alias = "ErrReplace")]
    Replace,
}

pub(crate) type Hook<In, Out> = Arc<dyn Fn(In) -> BoxFuture<'static, Result<Out, HookFailure>> + Send + Sync>;
pub(crate) type Injector = Arc<dyn Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync>;

pub(crate) struct CacheFactory {
    make: Hook<ResourceType, Arc<dyn ObjectCache>>,
    /// The first cache that it gave for each kind.
    supplied: Mutex<Vec<Arc<dyn ObjectCache>>>,
}

impl CacheFactory {
    pub async fn cache_for(&self, resource: &ResourceType) -> Result<Arc<dyn ObjectCache>> {
        let failed = |cause| Error::Hook { hook: format!("the cache factory for {resource}"), cause };
        let cache = (self.make)(resource.clone()).await.map_err(failed)?;
        let mut supplied = self.supplied.lock();
        if supplied.iter().all(|known| known.resource_type() != cache.resource_type()) {
            supplied.push(cache.clone());
        }
        Ok(cache)
    }
}

fn hook<In, Out, F, Fut>(call: F) -> Hook<In, Out>
where
    F: FnOnce(In) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Out, HookFailure>> + Send + 'static,
{
    Arc::new(move |input| call.clone()(input).boxed())
}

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
        self.rules.cache_factory.as_ref().map(|factory| factory.supplied.lock().clone()).unwrap_or_default()
    }

    /// Has `injector` rewrite the desired objects. Those that it adds become members like any other.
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
    pub(crate) fn inject(&self, desired: &ObjectSet) -> Result<Option<ObjectSet>> {
        if self.rules.injectors.is_empty() && self.rules.injector_names.is_empty() {
            return Ok(None);
        }
        let mut objects = desired.objects()?;
        for injector in &self.rules.injectors {
            injector(&mut objects).map_err(|cause| Error::Hook { hook: "an injector".to_owned(), cause })?;
        }
        for name in &self.rules.injector_names {
            let injector = self.shared.injectors.lock().get(name).cloned();
            injector
                .ok_or_else(|| "it is not registered; call register_injector".into())
                .and_then(|injector| injector(&mut objects))
                .map_err(|cause| Error::Hook { hook: format!("injector {name:?}"), cause })?;
        }
        Ok(Some(objects.iter().collect()))
    }
}
