//! The faults that the fault proxy can inject, and the rules that decide which requests get them.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Match, ProxiedRequest};
use crate::{
    Result,
    error::Context,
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
struct RuleState {
    matcher: Match,
    fault: Fault,
    hits: watch::Sender<Hits>,
    removed: CancellationToken,
}

#[derive(Debug, Default)]
struct Hits {
    count: usize,
    first: Option<ProxiedRequest>,
}

impl Rule {
    /// Ends the fault.
    pub fn remove(&self) {
        self.0.removed.cancel();
    }

    /// How many requests the rule has hit.
    pub fn hits(&self) -> usize {
        self.0.hits.borrow().count
    }

    pub(super) fn fault(&self) -> Fault {
        self.0.fault
    }

    pub(super) fn is_removed(&self) -> bool {
        self.0.removed.is_cancelled()
    }

    pub(super) async fn removed(&self) {
        self.0.removed.cancelled().await;
    }

    fn is_active(&self) -> bool {
        !self.is_removed() && self.hits() < self.0.matcher.times
    }

    /// Applies the rule to a request if it matches, and returns whether it did.
    fn hit(&self, open: &OpenRequest) -> bool {
        if !self.is_active() || !open.request.matches(&self.0.matcher) || open.connection.is_cancelled() {
            return false;
        }
        self.0.hits.send_modify(|hits| {
            hits.count += 1;
            hits.first.get_or_insert_with(|| open.request.clone());
        });
        open.rules.lock().push(self.clone());
        if self.fault() == Fault::Cut {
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
        let (state, mut hits) = (&self.0.0, self.0.0.hits.subscribe());
        let first = async { hits.wait_for(|hits| hits.first.is_some()).await.ok()?.first.clone() };
        let first = within(DEADLINE, &format!("a request that fits {:?}", state.matcher), first).await?;
        first.ok_or("the rule has ended").cannot("wait for the held request")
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
    rules: Mutex<Vec<Rule>>,
}

impl OpenRequest {
    /// The rules that have hit this request so far.
    pub(super) fn rules(&self) -> Vec<Rule> {
        self.rules.lock().clone()
    }
}

#[derive(Default)]
pub(super) struct Rules(Mutex<Table>);

/// Both lists share one lock, so that each rule is tried on each request exactly once: either when the request arrives,
/// or when the rule is added while the request is open.
#[derive(Default)]
struct Table {
    rules: Vec<Rule>,
    open: Vec<Weak<OpenRequest>>,
}

impl Rules {
    pub(super) fn clear(&self) {
        self.0.lock().rules.drain(..).for_each(|rule| rule.remove());
    }

    /// Registers a new request, and applies the rules that match. A `Cut` rule cancels `connection`.
    pub(super) fn admit(&self, request: ProxiedRequest, connection: CancellationToken) -> Arc<OpenRequest> {
        let open = Arc::new(OpenRequest { request, connection, rules: Mutex::default() });
        let mut table = self.0.lock();
        for rule in &table.rules {
            let answers = matches!(rule.fault(), Fault::Status { .. } | Fault::StatusAfterForwarding { .. });
            if rule.hit(&open) && answers {
                break;
            }
        }
        table.open.retain(|open| open.strong_count() > 0);
        table.open.push(Arc::downgrade(&open));
        open
    }

    /// Adds a rule. With `hits_open`, the rule also applies to the requests that are already open.
    pub(super) fn add(&self, matcher: Match, fault: Fault, hits_open: bool) -> Rule {
        let (hits, removed) = Default::default();
        let rule = Rule(Arc::new(RuleState { matcher, fault, hits, removed }));
        let mut table = self.0.lock();
        if hits_open {
            for open in table.open.iter().filter_map(Weak::upgrade) {
                rule.hit(&open);
            }
        }
        // A used-up rule stays while a request that it hit is open, so that `clear` can still release that request.
        table.rules.retain(|rule| rule.is_active() || (!rule.is_removed() && Arc::strong_count(&rule.0) > 1));
        table.rules.push(rule.clone());
        rule
    }
}
