//! A transport that is rebuilt when its credentials expire, are refused or are replaced.
//!
//! kube keeps a credential plugin's output until it expires, and a token file's contents for a minute. The only way to
//! make it fetch credentials sooner is to build everything again from the `Config`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Config};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tower::ServiceExt;

use crate::transport::{self, Transport, connection_error, describe_failure, refuses_credentials};

/// The least time from one renewal to the next, however many requests are refused.
const RENEWAL_GAP: Duration = Duration::from_secs(1);
/// If a credential plugin has run for this long, a second run may start beside it.
const LONGEST_RENEWAL: Duration = Duration::from_secs(60);
/// The time between renewals while each brings a certificate that has already expired, perhaps only by this machine's
/// clock.
const EXPIRED_RETRY: Duration = Duration::from_secs(10);

pub(crate) struct RenewingTransport {
    /// Drives the connections of every rebuilt transport, even if a request on another runtime caused the renewal.
    runtime: Handle,
    state: Mutex<RenewalState>,
}

struct RenewalState {
    built: BuiltTransport,
    /// How often `built` has been replaced.
    generation: u64,
    renewal: Option<Renewal>,
}

/// A transport, with the configuration that its credentials came from.
#[derive(Clone)]
struct BuiltTransport {
    config: Arc<Config>,
    transport: Transport,
    /// When the client certificate must be renewed.
    renew_at: Option<Timestamp>,
}

/// `None` until the renewal has ended.
type RenewalResult = watch::Receiver<Option<Result<(), String>>>;

struct Renewal {
    begins: Instant,
    outcome: RenewalResult,
}

impl RenewingTransport {
    /// The current runtime drives the connections.
    pub fn new(config: Config) -> Result<Arc<Self>, String> {
        let runtime = Handle::try_current().map_err(|error| error.to_string())?;
        let state = RenewalState { built: build_transport(Arc::new(config))?, generation: 0, renewal: None };
        Ok(Arc::new(Self { runtime, state: Mutex::new(state) }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.state.lock().built.config.clone()
    }

    /// Identifies the current credentials. Read it before a request is sent, to pass to [`renew`](Self::renew).
    pub fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    /// Sends later requests with the credentials and connections of `other`.
    pub fn take_credentials_of(&self, other: &Self) {
        let built = other.state.lock().built.clone();
        let mut state = self.state.lock();
        *state = RenewalState { built, generation: state.generation + 1, renewal: None };
    }

    /// The current transport and its generation. An expired client certificate is renewed first, since a gateway that
    /// checks it in the TLS handshake never sends a 401.
    pub async fn current(self: &Arc<Self>) -> (Transport, u64) {
        let generation = {
            let state = self.state.lock();
            if state.built.renew_at.is_none_or(|at| Timestamp::now() <= at) {
                return (state.built.transport.clone(), state.generation);
            }
            state.generation
        };
        // If this fails, an open connection may still work. If none does, the request's error reports the failure.
        drop(self.renew(generation).await);
        let state = self.state.lock();
        (state.built.transport.clone(), state.generation)
    }

    /// Waits for credentials that are newer than the `refused` generation. Returns false if the credentials cannot change.
    pub async fn renew(self: &Arc<Self>, refused: u64) -> Result<bool, String> {
        let Some(mut outcome) = self.begin_renewal(refused) else { return Ok(false) };
        let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Err("the thread that renews them failed".to_owned())).map(|()| true)
    }

    /// Starts a renewal, or joins the one in progress, so that requests which were refused together share it. `None` if
    /// the credentials cannot change.
    fn begin_renewal(self: &Arc<Self>, refused: u64) -> Option<RenewalResult> {
        // The lock is held until the renewal is recorded, so that one refusal cannot start two.
        let mut state = self.state.lock();
        if state.generation != refused {
            return Some(watch::channel(Some(Ok(()))).1);
        }
        let config = state.built.config.clone();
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
        let this = self.clone();
        // kube blocks while a plugin runs. This uses a thread and not `spawn_blocking`, for which a runtime would wait
        // at shutdown. If the thread cannot start, `report` is dropped, and the waiters see a failure.
        drop(std::thread::Builder::new().name("remuda-credentials".to_owned()).spawn(move || {
            std::thread::sleep(begins.saturating_duration_since(Instant::now()));
            let _runtime = this.runtime.enter();
            let built = build_transport(config);
            // The swap and the report share one lock, so that a refusal of the new credentials cannot join the renewal
            // that made them.
            let mut state = this.state.lock();
            report.send_replace(Some(built.map(|built| {
                // If the program has replaced the credentials meanwhile, those are newer than these.
                if Arc::ptr_eq(&state.built.config, &built.config) {
                    state.built = built;
                    state.generation += 1;
                }
            })));
        }));
        state.renewal = Some(Renewal { begins, outcome: outcome.clone() });
        Some(outcome)
    }

    /// A `kube::Client` that always uses the current credentials. A refusal starts a renewal, but the request is not
    /// repeated.
    pub fn kube_client(self: &Arc<Self>) -> Client {
        let this = self.clone();
        let service = tower::service_fn(move |request| {
            let this = this.clone();
            async move {
                let (transport, generation) = this.current().await;
                let response = transport.oneshot(request).await;
                let is_refused = match &response {
                    Ok(response) => response.status() == StatusCode::UNAUTHORIZED,
                    Err(error) => refuses_credentials(&connection_error(error)),
                };
                if is_refused {
                    this.begin_renewal(generation);
                }
                response
            }
        });
        let _runtime = self.runtime.enter();
        Client::new(service, &self.config().default_namespace)
    }
}

fn build_transport(original: Arc<Config>) -> Result<BuiltTransport, String> {
    let began = Timestamp::now();
    let mut config = Config::clone(&original);
    let user = &mut config.auth_info;
    // kube would send a token file's trailing line break too. A trimmed token is fixed, so its file is read again only
    // after a 401.
    let text = user.token_file.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(text) = text.filter(|text| user.token.is_none() && text.trim() != text) {
        user.token = Some(text.trim().into());
    }
    let (transport, expiry) = transport::build(config).map_err(|error| describe_failure(&error))?;
    let retry = Timestamp::now().checked_add(EXPIRED_RETRY).ok();
    let renew_at = if expiry.is_some_and(|expiry| expiry < began) { retry } else { expiry };
    Ok(BuiltTransport { config: original, transport, renew_at })
}
