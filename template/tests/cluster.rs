//! The operator on a real API server.

use std::net::TcpListener;

use kube::CustomResourceExt;
use remuda_core_v1::{ConfigMap, prelude::*};
use remuda_operator::Deploy;
use remuda_testenv::{TestEnv, eventually, explore::Outcome};
use remuda_webhook::{Certificates, Endpoint, WebhookServer};

use {{ crate_name }}::{NAME, api::*, operator, register, webhooks};

#[tokio::test(flavor = "multi_thread")]
async fn it_works_under_its_printed_roles() -> anyhow::Result<()> {
    let env = TestEnv::start().await?;
    let home = env.namespace().await?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = Endpoint::url(&format!("https://{}", listener.local_addr()?))?;
    let certificates = Certificates::secret(&format!("{home}/{NAME}"))?;
    let server = || WebhookServer::new(webhooks(), endpoint.clone(), certificates.clone());

    let offline = SharedControllerFactory::builder().offline();
    let printing = operator(&offline, &home)?.webhooks(server());
    let deployed = env.deploy(printing.manifests(&Deploy::new(&home, NAME)?)?).await?;

    let factory = SharedControllerFactory::builder().connect(deployed.config()).await?;
    let running = operator(&factory, &home)?.webhooks(server().listener(listener));
    let used = tokio::select! {
        ended = running.run(std::future::pending()) => anyhow::bail!("the operator has ended: {ended:?}"),
        used = use_it(&env) => used,
    };
    // A refusal comes first, since it is the likely cause of any other failure.
    let review = deployed.review()?;
    assert!(review.refused.is_empty(), "{review}");
    used
}

async fn use_it(env: &TestEnv) -> anyhow::Result<()> {
    let user = SharedControllerFactory::new(env.client()?);
    let parents = user.controller::<{{ kind }}>();
    let namespace = env.namespace().await?;
    let mut parent = {{ kind }}::new("hello", Default::default());
    parent.metadata.namespace = Some(namespace.clone());

    let mut blank = parent.clone();
    blank.metadata = ObjectMeta { name: None, generate_name: Some("blank-".into()), ..blank.metadata };
    blank.spec.text = Some(" ".into());
    let is_refused = |error: &ClientError| error.to_string().contains("is blank");
    eventually("the validation", async || parents.create(&blank).await.err().filter(is_refused)).await?;

    assert_eq!(parents.create(&parent).await?.spec.text.as_deref(), Some("Hello"));
    let is_ready = |parent: &{{ kind }}| READY.is_true(&parent.status);
    eventually("Ready", async || parents.get(&namespace, "hello").await.ok().filter(is_ready)).await?;
    let child = user.controller::<ConfigMap>().get(&namespace, "hello-text").await?;
    assert_eq!(child.data.unwrap_or_default()["text"], "Hello");
    Ok(())
}

/// Runs the scenario again with each fault, such as a crash at one of the operator's writes, and compares the results.
#[tokio::test(flavor = "multi_thread")]
async fn it_survives_crashes() -> Outcome {
    let env = TestEnv::builder().garbage_collector(true).start().await?;
    env.install_crds([{{ kind }}::crd()]).await?;
    env.explore(register, async |cluster| {
        cluster.create(&{{ kind }}::new("hello", Default::default())).await?;
        cluster.update("hello", |parent: &mut {{ kind }}| parent.spec.text = Some("Hi".into())).await?;
        cluster.delete::<{{ kind }}>("hello").await
    })
    .await?;
    Ok(())
}

/// Changes the spec in ways that the CRD's schema allows, and checks the operator after each change.
#[tokio::test(flavor = "multi_thread")]
async fn it_follows_spec_changes() -> Outcome {
    let env = TestEnv::builder().garbage_collector(true).start().await?;
    env.install_crds([{{ kind }}::crd()]).await?;
    let hello = {{ kind }}::new("hello", Default::default());
    let exploration = env.explore(register, async |cluster| cluster.create(&hello).await);
    let report = exploration.change_spec::<{{ kind }}>("hello").changes(20).await?;
    assert!(report.fields_without_effect.is_empty(), "{report}");
    Ok(())
}
