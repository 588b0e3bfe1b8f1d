//! Puts the result of our own write into a cache before the write returns, so that a handler never reads older data.
//!
//! The server's response nearly always has the new object. If it does not, the object is read once more. If
//! resourceVersions are not numbers, and so cannot be ordered, the write waits for the watch or for a new list.

use std::{borrow::Cow, collections::HashMap, time::Duration};

use kube::core::Status;
use remuda_rest::{
    __private::{Write, WriteKind},
    Key, RawObject, Representation, ResourceType,
};
use serde::Deserialize;
use tokio::time::timeout;

use super::SharedInformer;
use crate::{
    cache::{KindSettings, Partition, ReflectorEvent, Run, VersionId, version_number},
    support::{Head, metadata_only},
};

/// How long a write whose resourceVersion is not a number waits for the watch, before it asks for a list.
const WATCH_WAIT: Duration = Duration::from_millis(500);

/// What a write did.
pub(crate) enum WriteEffect<'a> {
    Saved(Box<Head<'a>>, &'a [u8]),
    /// The object with this UID no longer exists.
    Gone(Key, String),
    /// The response does not show what became of these objects, which are all in one namespace.
    Unknown(Vec<Key>),
}

impl<'a> WriteEffect<'a> {
    /// Reads the server's answer, and tells the present run what it wrote.
    pub fn of(write: &Write<'a>) -> Option<Self> {
        let resource = write.resource;
        let json = write.answer.as_bytes();
        let effect = match (write.kind, Head::parse(json)) {
            (WriteKind::DeleteCollection, _) => Self::of_delete_collection(write.answer),
            (WriteKind::Subresource(key), _) | (WriteKind::Delete(key), Err(_)) => {
                Self::Unknown(vec![key.clone()])
            }
            (WriteKind::Delete(key), Ok(head)) if head.uid().is_empty() => {
                match write.answer.decode::<Status>().ok().and_then(|status| status.details) {
                    Some(details) if !details.uid.is_empty() => Self::Gone(key.clone(), details.uid),
                    _ => Self::Unknown(vec![key.clone()]),
                }
            }
            (WriteKind::Delete(key), Ok(head)) if head.metadata.deletion_timestamp.is_none() => {
                Self::Gone(key.clone(), head.uid().to_owned())
            }
            (_, Ok(head)) => Self::returned(resource, head, json),
            (_, Err(_)) => return None,
        };
        let status = matches!(write.kind, WriteKind::Status);
        match &effect {
            Self::Saved(head, _) => Run::note_write(resource, &head.key(), [VersionId::of(head)], status),
            Self::Gone(key, uid) => Run::note_write(resource, key, [VersionId::new(uid, None)], status),
            Self::Unknown(keys) => keys.iter().for_each(|key| Run::note_write(resource, key, [], status)),
        }
        Some(effect)
    }

    /// Reads a response that has an object. The server also returns an object that it has just deleted, when its last
    /// finalizer was removed.
    fn returned(resource: &ResourceType, head: Head<'a>, json: &'a [u8]) -> Self {
        let grace = head.metadata.deletion_grace_period_seconds;
        if head.metadata.deletion_timestamp.is_none() || head.finalizers().next().is_some() || grace > Some(0)
        {
            Self::Saved(Box::new(head), json)
        } else if grace == Some(0) && !resource.is_core("Namespace") {
            Self::Gone(head.key(), head.uid().to_owned())
        } else {
            Self::Unknown(vec![head.key()])
        }
    }

    /// The answer lists the objects as they were before, which does not show what became of each.
    fn of_delete_collection(answer: &RawObject) -> Self {
        #[derive(Deserialize)]
        struct List<'a> {
            #[serde(borrow)]
            items: Option<Vec<Head<'a>>>,
        }
        let items = answer.decode::<List<'_>>().ok().and_then(|list| list.items).unwrap_or_default();
        Self::Unknown(items.iter().map(Head::key).collect())
    }
}

impl SharedInformer {
    /// Makes the cache show a write. `written` is the kind that was written, which may be another API version of this
    /// one.
    pub(crate) async fn show_write(&self, written: &ResourceType, effect: &WriteEffect<'_>) {
        self.store_write(written, effect).await;
        // Listeners must see the change while the write is in flight, so that they can recognize it as our own.
        self.store.delivered().await;
    }

