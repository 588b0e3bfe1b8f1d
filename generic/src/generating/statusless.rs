//! Generating handlers that write no status.

use std::sync::Arc;

use remuda_apply::Apply;
use remuda_rest::ResourceType;

use super::{Children, GeneratingHandlerOptions, GeneratorHooks, parent::Generator};
use crate::{ControllerMeta, Handler, HandlerError, HandlerName, Kind, Registration, UpdateClient};

/// [`register_generating_handler`](crate::register_generating_handler) for a kind that has no status, such as ConfigMap,
/// or whose status is another handler's business.
pub fn register_children_handler<K, C, F, Fut, Wanted>(
    controller: &Arc<C>,
    apply: Apply,
    name: impl Into<HandlerName>,
    handler: F,
    options: GeneratingHandlerOptions,
) -> Registration
where
    K: Kind,
    C: ControllerMeta<K> + UpdateClient<K> + ?Sized + 'static,
    F: FnOnce(Arc<K>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Wanted, HandlerError>> + Send + 'static,
    Wanted: Into<Children> + Send + 'static,
{
    let name = name.into().stored_by(&**controller);
    let link_name = name.current.clone();
    let generator = Arc::new(Generator::new(ResourceType::of::<K>(), &apply, name, options));
    let parents = controller.clone();
    let hooks = GeneratorHooks { generator: generator.clone(), updater: Box::new(move || parents.updater()) };
    let client = controller.clone();
    let handler = Handler::new(async move |key, parent: Option<Arc<K>>| {
        let Some(parent) = parent else { return generator.run_without_parent(&key).await.map(|()| None) };
        if parent.meta().deletion_timestamp.is_some() {
            return generator.finalize(&*client, parent).await;
        }
        generator.check_caches()?;
        let wanted = handler(parent.clone()).await?;
        if let Children::Exactly(children) = wanted.into() {
            generator.apply(&*client, parent, &children).await?;
        }
        Ok(None)
    });
    controller.add_handler(&link_name, handler.with_hooks(hooks))
}
