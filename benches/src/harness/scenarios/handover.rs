//! From the leader's SIGTERM to the standby's first handler.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use remuda_benches::protocol::now;
use remuda_testenv::AuditedRequest;
use tokio::time::timeout;

use super::Bench;
use crate::{
    process::Process,
    programs::Contender,
    results::{Figure, Unit},
};

pub async fn run(bench: &mut Bench) -> Result<()> {
    let trial = async |bench: &Bench, contender| {
        let env = bench.seeded()?.env.as_ref().context("it reads the audit log, so it cannot use --reuse")?;
        let (lease, user) = (format!("lead-{}", now()), env.admin("standby").await?);
        let start =
            |kubeconfig| Process::start(bench.programs.at_scale(contender), &["lead", &lease], kubeconfig);
        let mut leader = start(env.kubeconfig())?;
        leader.expect("leading").await?;
        leader.idle().await?;
        let mut standby = start(user.kubeconfig())?;
        // A cache that waits for the server's first page is idle too.
        for _ in 0..3 {
            standby.idle().await?;
        }
        let early = timeout(Duration::from_millis(100), standby.expect("leading")).await;
        ensure!(early.is_err(), "the standby has led or ended before its turn");

        let (earlier, began) = (env.requests_by(&user).await?.len(), Instant::now());
        let taking_over = async { standby.expect("leading").await.map(|()| began.elapsed()) };
        let (_, took) = tokio::try_join!(leader.end("TERM"), taking_over)?;
        standby.idle().await?;
        let pages = env.requests_by(&user).await?[earlier..].iter().filter(|one| is_page(one)).count();
        Ok(vec![
            (Figure::new("handover", Unit::Milliseconds), took.as_secs_f64() * 1e3),
            (Figure::new("handover/list-pages", Unit::Requests), pages as f64),
        ])
    };
    // kube-runtime has no election, and wrangler takes two processes on one host for the same candidate.
    bench
        .in_turn(|contender| matches!(contender, Contender::Remuda | Contender::ControllerRuntime), trial)
        .await;
    Ok(())
}

/// Whether it fetches more than one Deployment.
fn is_page(request: &AuditedRequest) -> bool {
    let has = |parameter| request.uri.split(['?', '&']).any(|given| given == parameter);
    let lists = request.verb == "list" && !has("limit=1") && request.name.is_none();
    request.resource == "deployments" && (lists || has("sendInitialEvents=true"))
}
