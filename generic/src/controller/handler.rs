//! [`Handler`], one function in a controller's chain. Remove, status and generating handlers are all built on it.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use remuda_apply::Apply;
use remuda_rest::{DecodeError, Key};

use super::SharedController;
use crate::{
    HandlerError, Registration,
    cache::{ControlAnnotation, Entry, SharedInformer},
    support::opaque_debug,
};

/// What a handler returns. `Some` is the object that the next handler gets; returning it saves nothing.
pub type HandlerResult<K> = Result<Option<Arc<K>>, HandlerError>;

/// A member of a kind's handler chain. It gets a key, and the cached object if there is one.
///
/// The closure is cloned for each call, so state that calls share belongs in an `Arc`.
#[doc(alias = "ObjectHandler")]
pub struct Handler<K> {
    pub(crate) call: Arc<Call<K>>,
    pub(crate) hooks: Option<Arc<dyn FinalizerHooks>>,
    /// A zero-sized status is never written.
    pub(crate) writes_status: bool,
    /// Whether a preview calls the handler.
    pub(crate) is_previewed: bool,
    /// For a remove handler: whether its finalizer is missing from a living object. If so, a call only adds the
    /// finalizer.
    pub(crate) lacks_finalizer: Option<Arc<Predicate<K>>>,
    /// For the handlers of `pause_on` and `run_now_on`: the annotation that the handler reports on.
    pub(crate) control: Option<Arc<ControlAnnotation>>,
}

pub(crate) type Fallback = BoxFuture<'static, Result<(), HandlerError>>;

/// The extra calls that a real controller makes on a handler that uses finalizers. A mock controller makes none.
pub(crate) trait FinalizerHooks: Send + Sync {
    /// Called when the handler joins the chain. The result is unregistered together with the handler.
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
            is_previewed: false,
            lacks_finalizer: None,
            control: None,
        }
    }

    /// Calls it, as a test does with a handler that a mock was given.
    pub fn call(&self, key: Key, object: Option<Arc<K>>) -> BoxFuture<'static, HandlerResult<K>> {
        (self.call)(key, object)
    }
}

opaque_debug!(Handler<K>);

impl<K> Clone for Handler<K> {
    fn clone(&self) -> Self {
        let Self { call, hooks, lacks_finalizer, control, .. } = self;
        Self {
            call: call.clone(),
            hooks: hooks.clone(),
            lacks_finalizer: lacks_finalizer.clone(),
            control: control.clone(),
            ..*self
        }
    }
}
