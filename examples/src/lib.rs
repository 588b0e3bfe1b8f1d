//! Example operators.

pub mod apply_set;
mod program;
pub mod quickstart;
pub mod summary;

use program::run;
