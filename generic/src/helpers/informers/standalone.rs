//! An informer that shares nothing.

use std::{future::Future, ops::Deref, time::Duration};

use kube::api::{DynamicObject, PartialObjectMeta};

use super::SharedInformerFactory;
use crate::{Indexer, Informer, Kind};

/// An [`Informer`] with a watch and a cache of its own, which stop when it is dropped.
///
/// For a namespaced kind it has an index called `namespace`.
#[derive(Debug)]
pub struct StandaloneInformer<K> {
    informer: Informer<K>,
    factory: SharedInformerFactory,
}

impl<K: Kind> StandaloneInformer<K> {
    /// Takes what [`SharedInformerFactory::new`] takes, and makes no request yet.
    pub fn new(client: kube::Client, resync: impl Into<Option<Duration>>) -> Self {
        let factory = SharedInformerFactory::new(client, resync);
        let informer = factory.for_kind::<K>().informer();
        if informer.resource_type().is_namespaced() {
            let by_namespace: Indexer<PartialObjectMeta<DynamicObject>> =
                Box::new(|object| Ok(object.metadata.namespace.iter().cloned().collect()));
            informer.shared.store.add_indexer("namespace", by_namespace);
        }
        Self { informer, factory }
    }

    /// Starts to list and watch, and returns at once.
    pub async fn start(&self) {
        self.factory.start().await;
    }

    /// Lists and watches until `stop` ends.
    pub async fn run(&self, stop: impl Future<Output = ()>) {
        self.factory.run(stop).await;
    }
}

impl<K> Deref for StandaloneInformer<K> {
    type Target = Informer<K>;

    fn deref(&self) -> &Informer<K> {
        &self.informer
    }
}
