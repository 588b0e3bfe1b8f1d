//! Why a key is queued, carried from the change that did it to the run.

use std::{
    cell::RefCell,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

use remuda_rest::{Key, ResourceType};

use crate::cache::{Change, Origin};

/// Why a key runs. Where several causes collapse into one run, this is the first.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The key was in the cache at start-up, at a resync, or when a handler was added.
    Backlog,
    /// This object appeared.
    Created(ResourceType, Key),
    /// This object changed.
    Changed(ResourceType, Key),
    /// This object was deleted, or left its cache's filter.
    Deleted(ResourceType, Key),
    /// A cache that the last run could not read is now filled.
    Filled(ResourceType),
    /// A cache of this kind has stopped watching a namespace, or altogether.
    Unwatched(ResourceType),
    /// The last run failed, or asked to be repeated.
    Retry,
    /// Somebody called `enqueue`.
    Enqueued,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backlog => f.write_str("start-up or resync"),
            Self::Created(resource, key) => write!(f, "{} {key} created", resource.api().kind),
            Self::Changed(resource, key) => write!(f, "{} {key} changed", resource.api().kind),
            Self::Deleted(resource, key) => write!(f, "{} {key} deleted", resource.api().kind),
            Self::Filled(resource) => write!(f, "{} cache filled", resource.api().kind),
            Self::Unwatched(resource) => write!(f, "{} cache narrowed", resource.api().kind),
            Self::Retry => f.write_str("retry"),
            Self::Enqueued => f.write_str("enqueued"),
        }
    }
}

/// Names one version of one object, or its end. It matches a write of ours to the change that it made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct VersionId(u64);

impl VersionId {
    pub fn new(uid: &str, version: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        (uid, version).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// A change that may turn out to be the echo of our own write.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChangeId {
    pub stamp: VersionId,
    /// How many generations the object advanced.
    pub generations: u64,
}

#[derive(Debug, Clone)]
pub(crate) struct Trigger {
    pub cause: Cause,
    pub revision: Option<ChangeId>,
}

thread_local! {
    static TELLING: RefCell<Option<Trigger>> = const { RefCell::new(None) };
}

impl Trigger {
    pub fn of(resource: &ResourceType, change: &Change) -> Self {
        if change.origin == Origin::LeftScope {
            return Cause::Unwatched(resource.clone()).into();
        }
        let (Origin::Live, Some(entry)) = (change.origin, change.latest()) else {
            return Cause::Backlog.into();
        };
        let cause = match (&change.old, &change.new) {
            (None, _) => Cause::Created,
            (_, None) => Cause::Deleted,
            _ => Cause::Changed,
        };
        let revision = ChangeId {
            stamp: VersionId::new(entry.uid(), change.new.as_ref().map(|new| new.version())),
            generations: change
                .old
                .as_ref()
                .and_then(|old| Some(old.generation()?.abs_diff(entry.generation()?)))
                .unwrap_or(0),
        };
        Self { cause: cause(resource.clone(), entry.key().clone()), revision: Some(revision) }
    }

    /// Makes this the cause of every `enqueue` that `tell` calls.
    pub fn during(self, tell: impl FnOnce()) {
        let outer = TELLING.replace(Some(self));
        super::untracked(tell);
        TELLING.set(outer);
    }

    pub fn current() -> Self {
        TELLING.with_borrow(Clone::clone).unwrap_or_else(|| Cause::Enqueued.into())
    }
}

impl From<Cause> for Trigger {
    fn from(cause: Cause) -> Self {
        Self { cause, revision: None }
    }
}

tokio::task_local! {
    static EVENT_HANDLER: ();
}

/// Marks `future` as a call of an informer's event handler, which every replica makes for itself.
pub(crate) fn in_event_handler<F: Future>(future: F) -> impl Future<Output = F::Output> {
    EVENT_HANDLER.scope((), future)
}

/// Whether only this replica makes the current `enqueue`. Every replica repeats those of listeners and event handlers.
pub(crate) fn is_enqueue_local() -> bool {
    Trigger::current().cause == Cause::Enqueued && EVENT_HANDLER.try_with(|()| ()).is_err()
}
