//! [mockall](https://docs.rs/mockall) mocks of every trait, for testing handlers without a server.
//!
//! A mock controller is also a mock client. Put it in an `Arc` to pass it where the real one goes. A [`MockApply`]
//! goes there as `Apply::from(mock)`.

#![allow(missing_docs, clippy::needless_lifetimes, clippy::unwrap_used)]

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use k8s_openapi::api::{
    authentication::v1::TokenRequestSpec, autoscaling::v1::Scale,
    certificates::v1::CertificateSigningRequest, core::v1::Pod,
};
use kube::{
    Resource,
    api::{DeleteParams, DynamicObject, LogParams, ObjectList, PatchParams},
    core::{GroupVersionKind, ObjectMeta},
};
pub use mockall;
pub use remuda_apply::mock::MockApply;
use remuda_apply::{CacheSource, ObjectCache};
use remuda_rest::{Impersonation, Key, RawObject, ResourceType};

use crate::{
    CacheError, CacheInterface, ClientError, ControllerInterface, ControllerMeta, Family, Handler,
    IndexedCache, Indexer, Informer, InvalidHandlerName, NonNamespacedCacheInterface,
    NonNamespacedControllerInterface, Object, Registration, Selector,
    api::{client::*, subresources::*},
};

/// The mock controller that fits the scope of `K`.
pub type MockControllerOf<K> = <<K as Resource>::Scope as Family>::MockController<K>;
/// The mock cache that fits the scope of `K`.
pub type MockCacheOf<K> = <<K as Resource>::Scope as Family>::MockCache<K>;
/// A mock of [`ClientInterface`].
pub type MockClient<K> = MockController<K>;
/// A mock of [`NonNamespacedClientInterface`].
pub type MockNonNamespacedClient<K> = MockNonNamespacedController<K>;

mockall::mock! {
    /// One method of the `MockInterface` that `api_group!` generates.
    pub Accessor<C: 'static> {
        pub fn controller(&self) -> C;
    }
}

/// What `MockInterface::expect_*` gives.
pub type AccessorExpectation<C> = __mock_MockAccessor::__controller::Expectation<C>;

