//! Sending: deadlines, retries, and turning answers into errors.

use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use kube::{Client, Config, api::ValidationDirective, client::Body};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    BodyStream, Error, ErrorKind, Impersonation, Key, RateLimit, RawObject, ResourceType, Result, Verb,
    body::Answer,
    connection::{Connection, Incoming},
    discovery::Catalog,
    kubeconfig,
    observer::{RequestObserver, WriteObserver},
    proxy, redact,
    refusal::{refusal, refuses_credentials},
    warning,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(86_400);
const MOST_ATTEMPTS: u32 = 5;
/// A watch with no headers after this long, or after a quarter of the timeout, may be held by a proxy.
const HEADERS_PATIENCE: Duration = Duration::from_secs(2);
/// A trial watch lasts a second, so it gets this long however short the timeout is.
const SHORTEST_TRIAL: Duration = Duration::from_secs(2);

/// Boxed, so that a request's code is compiled once and not into each caller.
pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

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
    connection: Arc<Connection>,
    timeout: Duration,
    headers: Option<Arc<HeaderMap>>,
    limit: Option<Arc<RateLimit>>,
    requests: Option<Arc<dyn RequestObserver>>,
    pub(crate) writes: Option<Arc<dyn WriteObserver>>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) validation: Option<ValidationDirective>,
    warnings: Arc<warning::Logged>,
    home: Option<Arc<[String]>>,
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

    pub fn writes_a_secret(&self) -> bool {
        self.verb.is_write() && self.resource.as_ref().is_some_and(|resource| resource.is_core("Secret"))
    }

    pub fn fail(&self, kind: ErrorKind) -> Error {
        match &self.resource {
            Some(resource) => Error::request(self.verb, resource, self.key.as_ref(), kind),
            None => Error::new("ask the API server what it serves", kind),
        }
    }
}

/// The settings of a [`Rest`] that only Remuda's own crates use.
pub trait RestInternals {
    /// A client with no server, for mocks and offline factories.
    fn disconnected() -> Self;
    /// Reports writes to `observer`.
    fn with_write_observer(self, observer: Arc<dyn WriteObserver>) -> Self;
    /// Reports requests to `observer`.
    fn with_request_observer(self, observer: Arc<dyn RequestObserver>) -> Self;
    /// Names the namespaces in which a declared permission holds by default, for the advice on a refused request.
    fn with_home_namespaces(self, home: Option<Arc<[String]>>) -> Self;
}

impl RestInternals for Rest {
    fn disconnected() -> Self {
        Self::on(Connection::Absent(Default::default()))
    }

    fn with_write_observer(self, observer: Arc<dyn WriteObserver>) -> Self {
        Self { writes: Some(observer), ..self }
    }

    fn with_request_observer(self, observer: Arc<dyn RequestObserver>) -> Self {
        Self { requests: Some(observer), ..self }
    }

    fn with_home_namespaces(self, home: Option<Arc<[String]>>) -> Self {
        Self { home, ..self }
    }
}

impl Rest {
    /// Wraps `client`. Calls time out after 30 s.
    pub fn new(client: Client) -> Self {
        Self::on(Connection::supplied(client))
    }

    fn on(connection: Connection) -> Self {
        Self {
            connection: Arc::new(connection),
            timeout: DEFAULT_TIMEOUT,
            headers: None,
            limit: None,
            requests: None,
            writes: None,
            catalog: Arc::default(),
            validation: None,
            warnings: Arc::default(),
            home: None,
        }
    }

    /// Connects as the kubeconfig or the pod's service account says, and checks that the server answers.
    pub async fn try_default() -> Result<Self> {
        Self::connect(kubeconfig::load().await?).await
    }

    /// Connects as `config` says, and checks within 10 s that the server answers and knows us.
    pub async fn connect(config: Config) -> Result<Self> {
        let mut address = proxy::address(&config.cluster_url);
        let rest = Self::on(Connection::build(config)?);
        if let Some(url) = rest.connection.config().and_then(|config| config.proxy_url.clone()) {
            address = format!("{address} through the proxy {}", proxy::address(&url));
        }
        match rest.ping().await {
            Err(error) => Err(Error::new(format_args!("reach {address}"), error.kind().clone())),
            Ok(()) => Ok(rest),
        }
    }

    /// Checks within 10 s that the server answers and knows us. It does not wait for the rate limit.
    pub async fn ping(&self) -> Result<()> {
        let prompt = Self { limit: None, timeout: PING_TIMEOUT, ..self.clone() };
        match prompt.get_path("/version").await {
            Err(error) if !error.is_forbidden() => Err(error),
            _ => Ok(()),
        }
    }

