//! Runs the `summary` controller on a control plane of its own, and shows it at work.

use std::process::ExitCode;

use anyhow::Context;
use remuda_apps_v1::{self as apps, Deployment, prelude::*};
use remuda_core_v1::{self as core, ConfigMapController};
use remuda_testenv::{TestEnv, eventually};
use serde_json::json;

use crate::summary;

/// Fails if the controller misses any step.
pub async fn main() -> ExitCode {
    crate::run(demonstrate()).await
}

async fn demonstrate() -> anyhow::Result<()> {
    println!("Starting etcd and kube-apiserver on loopback");
    let env = TestEnv::start().await?;
    let factory = summary::builder()?.connect(env.config()).await?;
    summary::register(&factory);

    let mut outcome = Ok(());
    factory.run(async { outcome = act_as_a_user(&env).await }).await?;
    outcome?;
    println!("The controller did every step");
    Ok(())
}

async fn act_as_a_user(env: &TestEnv) -> anyhow::Result<()> {
    let (user, namespace) = (SharedControllerFactory::new(env.client()?), env.namespace().await?);
    let (deployments, config_maps) = (apps::new(&user).deployment(), core::new(&user).config_map());
    let expect = async |step, replicas| expect_summary(&config_maps, &namespace, step, replicas).await;
    let params = PatchParams::default();

    deployments.create(&web(&namespace)?).await?;
    expect("create Deployment web", Some("2")).await?;

    deployments.patch(&namespace, "web", &Patch::Merge(json!({"spec": {"replicas": 5}})), &params).await?;
    expect("scale it to 5", Some("5")).await?;

    config_maps
        .patch(&namespace, "web-summary", &Patch::Merge(json!({"data": {"replicas": "99"}})), &params)
        .await?;
    expect("set the summary to 99", Some("5")).await?;

    config_maps.delete(&namespace, "web-summary", &DeleteParams::default()).await?;
    expect("delete the summary", Some("5")).await?;

    deployments.delete(&namespace, "web", &DeleteParams::default()).await?;
    expect("delete the Deployment", None).await
}

/// Waits until the server has a summary with these replicas, or none, and prints what it has.
async fn expect_summary(
    config_maps: &ConfigMapController,
    namespace: &str,
    step: &str,
    replicas: Option<&str>,
) -> anyhow::Result<()> {
    let seen =
        eventually("the summary to follow", async || match config_maps.get(namespace, "web-summary").await {
            Ok(summary) => {
                let data = summary.data?;
                let (found, images) = (data.get("replicas")?, data.get("images")?);
                (Some(&**found) == replicas).then(|| format!("has replicas={found} images={images}"))
            }
            Err(error) => (error.is_not_found() && replicas.is_none()).then(|| "is gone".to_owned()),
        });
    let seen = seen.await.with_context(|| format!("the controller did not answer the step {step:?}"))?;
    println!("  {step:<22} -> ConfigMap web-summary {seen}");
    Ok(())
}

fn web(namespace: &str) -> serde_json::Result<Deployment> {
    serde_json::from_value(json!({
        "metadata": {"namespace": namespace, "name": "web", "labels": {summary::LABEL: "true"}},
        "spec": {
            "replicas": 2,
            "selector": {"matchLabels": {"app": "web"}},
            "template": {
                "metadata": {"labels": {"app": "web"}},
                "spec": {"containers": [{"name": "web", "image": "nginx:1.29"}]},
            },
        },
    }))
}
