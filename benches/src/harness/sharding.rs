//! Times the same work on one sharded replica and on four, each with the same workers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, api::ObjectMeta};
use remuda_testenv::TestEnv;
use tokio::time::{sleep, timeout};

use crate::{cluster, process::Process, programs::Programs};

const KEYS: usize = 2000;
const REPLICAS: usize = 4;
const TARGET: f64 = 3.2;
const DEADLINE: Duration = Duration::from_secs(120);

pub async fn compare(programs: &Programs) -> Result<()> {
    let env = cluster::start().await?;
    let mut seconds = Vec::new();
    for replicas in [1, REPLICAS] {
        let run = timeout(DEADLINE, time(programs, &env, replicas)).await;
        seconds.push(run.with_context(|| format!("{replicas} did not finish within {DEADLINE:?}"))??);
    }
    let ratio = seconds[0] / seconds[1];
    println!("{REPLICAS} replicas are {ratio:.2} times as fast as 1; the target is {TARGET}");
    ensure!(ratio >= TARGET, "the target is missed");
    Ok(())
}

async fn time(programs: &Programs, env: &TestEnv, count: usize) -> Result<f64> {
    let namespace = env.namespace().await?;
    let named = |name: String| ObjectMeta { name: Some(name), ..ObjectMeta::default() };
    let config_maps = Api::<ConfigMap>::namespaced(env.client()?, &namespace);
    cluster::for_each(0..KEYS, async |number| {
        let object = ConfigMap { metadata: named(format!("key-{number}")), ..ConfigMap::default() };
        Ok(config_maps.create(&Default::default(), &object).await.map(drop)?)
    })
    .await?;

    let start = |_| Process::start(programs.rust("bench-shard"), &[&namespace], env.kubeconfig());
    let mut replicas = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    while ask(&mut replicas, "seen").await?.iter().any(|seen| *seen < KEYS / count * 3 / 4) {
        sleep(Duration::from_millis(50)).await;
    }
    // The last buckets are on their way.
    sleep(Duration::from_secs(2)).await;

    let go = Secret { metadata: named("go".to_owned()), ..Secret::default() };
    let began = Instant::now();
    Api::<Secret>::namespaced(env.client()?, &namespace).create(&Default::default(), &go).await?;
    while ask(&mut replicas, "done").await?.iter().sum::<usize>() < KEYS {
        sleep(Duration::from_millis(10)).await;
    }
    let seconds = began.elapsed().as_secs_f64();

    sleep(Duration::from_millis(500)).await;
    let done = ask(&mut replicas, "done").await?;
    ensure!(done.iter().sum::<usize>() == KEYS, "{KEYS} keys took {done:?} runs");
    println!("{count} took {seconds:.2} s, with {done:?} keys");
    Ok(seconds)
}

async fn ask(replicas: &mut [Process], question: &str) -> Result<Vec<usize>> {
    let mut answers = Vec::new();
    for replica in replicas {
        answers.push(replica.ask(question).await?.parse()?);
    }
    Ok(answers)
}
