//! Controllers: for each kind, one queue of keys and one chain of handlers.
//!
//! `shared` queues keys, `worker` takes them off the queue, and `chain` runs one key through the handlers. Sharding and
//! explanations plug in through the two traits in `context`.

mod chain;
mod context;
mod handler;
mod keys;
mod namespaces;
mod shared;
mod slowdown;
mod worker;

pub(crate) use chain::ChainedHandler;
pub(crate) use context::{ControllerContext, KeyGate, KeyObserver};
pub(crate) use handler::{Fallback, FinalizerHooks, HandlerDescription};
pub use handler::{Handler, HandlerResult};
pub(crate) use keys::{Departed, KeyState};
pub(crate) use shared::{Secondary, SharedController};
pub use slowdown::Slowdown;
