//! The whole `summary` example, beside a bare reflector.

use std::{process::Command, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube::{Api, Client};
use remuda_examples::summary::{LABEL, summary_name};
use remuda_testenv::eventually_within;

use super::{Bench, cache};
use crate::{
    cluster, objects,
    process::Process,
    programs::{Contender, output},
    results::{Figure, Unit},
    seeded::{DEPLOYMENTS, scaled},
};

pub async fn run(bench: &mut Bench) -> Result<()> {
    let recorded = bench.seeded()?.record::<Deployment>(scaled(DEPLOYMENTS, bench.scale)).await?;
    let wanted = cache::digest::<Deployment>(&recorded)?;
    let trial = async |bench: &Bench, contender| {
        let seeded = bench.seeded()?;
        if contender != Contender::Remuda {
            return cache::hold::<Deployment>(bench, contender, &seeded.kubeconfig, "summary", &wanted).await;
        }
        let mut process = Process::start(bench.programs.rust("bench-summary"), &[], &seeded.kubeconfig)?;
        process.expect("ready").await?;
        let usage = process.idle().await?;
        check(&seeded.client).await?;
        let size = (Figure::new("summary/stripped", Unit::Megabytes), stripped_size(bench)?);
        Ok(Figure::usage("summary", usage).into_iter().chain([size]).collect())
    };
    bench
        .in_turn(|contender| matches!(contender, Contender::Remuda | Contender::KubeRuntimeStripped), trial)
        .await;
    Ok(())
}

fn stripped_size(bench: &Bench) -> Result<f64> {
    let (folder, program) = (tempfile::tempdir()?, bench.programs.rust("bench-summary"));
    let stripped = folder.path().join("summary");
    output(Command::new("strip").arg("-o").arg(&stripped).arg(program.get_program()))?;
    Ok(stripped.metadata()?.len() as f64 / 1e6)
}

/// It has made no summary so far, and does make and remove one for a labelled Deployment.
async fn check(client: &Client) -> Result<()> {
    let summaries = async |wanted: &[String]| {
        eventually_within(Duration::from_secs(60), &format!("the summaries to be {wanted:?}"), async || {
            let all = Api::<ConfigMap>::all(client.clone()).list_metadata(&Default::default()).await.ok()?;
            let names =
                all.into_iter().filter_map(|one| one.metadata.name).filter(|name| name.ends_with("-summary"));
            (names.collect::<Vec<_>>() == wanted).then_some(())
        })
        .await
    };
    let mut labelled = objects::deployment(0);
    labelled.object.1["metadata"]["labels"][LABEL] = "true".into();
    let name = cluster::create::<Deployment>(client, &labelled, Some("default")).await?;
    let made = summaries(&[summary_name(&name)]).await;
    Api::<Deployment>::namespaced(client.clone(), "default").delete(&name, &Default::default()).await?;
    Ok(made.and(summaries(&[]).await)?)
}
