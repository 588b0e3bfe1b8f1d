//! Kubernetes controllers with the model of Go's wrangler: for each kind, one shared, indexed cache and one ordered
//! chain of handlers.
//!
//! Start at [`SharedControllerFactory`]. Data goes one way:
//!
//! ```text
//! API server -> informer -> store -> queue -> handler chain -> client, apply -> API server
//!                             ^--------- results of our own writes ---------'
//! ```
//!
//! Most programs depend on group crates such as `remuda-apps-v1`, whose preludes include [this one](prelude).

mod cache;
mod client;
mod controller;
pub mod enqueue;
mod equality;
mod error;
mod factory;
mod generating;
mod group;
mod handler;
mod informer;
pub mod informers;
#[cfg(feature = "kube-runtime")]
pub mod kube_runtime;
pub mod metadata;
mod metrics;
#[cfg(feature = "mock")]
pub mod mock;
mod object;
pub mod prelude;
pub mod queue;
pub mod recorder;
mod registration;
pub mod related;
mod report;
pub mod run;
mod selector;
mod store;
mod tasks;
mod wire;
pub mod work;
pub mod write;

pub use cache::{CacheExt, CacheInterface, IndexedCache, Indexer, NonNamespacedCacheInterface};
pub use client::*;
pub use controller::{
    CacheOf, ClientOf, ControllerExt, ControllerInterface, ControllerMeta, ControllerOf, EventFilter, Family,
    NonNamespacedControllerInterface,
};
pub use error::{CacheError, InvalidHandlerName, NotReady, RunError};
pub use factory::{FactoryBuilder, KindOptions, SharedControllerFactory, Timeouts, shutdown_signal};
pub use generating::{
    Children, GeneratingHandler, GeneratingHandlerOptions, register_generating_handler,
    remove_generating_finalizer,
};
pub use handler::{
    Handler, HandlerError, HandlerName, HandlerResult, RemoveScope, Skip, StatusAccessor, StatusError,
    StatusHandler, from_object_handler_to_handler, register_status_handler, update_deep_copy_on_change,
};
pub use informer::{Event, EventStream, Informer};
pub use informers::SharedInformerFactory;
pub use kube;
pub use object::{Kind, Object};
pub use prometheus_client;
pub use queue::Backoff;
pub use registration::{Registration, handler_transaction};
pub use remuda_apply::{self as apply, Apply, ObjectSet};
pub use remuda_condition as condition;
pub use remuda_rest::{self as rest, Error as ClientError, Impersonation, Key, RateLimit, ResourceType};
pub use selector::{FieldSelector, Selector, SelectorError};

#[doc(hidden)]
pub mod __private {
    pub use pastey::paste;

    pub use crate::factory::announce;

    pub struct MustBeAKind<K: crate::Kind>(pub K);
}
