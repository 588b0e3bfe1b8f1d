//! A program in which everything fails, for tests of what reaches standard error.

use std::{
    ffi::OsString,
    future::pending,
    process::ExitCode,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use clap::{Parser, ValueEnum};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_generic::{prelude::*, queue::Queue, work};

#[derive(Parser)]
struct Args {
    namespace: String,
    listener: Listener,
}

/// Who listens to `tracing`. A listener prints to standard output.
#[derive(Clone, ValueEnum)]
enum Listener {
    Nobody,
    EndedSubscriber,
    Subscriber,
    Logger,
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        println!("{}", record.args());
    }

    fn flush(&self) {}
}

/// A view of ConfigMaps that none with data fits.
#[derive(Clone, Debug, kube::Resource, serde::Serialize, serde::Deserialize)]
#[resource(inherit = ConfigMap)]
struct Misfit {
    metadata: kube::api::ObjectMeta,
    data: u8,
}

/// Runs until SIGTERM, and prints `flooded` once handlers have failed 2,000 times.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match serve(Args::parse_from(args)).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

async fn serve(Args { namespace, listener }: Args) -> anyhow::Result<()> {
    let subscriber = tracing_subscriber::fmt().with_ansi(false).finish();
    match listener {
        Listener::Nobody => {}
        Listener::EndedSubscriber => drop(tracing::subscriber::set_default(subscriber)),
        Listener::Subscriber => tracing::subscriber::set_global_default(subscriber)?,
        Listener::Logger => {
            log::set_logger(&Logger).map_err(|error| anyhow::anyhow!("{error}"))?;
            log::set_max_level(log::LevelFilter::Warn);
        }
    }
    let moment = Duration::from_millis(100);
    let factory = SharedControllerFactory::builder()
        .defaults(KindOptions::new().namespace(&namespace))
        .timeouts(Timeouts { stuck: moment, shutdown: moment, ..Timeouts::default() })
        .try_default()
        .await?;

    let secrets = factory.controller::<Secret>();
    let flood = secrets.clone();
    let home = namespace.clone();
    secrets.on_change("moody", async move |key, _| {
        static FAILURES: AtomicU32 = AtomicU32::new(0);
        if key.name() == "stuck" {
            return pending().await;
        }
        if key.name() == "panics" && run::attempt() == Some(1) {
            std::panic::resume_unwind(Box::new(()));
        }
        let failures = FAILURES.fetch_add(1, Ordering::Relaxed);
        match failures {
            0 => (0..500).for_each(|key| flood.enqueue(&home, &key.to_string())),
            2000 => println!("flooded"),
            _ => {}
        }
        Err(format!("failure {failures}").into())
    });
    secrets.enqueue(&namespace, "stuck");
    secrets.enqueue(&namespace, "panics");
    factory.controller::<Misfit>().on_change("typed", async |_, _| Ok(None));
    factory.every("chore", moment, async || Err("the chore broke".into()));

    let queue = Queue::default();
    queue.add("fails");
    queue.add("hangs");
    let reconcile = async |key| if key == "hangs" { pending().await } else { Err("the loop broke".into()) };
    let options = work::RunOptions::new().stuck(moment).grace(moment);
    let own_loop = work::run(shutdown_signal(), "own", &queue, options, reconcile);
    Ok(tokio::join!(factory.run(shutdown_signal()), own_loop).0?)
}
