//! The client underneath, which is built again when its credentials expire, are refused or are replaced.
//!
//! kube keeps what a credential plugin printed until it expires, and a token file for a minute. Only a new client asks
//! again.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Config, client::Body};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tower::{ServiceExt, util::BoxCloneSyncService};

use crate::{Error, ErrorKind, Result, agent::USER_AGENT, proxy, redact, refusal::refuses_credentials};

/// The least time from one renewal to the next, however many requests are refused.
const RENEWAL_GAP: Duration = Duration::from_secs(1);
/// A plugin that has not ended after this long no longer keeps another from starting.
const LONGEST_RENEWAL: Duration = Duration::from_secs(60);
/// How often a certificate is renewed while each renewal brings one that has expired, perhaps only by our clock.
const EXPIRED_RETRY: Duration = Duration::from_secs(10);
const NO_SERVER: &str = "a mock has no server";

/// The body of an answer.
pub(crate) type Incoming = UnsyncBoxBody<Bytes, kube::Error>;
/// Sends requests with one set of credentials.
pub(crate) type Link = BoxCloneSyncService<Request<Body>, Response<Incoming>, kube::Error>;

/// On a GET: its answer is long, and gets a connection to itself.
#[derive(Clone)]
pub(crate) struct Bulky;
/// On an answer: it fails within 30 s of the server's going silent.
#[derive(Clone)]
pub(crate) struct Pinged;

pub(crate) enum Connection {
    /// A client from outside, which cannot be built again, and may have kube's retries on.
    Supplied { client: Client, echo: OnceLock<Client> },
    /// `facade` is what users get. It sends through whichever client is the present one.
    Built { source: Arc<Source>, facade: OnceLock<Client> },
    /// What a mock has. Every request fails, and no runtime is needed until one is made.
    Absent(OnceLock<Client>),
}

pub(crate) struct Source {
    /// Drives every client of this source, whichever runtime's request brought about its renewal.
    runtime: Handle,
    state: Mutex<State>,
}

struct State {
    client: BuiltClient,
    /// How often `client` was replaced.
    generation: u64,
    renewal: Option<Renewal>,
}

/// A link, with the configuration that its credentials came from.
#[derive(Clone)]
struct BuiltClient {
    config: Arc<Config>,
    link: Link,
    /// When the client certificate is to be renewed.
    renew_at: Option<Timestamp>,
}

/// Holds a result once it has ended.
type Outcome = watch::Receiver<Option<Result<(), String>>>;

struct Renewal {
    begins: Instant,
    outcome: Outcome,
}

impl Connection {
    pub fn supplied(client: Client) -> Self {
        Self::Supplied { client, echo: OnceLock::new() }
    }

    /// Builds a client that the present runtime drives.
    pub fn build(mut config: Config) -> Result<Self> {
        let invalid = |why: String| Error::new("set up the API client", ErrorKind::Invalid(why));
        // kube's retries repeat a create that may have succeeded.
        config.default_retry = false;
        config.proxy_url =
            config.proxy_url.map(|url| proxy::parse(&url.to_string())).transpose().map_err(invalid)?;
        if !config.headers.iter().any(|(name, _)| name == header::USER_AGENT) {
            config.headers.push((header::USER_AGENT, USER_AGENT.clone()));
        }
        let runtime = Handle::try_current().map_err(|error| invalid(error.to_string()))?;
        let client = client_for(Arc::new(config)).map_err(invalid)?;
        let state = Mutex::new(State { client, generation: 0, renewal: None });
        Ok(Self::Built { source: Arc::new(Source { runtime, state }), facade: OnceLock::new() })
    }

    pub fn config(&self) -> Option<Arc<Config>> {
        match self {
            Self::Supplied { .. } | Self::Absent(_) => None,
            Self::Built { source, .. } => Some(source.state.lock().client.config.clone()),
        }
    }

    pub fn client(&self) -> &Client {
        match self {
            Self::Supplied { client, .. } => client,
            Self::Built { source, facade } => facade.get_or_init(|| source.facade()),
            Self::Absent(client) => client.get_or_init(|| {
                let refuse = async |_: Request<Body>| Err::<Response<Body>, _>(NO_SERVER);
                Client::new(tower::service_fn(refuse), "default")
            }),
        }
    }

    /// Names the present credentials. Read it before a request is sent, for [`renew`](Self::renew).
    pub fn generation(&self) -> u64 {
        match self {
            Self::Supplied { .. } | Self::Absent(_) => 0,
            Self::Built { source, .. } => source.state.lock().generation,
        }
    }

    /// Sends a request exactly once.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, kube::Error> {
        match self {
            Self::Supplied { client, echo } => {
                request.headers_mut().insert(header::USER_AGENT, USER_AGENT.clone());
                Ok(client.send(unrepeatable(echo, request).await?).await?.map(Incoming::new))
            }
            Self::Built { source, .. } => source.present().await.0.oneshot(request).await,
            Self::Absent(_) => Err(kube::Error::Service(NO_SERVER.into())),
        }
    }

    /// Waits for credentials that are newer than the `refused` generation. False if they cannot change.
    pub async fn renew(&self, refused: u64) -> Result<bool, String> {
        let Self::Built { source, .. } = self else { return Ok(false) };
        source.renew(refused).await
    }

    /// Sends later requests as `other` does.
    pub fn take_credentials_of(&self, other: &Self) {
        if let (Self::Built { source, .. }, Self::Built { source: other, .. }) = (self, other) {
            let client = other.state.lock().client.clone();
            let mut state = source.state.lock();
            *state = State { client, generation: state.generation + 1, renewal: None };
        }
    }
}

