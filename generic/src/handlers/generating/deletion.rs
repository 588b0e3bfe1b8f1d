//! What happens to the children while their parent is being deleted.
//!
//! ```text
//! remove handlers -> teardown -> the stages in reverse -> the parent
//! ```
//!
//! Each run goes as far as it can, and reads how far that is from the finalizers and the children. So a restart loses nothing.

use std::{future::Future, sync::Arc, time::Duration};

use kube::ResourceExt;
use remuda_rest::Key;

use super::{
    parent::{Generator, handler_error},
    progress::{self, ConditionReasons},
};
use crate::{
    Children, Generated, HandlerError, Object, ObjectSet, StatusError, UpdateClient,
    cache::{Phase, Run},
    handlers::{Finalizer, Handled, Progress, latest},
    support::{Verdict, report},
};

/// With the value `true` on a parent, its deletion goes on without the teardown.
pub const SKIP_TEARDOWN_ANNOTATION: &str = "objectset.rio.cattle.io/skip-teardown";

/// When to look again after a handler skipped, since no event is sure to come.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) enum Finalized<K> {
    /// Nothing more is to be done in this run. It has the parent as saved, if our finalizers came off.
    Done(Option<Arc<K>>),
    /// The parent has a teardown, and it is time to [dismantle](Generator::delete_in_order) it.
    InOrder(Arc<K>),
}

