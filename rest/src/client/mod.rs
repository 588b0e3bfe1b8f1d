//! [`Rest`]: connecting, and the settings of a client. `send` sends the requests that the other modules add.

mod discovery;
#[cfg(feature = "exec")]
mod exec;
mod impersonation;
mod response;
mod send;
mod subresources;
mod verbs;
mod warning;

use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use discovery::DiscoveryCache;
#[cfg(feature = "exec")]
pub use exec::{Exec, ExecOutput, PortStream};
use http::HeaderMap;
pub use impersonation::Impersonation;
use kube::{Client, Config, api::ValidationDirective};
pub use verbs::Representation;

use crate::{
    Error, ErrorKind, RateLimit, Result,
    body::LONGEST_TIMEOUT,
    config::{self, proxy},
    connection::Connection,
    observer::{RequestObserver, WriteObserver},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// Boxed, so that a request's code is compiled once and not into each caller.
type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A client of the API server. Cheap to clone; clones share connections, discovery results and the rate limit.
#[derive(Clone)]
pub struct Rest {
    connection: Arc<Connection>,
    timeout: Duration,
    /// The `Impersonate-*` headers for every request.
    impersonation: Option<Arc<HeaderMap>>,
    limit: Option<Arc<RateLimit>>,
    requests: Option<Arc<dyn RequestObserver>>,
    writes: Option<Arc<dyn WriteObserver>>,
    discovery: Arc<DiscoveryCache>,
    validation: Option<ValidationDirective>,
    warnings: Arc<warning::WarningLog>,
    /// See [`RestInternals::with_home_namespaces`].
    home: Option<Arc<[String]>>,
}

impl fmt::Debug for Rest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rest").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

/// The settings of a [`Rest`] that only Remuda's own crates use.
pub trait RestInternals {
    /// A client with no server, for mocks and offline factories.
    fn disconnected() -> Self;
    /// Sends every write as a dry run, also those of its `kube::Client`, and refuses a request that has no dry run.
    fn with_dry_runs_only(self) -> Self;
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

    fn with_dry_runs_only(self) -> Self {
        Self { connection: Arc::new(Connection::dry_running(self.connection)), ..self }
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
        Self::on(Connection::Supplied { client, echo: Default::default() })
    }

    fn on(connection: Connection) -> Self {
        Self {
            connection: Arc::new(connection),
            timeout: DEFAULT_TIMEOUT,
            impersonation: None,
            limit: None,
            requests: None,
            writes: None,
            discovery: Arc::default(),
            validation: None,
            warnings: Arc::default(),
            home: None,
        }
    }

    /// Connects as the kubeconfig or the pod's service account says, and checks that the server answers.
    pub async fn try_default() -> Result<Self> {
        Self::connect(config::load().await?).await
    }

    /// Connects as `config` says, and checks within 10 s that the server answers and accepts the credentials.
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

    /// Checks within 10 s that the server answers and accepts the credentials. It does not wait for the rate limit.
    pub async fn ping(&self) -> Result<()> {
        let unlimited = Self { limit: None, timeout: PING_TIMEOUT, ..self.clone() };
        match unlimited.get_path("/version").await {
            Err(error) if !error.is_forbidden() => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes this client and its clones send later requests with the credentials in `config`. Open watches continue.
    ///
    /// It fails and changes nothing if `config` has another server, CA or default namespace, if the server does not
    /// accept the credentials, or if they lead to another cluster, as they may behind a gateway. The other settings in
    /// `config` are ignored.
    pub async fn replace_credentials(&self, config: Config) -> Result<()> {
        let fail = |kind: ErrorKind| Error::new("replace the credentials", kind);
        let invalid = |why: &str| fail(ErrorKind::Invalid(why.to_owned()));
        let transport =
            self.connection.renewable().ok_or_else(|| invalid("the program supplied the kube::Client"))?;
        let current = transport.config();
        let server = |config: &Config| {
            let Config { cluster_url, tls_server_name, root_cert, default_namespace, .. } = config.clone();
            (cluster_url, tls_server_name, root_cert, default_namespace)
        };
        if server(&config) != server(&current) {
            return Err(invalid("the server, its CA or the default namespace has changed too"));
        }
        let mut merged = Config::clone(&current);
        merged.auth_info = config.auth_info;
        let new = Self::on(Connection::build(merged)?).with_timeout(PING_TIMEOUT);
        new.ping().await.map_err(|error| fail(error.kind().clone()))?;
        let old = Self { limit: None, timeout: PING_TIMEOUT, ..self.clone() };
        if let (Ok(Some(before)), Ok(Some(after))) = tokio::join!(old.cluster_id(), new.cluster_id())
            && before != after
        {
            return Err(invalid("the new credentials lead to another cluster"));
        }
        new.connection.renewable().inspect(|new| transport.take_credentials_of(new));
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

    /// Removes the rate limit, for the few requests that must neither use it up nor wait for it.
    #[must_use]
    pub fn without_rate_limit(self) -> Self {
        Self { limit: None, ..self }
    }

    /// Sets what the server does with an unknown field in a create, update or patch. By default it drops the field with
    /// a warning.
    #[must_use]
    pub fn with_field_validation(self, validation: ValidationDirective) -> Self {
        Self { validation: Some(validation), ..self }
    }

    /// Sends every request as another user.
    pub fn with_impersonation(self, identity: &Impersonation) -> Result<Self> {
        if self.connection.config().is_some_and(|config| config.auth_info.impersonate.is_some()) {
            let why = "the kubeconfig already impersonates, and the two identities would be mixed".to_owned();
            return Err(Error::new(format_args!("impersonate {:?}", identity.user), ErrorKind::Invalid(why)));
        }
        Ok(Self { impersonation: Some(Arc::new(identity.headers()?)), ..self })
    }

    /// A client with the same identity, but with no rate limit, no write observer, and its own connections, which the
    /// current runtime drives. A `kube::Client` that was given to [`new`](Self::new) cannot be rebuilt, so it stays
    /// shared.
    pub fn independent(&self) -> Result<Self> {
        let connection = match self.connection.config() {
            Some(config) => Arc::new(Connection::build(Config::clone(&config))?),
            None => self.connection.clone(),
        };
        let rest = Self { connection, limit: None, writes: None, ..self.clone() };
        Ok(if self.connection.is_dry_run() { rest.with_dry_runs_only() } else { rest })
    }

    /// A kube client on the same connections. Its requests get renewed credentials, but not this type's deadlines,
    /// retries, rate limit or impersonation.
    pub fn client(&self) -> &Client {
        self.connection.client()
    }

    /// The time that a call may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }
}
