//! The settings of a factory and of each kind in it, and how a kind's settings fall back to the defaults.

mod filter;
mod namespaces;

use std::{collections::HashMap, time::Duration};

pub use filter::EventFilter;
use kube::core::GroupVersionKind;
pub(crate) use namespaces::NamespaceScope;
pub use namespaces::Namespaces;
use remuda_rest::{Representation, ResourceType};

use crate::{
    Backoff, FieldSelector, Selector,
    run::TestClock,
    support::{Metrics, Query},
};

/// Settings of a cache and its controller. What a kind leaves unset comes from the factory's defaults.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct KindOptions {
    namespaces: Option<NamespaceScope>,
    labels: Option<Selector>,
    fields: Option<FieldSelector>,
    workers: Option<usize>,
    resync: Option<Option<Duration>>,
    backoff: Option<Backoff>,
    filter: Option<EventFilter>,
    handler_timeout: Option<Option<Duration>>,
    page_size: Option<u32>,
    managed_fields: Option<bool>,
}

impl KindOptions {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Watches only this namespace. Cluster-scoped kinds ignore it.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        self.namespaces([namespace])
    }

    /// Watches only these namespaces, each with a watch of its own, so that a Role in each is enough.
    pub fn namespaces(self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { namespaces: Some(NamespaceScope::fixed(namespaces)), ..self }
    }

    /// Watches the namespaces that have these labels, as they come and go. It needs permission to list and watch
    /// Namespaces. Cluster-scoped kinds ignore it.
    ///
    /// Leaving is not deletion: no handler runs for it. A namespace that is being deleted stays until it is gone. One that
    /// is forbidden or slow holds up neither the others nor readiness.
    pub fn namespace_labels(self, selector: Selector) -> Self {
        Self { namespaces: Some(NamespaceScope::Labelled(selector)), ..self }
    }

    /// Like [`namespace_labels`](Self::namespace_labels), for a list that the program changes.
    #[doc(alias = "changeNamespaces")]
    pub fn namespace_list(self, list: &Namespaces) -> Self {
        Self { namespaces: Some(NamespaceScope::Listed(list.clone())), ..self }
    }

    /// Watches every namespace, which is the default.
    pub fn all_namespaces(self) -> Self {
        Self { namespaces: Some(NamespaceScope::All), ..self }
    }

    /// Caches only the objects with these labels.
    pub fn labels(self, selector: Selector) -> Self {
        Self { labels: Some(selector), ..self }
    }

    /// Caches only the objects with these fields.
    pub fn fields(self, selector: FieldSelector) -> Self {
        Self { fields: Some(selector), ..self }
    }

    /// Runs this many keys at once, not counting those that are [stuck](Timeouts::stuck). The default, also for 0, is 5.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers).filter(|workers| *workers > 0), ..self }
    }

    /// Runs every key this often, from the cache, with up to a tenth added at random. The default is 10 h, the least is
    /// 100 ms, and `None` or zero is never.
    #[doc(alias = "SyncOnlyChangedObjects")]
    pub fn resync(self, period: impl Into<Option<Duration>>) -> Self {
        let period = period.into().filter(|period| !period.is_zero());
        Self { resync: Some(period.map(|period| period.max(Duration::from_millis(100)))), ..self }
    }

    /// How long a failed key waits.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    /// Which updates of an object run its key.
    pub fn filter(self, filter: EventFilter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Cancels a handler that takes longer, and counts that as a failure. By default there is no deadline.
    pub fn handler_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { handler_timeout: Some(timeout.into()), ..self }
    }

    /// Lists this many objects with each request. The default, also for 0, is 500.
    pub fn page_size(self, objects: u32) -> Self {
        Self { page_size: Some(objects).filter(|objects| *objects > 0), ..self }
    }

    /// Leaves `metadata.managedFields` out of the objects that the cache and the handlers give, so that they are quicker to
    /// decode. The cache still holds them for apply, and an update leaves the server's as they are.
    #[doc(alias = "TransformStripManagedFields")]
    pub fn without_managed_fields(self) -> Self {
        Self { managed_fields: Some(false), ..self }
    }

    /// Gives objects with their `managedFields`, which is the default.
    pub fn with_managed_fields(self) -> Self {
        Self { managed_fields: Some(true), ..self }
    }
}

