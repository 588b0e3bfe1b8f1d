//! What the write helpers need of a cache or a client, whether its kind is namespaced or not.

use std::sync::Arc;

use async_trait::async_trait;
use kube::api::DeleteParams;
use remuda_rest::Key;

use crate::{
    CacheInterface, ClientError, CreateClient, DeleteClient, GetClient, HandlerError,
    NonNamespacedCacheInterface, NonNamespacedDeleteClient, NonNamespacedGetClient, Object, UpdateClient,
};

/// Finds an object by its key. Every cache and client is one; `Via` tells them apart, and is inferred.
#[async_trait]
pub trait Getter<K: Object, Via>: Send + Sync {
    /// The object, or `None` if there is none.
    async fn find(&self, key: &Key) -> Result<Option<Arc<K>>, HandlerError>;
}

/// Creates and updates objects. Every client is one.
pub trait Setter<K: Object>: CreateClient<K> + UpdateClient<K> {}

/// Deletes an object by its key. Every client is one; `Via` tells the scopes apart, and is inferred.
#[async_trait]
pub trait Deleter<K: Object, Via>: Send + Sync {
    /// Deletes the object, or starts to if it has finalizers.
    async fn delete_key(&self, key: &Key, params: &DeleteParams) -> Result<(), ClientError>;
}

pub enum NamespacedCache {}
pub enum ClusterCache {}
pub enum NamespacedClient {}
pub enum ClusterClient {}

#[async_trait]
impl<K: Object, C: CacheInterface<K> + ?Sized> Getter<K, NamespacedCache> for C {
    async fn find(&self, key: &Key) -> Result<Option<Arc<K>>, HandlerError> {
        Ok(self.get(key.namespace().unwrap_or_default(), key.name())?)
    }
}

#[async_trait]
impl<K: Object, C: NonNamespacedCacheInterface<K> + ?Sized> Getter<K, ClusterCache> for C {
    async fn find(&self, key: &Key) -> Result<Option<Arc<K>>, HandlerError> {
        Ok(self.get(key.name())?)
    }
}

#[async_trait]
impl<K: Object, C: GetClient<K> + ?Sized> Getter<K, NamespacedClient> for C {
    async fn find(&self, key: &Key) -> Result<Option<Arc<K>>, HandlerError> {
        found(self.get(key.namespace().unwrap_or_default(), key.name()).await)
    }
}

#[async_trait]
impl<K: Object, C: NonNamespacedGetClient<K> + ?Sized> Getter<K, ClusterClient> for C {
    async fn find(&self, key: &Key) -> Result<Option<Arc<K>>, HandlerError> {
        found(self.get(key.name()).await)
    }
}

fn found<K>(answer: Result<K, ClientError>) -> Result<Option<Arc<K>>, HandlerError> {
    match answer {
        Err(error) if error.is_not_found() => Ok(None),
        answer => Ok(Some(Arc::new(answer?))),
    }
}

impl<K: Object, C: CreateClient<K> + UpdateClient<K> + ?Sized> Setter<K> for C {}

#[async_trait]
impl<K: Object, C: DeleteClient<K> + ?Sized> Deleter<K, NamespacedClient> for C {
    async fn delete_key(&self, key: &Key, params: &DeleteParams) -> Result<(), ClientError> {
        self.delete(key.namespace().unwrap_or_default(), key.name(), params).await
    }
}

#[async_trait]
impl<K: Object, C: NonNamespacedDeleteClient<K> + ?Sized> Deleter<K, ClusterClient> for C {
    async fn delete_key(&self, key: &Key, params: &DeleteParams) -> Result<(), ClientError> {
        self.delete(key.name(), params).await
    }
}
