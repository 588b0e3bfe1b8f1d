//! An operator whose handler tells on standard output when it runs, for tests of elections between processes.

use std::{
    ffi::OsString,
    process::ExitCode,
    time::{Duration, UNIX_EPOCH},
};

use clap::Parser;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator, Sharding, Timings};

/// Handles ConfigMaps. For one named `slow` the handler runs until one named `gate` exists.
#[derive(Parser)]
struct Args {
    namespace: String,
    /// The lease duration, the renew deadline and the retry period, in milliseconds.
    #[arg(num_args = 3, required = true)]
    timings: Vec<u64>,
    /// Shares the work, in place of the election.
    #[arg(long)]
    shard: bool,
    /// Keeps a Secret with each ConfigMap's name and value, and prints each step of each run.
    #[arg(long)]
    mirror: bool,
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
        tell(edge, self.0.name());
    }
}

fn tell(what: &str, name: &str) {
    println!("{what} {name} {}", UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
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

async fn serve(Args { namespace, timings, shard, mirror }: Args) -> anyhow::Result<()> {
    let signal = shutdown_signal();
    let [lease_duration, renew_deadline, retry_period] =
        [0, 1, 2].map(|at| Duration::from_millis(timings[at]));
    let timings = Timings { lease_duration, renew_deadline, retry_period };
    let options = KindOptions::new().namespace(&namespace);
    let factory = SharedControllerFactory::builder().defaults(options).try_default().await?;
    let operator = match shard {
        true => Operator::new(&factory).sharding(Sharding::new(&namespace, "lock")?.timings(timings)?),
        false => Operator::new(&factory)
            .leader_election(LeaderElection::new(&namespace, "lock")?.timings(timings)?),
    };
    match mirror {
        true => register_mirror(&factory)?,
        false => register_spans(&factory, namespace),
    }
    let announce = async {
        if factory.ready().await.is_ok() {
            println!("ready");
        }
    };
    let shutdown = async {
        signal.await;
        println!("draining");
    };
    Ok(tokio::join!(operator.run(shutdown), announce).0?)
}

fn register_spans(factory: &SharedControllerFactory, namespace: String) {
    let config_maps = factory.controller::<ConfigMap>();
    let cache = config_maps.cache();
    config_maps.on_change("tell", async move |key, _| {
        let span = Span::start(key);
        while span.0.name() == "slow" && run::untracked(|| cache.get(&namespace, "gate"))?.is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(None)
    });
}

/// A run prints `begin`, and `step` after each wait. The periodic task prints a `step` of `leader`.
fn register_mirror(factory: &SharedControllerFactory) -> anyhow::Result<()> {
    let config_maps = factory.controller::<ConfigMap>();
    let secrets = factory.controller::<Secret>();
    let cache = secrets.cache();
    let mirrors = secrets.clone();
    config_maps.on_remove("unmirror", async move |key, _| {
        tell("begin", key.name());
        let deleted =
            mirrors.delete(key.namespace().unwrap_or_default(), key.name(), &DeleteParams::default()).await;
        tell("step", key.name());
        deleted.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })?;
        Ok(None)
    })?;
    config_maps.on_change("mirror", async move |key, found| {
        let Some(found) = found.filter(|found| found.metadata.deletion_timestamp.is_none()) else {
            return Ok(None);
        };
        tell("begin", key.name());
        let value = found.data.iter().flatten().map(|(_, value)| value.as_str()).collect::<String>();
        // One run in ten takes much longer than a share needs to move.
        tokio::time::sleep(Duration::from_millis(if value.ends_with('0') { 600 } else { 30 })).await;
        tell("step", key.name());
        // Untracked, so that nothing repairs what a stale cache has caused.
        let old = run::untracked(|| cache.get(key.namespace().unwrap_or_default(), key.name()))?;
        let mut new = old.as_deref().cloned().unwrap_or_default();
        new.metadata.namespace = found.namespace();
        new.metadata.name = Some(found.name_any());
        new.labels_mut().insert("value".to_owned(), value);
        match old {
            Some(old) if *old == new => {}
            Some(_) => drop(secrets.update(&new).await?),
            None => drop(secrets.create(&new).await?),
        }
        tell("step", key.name());
        Ok(None)
    });
    factory.every("lead", Duration::from_millis(50), async || {
        tell("step", "leader");
        Ok(())
    });
    Ok(())
}
