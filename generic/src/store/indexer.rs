//! Runs users' index functions, whatever type each takes and however it fails.

use std::{any::Any, sync::Arc};

use super::Entry;
use crate::{HandlerError, Object, error::guarded};

/// Maps an object to the values that it is found under. It must be quick. If it fails or panics, that is logged and
/// the object is left out of that index.
pub type Indexer<K> = Box<dyn Fn(&K) -> Result<Vec<String>, HandlerError> + Send + Sync>;

/// Where an object stands in one index.
pub(super) enum Placement {
    Under(Vec<String>),
    Undecodable,
}

/// The last decoded form of the object at hand, which the next indexer of the same type reuses.
pub(super) type Memo = Option<Arc<dyn Any + Send + Sync>>;

type Place = dyn Fn(&Entry, &mut Memo) -> Placement + Send + Sync;

pub(super) struct NamedIndexer {
    pub name: Arc<str>,
    place: Box<Place>,
}

impl NamedIndexer {
    pub fn new<K: Object>(name: &str, indexer: Indexer<K>) -> Self {
        let index: Arc<str> = name.into();
        let place = move |entry: &Entry, memo: &mut Memo| {
            let remembered = memo.take().and_then(|object| object.downcast().ok());
            let Ok(object) = remembered.map_or_else(|| entry.decode::<K>(), Ok) else {
                return Placement::Undecodable;
            };
            *memo = Some(object.clone());
            Placement::Under(guarded(|| indexer(&object)).unwrap_or_else(|error| {
                let key = entry.key();
                crate::report::report!(WARN, format_args!("index {index}, {key}: {error}"), { %index, %key, %error, }, "the indexer failed, so the object is left out of its index");
                Vec::new()
            }))
        };
        Self { name: name.into(), place: Box::new(place) }
    }

    pub fn place(&self, entry: &Entry, memo: &mut Memo) -> Placement {
        (self.place)(entry, memo)
    }
}
