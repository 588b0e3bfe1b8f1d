//! What the examples share.

use std::{io::IsTerminal, process::ExitCode};

use remuda_generic::{SharedControllerFactory, When};
use tracing_subscriber::EnvFilter;

/// For an example that is no operator, and so has no `CommandLine`. Logs to standard error as `RUST_LOG` says, runs `program`, and prints its error if it fails.
pub async fn run(program: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    // kube logs each failed request, which Remuda reports again with its context.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    drop(logs.with_ansi(std::io::stderr().is_terminal()).try_init());
    match program.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Prints `ready` once the factory has started and its caches are full.
pub fn announce_readiness(factory: &SharedControllerFactory) {
    let watched = factory.clone();
    factory.spawn("announce readiness", When::Always, async move |stop| {
        if let Some(Ok(())) = stop.run_until_cancelled(watched.ready()).await {
            println!("ready");
        }
        Ok(())
    });
}
