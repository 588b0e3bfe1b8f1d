//! The client calls of cluster-scoped kinds, one trait for each verb.

use std::sync::Arc;

use async_trait::async_trait;
use kube::api::{DeleteParams, DynamicObject, ObjectList, PatchParams};
use remuda_rest::Impersonation;

use super::{CreateClient, Patch, StatusClient, UpdateClient, WatchStream};
use crate::{ClientError, ListOptions, Object, WatchOptions, WriteOptions};

/// [`GetClient`](super::GetClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedGetClient<K: Object>: Send + Sync {
    /// Reads the object from the server. A missing one is an error that [`is_not_found`](ClientError::is_not_found).
    async fn get(&self, name: &str) -> Result<K, ClientError>;
}

/// [`ListClient`](super::ListClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedListClient<K: Object>: Send + Sync {
    /// Lists the selected objects.
    async fn list(&self, options: &ListOptions) -> Result<ObjectList<K>, ClientError>;
}

/// [`WatchClient`](super::WatchClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedWatchClient<K: Object>: Send + Sync {
    /// Watches the selected objects.
    async fn watch(&self, options: &WatchOptions) -> Result<WatchStream<K>, ClientError>;
}

/// [`DeleteClient`](super::DeleteClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedDeleteClient<K: Object>: Send + Sync {
    /// Deletes the object, or starts to if it has finalizers.
    async fn delete(&self, name: &str, params: &DeleteParams) -> Result<(), ClientError>;
}

/// [`DeleteCollectionClient`](super::DeleteCollectionClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedDeleteCollectionClient<K: Object>: Send + Sync {
    /// Deletes the selected objects.
    async fn delete_collection(
        &self,
        selection: &ListOptions,
        params: &DeleteParams,
    ) -> Result<(), ClientError>;
}

/// [`PatchClient`](super::PatchClient) for a cluster-scoped kind.
#[async_trait]
pub trait NonNamespacedPatchClient<K: Object>: Send + Sync {
    /// Patches the object.
    async fn patch(&self, name: &str, patch: &Patch, params: &PatchParams) -> Result<K, ClientError>;

    /// Patches the object's status.
    async fn patch_status(&self, name: &str, patch: &Patch, params: &PatchParams) -> Result<K, ClientError>;

    /// Patches another subresource, such as `scale`, whose answer may be of any kind.
    async fn patch_subresource(
        &self,
        name: &str,
        subresource: &str,
        patch: &Patch,
        params: &PatchParams,
    ) -> Result<DynamicObject, ClientError>;
}

super::verb_sets! {
    /// Every verb but `list` and `update_status`.
    NonNamespacedObjectClient: CreateClient + UpdateClient + NonNamespacedDeleteClient + NonNamespacedDeleteCollectionClient
        + NonNamespacedGetClient + NonNamespacedWatchClient + NonNamespacedPatchClient;
    /// Every verb but `update_status`.
    NonNamespacedObjectListClient: NonNamespacedObjectClient + NonNamespacedListClient;
    /// Every verb but `list`.
    NonNamespacedObjectStatusClient: NonNamespacedObjectClient + StatusClient;
    /// Every verb.
    NonNamespacedObjectListStatusClient: NonNamespacedObjectListClient + NonNamespacedObjectStatusClient;
}

/// [`ClientInterface`](super::ClientInterface) for a cluster-scoped kind.
pub trait NonNamespacedClientInterface<K: Object>: NonNamespacedObjectListStatusClient<K> {
    /// A client that acts as somebody else.
    fn with_impersonation(
        &self,
        identity: &Impersonation,
    ) -> Result<Arc<dyn NonNamespacedClientInterface<K>>, ClientError>;

    /// A client whose writes all use `options`.
    fn with_write_options(&self, options: WriteOptions) -> Arc<dyn NonNamespacedClientInterface<K>>;
}
