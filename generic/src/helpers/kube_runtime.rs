//! kube-runtime's vocabulary on a factory's informers, so that an operator can move over one controller at a time.
//!
//! It needs the feature `kube-runtime`. The two `Selector`s convert with `TryFrom`, also without the feature.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use kube::runtime::{Predicate, reflector::ObjectRef, wait::Condition, watcher};
use remuda_apply::{Readiness, ReadyRule};
use remuda_rest::{Key, ResourceType};
use tokio::{sync::watch, time::sleep};

use crate::{
    CacheError, CacheInterface, Event, EventFilter, EventStream, Informer, Kind, Object, api::Cache,
};

/// How often a cache that is not filled is asked again, if it has not said so itself.
const SYNC_POLL: Duration = Duration::from_secs(1);

/// What kube-runtime does with an `Api`, done with an [`Informer`]. Neither call makes a request.
pub trait InformerExt<K: Object> {
    /// What `kube::runtime::watcher` gives, for a reflector or a `Controller`.
    ///
    /// Once the cache is filled it yields `Init`, an `InitApply` for each object, and `InitDone`. Then come the
    /// [`events`](Informer::events), until the factory stops. It yields no error and no second `Init`: the informer
    /// retries by itself, and turns a new list into changes and deletes.
    fn watcher(&self) -> BoxStream<'static, watcher::Result<watcher::Event<K>>>;

    /// Waits until the cache is filled and `condition` holds for what it has under `key`, and returns that.
    ///
    /// An object outside the cache's selectors counts as absent. A state that the next change replaces at once may
    /// go unseen.
    fn await_condition(
        &self,
        key: &Key,
        condition: impl Condition<K> + Send,
        timeout: Duration,
    ) -> impl Future<Output = Result<Option<Arc<K>>, WaitError>> + Send;
}

/// Why [`InformerExt::await_condition`] gave up.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// The cache cannot answer for the key, or at the timeout it was not filled and watching.
    #[error("cannot wait for a condition: {0}")]
    Cache(#[from] CacheError),
    /// The cache was current, and the condition did not hold.
    #[error("{resource} {key} did not meet the condition within {timeout:?}")]
    TimedOut {
        /// The kind.
        resource: ResourceType,
        /// The object.
        key: Key,
        /// How long it was given.
        timeout: Duration,
    },
}

impl<K: Object> InformerExt<K> for Informer<K> {
    fn watcher(&self) -> BoxStream<'static, watcher::Result<watcher::Event<K>>> {
        let informer = self.clone();
        let events = async move {
            let events = events_once_filled(&informer).await.ok().map(watcher_events);
            stream::iter(events).flatten()
        };
        events.flatten_stream().map(Ok).boxed()
    }

    async fn await_condition(
        &self,
        key: &Key,
        condition: impl Condition<K> + Send,
        timeout: Duration,
    ) -> Result<Option<Arc<K>>, WaitError> {
        if let Ok(outcome) = tokio::time::timeout(timeout, met(self, key, condition)).await {
            return Ok(outcome?);
        }
        self.wait_for_sync(Duration::ZERO).await?;
        Err(WaitError::TimedOut { resource: self.resource_type().clone(), key: key.clone(), timeout })
    }
}

/// Waits through every failure that the informer retries.
async fn filled<K: Object>(informer: &Informer<K>) -> Result<(), CacheError> {
    while !informer.has_synced() {
        let pause = sleep(SYNC_POLL);
        match informer.wait_for_sync(SYNC_POLL).await {
            Ok(()) => {}
            Err(never @ (CacheError::Stopped(_) | CacheError::NoNamespaces(_))) => return Err(never),
            Err(_) => pause.await,
        }
    }
    Ok(())
}

/// The add of each cached object is ready in the stream that this returns.
async fn events_once_filled<K: Object>(informer: &Informer<K>) -> Result<EventStream<K>, CacheError> {
    filled(informer).await?;
    let events = informer.events();
    // Another thread may be the one that hands those adds over.
    informer.shared.store.delivered().await;
    Ok(events)
}

