//! An operator whose handler tells on standard output when it runs, for tests of elections between processes.

use std::{
    ffi::OsString,
    process::ExitCode,
    time::{Duration, UNIX_EPOCH},
};

use clap::Parser;
use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator, Timings};

/// Handles ConfigMaps. For one named `slow` the handler runs until one named `gate` exists.
#[derive(Parser)]
struct Args {
    namespace: String,
    /// The lease duration, the renew deadline and the retry period, in milliseconds.
    #[arg(num_args = 3, required = true)]
    timings: Vec<u64>,
}

/// Prints `start` when made and `end` when dropped, with the name and the time in microseconds.
struct Span(Key);

impl Span {
    fn start(key: Key) -> Self {
        let span = Self(key);
        span.print("start");
        span
    }

    fn print(&self, edge: &str) {
        println!("{edge} {} {}", self.0.name(), UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.print("end");
    }
}

/// Runs until SIGTERM, and prints `ready` once its cache is full and `draining` at the signal.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match serve(Args::parse_from(args)).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(Args { namespace, timings }: Args) -> anyhow::Result<()> {
    let signal = shutdown_signal();
    let [lease_duration, renew_deadline, retry_period] =
        [0, 1, 2].map(|at| Duration::from_millis(timings[at]));
    let election = LeaderElection::new(&namespace, "lock")?.timings(Timings {
        lease_duration,
        renew_deadline,
        retry_period,
    })?;
    let options = KindOptions::new().namespace(&namespace);
    let factory = SharedControllerFactory::builder().defaults(options).try_default().await?;
    let config_maps = factory.controller::<ConfigMap>();
    let cache = config_maps.cache();
    config_maps.on_change("tell", async move |key, _| {
        let span = Span::start(key);
        while span.0.name() == "slow" && run::untracked(|| cache.get(&namespace, "gate"))?.is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(None)
    });
    let announce = async {
        if factory.ready().await.is_ok() {
            println!("ready");
        }
    };
    let shutdown = async {
        signal.await;
        println!("draining");
    };
    Ok(tokio::join!(Operator::new(&factory).leader_election(election).run(shutdown), announce).0?)
}