    /// Sends later requests, from this and its clones, with the credentials in `config`. Open watches go on.
    ///
    /// It fails and changes nothing if `config` has another server, CA or default namespace, if the server does not accept the
    /// credentials, or if they lead to another cluster, as they may behind a gateway. The other settings in `config` are ignored.
    pub async fn replace_credentials(&self, config: Config) -> Result<()> {
        let fail = |kind: ErrorKind| Error::new("replace the credentials", kind);
        let invalid = |why: &str| fail(ErrorKind::Invalid(why.to_owned()));
        let present =
            self.connection.config().ok_or_else(|| invalid("the program supplied the kube::Client"))?;
        let server = |config: &Config| {
            let Config { cluster_url, tls_server_name, root_cert, default_namespace, .. } = config.clone();
            (cluster_url, tls_server_name, root_cert, default_namespace)
        };
        if server(&config) != server(&present) {
            return Err(invalid("the server, its CA or the default namespace has changed too"));
        }
        let mut merged = Config::clone(&present);
        merged.auth_info = config.auth_info;
        let new = Self::on(Connection::build(merged)?).with_timeout(PING_TIMEOUT);
        new.ping().await.map_err(|error| fail(error.kind().clone()))?;
        let old = Self { limit: None, timeout: PING_TIMEOUT, ..self.clone() };
        if let (Ok(Some(before)), Ok(Some(after))) = tokio::join!(old.cluster_id(), new.cluster_id())
            && before != after
        {
            return Err(invalid("they lead to another cluster"));
        }
        self.connection.take_credentials_of(&new.connection);
        Ok(())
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

    /// The same connection, for the few requests that must not use up the rate limit or wait for it.
    #[must_use]
    pub fn without_rate_limit(self) -> Self {
        Self { limit: None, ..self }
    }

    /// Says what the server does with a field that it does not know, in a create, update or patch. By default it drops
    /// the field with a warning.
    #[must_use]
    pub fn with_field_validation(self, validation: ValidationDirective) -> Self {
        Self { validation: Some(validation), ..self }
    }

    /// Acts as somebody else.
    pub fn with_impersonation(self, identity: &Impersonation) -> Result<Self> {
        if self.connection.config().is_some_and(|config| config.auth_info.impersonate.is_some()) {
            let why = "the kubeconfig already impersonates, and the two identities would be mixed".to_owned();
            return Err(Error::new(format_args!("impersonate {:?}", identity.user), ErrorKind::Invalid(why)));
        }
        Ok(Self { headers: Some(Arc::new(identity.headers()?)), ..self })
    }

    /// The same identity without the rate limit and the write observer, on connections of its own that the present
    /// runtime drives. A client that was given to [`new`](Self::new) cannot be built again, so it stays shared.
    pub fn independent(&self) -> Result<Self> {
        let connection = match self.connection.config() {
            Some(config) => Arc::new(Connection::build(Config::clone(&config))?),
            None => self.connection.clone(),
        };
        Ok(Self { connection, limit: None, writes: None, ..self.clone() })
    }

    /// The kube client underneath. Requests made on it get renewed credentials, and no other of this type's services.
    pub fn client(&self) -> &Client {
        self.connection.client()
    }

    /// The time that a call may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Sends a request and reads the whole answer.
    pub(crate) fn call(&self, action: Action, request: Request<Vec<u8>>) -> Pending<'_, RawObject> {
        Box::pin(async move { self.send(action, request, None).await?.collect().await })
    }

