//! Generating handlers, which return the children and the status that they want.

mod children;
mod cluster;
mod deletion;
mod dynamic;
mod finalizer;
mod generated;
mod metadata_watch;
mod parent;
mod preview;
mod progress;
mod shared_watches;

use std::{any::TypeId, sync::Arc};

pub(crate) use cluster::is_shared;
use deletion::Finalized;
pub use deletion::SKIP_TEARDOWN_ANNOTATION;
pub(crate) use finalizer::finalizers_for;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
pub use generated::{Children, Generated};
use kube::api::DynamicObject;
use parent::Generator;
use progress::ConditionReasons;
use remuda_apply::{Apply, ObjectSet};
use remuda_condition::{NoCondition, Reporter};
use remuda_rest::{DecodeError, ResourceType};
use serde::Serialize;

use crate::{
    ControllerMeta, Handler, HandlerError, HandlerName, HandlerResult, Kind, Registration, StatusAccessor,
    StatusClient, StatusError, UpdateClient,
    cache::{Entry, SharedInformer},
    controller::{Fallback, FinalizerHooks, HandlerDescription, SharedController},
    handlers::{Handled, Progress, StatusWriter},
    support::guarded_async,
};

/// A generating handler as a plain function. Async closures and functions are accepted as well.
pub type GeneratingHandler<K, S> =
    fn(Arc<K>, S) -> BoxFuture<'static, Result<(ObjectSet, S), StatusError<S>>>;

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
    /// Makes the condition `True` only while every child is [ready](remuda_apply::Readiness). Until then it says what is
    /// awaited, such as `Job migrate: 0 of 1 completed`, or what has failed.
    pub report_readiness: bool,
}

/// Calls `handler` for each parent, applies the children that it returns, and then writes the status as
/// [a status handler](crate::register_status_handler) does. If it fails, the children are left alone.
///
/// `name` is the id of the children's set; see [`HandlerName`] for renaming. A change to a child of a kind that `apply` has
/// a cache for runs its parent again. The children go when the parent is deleted, once this factory's remove handlers have
/// finished with it. They stay after an orphaning delete, and when the parent is merely absent.
///
/// The handler returns an [`ObjectSet`], [`Children`], or a [`Generated`] with a teardown. While a
/// [stage](ObjectSet::then) waits, the condition is `False` and says for what.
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
    Wanted: Into<Generated<S>> + Send + 'static,
{
    let name = name.into().stored_by(&**controller);
    let link_name = name.current.clone();
    let writer = StatusWriter { client: controller.clone(), status, condition: Box::new(condition) };
    let generator = Arc::new(Generator::new(ResourceType::of::<K>(), &apply, name, options));
    let may_tear_down =
        ![TypeId::of::<ObjectSet>(), TypeId::of::<Children>()].contains(&TypeId::of::<Wanted>());
    let runner = Arc::new(ParentRunner { generator, writer, may_tear_down });
    let hooks = runner.clone();
    let handler = Handler::new(async move |key, parent: Option<Arc<K>>| {
        let Some(parent) = parent else {
            return runner.generator.run_without_parent(&key).await.map(|()| None);
        };
        let generate =
            |parent, status| handler(parent, status).map_ok(|(wanted, status)| (wanted.into(), status));
        match parent.meta().deletion_timestamp {
            None => runner.converge(parent, generate).await,
            // Boxed, so that the many runs of living parents need not carry its state.
            Some(_) => Box::pin(runner.delete(parent, generate)).await,
        }
    });
    let writes_status = size_of::<S>() > 0;
    controller
        .add_handler(&link_name, Handler { writes_status, is_previewed: true, hooks: Some(hooks), ..handler })
}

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
    // This accessor is never called, because a zero-sized status is never read or written.
    let nowhere: StatusAccessor<K, ()> = |_| Box::leak(Box::new(None));
    let handler = async move |parent, ()| Ok::<_, StatusError<()>>((handler(parent).await?, ()));
    register_generating_handler(controller, nowhere, apply, NoCondition, name, handler, options)
}

/// Runs a parent through a generating handler: applies the children, and then writes the status.
struct ParentRunner<K, S, C: ?Sized> {
    generator: Arc<Generator>,
    writer: StatusWriter<K, S, C>,
    /// Whether the type that the handler returns can hold a teardown.
    may_tear_down: bool,
}

