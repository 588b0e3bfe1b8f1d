//! Tests of every crate against a real API server.

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing-env.md")]
mod testing_env {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/apply.md")]
mod apply {}
