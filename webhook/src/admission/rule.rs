//! [`Rule`], which says for which requests the API server calls a handler, and with what timeout and failure policy.

use std::{fmt, marker::PhantomData, time::Duration};

use kube::api::DynamicObject;
use remuda_generic::{Kind, ResourceType, Selector};

use super::change::Operation;

/// Which requests a handler of `K` gets. By default it gets all creates and updates, through any API version.
#[must_use]
pub struct Rule<K> {
    pub(crate) settings: RuleSettings,
    object: PhantomData<fn(K)>,
}

/// The contents of a [`Rule`], without its type.
#[derive(Debug, Clone)]
pub(crate) struct RuleSettings {
    pub resource: ResourceType,
    pub subresource: Option<String>,
    pub operations: Vec<Operation>,
    pub namespaces: Selector,
    pub objects: Selector,
    pub timeout: Duration,
    pub fails_open: bool,
    pub has_side_effects: bool,
    pub is_reinvoked: bool,
    /// Whether the webhook has `matchPolicy: Exact`, so that writes through the kind's other versions do not call it.
    pub is_exact: bool,
    /// A `matchConditions` expression in CEL. The API server calls the webhook only if it is true.
    pub condition: Option<&'static str>,
}

impl RuleSettings {
    /// The last part of a webhook's name, such as `v1.pods-status.core`.
    pub fn target(&self) -> String {
        let api = self.resource.api();
        let group = if api.group.is_empty() { "core" } else { &api.group };
        let subresource = self.subresource.as_ref().map(|name| format!("-{name}")).unwrap_or_default();
        format!("{}.{}{subresource}.{group}", api.version, api.plural)
    }
}

impl<K: Kind> Rule<K> {
    /// For the objects of `K`, without their subresources.
    pub fn new() -> Self {
        Self::of(ResourceType::of::<K>(), None)
    }
}

impl<K: Kind> Default for Rule<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl Rule<DynamicObject> {
    /// For a kind that has no Rust type.
    pub fn dynamic(resource: ResourceType) -> Self {
        Self::of(resource, None)
    }
}

impl<K> Rule<K> {
    /// For a subresource of `Parent`. `K` is what is written there: `Parent` for `status`, and `Scale` for `scale`.
    pub fn subresource<Parent: Kind>(name: &str) -> Self {
        Self::of(ResourceType::of::<Parent>(), Some(name.to_owned()))
    }

    /// Matches these operations in place of creates and updates.
    pub fn operations(mut self, operations: impl IntoIterator<Item = Operation>) -> Self {
        self.settings.operations = operations.into_iter().collect();
        self
    }

    /// Matches only objects in namespaces with these labels.
    pub fn namespace_labels(mut self, selector: Selector) -> Self {
        self.settings.namespaces = selector;
        self
    }

    /// Matches only objects that have these labels, before or after the change.
    pub fn labels(mut self, selector: Selector) -> Self {
        self.settings.objects = selector;
        self
    }

    /// How long the API server waits, in whole seconds from 1 to 30. The default is 10, and the handler gets nine tenths.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Duration::from_secs(timeout.as_secs().clamp(1, 30));
        self
    }

    /// Admits a request when the webhook fails or cannot be reached.
    #[doc(alias = "failurePolicy")]
    pub fn fail_open(mut self) -> Self {
        self.settings.fails_open = true;
        self
    }

    /// Declares that the handler has side effects, which it skips in a [dry run](crate::Change::dry_run).
    pub fn side_effects(mut self) -> Self {
        self.settings.has_side_effects = true;
        self
    }

    /// Calls a defaulter once more if a later webhook has changed the object.
    #[doc(alias = "reinvocationPolicy")]
    pub fn reinvoke(mut self) -> Self {
        self.settings.is_reinvoked = true;
        self
    }

    fn of(resource: ResourceType, subresource: Option<String>) -> Self {
        let settings = RuleSettings {
            resource,
            subresource,
            operations: vec![Operation::Create, Operation::Update],
            namespaces: Selector::everything(),
            objects: Selector::everything(),
            timeout: Duration::from_secs(10),
            fails_open: false,
            has_side_effects: false,
            is_reinvoked: false,
            is_exact: false,
            condition: None,
        };
        Self { settings, object: PhantomData }
    }
}

impl<K> fmt::Debug for Rule<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}
