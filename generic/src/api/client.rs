//! Typed requests to the API server.
//!
//! The result of every write is in the factory's caches before the call returns, and updates keep the fields that
//! the Rust type does not know.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::stream::BoxStream;
use kube::api::{DeleteParams, DynamicObject, ObjectList, PatchParams, WatchEvent};
use remuda_rest::{Impersonation, Result};

use crate::{FieldSelector, Object, Selector, SubresourceClient};

/// A JSON patch, merge patch, strategic merge patch or server-side apply.
pub type Patch = kube::api::Patch<serde_json::Value>;

/// The events of one watch request. It ends with the request, or after an error; an [`Informer`](crate::Informer)
/// goes on for ever. An object that does not fit `K` is an error that names it, and the stream continues.
pub type WatchStream<K> = BoxStream<'static, Result<WatchEvent<K>>>;

/// Creates objects.
#[async_trait]
pub trait CreateClient<K: Object>: Send + Sync {
    /// Creates `object` in the namespace that it names. It is never sent twice unless the server says "too many requests".
    async fn create(&self, object: &K) -> Result<K>;
}

/// Updates objects.
#[async_trait]
#[doc(alias = "Updater")]
pub trait UpdateClient<K: Object>: Send + Sync {
    /// Replaces the object, keeping the fields that `K` does not know. A stale resourceVersion is a conflict.
    ///
    /// Those fields come from the cache, or from one `get` if the cache lacks this version.
    async fn update(&self, object: &K) -> Result<K>;
}

/// Updates statuses.
#[async_trait]
pub trait StatusClient<K: Object>: Send + Sync {
    /// Like [`UpdateClient::update`], for the status subresource.
    async fn update_status(&self, object: &K) -> Result<K>;
}

