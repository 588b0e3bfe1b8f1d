//! Sending: deadlines, retries, and turning answers into errors.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use kube::{
    Client, Config,
    api::ValidationDirective,
    client::Body,
    core::{Status, response::StatusDetails},
};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Error, ErrorKind, Impersonation, Key, RateLimit, RawObject, RequestObserver, ResourceType, Result, Verb,
    WriteObserver, discovery::Catalog, redact, warning,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(86_400);
const MOST_ATTEMPTS: u32 = 5;
const LARGEST_ERROR_BODY: usize = 16 << 20;

/// Builds a client whose own retries are off, since kube's repeat a create that may have succeeded.
fn client_for(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Client::try_from(config).map_err(|error| {
        Error::new("set up the API client", ErrorKind::Invalid(redact::client_failure(&error)))
    })
}

/// An error's text followed by that of each cause which it does not already include.
pub fn describe_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).take(16) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// A connection to the API server. Cheap to clone; clones share discovery results and the rate limit.
#[derive(Clone)]
pub struct Rest {
    client: Client,
    /// What the client was built from. One that came from outside has none, and may have kube's retries on.
    config: Option<Arc<Config>>,
    /// Made for a client from outside; see [`unrepeatable`].
    echo: Arc<OnceLock<Client>>,
    timeout: Duration,
    headers: Option<Arc<HeaderMap>>,
    limit: Option<Arc<RateLimit>>,
    requests: Option<Arc<dyn RequestObserver>>,
    pub(crate) writes: Option<Arc<dyn WriteObserver>>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) validation: Option<ValidationDirective>,
    warnings: Arc<warning::Logged>,
}

impl fmt::Debug for Rest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rest").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

/// What a request is about, for errors and metrics.
#[derive(Debug, Clone)]
pub(crate) struct Action {
    pub verb: Verb,
    pub resource: Option<ResourceType>,
    pub key: Option<Key>,
}

impl Action {
    pub fn on(verb: Verb, resource: &ResourceType, key: Option<&Key>) -> Self {
        Self { verb, resource: Some(resource.clone()), key: key.cloned() }
    }

    fn writes_a_secret(&self) -> bool {
        self.verb.is_write() && self.resource.as_ref().is_some_and(|resource| resource.is_core("Secret"))
    }

    pub fn fail(&self, kind: ErrorKind) -> Error {
        match &self.resource {
            Some(resource) => Error::request(self.verb, resource, self.key.as_ref(), kind),
            None => Error::new("ask the API server what it serves", kind),
        }
    }
}

impl Rest {
    /// Wraps `client`. Calls time out after 30 s.
    pub fn new(client: Client) -> Self {
        Self {
            client,
            config: None,
            echo: Arc::default(),
            timeout: DEFAULT_TIMEOUT,
            headers: None,
            limit: None,
            requests: None,
            writes: None,
            catalog: Arc::default(),
            validation: None,
            warnings: Arc::default(),
        }
    }

    /// Connects as the kubeconfig or the pod's service account says, and checks that the server answers.
    pub async fn try_default() -> Result<Self> {
        let config = Config::infer().await.map_err(|error| {
            // A YAML error goes on to quote the lines around the fault, which may hold credentials.
            let text = error.to_string();
            Error::new(
                "load the kubeconfig",
                ErrorKind::Invalid(text.lines().next().unwrap_or_default().to_owned()),
            )
        })?;
        Self::connect(config).await
    }

    /// Connects as `config` says, and checks within 10 s that the server answers and knows us.
    pub async fn connect(config: Config) -> Result<Self> {
        let url = &config.cluster_url;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let address = format!("{}{port}", url.host().unwrap_or_default());
        let rest = Self { config: Some(Arc::new(config.clone())), ..Self::new(client_for(config)?) };
        match rest.clone().with_timeout(Duration::from_secs(10)).get_path("/version").await {
            Err(error) if !error.is_forbidden() => {
                Err(Error::new(format_args!("reach {address}"), error.kind().clone()))
            }
            _ => Ok(rest),
        }
    }

