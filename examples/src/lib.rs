//! Example operators.

pub mod apply_set;
