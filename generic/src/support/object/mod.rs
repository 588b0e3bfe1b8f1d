//! What can be done with one object and no I/O: read its head, compare it, and keep the fields that its type lacks.

mod document;
pub(crate) mod equality;
mod head;
pub(crate) mod lossless;

use std::any::Any;

pub(crate) use document::Document;
pub(crate) use equality::{equivalent, unchanged};
pub(crate) use head::{Head, MetadataOf, Name};
use kube::Resource;
use remuda_rest::DecodeError;
use serde::{Serialize, de::DeserializeOwned};

/// A Rust type for Kubernetes objects: a `k8s-openapi` kind, a derived custom resource, or a `DynamicObject`.
#[doc(alias = "DeepCopy")]
pub trait Object: Resource + Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource + Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Object for K {}

/// An object on its way to the next handler.
pub(crate) trait AnyObject: Any + Send + Sync {
    fn has_uid(&self) -> bool;
    fn over(&self, stored: &[u8]) -> Result<Document, DecodeError>;
}

impl<K: Object> AnyObject for K {
    fn has_uid(&self) -> bool {
        self.meta().uid.as_ref().is_some_and(|uid| !uid.is_empty())
    }

    fn over(&self, stored: &[u8]) -> Result<Document, DecodeError> {
        Document::over(stored, self)
    }
}