/// Declares traits that stand for several verbs, and that anything with those verbs has.
macro_rules! verb_sets {
    ($($(#[$doc:meta])* $name:ident: $first:ident $(+ $more:ident)*;)*) => {$(
        $(#[$doc])*
        pub trait $name<K: Object>: $first<K> $(+ $more<K>)* {}

        impl<K: Object, C: $first<K> $(+ $more<K>)* + ?Sized> $name<K> for C {}
    )*};
}

/// Declares the traits of one scope. Those of a namespaced kind take a namespace. Those of a cluster-scoped kind take
/// none, and their names start with `NonNamespaced`, as in `NonNamespacedGetClient`.
macro_rules! scoped_traits {
    ($scope:literal; $($prefix:ident)?; $($namespace:ident<$lifetime:lifetime>)?) => { pastey::paste! {
        #[doc = "Reads one object of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? GetClient>]<K: Object>: Send + Sync {
            /// Reads the object from the server. A missing one is an error that [`is_not_found`](crate::ClientError::is_not_found).
            async fn get(&self, $($namespace: &str,)? name: &str) -> Result<K>;
        }

        #[doc = "Lists objects of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? ListClient>]<K: Object>: Send + Sync {
            /// Lists the selected objects. A namespaced kind is listed in one namespace, or in all.
            async fn list<$($lifetime)?>(
                &self,
                $($namespace: Option<&$lifetime str>,)?
                options: &ListOptions,
            ) -> Result<ObjectList<K>>;
        }

        #[doc = "Watches objects of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? WatchClient>]<K: Object>: Send + Sync {
            /// Watches the selected objects. A namespaced kind is watched in one namespace, or in all.
            async fn watch<$($lifetime)?>(
                &self,
                $($namespace: Option<&$lifetime str>,)?
                options: &WatchOptions,
            ) -> Result<WatchStream<K>>;
        }

        #[doc = "Deletes one object of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? DeleteClient>]<K: Object>: Send + Sync {
            /// Deletes the object, or starts to if it has finalizers.
            async fn delete(&self, $($namespace: &str,)? name: &str, params: &DeleteParams) -> Result<()>;
        }

        #[doc = "Deletes many objects of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? DeleteCollectionClient>]<K: Object>: Send + Sync {
            /// Deletes the selected objects.
            async fn delete_collection(
                &self,
                $($namespace: &str,)?
                selection: &ListOptions,
                params: &DeleteParams,
            ) -> Result<()>;
        }

        #[doc = "Patches objects of a " $scope " kind."]
        #[async_trait]
        pub trait [<$($prefix)? PatchClient>]<K: Object>: Send + Sync {
            /// Patches the object.
            async fn patch(
                &self,
                $($namespace: &str,)?
                name: &str,
                patch: &Patch,
                params: &PatchParams,
            ) -> Result<K>;

            /// Patches the object's status.
            async fn patch_status(
                &self,
                $($namespace: &str,)?
                name: &str,
                patch: &Patch,
                params: &PatchParams,
            ) -> Result<K>;

            /// Patches another subresource, such as `scale`, whose answer may be of any kind.
            async fn patch_subresource(
                &self,
                $($namespace: &str,)?
                name: &str,
                subresource: &str,
                patch: &Patch,
                params: &PatchParams,
            ) -> Result<DynamicObject>;
        }

        verb_sets! {
            /// Every verb but `list` and `update_status`.
            [<$($prefix)? ObjectClient>]: CreateClient + UpdateClient
                + [<$($prefix)? DeleteClient>] + [<$($prefix)? DeleteCollectionClient>]
                + [<$($prefix)? GetClient>] + [<$($prefix)? WatchClient>] + [<$($prefix)? PatchClient>];
            /// Every verb but `update_status`.
            [<$($prefix)? ObjectListClient>]: [<$($prefix)? ObjectClient>] + [<$($prefix)? ListClient>];
            /// Every verb but `list`.
            [<$($prefix)? ObjectStatusClient>]: [<$($prefix)? ObjectClient>] + StatusClient;
            /// Every verb.
            [<$($prefix)? ObjectListStatusClient>]:
                [<$($prefix)? ObjectListClient>] + [<$($prefix)? ObjectStatusClient>];
        }

        #[doc = "Every request for a " $scope " kind."]
        pub trait [<$($prefix)? ClientInterface>]<K: Object>: [<$($prefix)? ObjectListStatusClient>]<K> + SubresourceClient<K> {
            /// A client that acts as somebody else.
            fn with_impersonation(&self, identity: &Impersonation) -> Result<Arc<dyn [<$($prefix)? ClientInterface>]<K>>>;

            /// A client whose writes all use `options`.
            fn with_write_options(&self, options: WriteOptions) -> Arc<dyn [<$($prefix)? ClientInterface>]<K>>;
        }
    }};
}

scoped_traits!("namespaced"; ; namespace<'a>);
scoped_traits!("cluster-scoped"; NonNamespaced;);

/// Which objects to list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ListOptions {
    /// Selects by label.
    pub labels: Selector,
    /// Selects by field.
    pub fields: FieldSelector,
    /// Asks for one page of at most this many. Without it, all pages are read.
    pub limit: Option<u32>,
    /// Continues after the page whose `metadata.continue_` this is.
    pub continue_token: Option<String>,
}

impl From<Selector> for ListOptions {
    fn from(labels: Selector) -> Self {
        Self { labels, ..Self::default() }
    }
}

/// Which objects to watch, from when, and for how long.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WatchOptions {
    /// Selects by label.
    pub labels: Selector,
    /// Selects by field.
    pub fields: FieldSelector,
    /// Starts after this version. Without it, the objects are listed first and each comes as an add.
    pub resource_version: Option<String>,
    /// When the server ends the watch. The default is [`Timeouts::watch`](crate::Timeouts::watch).
    pub timeout: Option<Duration>,
}

/// Settings for all of a client's writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[doc(alias = "CreateOptions", alias = "UpdateOptions")]
pub struct WriteOptions {
    /// The server checks and answers, but stores nothing.
    pub dry_run: bool,
    /// The name that `managedFields` records.
    pub field_manager: Option<String>,
}
