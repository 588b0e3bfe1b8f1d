//! The handlers that are built on the plain [`Handler`](crate::Handler): remove, status and generating handlers.

mod adapters;
mod annotations;
mod closures;
mod finalizer;
pub mod generating;
mod name;
mod remove;
mod status;

pub use adapters::{from_object_handler_to_handler, update_deep_copy_on_change};
pub use annotations::AnnotationExt;
pub use closures::ControllerExt;
pub(crate) use finalizer::Finalizer;
pub(crate) use generating::{finalizers_for, is_shared};
pub use name::HandlerName;
pub use remove::RemoveScope;
pub(crate) use remove::{remove_finalizer, remove_handler};
pub(crate) use status::{Handled, Progress, StatusWriter, latest};
pub use status::{StatusAccessor, StatusHandler, StatusHandlerOptions, register_status_handler};
