//! From an [`Informer`]'s events to keys in a [`Queue`], which [`work::run`](crate::work::run) then works off.
//!
//! A key function maps an object to any [`QueueKey`]. Errors are logged with the object's key, never with the object.

use std::{sync::Arc, time::Duration};

use kube::Resource;
use remuda_rest::Key;

use crate::{
    Event, HandlerError, Informer, Object, Registration,
    support::{Queue, QueueKey, report},
};

/// Queues a key, or the key of an object.
#[doc(alias = "EnqueueFuncT")]
pub type EnqueueFunc<T> = Arc<dyn Fn(&T) -> Result<(), HandlerError> + Send + Sync>;

/// Calls `add`, `update` with the old and the new state, and `delete` with the last known state, as
/// [`Informer::add_event_handler`] calls its handler. A resync is an update between equal states.
#[doc(alias = "AddEventHandlers", alias = "AddEventHandlersT")]
pub fn add_event_handlers<K: Object>(
    informer: &Informer<K>,
    add: impl Fn(&K) + Send + Sync + 'static,
    update: impl Fn(&K, &K) + Send + Sync + 'static,
    delete: impl Fn(&K) + Send + Sync + 'static,
) -> Registration {
    let dispatch = Arc::new(move |event: Event<K>| match event {
        Event::Added(object) => add(&object),
        Event::Updated { old, new } => update(&old, &new),
        Event::Deleted(object) => delete(&object),
    });
    informer.add_event_handler(async move |event| dispatch(event))
}

/// Queues the key that `key_of` gives for each added, changed or deleted object, but not for a resync. If a change
/// gives an object another key, both are queued.
///
/// Returns the function that queues an object's key, for use by hand, and the handle that unregisters.
#[doc(alias = "AddKeyedEventHandlers", alias = "AddKeyedEventHandlersT")]
pub fn add_keyed_event_handlers<K: Object, T: QueueKey>(
    informer: &Informer<K>,
    queue: &Queue<T>,
    key_of: impl Fn(&K) -> Result<T, HandlerError> + Send + Sync + 'static,
) -> (EnqueueFunc<K>, Registration) {
    add_delayed_keyed_event_handlers(informer, queue, Duration::ZERO, key_of)
}

/// [`add_keyed_event_handlers`] with [`meta_namespace_key`].
#[doc(alias = "AddDefaultEventHandlers", alias = "AddDefaultEventHandlersT")]
pub fn add_default_event_handlers<K: Object>(
    informer: &Informer<K>,
    queue: &Queue<Key>,
) -> (EnqueueFunc<K>, Registration) {
    add_keyed_event_handlers(informer, queue, meta_namespace_key)
}

/// [`add_keyed_event_handlers`] with [`explicit_key`].
#[doc(alias = "AddExplicitEventHandlers")]
pub fn add_explicit_event_handlers<K: Object>(
    informer: &Informer<K>,
    queue: &Queue<Key>,
    text_of: impl Fn(&K) -> String + Send + Sync + 'static,
) -> (EnqueueFunc<K>, Registration) {
    add_keyed_event_handlers(informer, queue, explicit_key(text_of))
}

/// [`add_keyed_event_handlers`], where each key waits for `delay`. Later events do not push its time back.
#[doc(alias = "AddDelayedKeyedEventHandlers")]
pub fn add_delayed_keyed_event_handlers<K: Object, T: QueueKey>(
    informer: &Informer<K>,
    queue: &Queue<T>,
    delay: Duration,
    key_of: impl Fn(&K) -> Result<T, HandlerError> + Send + Sync + 'static,
) -> (EnqueueFunc<K>, Registration) {
    let key_of = Arc::new(key_of);
    let shared_key_of = key_of.clone();
    let enqueue = parse(move |object| shared_key_of(object), queue_after(queue, delay));
    let queue = queue.clone();
    let enqueue_new = update_func(enqueue.clone());
    let update = move |old: &K, new: &K| {
        enqueue_new(old, new);
        if let Some(former) = key_of(old).ok().filter(|former| key_of(new).ok().as_ref() != Some(former)) {
            queue.add_after(former, delay);
        }
    };
    let registration =
        add_event_handlers(informer, add_func(enqueue.clone()), update, delete_func(enqueue.clone()));
    (enqueue, registration)
}

