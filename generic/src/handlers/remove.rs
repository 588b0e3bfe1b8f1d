//! Remove handlers, which hold an object with a finalizer until they have cleaned up after it.

use std::{sync::Arc, time::Duration};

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
    /// Hold it, and clean up when it is deleted.
    Mine,
    /// Another instance with the same handler has it, finalizer and all. Touch nothing, even if it is being deleted.
    Elsewhere,
    /// It is leaving. If it is held, clean up and release it.
    CleanUp,
    /// It is leaving. If it is held, release it with no cleanup.
    Release,
}

impl From<bool> for RemoveScope {
    fn from(in_scope: bool) -> Self {
        if in_scope { Self::Mine } else { Self::CleanUp }
    }
}

/// Wraps `cleanup` as an ordinary member of the chain.
pub(crate) fn remove_handler<K: Object>(
    client: Arc<impl UpdateClient<K> + ?Sized + 'static>,
    name: &HandlerName,
    scope: impl Fn(&K) -> RemoveScope + Send + Sync + 'static,
    cleanup: Handler<K>,
) -> Result<Handler<K>, InvalidHandlerName> {
    let finalizer = Arc::new(Finalizer::new(name, |name| format!("wrangler.cattle.io/{name}")));
    if !is_qualified_name(&finalizer.current) {
        return Err(InvalidHandlerName(name.current.clone()));
    }
    let hooks = RemoveHooks(finalizer.clone());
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
    Ok(handler.with_hooks(hooks).adding_finalizer_if(lacks_finalizer))
}

struct RemoveHooks(Arc<Finalizer>);

impl FinalizerHooks for RemoveHooks {
    fn joined(&self, controller: &Arc<SharedController>) -> Registration {
        controller.context.remove_finalizers.add(controller.informer.resource.clone(), self.0.names())
    }

    fn owns(&self, finalizer: &str) -> bool {
        self.0.is(finalizer)
    }

    fn describe(&self) -> HandlerDescription<'_> {
        HandlerDescription::Remove
    }

    /// The cleanup cannot be skipped, so all that is left is to say why the object stays.
    fn undecodable(&self, informer: &SharedInformer, entry: &Entry, cause: &DecodeError) -> Fallback {
        let finalizers =
            entry.bare_metadata().ok().and_then(|metadata| metadata.finalizers).unwrap_or_default();
        if let Some(finalizer) = finalizers.iter().find(|name| self.0.is(name)) {
            let note = format!(
                "the finalizer {finalizer} stays, since its handler cannot read the object: {cause}; correct that field, \
                 or take the finalizer off to do without the cleanup"
            );
            informer.context.record_warning(&informer.resource, entry, "Undecodable", note);
        }
        std::future::ready(Ok(())).boxed()
    }
}
