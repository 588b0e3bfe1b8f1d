//! What many quiet watches cost the server.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use remuda_benches::protocol::watched;
use remuda_testenv::{TestEnv, User};
use tokio::time::sleep;

use super::Bench;
use crate::{
    cluster, objects,
    process::Process,
    programs::Contender,
    results::{Figure, Unit},
};

const WATCHES: usize = 200;
const QUIET: Duration = Duration::from_secs(3600);

/// With one Deployment in each namespace.
async fn populated() -> Result<TestEnv> {
    let env = cluster::start().await?;
    let client = env.client()?;
    for (number, namespace) in watched(WATCHES).into_iter().enumerate() {
        cluster::create_namespace(&client, &namespace).await?;
        cluster::create::<Deployment>(&client, &objects::deployment(number), Some(&namespace)).await?;
    }
    Ok(env)
}

async fn watching(bench: &Bench, contender: Contender, user: &User) -> Result<Process> {
    let args = ["watches", &WATCHES.to_string()];
    let mut process = Process::start(bench.programs.at_scale(contender), &args, user.kubeconfig())?;
    process.expect("ready").await?;
    process.idle().await?;
    check(&mut process).await?;
    Ok(process)
}

async fn check(process: &mut Process) -> Result<()> {
    let held = process.ask("count").await?;
    ensure!(held == WATCHES.to_string(), "it holds {held} of {WATCHES} objects");
    Ok(())
}

pub async fn connections(bench: &mut Bench) -> Result<()> {
    let env = populated().await?;
    let trial = async |bench: &Bench, contender| {
        let process = watching(bench, contender, &env.admin("contender").await?).await?;
        Ok(vec![(Figure::new("watches", Unit::Connections), process.connections()? as f64)])
    };
    bench.in_turn(|_| true, trial).await;
    Ok(())
}

/// All contenders wait through the same hour, once.
pub async fn idle(bench: &mut Bench) -> Result<()> {
    let env = populated().await?;
    let mut waiting = Vec::new();
    for &contender in &bench.contenders {
        let user = env.admin(&contender.to_string()).await?;
        let process = watching(bench, contender, &user).await?;
        waiting.push((contender, process, env.requests_by(&user).await?.len(), user));
    }
    sleep(QUIET.mul_f64(bench.scale)).await;
    for (contender, mut process, earlier, user) in waiting {
        check(&mut process).await?;
        let requests = env.requests_by(&user).await?.len() - earlier;
        bench.results.add(contender, vec![(Figure::new("idle", Unit::Requests), requests as f64)]);
    }
    Ok(())
}
