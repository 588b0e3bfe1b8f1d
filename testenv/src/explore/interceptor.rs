//! Intercepts the requests that one instance of the operator, or the scenario, sends to the API server. It injects the
//! run's fault, and records writes in the run's journal.
//!
//! A request that has been let through is sent and recorded on the explorer's runtime, so a crash of the operator
//! cannot lose it. Once the interceptor is shut, it forwards nothing and answers nothing, so a crashed operator neither
//! writes nor runs its error paths.

use std::{collections::HashSet, future::pending, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full};
use kube::client::Body as KubeBody;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    journal::{Attempt, Journal},
    objects::ObjectClient,
    point::Injection,
    request::{RequestTarget, name_in},
    watches::Watches,
};
use crate::{
    admin::{meta, object_path},
    error::BoxError,
    proxy::exchange::{Body, Reply, remove_framing, status},
};

const REFUSED: &str = "refused by the explorer";
const SHUT: &str = "the explorer has stopped this client";

pub(super) struct Interceptor {
    pub journal: Arc<Journal>,
    server: ObjectClient,
    /// False for the scenario's interceptor, whose requests get no faults.
    is_operator: bool,
    runtime: Handle,
    /// Cancelled when the operator crashes.
    pub shut: CancellationToken,
    /// Requests that the server is working on.
    forwarded: TaskTracker,
    /// Requests whose sender has not yet received the response.
    pub unanswered: TaskTracker,
    pub watches: Watches,
    /// Each method, path and status so far. A program that polls repeats these, which does not count as activity.
    seen: Mutex<HashSet<(Method, String, StatusCode)>>,
}

impl Interceptor {
    pub fn new(journal: Arc<Journal>, server: ObjectClient, is_operator: bool) -> Arc<Self> {
        Arc::new(Self {
            watches: Watches::new(journal.clone()),
            journal,
            server,
            is_operator,
            runtime: Handle::current(),
            shut: CancellationToken::new(),
            forwarded: TaskTracker::new(),
            unanswered: TaskTracker::new(),
            seen: Mutex::default(),
        })
    }

    /// A client that is tied to the current runtime.
    pub fn client(self: &Arc<Self>) -> kube::Client {
        let interceptor = self.clone();
        let service = tower::service_fn(move |request| interceptor.clone().exchange(request));
        kube::Client::new(service, &self.journal.namespace)
    }

    pub fn has_been_used(&self) -> bool {
        !self.seen.lock().is_empty()
    }

    /// Shuts the interceptor, and waits until the server has answered every request that was let through.
    pub async fn close(&self) {
        self.shut.cancel();
        self.forwarded.close();
        self.forwarded.wait().await;
    }

    async fn exchange(self: Arc<Self>, request: Request<KubeBody>) -> Reply {
        let (mut head, body) = request.into_parts();
        let is_local = |target: &RequestTarget| {
            self.is_operator && head.method == Method::GET && self.journal.local.contains(&target.id.resource)
        };
        let local = RequestTarget::of(&head.uri).filter(is_local);
        if let Some(uri) = local.and_then(|target| target.narrowed_to(&self.journal.namespace)) {
            head.uri = uri;
        }
        let target = RequestTarget::of(&head.uri);
        let _unanswered =
            (!target.as_ref().is_some_and(RequestTarget::is_ignored)).then(|| self.unanswered.token());
        let body = body.collect_bytes().await?;
        // The task is tracked before it checks `shut`, so `close` either stops the request or waits for it.
        let answer = self.forwarded.spawn_on(self.clone().pass(head, target, body), &self.runtime).await;
        if self.shut.is_cancelled() {
            return pending().await;
        }
        answer?
    }

