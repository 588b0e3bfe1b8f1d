//! From just before a write is sent to the start of the handler that sees it.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;
use remuda_benches::protocol::{Workload, now};
use tokio::time::{Instant, sleep_until};

use super::{Bench, Figures};
use crate::{
    cluster, objects,
    process::Process,
    results::{Figure, Unit},
    seeded::scaled,
};

pub const WRITES: usize = 1_000;
const PERIOD: Duration = Duration::from_millis(10);
/// Enough that no two writes of an object wait in a queue together, and run as one.
const OBJECTS: usize = 500;

pub async fn run(bench: &mut Bench) -> Result<()> {
    let env = cluster::start().await?;
    let (client, namespace, writes) = (env.client()?, env.namespace().await?, scaled(WRITES, bench.scale));
    let create = async |number| {
        cluster::create_with_status::<Deployment>(&client, &objects::deployment(number), Some(&namespace))
            .await
    };
    let names = cluster::for_each(0..OBJECTS.min(writes), create).await?;
    let api = Api::<Deployment>::namespaced(client, &namespace);

    // The first stamp adds a field manager, which must not fall on the first contender alone.
    cluster::for_each(0..names.len(), async |number| cluster::stamp(&api, &names[number], 0).await).await?;

    let trial = async |bench: &Bench, contender| {
        let args = ["latency", &namespace, &names.len().to_string()];
        let mut process = Process::start(bench.programs.contender(contender), &args, env.kubeconfig())?;
        process.expect("handled").await?;
        process.idle().await?;

        let written = write(&api, &names, writes, std::future::pending()).await?;
        process.idle().await?;
        percentiles(&mut process, "latency", written).await
    };
    bench.in_turn(|_| true, trial).await;
    Ok(())
}

/// Stamps the objects in turn, `most` times or `until` then, and tells how often. Each write has its own moment, however
/// long earlier ones take.
pub async fn write<K: Workload>(
    api: &Api<K>,
    names: &[String],
    most: usize,
    until: impl Future<Output = ()>,
) -> Result<usize> {
    let (start, mut written) = (Instant::now(), 0);
    let paced =
        stream::iter(names.iter().cycle().take(most).zip(0..)).then(async |(name, turn): (_, u32)| {
            sleep_until(start + PERIOD * turn).await;
            Ok(name)
        });
    let paced = paced.take_until(until).inspect(|_| written += 1);
    paced.try_for_each_concurrent(None, async |name| cluster::stamp(api, name, now()).await).await?;
    Ok(written)
}

pub async fn percentiles(process: &mut Process, work: &str, writes: usize) -> Result<Figures> {
    let delays = process.ask("delays").await?;
    let mut delays = delays.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(delays.len() == writes && writes > 0, "its handler saw {} of {writes} writes", delays.len());
    delays.sort_by(f64::total_cmp);
    let percentile = |rank: usize| {
        let figure = Figure::new(&format!("{work}/p{rank}"), Unit::Milliseconds);
        (figure, delays[(writes * rank).div_ceil(100) - 1] / 1e3)
    };
    Ok(vec![percentile(50), percentile(99)])
}
