use kube::Resource;
use remuda_rest::Scope;
use serde::{Serialize, de::DeserializeOwned};

use crate::Family;

/// A Rust type for Kubernetes objects: a `k8s-openapi` kind, a derived custom resource, or a `DynamicObject`.
#[doc(alias = "DeepCopy")]
pub trait Object: Resource + Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource + Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Object for K {}

/// An [`Object`] whose kind and scope are known at compile time.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes kind",
    note = "use a type from `k8s-openapi`, or the one that `#[derive(CustomResource)]` generates (not its spec)"
)]
pub trait Kind: Object + Resource<DynamicType = (), Scope: Family + Scope> {}

#[diagnostic::do_not_recommend]
impl<K: Object + Resource<DynamicType = (), Scope: Family + Scope>> Kind for K {}
