//! Controllers: for each kind, one queue of keys and one chain of handlers.

mod chain;
mod explain;
mod foreign;
mod guest;
mod handler;
mod interface;
mod keys;
mod needs;
mod pace;
mod pending;
mod referral;
mod scope;
mod shared;
mod worker;

pub(crate) use explain::KeyNow;
pub(crate) use guest::Guest;
pub(crate) use handler::{Fallback, Hooks};
pub use handler::{Handler, HandlerResult};
pub use interface::{ControllerInterface, ControllerMeta, NonNamespacedControllerInterface};
pub use pending::Pending;
pub(crate) use shared::SharedController;
