//! The latency of a write to one of 100,000 ConfigMaps: idle, while they resync, and while another kind is listed again.

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube::{Api, api::ObjectMeta};
use tokio::time::sleep;

use super::{Bench, Figures, latency};
use crate::{
    cluster, objects,
    process::Process,
    programs::Contender,
    replay::{Replay, script::State},
    seeded::scaled,
};

const OBJECTS: usize = 100_000;
/// The replay has copies of so many Deployments.
const RECORDED: usize = 100;
const RELISTS: usize = 3;
/// For the last write to reach a handler that is never idle.
const GRACE: Duration = Duration::from_secs(5);

pub async fn run(bench: &mut Bench) -> Result<()> {
    let env = cluster::start().await?;
    let (client, namespace, count) = (env.client()?, env.namespace().await?, scaled(OBJECTS, bench.scale));
    let api = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
    let create = async |number| {
        let name = format!("settings-{number}");
        let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
        api.create(&Default::default(), &ConfigMap { metadata, ..ConfigMap::default() }).await?;
        Ok(name)
    };
    let names = cluster::for_each(0..count, create).await?;
    let create = async |number| {
        cluster::create_with_status::<Deployment>(&client, &objects::deployment(number), Some(&namespace))
            .await
    };
    cluster::for_each(0..RECORDED, create).await?;
    let recorded = cluster::record::<Deployment>(&client).await?;
    let mut states = vec![Arc::new(State::copies(&recorded, count / RECORDED)?)];
    for earlier in 0..RELISTS {
        states.push(Arc::new(states[earlier].expired(100)?));
    }

    let writes = scaled(latency::WRITES, bench.scale);
    let trial = async |bench: &Bench, contender| {
        let start = async |burden: &str| {
            let args = ["busy", &namespace, &count.to_string(), burden];
            let mut process = Process::start(bench.programs.at_scale(contender), &args, env.kubeconfig())?;
            process.expect("handled").await?;
            sleep(GRACE).await;
            anyhow::Ok(process)
        };
        let mut figures = Figures::new();
        for burden in ["idle", "resync"] {
            let mut process = start(burden).await?;
            let written = latency::write(&api, &names, writes, pending()).await?;
            sleep(GRACE).await;
            figures.extend(latency::percentiles(&mut process, &format!("busy/{burden}"), written).await?);
        }

        let replay = Replay::start(states[0].clone()).await?;
        let mut process = start(replay.kubeconfig.path().to_str().context("the path is not text")?).await?;
        let mut relisted = Ok(());
        let relists = async { relisted = relist(&replay, &states[1..]).await };
        let written = latency::write(&api, &names, count, relists).await?;
        relisted?;
        process.idle().await?;
        figures.extend(latency::percentiles(&mut process, "busy/relist", written).await?);
        Ok(figures)
    };
    bench
        .in_turn(|contender| matches!(contender, Contender::Remuda | Contender::KubeRuntimeStripped), trial)
        .await;
    Ok(())
}

async fn relist(replay: &Replay, states: &[Arc<State>]) -> Result<()> {
    for state in states {
        replay.advance(state.clone()).await?;
    }
    Ok(())
}
