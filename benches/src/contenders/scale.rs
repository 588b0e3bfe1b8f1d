//! Remuda in the jobs that would make `bench-remuda` a larger program than its peers' are.

use std::sync::{Arc, Once};

use anyhow::{Result, bail};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use remuda_benches::protocol::{Burden, Job, RESYNC, Tally, WORKERS, answer, config, config_from};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator};

#[tokio::main]
async fn main() -> Result<()> {
    match Job::parse(&std::env::args().skip(1).collect::<Vec<_>>())? {
        Job::Watches(namespaces) => watches(namespaces).await,
        Job::Busy(namespace, tally, burden) => busy(&namespace, tally, burden).await,
        Job::Lead(lease) => lead(&lease).await,
        Job::Tracked(tally, reads) => tracked(tally, reads).await,
        _ => bail!("that is a job for bench-remuda"),
    }
}

async fn connect(config: kube::Config, options: KindOptions) -> Result<SharedControllerFactory> {
    Ok(SharedControllerFactory::builder().defaults(options.workers(WORKERS.into())).connect(config).await?)
}

/// Runs it until the process ends, and waits for its caches.
async fn start(factory: &SharedControllerFactory) -> Result<()> {
    let running = factory.clone();
    tokio::spawn(async move { running.run(std::future::pending()).await });
    Ok(factory.ready().await?)
}

async fn watches(namespaces: Vec<String>) -> Result<()> {
    let factory = connect(config().await?, KindOptions::new().namespaces(namespaces)).await?;
    let cache = factory.controller::<Deployment>().cache();
    start(&factory).await?;
    println!("ready");
    answer(|_| Ok(cache.list(None, &Selector::everything())?.len().to_string())).await
}

async fn busy(namespace: &str, tally: Arc<Tally>, burden: Burden) -> Result<()> {
    if let Burden::Relist(path) = &burden {
        let replayed = connect(config_from(path).await?, KindOptions::new()).await?;
        drop(replayed.controller::<Deployment>().cache());
        start(&replayed).await?;
    }
    let options =
        KindOptions::new().namespace(namespace).resync((burden == Burden::Resync).then_some(RESYNC));
    let (factory, noted) = (connect(config().await?, options).await?, tally.clone());
    factory.controller::<ConfigMap>().on_change("busy", async move |_, object| {
        object.inspect(|object| noted.note(&**object));
        Ok(None)
    });
    start(&factory).await?;
    answer(|_| Ok(tally.delays())).await
}

async fn lead(lease: &str) -> Result<()> {
    static LEADING: Once = Once::new();
    let (shutdown, factory) = (shutdown_signal(), connect(config().await?, KindOptions::new()).await?);
    factory.controller::<Deployment>().on_change("lead", async |_, _| {
        LEADING.call_once(|| println!("leading"));
        Ok(None)
    });
    Ok(Operator::new(&factory).leader_election(LeaderElection::new("default", lease)?).run(shutdown).await?)
}

/// The ConfigMaps do not exist, so that only the tracking takes memory. No two reads are of one name.
async fn tracked(tally: Arc<Tally>, reads: usize) -> Result<()> {
    let factory = connect(config().await?, KindOptions::new()).await?;
    let config_maps = factory.controller::<ConfigMap>().cache();
    factory.controller::<Deployment>().on_change("tracked", async move |key, deployment| {
        for number in 0..reads {
            config_maps.get(key.namespace().unwrap_or_default(), &format!("{}-{number}", key.name()))?;
        }
        deployment.inspect(|deployment| tally.note(&**deployment));
        Ok(None)
    });
    start(&factory).await?;
    answer(|_| Ok(String::new())).await
}
