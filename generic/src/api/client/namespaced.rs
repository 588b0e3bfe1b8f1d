//! The client calls of namespaced kinds, one trait for each verb.

use std::sync::Arc;

use async_trait::async_trait;
use kube::api::{DeleteParams, DynamicObject, ObjectList, PatchParams};
use remuda_rest::Impersonation;

use super::{CreateClient, Patch, StatusClient, UpdateClient, WatchStream};
use crate::{ClientError, ListOptions, Object, WatchOptions, WriteOptions};

/// Reads one object.
#[async_trait]
pub trait GetClient<K: Object>: Send + Sync {
    /// Reads the object from the server. A missing one is an error that [`is_not_found`](ClientError::is_not_found).
    async fn get(&self, namespace: &str, name: &str) -> Result<K, ClientError>;
}

/// Lists objects.
#[async_trait]
pub trait ListClient<K: Object>: Send + Sync {
    /// Lists the selected objects in one namespace, or in all.
    async fn list<'a>(
        &self,
        namespace: Option<&'a str>,
        options: &ListOptions,
    ) -> Result<ObjectList<K>, ClientError>;
}

/// Watches objects.
#[async_trait]
pub trait WatchClient<K: Object>: Send + Sync {
    /// Watches the selected objects in one namespace, or in all.
    async fn watch<'a>(
        &self,
        namespace: Option<&'a str>,
        options: &WatchOptions,
    ) -> Result<WatchStream<K>, ClientError>;
}

/// Deletes one object.
#[async_trait]
pub trait DeleteClient<K: Object>: Send + Sync {
    /// Deletes the object, or starts to if it has finalizers.
    async fn delete(&self, namespace: &str, name: &str, params: &DeleteParams) -> Result<(), ClientError>;
}

/// Deletes many objects.
#[async_trait]
pub trait DeleteCollectionClient<K: Object>: Send + Sync {
    /// Deletes the selected objects.
    async fn delete_collection(
        &self,
        namespace: &str,
        selection: &ListOptions,
        params: &DeleteParams,
    ) -> Result<(), ClientError>;
}

/// Patches objects.
#[async_trait]
pub trait PatchClient<K: Object>: Send + Sync {
    /// Patches the object.
    async fn patch(
        &self,
        namespace: &str,
        name: &str,
        patch: &Patch,
        params: &PatchParams,
    ) -> Result<K, ClientError>;

    /// Patches the object's status.
    async fn patch_status(
        &self,
        namespace: &str,
        name: &str,
        patch: &Patch,
        params: &PatchParams,
    ) -> Result<K, ClientError>;

    /// Patches another subresource, such as `scale`, whose answer may be of any kind.
    async fn patch_subresource(
        &self,
        namespace: &str,
        name: &str,
        subresource: &str,
        patch: &Patch,
        params: &PatchParams,
    ) -> Result<DynamicObject, ClientError>;
}

super::verb_sets! {
    /// Every verb but `list` and `update_status`.
    ObjectClient: CreateClient + UpdateClient + DeleteClient + DeleteCollectionClient
        + GetClient + WatchClient + PatchClient;
    /// Every verb but `update_status`.
    ObjectListClient: ObjectClient + ListClient;
    /// Every verb but `list`.
    ObjectStatusClient: ObjectClient + StatusClient;
    /// Every verb.
    ObjectListStatusClient: ObjectListClient + ObjectStatusClient;
}

/// Every request for a namespaced kind.
pub trait ClientInterface<K: Object>: ObjectListStatusClient<K> {
    /// A client that acts as somebody else.
    fn with_impersonation(
        &self,
        identity: &Impersonation,
    ) -> Result<Arc<dyn ClientInterface<K>>, ClientError>;

    /// A client whose writes all use `options`.
    fn with_write_options(&self, options: WriteOptions) -> Arc<dyn ClientInterface<K>>;
}
