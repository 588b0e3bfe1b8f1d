//! [`EventStream`]: an informer's adds, updates and deletes for one reader. Each reader has its own buffer, so a slow
//! reader blocks nobody, and its memory is bounded.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::Stream;
use parking_lot::Mutex;
use remuda_rest::{Key, ResourceType};

use crate::{
    Object,
    cache::{Change, Entry, Origin, SharedInformer, report_undecodable},
    support::{Guard, opaque_debug},
};

/// A reader that is this many events behind gets each object's further changes merged into one.
const EXACT_EVENTS: usize = 1024;

/// A change in a cache. The cache already shows it, or something newer.
#[derive(Clone, PartialEq)]
pub enum Event<K> {
    /// The object is new to this reader.
    Added(Arc<K>),
    /// The object changed. At a resync the two are equal.
    Updated {
        /// The state that this reader saw last.
        old: Arc<K>,
        /// The new state.
        new: Arc<K>,
    },
    /// The object was deleted, or left the cache's filter. This is its last known state.
    ///
    /// When a namespace stops being watched, an [`EventStream`] gets this for each of its objects. An event handler
    /// does not.
    Deleted(Arc<K>),
}

impl<K> Event<K> {
    /// The object as it is, or as it last was.
    pub fn object(&self) -> &Arc<K> {
        let (Self::Added(object) | Self::Updated { new: object, .. } | Self::Deleted(object)) = self;
        object
    }
}

/// Shows the key, not the object, which may be a Secret.
impl<K: Object> fmt::Debug for Event<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Added(_) => "Added",
            Self::Updated { .. } => "Updated",
            Self::Deleted(_) => "Deleted",
        };
        write!(f, "{name}({})", Key::of(&**self.object()))
    }
}

type OldAndNew = (Option<Arc<Entry>>, Option<Arc<Entry>>);

/// What a reader is told about the objects of a namespace that stops being watched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnNamespaceExit {
    /// The reader mirrors the cache, so it must drop those objects too.
    SendDeletes,
    /// The reader acts on deletions, and those objects were not deleted.
    SendNothing,
}

#[derive(Default)]
struct Buffer {
    changes: BTreeMap<u64, OldAndNew>,
    /// For each key, the position of its last buffered change, unless that is a delete.
    mergeable: HashMap<Key, u64>,
    pushed: u64,
    waker: Option<Waker>,
    closed: bool,
}

impl Buffer {
    fn push(&mut self, change: &Change, on_exit: OnNamespaceExit) {
        let Some(key) = change.latest().map(|entry| entry.key()) else { return };
        let earlier = self.mergeable.remove(key).filter(|_| self.changes.len() >= EXACT_EVENTS);
        if change.origin == Origin::LeftScope && on_exit == OnNamespaceExit::SendNothing {
            return;
        }
        let (place, old) =
            earlier.and_then(|place| Some((place, self.changes.remove(&place)?.0))).unwrap_or_else(|| {
                self.pushed += 1;
                (self.pushed, change.old.clone())
            });
        if change.new.is_some() {
            self.mergeable.insert(key.clone(), place);
        }
        if old.is_some() || change.new.is_some() {
            self.changes.insert(place, (old, change.new.clone()));
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn pop(&mut self) -> Option<OldAndNew> {
        let (place, change) = self.changes.pop_first()?;
        if let Some(new) = change.1.as_ref().filter(|new| self.mergeable.get(new.key()) == Some(&place)) {
            self.mergeable.remove(new.key());
        }
        if self.changes.is_empty() {
            self.mergeable.shrink_to(64);
        }
        Some(change)
    }
}

/// The listener's end of the buffer. The store drops it at shutdown, which ends the stream.
struct Feed(Arc<Mutex<Buffer>>);

impl Drop for Feed {
    fn drop(&mut self) {
        let mut buffer = self.0.lock();
        buffer.closed = true;
        buffer.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// An add for each cached object, then each change in order, until the factory stops.
///
/// A reader that falls 1,024 events behind gets the further changes of each object merged, so it still ends with
/// the true state. An object that does not fit `K` is logged and passed over until it fits again.
pub struct EventStream<K> {
    resource: ResourceType,
    buffer: Arc<Mutex<Buffer>>,
    /// The last good state of objects that have become undecodable.
    set_aside: HashMap<Key, Arc<K>>,
    _listener: Guard,
}

impl<K: Object> EventStream<K> {
    pub(super) fn new(informer: &Arc<SharedInformer>, on_exit: OnNamespaceExit) -> Self {
        let buffer = Arc::<Mutex<Buffer>>::default();
        let feed = Feed(buffer.clone());
        let registration = informer.listen(move |change| feed.0.lock().push(change, on_exit));
        Self {
            resource: informer.resource.clone(),
            buffer,
            set_aside: HashMap::new(),
            _listener: registration.guard(),
        }
    }

    fn decode(&mut self, (old, new): OldAndNew) -> Option<Event<K>> {
        let old = old.and_then(|old| old.decode().ok().or_else(|| self.set_aside.remove(old.key())));
        let Some(entry) = new else { return old.map(Event::Deleted) };
        match (old, entry.decode()) {
            (Some(old), Ok(new)) => Some(Event::Updated { old, new }),
            (None, Ok(new)) => Some(Event::Added(new)),
            (old, Err(error)) => {
                report_undecodable(&self.resource, entry.key(), &error);
                self.set_aside.extend(old.map(|old| (entry.key().clone(), old)));
                None
            }
        }
    }
}

impl<K: Object> Stream for EventStream<K> {
    type Item = Event<K>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event<K>>> {
        loop {
            let mut buffer = self.buffer.lock();
            let Some(change) = buffer.pop() else {
                buffer.waker = Some(context.waker().clone());
                return if buffer.closed { Poll::Ready(None) } else { Poll::Pending };
            };
            drop(buffer);
            if let Some(event) = self.decode(change) {
                return Poll::Ready(Some(event));
            }
        }
    }
}

opaque_debug!(EventStream<K>);
