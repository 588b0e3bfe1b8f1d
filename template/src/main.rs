use remuda_core_v1::prelude::*;
use remuda_operator::{CommandLine, Setup};
use remuda_webhook::WebhookFlags;

/// Gives each {{ kind }} a ConfigMap, in the cluster of the current kubeconfig.
#[derive(clap::Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    webhooks: WebhookFlags,
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let set_up = async |args: Args, setup: &mut Setup| {
        let server = args.webhooks.server({{ crate_name }}::webhooks(), setup)?;
        let factory = setup.factory(SharedControllerFactory::builder()).await?;
        let operator = {{ crate_name }}::operator(&factory, setup.namespace())?;
        Ok(if let Some(server) = server { operator.webhooks(server) } else { operator })
    };
    let command_line = CommandLine::new(std::env::args_os());
    command_line.default_namespace("{{ project-name }}-system").run(set_up).await
}
