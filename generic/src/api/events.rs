//! One reader's events, buffered so that a slow reader holds up nobody and takes bounded memory.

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
    support::Guard,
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
    /// An [`EventStream`] also has it for each object of a namespace that leaves. An event handler does not.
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

type Step = (Option<Arc<Entry>>, Option<Arc<Entry>>);

/// What a reader is told of the objects of a namespace that leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leaving {
    /// It mirrors the cache, and so must lose them.
    AsDeleted,
    /// It acts on deletions, and that is none.
    Untold,
}

#[derive(Default)]
struct Buffer {
    steps: BTreeMap<u64, Step>,
    /// For each key, its last waiting step, unless that is a delete.
    open: HashMap<Key, u64>,
    pushed: u64,
    waker: Option<Waker>,
    closed: bool,
}

impl Buffer {
    fn push(&mut self, change: &Change, leaving: Leaving) {
        let Some(key) = change.latest().map(|entry| entry.key()) else { return };
        let earlier = self.open.remove(key).filter(|_| self.steps.len() >= EXACT_EVENTS);
        if change.origin == Origin::LeftScope && leaving == Leaving::Untold {
            return;
        }
        let (place, old) =
            earlier.and_then(|place| Some((place, self.steps.remove(&place)?.0))).unwrap_or_else(|| {
                self.pushed += 1;
                (self.pushed, change.old.clone())
            });
        if change.new.is_some() {
            self.open.insert(key.clone(), place);
        }
        if old.is_some() || change.new.is_some() {
            self.steps.insert(place, (old, change.new.clone()));
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn pop(&mut self) -> Option<Step> {
        let (place, step) = self.steps.pop_first()?;
        if let Some(new) = step.1.as_ref().filter(|new| self.open.get(new.key()) == Some(&place)) {
            self.open.remove(new.key());
        }
        if self.steps.is_empty() {
            self.open.shrink_to(64);
        }
        Some(step)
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
    pub(super) fn new(informer: &Arc<SharedInformer>, leaving: Leaving) -> Self {
        let buffer = Arc::<Mutex<Buffer>>::default();
        let feed = Feed(buffer.clone());
        let registration = informer.listen(move |change| feed.0.lock().push(change, leaving));
        Self {
            resource: informer.resource.clone(),
            buffer,
            set_aside: HashMap::new(),
            _listener: registration.guard(),
        }
    }

    fn decode(&mut self, (old, new): Step) -> Option<Event<K>> {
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
            let Some(step) = buffer.pop() else {
                buffer.waker = Some(context.waker().clone());
                return if buffer.closed { Poll::Ready(None) } else { Poll::Pending };
            };
            drop(buffer);
            if let Some(event) = self.decode(step) {
                return Poll::Ready(Some(event));
            }
        }
    }
}

impl<K> fmt::Debug for EventStream<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStream")
            .field("waiting", &self.buffer.lock().steps.len())
            .finish_non_exhaustive()
    }
}