fn watcher_events<K: Object>(events: EventStream<K>) -> impl Stream<Item = watcher::Event<K>> {
    let rest = stream::unfold((events.peekable(), false), async |(mut events, listed)| {
        if listed {
            return Some((change(events.next().await?), (events, true)));
        }
        // The stream of a filled cache starts with an add for each object, and all of these are ready at once.
        let add = Pin::new(&mut events).next_if(|event| matches!(event, Event::Added(_))).now_or_never();
        Some(match add.flatten() {
            Some(Event::Added(new)) => {
                (watcher::Event::InitApply(Arc::unwrap_or_clone(new)), (events, false))
            }
            _ => (watcher::Event::InitDone, (events, true)),
        })
    });
    stream::iter([watcher::Event::Init]).chain(rest)
}

fn change<K: Clone>(event: Event<K>) -> watcher::Event<K> {
    match event {
        Event::Added(new) | Event::Updated { new, .. } => watcher::Event::Apply(Arc::unwrap_or_clone(new)),
        Event::Deleted(last) => watcher::Event::Delete(Arc::unwrap_or_clone(last)),
    }
}

async fn met<K: Object>(
    informer: &Informer<K>,
    key: &Key,
    condition: impl Condition<K>,
) -> Result<Option<Arc<K>>, CacheError> {
    filled(informer).await?;
    // Listening comes before the first read, so no change falls between them. `events` would decode every object.
    let (changed, mut changes) = watch::channel(());
    let awaited = key.clone();
    let listener = informer.shared.listen(move |change| {
        if change.latest().is_some_and(|entry| *entry.key() == awaited) {
            changed.send_replace(());
        }
    });
    let _listening = listener.guard();
    let cache = Cache::<K>::new(informer.shared.clone());
    loop {
        let object = cache.get(key.namespace().unwrap_or_default(), key.name())?;
        if condition.matches_object(object.as_deref()) {
            return Ok(object);
        }
        // An informer drops its listeners when it stops.
        changes.changed().await.map_err(|_| CacheError::Stopped(informer.resource_type().clone()))?;
    }
}

impl EventFilter {
    /// Passes an update that changes the property which `predicate` hashes, or whose object lacks that property.
    pub fn from_predicate<K: Object>(predicate: impl Predicate<K> + Send + Sync + 'static) -> Self {
        Self::new(move |old: &K, new: &K| {
            predicate.hash_property(new).is_none_or(|new| predicate.hash_property(old) != Some(new))
        })
    }
}

/// A rule by which an object is ready when `condition` holds.
///
/// A condition gives no reason and knows no failure, so until it holds, those are taken from [`Readiness::of`].
pub fn ready_when<K: Object<DynamicType: 'static>>(
    condition: impl Condition<K> + Send + Sync + 'static,
) -> ReadyRule {
    ReadyRule::new(move |object: &K| {
        if condition.matches_object(Some(object)) {
            return Readiness::Ready;
        }
        match Readiness::of(object, false) {
            Readiness::Ready => Readiness::InProgress("it does not meet its condition yet".to_owned()),
            not_ready => not_ready,
        }
    })
}

/// Converts between a [`Key`] and an [`ObjectRef`], which is a key with a kind.
pub trait KeyExt {
    /// The namespace and name of `reference`.
    fn from_object_ref<K: Object>(reference: &ObjectRef<K>) -> Self;

    /// A reference to the `K` under this key. For a `DynamicObject`, see `ObjectRef::new_with`.
    fn to_object_ref<K: Kind>(&self) -> ObjectRef<K>;
}

impl KeyExt for Key {
    fn from_object_ref<K: Object>(reference: &ObjectRef<K>) -> Self {
        Self::new(reference.namespace.as_deref(), &reference.name)
    }

    fn to_object_ref<K: Kind>(&self) -> ObjectRef<K> {
        let mut reference = ObjectRef::new(self.name());
        reference.namespace = self.namespace().map(str::to_owned);
        reference
    }
}
