//! What nearly every controller uses.

pub use kube::{
    Resource as _, ResourceExt as _,
    api::{DeleteParams, LogParams, ObjectMeta, PatchParams},
};

pub use crate::{
    AnnotationExt as _, Apply, Backoff, CacheExt as _, CacheInterface, Children, ClientError,
    ClientInterface, ControllerExt as _, ControllerInterface, ControllerMeta, CreateClient as _,
    DeleteClient as _, DeleteCollectionClient as _, EventFilter, Eviction, FieldSelector, Generated,
    GeneratingHandlerOptions, GetClient as _, HandlerError, HandlerName, HandlerResult, IndexedCache as _,
    Key, KindOptions, ListClient as _, ListOptions, Namespaces, NonNamespacedCacheInterface,
    NonNamespacedClientInterface, NonNamespacedControllerInterface, NonNamespacedDeleteClient as _,
    NonNamespacedDeleteCollectionClient as _, NonNamespacedGetClient as _, NonNamespacedListClient as _,
    NonNamespacedPatchClient as _, NonNamespacedWatchClient as _, ObjectSet, Patch, PatchClient as _,
    Permission, RemoveScope, Selector, SharedControllerFactory, StatusClient as _, StatusError,
    SubresourceClient as _, SubresourceExt as _, Timeouts, UpdateClient as _, Verb, WatchClient as _,
    WatchOptions,
    apply::{gvk_of, name::safe_concat_name},
    condition::{Cond, Negative, NoCondition},
    recorder::Recorder,
    related, run, shutdown_signal,
};
#[cfg(feature = "exec")]
pub use crate::{Exec, ExecOutput};
