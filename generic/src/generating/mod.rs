//! Generating handlers, which return the children and the status that they want.

mod children;
mod cluster;
mod dynamic;
mod finalizer;
mod parent;

use std::{future::Future, sync::Arc};

pub(crate) use finalizer::finalizer_for;
use futures::{FutureExt, future::BoxFuture};
use kube::api::DynamicObject;
use parent::Generator;
use remuda_apply::{Apply, ObjectSet};
use remuda_condition::Reporter;
use remuda_rest::{DecodeError, ResourceType};
use serde::Serialize;

use crate::{
    ControllerMeta, Handler, HandlerName, Kind, Registration, StatusAccessor, StatusClient, StatusError,
    UpdateClient,
    controller::{Fallback, Hooks, SharedController},
    handler::StatusWriter,
    informer::SharedInformer,
    store::Entry,
};

/// A generating handler as a plain function. Async closures and functions are accepted as well.
pub type GeneratingHandler<K, S> =
    fn(Arc<K>, S) -> BoxFuture<'static, Result<(ObjectSet, S), StatusError<S>>>;

/// What a generating handler wants of its children. An [`ObjectSet`] converts to it.
#[derive(Debug)]
pub enum Children {
    /// Exactly these. The empty set deletes them all.
    Exactly(ObjectSet),
    /// Leave them as they are.
    Unchanged,
}

impl From<ObjectSet> for Children {
    fn from(set: ObjectSet) -> Self {
        Self::Exactly(set)
    }
}

/// By default children go in the parent's namespace with an owner reference, and any other place is an error.
///
/// While a parent has a child that no owner reference can reach, it carries a finalizer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GeneratingHandlerOptions {
    /// Lets a namespaced parent have children in other namespaces.
    pub allow_cross_namespace: bool,
    /// Allows children of cluster-scoped kinds.
    pub allow_cluster_scoped: bool,
    /// Gives children no owner reference.
    pub no_owner_reference: bool,
    /// Where children that name no namespace go, in place of the parent's. Go's wrangler put them in `default`.
    pub default_namespace: Option<String>,
    /// Accepts kinds that have no cache, and lists them from the server.
    pub dynamic_lookup: bool,
    /// Like `dynamic_lookup`, but caches the children of each such kind while some parent desires it, and so repairs
    /// their drift. A kind that may not be watched is listed.
    pub dynamic_caches: bool,
    /// Applies once for each resourceVersion of the parent. This turns off the repair of drift.
    pub unique_apply_for_resource_version: bool,
}

/// Calls `handler` for each parent, applies the children that it returns, and then writes the status as
/// [a status handler](crate::register_status_handler) does. If it fails, the children are left alone.
///
/// `name` is the id of the children's set; see [`HandlerName`] for renaming. A change to a child of a kind that `apply` has
/// a cache for runs its parent again. The children go when the parent is deleted, once this factory's remove handlers have
/// finished with it. They stay after an orphaning delete, and when the parent is merely absent.
pub fn register_generating_handler<K, S, C, F, Fut, Wanted>(
    controller: &Arc<C>,
    status: StatusAccessor<K, S>,
    apply: Apply,
    condition: impl Reporter<S>,
    name: impl Into<HandlerName>,
    handler: F,
    options: GeneratingHandlerOptions,
) -> Registration
where
    K: Kind,
    S: Clone + Default + Serialize + Send + Sync + 'static,
    C: ControllerMeta<K> + UpdateClient<K> + StatusClient<K> + ?Sized + 'static,
    F: FnOnce(Arc<K>, S) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<(Wanted, S), StatusError<S>>> + Send + 'static,
    Wanted: Into<Children> + Send + 'static,
{
    let name = name.into();
    let link_name = name.current.clone();
    let writer =
        Arc::new(StatusWriter { client: controller.clone(), status, condition: Box::new(condition) });
    let generator = Arc::new(Generator::new(ResourceType::of::<K>(), &apply, name, options));
    let parents = controller.clone();
    let hooks = GeneratorHooks { generator: generator.clone(), updater: Box::new(move || parents.updater()) };
    let handler = Handler::new(async move |key, parent: Option<Arc<K>>| {
        let Some(parent) = parent else { return generator.run_without_parent(&key).await.map(|()| None) };
        let client = &*writer.client;
        if parent.meta().deletion_timestamp.is_some() {
            return generator.finalize(client, parent).await;
        }
        generator.check_caches()?;
        let generate = async |parent: Arc<K>, status| {
            let (wanted, status) = handler(parent.clone(), status).await?;
            if let Children::Exactly(children) = wanted.into() {
                generator.apply(client, parent, &children).await?;
            }
            Ok(status)
        };
        writer.run(parent, generate).await
    });
    controller.add_handler(&link_name, handler.with_hooks(hooks))
}

struct GeneratorHooks {
    generator: Arc<Generator>,
    updater: Box<dyn Fn() -> Arc<dyn UpdateClient<DynamicObject>> + Send + Sync>,
}

impl Hooks for GeneratorHooks {
    fn joined(&self, controller: &Arc<SharedController>) -> Registration {
        self.generator.join(controller)
    }

    /// Finalizing needs only the parent's metadata.
    fn undecodable(&self, _: &SharedInformer, entry: &Entry, _: &DecodeError) -> Fallback {
        let generator = self.generator.clone();
        let client = (self.updater)();
        let parent = entry.decode::<DynamicObject>();
        async move { generator.finalize(&*client, parent?).await.map(drop) }.boxed()
    }
}
