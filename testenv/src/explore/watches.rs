//! Follows the lists and watches of one life: hides other runs' objects, keeps a lagging kind's events back, and knows
//! how far each watch has come.
//!
//! An event counts as taken when its reader asks for the next. An informer does so once it has queued the event's keys.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    journal::{Journal, Lag},
    target::Target,
};
use crate::{
    admin::text,
    proxy::exchange::{Body, Failure},
};

/// The objects that a reader has been told of, as of a version.
#[derive(Clone, Default)]
struct View {
    version: u64,
    /// The version of each, by UID.
    objects: HashMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Head {
    metadata: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    r#type: String,
    object: Head,
}

fn number(version: &str) -> u64 {
    version.parse().unwrap_or_default()
}

pub(super) struct Watches {
    journal: Arc<Journal>,
    /// Where the last list or watch of each scope ended, for the watch that goes on from there.
    ended: Arc<Mutex<HashMap<String, View>>>,
    open: Mutex<Vec<Weak<Watch>>>,
}

pub(super) struct Watch {
    pub target: Target,
    journal: Arc<Journal>,
    ended: Arc<Mutex<HashMap<String, View>>>,
    /// The version after which it brings changes.
    start: u64,
    progress: Mutex<Progress>,
}

struct Progress {
    view: View,
    /// For each event that has arrived and is not taken, the round of the lag in which it arrived.
    untaken: VecDeque<u64>,
}

impl Watches {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, ended: Arc::default(), open: Mutex::default() }
    }

    pub fn open(&self) -> Vec<Arc<Watch>> {
        let mut open = self.open.lock();
        open.retain(|watch| watch.strong_count() > 0);
        open.iter().filter_map(Weak::upgrade).collect()
    }

    /// Notes a page of a list, and gives it back without other runs' objects.
    pub fn listed(&self, target: &Target, page: Bytes) -> Bytes {
        self.filter(target, &page).map_or(page, Bytes::from)
    }

    fn filter(&self, target: &Target, page: &[u8]) -> Option<Vec<u8>> {
        let mut list: HashMap<String, Box<RawValue>> = serde_json::from_slice(page).ok()?;
        let mut items: Vec<Box<RawValue>> = serde_json::from_str(list.get("items")?.get()).ok()?;
        let meta: Meta = serde_json::from_str(list.get("metadata")?.get()).ok()?;
        let mut ended = self.ended.lock();
        let view = ended.entry(target.scope()).or_default();
        if target.parameter("continue").is_none_or(str::is_empty) {
            *view = View { version: number(&meta.resource_version), objects: HashMap::new() };
        }
        items.retain(|item| {
            let meta = serde_json::from_str::<Head>(item.get()).unwrap_or_default().metadata;
            let is_shown = !is_hidden(&self.journal, target, &meta.namespace, &meta.name);
            view.objects.extend(is_shown.then(|| (meta.uid, number(&meta.resource_version))));
            is_shown
        });
        list.insert("items".to_owned(), serde_json::value::to_raw_value(&items).ok()?);
        serde_json::to_vec(&list).ok()
    }

    /// Must be called on the explorer's runtime, which then reads ahead of the operator.
    pub fn follow(&self, target: &Target, events: kube::client::Body, shut: CancellationToken) -> Body {
        let start = number(target.parameter("resourceVersion").unwrap_or_default());
        let view = self.ended.lock().get(&target.scope()).filter(|view| view.version == start).cloned();
        let watch = Arc::new(Watch {
            target: target.clone(),
            journal: self.journal.clone(),
            ended: self.ended.clone(),
            start,
            progress: Mutex::new(Progress { view: view.unwrap_or_default(), untaken: VecDeque::new() }),
        });
        self.open.lock().push(Arc::downgrade(&watch));
        self.journal.entries.lock().watched.insert(target.id.resource.clone());

        let (sender, lines) = mpsc::unbounded_channel();
        let reader = AbortOnDropHandle::new(tokio::spawn(watch.clone().read(events, sender)));
        let state = (watch, lines, shut, reader, false);
        let frames = stream::unfold(state, |(watch, mut lines, shut, reader, has_given)| async move {
            if has_given {
                watch.progress.lock().untaken.pop_front();
            }
            let (line, round) = lines.recv().await?;
            if let Some(round) = round {
                let mut lag = watch.journal.lag.subscribe();
                let _ = lag.wait_for(|lag| !watch.is_kept_back(lag, round)).await.map(drop);
                watch.journal.note_change();
            }
            if shut.is_cancelled() {
                std::future::pending::<()>().await;
            }
            Some((Ok::<_, Failure>(Frame::data(line)), (watch, lines, shut, reader, round.is_some())))
        });
        StreamBody::new(frames).boxed_unsync()
    }
}

