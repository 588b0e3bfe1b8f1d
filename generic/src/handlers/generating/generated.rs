//! What a generating handler returns beside its status.

use std::fmt;

use remuda_apply::{Error, ObjectSet, Report};

/// What a generating handler wants of its children. An [`ObjectSet`] converts to it.
#[derive(Debug)]
pub enum Children {
    /// Exactly these. The empty set deletes them all.
    Exactly(ObjectSet),
    /// Leave them as they are: no child is created, repaired, pruned or checked for readiness.
    Unchanged,
}

impl From<ObjectSet> for Children {
    fn from(set: ObjectSet) -> Self {
        Self::Exactly(set)
    }
}

pub(super) type AfterApply<S> = Box<dyn FnOnce(Result<&Report, &Error>, &mut S) + Send>;

/// A parent's children, with an optional [teardown](Self::with_teardown) and [callback](Self::after_apply).
///
/// [`Children`] and an [`ObjectSet`] convert to it.
pub struct Generated<S> {
    pub(super) children: Children,
    pub(super) teardown: Option<ObjectSet>,
    pub(super) after_apply: Option<AfterApply<S>>,
}

impl<S> Generated<S> {
    /// Just these children.
    pub fn new(children: impl Into<Children>) -> Self {
        Self { children: children.into(), teardown: None, after_apply: None }
    }

    /// Adds children for the time of the parent's deletion, such as an uninstall Job. `None` adds none.
    ///
    /// The parent is held with finalizers. When it is deleted, the handler is called as usual, and only its teardown is
    /// applied. Once that is ready all the children go, in reverse stage order. With an empty teardown nothing is
    /// applied, and the children are still deleted in that order.
    #[must_use]
    pub fn with_teardown(self, teardown: impl Into<Option<ObjectSet>>) -> Self {
        Self { teardown: teardown.into(), ..self }
    }

    /// Calls `amend` with the result of the apply, before the status is written. While the parent is being deleted, that
    /// is the result of applying the teardown.
    ///
    /// `amend` may change the status that the handler returned, or after a failure the old one. It is not called after a
    /// conflict, nor if nothing is applied.
    #[must_use]
    pub fn after_apply(self, amend: impl FnOnce(Result<&Report, &Error>, &mut S) + Send + 'static) -> Self {
        Self { after_apply: Some(Box::new(amend)), ..self }
    }

    /// Calls the function of [`after_apply`](Self::after_apply), if there is one, as a unit test does in place of a
    /// controller. With the feature `mock`, `apply::mock` makes reports.
    pub fn call_after_apply(self, applied: Result<&Report, &Error>, status: &mut S) {
        self.after_apply.into_iter().for_each(|amend| amend(applied, status));
    }

    /// The children of the living parent.
    pub fn children(&self) -> &Children {
        &self.children
    }

    /// The children for the time of its deletion.
    pub fn teardown(&self) -> Option<&ObjectSet> {
        self.teardown.as_ref()
    }
}

impl<S, T: Into<Children>> From<T> for Generated<S> {
    fn from(children: T) -> Self {
        Self::new(children)
    }
}

impl<S> fmt::Debug for Generated<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generated")
            .field("children", &self.children)
            .field("teardown", &self.teardown)
            .finish_non_exhaustive()
    }
}
