//! How a key is woken, and why. The cause travels from the change in the cache, through any `enqueue`, to the run.

use futures::future::BoxFuture;
use remuda_rest::{Key, ResourceType};
use std::{
    cell::RefCell,
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, Weak},
};

use super::TestClock;
use crate::{
    cache::{Change, Entry, Origin},
    support::Head,
};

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

/// A hash of an object's UID and resourceVersion, or of its UID alone for a delete. It matches our own write to its
/// change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct VersionId(u64);

impl VersionId {
    pub fn new(uid: &str, version: Option<&str>) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((uid, version)))
    }

    pub fn of(head: &Head<'_>) -> Self {
        Self::new(head.uid(), Some(head.version()))
    }
}

/// Identifies a change in a cache, which may turn out to be the result of our own write.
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
        let old_generation = change.old.as_ref().and_then(|old| old.generation());
        let revision = ChangeId {
            stamp: VersionId::new(entry.uid(), change.new.as_ref().map(|new| new.version())),
            generations: old_generation.zip(entry.generation()).map_or(0, |(old, new)| old.abs_diff(new)),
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

/// A controller. It is held weakly, so that a tracked read keeps no controller alive.
pub(crate) trait KeyRunner: Send + Sync {
    /// Runs `key` because of `trigger`, which may prove to be a write of ours.
    fn wake(self: Arc<Self>, key: Key, trigger: &Trigger);

    /// Runs `key` as somebody else's change would.
    fn wake_from_outside(&self, key: Key, trigger: Trigger);

    /// What its cache holds for `key`.
    fn cached(&self, key: &Key) -> Option<Arc<Entry>>;

    /// Whether the controller's namespaces can change, and this one is currently outside them.
    fn has_left(&self, _namespace: &str) -> bool {
        false
    }

    fn test_clock(&self) -> Option<TestClock> {
        None
    }

    /// Runs `work` beside the workers, and then wakes `key`.
    fn run_in_background(self: Arc<Self>, key: Key, work: BoxFuture<'static, ()>);
}

pub(crate) fn wake_all(keys: Vec<(Weak<dyn KeyRunner>, Key)>, trigger: &Trigger) {
    for (controller, key) in keys {
        if let Some(controller) = controller.upgrade() {
            controller.wake(key, trigger);
        }
    }
}

/// A wake that is kept for later.
pub(crate) struct Wakeup {
    pub controller: Weak<dyn KeyRunner>,
    pub key: Key,
    pub trigger: Trigger,
}

impl Wakeup {
    pub fn as_outside_cause(&self) {
        if let Some(controller) = self.controller.upgrade() {
            controller.wake_from_outside(self.key.clone(), self.trigger.clone());
        }
    }
}