/// A request for one namespace gets all that is there. What is shown is noted.
fn is_hidden(journal: &Journal, target: &Target, namespace: &str, name: &str) -> bool {
    let resource = &target.id.resource;
    let is_hidden = target.id.namespace.is_empty() && journal.hides(resource, namespace, name);
    // A bookmark has no name.
    if !is_hidden && !name.is_empty() {
        *journal.entries.lock().shown.entry(resource.clone()).or_insert(true) &=
            namespace == journal.namespace;
    }
    is_hidden
}

impl Watch {
    /// Sends each line with the round in which it arrived. A bookmark has none, since it is no change.
    async fn read(
        self: Arc<Self>,
        mut events: kube::client::Body,
        lines: mpsc::UnboundedSender<(Bytes, Option<u64>)>,
    ) {
        let mut unfinished = BytesMut::new();
        while let Some(Ok(frame)) = events.frame().await {
            unfinished.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = unfinished.iter().position(|byte| *byte == b'\n') {
                let line = unfinished.split_to(end + 1).freeze();
                let event = serde_json::from_slice::<Event>(&line).unwrap_or_default();
                let meta = &event.object.metadata;
                if !is_hidden(&self.journal, &self.target, &meta.namespace, &meta.name) {
                    let round = self.note(event, &line);
                    let _ = lines.send((line, round));
                }
            }
        }
    }

    fn note(&self, event: Event, line: &[u8]) -> Option<u64> {
        if self.target.id.resource == "secrets" {
            self.journal.secrets.note(line);
        }
        let round = self.journal.lag.borrow().round;
        let meta = event.object.metadata;
        let version = number(&meta.resource_version);
        let mut progress = self.progress.lock();
        progress.view.version = version;
        match event.r#type.as_str() {
            "ADDED" | "MODIFIED" => progress.view.objects.insert(meta.uid, version),
            "DELETED" => progress.view.objects.remove(&meta.uid),
            _ => return None,
        };
        progress.untaken.push_back(round);
        Some(round)
    }

    fn is_kept_back(&self, lag: &Lag, round: u64) -> bool {
        lag.round == round && lag.resource.as_ref() == Some(&self.target.id.resource)
    }

    /// Whether the next event that is not taken is kept back. `None` if there is none.
    pub fn next_is_kept_back(&self) -> Option<bool> {
        let round = self.progress.lock().untaken.front().copied()?;
        Some(self.is_kept_back(&self.journal.lag.borrow(), round))
    }

    /// Those of a list's objects that the operator may see.
    pub fn shown(&self, mut listed: Vec<Value>) -> Vec<Value> {
        listed.retain(|object| {
            let meta = &object["metadata"];
            !is_hidden(&self.journal, &self.target, text(&meta["namespace"]), text(&meta["name"]))
        });
        listed
    }

    /// Whether every change that led to these objects has arrived.
    pub fn has_reached(&self, listed: &[Value]) -> bool {
        let versions: HashMap<_, _> = listed
            .iter()
            .map(|object| {
                (text(&object["metadata"]["uid"]), number(text(&object["metadata"]["resourceVersion"])))
            })
            .collect();
        let progress = self.progress.lock();
        let told = &progress.view.objects;
        told.keys().all(|uid| versions.contains_key(uid.as_str()))
            && versions.iter().all(|(uid, version)| *version <= self.start || told.get(*uid) >= Some(version))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let view = std::mem::take(&mut self.progress.get_mut().view);
        self.ended.lock().insert(self.target.scope(), view);
    }
}
