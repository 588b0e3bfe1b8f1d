//! Tests of every crate against a real API server.
