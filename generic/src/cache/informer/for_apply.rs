//! The store as apply reads it. These reads subscribe nobody: a generating handler follows its children by itself.

use std::{any::Any, sync::Arc};

use remuda_apply::{__private::SearchScope, CacheFailure, CachedObject, HASH_LABEL, ObjectCache};
use remuda_rest::{Key, RawObject, Representation, ResourceType};

use super::{SharedInformer, view::NamespacesView};
use crate::{
    Selector,
    cache::{Entry, NamespaceScope},
    support::Test,
};

/// The informer behind a cache, if it is one of ours.
pub(crate) fn informer_of(cache: &Arc<dyn ObjectCache>) -> Option<Arc<SharedInformer>> {
    (cache.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// What the store holds of a set, whether or not it can be read.
pub(super) fn members_in(
    informer: &SharedInformer,
    namespace: Option<&str>,
    hash: &str,
) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
    let members = informer.store.select(namespace, &Selector::everything().equal(HASH_LABEL, hash)?);
    Ok(members.into_iter().map(|entry| entry as _).collect())
}

impl ObjectCache for SharedInformer {
    fn resource_type(&self) -> &ResourceType {
        &self.resource
    }

    fn namespaces(&self) -> Option<&[String]> {
        match &self.settings.namespaces {
            NamespaceScope::All => None,
            NamespaceScope::Fixed(namespaces) => Some(namespaces),
            // Only a view can promise any.
            NamespaceScope::Listed(_) | NamespaceScope::Labelled(_) => Some(&[]),
        }
    }

    fn view(self: Arc<Self>, reach: &dyn Fn() -> SearchScope) -> Option<Arc<dyn ObjectCache>> {
        Some(Arc::new(NamespacesView::of(self, reach)?))
    }

    fn is_complete(&self) -> bool {
        // Every member has the hash label, so a cache that asks only for that hides none.
        let keeps_members = self
            .settings
            .labels
            .0
            .iter()
            .all(|wanted| wanted.key == HASH_LABEL && wanted.test == Test::Exists);
        keeps_members
            && self.settings.fields.selects_everything()
            && self.representation == Representation::Whole
    }

    fn label_selector(&self) -> Option<&kube::core::Selector> {
        self.only_selector.as_ref()
    }

    fn is_served(&self) -> bool {
        !self.is_unserved()
    }

    fn other_owner_versions(&self, owner: &kube::core::GroupVersionKind) -> Option<Vec<String>> {
        self.store.owner_kinds.other_versions(owner)
    }

    fn members(&self, hash: &str) -> Result<Vec<Arc<dyn CachedObject>>, CacheFailure> {
        self.readable()?;
        members_in(self, None, hash)
    }

    fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>, CacheFailure> {
        let entry = match key.namespace().filter(|_| self.store.may_be_partly_filled()) {
            Some(namespace) => self.read_in(namespace, || self.store.get(key))?,
            None => self.readable().map(|()| self.store.get(key))?,
        };
        Ok(entry.map(|entry| entry as _))
    }
}

impl CachedObject for Entry {
    fn key(&self) -> &Key {
        self.key()
    }

    fn uid(&self) -> &str {
        self.uid()
    }

    fn resource_version(&self) -> &str {
        self.version()
    }

    fn json(&self) -> Result<RawObject, CacheFailure> {
        Ok(self.with_json(<[u8]>::to_vec).into())
    }
}
