//! A cache with no handler.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use remuda_benches::protocol::{Digest, Workload};

use super::{Bench, Figures};
use crate::{
    objects,
    process::{PATIENCE, Process},
    programs::Contender,
    replay::{Replay, script::State},
    results::{Figure, Unit},
    seeded::{DEPLOYMENTS, scaled},
};

/// The digest that a right cache of these objects has.
pub fn digest<K: Workload>(objects: &[String]) -> Result<String> {
    let mut digest = Digest::default();
    objects.iter().try_for_each(|object| digest.add(&serde_json::from_str::<K>(object)?))?;
    Ok(digest.to_string())
}

async fn filled<K: Workload>(bench: &Bench, contender: Contender, kubeconfig: &Path) -> Result<Process> {
    let mut process =
        Process::start(bench.programs.contender(contender), &["cache", &K::plural(&())], kubeconfig)?;
    process.expect("ready").await?;
    Ok(process)
}

/// It comes after the measuring, since it reads every object.
async fn check(mut process: Process, wanted: &str) -> Result<()> {
    let digest = process.ask(&objects::namespaces().collect::<Vec<_>>().join(" ")).await?;
    ensure!(digest == wanted, "its objects, versions and images sum to {digest}, not {wanted}");
    Ok(())
}

pub async fn hold<K: Workload>(
    bench: &Bench,
    contender: Contender,
    kubeconfig: &Path,
    work: &str,
    wanted: &str,
) -> Result<Figures> {
    let mut process = filled::<K>(bench, contender, kubeconfig).await.context(work.to_owned())?;
    let usage = process.idle().await?;
    check(process, wanted).await.context(work.to_owned())?;
    Ok(Figure::usage(work, usage))
}

pub async fn fill<K: Workload>(bench: &mut Bench, count: usize) -> Result<()> {
    let wanted = digest::<K>(&bench.seeded()?.record::<K>(scaled(count, bench.scale)).await?)?;
    let trial = async |bench: &Bench, contender| {
        hold::<K>(bench, contender, &bench.seeded()?.kubeconfig, &K::plural(&()), &wanted).await
    };
    bench.in_turn(|_| true, trial).await;
    Ok(())
}

async fn recorded(bench: &Bench) -> Result<Vec<String>> {
    bench.seeded()?.record::<Deployment>(scaled(DEPLOYMENTS, bench.scale)).await
}

pub async fn large(bench: &mut Bench) -> Result<()> {
    let recorded = recorded(bench).await?;
    let mut sizes = Vec::new();
    for copies in [1, 10, 100] {
        let state = Arc::new(State::copies(&recorded, copies)?);
        let wanted = digest::<Deployment>(&state.objects)?;
        sizes.push((format!("large/x{copies}"), wanted, Replay::start(state).await?));
    }
    let trial = async |bench: &Bench, contender| {
        let mut figures = Figures::new();
        for (work, wanted, replay) in &sizes {
            figures
                .extend(hold::<Deployment>(bench, contender, replay.kubeconfig.path(), work, wanted).await?);
        }
        Ok(figures)
    };
    // A peer would need tens of gigabytes.
    bench.in_turn(|contender| contender == Contender::Remuda, trial).await;
    Ok(())
}

pub async fn relist(bench: &mut Bench) -> Result<()> {
    let fresh = Arc::new(State::copies(&recorded(bench).await?, 1)?);
    for (work, every) in [("relist", 100), ("relist-all-changed", 1)] {
        change(bench, work, &fresh, fresh.expired(every)?).await?;
    }
    Ok(())
}

pub async fn updates(bench: &mut Bench) -> Result<()> {
    let fresh = Arc::new(State::copies(&recorded(bench).await?, 1)?);
    change(bench, "updates", &fresh, fresh.updated()?).await
}

/// Fills a cache from `fresh` and moves on to `changed`. The CPU is that of the change alone.
async fn change(bench: &mut Bench, work: &str, fresh: &Arc<State>, changed: State) -> Result<()> {
    let (wanted, changed) = (digest::<Deployment>(&changed.objects)?, Arc::new(changed));
    let trial = async |bench: &Bench, contender| {
        let replay = Replay::start(fresh.clone()).await?;
        let mut process = filled::<Deployment>(bench, contender, replay.kubeconfig.path()).await?;
        let before = process.idle().await?;
        tokio::time::timeout(PATIENCE, replay.advance(changed.clone()))
            .await
            .context("it never caught up")??;
        let after = process.idle().await?;
        check(process, &wanted).await.context(work.to_owned())?;
        Ok(vec![
            (Figure::new(&format!("{work}/fresh"), Unit::PeakRssMb), before.peak_rss),
            (Figure::new(work, Unit::PeakRssMb), after.peak_rss),
            (Figure::new(work, Unit::CpuSeconds), after.cpu - before.cpu),
        ])
    };
    bench
        .in_turn(|contender| matches!(contender, Contender::Remuda | Contender::KubeRuntimeStripped), trial)
        .await;
    Ok(())
}