    async fn store_write(&self, written: &ResourceType, effect: &WriteEffect<'_>) {
        let keys = match effect {
            WriteEffect::Saved(head, _) => &vec![head.key()],
            WriteEffect::Gone(key, _) => &vec![key.clone()],
            WriteEffect::Unknown(keys) => keys,
        };
        let Some(key) = keys.first() else { return };
        let Some(partition) = &self.store.partition_of(key.namespace()) else { return };
        let is_shown = match effect {
            WriteEffect::Saved(head, json) => match version_number(head.version()) {
                Some(version) => {
                    let is_reached = self.store.versions().has_reached(partition, version);
                    is_reached || (*written == self.resource && self.take(partition, version, head, json))
                }
                None if self.await_event(key, head.version()).await => true,
                None => return self.list_again(partition).await,
            },
            WriteEffect::Gone(_, uid) => self.store.record_delete(partition, key, uid),
            WriteEffect::Unknown(_) => false,
        };
        if !is_shown {
            self.read_again(partition, keys).await;
        }
    }

    /// Stores a written object. False if only the server can tell whether the object matches the cache's selectors.
    fn take(&self, partition: &Partition, version: u64, head: &Head<'_>, json: &[u8]) -> bool {
        let KindSettings { labels, fields, .. } = &self.settings;
        let label = |wanted: &str| head.labels().find(|(key, _)| *key == wanted).map(|(_, value)| value);
        let selected = match labels.matches_with(label) {
            true if !fields.selects_everything() => {
                serde_json::from_slice(json).ok().and_then(|object| fields.matches(&object))
            }
            selected => Some(selected),
        };
        let json = match self.representation {
            Representation::Whole => Some(Cow::from(json.trim_ascii())),
            Representation::Metadata => metadata_only(json).ok().map(Cow::from),
        };
        let Some((selected, json)) = selected.zip(json) else { return false };
        self.store.record_write(partition, &head.key(), version, selected.then_some((head, &json)));
        true
    }

    async fn await_event(&self, key: &Key, version: &str) -> bool {
        let shown =
            self.observed_until(|| self.store.get(key).is_some_and(|entry| entry.version() == version));
        timeout(WATCH_WAIT, shown).await.is_ok()
    }

    /// Lists the objects with the cache's selectors. A list gives both their state and the resourceVersion at which it
    /// holds.
    async fn read_again(&self, partition: &Partition, keys: &[Key]) {
        let mut query = self.settings.query(keys.first().and_then(Key::namespace));
        if let [only] = keys {
            query.fields = query.fields.named(only.name());
        }
        let none_found = || keys.iter().map(|key| (key.clone(), None)).collect::<HashMap<_, _>>();
        let listed = query.pages(self.rest(), self.settings.page_size, none_found, |found, head, json| {
            found.entry(head.key()).and_modify(|found| *found = Some(json.to_vec()));
        });
        let (found, version) = match listed.await.map(|(found, version)| (found, version_number(&version))) {
            Ok((found, Some(version))) => (found, version),
            Ok((_, None)) => return self.list_again(partition).await,
            Err(error) => {
                return tracing::warn!(%error, "cannot read an object back after writing it, so the cache shows the write only when the watch delivers it");
            }
        };
        for (key, json) in found {
            let head = json.as_deref().and_then(|json| Head::parse(json).ok());
            let stamp = match &head {
                Some(head) => Some(VersionId::of(head)),
                None => self.store.get(&key).map(|gone| VersionId::new(gone.uid(), None)),
            };
            Run::note_write(&self.resource, &key, stamp, false);
            self.store.record_write(partition, &key, version, head.as_ref().zip(json.as_deref()));
        }
    }

    /// Waits for a list that begins now, unless the cache is failing anyway.
    async fn list_again(&self, partition: &Partition) {
        let asked = self.store.versions().now();
        self.tell_reflector(partition, ReflectorEvent::RelistRequested);
        let listed = self.wait_until(|informer| {
            let is_listed = informer.store.versions().has_listed_since(partition, asked);
            is_listed
                || informer.is_stopped()
                || !informer.store.has_partition(partition)
                || informer.health.borrow().contains_key(partition)
        });
        if timeout(self.rest().timeout(), listed).await.is_err() {
            tracing::warn!(resource = %self.resource, "the cache does not show our own write yet, because listing is slow");
        }
    }
}
