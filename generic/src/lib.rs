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

mod buckets;
mod cache;
mod client;
mod context;
mod controller;
mod division;
pub mod enqueue;
mod error;
pub mod explain;
mod factory;
mod generating;
mod group;
mod handler;
mod informer;
pub mod informers;
mod kind;
#[cfg(feature = "kube-runtime")]
pub mod kube_runtime;
#[doc(hidden)]
pub mod member;
pub mod metadata;
mod metrics;
#[cfg(feature = "mock")]
pub mod mock;
mod object;
mod options;
pub mod prelude;
pub mod queue;
pub mod recorder;
mod registration;
pub mod related;
mod report;
mod rights;
pub mod run;
mod selector;
mod store;
mod tasks;
mod wire;
pub mod work;
pub mod write;

pub use buckets::Buckets;
pub use cache::{CacheExt, CacheInterface, IndexedCache, NonNamespacedCacheInterface};
pub use client::*;
pub use controller::{
    ControllerInterface, ControllerMeta, Handler, HandlerResult, NonNamespacedControllerInterface,
};
pub use division::Referral;
pub use error::{
    CacheError, HandlerError, InvalidHandlerName, InvalidNamespace, NotReady, RunError, Skip, StatusError,
};
pub use factory::{
    Explainer, FactoryBuilder, Share, SharedControllerFactory, WatchedKind, When,
    remove_generating_finalizer, shutdown_signal,
};
pub use generating::{
    Children, Generated, GeneratingHandler, GeneratingHandlerOptions, SKIP_TEARDOWN_ANNOTATION,
    register_children_handler, register_generating_handler,
};
pub use handler::{
    ControllerExt, HandlerName, RemoveScope, StatusAccessor, StatusHandler, StatusHandlerOptions,
    from_object_handler_to_handler, register_status_handler, update_deep_copy_on_change,
};
pub use informer::{Event, EventStream, Handover, Informer};
pub use informers::SharedInformerFactory;
pub use kind::{CacheOf, ClientOf, ControllerOf, Family, Kind};
pub use kube;
pub use object::Object;
pub use options::{EventFilter, KindOptions, Namespaces, Timeouts};
pub use prometheus_client;
pub use queue::Backoff;
pub use registration::{Registration, handler_transaction};
pub use remuda_apply::{self as apply, Apply, ObjectSet};
pub use remuda_condition as condition;
pub use remuda_rest::{
    self as rest, Error as ClientError, Impersonation, Key, RateLimit, ResourceType, Verb,
};
pub use rights::Permission;
pub use selector::{FieldSelector, Selector, SelectorError};
pub use store::Indexer;

#[doc(hidden)]
pub mod __private {
    pub use pastey::paste;

    pub use crate::{
        buckets::{scramble, stable_hash},
        cache::unfilled::once_filled,
        controller::Pending,
        object::lossless::restore,
        report::announce,
        rights::{Grant, Needs},
    };

    pub struct MustBeAKind<K: crate::Kind>(pub K);
}
