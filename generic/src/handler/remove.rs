//! Remove handlers, which hold an object with a finalizer until they have cleaned up after it.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;

use super::{Handler, HandlerError, Verdict, latest};
use crate::{InvalidHandlerName, Object, UpdateClient, selector::is_qualified_name};

/// When a remove handler that skipped is called again.
const SKIP_RETRY: Duration = Duration::from_secs(5);

pub(crate) fn has_finalizer(object: &impl Object, finalizer: &str) -> bool {
    object.finalizers().iter().any(|held| held == finalizer)
}

/// Saves the object with the finalizer added or taken off.
pub(crate) async fn with_finalizer<K: Object>(
    client: &(impl UpdateClient<K> + ?Sized),
    object: &K,
    finalizer: &str,
    held: bool,
) -> Result<Arc<K>, HandlerError> {
    let mut changed = object.clone();
    changed.finalizers_mut().retain(|other| other != finalizer);
    changed.finalizers_mut().extend(held.then(|| finalizer.to_owned()));
    match client.update(&changed).await {
        Ok(saved) => Ok(Arc::new(saved)),
        Err(error) if error.is_not_found() => Err(HandlerError::skip()),
        Err(error) => Err(error.into()),
    }
}

/// Wraps `cleanup` as an ordinary member of the chain.
pub(crate) fn remove_handler<K: Object>(
    client: Arc<impl UpdateClient<K> + ?Sized + 'static>,
    name: &str,
    in_scope: impl Fn(&K) -> bool + Send + Sync + 'static,
    cleanup: Handler<K>,
) -> Result<Handler<K>, InvalidHandlerName> {
    let finalizer: Arc<str> = format!("wrangler.cattle.io/{name}").into();
    if !is_qualified_name(&finalizer) {
        return Err(InvalidHandlerName(name.to_owned()));
    }
    let in_scope = Arc::new(in_scope);
    Ok(Handler::new(async move |key, object: Option<Arc<K>>| {
        let Some(object) = object else { return Ok(None) };
        let wanted = object.meta().deletion_timestamp.is_none() && in_scope(&object);
        if wanted == has_finalizer(&*object, &finalizer) {
            return Ok(None);
        }
        let object = match wanted {
            true => object,
            false => match cleanup.call(key, Some(object.clone())).await {
                Ok(returned) => {
                    latest(returned.filter(|returned| returned.meta().uid.is_some()).unwrap_or(object))
                }
                Err(error) if error.verdict() == Verdict::Skipped => {
                    return Err(HandlerError::retry_after(error.retry_delay().unwrap_or(SKIP_RETRY)));
                }
                Err(error) => return Err(error),
            },
        };
        with_finalizer(&*client, &*object, &finalizer, wanted).await.map(Some)
    }))
}
