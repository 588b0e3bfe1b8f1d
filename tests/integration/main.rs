//! Every test that needs a real API server, in one binary so that they can share one.
//!
//! A test runs on several threads, as programs do: `#[tokio::test(flavor = "multi_thread")]`. One whose point is a
//! single thread says `flavor = "current_thread"`. `.ci/run` refuses a test that names neither.
#![allow(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a test's helpers fail by panicking"
)]

mod api;
mod apply;
mod clusters;
mod condition;
mod controllers;
mod explore;
mod external;
mod faults;
mod generator;
mod generic;
mod life;
mod logs;
mod operator;
mod program;
mod recorder;
mod summary;
mod support;
mod testenv;
mod toys;
mod webhook;
mod website;
mod workloads;
