//! The typed interface that users call and mock: the controller, cache and client traits, and informers.
//!
//! Each trait comes in a namespaced and a cluster-scoped form. One generic type implements both, and `kind` picks the form.

pub mod cache;
pub mod client;
pub mod controller;
pub mod custom;
pub mod events;
mod group;
pub mod informer;
pub mod kind;
#[cfg(feature = "mock")]
pub mod mock;
pub mod subresources;

pub(crate) use cache::Cache;
