//! The fault proxy: it stands between a client and the API server, records every request, and breaks those that a test
//! selects.

pub(crate) mod exchange;
mod history;
mod matcher;
mod opaque;
mod rules;

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
};

pub use history::ProxiedRequest;
pub use matcher::Match;
pub use rules::{Fault, Hold, Rule};
use sha2::{Digest, Sha256};

use self::{exchange::Forwarder, history::History};
use crate::{
    Result,
    cleanup::TempFolder,
    credentials::{self, Authority, Credential, Kubeconfig},
    error::Context,
    proxy_thread::ProxyThread,
    support::{debug_with, random_hex},
};

/// A proxy in front of an API server that records requests and injects faults.
///
/// The proxy serves HTTPS on loopback from its own thread. It forwards only requests that carry its random token, which
/// [`config`](Self::config) and [`kubeconfig`](Self::kubeconfig) hold. While the API server is down, the proxy drops
/// its clients' connections. Dropping the proxy closes every connection.
///
/// ```no_run
/// use remuda_testenv::{Fault, FaultProxy, Match, TestEnv};
///
/// # async fn example(env: &TestEnv) -> remuda_testenv::Result<()> {
/// let proxy = FaultProxy::start(env.config()).await?;
/// let client = proxy.client()?;
/// let rule = proxy.inject(Match::writes().path_contains("/secrets").times(2), Fault::Cut);
/// // ...run the code under test with `client`...
/// assert_eq!(rule.hits(), 2);
/// # Ok(())
/// # }
/// ```
pub struct FaultProxy {
    forwarder: Arc<Forwarder>,
    kubeconfig: Kubeconfig,
    _thread: ProxyThread,
    _folder: TempFolder,
}

impl FaultProxy {
    /// Starts a proxy that forwards to the server that `upstream` names, with the credentials in `upstream`.
    pub async fn start(upstream: kube::Config) -> Result<Self> {
        let namespace = upstream.default_namespace.clone();
        Self::start_on(&namespace, || credentials::forwarding_client(upstream))
    }

    /// `upstream` is called within the proxy's runtime, so that its client does not depend on the caller's runtime.
    pub(crate) fn start_on(namespace: &str, upstream: impl FnOnce() -> Result<kube::Client>) -> Result<Self> {
        let folder = TempFolder::create_in(&std::env::temp_dir())?;
        let (authority, token) = (Authority::generate()?, random_hex::<32>()?);
        let thread = ProxyThread::start("fault-proxy")?;
        let upstream = {
            let _runtime = thread.runtime.enter();
            upstream()?
        };
        let forwarder = Arc::new(Forwarder {
            upstream,
            tls: Arc::new(authority.server_tls(false)?).into(),
            authorization: Sha256::digest(format!("Bearer {token}")).into(),
            rules: Default::default(),
            history: History::new(folder.path.join("requests.log")).cannot("start the proxy")?.into(),
            is_opaque: false.into(),
        });
        let serving = forwarder.clone();
        let address = thread.listen(move |stream| serving.clone().serve(stream))?;
        let kubeconfig =
            Kubeconfig::new(&folder, address, &authority, Credential::token(&token), Some(namespace))?;
        Ok(Self { forwarder, kubeconfig, _thread: thread, _folder: folder })
    }

    /// The configuration of a client that goes through the proxy.
    pub fn config(&self) -> kube::Config {
        self.kubeconfig.config()
    }

    /// A new client that goes through the proxy, tied to the current runtime. Like any kube client, it
    /// retries 429, 503 and 504 by itself.
    pub fn client(&self) -> Result<kube::Client> {
        self.kubeconfig.client()
    }

    /// A kubeconfig file that goes through the proxy, for child processes.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig.path
    }

    /// Applies a fault to matching requests until the rule is removed or used up. Dropping the [`Rule`] does not remove
    /// it.
    ///
    /// Rules apply to a request in the order of their injection, up to the first rule that answers or cuts the request.
    pub fn inject(&self, matcher: Match, fault: Fault) -> Rule {
        let hits_open = matches!(fault, Fault::DelayEvents(_) | Fault::Cut | Fault::Stall);
        self.forwarder.rules.lock().add(matcher, fault, hits_open)
    }

    /// Holds back the next matching request until the hold is released.
    pub fn hold(&self, matcher: Match) -> Hold {
        Hold(self.forwarder.rules.lock().add(matcher.times(1), Fault::Stall, false))
    }

    /// Removes every rule and releases every hold.
    pub fn clear(&self) {
        self.forwarder.rules.lock().clear();
    }

    /// From now on, rewrites resource versions so that they are neither numbers nor ordered. They are translated in
    /// both directions, in queries and in JSON bodies.
    pub fn opaque_versions(&self) {
        self.forwarder.is_opaque.store(true, Ordering::SeqCst);
    }

    /// How many matching requests have arrived since the proxy started, whether or not they were forwarded.
    pub fn count(&self, matcher: Match) -> usize {
        self.forwarder.history.lock().count(&matcher)
    }

    /// The latest 10,000 requests, oldest first.
    pub fn requests(&self) -> Vec<ProxiedRequest> {
        self.forwarder.history.lock().recent()
    }
}

debug_with!(FaultProxy, kubeconfig());
