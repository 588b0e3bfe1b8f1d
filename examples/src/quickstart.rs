//! Runs the `summary` and `website` controllers on a control plane of their own, and shows them at work.

use std::process::ExitCode;

use anyhow::Context;
use kube::CustomResourceExt;
use remuda_apps_v1::{self as apps, Deployment, prelude::*};
use remuda_core_v1::{self as core, ConfigMapController};
use remuda_testenv::{PodState, TestEnv, eventually};
use serde_json::json;

use crate::{
    summary,
    website::{
        self,
        api::{AVAILABLE, Website, WebsiteController, WebsiteSpec},
    },
};

/// Fails if a controller misses any step.
pub async fn main() -> ExitCode {
    crate::run(demonstrate()).await
}

async fn demonstrate() -> anyhow::Result<()> {
    println!("Starting etcd, kube-apiserver and kube-controller-manager on loopback");
    let env = TestEnv::builder().workloads(true).start().await?;
    let factory = summary::builder()?.connect(env.config()).await?;
    summary::register(&factory);

    let mut outcome = Ok(());
    factory.run(async { outcome = act_as_a_user(&env).await }).await?;
    outcome?;

    env.install_crds([Website::crd()]).await?;
    let factory = website::builder(Selector::everything())?.connect(env.config()).await?;
    website::register(&factory);
    let mut outcome = Ok(());
    factory.run(async { outcome = open_a_website(&env).await }).await?;
    outcome?;
    println!("The controllers did every step");
    Ok(())
}

/// There is no kubelet, so this plays its part too.
async fn open_a_website(env: &TestEnv) -> anyhow::Result<()> {
    let namespace = env.namespace().await?;
    let websites = SharedControllerFactory::new(env.client()?).controller::<Website>();
    let expect = async |step, message| expect_condition(&websites, &namespace, step, message).await;

    let spec = WebsiteSpec { image: "nginxinc/nginx-unprivileged:stable".into(), ..WebsiteSpec::default() };
    let mut shop = Website::new("shop", spec);
    shop.metadata.namespace = Some(namespace.clone());
    websites.create(&shop).await?;
    expect("create Website shop", Some("Deployment shop: 0 of 1")).await?;

    env.pods(&namespace).make(PodState::Ready).await?;
    expect("its pod becomes ready", None).await
}

/// Waits until the Website awaits what starts with `awaited`, or with none is available, and prints its condition.
async fn expect_condition(
    websites: &WebsiteController,
    namespace: &str,
    step: &str,
    awaited: Option<&str>,
) -> anyhow::Result<()> {
    let seen = eventually("the condition to follow", async || {
        let status = websites.get(namespace, "shop").await.ok()?.status;
        let Some(awaited) = awaited else { return AVAILABLE.is_true(&status).then(|| "True".to_owned()) };
        let message = AVAILABLE.get_message(&status).filter(|message| message.starts_with(awaited))?;
        Some(format!("False ({message})"))
    });
    let seen = seen.await.with_context(|| format!("the controller did not answer the step {step:?}"))?;
    println!("  {step:<22} -> Website shop has Available={seen}");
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
