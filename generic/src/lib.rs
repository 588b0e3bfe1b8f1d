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

// From the bottom layer to the top. A module imports only from those before it.
mod support;

mod cache;

mod controller;

mod api;

mod handlers;

mod factory;

// The five features. Nothing above this comment imports them.
mod clusters;
pub mod explain;
#[allow(missing_docs, reason = "only `__private` exports it")]
mod preview;
mod rbac;
mod sharding;

mod helpers;
pub mod prelude;

#[cfg(feature = "mock")]
pub use api::mock;
pub use api::{
    cache::{CacheExt, CacheInterface, IndexedCache, NonNamespacedCacheInterface},
    client::*,
    controller::{ControllerInterface, ControllerMeta, NonNamespacedControllerInterface},
    custom,
    events::{Event, EventStream},
    informer::Informer,
    kind::{CacheOf, ClientOf, ControllerOf, CreateClientOf, Family, Kind},
    subresources::{Eviction, LogLines, Scalable, SubresourceClient, SubresourceExt, Token},
};
pub use cache::{
    options::{EventFilter, KindOptions, Namespaces, Timeouts},
    run,
    store::Indexer,
};
pub use controller::{Handler, HandlerResult};
pub use explain::explainer::Explainer;
pub use factory::{
    FactoryBuilder, Permission, SharedControllerFactory, WatchedKind, When, remove_generating_finalizer,
    shutdown_signal,
};
pub use handlers::{
    AnnotationExt, ControllerExt, HandlerName, RemoveScope, StatusAccessor, StatusHandler,
    StatusHandlerOptions, from_object_handler_to_handler,
    generating::{
        Children, Generated, GeneratingHandler, GeneratingHandlerOptions, SKIP_TEARDOWN_ANNOTATION,
        register_children_handler, register_generating_handler,
    },
    register_status_handler, update_deep_copy_on_change,
};
#[cfg(feature = "kube-runtime")]
pub use helpers::kube_runtime;
pub use helpers::{enqueue, informers, informers::SharedInformerFactory, metadata, related, work, write};
pub use kube;
pub use prometheus_client;
pub use remuda_apply::{self as apply, Amount, Apply, ObjectSet};
pub use remuda_condition as condition;
pub use remuda_rest::{
    self as rest, Error as ClientError, Impersonation, Key, RateLimit, ResourceType, Verb,
};
#[cfg(feature = "exec")]
pub use remuda_rest::{Exec, ExecOutput, PortStream};
/// Makes a call to something outside the cluster a place where `TestEnv::explore` injects faults.
///
/// Outside the explorer, these functions only await the call. `remuda-external` already uses them for a provider's calls.
///
/// ```
/// use remuda_generic::{HandlerError, fault_point};
///
/// # async fn create_database(_: &str) -> std::io::Result<String> { Ok(String::new()) }
/// async fn provision(name: &str) -> Result<String, HandlerError> {
///     fault_point::write("create database", create_database(name)).await
/// }
/// ```
pub mod fault_point {
    pub use crate::support::fault_point::{read, shortened, write};
}
pub use support::{
    error::{
        CacheError, HandlerError, InvalidHandlerName, InvalidNamespace, NotReady, RunError, Skip, StatusError,
    },
    object::Object,
    queue,
    queue::Backoff,
    recorder,
    registration::{Registration, handler_transaction},
    selector::{FieldSelector, Selector, SelectorError},
};

/// For Remuda's other crates and for `api_group!` only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use pastey::paste;

    pub use crate::{
        api::cache::unfilled::once_filled,
        cache::{run::preview::PlannedChange, store::RequiredVersions, sync::*},
        clusters::{ClusterHealth, ClusterHealthFn, RemoteCluster, catch_panic, manage_cluster_finalizers},
        explain::{
            explainer::note_replicas,
            pending::{Pending, TimersOf, advance_timers, pending_work, terminal_errors},
        },
        factory::{Leadership, is_offline, timeouts_of},
        preview::{Finding, preview_handlers},
        rbac::{Grant, Needs, gather_needs},
        sharding::{Buckets, ForwardedEnqueue, ShardControl},
        support::{
            fault_point::{Fault, FaultInjector, inject_faults},
            hash::{scramble, stable_hash},
            object::lossless::restore,
            report::announce,
        },
    };

    pub struct MustBeAKind<K: crate::Kind>(pub K);
}
