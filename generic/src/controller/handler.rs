//! A member of a chain. Every other sort of handler is built from this one.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use remuda_apply::Apply;
use remuda_rest::{DecodeError, Key};

use super::SharedController;
use crate::{
    HandlerError, Registration,
    cache::{Entry, SharedInformer},
    support::opaque_debug,
};

/// What a handler returns. `Some` is the object that the next handler gets; returning it saves nothing.
pub type HandlerResult<K> = Result<Option<Arc<K>>, HandlerError>;

/// A member of a kind's handler chain. It gets a key, and the cached object if there is one.
///
/// The closure is cloned for each call, so state that calls share belongs in an `Arc`.
#[doc(alias = "ObjectHandler")]
pub struct Handler<K> {
    call: Arc<Call<K>>,
    pub(crate) hooks: Option<Arc<dyn FinalizerHooks>>,
    pub(crate) writes_status: bool,
    /// Whether a remove handler has yet to put its finalizer on a living object. A call of the handler then does only that.
    pub(crate) lacks_finalizer: Option<Arc<Predicate<K>>>,
}

pub(crate) type Fallback = BoxFuture<'static, Result<(), HandlerError>>;

/// What a handler that holds objects with a finalizer needs of a real controller. A mock calls none of it.
pub(crate) trait FinalizerHooks: Send + Sync {
    /// The handler has joined the chain. What this returns is unregistered with it.
    fn joined(&self, controller: &Arc<SharedController>) -> Registration;

    /// Whether the handler takes this finalizer off.
    fn owns(&self, finalizer: &str) -> bool;

    fn describe(&self) -> HandlerDescription<'_>;

    /// Runs in the handler's place for an object that is being deleted and does not fit its type.
    fn undecodable(&self, informer: &SharedInformer, entry: &Entry, cause: &DecodeError) -> Fallback;
}

/// What a handler does to the cluster, from which its RBAC rules are derived.
pub(crate) enum HandlerDescription<'a> {
    /// It adds and removes a finalizer, and records Events.
    Remove,
    /// It applies children.
    Generating { apply: &'a Apply, allow_cross_namespace: bool, may_tear_down: bool },
}

type Predicate<K> = dyn Fn(&K) -> bool + Send + Sync;
type Call<K> = dyn Fn(Key, Option<Arc<K>>) -> BoxFuture<'static, HandlerResult<K>> + Send + Sync;

impl<K: 'static> Handler<K> {
    /// Wraps an async closure or function.
    pub fn new<F, Fut>(handler: F) -> Self
    where
        F: FnOnce(Key, Option<Arc<K>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static,
    {
        Self {
            call: Arc::new(move |key, object| handler.clone()(key, object).boxed()),
            hooks: None,
            writes_status: false,
            lacks_finalizer: None,
        }
    }

    /// Marks it as one that writes a status of type `S`. One of no size is never written.
    pub(crate) fn writing_status<S>(self) -> Self {
        Self { writes_status: size_of::<S>() > 0, ..self }
    }

    pub(crate) fn with_hooks(self, hooks: impl FinalizerHooks + 'static) -> Self {
        Self { hooks: Some(Arc::new(hooks)), ..self }
    }

    pub(crate) fn adding_finalizer_if(self, lacks: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        Self { lacks_finalizer: Some(Arc::new(lacks)), ..self }
    }

    /// Calls it, as a test does with a handler that a mock was given.
    pub fn call(&self, key: Key, object: Option<Arc<K>>) -> BoxFuture<'static, HandlerResult<K>> {
        (self.call)(key, object)
    }
}

impl<K> Clone for Handler<K> {
    fn clone(&self) -> Self {
        Self {
            call: self.call.clone(),
            hooks: self.hooks.clone(),
            writes_status: self.writes_status,
            lacks_finalizer: self.lacks_finalizer.clone(),
        }
    }
}

opaque_debug!(Handler<K>);
