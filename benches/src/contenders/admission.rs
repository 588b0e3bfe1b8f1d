//! Remuda's webhooks. They are a program of their own, so that `bench-remuda` links only what it uses.

use anyhow::{Result, bail};
use k8s_openapi::api::apps::v1::Deployment;
use remuda_benches::{
    protocol::{MOST_REPLICAS, answer, config},
    widget::Widget,
};
use remuda_generic::prelude::*;
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Change, Endpoint, Refusal, WebhookServer, Webhooks};
use serde::de::DeserializeOwned;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let [_, _, folder, port] = &*args else { bail!("unknown job {args:?}") };
    let webhooks = Webhooks::new("bench")
        .defaults(async |change: &mut Change<Widget>| {
            change.object.spec.settings.entry("LOG_LEVEL".into()).or_insert_with(|| "info".into());
            Ok(())
        })
        .validate(async |change: Change<Widget>| check(&change, |widget| widget.spec.replicas.into()))
        .defaults(async |change: &mut Change<Deployment>| {
            change.object.spec.get_or_insert_default().min_ready_seconds.get_or_insert(10);
            Ok(())
        })
        .validate(async |change: Change<Deployment>| {
            check(&change, |deployment| {
                deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1).into()
            })
        });
    let address = format!("127.0.0.1:{port}");
    let endpoint = Endpoint::url(&format!("https://{address}"))?;
    let server = WebhookServer::new(webhooks, endpoint, Certificates::files(folder)).listen(&address);
    let factory = SharedControllerFactory::builder().connect(config().await?).await?;
    let input = async { drop(answer(|_| Ok(String::new())).await) };
    Ok(Operator::new(&factory).webhooks(server).run(input).await?)
}

fn check<K: DeserializeOwned>(change: &Change<K>, replicas_of: fn(&K) -> i64) -> Result<(), Refusal> {
    let replicas = replicas_of(&change.object);
    if change.old().is_some_and(|old| replicas < replicas_of(old)) {
        change.warn("it scales down");
    }
    if replicas > MOST_REPLICAS {
        return Err(Refusal::invalid("spec.replicas", replicas, format!("must be at most {MOST_REPLICAS}")));
    }
    Ok(())
}