impl Source {
    /// The link and its generation. A client certificate that has expired is renewed first, since a gateway that
    /// checks it may never answer with a 401.
    async fn present(self: &Arc<Self>) -> (Link, u64) {
        let generation = {
            let state = self.state.lock();
            if state.client.renew_at.is_none_or(|at| Timestamp::now() <= at) {
                return (state.client.link.clone(), state.generation);
            }
            state.generation
        };
        // If this fails, an open connection may still work. If none does, the request's error reports the failure.
        drop(self.renew(generation).await);
        let state = self.state.lock();
        (state.client.link.clone(), state.generation)
    }

    async fn renew(self: &Arc<Self>, refused: u64) -> Result<bool, String> {
        let Some(mut outcome) = self.begin_renewal(refused) else { return Ok(false) };
        let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Err("the thread for it failed".to_owned())).map(|()| true)
    }

    /// All requests that were refused with the same credentials share one renewal.
    fn begin_renewal(self: &Arc<Self>, refused: u64) -> Option<Outcome> {
        // Held until the renewal is noted, so that no two begin for one refusal.
        let mut state = self.state.lock();
        if state.generation != refused {
            return Some(watch::channel(Some(Ok(()))).1);
        }
        let config = state.client.config.clone();
        let user = &config.auth_info;
        let files = [&user.token_file, &user.client_certificate];
        if user.exec.is_none() && user.auth_provider.is_none() && files.iter().all(|file| file.is_none()) {
            return None;
        }
        let mut begins = Instant::now();
        if let Some(last) = &state.renewal {
            if last.outcome.borrow().is_none() && last.begins.elapsed() < LONGEST_RENEWAL {
                return Some(last.outcome.clone());
            }
            begins = begins.max(last.begins + RENEWAL_GAP);
        }
        let (report, outcome) = watch::channel(None);
        let source = self.clone();
        // kube blocks while a plugin runs, and a runtime that shuts down would wait for a blocking task of its own.
        // If the thread cannot start, `report` is dropped, which the waiters take for a failure.
        drop(std::thread::Builder::new().name("remuda-credentials".to_owned()).spawn(move || {
            std::thread::sleep(begins.saturating_duration_since(Instant::now()));
            let _runtime = source.runtime.enter();
            let built = client_for(config);
            // One lock covers both, so that a refusal of the new client cannot join the renewal that made it.
            let mut state = source.state.lock();
            report.send_replace(Some(built.map(|client| {
                // Credentials that were replaced meanwhile are newer than these.
                if Arc::ptr_eq(&state.client.config, &client.config) {
                    state.client = client;
                    state.generation += 1;
                }
            })));
        }));
        state.renewal = Some(Renewal { begins, outcome: outcome.clone() });
        Some(outcome)
    }

    fn facade(self: &Arc<Self>) -> Client {
        let source = self.clone();
        let service = tower::service_fn(move |request| {
            let source = source.clone();
            async move {
                let (link, generation) = source.present().await;
                let answer = link.oneshot(request).await;
                let is_refused = match &answer {
                    Ok(answer) => answer.status() == StatusCode::UNAUTHORIZED,
                    Err(error) => refuses_credentials(&ErrorKind::Connection(redact::client_failure(error))),
                };
                if is_refused {
                    source.begin_renewal(generation);
                }
                answer
            }
        });
        let _runtime = self.runtime.enter();
        let namespace = self.state.lock().client.config.default_namespace.clone();
        Client::new(service, namespace)
    }
}

fn client_for(original: Arc<Config>) -> Result<BuiltClient, String> {
    let began = Timestamp::now();
    let mut config = Config::clone(&original);
    let user = &mut config.auth_info;
    // kube sends a token file as it is, line break and all. Such a token is read again only after a 401.
    let text = user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(text) = text.filter(|text| user.token.is_none() && text.trim() != text) {
        user.token = Some(text.trim().into());
    }
    #[cfg(feature = "ring")]
    let built = crate::link::build(config);
    // kube alone knows which TLS the program has chosen.
    #[cfg(not(feature = "ring"))]
    let built = Client::try_from(config).map(|client| {
        let expiry = *client.valid_until();
        let link = Link::new(tower::service_fn(move |request| {
            let client = client.clone();
            async move { Ok(client.send(request).await?.map(Incoming::new)) }
        }));
        (link, expiry)
    });
    let (link, expiry) = built.map_err(|error| redact::client_failure(&error))?;
    let retry = Timestamp::now().checked_add(EXPIRED_RETRY).ok();
    let renew_at = if expiry.is_some_and(|expiry| expiry < began) { retry } else { expiry };
    Ok(BuiltClient { config: original, link, renew_at })
}

/// kube retries only a request whose body it can clone. It cannot clone the body of an answer, so the body is made
/// one, by a client that echoes it. There is no more direct way to get such a body.
async fn unrepeatable(echo: &OnceLock<Client>, request: Request<Body>) -> Result<Request<Body>, kube::Error> {
    let service = tower::service_fn(async |request: Request<Body>| {
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let (head, body) = request.into_parts();
    let echoed = echo.get_or_init(|| Client::new(service, "")).send(Request::new(body)).await?;
    Ok(Request::from_parts(head, echoed.into_body()))
}
