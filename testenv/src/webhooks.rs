//! Runs a user's admission and conversion webhooks on loopback, and registers them with the test's API server.

use std::{net::TcpListener, time::Duration};

use k8s_openapi::{
    api::core::v1::ConfigMap, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use remuda_generic::{Selector, SharedControllerFactory};
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Change, Endpoint, Refusal, Rule, Timings, WebhookServer, Webhooks};
use serde_json::{Value, json};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    Result, TestEnv,
    admin::{Admin, object_path},
    error::Context,
    eventually,
    support::debug_with,
};

const ACTION: &str = "run the webhooks";
/// The label of the probe: a ConfigMap whose dry-run create shows whether the API server calls the webhooks.
const PROBE: &str = "remuda-testenv/probe";
const DRY_RUN: &str = "/api/v1/namespaces/default/configmaps?dryRun=All";
const ARRIVED: &str = "the probe has passed both configurations";

/// Webhooks that the API server calls. Dropping this value leaves them registered and unreachable, as a crash would.
#[must_use]
pub struct RunningWebhooks {
    admin: Admin,
    name: String,
    probe: Value,
    shutdown: CancellationToken,
    operator: AbortOnDropHandle<Result<(), remuda_operator::Error>>,
}

impl TestEnv {
    /// Installs `crds`, runs `webhooks` and `factory` as an operator on loopback, and waits until the server calls them.
    ///
    /// Tests that share a server each need their own name for the webhooks, and their own kind or selector. This method
    /// needs the feature `webhook`.
    pub async fn run_webhooks(
        &self,
        factory: &SharedControllerFactory,
        webhooks: Webhooks,
        crds: impl IntoIterator<Item = CustomResourceDefinition>,
    ) -> Result<RunningWebhooks> {
        let crds: Vec<_> = crds.into_iter().collect();
        let namespace = self.namespace().await?;
        let listener = TcpListener::bind("127.0.0.1:0").cannot(ACTION)?;
        let endpoint =
            Endpoint::url(&format!("https://{}", listener.local_addr().cannot(ACTION)?)).cannot(ACTION)?;
        let certificates = Certificates::secret(&format!("{namespace}/webhooks")).cannot(ACTION)?;
        let name = webhooks.name().to_owned();
        let server = WebhookServer::new(with_probe(webhooks, &namespace)?, endpoint, certificates)
            .listener(listener)
            .timings(Timings { linger: Duration::ZERO, ..Timings::default() });

        let shutdown = CancellationToken::new();
        let operator =
            Operator::new(factory).crds(crds).webhooks(server).run(shutdown.clone().cancelled_owned());
        let mut operator = AbortOnDropHandle::new(tokio::spawn(operator));
        let admin = self.admin_client()?;
        let probe = json!({ "metadata": { "name": namespace, "labels": { PROBE: namespace } } });
        let is_called =
            async || admin.post(DRY_RUN, &probe).await.err().filter(|e| e.to_string().contains(ARRIVED));
        tokio::select! {
            ended = &mut operator => {
                ended.cannot(ACTION)?.cannot(ACTION)?;
                return Err("the factory has stopped").cannot(ACTION);
            }
            called = eventually("the server to call the webhooks", is_called) => drop(called?),
        }
        Ok(RunningWebhooks { admin, name, probe, shutdown, operator })
    }
}

/// Adds a mutating and a validating webhook for the probe. The API server loads each webhook configuration as a whole,
/// so once it calls these two, it calls the user's webhooks too.
fn with_probe(webhooks: Webhooks, id: &str) -> Result<Webhooks> {
    let selector = Selector::from_labels([(PROBE, id)]).cannot(ACTION)?;
    let mark = async |change: &mut Change<ConfigMap>| {
        change.object.immutable = Some(true);
        Ok(())
    };
    let report = async |change: Change<ConfigMap>| match change.object.immutable {
        Some(true) => Err(Refusal::denied(ARRIVED)),
        _ => Ok(()),
    };
    Ok(webhooks
        .defaults_on(Rule::new().labels(selector.clone()), mark)
        .validate_on(Rule::new().labels(selector), report))
}

impl RunningWebhooks {
    /// Stops the operator, deletes its webhook configurations, and waits until the server no longer calls them.
    pub async fn stop(self) -> Result<()> {
        let action = "stop the webhooks";
        self.shutdown.cancel();
        let ended = self.operator.await;
        for kind in ["mutating", "validating"] {
            let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
            self.admin.delete(&object_path(&path, &self.name), &json!({})).await.cannot(action)?;
        }
        let is_admitted = async || self.admin.post(DRY_RUN, &self.probe).await.ok();
        eventually("the server to forget the webhooks", is_admitted).await?;
        ended.cannot(action)?.cannot(action)
    }
}

debug_with!(RunningWebhooks, name);
