//! The arguments and answers of the callbacks that a user can give to apply: patchers, reconcilers, injectors and cache
//! factories.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use kube::api::DynamicObject;
use parking_lot::Mutex;
use remuda_rest::ResourceType;
use serde_json::Value;

use crate::{Error, FieldChange, HookFailure, ObjectCache, ObjectId, Result};

/// What a patcher is asked to do. It has no `Debug`, since the patch may hold a Secret's values.
#[non_exhaustive]
pub struct PatchRequest {
    /// The object to patch.
    pub object: ObjectId,
    /// A JSON merge patch, which includes the resourceVersion that it was computed for.
    pub patch: Value,
}

/// A patcher's answer.
pub enum Patched {
    /// The object as the server now has it.
    Done(Box<DynamicObject>),
    /// Delete the object and create it again.
    #[doc(alias = "ErrReplace")]
    Replace,
}

/// An update that a reconciler is asked about. It has no `Debug`, since it may hold a Secret's values.
#[non_exhaustive]
pub struct Update {
    /// The live object.
    pub live: DynamicObject,
    /// The last desired object, if it is recorded. Long strings are truncated, and a Secret's values are empty.
    pub recorded: Option<DynamicObject>,
    /// What is desired now.
    pub desired: DynamicObject,
    /// The fields that the patch would change, as a report gives them. A Secret's values are hidden here.
    pub fields: Vec<FieldChange>,
}

/// A reconciler's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reconciled {
    /// The reconciler has dealt with the update, so apply sends nothing.
    Handled,
    /// Send the patch.
    Patch,
    /// Delete the object and create it again.
    #[doc(alias = "ErrReplace")]
    Replace,
    /// Do not update yet. The text says what the object waits for, such as `"its last run to end"`.
    ///
    /// The object stays as it is, and the pass returns [`Error::Pending`]. Nothing is pruned, and the next pass asks
    /// again.
    Wait(&'static str),
}

pub(crate) type Hook<In, Out> = Arc<dyn Fn(In) -> BoxFuture<'static, Result<Out, HookFailure>> + Send + Sync>;
pub(crate) type Injector = Arc<dyn Fn(&mut Vec<DynamicObject>) -> Result<(), HookFailure> + Send + Sync>;

pub(crate) struct CacheFactory {
    pub make: Hook<ResourceType, Arc<dyn ObjectCache>>,
    /// The first cache that the factory returned for each kind.
    pub supplied: Mutex<Vec<Arc<dyn ObjectCache>>>,
}

impl CacheFactory {
    pub async fn cache_for(&self, resource: &ResourceType) -> Result<Arc<dyn ObjectCache>> {
        let failed = |cause| Error::Hook { hook: format!("the cache factory for {resource}"), cause };
        let cache = (self.make)(resource.clone()).await.map_err(failed)?;
        let mut supplied = self.supplied.lock();
        if supplied.iter().all(|known| known.resource_type() != cache.resource_type()) {
            supplied.push(cache.clone());
        }
        Ok(cache)
    }
}

pub(crate) fn hook<In, Out, F, Fut>(call: F) -> Hook<In, Out>
where
    F: FnOnce(In) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<Out, HookFailure>> + Send + 'static,
{
    Arc::new(move |input| call.clone()(input).boxed())
}
