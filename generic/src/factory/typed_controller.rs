//! [`TypedController`], which implements the controller and client traits for any Rust type, on top of the kind's
//! untyped controller. Its requests are in `client` and `subresources`.

use std::{
    marker::PhantomData,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use kube::{
    api::{DeleteParams, DynamicObject, ObjectList, PatchParams},
    core::GroupVersionKind,
};
use parking_lot::Mutex;
use remuda_apply::{CacheSource, ObjectCache};
use remuda_rest::{Impersonation, Key, ResourceType, Rest, Result};

use crate::{
    CacheInterface, ControllerInterface, ControllerMeta, Handler, Informer, InvalidHandlerName,
    NonNamespacedCacheInterface, NonNamespacedControllerInterface, Object, Registration, RemoveScope,
    api::{Cache, client::*},
    controller::SharedController,
    handlers::remove_handler,
    support::Guard,
};

/// Handlers that are unregistered when this list is dropped.
pub(crate) type Handlers = Mutex<Vec<Guard>>;

/// A typed view of a kind's shared controller. Users hold it as one of the traits.
pub(crate) struct TypedController<K> {
    pub shared: Arc<SharedController>,
    pub rest: Rest,
    pub options: WriteOptions,
    /// For a `WatchedKind`, the list that owns the handlers that are added through this controller.
    pub owner: Option<Weak<Handlers>>,
    pub object: PhantomData<fn() -> K>,
}

impl<K: Object> TypedController<K> {
    /// A copy, for the same or another Rust type.
    pub fn cast<T>(&self) -> TypedController<T> {
        TypedController {
            shared: self.shared.clone(),
            rest: self.rest.clone(),
            options: self.options.clone(),
            owner: self.owner.clone(),
            object: PhantomData,
        }
    }

    fn register<T: Object>(&self, name: &str, handler: Handler<T>) -> Registration {
        match &self.owner {
            Some(owner) if owner.strong_count() == 0 => Registration::default(),
            _ => self.bind_lifetime(self.shared.register(name, handler)),
        }
    }
}

impl<K> CacheSource for TypedController<K> {
    fn object_cache(&self) -> Arc<dyn ObjectCache> {
        self.shared.informer.request_watch_if_served();
        self.shared.informer.clone()
    }
}

impl<K: Object> ControllerMeta<K> for TypedController<K> {
    fn informer(&self) -> Informer<K> {
        Informer::new(self.shared.informer.clone())
    }

    fn resource_type(&self) -> ResourceType {
        self.shared.informer.resource.clone()
    }

    fn group_version_kind(&self) -> GroupVersionKind {
        self.shared.informer.resource.gvk()
    }

    fn add_handler(&self, name: &str, handler: Handler<K>) -> Registration {
        self.register(name, handler)
    }

    fn add_generic_handler(&self, name: &str, handler: Handler<DynamicObject>) -> Registration {
        self.register(name, handler)
    }

    fn add_generic_remove_handler(
        &self,
        name: &str,
        handler: Handler<DynamicObject>,
    ) -> Result<Registration, InvalidHandlerName> {
        let name = self.stored_name(name);
        let handler = remove_handler(self.updater(), &name.as_str().into(), |_| RemoveScope::Mine, handler)?;
        Ok(self.register(&name, handler))
    }

    fn updater(&self) -> Arc<dyn UpdateClient<DynamicObject>> {
        Arc::new(self.cast())
    }

    fn enqueue_key(&self, key: Key) {
        self.shared.informer.request_watch();
        self.shared.enqueue(Some(key));
    }

    fn enqueue_key_after(&self, key: Key, delay: Duration) {
        self.shared.informer.request_watch();
        self.shared.wake_after(key, delay);
    }

    fn enqueue_all(&self) {
        self.shared.enqueue(None);
    }

    fn stored_name(&self, handler: &str) -> String {
        let secondary = self.shared.secondary.as_ref();
        secondary.map_or_else(|| handler.to_owned(), |secondary| (secondary.rename)(handler))
    }

    fn bind_lifetime(&self, part: Registration) -> Registration {
        let Some(owner) = &self.owner else { return part };
        let guard = part.clone().guard();
        if let Some(owner) = owner.upgrade() {
            let mut parts = owner.lock();
            parts.retain(|part| !part.is_spent());
            parts.push(guard);
        }
        part
    }
}

/// Implements the namespaced or the cluster-scoped traits. They differ only in their names, and in whether calls take a
/// namespace.
macro_rules! family {
    ($($prefix:ident)?; $($namespace:ident<$lifetime:lifetime>)?) => { pastey::paste! {
        impl<K: Object> [<$($prefix)? ControllerInterface>]<K> for TypedController<K> {
            fn enqueue(&self, $($namespace: &str,)? name: &str) {
                self.enqueue_key(key!($($namespace,)? name));
            }

            fn enqueue_after(&self, $($namespace: &str,)? name: &str, delay: Duration) {
                self.enqueue_key_after(key!($($namespace,)? name), delay);
            }

            fn cache(&self) -> Arc<dyn [<$($prefix)? CacheInterface>]<K>> {
                Arc::new(Cache::new(self.shared.informer.clone()))
            }
        }

        impl<K: Object> [<$($prefix)? ClientInterface>]<K> for TypedController<K> {
            fn with_impersonation(&self, identity: &Impersonation) -> Result<Arc<dyn [<$($prefix)? ClientInterface>]<K>>> {
                Ok(Arc::new(Self { rest: self.rest.clone().with_impersonation(identity)?, ..self.cast() }))
            }

            fn with_write_options(&self, options: WriteOptions) -> Arc<dyn [<$($prefix)? ClientInterface>]<K>> {
                Arc::new(Self { options, ..self.cast() })
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? GetClient>]<K> for TypedController<K> {
            async fn get(&self, $($namespace: &str,)? name: &str) -> Result<K> {
                self.get_by_key(&key!($($namespace,)? name)).await
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? ListClient>]<K> for TypedController<K> {
            async fn list<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? options: &ListOptions) -> Result<ObjectList<K>> {
                self.list_in(None$(.or($namespace))?, options).await
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? WatchClient>]<K> for TypedController<K> {
            async fn watch<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? options: &WatchOptions) -> Result<WatchStream<K>> {
                self.watch_in(None$(.or($namespace))?, options).await
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? DeleteClient>]<K> for TypedController<K> {
            async fn delete(&self, $($namespace: &str,)? name: &str, params: &DeleteParams) -> Result<()> {
                self.delete_by_key(&key!($($namespace,)? name), params).await
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? DeleteCollectionClient>]<K> for TypedController<K> {
            async fn delete_collection(&self, $($namespace: &str,)? selection: &ListOptions, params: &DeleteParams) -> Result<()> {
                self.delete_in(key!($($namespace,)? "").namespace(), selection, params).await
            }
        }

        #[async_trait]
        impl<K: Object> [<$($prefix)? PatchClient>]<K> for TypedController<K> {
            async fn patch(&self, $($namespace: &str,)? name: &str, patch: &Patch, params: &PatchParams) -> Result<K> {
                self.patch_by_key(&key!($($namespace,)? name), None, patch, params).await
            }

            async fn patch_status(&self, $($namespace: &str,)? name: &str, patch: &Patch, params: &PatchParams) -> Result<K> {
                self.patch_by_key(&key!($($namespace,)? name), Some("status"), patch, params).await
            }

            async fn patch_subresource(
                &self,
                $($namespace: &str,)?
                name: &str,
                subresource: &str,
                patch: &Patch,
                params: &PatchParams,
            ) -> Result<DynamicObject> {
                self.patch_by_key(&key!($($namespace,)? name), Some(subresource), patch, params).await
            }
        }
    }};
}

macro_rules! key {
    ($namespace:expr, $name:expr) => {
        Key::namespaced($namespace, $name)
    };
    ($name:expr) => {
        Key::cluster($name)
    };
}

family!(; namespace<'a>);
family!(NonNamespaced;);
