//! [`Entry`], one version of one cached object. Its *tags* are its labels and its owners' UIDs, which selectors can
//! test without decoding the JSON.

use std::{
    any::Any,
    borrow::Borrow,
    cmp::Ordering,
    hash::BuildHasher,
    num::NonZeroI64,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use kube::core::ObjectMeta;
use parking_lot::Mutex;
use remuda_rest::{__private::without_managed_fields, DecodeError, Key};
use serde::de::DeserializeOwned;

use super::body::Body;
use crate::{
    Selector,
    support::{Head, MetadataOf, OWNER_TAG},
};

/// An object is kept decoded after this many reads between two sweeps. So one or two scans of a cache keep nothing
/// decoded.
pub(super) const READS_TO_PIN: u8 = 3;

/// The keys or the values of most objects' tags take fewer bytes than this.
const USUAL_TAGS: usize = 512;

/// An immutable object: its JSON, plus the metadata that keys, selectors and owner lookups need.
pub(crate) struct Entry {
    key: Key,
    /// The UID, the resourceVersion, then the value of each tag, each ended by a NUL.
    packed_fields: Box<str>,
    tag_keys: Arc<TagKeys>,
    generation: Option<NonZeroI64>,
    deleting: bool,
    shows_managed_fields: bool,
    orphaning: AtomicBool,
    pub(super) body: Body,
    read_stats: Mutex<ReadStats>,
}

#[derive(Default)]
struct ReadStats {
    reads: u8,
    /// The period between sweeps that `reads` belongs to.
    period: u16,
    decoded: Option<Box<Decoded>>,
}

/// A list with one link for each Rust type that the object is read as, which is nearly always one.
struct Decoded {
    object: Arc<dyn Any + Send + Sync>,
    next: Option<Box<Decoded>>,
}

impl ReadStats {
    fn find<K: Send + Sync + 'static>(&self) -> Option<Arc<K>> {
        let mut links = std::iter::successors(self.decoded.as_deref(), |link| link.next.as_deref());
        links.find_map(|link| link.object.clone().downcast().ok())
    }
}

impl Entry {
    pub(super) fn new(
        head: &Head<'_>,
        body: Body,
        shared: &SharedTagKeys,
        shows_managed_fields: bool,
    ) -> Self {
        let owners = head.metadata.owner_references.iter().flatten().map(|owner| (OWNER_TAG, &*owner.uid.0));
        let tags =
            head.labels().chain(owners).filter(|(key, value)| !key.contains('\0') && !value.contains('\0'));
        let mut keys = String::with_capacity(USUAL_TAGS);
        let mut packed_fields = String::with_capacity(USUAL_TAGS);
        packed_fields.extend([head.uid(), "\0", head.version(), "\0"]);
        for (key, value) in tags {
            keys.extend([key, "\0"]);
            packed_fields.extend([value, "\0"]);
        }
        let deleting = head.metadata.deletion_timestamp.is_some();
        Self {
            key: head.key(),
            packed_fields: packed_fields.as_str().into(),
            tag_keys: shared.get(&keys),
            generation: head.metadata.generation.and_then(NonZeroI64::new),
            deleting,
            shows_managed_fields,
            orphaning: AtomicBool::new(deleting && head.finalizers().any(|name| name == "orphan")),
            body,
            read_stats: Mutex::default(),
        }
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn uid(&self) -> &str {
        parts(&self.packed_fields).next().unwrap_or_default()
    }

    pub fn version(&self) -> &str {
        parts(&self.packed_fields).nth(1).unwrap_or_default()
    }

    pub fn generation(&self) -> Option<i64> {
        self.generation.map(NonZeroI64::get)
    }

    pub fn is_deleting(&self) -> bool {
        self.deleting
    }

    /// The labels, and each owner's UID under [`OWNER_TAG`].
    pub fn tags(&self) -> impl Iterator<Item = (&str, &str)> {
        parts(&self.tag_keys.0).zip(parts(&self.packed_fields).skip(2))
    }

    /// The values of a tag: at most one for a label.
    pub fn tag(&self, key: &str) -> impl Iterator<Item = &str> {
        self.tags().filter(move |(found, _)| *found == key).map(|(_, value)| value)
    }

    pub fn is_selected(&self, namespace: Option<&str>, selector: &Selector) -> bool {
        namespace.is_none_or(|namespace| self.key.namespace() == Some(namespace))
            && selector.0.iter().all(|wanted| match &*wanted.key {
                OWNER_TAG => self.tag(OWNER_TAG).any(|uid| wanted.test.passes(Some(uid))),
                label => wanted.test.passes(self.tag(label).next()),
            })
    }

    /// Whether this object was ever seen with the `orphan` finalizer, which the garbage collector soon removes.
    pub fn is_orphaning(&self) -> bool {
        self.orphaning.load(Relaxed)
    }

    pub(super) fn succeed(&self, earlier: &Self) {
        self.orphaning.fetch_or(earlier.is_orphaning(), Relaxed);
    }

    pub fn with_json<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        self.body.read(read)
    }

