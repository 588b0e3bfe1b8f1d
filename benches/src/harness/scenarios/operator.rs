//! Parents with three children and a status each. The writes are counted in the server's audit log.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};
use remuda_benches::{protocol::now, widget::Widget};
use remuda_testenv::{TestEnv, eventually_within};

use super::{Bench, Figures};
use crate::{
    cluster, objects,
    process::{PATIENCE, Process},
    programs::Contender,
    results::{Figure, Unit},
    seeded::scaled,
};

pub const PARENTS: usize = 1_000;

pub async fn run(bench: &mut Bench) -> Result<()> {
    let env = cluster::start().await?;
    bench
        .in_turn(|_| true, async |bench, contender| trial(bench, contender, &env).await.context("operator"))
        .await;
    Ok(())
}

async fn trial(bench: &Bench, contender: Contender, env: &TestEnv) -> Result<Figures> {
    let (client, namespace, user) = (env.client()?, env.namespace().await?, env.admin("contender").await?);
    let parents = scaled(PARENTS, bench.scale);
    let create =
        async |number| cluster::create::<Widget>(&client, &objects::widget(number), Some(&namespace)).await;
    let names = cluster::for_each(0..parents, create).await?;
    let args = ["operator", &namespace, &parents.to_string()];
    let start = || Process::start(bench.programs.contender(contender), &args, user.kubeconfig());

    let (mut figures, mut earlier_writes) = (Figures::new(), 0);
    let mut settle = async |process: &mut Process, phase: &str, earlier_cpu: f64| {
        process.expect("handled").await?;
        process.idle().await?;
        let converged = async || check(&client, &namespace, parents).await.ok();
        if eventually_within(PATIENCE / 20, "convergence", converged).await.is_err() {
            check(&client, &namespace, parents).await.with_context(|| process.log_tail())?;
        }
        let (usage, work) = (process.idle().await?, format!("operator/{phase}"));
        let writes = env.requests_by(&user).await?.iter().filter(|request| request.is_write()).count();
        figures.extend([
            (Figure::new(&work, Unit::Writes), (writes - earlier_writes) as f64),
            (Figure::new(&work, Unit::CpuSeconds), usage.cpu - earlier_cpu),
            (Figure::new(&work, Unit::PeakRssMb), usage.peak_rss),
        ]);
        earlier_writes = writes;
        anyhow::Ok(usage.cpu)
    };

    settle(&mut start()?, "first", 0.0).await?;
    let mut process = start()?;
    let cpu = settle(&mut process, "restart", 0.0).await?;
    let (widgets, time) = (Api::<Widget>::namespaced(client.clone(), &namespace), now());
    cluster::for_each(0..parents, async |number| cluster::stamp(&widgets, &names[number], time).await)
        .await?;
    settle(&mut process, "touch", cpu).await?;
    Ok(figures)
}

async fn check(client: &Client, namespace: &str, parents: usize) -> Result<()> {
    let widgets = Api::<Widget>::namespaced(client.clone(), namespace).list(&Default::default()).await?;
    let children = Api::<ConfigMap>::namespaced(client.clone(), namespace).list(&Default::default()).await?;
    let children: HashMap<_, _> = children.into_iter().map(|child| (child.name_any(), child)).collect();
    let counts = (widgets.items.len(), children.len());
    ensure!(counts == (parents, 3 * parents), "there are {} parents and {} children", counts.0, counts.1);
    for widget in widgets {
        ensure!(widget.status == Some(widget.converged()), "{} has {:?}", widget.name_any(), widget.status);
        for wanted in widget.children() {
            let child = children.get(&wanted.name_any()).filter(|child| child.data == wanted.data);
            let owners = child.iter().flat_map(|child| child.owner_references()).map(|owner| &owner.uid);
            ensure!(owners.eq(&widget.metadata.uid), "{} is missing, wrong or not owned", wanted.name_any());
        }
    }
    Ok(())
}