    async fn pass(self: Arc<Self>, mut head: Parts, target: Option<RequestTarget>, body: Bytes) -> Reply {
        if self.shut.is_cancelled() {
            return Err(SHUT.into());
        }
        head.headers.remove(header::ACCEPT_ENCODING);
        let Some(mut target) = target else {
            let (head, answer) = self.send(head, body, true).await?.into_parts();
            return Ok(Response::from_parts(head, whole(answer.collect_bytes().await?)));
        };
        accept_json(&mut head);
        let verb = target.write_verb(&head.method, &body);
        if verb == Some("create") && target.id.name.is_empty() {
            target.id.name = name_in(&body);
        }
        if target.id.resource == "secrets" {
            self.journal.secrets.note(&body);
        }
        let write = verb.filter(|_| !target.is_ignored());
        let read = target.read_verb(&head.method).filter(|_| !target.is_ignored());
        let attempt = write
            .or(read)
            .filter(|_| self.is_operator)
            .map(|verb| Attempt::request(verb, write.is_some(), &target));
        match attempt.and_then(|attempt| self.journal.attempt(attempt)) {
            Some(Injection::CrashBefore) => {
                self.shut.cancel();
                return Err(SHUT.into());
            }
            Some(Injection::CrashAfter) => self.shut.cancel(),
            Some(Injection::Conflict) => return status(409, REFUSED, None),
            Some(Injection::Error) => return status(500, REFUSED, None),
            Some(Injection::LostAnswer) | None => {}
        }
        if let Some(verb) = write {
            self.prepare(verb, &target).await?;
        }

        let (head, answer) = self.send(head, body.clone(), !target.is_ignored()).await?.into_parts();
        if target.is_watch() && head.status.is_success() {
            let events = match self.is_operator && !target.is_ignored() {
                true => self.watches.follow(&target, answer, self.shut.clone()),
                false => answer.map_err(BoxError::from).boxed_unsync(),
            };
            return Ok(Response::from_parts(head, events));
        }
        if target.is_watch()
            && self.is_operator
            && !target.is_ignored()
            && head.status == StatusCode::TOO_MANY_REQUESTS
        {
            self.watches.put_off(&target);
        }
        let mut answer = answer.collect_bytes().await?;
        if target.id.resource == "secrets" {
            self.journal.secrets.note(&answer);
        }
        let json = || serde_json::from_slice::<Value>(&answer).unwrap_or_default();
        let is_created = head.status == StatusCode::CREATED;
        match (verb, write) {
            _ if !head.status.is_success() => {}
            (_, Some(_)) => {
                self.journal.note_written(&target, is_created, &json(), self.is_operator.then_some(&body))
            }
            (Some(_), None) if target.is_event() && self.is_operator => {
                self.journal.entries.lock().has_warned |= json()["type"] == "Warning";
            }
            (Some(_), None) if target.is_lease() && is_created && self.is_operator => {
                self.journal
                    .entries
                    .lock()
                    .leases
                    .push(object_path(&target.collection, meta(&json(), "name")));
            }
            (None, _) if target.id.name.is_empty() && self.is_operator => {
                answer = self.watches.listed(&target, &answer).map_or(answer, Bytes::from);
            }
            _ => {}
        }
        Ok(Response::from_parts(head, whole(answer)))
    }

    /// Before a write: records what the scenario writes, and reads the object if it must be restored after the run.
    async fn prepare(&self, verb: &str, target: &RequestTarget) -> Result<(), BoxError> {
        let id = &target.id;
        if !self.is_operator {
            let mut entries = self.journal.entries.lock();
            let step = entries.step;
            entries.scenario_writes.insert((step, id.resource.clone()));
            entries.delete_steps.extend(verb.starts_with("delete").then_some(step));
        }
        let is_new =
            id.namespace != self.journal.namespace && !self.journal.entries.lock().written.contains_key(id);
        if is_new && !id.name.is_empty() && !id.name.ends_with('*') {
            self.journal
                .note_original(target, self.server.get(&object_path(&target.collection, &id.name)).await?);
        }
        Ok(())
    }

    /// Sends a request to the server. With `is_activity`, a request of a new sort shows that the run has not settled.
    async fn send(&self, head: Parts, body: Bytes, is_activity: bool) -> kube::Result<Response<KubeBody>> {
        let method = head.method.clone();
        let path = head.uri.path().to_owned();
        let client = if self.is_operator { &self.server.forwarding } else { &self.server.client };
        let mut response = client.send(Request::from_parts(head, body.into())).await?;
        remove_framing(response.headers_mut());
        if self.seen.lock().insert((method, path, response.status())) && is_activity {
            self.journal.note_change();
        }
        Ok(response)
    }
}

fn whole(body: Bytes) -> Body {
    Full::new(body).map_err(BoxError::from).boxed_unsync()
}

/// Asks for JSON, because the interceptor reads responses. Every client that asks for a binary format accepts JSON too.
fn accept_json(head: &mut Parts) {
    let Some(accept) = head.headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok()) else {
        return;
    };
    let json = ["application/vnd.kubernetes.protobuf", "application/cbor-seq", "application/cbor"]
        .iter()
        .fold(accept.to_owned(), |accept, binary| accept.replace(binary, "application/json"));
    if let Ok(json) = HeaderValue::try_from(json) {
        head.headers.insert(header::ACCEPT, json);
    }
}
