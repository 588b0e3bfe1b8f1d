//! Stands between one life of the operator, or the scenario, and the server.
//!
//! A request that has passed the gate is carried out and recorded on the explorer's runtime, so a crash cannot lose it. A
//! gate that is shut passes nothing and answers nothing, so a dead life neither writes nor runs its error paths.

use std::{collections::HashSet, future::pending, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Point,
    journal::Journal,
    target::{Target, name_in},
    watches::Watches,
    world::Server,
};
use crate::{
    admin::{segment, text},
    proxy::exchange::{Body, Failure, remove_framing, status},
};

const REFUSED: &str = "refused by the explorer";

pub(super) struct Gate {
    journal: Arc<Journal>,
    server: Server,
    /// The scenario's requests meet no fault.
    is_operators: bool,
    runtime: Handle,
    pub shut: CancellationToken,
    /// Requests that the server is working on.
    forwarded: TaskTracker,
    /// Requests whose sender has yet to get the answer.
    pub unanswered: TaskTracker,
    pub watches: Watches,
    /// Each method, path and answer so far. A program that polls repeats itself, which is no sign of work.
    seen: Mutex<HashSet<(Method, String, StatusCode)>>,
}

impl Gate {
    pub fn new(journal: Arc<Journal>, server: Server, is_operators: bool) -> Arc<Self> {
        Arc::new(Self {
            watches: Watches::new(journal.clone()),
            journal,
            server,
            is_operators,
            runtime: Handle::current(),
            shut: CancellationToken::new(),
            forwarded: TaskTracker::new(),
            unanswered: TaskTracker::new(),
            seen: Mutex::default(),
        })
    }

    /// A client that is tied to the current runtime.
    pub fn client(self: &Arc<Self>) -> kube::Client {
        let gate = self.clone();
        let service = tower::service_fn(move |request| gate.clone().exchange(request));
        kube::Client::new(service, &self.journal.namespace)
    }

    pub fn has_been_used(&self) -> bool {
        !self.seen.lock().is_empty()
    }

    /// Shuts the gate, and waits until all that has passed it has landed.
    pub async fn close(&self) {
        self.shut.cancel();
        self.forwarded.close();
        self.forwarded.wait().await;
    }

    async fn exchange(
        self: Arc<Self>,
        request: Request<kube::client::Body>,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = request.into_parts();
        let is_local = |target: &Target| {
            self.is_operators
                && head.method == Method::GET
                && self.journal.local.contains(&target.id.resource)
        };
        if let Some(uri) =
            Target::of(&head.uri).filter(is_local).and_then(|it| it.narrowed_to(&self.journal.namespace))
        {
            head.uri = uri;
        }
        let target = Target::of(&head.uri);
        let _unanswered = (!target.as_ref().is_some_and(Target::is_ignored)).then(|| self.unanswered.token());
        let body = body.collect_bytes().await?;
        // Tracked before it looks whether the gate is shut, so `close` either stops it or waits for it.
        let answer = self.forwarded.spawn_on(self.clone().pass(head, target, body), &self.runtime).await;
        if self.shut.is_cancelled() {
            return pending().await;
        }
        answer?
    }

    async fn pass(
        self: Arc<Self>,
        mut head: Parts,
        target: Option<Target>,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        if self.shut.is_cancelled() {
            return Err("the gate is shut".into());
        }
        head.headers.remove(header::ACCEPT_ENCODING);
        let Some(mut target) = target else {
            let (head, answer) = self.send(head, body, true).await?;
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
        let point = write.filter(|_| self.is_operators).and_then(|verb| self.journal.attempt(verb, &target));
        match point {
            Some(Point::CrashBefore(_)) => {
                self.shut.cancel();
                return Err("the gate is shut".into());
            }
            Some(Point::CrashAfter(_)) => self.shut.cancel(),
            Some(Point::Conflict(_)) => return status(409, REFUSED, None),
            Some(Point::ServerError(_)) => return status(500, REFUSED, None),
            _ => {}
        }
        if write.is_some() {
            self.prepare(&target).await?;
        }

        let (head, answer) = self.send(head, body, !target.is_ignored()).await?;
        if target.is_watch() && head.status.is_success() {
            let is_followed = self.is_operators && !target.is_ignored();
            let events = match is_followed {
                true => self.watches.follow(&target, answer, self.shut.clone()),
                false => answer.map_err(Failure::from).boxed_unsync(),
            };
            return Ok(Response::from_parts(head, events));
        }
        let mut answer = answer.collect_bytes().await?;
        if target.id.resource == "secrets" {
            self.journal.secrets.note(&answer);
        }
        let json = || serde_json::from_slice::<Value>(&answer).unwrap_or_default();
        let is_created = head.status == StatusCode::CREATED;
        match (verb, write) {
            _ if !head.status.is_success() => {}
            (_, Some(_)) => self.journal.landed(&target, is_created, &json()),
            (Some(_), None) if target.is_lease() && is_created && self.is_operators => {
                let path = format!("{}/{}", target.collection, segment(text(&json()["metadata"]["name"])));
                self.journal.entries.lock().leases.push(path);
            }
            (None, _) if target.id.name.is_empty() && self.is_operators => {
                answer = self.watches.listed(&target, answer)
            }
            _ => {}
        }
        Ok(Response::from_parts(head, whole(answer)))
    }

    async fn prepare(&self, target: &Target) -> Result<(), Failure> {
        let id = &target.id;
        if !self.is_operators {
            let mut entries = self.journal.entries.lock();
            let step = entries.step;
            entries.acted_on.insert((step, id.resource.clone()));
        }
        if !id.name.is_empty() && !id.name.ends_with('*') && self.journal.needs_original(id) {
            let original = self.server.get(&format!("{}/{}", target.collection, segment(&id.name))).await?;
            self.journal.touch(target, original);
        }
        Ok(())
    }

    async fn send(
        &self,
        head: Parts,
        body: Bytes,
        counts: bool,
    ) -> Result<(http::response::Parts, kube::client::Body), Failure> {
        let method = head.method.clone();
        let path = head.uri.path().to_owned();
        let client = if self.is_operators { &self.server.transparent } else { &self.server.client };
        let (mut head, answer) = client.send(Request::from_parts(head, body.into())).await?.into_parts();
        remove_framing(&mut head.headers);
        if self.seen.lock().insert((method, path, head.status)) && counts {
            self.journal.note_change();
        }
        Ok((head, answer))
    }
}

fn whole(body: Bytes) -> Body {
    Full::new(body).map_err(Failure::from).boxed_unsync()
}

/// The gate reads answers, and every client that asks for a binary form takes JSON too.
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
