//! What happens to the children through a parent's life.

use std::{collections::HashMap, marker::PhantomData, sync::Arc};

use parking_lot::Mutex;
use remuda_apply::{Apply, ObjectSet};
use remuda_rest::{Key, ResourceType};

use super::{GeneratingHandlerOptions, finalizer::finalizer_for};
use crate::{
    CacheError, HandlerError, Kind, UpdateClient,
    cache::informer_of,
    handler::{has_finalizer, latest, with_finalizer},
    informer::SharedInformer,
    run::{self, Departure, Run},
    wire::Query,
};

pub(super) struct Generator<K, C: ?Sized> {
    client: Arc<C>,
    /// All that is the same for every parent.
    apply: Apply,
    resource: ResourceType,
    caches: Vec<Arc<SharedInformer>>,
    finalizer: String,
    options: GeneratingHandlerOptions,
    /// The resourceVersion last applied for, if applying is to be unique.
    applied: Mutex<HashMap<Key, Option<String>>>,
    parent: PhantomData<fn() -> K>,
}

impl<K: Kind, C: UpdateClient<K> + ?Sized> Generator<K, C> {
    pub fn new(client: Arc<C>, apply: &Apply, name: &str, options: GeneratingHandlerOptions) -> Self {
        let mut apply = apply.with_set_id(name);
        if !options.no_owner_reference {
            apply = apply.with_set_owner_reference(true, false);
        }
        if !options.allow_cluster_scoped {
            apply = apply.with_restrict_cluster_scoped();
        }
        if options.dynamic_lookup {
            apply = apply.with_dynamic_lookup();
        }
        if let Some(namespace) = &options.default_namespace {
            apply = apply.with_forced_default_namespace(namespace);
        }
        let caches = apply.caches().filter_map(informer_of).collect();
        Self {
            client,
            apply,
            resource: ResourceType::of::<K>(),
            caches,
            finalizer: finalizer_for(name),
            options,
            applied: Mutex::default(),
            parent: PhantomData,
        }
    }

    fn apply_for(&self, parent: &K) -> Apply {
        let apply = self.apply.with_dynamic_owner(parent, self.resource.clone());
        match parent.meta().namespace.as_deref() {
            Some(namespace) if self.options.allow_cross_namespace => apply.with_default_namespace(namespace),
            Some(namespace) => apply.with_default_namespace(namespace).with_restrict_namespace(namespace),
            None => apply,
        }
    }

    /// A cache that is merely slow to fill is no failure of any parent, and must not show in its condition.
    pub fn check_caches(&self) -> Result<(), CacheError> {
        self.caches.iter().try_for_each(|cache| match cache.readable() {
            Err(slow @ CacheError::NotFilled { .. }) => Err(slow),
            _ => Ok(()),
        })
    }

    pub fn holds(&self, parent: &K) -> bool {
        has_finalizer(parent, &self.finalizer)
    }

    pub async fn apply(&self, mut parent: Arc<K>, children: &ObjectSet) -> Result<(), HandlerError> {
        let unique = self
            .options
            .unique_apply_for_resource_version
            .then(|| (Key::of(&*parent), parent.meta().resource_version.clone()));
        if unique.as_ref().is_some_and(|(key, version)| self.applied.lock().get(key) == Some(version)) {
            return Ok(());
        }
        let mut apply = self.apply_for(&parent);
        let needs_finalizer = apply.needs_finalizer(children).await.map_err(handler_error)?;
        if needs_finalizer && !self.holds(&parent) {
            parent = with_finalizer(&*self.client, &*latest(parent), &self.finalizer, true).await?;
            apply = self.apply_for(&parent);
        }
        apply.apply(children).await.map_err(handler_error)?;
        if !needs_finalizer && self.holds(&parent) {
            with_finalizer(&*self.client, &*latest(parent), &self.finalizer, false).await?;
        }
        self.applied.lock().extend(unique);
        Ok(())
    }

    /// The parent is being deleted, and waits for our finalizer.
    pub async fn finalize(&self, parent: Arc<K>) -> Result<Arc<K>, HandlerError> {
        self.check_caches()?;
        let apply = self.apply_for(&parent);
        let seen_orphaning = Run::with(Run::cached).flatten().is_some_and(|cached| cached.is_orphaning());
        let orphaning = seen_orphaning
            || has_finalizer(&*parent, "orphan")
            || apply.was_orphaned().await.map_err(handler_error)?;
        if orphaning { apply.release().await } else { apply.clean_up().await }.map_err(handler_error)?;
        with_finalizer(&*self.client, &*latest(parent), &self.finalizer, false).await
    }

    /// The cache has no parent under `key`. Only the server can say whether that is because there is none.
    pub async fn clean_up_after(&self, key: &Key) -> Result<(), HandlerError> {
        self.applied.lock().remove(key);
        self.check_caches()?;
        let resource = self.resource.clone();
        let is_elsewhere = run::departure() == Some(Departure::LeftFilter)
            || key.namespace().is_some() != resource.is_namespaced();
        if is_elsewhere || Run::with(Run::is_about_another_shard) == Some(true) {
            return Ok(());
        }
        match Query::live_uid(self.apply.rest(), &resource, key).await {
            Ok(None) => Ok(self
                .apply
                .with_owner_key(key.clone(), resource)
                .clean_up()
                .await
                .map(drop)
                .map_err(handler_error)?),
            // A kind that is not served says nothing about its objects. Owner references still do their work.
            Err(error) if !error.is_not_served() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn handler_error(error: remuda_apply::Error) -> HandlerError {
    match error.retry_after() {
        Some(delay) if error.is_pending() => HandlerError::retry_after(delay),
        Some(delay) => HandlerError::from(error).with_retry_after(delay),
        None => error.into(),
    }
}
