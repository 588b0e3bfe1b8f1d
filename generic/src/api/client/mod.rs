//! Typed requests to the API server.
//!
//! The result of every write is in the factory's caches before the call returns, and updates keep the fields that
//! the Rust type does not know.

mod cluster;
mod namespaced;
mod options;
mod typed;

use async_trait::async_trait;
pub use cluster::*;
use futures::stream::BoxStream;
use kube::api::WatchEvent;
pub use namespaced::*;
pub use options::{ListOptions, WatchOptions, WriteOptions};

/// A JSON patch, merge patch, strategic merge patch or server-side apply.
pub type Patch = kube::api::Patch<serde_json::Value>;

/// The events of one watch request. It ends with the request, or after an error; an [`Informer`](crate::Informer)
/// goes on for ever. An object that does not fit `K` is an error that names it, and the stream continues.
pub type WatchStream<K> = BoxStream<'static, Result<WatchEvent<K>, ClientError>>;

/// Creates objects.
#[async_trait]
pub trait CreateClient<K: Object>: Send + Sync {
    /// Creates `object` in the namespace that it names. It is never sent twice unless the server says "too many requests".
    async fn create(&self, object: &K) -> Result<K, ClientError>;
}

/// Updates objects.
#[async_trait]
#[doc(alias = "Updater")]
pub trait UpdateClient<K: Object>: Send + Sync {
    /// Replaces the object, keeping the fields that `K` does not know. A stale resourceVersion is a conflict.
    ///
    /// Those fields come from the cache, or from one `get` if the cache lacks this version.
    async fn update(&self, object: &K) -> Result<K, ClientError>;
}

/// Updates statuses.
#[async_trait]
pub trait StatusClient<K: Object>: Send + Sync {
    /// Like [`UpdateClient::update`], for the status subresource.
    async fn update_status(&self, object: &K) -> Result<K, ClientError>;
}

/// Declares traits that stand for several verbs, and that anything with those verbs has.
macro_rules! verb_sets {
    ($($(#[$doc:meta])* $name:ident: $first:ident $(+ $more:ident)*;)*) => {$(
        $(#[$doc])*
        pub trait $name<K: Object>: $first<K> $(+ $more<K>)* {}

        impl<K: Object, C: $first<K> $(+ $more<K>)* + ?Sized> $name<K> for C {}
    )*};
}
pub(crate) use typed::Client;
use verb_sets;

use crate::{ClientError, Object};