impl<K, S, C> ParentRunner<K, S, C>
where
    K: Kind,
    S: Clone + Default + Serialize + Send + Sync + 'static,
    C: UpdateClient<K> + StatusClient<K> + ?Sized,
{
    /// A run of a living parent.
    async fn converge<Fut>(&self, parent: Arc<K>, generate: impl FnOnce(Arc<K>, S) -> Fut) -> HandlerResult<K>
    where
        Fut: Future<Output = Result<(Generated<S>, S), StatusError<S>>>,
    {
        let Self { generator, writer, .. } = self;
        generator.check_caches()?;
        let client = &*writer.client;
        let reports_readiness = generator.options.report_readiness;
        let work = |parent: Arc<K>, status| async move {
            let (Generated { children, teardown, after_apply }, status) =
                generate(parent.clone(), status).await?;
            if crate::run::is_preview() {
                Box::pin(generator.preview(&*parent, &children, teardown.is_some())).await?;
                return Ok(Handled::done(status));
            }
            let Children::Exactly(children) = children else {
                if teardown.is_some() {
                    generator.hold_for_teardown(client, parent).await?;
                }
                let progress = if reports_readiness { Progress::Unknown } else { Progress::Done };
                return Ok(Handled { status, progress, retry_after: None });
            };
            let applied = generator.apply(client, parent.clone(), &children, teardown.is_some()).await?;
            let reasons = (reports_readiness || children.has_stages()).then_some(ConditionReasons::ROLLOUT);
            let old = || writer.status_of(parent.clone()).1;
            progress::conclude(&*parent, applied, reasons, after_apply, status, old)
        };
        writer.run(parent, work).await
    }

    /// A run of a parent that is being deleted.
    async fn delete<Fut>(&self, parent: Arc<K>, generate: impl FnOnce(Arc<K>, S) -> Fut) -> HandlerResult<K>
    where
        Fut: Future<Output = Result<(Generated<S>, S), StatusError<S>>>,
    {
        let Self { generator, writer, .. } = self;
        let client = &*writer.client;
        let parent = match generator.finalize(client, parent).await? {
            Finalized::Done(saved) => return Ok(saved),
            Finalized::InOrder(parent) => parent,
        };
        let work = |parent: Arc<K>, old: S| async move {
            let teardown = async {
                let (generated, status) = guarded_async(|| generate(parent.clone(), old.clone())).await?;
                generator.tear_down(&*parent, generated, status, &old).await
            };
            generator.delete_in_order(client, parent.clone(), old.clone(), teardown).await
        };
        writer.run(parent, work).await
    }
}

impl<K: Kind, S, C: ControllerMeta<K> + ?Sized> FinalizerHooks for ParentRunner<K, S, C> {
    fn joined(&self, controller: &Arc<SharedController>) -> Registration {
        self.generator.join(controller)
    }

    fn owns(&self, finalizer: &str) -> bool {
        self.generator.finalizers.all().iter().any(|ours| ours.is(finalizer))
    }

    fn describe(&self) -> HandlerDescription<'_> {
        let Generator { apply, options, .. } = &*self.generator;
        let allow_cross_namespace = options.allow_cross_namespace;
        HandlerDescription::Generating { apply, allow_cross_namespace, may_tear_down: self.may_tear_down }
    }

    /// Every step of a deletion but the teardown needs only the parent's metadata.
    fn undecodable(&self, _: &SharedInformer, entry: &Entry, cause: &DecodeError) -> Fallback {
        let generator = self.generator.clone();
        let client = self.writer.client.updater();
        let parent = entry.decode::<DynamicObject>();
        let unreadable = HandlerError::from(format!("its handler cannot read the object: {cause}"));
        async move {
            let Finalized::InOrder(parent) = generator.finalize(&*client, parent?).await? else {
                return Ok(());
            };
            let teardown = std::future::ready(Err(unreadable.into()));
            let handled = generator.delete_in_order(&*client, parent, (), teardown).await;
            let retry_after = handled.map_err(|failed| failed.error)?.retry_after;
            retry_after.map_or(Ok(()), |delay| Err(HandlerError::retry_after(delay)))
        }
        .boxed()
    }
}
