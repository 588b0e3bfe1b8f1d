use clap::Parser;
use remuda_core_v1::prelude::*;
use remuda_operator::Deploy;
use remuda_webhook::{Endpoint, Timings, withdraw};
use tracing_subscriber::EnvFilter;

use {{ crate_name }}::{NAME, operator, webhook_server};

/// Gives each {{ kind }} a ConfigMap, in the cluster of the current kubeconfig.
#[derive(Parser)]
struct Args {
    /// The operator's own namespace.
    #[arg(long, default_value = "{{ project-name }}-system")]
    namespace: String,
    /// Serve /metrics, /healthz, /readyz and /explain here.
    #[arg(long, value_name = "HOST:PORT", default_value = ":8080")]
    listen: String,
    /// Serve the webhooks here.
    #[arg(long, value_name = "HOST:PORT", default_value = ":9443")]
    webhook_listen: String,
    /// Have the API server call the webhooks at this https URL, and not through the Service.
    #[arg(long, value_name = "URL", value_parser = Endpoint::url)]
    webhook_url: Option<Endpoint>,
    /// Serve no webhooks.
    #[arg(long, conflicts_with = "webhook_url")]
    no_webhooks: bool,
    /// Act as the operator's ServiceAccount, and so with just its printed roles.
    #[arg(long, conflicts_with = "print_manifests")]
    as_service_account: bool,
    /// For an operator that is gone: delete its webhook configurations, take its finalizers off, and exit.
    #[arg(long, conflicts_with = "print_manifests")]
    remove_finalizers: bool,
    /// Print what deploys the operator with these flags, and do nothing else.
    #[arg(long)]
    print_manifests: bool,
    /// Also print a Deployment that runs this image.
    #[arg(long, requires = "print_manifests")]
    image: Option<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    // kube logs each failed request, which Remuda reports again with its context.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();

    let builder = SharedControllerFactory::builder();
    let factory = if args.print_manifests {
        builder.offline()
    } else if args.as_service_account {
        let mut config = kube::Config::infer().await?;
        config.auth_info.impersonate = Some(format!("system:serviceaccount:{}:{NAME}", args.namespace));
        builder.connect(config).await?
    } else {
        builder.try_default().await?
    };
    let operator = operator(&factory, &args.namespace)?;
    if args.remove_finalizers {
        withdraw(factory.rest(), NAME, Timings::default()).await?;
        println!("removed the finalizers of {} objects", factory.remove_finalizers().await?);
        return Ok(());
    }
    let mut operator = operator.listen(&*args.listen)?;
    if !args.no_webhooks {
        let service = Endpoint::service(&format!("{}/{NAME}", args.namespace))?;
        let server = webhook_server(args.webhook_url.unwrap_or(service), &args.namespace)?;
        operator = operator.webhooks(server.listen(&args.webhook_listen));
    }
    if args.print_manifests {
        let flags = std::env::args().skip(1).filter(|flag| flag != "--print-manifests");
        let deploy = Deploy::new(&args.namespace, NAME)?.image(args.image).args(flags);
        print!("{}", operator.manifests(&deploy)?);
        return Ok(());
    }
    Ok(operator.run(shutdown_signal()).await?)
}
