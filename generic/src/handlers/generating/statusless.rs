//! Generating handlers that write no status.

use std::sync::Arc;

use remuda_apply::Apply;
use remuda_condition::NoCondition;

use super::{GeneratingHandlerOptions, register_generating_handler};
use crate::{
    ControllerMeta, Generated, HandlerError, HandlerName, Kind, Registration, StatusAccessor, StatusClient,
    StatusError, UpdateClient,
};

/// [`register_generating_handler`] for a kind that has no status, such as ConfigMap, or whose status is another
/// handler's business.
pub fn register_children_handler<K, C, F, Fut, Wanted>(
    controller: &Arc<C>,
    apply: Apply,
    name: impl Into<HandlerName>,
    handler: F,
    options: GeneratingHandlerOptions,
) -> Registration
where
    K: Kind,
    C: ControllerMeta<K> + UpdateClient<K> + StatusClient<K> + ?Sized + 'static,
    F: FnOnce(Arc<K>) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Wanted, HandlerError>> + Send + 'static,
    Wanted: Into<Generated<()>> + Send + 'static,
{
    // Never called: a status of no size is not read, and never differs.
    let nowhere: StatusAccessor<K, ()> = |_| Box::leak(Box::new(None));
    let handler = async move |parent, ()| Ok::<_, StatusError<()>>((handler(parent).await?, ()));
    register_generating_handler(controller, nowhere, apply, NoCondition, name, handler, options)
}