impl Generator {
    /// Does all of a deletion that has no order.
    pub async fn finalize<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        parent: Arc<K>,
    ) -> Result<Finalized<K>, HandlerError> {
        if !self.finalizers.all().iter().any(|finalizer| finalizer.holds(&*parent)) {
            return Ok(Finalized::Done(None));
        }
        let seen_orphaning = Run::with(Run::cached).flatten().is_some_and(|cached| cached.is_orphaning())
            || parent.finalizers().iter().any(|name| name == "orphan");
        // They may need the children. The write that releases the parent runs it again.
        if !seen_orphaning && self.awaits_remove_handlers(&*parent) {
            return Ok(Finalized::Done(None));
        }
        self.learn_cluster(&Key::of(&*parent)).await?;
        self.check_caches()?;
        let apply = self.apply_for(&*parent);
        let orphaning = seen_orphaning || apply.was_orphaned().await.map_err(handler_error)?;
        if !orphaning && self.finalizers.keep_order(&*parent) {
            return Ok(Finalized::InOrder(parent));
        }
        if orphaning { apply.release().await } else { apply.clean_up().await }.map_err(handler_error)?;
        Ok(Finalized::Done(Some(self.release_parent(client, parent).await?)))
    }

    /// Applies the teardown that the handler has just returned.
    pub async fn tear_down<S: Clone>(
        &self,
        parent: &impl Object,
        generated: Generated<S>,
        status: S,
        old_status: &S,
    ) -> Result<Handled<S>, StatusError<S>> {
        let teardown = match (generated.teardown, generated.children) {
            (Some(teardown), _) if !teardown.is_empty() => teardown,
            // That says nothing about the teardown, and going on without it could not be undone.
            (None, Children::Unchanged) => {
                return Err("the handler returned Children::Unchanged with no teardown".into());
            }
            _ => return Ok(Handled::done(status)),
        };
        // The namespace may have left while the handler ran.
        self.check_caches()?;
        let applied = self.apply_for(parent).tear_down(&teardown).await;
        self.follow_children(&applied);
        self.trace(Phase::Teardown, &teardown, &applied);
        let reasons = Some(ConditionReasons::TEARDOWN);
        progress::conclude(parent, applied, reasons, generated.after_apply, status, || old_status.clone())
    }

    /// Awaits `teardown` unless that is over, and then deletes what is due. Skips once the parent is gone.
    pub async fn delete_in_order<K: Object, S: Sync>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        mut parent: Arc<K>,
        mut status: S,
        teardown: impl Future<Output = Result<Handled<S>, StatusError<S>>>,
    ) -> Result<Handled<S>, StatusError<S>> {
        if self.finalizers.teardown.holds(&*parent) {
            if parent.annotations().get(SKIP_TEARDOWN_ANNOTATION).is_some_and(|value| value == "true") {
                self.warn_of_skip(&*parent, "an annotation says so");
            } else {
                let outcome = teardown.await;
                // A teardown that was cut off by its namespace's leaving is neither over nor hopeless.
                self.check_caches()?;
                match outcome {
                    Ok(Handled { status: new, progress: Progress::Done, .. }) => status = new,
                    unfinished if self.is_blocked_by_namespace(&*parent, &unfinished).await? => {
                        self.warn_of_skip(
                            &*parent,
                            "a namespace that it needs is being deleted, or does not exist",
                        );
                    }
                    unfinished => return unfinished.map_err(explain),
                }
            }
            // Before any child goes, so that the teardown is never run again. If somebody took the other finalizer off,
            // there is no order to keep.
            if self.finalizers.ordered.holds(&*parent) {
                parent = self.finalizers.teardown.set(client, &*latest(parent), false).await?;
            } else {
                self.apply_for(&*parent).clean_up().await.map_err(handler_error)?;
                self.release_parent(client, parent).await?;
                return Err(HandlerError::skip().into());
            }
        }

        let removed = self.apply_for(&*parent).with_ordered_deletion().clean_up().await;
        self.follow_children(&removed);
        self.trace(Phase::Deletion, &ObjectSet::new(), &removed);
        let removed = removed.map_err(handler_error)?;
        let mut going: Vec<_> =
            removed.unready().iter().map(|child| progress::describe(&*parent, child)).collect();
        if going.is_empty() {
            if self.release_parent(client, parent).await?.finalizers().is_empty() {
                return Err(HandlerError::skip().into());
            }
            going.push("the children are gone".to_owned());
        }
        let progress = Progress::Waiting { reason: "Deleting", message: progress::join(going) };
        Ok(Handled { status, progress, retry_after: removed.recheck_after() })
    }

    /// Whether a namespace that is going or gone keeps the teardown from ever finishing. Nothing can be created there, and whatever
    /// the handler reads there is on its way out.
    async fn is_blocked_by_namespace<S: Sync>(
        &self,
        parent: &impl Object,
        unfinished: &Result<Handled<S>, StatusError<S>>,
    ) -> Result<bool, HandlerError> {
        let is_stuck = match unfinished {
            Ok(handled) => {
                handled.retry_after.is_some() || matches!(handled.progress, Progress::Failed { .. })
            }
            Err(StatusError { error, .. }) => {
                if error.find().is_some_and(remuda_apply::Error::is_namespace_gone) {
                    return Ok(true);
                }
                error.verdict() != Verdict::Stale
            }
        };
        Ok(is_stuck
            && self.apply_for(parent).is_owners_namespace_terminating().await.map_err(handler_error)?)
    }

    fn warn_of_skip(&self, parent: &impl Object, why: &str) {
        let kind = self.resource.api().kind.as_str();
        let key = Key::of(parent);
        report!(WARN, format_args!("{kind} {key}"), { kind, %key, }, "the teardown is skipped, since {why}");
    }

    async fn release_parent<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        parent: Arc<K>,
    ) -> Result<Arc<K>, HandlerError> {
        // A search of a namespace that has left meanwhile finds no child, whatever is there.
        self.check_caches()?;
        Finalizer::set_each(
            client,
            &*latest(parent),
            &self.finalizers.all().map(|finalizer| (finalizer, false)),
        )
        .await
    }
}

/// A failure says how to release the parent, and a skip must not leave it waiting for ever.
fn explain<S>(StatusError { error, status }: StatusError<S>) -> StatusError<S> {
    let ConditionReasons { failed, advice, .. } = ConditionReasons::TEARDOWN;
    let error = match error.verdict() {
        Verdict::Failed => {
            let explained =
                HandlerError::from(format!("the teardown failed: {error}{advice}")).with_reason(failed);
            error.retry_delay().into_iter().fold(explained, HandlerError::with_retry_after)
        }
        Verdict::Skipped => HandlerError::retry_after(error.retry_delay().unwrap_or(RECHECK)),
        Verdict::NotYet | Verdict::Stale => error,
    };
    StatusError { error, status }
}