    /// Sets the time, at most a day, that a call may take with its retries.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_TIMEOUT), ..self }
    }

    /// Limits the rate of requests. Waiting for the limit does not count toward the timeout.
    #[must_use]
    pub fn with_rate_limit(self, limit: RateLimit) -> Self {
        Self { limit: Some(Arc::new(limit)), ..self }
    }

    /// Reports writes to `observer`.
    #[must_use]
    pub fn with_write_observer(self, observer: Arc<dyn WriteObserver>) -> Self {
        Self { writes: Some(observer), ..self }
    }

    /// Reports requests to `observer`.
    #[must_use]
    pub fn with_request_observer(self, observer: Arc<dyn RequestObserver>) -> Self {
        Self { requests: Some(observer), ..self }
    }

    /// Says what the server does with a field that it does not know, in a create, update or patch. By default it drops
    /// the field with a warning.
    #[must_use]
    pub fn with_field_validation(self, validation: ValidationDirective) -> Self {
        Self { validation: Some(validation), ..self }
    }

    /// Acts as somebody else.
    pub fn with_impersonation(self, identity: &Impersonation) -> Result<Self> {
        if self.config.as_ref().is_some_and(|config| config.auth_info.impersonate.is_some()) {
            let why = "the kubeconfig already impersonates, and the two identities would be mixed".to_owned();
            return Err(Error::new(format_args!("impersonate {:?}", identity.user), ErrorKind::Invalid(why)));
        }
        Ok(Self { headers: Some(Arc::new(identity.headers()?)), ..self })
    }

    /// The same identity without the rate limit and the write observer, on connections of its own that the present
    /// runtime drives. A client that was given to [`new`](Self::new) cannot be built again, so it stays shared.
    pub fn independent(&self) -> Result<Self> {
        let client = match &self.config {
            Some(config) => client_for(Config::clone(config))?,
            None => self.client.clone(),
        };
        Ok(Self { client, limit: None, writes: None, ..self.clone() })
    }

    /// The kube client underneath. Requests made on it get none of this type's services.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The time that a call may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Sends a request and reads the whole answer.
    pub(crate) async fn call(&self, action: Action, request: Request<Vec<u8>>) -> Result<RawObject> {
        let BodyStream { body, action, deadline, allowed, warnings } = self.open(action, request).await?;
        match timeout_at(deadline, body.collect_bytes()).await {
            Ok(Ok(bytes)) => Ok(RawObject::answer(bytes, warnings)),
            Ok(Err(error)) => Err(action.fail(connection(&error))),
            Err(_) => Err(action.fail(ErrorKind::TimedOut(allowed))),
        }
    }

    /// Sends a request and returns once the headers of a successful answer are in.
    pub(crate) async fn open(&self, action: Action, request: Request<Vec<u8>>) -> Result<BodyStream> {
        if let Some(limit) = &self.limit {
            limit.acquire().await;
        }
        let deadline = Instant::now() + self.timeout;
        let mut request = request.map(Bytes::from);
        if let Some(headers) = &self.headers {
            request.headers_mut().extend(HeaderMap::clone(headers));
        }
        let mut attempt = 1;
        loop {
            let started = Instant::now();
            let outcome = timeout_at(deadline, self.attempt(&action, request.clone())).await;
            let outcome = outcome.unwrap_or(Err((None, ErrorKind::TimedOut(self.timeout))));
            if let Some(observer) = &self.requests {
                let code =
                    outcome.as_ref().map_or_else(|(code, _)| *code, |answer| Some(answer.status().as_u16()));
                observer.requested(action.verb, action.resource.as_ref(), code, started.elapsed());
            }
            let error = match outcome {
                Ok(answer) => {
                    let warnings = warning::read(answer.headers(), action.writes_a_secret());
                    warnings.iter().for_each(|text| self.warnings.once(action.resource.as_ref(), text));
                    return Ok(BodyStream {
                        warnings,
                        body: answer.into_body(),
                        action,
                        deadline,
                        allowed: self.timeout,
                    });
                }
                Err((_, kind)) => action.fail(kind),
            };
            match retry_delay(action.verb, &error, attempt) {
                Some(delay) if Instant::now() + delay < deadline => sleep(delay).await,
                _ => return Err(error),
            }
            attempt += 1;
        }
    }

    async fn attempt(
        &self,
        action: &Action,
        request: Request<Bytes>,
    ) -> Result<Response<Body>, (Option<u16>, ErrorKind)> {
        let mut request = request.map(Body::from);
        if self.config.is_none() {
            request = unrepeatable(&self.echo, request).await.map_err(|error| (None, connection(&error)))?;
        }
        let answer = self.client.send(request).await.map_err(|error| (None, connection(&error)))?;
        if answer.status().is_success() {
            return Ok(answer);
        }
        let code = answer.status().as_u16();
        Err((Some(code), refusal(action, answer).await))
    }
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

