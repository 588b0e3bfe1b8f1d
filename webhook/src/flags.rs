//! The command-line flags of a webhook server.

use std::path::PathBuf;

use remuda_operator::{
    __private::{InvalidFlags, declare_webhooks},
    Error, Setup,
};

use crate::{Certificates, ClientCertificate, Endpoint, WebhookServer, Webhooks};

/// The flags that say where an operator serves its webhooks. Flatten them into the program's own flags, for a
/// [`CommandLine`](remuda_operator::CommandLine).
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct WebhookFlags {
    /// Serve the webhooks here, such as 127.0.0.1:9443, or :9443 for every interface.
    #[arg(long, value_name = "HOST:PORT", help_heading = "Webhooks")]
    webhook_listen: Option<String>,
    /// Keep the webhooks' certificates in this Secret.
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = Certificates::secret, help_heading = "Webhooks")]
    webhook_secret: Option<Certificates>,
    /// Have the API server call the webhooks through this Service. The default port is 443.
    #[arg(long, value_name = "NAMESPACE/NAME[:PORT]", value_parser = Endpoint::service, help_heading = "Webhooks")]
    webhook_service: Option<Endpoint>,
    /// Have the API server call the webhooks at this https URL, and not through a Service.
    #[arg(long, value_name = "URL", value_parser = Endpoint::url, conflicts_with = "webhook_service", help_heading = "Webhooks")]
    webhook_url: Option<Endpoint>,
    /// Answer only a caller whose client certificate a CA in this PEM file has signed.
    #[arg(long, value_name = "FILE", help_heading = "Webhooks")]
    webhook_client_ca: Option<PathBuf>,
    /// Also require this common name, such as kube-apiserver. Give it if the CA signs for other clients too.
    #[arg(long, value_name = "NAME", requires = "webhook_client_ca", help_heading = "Webhooks")]
    webhook_client_name: Option<String>,
    /// Serve no webhooks.
    #[arg(long, conflicts_with_all = ["webhook_service", "webhook_url"], help_heading = "Webhooks")]
    no_webhooks: bool,
}

impl WebhookFlags {
    /// The server that the flags ask for, to pass to `Operator::webhooks`.
    ///
    /// A program with a [default namespace](remuda_operator::CommandLine::default_namespace) has one unless it is given
    /// `--no-webhooks`. Any other has one only if it is given an address, a Secret, and a Service or a URL.
    pub fn server(self, webhooks: Webhooks, setup: &mut Setup) -> Result<Option<WebhookServer>, Error> {
        let home = declare_webhooks(setup, &webhooks.name).filter(|_| !self.no_webhooks);
        let (mut address, mut certificates) = (self.webhook_listen, self.webhook_secret);
        let mut endpoint = self.webhook_service.or(self.webhook_url);
        if let Some(home) = home {
            let invalid = |error: crate::Error| InvalidFlags(error.to_string());
            address.get_or_insert_with(|| ":9443".to_owned());
            certificates =
                Some(certificates.map_or_else(|| Certificates::secret(home.as_str()), Ok).map_err(invalid)?);
            endpoint = Some(endpoint.map_or_else(|| Endpoint::service(home.as_str()), Ok).map_err(invalid)?);
        }
        let missing = match (address, certificates, endpoint) {
            _ if self.no_webhooks => return Ok(None),
            (None, None, None) => return Ok(None),
            (Some(address), Some(certificates), Some(endpoint)) => {
                let named = |ca| {
                    self.webhook_client_name
                        .iter()
                        .fold(ca, |ca: ClientCertificate, name| ca.common_name(name))
                };
                let client = self.webhook_client_ca.map(ClientCertificate::signed_by_file).map(named);
                let server = WebhookServer::new(webhooks, endpoint, certificates).listen(&address);
                return Ok(Some(server.require_client_certificate(client)));
            }
            (None, ..) => "--webhook-listen",
            (_, None, _) => "--webhook-secret",
            (.., None) => "--webhook-service or --webhook-url",
        };
        Err(InvalidFlags(format!("the webhooks also need {missing}")).into())
    }
}
