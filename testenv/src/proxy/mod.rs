//! A loopback proxy that breaks chosen requests.

pub(crate) mod exchange;
mod history;
mod matcher;
mod opaque;
mod rules;
pub(crate) mod server;

use std::{
    fmt,
    path::Path,
    sync::{Arc, atomic::Ordering},
};

pub use history::ProxiedRequest;
pub use matcher::Match;
pub use rules::{Fault, Hold, Rule};

use self::server::{Server, Shared};
use crate::{
    Result,
    credentials::{Access, Authority, Credential, random_hex},
    folder::Folder,
};

/// A proxy in front of an API server that records requests and injects faults.
///
/// It serves HTTPS on loopback from a thread of its own, and forwards only requests that carry its random
/// token, which [`config`](Self::config) and [`kubeconfig`](Self::kubeconfig) hold. While the server is down
/// it drops connections. Dropping the proxy closes them all.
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
    shared: Arc<Shared>,
    access: Access,
    _server: Server,
    _folder: Folder,
}

impl FaultProxy {
    /// Starts a proxy that forwards to the server in `upstream`, with the identity in it.
    pub async fn start(upstream: kube::Config) -> Result<Self> {
        let namespace = upstream.default_namespace.clone();
        Self::start_on(&namespace, move || crate::credentials::client(server::transparent(upstream))).await
    }

    /// `upstream` is called on the proxy's runtime.
    pub(crate) async fn start_on(
        namespace: &str,
        upstream: impl FnOnce() -> Result<kube::Client> + Send + 'static,
    ) -> Result<Self> {
        let folder = Folder::create_in(&std::env::temp_dir())?;
        let (authority, token) = (Authority::generate()?, random_hex::<32>()?);
        let shared = Arc::new(Shared::new(&token, folder.path().join("requests.log")));
        let server = Server::forwarding(upstream, authority.server()?, shared.clone()).await?;
        let access =
            Access::new(&folder, server.address, &authority, Credential::Token(token), Some(namespace))?;
        Ok(Self { shared, access, _server: server, _folder: folder })
    }

    /// The configuration of a client that goes through the proxy.
    pub fn config(&self) -> kube::Config {
        self.access.config()
    }

    /// A new client that goes through the proxy, tied to the current runtime. Like any kube client, it
    /// retries 429, 503 and 504 by itself.
    pub fn client(&self) -> Result<kube::Client> {
        self.access.client()
    }

    /// A kubeconfig file that goes through the proxy, for child processes.
    pub fn kubeconfig(&self) -> &Path {
        self.access.kubeconfig()
    }

    /// Applies a fault to matching requests until the rule is removed or used up. Dropping the rule keeps it.
    ///
    /// A request meets the rules in the order of their injection, up to the first that answers or cuts it.
    pub fn inject(&self, matcher: Match, fault: Fault) -> Rule {
        self.shared.rules.inject(matcher, fault)
    }

    /// Keeps the next matching request from the server until it is released.
    pub fn hold(&self, matcher: Match) -> Hold {
        self.shared.rules.hold(matcher)
    }

    /// Removes every rule and releases every hold.
    pub fn clear(&self) {
        self.shared.rules.clear();
    }

    /// From now on, presents a server whose resource versions are neither numbers nor in any order. They are
    /// translated both ways, in queries and JSON bodies.
    pub fn opaque_versions(&self) {
        self.shared.opaque_versions.store(true, Ordering::SeqCst);
    }

    /// How many matching requests have arrived since the start, whatever became of them.
    pub fn count(&self, matcher: Match) -> usize {
        self.shared.history.lock().count(&matcher)
    }

    /// The latest 10,000 requests, oldest first.
    pub fn requests(&self) -> Vec<ProxiedRequest> {
        self.shared.history.lock().recent()
    }
}

impl fmt::Debug for FaultProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultProxy").field("kubeconfig", &self.kubeconfig()).finish_non_exhaustive()
    }
}