/// The bounds on waiting.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Timeouts {
    /// How long a request may take with its retries, and how long a list may go silent. 30 s.
    pub request: Duration,
    /// The longest life of a watch request. One that outlives it by a fifth, or by 2 s if that is more, has lost its
    /// connection. 30 min.
    pub watch: Duration,
    /// How long a watch may bring nothing before it is opened again, unless pings show that the server is merely quiet.
    /// Keep it above the minute between the server's bookmarks. 75 s.
    pub silence: Duration,
    /// The longest wait between attempts to list or watch. 15 s.
    pub reconnect: Duration,
    /// How long a first list may stand still before it is reported, and handlers start without it. 5 s.
    pub startup: Duration,
    /// How often a run that has not returned is reported. From the first time it no longer counts against the
    /// workers, for up to 100 runs of each kind. 60 s.
    pub stuck: Duration,
    /// How long running handlers get at shutdown. 25 s, to fit a pod's default of 30 s.
    pub shutdown: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [request, watch, silence, reconnect, startup, stuck, shutdown] =
            [30, 1800, 75, 15, 5, 60, 25].map(Duration::from_secs);
        Self { request, watch, silence, reconnect, startup, stuck, shutdown }
    }
}

impl Timeouts {
    /// The lifetime of a watch that no ping covers. It stays under a minute, since gateways often cut a connection that
    /// is idle for that long.
    pub(crate) fn brief_watch(&self) -> Duration {
        self.watch.min(self.silence).min(Duration::from_secs(50))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub defaults: KindOptions,
    pub kinds: HashMap<OptionsKey, KindOptions>,
    pub timeouts: Timeouts,
    /// The metrics to use, if the factory shares another factory's.
    pub metrics: Option<Metrics>,
    /// The factory reaches no cluster, and only serves to derive permissions and manifests.
    pub offline: bool,
    /// The factory changes nothing, and only serves a preview.
    pub is_preview: bool,
    pub clock: Option<TestClock>,
}

/// What one [`KindOptions`] is for: all versions of a kind, either as whole objects or as metadata.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct OptionsKey {
    group: String,
    kind: String,
    metadata_only: bool,
}

impl OptionsKey {
    pub fn new(gvk: GroupVersionKind, representation: Representation) -> Self {
        Self { group: gvk.group, kind: gvk.kind, metadata_only: representation == Representation::Metadata }
    }
}

/// What one cache holds, and its [`KindOptions`] with all the defaults filled in.
pub(crate) struct KindSettings {
    pub resource: ResourceType,
    pub representation: Representation,
    pub namespaces: NamespaceScope,
    pub labels: Selector,
    pub fields: FieldSelector,
    pub workers: usize,
    pub resync: Option<Duration>,
    pub backoff: Backoff,
    pub filter: Option<EventFilter>,
    pub handler_timeout: Option<Duration>,
    pub page_size: u32,
    pub managed_fields: bool,
}

impl KindSettings {
    /// The same settings, with `labels` in place of both of the program's selectors.
    pub fn selecting(self, labels: Selector) -> Self {
        Self { labels, fields: FieldSelector::everything(), ..self }
    }

    /// The list or watch request for one namespace, or for all.
    pub fn query(&self, namespace: Option<&str>) -> Query {
        let (labels, fields) = (self.labels.clone(), self.fields.clone());
        Query {
            labels,
            fields,
            representation: self.representation,
            ..Query::metadata(&self.resource, namespace)
        }
    }

    /// Whether objects can leave the cache without being deleted.
    pub fn is_filtered(&self) -> bool {
        !(self.labels.selects_everything() && self.fields.selects_everything())
    }
}

impl Options {
    /// The namespaces of every kind that has none of its own.
    pub fn default_scope(&self) -> NamespaceScope {
        self.defaults.namespaces.clone().unwrap_or_default()
    }

    /// The settings of a kind's whole objects.
    pub fn settings_for(&self, resource: &ResourceType) -> KindSettings {
        self.cache_settings(resource, Representation::Whole)
    }

    /// The options that were set for just this cache.
    pub fn own(&self, resource: &ResourceType, representation: Representation) -> Option<&KindOptions> {
        self.kinds.get(&OptionsKey::new(resource.gvk(), representation))
    }

    pub fn cache_settings(&self, resource: &ResourceType, representation: Representation) -> KindSettings {
        let own = self.own(resource, representation).cloned().unwrap_or_default();
        let defaults = self.defaults.clone();
        let namespaces = own.namespaces.or(defaults.namespaces).filter(|_| resource.is_namespaced());
        KindSettings {
            resource: resource.clone(),
            representation,
            namespaces: namespaces.unwrap_or_default(),
            labels: own.labels.or(defaults.labels).unwrap_or_default(),
            fields: own.fields.or(defaults.fields).unwrap_or_default(),
            workers: own.workers.or(defaults.workers).unwrap_or(5),
            resync: own.resync.or(defaults.resync).unwrap_or(Some(Duration::from_secs(10 * 3600))),
            backoff: own.backoff.or(defaults.backoff).unwrap_or_default(),
            filter: own.filter.or(defaults.filter),
            handler_timeout: own.handler_timeout.or(defaults.handler_timeout).flatten(),
            page_size: own.page_size.or(defaults.page_size).unwrap_or(500),
            managed_fields: own.managed_fields.or(defaults.managed_fields).unwrap_or(true),
        }
    }
}
