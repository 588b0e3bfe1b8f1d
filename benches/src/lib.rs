//! What the harness and the Rust contenders share. `docs/performance.md` tells how to run the benchmark.

pub mod protocol;
pub mod widget;