macro_rules! mocks {
    ($($prefix:ident)?; $($namespace:ident<$lifetime:lifetime>)? $(, $namespaced_only_method:ident)?) => { pastey::paste! {
        mockall::mock! {
            pub [<$($prefix)? Controller>]<K: Object> {}

            impl<K: Object> CacheSource for [<$($prefix)? Controller>]<K> {
                fn object_cache(&self) -> Arc<dyn ObjectCache>;
            }

            impl<K: Object> ControllerMeta<K> for [<$($prefix)? Controller>]<K> {
                fn informer(&self) -> Informer<K>;
                fn resource_type(&self) -> ResourceType;
                fn group_version_kind(&self) -> GroupVersionKind;
                fn add_handler(&self, name: &str, handler: Handler<K>) -> Registration;
                fn add_generic_handler(&self, name: &str, handler: Handler<DynamicObject>) -> Registration;
                fn add_generic_remove_handler(&self, name: &str, handler: Handler<DynamicObject>) -> Result<Registration, InvalidHandlerName>;
                fn updater(&self) -> Arc<dyn UpdateClient<DynamicObject>>;
                fn enqueue_key(&self, key: Key);
                fn enqueue_key_after(&self, key: Key, delay: Duration);
                fn enqueue_all(&self);
            }

            impl<K: Object> [<$($prefix)? ControllerInterface>]<K> for [<$($prefix)? Controller>]<K> {
                fn enqueue(&self, $($namespace: &str,)? name: &str);
                fn enqueue_after(&self, $($namespace: &str,)? name: &str, delay: Duration);
                fn cache(&self) -> Arc<dyn [<$($prefix)? CacheInterface>]<K>>;
            }

            impl<K: Object> [<$($prefix)? ClientInterface>]<K> for [<$($prefix)? Controller>]<K> {
                fn with_impersonation(&self, identity: &Impersonation) -> Result<Arc<dyn [<$($prefix)? ClientInterface>]<K>>, ClientError>;
                fn with_write_options(&self, options: WriteOptions) -> Arc<dyn [<$($prefix)? ClientInterface>]<K>>;
            }

            #[async_trait]
            impl<K: Object> CreateClient<K> for [<$($prefix)? Controller>]<K> {
                async fn create(&self, object: &K) -> Result<K, ClientError>;
            }

            #[async_trait]
            impl<K: Object> UpdateClient<K> for [<$($prefix)? Controller>]<K> {
                async fn update(&self, object: &K) -> Result<K, ClientError>;
            }

            #[async_trait]
            impl<K: Object> StatusClient<K> for [<$($prefix)? Controller>]<K> {
                async fn update_status(&self, object: &K) -> Result<K, ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? GetClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn get(&self, $($namespace: &str,)? name: &str) -> Result<K, ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? ListClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn list<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? options: &ListOptions) -> Result<ObjectList<K>, ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? WatchClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn watch<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? options: &WatchOptions) -> Result<WatchStream<K>, ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? DeleteClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn delete(&self, $($namespace: &str,)? name: &str, params: &DeleteParams) -> Result<(), ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? DeleteCollectionClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn delete_collection(&self, $($namespace: &str,)? selection: &ListOptions, params: &DeleteParams) -> Result<(), ClientError>;
            }

            #[async_trait]
            impl<K: Object> [<$($prefix)? PatchClient>]<K> for [<$($prefix)? Controller>]<K> {
                async fn patch(&self, $($namespace: &str,)? name: &str, patch: &Patch, params: &PatchParams) -> Result<K, ClientError>;
                async fn patch_status(&self, $($namespace: &str,)? name: &str, patch: &Patch, params: &PatchParams) -> Result<K, ClientError>;
                async fn patch_subresource(&self, $($namespace: &str,)? name: &str, subresource: &str, patch: &Patch, params: &PatchParams) -> Result<DynamicObject, ClientError>;
            }

            #[async_trait]
            impl<K: Object> SubresourceClient<K> for [<$($prefix)? Controller>]<K> {
                async fn evict(&self, pod: &Pod) -> Result<Eviction, ClientError>;
                async fn resize(&self, pod: &Pod) -> Result<Pod, ClientError>;
                async fn logs(&self, pod: &Key, params: &LogParams) -> Result<LogLines, ClientError>;
                #[cfg(feature = "exec")]
                async fn exec(&self, pod: &Key, exec: &crate::Exec) -> Result<crate::ExecOutput, ClientError>;
                #[cfg(feature = "exec")]
                async fn port_forward(&self, pod: &Key, port: u16) -> Result<Box<dyn crate::PortStream>, ClientError>;
                async fn get_scale(&self, key: &Key) -> Result<Scale, ClientError>;
                async fn set_replicas(&self, key: &Key, replicas: i32) -> Result<Scale, ClientError>;
                async fn create_token(&self, account: &Key, spec: &TokenRequestSpec) -> Result<Token, ClientError>;
                async fn approve(&self, request: &CertificateSigningRequest, reason: &str, message: &str) -> Result<CertificateSigningRequest, ClientError>;
                async fn deny(&self, request: &CertificateSigningRequest, reason: &str, message: &str) -> Result<CertificateSigningRequest, ClientError>;
                async fn get_subresource_json(&self, key: &Key, subresource: &str) -> Result<RawObject, ClientError>;
                async fn create_subresource_json(&self, key: &Key, subresource: &str, body: &RawObject) -> Result<RawObject, ClientError>;
            }
        }

        mockall::mock! {
            pub [<$($prefix)? Cache>]<K: Object> {}

            impl<K: Object> CacheSource for [<$($prefix)? Cache>]<K> {
                fn object_cache(&self) -> Arc<dyn ObjectCache>;
            }

            impl<K: Object> IndexedCache<K> for [<$($prefix)? Cache>]<K> {
                fn add_boxed_indexer(&self, name: &str, indexer: Indexer<K>) -> Result<(), CacheError>;
                fn get_by_index(&self, name: &str, value: &str) -> Result<Vec<Arc<K>>, CacheError>;
                fn owned_by(&self, uid: &str) -> Result<Vec<Arc<K>>, CacheError>;
            }

            impl<K: Object> [<$($prefix)? CacheInterface>]<K> for [<$($prefix)? Cache>]<K> {
                fn get(&self, $($namespace: &str,)? name: &str) -> Result<Option<Arc<K>>, CacheError>;
                fn list<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? selector: &Selector) -> Result<Vec<Arc<K>>, CacheError>;
                fn get_metadata(&self, $($namespace: &str,)? name: &str) -> Result<Option<ObjectMeta>, CacheError>;
                fn list_metadata<$($lifetime)?>(&self, $($namespace: Option<&$lifetime str>,)? selector: &Selector) -> Result<Vec<ObjectMeta>, CacheError>;
                fn skipping_undecodable(&self) -> Arc<dyn [<$($prefix)? CacheInterface>]<K>>;
                $(fn $namespaced_only_method(&self) -> Arc<dyn CacheInterface<K>>;)?
            }
        }
    }};
}

mocks!(; namespace<'a>, skipping_unreadable_namespaces);
mocks!(NonNamespaced;);
