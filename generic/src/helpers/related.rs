//! Runs one kind's keys when objects of another kind change.
//!
//! A handler that reads the other kind's cache needs none of this, since [its reads are tracked](crate::run). These are
//! for relations that the handler does not read.

use std::{sync::Arc, time::Duration};

use kube::api::{DynamicObject, PartialObjectMeta};
use remuda_rest::{Key, ResourceType};

use crate::{
    Backoff, ControllerMeta, EventFilter, HandlerError, Object, Registration,
    cache::{Change, Entry, SharedInformer, report_undecodable},
    support::{Queue, Verdict, guarded, report},
};

/// The one key that [`trigger_all_key`] queues.
pub const ALL_KEY: &str = "_all_";

const MOST_RETRIES: u32 = 20;

/// Queues the keys of `target` that `resolver` gives for each object of `source` that is added, changed or deleted.
///
/// The resolver sees both the old and the new state, so a target that a change lets go of runs too. It should be
/// quick, and may read caches. After a failure it is retried with backoff, 20 times. A cluster-scoped target ignores
/// the namespace of a key.
#[doc(alias = "WatchClusterScoped")]
pub fn watch<T: Object, S: Object>(
    name: &str,
    resolver: impl Fn(&S) -> Result<Vec<Key>, HandlerError> + Send + Sync + 'static,
    target: &Arc<impl ControllerMeta<T> + ?Sized + 'static>,
    source: &Arc<impl ControllerMeta<S> + ?Sized>,
) -> Registration {
    relate(name, None, resolver, target, &source.informer().shared)
}

/// [`watch`], for only the updates that pass `filter`.
pub fn watch_filtered<T: Object, S: Object>(
    name: &str,
    filter: EventFilter,
    resolver: impl Fn(&S) -> Result<Vec<Key>, HandlerError> + Send + Sync + 'static,
    target: &Arc<impl ControllerMeta<T> + ?Sized + 'static>,
    source: &Arc<impl ControllerMeta<S> + ?Sized>,
) -> Registration {
    relate(name, Some(filter), resolver, target, &source.informer().shared)
}

/// Queues each `owner` that a changed object of `owned` refers to, or referred to. Only metadata is decoded.
pub fn watch_owned<T: Object, S: Object>(
    owner: &Arc<impl ControllerMeta<T> + ?Sized + 'static>,
    owned: &Arc<impl ControllerMeta<S> + ?Sized>,
) -> Registration {
    let resolver = owner_resolver::<PartialObjectMeta<DynamicObject>>(owner.resource_type());
    relate("owner", None, resolver, owner, &owned.informer().shared)
}

/// A resolver for the owner references of kind `owner`, in any version, controller or not.
pub fn owner_resolver<S: Object>(
    owner: ResourceType,
) -> impl Fn(&S) -> Result<Vec<Key>, HandlerError> + Send + Sync {
    move |object| {
        let api = owner.api();
        let meta = object.meta();
        let references = meta.owner_references.iter().flatten().filter(|reference| {
            reference.kind == api.kind
                && reference.api_version.rsplit_once('/').unwrap_or_default().0 == api.group
        });
        let namespace = meta.namespace.as_deref().filter(|_| owner.is_namespaced());
        Ok(references.map(|reference| Key::new(namespace, &reference.name)).collect())
    }
}

/// A resolver that maps every object to the single key [`ALL_KEY`], which handlers then see without an object.
pub fn trigger_all_key<S: Object>(_: &S) -> Result<Vec<Key>, HandlerError> {
    Ok(vec![Key::cluster(ALL_KEY)])
}

/// A version of an object on which the resolver failed. It compares by address.
#[derive(Clone)]
struct Unresolved(Arc<Entry>);

impl PartialEq for Unresolved {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Unresolved {}

impl std::hash::Hash for Unresolved {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

fn relate<T: Object, S: Object>(
    name: &str,
    filter: Option<EventFilter>,
    resolver: impl Fn(&S) -> Result<Vec<Key>, HandlerError> + Send + Sync + 'static,
    target: &Arc<impl ControllerMeta<T> + ?Sized + 'static>,
    source: &Arc<SharedInformer>,
) -> Registration {
    let retries = Queue::new(Backoff::exponential(Duration::from_millis(50), Duration::from_secs(120)));
    let name = name.to_owned();
    let owner = target;
    let target = target.clone();
    let resource = source.resource.clone();
    let queue = retries.clone();
    let namespaced = target.resource_type().is_namespaced();
    let informer = Arc::downgrade(source);
    // If the object's namespace has left the scope, so has whatever the resolver reads there, and no retry would help.
    let has_left = move |entry: &Entry| {
        let namespace = entry.key().namespace().zip(informer.upgrade());
        namespace.is_some_and(|(namespace, source)| source.has_left(namespace))
    };
    let resolve = Arc::new(move |entry: &Arc<Entry>| {
        let state = Unresolved(entry.clone());
        let resolved = match entry.decode::<S>() {
            Ok(object) => guarded(|| resolver(&object)),
            Err(error) => return report_undecodable(&resource, entry.key(), &error),
        };
        match resolved {
            Ok(keys) => {
                let keys = keys.into_iter().filter(|key| !key.name().is_empty());
                keys.for_each(|key| {
                    target.enqueue_key(if namespaced { key } else { Key::cluster(key.name()) })
                });
                queue.forget(&state);
            }
            Err(error) if error.is_skip() || has_left(entry) => queue.forget(&state),
            Err(error) => {
                let retrying = queue.num_requeues(&state) < MOST_RETRIES;
                if error.verdict() == Verdict::Failed || !retrying {
                    let key = entry.key();
                    report!(WARN, format_args!("{resource} {key}"), { %resource, %key, retrying, }, "resolver {name}: {error}");
                }
                match retrying {
                    true => _ = queue.add_rate_limited(state),
                    false => queue.forget(&state),
                }
            }
        }
    });

    let retry = resolve.clone();
    let retrying = source.context.caches.spawn(async move {
        while let Some(state) = retries.next().await {
            retry(&state.0);
            tokio::task::yield_now().await;
        }
    });
    let listener = source.listen_once_working(move |change: &Change| {
        if filter.as_ref().is_none_or(|filter| filter.passes(change)) {
            change.sides().for_each(|entry| resolve(entry));
        }
    });
    owner.bind_lifetime(listener.and(source.bind_lifetime(retrying)))
}
