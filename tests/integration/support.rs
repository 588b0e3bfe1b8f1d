//! What every test module uses.

use remuda_testenv::TestEnv;
use tokio::sync::OnceCell;

/// The server that tests share, with its garbage collector. A test that stops, restores or compacts a server
/// starts its own.
pub async fn env() -> &'static TestEnv {
    // A failure is kept too, so that each test reports it at once.
    static ENV: OnceCell<remuda_testenv::Result<TestEnv>> = OnceCell::const_new();
    let env = ENV.get_or_init(|| TestEnv::builder().garbage_collector(true).start()).await;
    env.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

/// Polls `check` until it gives a value, and panics after 30 seconds.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    remuda_testenv::eventually(what, check).await.unwrap_or_else(|error| panic!("{error}"))
}

/// A second shared server, which also runs the workload controllers.
pub async fn workloads_env() -> &'static TestEnv {
    static ENV: OnceCell<remuda_testenv::Result<TestEnv>> = OnceCell::const_new();
    let env = ENV.get_or_init(|| TestEnv::builder().workloads(true).start()).await;
    env.as_ref().unwrap_or_else(|error| panic!("{error}"))
}