/// [`add_delayed_keyed_event_handlers`] with [`meta_namespace_key`].
#[doc(alias = "AddDelayedDefaultEventHandlers")]
pub fn add_delayed_default_event_handlers<K: Object>(
    informer: &Informer<K>,
    queue: &Queue<Key>,
    delay: Duration,
) -> (EnqueueFunc<K>, Registration) {
    add_delayed_keyed_event_handlers(informer, queue, delay, meta_namespace_key)
}

/// [`add_delayed_keyed_event_handlers`] with [`explicit_key`].
#[doc(alias = "AddDelayedExplicitEventHandlers")]
pub fn add_delayed_explicit_event_handlers<K: Object>(
    informer: &Informer<K>,
    queue: &Queue<Key>,
    delay: Duration,
    text_of: impl Fn(&K) -> String + Send + Sync + 'static,
) -> (EnqueueFunc<K>, Registration) {
    add_delayed_keyed_event_handlers(informer, queue, delay, explicit_key(text_of))
}

/// An add callback that enqueues the object, and logs a failure.
#[doc(alias = "AddFunc", alias = "AddFuncT")]
pub fn add_func<K: Object>(enqueue: EnqueueFunc<K>) -> impl Fn(&K) + Send + Sync + 'static {
    let logged = log_error(enqueue);
    move |object| drop(logged(object))
}

/// An update callback that enqueues the new object if its resourceVersion differs, and logs a failure.
#[doc(alias = "UpdateFunc", alias = "UpdateFuncT")]
pub fn update_func<K: Object>(enqueue: EnqueueFunc<K>) -> impl Fn(&K, &K) + Send + Sync + 'static {
    let add = add_func(enqueue);
    move |old, new| {
        if old.meta().resource_version != new.meta().resource_version {
            add(new);
        }
    }
}

/// A delete callback that enqueues the object's last state, and logs a failure.
#[doc(alias = "DeleteFunc", alias = "DeleteFuncT")]
pub fn delete_func<K: Object>(enqueue: EnqueueFunc<K>) -> impl Fn(&K) + Send + Sync + 'static {
    add_func(enqueue)
}

/// The key function that gives an object's namespace and name. It fails for an object with no name.
#[doc(alias = "MetaNamespaceKey", alias = "MetaNamespaceKeyT")]
pub fn meta_namespace_key<K: Resource>(object: &K) -> Result<Key, HandlerError> {
    let key = Key::of(object);
    if key.name().is_empty() { Err("an object with no name has no key".into()) } else { Ok(key) }
}

/// A key function whose text is never split: all of it is the key's name, even if it holds slashes.
#[doc(alias = "ExplicitKey")]
pub fn explicit_key<K>(
    text_of: impl Fn(&K) -> String + Send + Sync + 'static,
) -> impl Fn(&K) -> Result<Key, HandlerError> + Send + Sync + 'static {
    move |object| Ok(Key::cluster(&text_of(object)))
}

/// Adds a key to `queue` at once.
#[doc(alias = "Queue")]
pub fn queue<T: QueueKey>(queue: &Queue<T>) -> EnqueueFunc<T> {
    queue_after(queue, Duration::ZERO)
}

/// Adds a key to `queue` after `delay`.
#[doc(alias = "QueueAfter")]
pub fn queue_after<T: QueueKey>(queue: &Queue<T>, delay: Duration) -> EnqueueFunc<T> {
    let queue = queue.clone();
    Arc::new(move |key| {
        queue.add_after(key.clone(), delay);
        Ok(())
    })
}

/// Passes an object's key to `inner`. If `key_of` fails, nothing is queued.
pub fn parse<K, T: 'static>(
    key_of: impl Fn(&K) -> Result<T, HandlerError> + Send + Sync + 'static,
    inner: EnqueueFunc<T>,
) -> EnqueueFunc<K> {
    Arc::new(move |object| inner(&key_of(object)?))
}

/// Logs a failure of `inner`, unless it is a [skip](HandlerError::skip), and returns it.
#[doc(alias = "LogError")]
pub fn log_error<K: Object>(inner: EnqueueFunc<K>) -> EnqueueFunc<K> {
    Arc::new(move |object| {
        inner(object).inspect_err(|error| {
            if !error.is_skip() {
                let key = Key::of(object);
                report!(ERROR, key, { %key, }, "cannot enqueue: {error}");
            }
        })
    })
}
