//! Controllers: for each kind, one queue of keys and one chain of handlers.

mod chain;
mod family;
mod filter;
mod interface;
mod keys;
mod pace;
mod shared;
mod typed;
mod worker;

pub(crate) use chain::Passed;
pub use family::{CacheOf, ClientOf, ControllerOf, Family};
pub use filter::EventFilter;
pub use interface::{ControllerExt, ControllerInterface, ControllerMeta, NonNamespacedControllerInterface};
pub(crate) use shared::{SharedController, Wakeup, wake_all};
pub use typed::Controller;
