//! Deletes a parent's children while the parent is being deleted, in this order:
//!
//! ```text
//! remove handlers -> teardown -> the stages in reverse -> the parent
//! ```
//!
//! Each run goes as far as it can. The progress is read from the finalizers and the children, so a restart loses
//! nothing.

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
    support::{Verdict, report_key},
};

/// With the value `true` on a parent, its deletion goes on without the teardown.
pub const SKIP_TEARDOWN_ANNOTATION: &str = "objectset.rio.cattle.io/skip-teardown";

/// When to look again after a handler skipped, since no event is sure to come.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) enum Finalized<K> {
    /// Nothing more is to be done in this run. It has the parent as saved, if our finalizers came off.
    Done(Option<Arc<K>>),
    /// The parent has a teardown, so [`Generator::delete_in_order`] must follow.
    InOrder(Arc<K>),
}

impl Generator {
    /// Cleans up after a parent that has no teardown, and removes its finalizers.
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
        // Remove handlers may need the children. The removal of their finalizer runs the parent again.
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
            // `Unchanged` does not say whether a teardown is needed, and deleting without one could not be undone.
            (None, Children::Unchanged) => {
                return Err("the handler returned Children::Unchanged with no teardown".into());
            }
            _ => return Ok(Handled::done(status)),
        };
        // The namespace may have left while the handler ran.
        self.check_caches()?;
        let applied = self.apply_for(parent).tear_down(&teardown).await;
        self.after_pass(Phase::Teardown, &teardown, &applied);
        let reasons = Some(ConditionReasons::TEARDOWN);
        progress::conclude(parent, applied, reasons, generated.after_apply, status, || old_status.clone())
    }

    /// Runs `teardown` unless it has finished, and then deletes the next stage of children. Skips once the parent is
    /// gone.
    pub async fn delete_in_order<K: Object, S: Sync>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        mut parent: Arc<K>,
        mut status: S,
        teardown: impl Future<Output = Result<Handled<S>, StatusError<S>>>,
    ) -> Result<Handled<S>, StatusError<S>> {
        if self.finalizers.teardown.holds(&*parent) {
            let report_skip = |why: &str| {
                report_key!(WARN, self.resource, Key::of(&*parent), "the teardown is skipped, because {why}")
            };
            if parent.annotations().get(SKIP_TEARDOWN_ANNOTATION).is_some_and(|value| value == "true") {
                report_skip("the parent has the skip-teardown annotation");
            } else {
                let outcome = teardown.await;
                // If the namespace left the scope during the teardown, the outcome means nothing.
                self.check_caches()?;
                match outcome {
                    Ok(Handled { status: new, progress: Progress::Done, .. }) => status = new,
                    unfinished if self.is_blocked_by_namespace(&*parent, &unfinished).await? => {
                        report_skip("a namespace that it needs is being deleted, or does not exist");
                    }
                    unfinished => return unfinished.map_err(explain),
                }
            }
            // Remove the teardown finalizer before any child is deleted, so that the teardown never runs again. If
            // somebody has removed the other finalizer, there is no order to keep.
            if self.finalizers.ordered.holds(&*parent) {
                parent = self.finalizers.teardown.set(client, &*latest(parent), false).await?;
            } else {
                self.apply_for(&*parent).clean_up().await.map_err(handler_error)?;
                self.release_parent(client, parent).await?;
                return Err(HandlerError::skip().into());
            }
        }

        let removed = self.apply_for(&*parent).with_ordered_deletion().clean_up().await;
        self.after_pass(Phase::Deletion, &ObjectSet::new(), &removed);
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

    /// Whether the teardown can never finish because a namespace that it needs is terminating or gone. Nothing can be
    /// created there, and whatever the handler reads there is being deleted.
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

    async fn release_parent<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        parent: Arc<K>,
    ) -> Result<Arc<K>, HandlerError> {
        // If the namespace has left the scope meanwhile, the search found no child even if some exist.
        self.check_caches()?;
        let none_held = self.finalizers.all().map(|finalizer| (finalizer, false));
        Finalizer::set_each(client, &*latest(parent), &none_held).await
    }
}

/// Adds advice on skipping the teardown to a failure, and turns a skip into a retry so that the parent does not wait
/// for ever.
fn explain<S>(StatusError { error, status }: StatusError<S>) -> StatusError<S> {
    let ConditionReasons { failed, advice, .. } = ConditionReasons::TEARDOWN;
    let error = match error.verdict() {
        Verdict::Failed => {
            let explained =
                HandlerError::from(format!("the teardown failed: {error}{advice}")).with_reason(failed);
            match error.is_terminal() {
                true => HandlerError::terminal(explained),
                false => error.retry_delay().into_iter().fold(explained, HandlerError::with_retry_after),
            }
        }
        Verdict::Skipped => HandlerError::retry_after(error.retry_delay().unwrap_or(RECHECK)),
        Verdict::NotYet | Verdict::Stale => error,
    };
    StatusError { error, status }
}
