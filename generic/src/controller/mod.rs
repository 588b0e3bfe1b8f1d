//! Controllers: for each kind, one queue of keys and one chain of handlers.

mod chain;
mod foreign;
mod guest;
mod handler;
mod interface;
mod keys;
mod needs;
mod pace;
mod referral;
mod scope;
mod shared;
mod worker;

pub(crate) use guest::Guest;
pub(crate) use handler::{Fallback, Hooks};
pub use handler::{Handler, HandlerResult};
pub use interface::{ControllerInterface, ControllerMeta, NonNamespacedControllerInterface};
pub(crate) use shared::SharedController;
