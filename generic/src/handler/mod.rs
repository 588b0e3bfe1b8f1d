//! Handlers, and the kinds of handler that are built from the plain one.

mod adapters;
mod error;
mod finalizer;
mod name;
mod remove;
mod status;

use std::{
    fmt,
    future::Future,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

pub use adapters::{from_object_handler_to_handler, update_deep_copy_on_change};
pub(crate) use error::Verdict;
pub use error::{HandlerError, Skip, StatusError};
pub(crate) use finalizer::Finalizer;
use futures::{FutureExt, future::BoxFuture};
pub use name::HandlerName;
pub use remove::RemoveScope;
pub(crate) use remove::{RemoveFinalizers, remove_handler};
use remuda_rest::{DecodeError, Key};
pub use status::{StatusAccessor, StatusHandler, register_status_handler};
pub(crate) use status::{StatusWriter, latest};

use crate::{Registration, controller::SharedController, informer::SharedInformer, store::Entry};

/// What a handler returns. `Some` is the object that the next handler gets; returning it saves nothing.
pub type HandlerResult<K> = Result<Option<Arc<K>>, HandlerError>;

/// A member of a kind's handler chain. It gets a key, and the cached object if there is one.
///
/// The closure is cloned for each call, so state that calls share belongs in an `Arc`.
#[doc(alias = "ObjectHandler")]
pub struct Handler<K> {
    call: Arc<Call<K>>,
    pub(crate) hooks: Option<Arc<dyn Hooks>>,
}

pub(crate) type Fallback = BoxFuture<'static, Result<(), HandlerError>>;

/// What a handler that holds objects with a finalizer needs of a real controller. A mock calls none of it.
pub(crate) trait Hooks: Send + Sync {
    /// The handler has joined the chain. What this returns is unregistered with it.
    fn joined(&self, controller: &Arc<SharedController>) -> Registration;

    /// Runs in the handler's place for an object that is being deleted and does not fit its type.
    fn undecodable(&self, informer: &SharedInformer, entry: &Entry, cause: &DecodeError) -> Fallback;
}

type Call<K> = dyn Fn(Key, Option<Arc<K>>) -> BoxFuture<'static, HandlerResult<K>> + Send + Sync;

impl<K: 'static> Handler<K> {
    /// Wraps an async closure or function.
    pub fn new<F, Fut>(handler: F) -> Self
    where
        F: FnOnce(Key, Option<Arc<K>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<K>> + Send + 'static,
    {
        Self { call: Arc::new(move |key, object| handler.clone()(key, object).boxed()), hooks: None }
    }

    pub(crate) fn with_hooks(self, hooks: impl Hooks + 'static) -> Self {
        Self { hooks: Some(Arc::new(hooks)), ..self }
    }

    /// Calls it, as a test does with a handler that a mock was given.
    pub fn call(&self, key: Key, object: Option<Arc<K>>) -> BoxFuture<'static, HandlerResult<K>> {
        (self.call)(key, object)
    }
}

impl<K> Clone for Handler<K> {
    fn clone(&self) -> Self {
        Self { call: self.call.clone(), hooks: self.hooks.clone() }
    }
}

impl<K> fmt::Debug for Handler<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").finish_non_exhaustive()
    }
}

/// The panic's own message may quote anything, so it is left to the panic hook and kept out of logs and conditions.
fn panicked<E: From<HandlerError>>() -> E {
    HandlerError::from("panicked; the panic's message is on standard error").into()
}

/// Calls a user's function, and makes a panic an error.
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, HandlerError>) -> Result<T, HandlerError> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(panicked()))
}

/// [`guarded`] for a function that returns a future.
pub(crate) async fn guarded_async<T, E, Fut>(call: impl FnOnce() -> Fut) -> Result<T, E>
where
    E: From<HandlerError>,
    Fut: Future<Output = Result<T, E>>,
{
    AssertUnwindSafe(async { call().await }).catch_unwind().await.unwrap_or_else(|_| Err(panicked()))
}