    /// Lends the JSON that users' objects are decoded from.
    pub fn with_shown_json<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        self.with_json(|json| match self.shows_managed_fields {
            true => read(json),
            false => read(&without_managed_fields(json)),
        })
    }

    /// Decodes only the metadata, for a user.
    pub fn metadata(&self) -> Result<ObjectMeta, DecodeError> {
        self.with_shown_json(metadata_of)
    }

    /// The metadata without `managedFields`.
    pub fn bare_metadata(&self) -> Result<ObjectMeta, DecodeError> {
        self.with_json(|json| metadata_of(&without_managed_fields(json)))
    }

    /// Decodes for a single use, which does not count toward keeping the object decoded.
    pub fn decode<K: DeserializeOwned + Send + Sync + 'static>(&self) -> Result<Arc<K>, DecodeError> {
        let kept = self.read_stats.lock().find();
        kept.map_or_else(|| self.with_shown_json(remuda_rest::decode_object).map(Arc::new), Ok)
    }

    /// Decodes for a reader in `period`. `pinned` is called if the object is from now on kept decoded.
    pub(super) fn read<K: DeserializeOwned + Send + Sync + 'static>(
        &self,
        period: u16,
        pinned: impl FnOnce(),
    ) -> Result<Arc<K>, DecodeError> {
        {
            let mut read_stats = self.read_stats.lock();
            read_stats.reads =
                if read_stats.period == period { read_stats.reads.saturating_add(1) } else { 1 };
            read_stats.period = period;
            if let Some(kept) = read_stats.find() {
                return Ok(kept);
            }
        }
        let object: Arc<K> = Arc::new(self.with_shown_json(remuda_rest::decode_object)?);
        let mut read_stats = self.read_stats.lock();
        if read_stats.reads >= READS_TO_PIN && read_stats.find::<K>().is_none() {
            let next = read_stats.decoded.take();
            let first = next.is_none();
            read_stats.decoded = Some(Box::new(Decoded { object: object.clone(), next }));
            drop(read_stats);
            first.then(pinned);
        }
        Ok(object)
    }

    /// Lets the decoded form go unless it was read in `period` or since. Tells whether it is still kept.
    pub(super) fn expire_decoded(&self, period: u16) -> bool {
        let mut read_stats = self.read_stats.lock();
        if read_stats.period.wrapping_sub(period) > 1 {
            read_stats.decoded = None;
        }
        read_stats.decoded.is_some()
    }
}

fn parts(text: &str) -> impl Iterator<Item = &str> {
    text.split_terminator('\0')
}

fn metadata_of(json: &[u8]) -> Result<ObjectMeta, DecodeError> {
    remuda_rest::decode_object::<MetadataOf<_>>(json).map(|partial| partial.metadata)
}

/// An entry that compares as the text of its key.
#[derive(Clone)]
pub(super) struct ByKey(pub Arc<Entry>);

impl Borrow<str> for ByKey {
    fn borrow(&self) -> &str {
        self.0.key.as_str()
    }
}

impl Ord for ByKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.key.as_str().cmp(other.0.key.as_str())
    }
}

impl PartialOrd for ByKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByKey {}

/// Each key is ended by a NUL.
struct TagKeys(Box<str>);

/// Saves memory on label keys. Most objects of a kind have the same label keys, so they share one copy of the list.
#[derive(Default)]
pub(super) struct SharedTagKeys {
    /// No other lock is taken under it.
    known: Mutex<HashTable<Arc<TagKeys>>>,
    hasher: RandomState,
}

impl SharedTagKeys {
    fn get(&self, keys: &str) -> Arc<TagKeys> {
        let hash = |keys: &str| self.hasher.hash_one(keys);
        let mut known = self.known.lock();
        let slot = known.entry(hash(keys), |known| *known.0 == *keys, |known| hash(&known.0));
        slot.or_insert_with(|| Arc::new(TagKeys(keys.into()))).get().clone()
    }

    /// Forgets those that no object has.
    pub fn sweep(&self) {
        let mut known = self.known.lock();
        known.retain(|keys| Arc::strong_count(keys) > 1);
        let room = 2 * known.len();
        known.shrink_to(room, |known| self.hasher.hash_one(&*known.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_shared_for_as_long_as_they_are_held() {
        let shared = SharedTagKeys::default();
        let held = shared.get("a\0");
        (0..100).for_each(|number| drop(shared.get(&format!("{number}\0"))));
        shared.sweep();
        assert_eq!(shared.known.lock().len(), 1);
        assert!(Arc::ptr_eq(&held, &shared.get("a\0")));
    }
}
