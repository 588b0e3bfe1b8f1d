//! The Remuda side of the swap check: a port of the operator in `go/swap`.

use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::{Deployment, DeploymentStatus},
    batch::v1::Job,
    core::v1::{ConfigMap, Secret, Service},
};
use remuda_benches::protocol::{ELECTION, STAMP, config};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator, Timings};
use serde::Deserialize;

remuda_generic::api_group! {
    deployment: Deployment { status: DeploymentStatus },
}

#[derive(Deserialize)]
struct Set {
    job: Job,
    secret: Secret,
    deployment: Deployment,
    service: Service,
}

impl Set {
    fn children_of(&self, parent: &Deployment) -> ObjectSet {
        if parent.name_any() != "parent" {
            return ObjectSet::new();
        }
        let turn = ConfigMap {
            metadata: ObjectMeta { name: Some("turn".into()), ..ObjectMeta::default() },
            data: Some(
                [("remuda".into(), parent.annotations().get(STAMP).cloned().unwrap_or_default())].into(),
            ),
            ..ConfigMap::default()
        };
        ObjectSet::new()
            .with(&self.job)
            .with(&self.secret)
            .with(&self.deployment)
            .with(&self.service)
            .with(&turn)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let (shutdown, namespace) = (shutdown_signal(), std::env::args().nth(1).context("give a namespace")?);
    let set: Arc<Set> = Arc::new(serde_json::from_str(include_str!("../../go/swap/set.json"))?);
    let options = KindOptions::new().namespace(&namespace);
    let factory = SharedControllerFactory::builder().defaults(options).connect(config().await?).await?;
    let deployments = new(&factory).deployment();
    let apply = factory
        .apply()
        .with_cache_types(&deployments)
        .with_cache_types(&factory.controller::<Job>())
        .with_cache_types(&factory.controller::<Secret>())
        .with_cache_types(&factory.controller::<Service>())
        .with_cache_types(&factory.controller::<ConfigMap>());
    register_deployment_generating_handler(
        &deployments,
        apply,
        NoCondition,
        "swap",
        async move |parent, status| Ok((set.children_of(&parent), status)),
        GeneratingHandlerOptions::default(),
    );
    let [lease_duration, renew_deadline, retry_period] = ELECTION;
    let election = LeaderElection::new(&namespace, "swap")?;
    let election = election.timings(Timings { lease_duration, renew_deadline, retry_period })?;
    Ok(Operator::new(&factory).leader_election(election).run(shutdown).await?)
}