    /// Sends a request and returns once the server has accepted it. A watch comes with a `trial`; see
    /// [`attempt_watch`](Self::attempt_watch).
    pub(crate) fn open(
        &self,
        action: Action,
        request: Request<Vec<u8>>,
        trial: Option<Request<Vec<u8>>>,
    ) -> Pending<'_, BodyStream> {
        Box::pin(self.send(action, request, trial))
    }

    async fn send(
        &self,
        action: Action,
        request: Request<Vec<u8>>,
        trial: Option<Request<Vec<u8>>>,
    ) -> Result<BodyStream> {
        if let Some(limit) = &self.limit {
            limit.acquire().await;
        }
        let deadline = Instant::now() + self.timeout;
        let request = request.map(Bytes::from);
        let trial = trial.map(|trial| trial.map(Bytes::from));
        let mut renewed = false;
        let mut attempt = 1;
        let answer = loop {
            let credentials = self.connection.generation();
            let outcome = match &trial {
                Some(trial) => self.attempt_watch(&action, request.clone(), trial.clone(), deadline).await,
                None => self.attempt(&action, request.clone(), deadline).await.map(Answer::Begun),
            };
            let error = match outcome {
                Ok(answer) => break answer,
                Err(error) => error,
            };
            // The server authenticates before it looks at a request, so a write may be sent again too.
            if refuses_credentials(error.kind()) && !renewed {
                renewed = true;
                let why = match timeout_at(deadline, self.connection.renew(credentials)).await {
                    Ok(Ok(true)) if attempt < MOST_ATTEMPTS => None,
                    Ok(Ok(_)) => return Err(error),
                    Ok(Err(why)) => Some(why),
                    Err(_) => Some("they did not come in time".to_owned()),
                };
                if let Some(why) = why {
                    return Err(error.with_advice(format!("cannot get new credentials: {why}")));
                }
            } else {
                match retry_delay(action.verb, &error, attempt) {
                    Some(delay) if Instant::now() + delay < deadline => sleep(delay).await,
                    _ => return Err(error),
                }
            }
            attempt += 1;
        };
        let warnings = match &answer {
            Answer::Begun(answer) => warning::read(answer.headers(), action.writes_a_secret()),
            Answer::Held(_) => Vec::new(),
        };
        warnings.iter().for_each(|text| self.warnings.once(action.resource.as_ref(), text));
        Ok(BodyStream { answer, action, deadline, allowed: self.timeout, warnings })
    }

    /// Some proxies hold a watch's headers until its first event, so that a quiet watch looks like a request that is
    /// lost, or slow to be refused. `trial` is the same watch for one second. Its end makes such a proxy let go of the
    /// headers, and its answer stands for that of the watch.
    async fn attempt_watch(
        &self,
        action: &Action,
        request: Request<Bytes>,
        trial: Request<Bytes>,
        deadline: Instant,
    ) -> Result<Answer> {
        let mut headers = Box::pin({
            let rest = self.clone();
            let action = action.clone();
            async move { rest.attempt(&action, request, Instant::now() + LONGEST_TIMEOUT).await }
        });
        let tried = async {
            sleep(HEADERS_PATIENCE.min(self.timeout / 4)).await;
            self.attempt(action, trial, deadline.max(Instant::now() + SHORTEST_TRIAL)).await
        };
        tokio::select! {
            biased;
            answer = &mut headers => answer.map(Answer::Begun),
            tried = tried => tried.map(|_| Answer::Held(headers)),
        }
    }

    /// Sends a request once, and returns with the headers of a successful answer.
    async fn attempt(
        &self,
        action: &Action,
        mut request: Request<Bytes>,
        deadline: Instant,
    ) -> Result<Response<Incoming>> {
        if let Some(headers) = &self.headers {
            request.headers_mut().extend(HeaderMap::clone(headers));
        }
        let started = Instant::now();
        let uri = request.uri().clone();
        let mut code = None;
        let exchange = async {
            let answer =
                self.connection.send(request.map(Body::from)).await.map_err(|error| connection(&error))?;
            code = Some(answer.status().as_u16());
            if answer.status().is_success() { Ok(answer) } else { Err(refusal(action, answer).await) }
        };
        let outcome = timeout_at(deadline, exchange).await.unwrap_or(Err(ErrorKind::TimedOut(self.timeout)));
        if let Some(observer) = &self.requests {
            observer.requested(action.verb, action.resource.as_ref(), code, started.elapsed());
            if let Some(resource) = &action.resource {
                let key = action.key.as_ref();
                observer.exchanged(&crate::observer::Exchange {
                    verb: action.verb,
                    resource,
                    key,
                    code,
                    uri: &uri,
                });
            }
        }
        outcome.map_err(|kind| match &action.resource {
            // What is refused to somebody else is no permission of ours.
            Some(resource) if self.headers.is_none() => {
                action.fail(kind).with_declaration(resource, self.home.as_deref())
            }
            _ => action.fail(kind),
        })
    }
}

pub(crate) fn connection(error: &kube::Error) -> ErrorKind {
    ErrorKind::Connection(redact::client_failure(error))
}

/// A 429 means that the request was not looked at. After a 503 or 504 it may have been, so only reads repeat.
fn retry_delay(verb: Verb, error: &Error, attempt: u32) -> Option<Duration> {
    let repeatable = match error.status()?.code {
        429 => true,
        503 | 504 => !verb.is_write() && verb != Verb::Watch,
        _ => false,
    };
    let backoff =
        crate::retry::doubled(Duration::from_millis(100), attempt).mul_f64(1.0 + fastrand::f64() / 2.0);
    (repeatable && attempt < MOST_ATTEMPTS).then(|| error.retry_after().unwrap_or_default() + backoff)
}
