//! The faults that the fault proxy can inject, and the rules that decide which requests get them.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::{Match, ProxiedRequest};
use crate::{
    Result,
    wait::{DEADLINE, within},
};

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Waits before forwarding the request.
    Delay(Duration),
    /// Delivers each chunk of the response body this long after the server sent it. The delays do not add up. Also hits
    /// open requests. Removing the rule delivers the chunks that are waiting.
    DelayEvents(Duration),
    /// Drops the connection, without forwarding the request. Also hits open requests.
    Cut,
    /// Keeps the connection open, and forwards nothing in either direction. Also hits open requests. Removing the rule
    /// resumes them. For a connection that stays dead, use [`Match::times`] and leave the rule in place.
    Stall,
    /// Keeps back the response's headers until its body begins or ends, as some ingress proxies do with a watch.
    HoldHeaders,
    /// Serves plain JSON only, as some aggregated APIs do. A request that does not accept it gets a 406.
    PlainJsonOnly,
    /// Answers with a Kubernetes `Status`, without forwarding the request.
    Status {
        /// The HTTP status.
        code: u16,
        /// The `Retry-After` header, rounded up to seconds.
        retry_after: Option<Duration>,
    },
    /// Lets the server carry out the request, then answers with a Kubernetes `Status` instead.
    StatusAfterForwarding {
        /// The HTTP status.
        code: u16,
    },
}

/// An injected fault. The rule is said to hit each request that it applies to.
#[derive(Clone, Debug)]
pub struct Rule(Arc<RuleState>);

#[derive(Debug)]
pub(super) struct RuleState {
    matcher: Match,
    pub fault: Fault,
    pub removed: CancellationToken,
    hits: AtomicUsize,
    first_hit: SetOnce<ProxiedRequest>,
}

impl Rule {
    /// Ends the fault.
    pub fn remove(&self) {
        self.0.removed.cancel();
    }

    /// How many requests the rule has hit.
    pub fn hits(&self) -> usize {
        self.0.hits.load(Ordering::SeqCst)
    }
}

impl RuleState {
    fn is_active(&self) -> bool {
        !self.removed.is_cancelled() && self.hits.load(Ordering::SeqCst) < self.matcher.times
    }

    /// Applies the rule to a request if it matches, and returns whether it did.
    fn hit(self: &Arc<Self>, open: &OpenRequest) -> bool {
        if !self.is_active() || !open.request.matches(&self.matcher) || open.connection.is_cancelled() {
            return false;
        }
        if self.hits.fetch_add(1, Ordering::SeqCst) == 0 {
            let _ = self.first_hit.set(open.request.clone());
        }
        open.rules.lock().push(self.clone());
        if self.fault == Fault::Cut {
            open.connection.cancel();
        }
        true
    }
}

/// Holds back one request from the server. Dropping the hold releases the request.
#[derive(Debug)]
#[must_use = "dropping a hold releases it"]
pub struct Hold(pub(super) Rule);

impl Hold {
    /// Waits up to 30 seconds for the request to reach the proxy.
    pub async fn arrived(&self) -> Result<ProxiedRequest> {
        let Rule(state) = &self.0;
        within(DEADLINE, &format!("a request that fits {:?}", state.matcher), state.first_hit.wait())
            .await
            .cloned()
    }

    /// Forwards the request, if its client is still waiting.
    pub fn release(&self) {
        self.0.remove();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}

/// A request whose response has not ended.
pub(super) struct OpenRequest {
    request: ProxiedRequest,
    connection: CancellationToken,
    rules: Mutex<Vec<Arc<RuleState>>>,
}

impl OpenRequest {
    /// The rules that have hit this request so far.
    pub(super) fn rules(&self) -> Vec<Arc<RuleState>> {
        self.rules.lock().clone()
    }
}

/// Both lists share one lock, so that each rule is tried on each request exactly once: either when the request arrives,
/// or when the rule is added while the request is open.
#[derive(Default)]
pub(super) struct Rules {
    rules: Vec<Arc<RuleState>>,
    open: Vec<Weak<OpenRequest>>,
}

impl Rules {
    pub(super) fn clear(&mut self) {
        self.rules.drain(..).for_each(|rule| rule.removed.cancel());
    }

    /// Registers a new request, and applies the rules that match. A `Cut` rule cancels `connection`.
    pub(super) fn admit(
        &mut self,
        request: ProxiedRequest,
        connection: CancellationToken,
    ) -> Arc<OpenRequest> {
        let open = Arc::new(OpenRequest { request, connection, rules: Mutex::default() });
        for rule in &self.rules {
            let answers = matches!(rule.fault, Fault::Status { .. } | Fault::StatusAfterForwarding { .. });
            if rule.hit(&open) && answers {
                break;
            }
        }
        self.open.retain(|open| open.strong_count() > 0);
        self.open.push(Arc::downgrade(&open));
        open
    }

    /// Adds a rule. With `hits_open`, the rule also applies to the requests that are already open.
    pub(super) fn add(&mut self, matcher: Match, fault: Fault, hits_open: bool) -> Rule {
        let (removed, hits, first_hit) = Default::default();
        let rule = Arc::new(RuleState { matcher, fault, removed, hits, first_hit });
        if hits_open {
            for open in self.open.iter().filter_map(Weak::upgrade) {
                rule.hit(&open);
            }
        }
        // A used-up rule stays while a request that it hit is open, so that `clear` can still release that request.
        self.rules
            .retain(|rule| rule.is_active() || (!rule.removed.is_cancelled() && Arc::strong_count(rule) > 1));
        self.rules.push(rule.clone());
        Rule(rule)
    }
}