fn connection(error: &kube::Error) -> ErrorKind {
    ErrorKind::Connection(redact::client_failure(error))
}

async fn refusal(action: &Action, answer: Response<Body>) -> ErrorKind {
    let (head, body) = answer.into_parts();
    let body = Limited::new(body, LARGEST_ERROR_BODY)
        .collect()
        .await
        .map(|body| body.to_bytes())
        .unwrap_or_default();
    let mut status = serde_json::from_slice::<Status>(&body)
        .ok()
        .filter(|status| !status.message.is_empty())
        .unwrap_or_else(|| Status::failure(&format!("the server answered {}", head.status), ""));
    status.code = head.status.as_u16();
    // A 404 about an object names it. Any other is about the path.
    if status.code == 404 && status.details.as_ref().is_none_or(|details| details.name.is_empty()) {
        return ErrorKind::NotServed;
    }
    if let Some(seconds) =
        head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok())
    {
        status.details.get_or_insert_with(no_details).retry_after_seconds = seconds;
    }
    redact::drop_echoed_patch(&mut status);
    if action.writes_a_secret() {
        redact::secret_refusal(&mut status);
    }
    ErrorKind::Refused(status.boxed())
}

fn no_details() -> StatusDetails {
    let text = String::new;
    StatusDetails {
        name: text(),
        group: text(),
        kind: text(),
        uid: text(),
        causes: Vec::new(),
        retry_after_seconds: 0,
    }
}

/// A 429 means that the request was not looked at. After a 503 or 504 it may have been, so only reads repeat.
fn retry_delay(verb: Verb, error: &Error, attempt: u32) -> Option<Duration> {
    let repeatable = match error.status()?.code {
        429 => true,
        503 | 504 => !verb.is_write() && verb != Verb::Watch,
        _ => false,
    };
    let backoff = Duration::from_millis(50 << attempt).mul_f64(1.0 + fastrand::f64() / 2.0);
    (repeatable && attempt < MOST_ATTEMPTS).then(|| error.retry_after().unwrap_or_default() + backoff)
}

/// The body of a list or a watch, as it arrives.
pub struct BodyStream {
    body: Body,
    action: Action,
    deadline: Instant,
    allowed: Duration,
    warnings: Vec<String>,
}

impl BodyStream {
    /// Gives the rest of the body `allowed` from now to arrive.
    pub fn allow(&mut self, allowed: Duration) {
        self.allowed = allowed.min(LONGEST_TIMEOUT);
        self.deadline = Instant::now() + self.allowed;
    }

    /// The next piece, or `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            match timeout_at(self.deadline, self.body.frame()).await {
                Err(_) => return Err(self.fail(ErrorKind::TimedOut(self.allowed))),
                Ok(None) => return Ok(None),
                Ok(Some(Err(error))) => return Err(self.fail(connection(&error))),
                Ok(Some(Ok(frame))) => {
                    if let Ok(data) = frame.into_data() {
                        return Ok(Some(data));
                    }
                }
            }
        }
    }

    /// An error about this request.
    pub fn fail(&self, kind: ErrorKind) -> Error {
        self.action.fail(kind)
    }
}

impl fmt::Debug for BodyStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyStream").field("action", &self.action).finish_non_exhaustive()
    }
}
