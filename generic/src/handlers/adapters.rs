//! Small conversions around plain handlers.

use std::{future::Future, sync::Arc};

use kube::api::DynamicObject;
use remuda_rest::Key;

use crate::{
    Handler, HandlerError, HandlerResult, Object, UpdateClient,
    support::{Document, unchanged},
};

/// Turns a typed handler into an untyped one. Fields that `K` does not know pass through it unharmed.
pub fn from_object_handler_to_handler<K, F, Fut>(handler: F) -> Handler<DynamicObject>
where
    K: Object,
    F: FnOnce(Key, Option<Arc<K>>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = HandlerResult<K>> + Send + 'static,
{
    Handler::new(async move |key, object: Option<Arc<DynamicObject>>| {
        let Some(object) = object else { return handler(key, None).await.map(|_| None) };
        let json = serde_json::to_vec(&*object)?;
        let Some(returned) = handler(key, Some(Arc::new(remuda_rest::decode_object(&json)?))).await? else {
            return Ok(None);
        };
        Ok(Some(Arc::new(Document::over(&json, &*returned)?.decode()?)))
    })
}

/// Lets `change` edit a copy of the object, and saves the copy if it differs.
///
/// Nothing is sent if there is no object, if `change` fails, or if it returns a new resourceVersion, which shows that
/// it saved the object itself.
pub async fn update_deep_copy_on_change<K, Fut>(
    client: &(impl UpdateClient<K> + ?Sized),
    object: Option<Arc<K>>,
    change: impl FnOnce(K) -> Fut,
) -> HandlerResult<K>
where
    K: Object,
    Fut: Future<Output = Result<K, HandlerError>>,
{
    let Some(object) = object else { return Ok(None) };
    let changed = change(K::clone(&object)).await?;
    let unsaved = changed.meta().resource_version == object.meta().resource_version;
    let differs = unsaved && !unchanged(&*object, &changed);
    Ok(Some(Arc::new(if differs { client.update(&changed).await? } else { changed })))
}
