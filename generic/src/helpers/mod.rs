//! Conveniences on top of the factory. The crate exports each of them as a module of its own.

pub mod enqueue;
pub mod informers;
#[cfg(feature = "kube-runtime")]
pub mod kube_runtime;
pub mod metadata;
pub mod related;
pub mod work;
pub mod write;
