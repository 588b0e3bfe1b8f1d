//! Whether an informer can answer a read, and whether it counts as ready. The two differ: a filled cache answers reads
//! through an outage, although it is not ready. *Filled* means listed at least once, and *ready* means filled and watching.

use std::{sync::atomic::Ordering, time::Duration};

use super::{NamespaceState, Purpose, SharedInformer};
use crate::{
    CacheError, ClientError,
    cache::{Partition, Run},
};

impl SharedInformer {
    /// Sets or clears the failure of a partition, and returns whether it had one. A partition that has left gets none.
    pub(super) fn set_failure(&self, partition: &Partition, failure: Option<ClientError>) -> bool {
        let mut failed = false;
        self.health.send_if_modified(|failures| {
            let failure = failure.filter(|_| self.store.has_partition(partition));
            let failing = failure.is_some();
            failed = failures.remove(partition).is_some();
            failures.extend(failure.map(|failure| (partition.clone(), failure)));
            self.unserved.store(failures.values().any(ClientError::is_not_served), Ordering::Release);
            failed || failing
        });
        failed
    }

    pub(super) fn failure_of(&self, partition: &Partition) -> Option<ClientError> {
        self.health.borrow().get(partition).cloned()
    }

    pub fn is_unserved(&self) -> bool {
        self.unserved.load(Ordering::Acquire)
    }

    /// Whether the server does not serve the kind, and no reader needs it to.
    pub fn is_optional_and_absent(&self) -> bool {
        self.usage().is_optional() && self.is_unserved()
    }

    /// Whether reads of all namespaces can be answered. A filled cache answers through an outage, with the last that it
    /// knew.
    pub fn readable(&self) -> Result<(), CacheError> {
        self.readable_if(self.store.is_filled())
    }

    /// Whether a cache with one watch for each namespace can answer for at least its readable namespaces.
    pub fn readable_in_part(&self) -> Result<(), CacheError> {
        self.readable_if(self.store.knows_its_partitions())
    }

    fn readable_if(&self, has_data: bool) -> Result<(), CacheError> {
        // A cache that still holds objects of a kind that is no longer served has probably missed their deletion.
        let is_stale = self.is_stopped() || self.is_unserved() && self.store.len() > 0;
        if has_data && !is_stale { Ok(()) } else { self.strict_readiness() }
    }

    /// Whether the cache is filled and watching, as the process's readiness probe sees it.
    pub fn readiness(&self) -> Result<(), CacheError> {
        if !self.store.has_dynamic_namespaces() || self.is_stopped() {
            return self.strict_readiness();
        }
        self.scope_readiness()?;
        // Readiness fails only if every namespace fails, because tenants control their own roles.
        let failures = self.health.borrow();
        let fault = failures.values().find(|failure| !failure.is_forbidden());
        if let Some(cause) = fault.filter(|_| failures.len() >= self.store.partition_count()) {
            return Err(CacheError::Failing { resource: self.resource.clone(), cause: cause.clone() });
        }
        if self.scope.is_open() { Ok(()) } else { Err(self.not_filled()) }
    }

    /// Whether the cache is filled and watching in each of its namespaces.
    fn strict_readiness(&self) -> Result<(), CacheError> {
        let resource = self.resource.clone();
        if self.is_stopped() {
            return Err(CacheError::Stopped(resource));
        }
        if !self.store.knows_its_partitions() {
            self.scope_readiness()?;
        }
        if !self.store.has_dynamic_namespaces() && self.store.partition_count() == 0 {
            return Err(CacheError::NoNamespaces(resource));
        }
        if let Some(cause) = self.health.borrow().values().next() {
            return Err(CacheError::Failing { resource, cause: cause.clone() });
        }
        if self.store.is_filled() { Ok(()) } else { Err(self.not_filled()) }
    }

    fn not_filled(&self) -> CacheError {
        CacheError::NotFilled { resource: self.resource.clone(), started: self.context.caches.is_running() }
    }

    /// How long the first list has made no progress.
    pub fn stalled_for(&self) -> Duration {
        self.progress.lock().elapsed()
    }

    /// Waits until `reached` is true. It is checked again after each list, failure and recovery.
    pub async fn wait_until(&self, reached: impl Fn(&Self) -> bool) {
        let mut health = self.health.subscribe();
        while !reached(self) && health.changed().await.is_ok() {}
    }

    /// Waits until the cache is filled and watching, or has stopped.
    pub async fn wait_for_first_lists(&self) {
        self.wait_until(|informer| {
            let is_ready = || informer.readiness().is_ok() && informer.scope.is_settled();
            informer.is_stopped() || informer.is_optional_and_absent() || is_ready()
        })
        .await;
    }

    /// Calls `read`, and returns its result if `namespace` was readable for the whole call.
    pub fn read_in<T>(&self, namespace: &str, read: impl FnOnce() -> T) -> Result<T, CacheError> {
        self.readable_in_part()?;
        let partition = self.store.partition_of(Some(namespace));
        if let Some(partition) = partition.as_ref().filter(|partition| self.store.is_readable(partition)) {
            let answer = read();
            if self.store.has_partition(partition) {
                return Ok(answer);
            }
        }
        let resource = self.resource.clone();
        let failure = partition.and_then(|partition| self.failure_of(&partition));
        Err(match (self.namespace_state(namespace), failure) {
            (NamespaceState::Outside, _)
                if Run::is_in_departed_namespace(namespace) || self.has_left_in_this_run(namespace) =>
            {
                CacheError::LeftScope { resource, namespace: namespace.into() }
            }
            (NamespaceState::Outside, _) => CacheError::NotWatched { resource, namespace: namespace.into() },
            (_, Some(cause)) => CacheError::Failing { resource, cause },
            (_, None) => self.not_filled(),
        })
    }

    /// Whether handlers may start. The keys of an unreadable namespace still wait.
    pub fn is_open(&self) -> bool {
        let has_readable = || self.store.unreadable_count() < self.store.partition_count();
        self.store.is_filled()
            || self.scope.is_open() && (self.store.has_dynamic_namespaces() || has_readable())
    }

    /// Whether the partition cannot be read, and its first list is not awaited either.
    pub fn is_unavailable(&self, partition: &Partition) -> bool {
        !self.store.is_readable(partition) && !self.scope.is_loading(partition)
    }

    /// Whether a failure of this informer makes the process unready.
    pub fn counts_for_readiness(&self) -> bool {
        self.usage().purpose != Purpose::Optimization && !self.is_optional_and_absent()
    }

    /// Whether the first list is under way, and has not failed.
    pub fn is_filling(&self) -> bool {
        matches!(self.readiness(), Err(CacheError::NotFilled { .. }))
    }
}
