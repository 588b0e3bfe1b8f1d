//! Remove handlers, which hold an object with a finalizer until they have cleaned up after it.

use std::{ops::Deref, sync::Arc, time::Duration};

use futures::FutureExt;

use remuda_rest::DecodeError;

use super::{Finalizer, latest};
use crate::{
    Handler, HandlerError, HandlerName, InvalidHandlerName, Object, Registration, UpdateClient,
    cache::{Entry, SharedInformer},
    controller::{Fallback, FinalizerHooks, HandlerDescription, SharedController},
    support::{Verdict, is_qualified_name},
};

/// When a remove handler that skipped is called again.
const SKIP_RETRY: Duration = Duration::from_secs(5);

/// What a scoped remove handler has to do with an object. `true` converts to `Mine`, and `false` to `CleanUp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RemoveScope {
    /// Put the finalizer on the object, and clean up when it is deleted.
    Mine,
    /// Another instance with the same handler owns the object and its finalizer. Touch nothing, even during a deletion.
    Elsewhere,
    /// The object is leaving the scope. If it has the finalizer, clean up and remove the finalizer.
    CleanUp,
    /// The object is leaving the scope. Remove any finalizer, with no cleanup.
    Release,
}

impl From<bool> for RemoveScope {
    fn from(in_scope: bool) -> Self {
        if in_scope { Self::Mine } else { Self::CleanUp }
    }
}

/// Wraps `cleanup` as an ordinary member of the chain.
pub(crate) fn remove_handler<K: Object>(
    client: impl Deref<Target: UpdateClient<K>> + Clone + Send + Sync + 'static,
    name: &HandlerName,
    scope: impl Fn(&K) -> RemoveScope + Send + Sync + 'static,
    cleanup: Handler<K>,
) -> Result<Handler<K>, InvalidHandlerName> {
    let finalizer = Arc::new(Finalizer::new(name, remove_finalizer));
    if !is_qualified_name(&finalizer.current) {
        return Err(InvalidHandlerName(name.current.clone()));
    }
    let hooks = finalizer.clone();
    let scope = Arc::new(scope);
    let lacks_finalizer = {
        let finalizer = finalizer.clone();
        let scope = scope.clone();
        move |object: &K| !finalizer.holds(object) && scope(object) == RemoveScope::Mine
    };
    let handler = Handler::new(async move |key, object: Option<Arc<K>>| {
        let Some(mut object) = object else { return Ok(None) };
        let is_deleted = object.meta().deletion_timestamp.is_some();
        if is_deleted && !finalizer.holds(&*object) {
            return Ok(None);
        }
        let scope = match scope(&object) {
            RemoveScope::Mine if is_deleted => RemoveScope::CleanUp,
            other => other,
        };
        let held = scope == RemoveScope::Mine;
        if scope == RemoveScope::Elsewhere || finalizer.is_set(&*object, held) {
            return Ok(None);
        }
        if scope == RemoveScope::CleanUp {
            object = match cleanup.call(key, Some(object.clone())).await {
                Ok(returned) => {
                    latest(returned.filter(|returned| returned.meta().uid.is_some()).unwrap_or(object))
                }
                Err(error) if error.verdict() == Verdict::Skipped => {
                    return Err(HandlerError::retry_after(error.retry_delay().unwrap_or(SKIP_RETRY)));
                }
                Err(error) => return Err(error),
            };
        }
        finalizer.set(&*client, &*object, held).await.map(Some)
    });
    Ok(Handler { hooks: Some(hooks), lacks_finalizer: Some(Arc::new(lacks_finalizer)), ..handler })
}

/// A remove handler's hooks need only its finalizer.
impl FinalizerHooks for Finalizer {
    fn joined(&self, controller: &Arc<SharedController>) -> Registration {
        controller.context.remove_finalizers.add(controller.informer.resource.clone(), self.names.clone())
    }

    fn owns(&self, finalizer: &str) -> bool {
        self.is(finalizer)
    }

    fn describe(&self) -> HandlerDescription<'_> {
        HandlerDescription::Remove
    }

    /// The cleanup cannot run and must not be skipped, so the finalizer stays, and an Event says why.
    fn undecodable(&self, informer: &SharedInformer, entry: &Entry, cause: &DecodeError) -> Fallback {
        let finalizers =
            entry.bare_metadata().ok().and_then(|metadata| metadata.finalizers).unwrap_or_default();
        if let Some(finalizer) = finalizers.iter().find(|name| self.is(name)) {
            let note = format!(
                "the finalizer {finalizer} stays, since its handler cannot read the object: {cause}; correct that field, \
                 or remove the finalizer to skip the cleanup"
            );
            informer.context.record_warning(&informer.resource, entry, "Undecodable", note);
        }
        std::future::ready(Ok(())).boxed()
    }
}

/// The finalizer of the remove handler `name`.
pub(crate) fn remove_finalizer(name: &str) -> String {
    format!("wrangler.cattle.io/{name}")
}
