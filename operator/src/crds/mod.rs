//! CustomResourceDefinitions: their install and its preview, the retirement of a version, and their reference.

mod conditions;
mod conversion;
mod install;
mod json;
mod merge;
mod preview;
mod reference;
mod retire;

pub(crate) use conditions::key_conditions;
pub use install::{Reinstall, allow_drops, install_all, install_crds};
pub(crate) use preview::preview_install;
pub use preview::{CrdAction, CrdBreakage, CrdChange, CrdDifference};
pub use reference::ApiReference;
pub use retire::{Retirement, RetirementProgress, retire_version};
