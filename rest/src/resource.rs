use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::{
    Resource,
    core::{ApiResource, GroupVersionKind},
};

/// The scope of a typed kind, as a constant.
pub trait Scope: 'static {
    /// Whether objects of the kind live in namespaces.
    const NAMESPACED: bool;
}

impl Scope for NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for ClusterResourceScope {
    const NAMESPACED: bool = false;
}

/// A kind, with what it takes to address it. Cheap to clone; displays as `apps/v1 deployments`.
#[derive(Debug, Clone, Eq)]
pub struct ResourceType {
    api: Arc<ApiResource>,
    namespaced: bool,
    /// Only advice depends on it, so it makes no two kinds differ.
    typed: bool,
}

impl PartialEq for ResourceType {
    fn eq(&self, other: &Self) -> bool {
        self.api == other.api && self.namespaced == other.namespaced
    }
}

impl Hash for ResourceType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.api.hash(state);
        self.namespaced.hash(state);
    }
}

/// Whether `resource` was made from a Rust type.
pub fn is_typed(resource: &ResourceType) -> bool {
    resource.typed
}

impl ResourceType {
    /// Describes a kind that is known only at run time.
    pub fn new(api: ApiResource, namespaced: bool) -> Self {
        Self { api: Arc::new(api), namespaced, typed: false }
    }

    /// Describes `K`.
    pub fn of<K: Resource<DynamicType = (), Scope: Scope>>() -> Self {
        Self { typed: true, ..Self::new(ApiResource::erase::<K>(&()), K::Scope::NAMESPACED) }
    }

    /// Group, version, kind and plural.
    pub fn api(&self) -> &ApiResource {
        &self.api
    }

    /// Group, version and kind.
    pub fn gvk(&self) -> GroupVersionKind {
        GroupVersionKind::gvk(&self.api.group, &self.api.version, &self.api.kind)
    }

    /// Whether objects of the kind live in namespaces.
    pub fn is_namespaced(&self) -> bool {
        self.namespaced
    }

    /// Whether this is the core kind named `kind`.
    pub fn is_core(&self, kind: &str) -> bool {
        self.api.group.is_empty() && self.api.kind == kind
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.api.api_version, self.api.plural)
    }
}

/// A request's verb, as RBAC names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    /// The verb as a role spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }

    /// Whether the verb changes anything.
    pub fn is_write(self) -> bool {
        !matches!(self, Self::Get | Self::List | Self::Watch)
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
