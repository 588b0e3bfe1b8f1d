//! Unit tests that span several modules of this crate.

mod simulation;
