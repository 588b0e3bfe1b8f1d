//! Runs a user's webhooks for a test.

use std::{net::TcpListener, time::Duration};

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::ConfigMap,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api,
    api::{DeleteParams, ObjectMeta, PostParams},
};
use remuda_generic::{Selector, SharedControllerFactory};
use remuda_operator::Operator;
use remuda_webhook::{Certificates, Change, Endpoint, Refusal, Rule, Timings, WebhookServer, Webhooks};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Result, TestEnv, error::Context, eventually};

const ACTION: &str = "run the webhooks";
/// The label of the ConfigMap by which the server shows that it calls the webhooks. It is never stored.
const PROBE: &str = "remuda-testenv/probe";
const ARRIVED: &str = "the probe has passed both configurations";

/// Webhooks that the API server calls. Dropping it leaves them registered and unreachable, as a crash does.
#[must_use]
pub struct RunningWebhooks {
    client: kube::Client,
    name: String,
    probe: ConfigMap,
    shutdown: CancellationToken,
    operator: AbortOnDropHandle<Result<(), remuda_operator::Error>>,
}

impl TestEnv {
    /// Installs `crds`, runs `webhooks` and `factory` as an operator on loopback, and waits until the server calls them.
    ///
    /// Tests that share a server need their own name for the webhooks, and their own kind or selector. It needs the
    /// feature `webhook`.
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
        let client = self.client()?;
        let labels = Some([(PROBE.to_owned(), namespace.clone())].into());
        let metadata = ObjectMeta { name: Some(namespace), labels, ..ObjectMeta::default() };
        let probe = ConfigMap { metadata, ..ConfigMap::default() };
        let is_called = async || {
            try_create(&client, &probe).await.err().filter(|error| error.to_string().contains(ARRIVED))
        };
        tokio::select! {
            ended = &mut operator => {
                ended.cannot(ACTION)?.cannot(ACTION)?;
                return Err("the factory has stopped").cannot(ACTION);
            }
            called = eventually("the server to call the webhooks", is_called) => drop(called?),
        }
        Ok(RunningWebhooks { client, name, probe, shutdown, operator })
    }
}

async fn try_create(client: &kube::Client, probe: &ConfigMap) -> kube::Result<ConfigMap> {
    let dry_run = PostParams { dry_run: true, field_manager: None };
    Api::namespaced(client.clone(), "default").create(&dry_run, probe).await
}

/// The server takes in each configuration whole, so once it calls these it calls the user's too.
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
        let params = DeleteParams::default();
        Api::<MutatingWebhookConfiguration>::all(self.client.clone())
            .delete(&self.name, &params)
            .await
            .cannot(action)?;
        Api::<ValidatingWebhookConfiguration>::all(self.client.clone())
            .delete(&self.name, &params)
            .await
            .cannot(action)?;
        eventually("the server to forget the webhooks", async || {
            try_create(&self.client, &self.probe).await.ok()
        })
        .await?;
        ended.cannot(action)?.cannot(action)
    }
}

impl std::fmt::Debug for RunningWebhooks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RunningWebhooks").field("name", &self.name).finish_non_exhaustive()
    }
}
