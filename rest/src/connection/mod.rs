//! What a `Rest` sends its requests through: a transport built from a `Config`, the program's own `kube::Client`, or
//! nothing.

mod dry_run;
mod renewal;
mod user_agent;

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
};

use http::{Request, Response, header};
use kube::{Client, Config, client::Body};
use renewal::RenewingTransport;
use tower::ServiceExt;
use user_agent::USER_AGENT;
pub use user_agent::program_name;

use crate::{Error, ErrorKind, Result, config::proxy, transport::ResponseBody};

const NO_SERVER: &str = "a mock has no server";

pub(crate) enum Connection {
    /// The program's own client. It cannot be rebuilt, and may have kube's retries on. See [`unrepeatable`] for `echo`.
    Supplied { client: Client, echo: OnceLock<Client> },
    /// Built from a `Config`. `client` is made when the program first asks for a `kube::Client`.
    Built { transport: Arc<RenewingTransport>, client: OnceLock<Client> },
    /// For mocks. Every request fails, and no runtime is needed until one is made.
    Absent(OnceLock<Client>),
    /// For previews. It sends each write through `inner` as a dry run.
    DryRun { inner: Arc<Connection>, client: OnceLock<Client> },
}

impl Connection {
    /// The current runtime drives the connections.
    pub fn build(mut config: Config) -> Result<Self> {
        let invalid = |why: String| Error::new("set up the API client", ErrorKind::Invalid(why));
        // kube's retries repeat a create that may have succeeded.
        config.default_retry = false;
        config.proxy_url =
            config.proxy_url.map(|url| proxy::parse(&url.to_string())).transpose().map_err(invalid)?;
        if !config.headers.iter().any(|(name, _)| name == header::USER_AGENT) {
            config.headers.push((header::USER_AGENT, USER_AGENT.clone()));
        }
        Ok(Self::Built {
            transport: RenewingTransport::new(config).map_err(invalid)?,
            client: OnceLock::new(),
        })
    }

    /// `None` unless the connection was built from a `Config`.
    pub fn renewable(&self) -> Option<&Arc<RenewingTransport>> {
        match self {
            Self::Built { transport, .. } => Some(transport),
            Self::DryRun { inner, .. } => inner.renewable(),
            Self::Supplied { .. } | Self::Absent(_) => None,
        }
    }

    pub fn dry_running(inner: Arc<Self>) -> Self {
        Self::DryRun { inner, client: OnceLock::new() }
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(self, Self::DryRun { .. })
    }

    pub fn config(&self) -> Option<Arc<Config>> {
        Some(self.renewable()?.config())
    }

    pub fn client(&self) -> &Client {
        match self {
            Self::Supplied { client, .. } => client,
            Self::Built { transport, client } => client.get_or_init(|| transport.kube_client()),
            Self::Absent(client) => client.get_or_init(|| {
                let refuse = async |_: Request<Body>| Err::<Response<Body>, _>(NO_SERVER);
                Client::new(tower::service_fn(refuse), "default")
            }),
            Self::DryRun { inner, client } => client.get_or_init(|| {
                let real = inner.client().clone();
                let send = move |request| {
                    let real = real.clone();
                    async move { real.send(dry_run::make_harmless(request).await?).await }
                };
                Client::new(tower::service_fn(send), inner.client().default_namespace())
            }),
        }
    }

    /// Sends a request exactly once.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<ResponseBody>, kube::Error> {
        match self {
            Self::Supplied { client, echo } => {
                request.headers_mut().insert(header::USER_AGENT, USER_AGENT.clone());
                Ok(client.send(unrepeatable(echo, request).await?).await?.map(ResponseBody::new))
            }
            Self::Built { transport, .. } => transport.current().await.0.oneshot(request).await,
            Self::Absent(_) => Err(kube::Error::Service(NO_SERVER.into())),
            Self::DryRun { inner, .. } => {
                Box::pin(async { inner.send(dry_run::make_harmless(request).await?).await }).await
            }
        }
    }
}

/// Keeps kube from retrying a request, which it does only if it can clone the body. It cannot clone a response's body,
/// so this passes the body through a client that echoes it. There is no more direct way to get such a body.
async fn unrepeatable(echo: &OnceLock<Client>, request: Request<Body>) -> Result<Request<Body>, kube::Error> {
    let service = tower::service_fn(async |request: Request<Body>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let (head, body) = request.into_parts();
    let echoed = echo.get_or_init(|| Client::new(service, "")).send(Request::new(body)).await?;
    Ok(Request::from_parts(head, echoed.into_body()))
}
