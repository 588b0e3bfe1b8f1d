//! Intercepts the lists and watches of one instance of the operator. It hides other runs' objects, holds back the
//! events of a lagging kind, and tracks whether each watch has caught up with the server.
//!
//! An event counts as consumed when the operator asks for the next one. An informer asks once it has queued the event's
//! keys.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::client::Body as KubeBody;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    journal::{Journal, Lag},
    request::RequestTarget,
};
use crate::{admin::meta, error::BoxError, proxy::exchange::Body};

/// The objects that a list and its watches have delivered, as of a resource version.
#[derive(Clone, Default)]
struct Delivered {
    version: u64,
    /// The resource version of each object, by UID.
    objects: HashMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMeta {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartialObject {
    metadata: ObjectMeta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WatchEvent {
    r#type: String,
    object: PartialObject,
}

fn number(version: &str) -> u64 {
    version.parse().unwrap_or_default()
}

/// How long the operator may take to watch again after the server has ended a watch, or has told it to come back later.
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// The resource of each collection and selector whose watch the server has ended or put off, and when it last did.
#[derive(Default)]
struct Interruptions(Mutex<HashMap<String, (String, Instant)>>);

impl Interruptions {
    fn note(&self, target: &RequestTarget) {
        self.0.lock().insert(target.list_path(), (target.id.resource.clone(), Instant::now()));
    }
}

pub(super) struct Watches {
    journal: Arc<Journal>,
    /// Where the last list or watch of each collection and selector ended, for the watch that resumes from there.
    ended: Arc<Mutex<HashMap<String, Delivered>>>,
    open: Mutex<Vec<Weak<Watch>>>,
    interruptions: Arc<Interruptions>,
}

pub(super) struct Watch {
    pub target: RequestTarget,
    journal: Arc<Journal>,
    ended: Arc<Mutex<HashMap<String, Delivered>>>,
    /// The resource version that the watch started from.
    start: u64,
    progress: Mutex<WatchProgress>,
}

#[derive(Default)]
struct WatchProgress {
    delivered: Delivered,
    /// The lag round in which each event arrived that the operator has not consumed yet.
    unconsumed: VecDeque<u64>,
}

impl Watches {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, ended: Arc::default(), open: Mutex::default(), interruptions: Arc::default() }
    }

    pub fn open(&self) -> Vec<Arc<Watch>> {
        let mut open = self.open.lock();
        open.retain(|watch| watch.strong_count() > 0);
        open.iter().filter_map(Weak::upgrade).collect()
    }

    /// Records that the server has put a watch off, as it does while its watch cache fills.
    pub fn put_off(&self, target: &RequestTarget) {
        self.interruptions.note(target);
    }

    /// A resource that the operator is about to watch again. Until it does, it misses events and yet looks idle.
    pub fn interrupted(&self) -> Option<String> {
        let open: Vec<_> = self.open().iter().map(|watch| watch.target.list_path()).collect();
        let mut interruptions = self.interruptions.0.lock();
        interruptions.retain(|_, (_, at)| at.elapsed() < LONGEST_RETRY);
        interruptions.iter().find(|(path, _)| !open.contains(path)).map(|(_, (resource, _))| resource.clone())
    }

    /// Records a page of a list, and returns the page without other runs' objects. `None` if the answer is not a list.
    pub fn listed(&self, target: &RequestTarget, page: &[u8]) -> Option<Vec<u8>> {
        let mut list: HashMap<String, Box<RawValue>> = serde_json::from_slice(page).ok()?;
        let mut items: Vec<Box<RawValue>> = serde_json::from_str(list.get("items")?.get()).ok()?;
        let meta: ObjectMeta = serde_json::from_str(list.get("metadata")?.get()).ok()?;
        let mut ended = self.ended.lock();
        let delivered = ended.entry(target.list_path()).or_default();
        if target.parameter("continue").is_none_or(str::is_empty) {
            *delivered = Delivered { version: number(&meta.resource_version), objects: HashMap::new() };
        }
        items.retain(|item| {
            let meta = serde_json::from_str::<PartialObject>(item.get()).unwrap_or_default().metadata;
            let is_shown = self.journal.shows(target, &meta.namespace, &meta.name);
            delivered.objects.extend(is_shown.then(|| (meta.uid, number(&meta.resource_version))));
            is_shown
        });
        list.insert("items".to_owned(), serde_json::value::to_raw_value(&items).ok()?);
        serde_json::to_vec(&list).ok()
    }

    /// Wraps the body of a watch. Call this on the explorer's runtime, which then reads events ahead of the operator.
    pub fn follow(&self, target: &RequestTarget, events: KubeBody, shut: CancellationToken) -> Body {
        let start = number(target.parameter("resourceVersion").unwrap_or_default());
        let resumed = self.ended.lock().get(&target.list_path()).filter(|it| it.version == start).cloned();
        let delivered = resumed.unwrap_or_default();
        let watch = Arc::new(Watch {
            target: target.clone(),
            journal: self.journal.clone(),
            ended: self.ended.clone(),
            start,
            progress: Mutex::new(WatchProgress { delivered, ..Default::default() }),
        });
        self.open.lock().push(Arc::downgrade(&watch));
        self.journal.entries.lock().watched.insert(target.id.resource.clone());

        let (sender, lines) = mpsc::unbounded_channel();
        let (read, interruptions) = (watch.clone(), self.interruptions.clone());
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            read.read(events, &sender).await;
            interruptions.note(&read.target);
        }));
        let state = (watch, lines, shut, reader, false);
        let frames = stream::unfold(state, |(watch, mut lines, shut, reader, has_given)| async move {
            if has_given {
                watch.progress.lock().unconsumed.pop_front();
            }
            let (line, round) = lines.recv().await?;
            if let Some(round) = round {
                let mut lag = watch.journal.lag.subscribe();
                let _ = lag.wait_for(|lag| !watch.is_held_back(lag, round)).await.map(drop);
                watch.journal.note_change();
            }
            if shut.is_cancelled() {
                std::future::pending::<()>().await;
            }
            Some((Ok::<_, BoxError>(Frame::data(line)), (watch, lines, shut, reader, round.is_some())))
        });
        StreamBody::new(frames).boxed_unsync()
    }
}

impl Watch {
    /// Sends each event's line with the lag round in which it arrived. A bookmark has no round, since it is not a
    /// change.
    async fn read(&self, mut events: KubeBody, lines: &UnboundedSender<(Bytes, Option<u64>)>) {
        let mut unfinished = BytesMut::new();
        while let Some(Ok(frame)) = events.frame().await {
            unfinished.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = unfinished.iter().position(|byte| *byte == b'\n') {
                let line = unfinished.split_to(end + 1).freeze();
                let event = serde_json::from_slice::<WatchEvent>(&line).unwrap_or_default();
                let meta = &event.object.metadata;
                if self.journal.shows(&self.target, &meta.namespace, &meta.name) {
                    let round = self.note(event, &line);
                    let _ = lines.send((line, round));
                }
            }
        }
    }

    fn note(&self, event: WatchEvent, line: &[u8]) -> Option<u64> {
        if self.target.id.resource == "secrets" {
            self.journal.secrets.note(line);
        }
        let round = self.journal.lag.borrow().round;
        let meta = event.object.metadata;
        let version = number(&meta.resource_version);
        let mut progress = self.progress.lock();
        progress.delivered.version = version;
        match event.r#type.as_str() {
            "ADDED" | "MODIFIED" => progress.delivered.objects.insert(meta.uid, version),
            "DELETED" => progress.delivered.objects.remove(&meta.uid),
            _ => return None,
        };
        progress.unconsumed.push_back(round);
        Some(round)
    }

    fn is_held_back(&self, lag: &Lag, round: u64) -> bool {
        lag.round == round && lag.resource.as_ref() == Some(&self.target.id.resource)
    }

    /// Whether the next unconsumed event is held back. `None` if the operator has consumed every event.
    pub fn next_is_held_back(&self) -> Option<bool> {
        let round = self.progress.lock().unconsumed.front().copied()?;
        Some(self.is_held_back(&self.journal.lag.borrow(), round))
    }

    /// Whether the watch has received every change that led to the listed objects.
    pub fn has_reached(&self, listed: &[Value]) -> bool {
        let version_of = |object| (meta(object, "uid"), number(meta(object, "resourceVersion")));
        let versions: HashMap<_, _> = listed.iter().map(version_of).collect();
        let progress = self.progress.lock();
        let told = &progress.delivered.objects;
        told.keys().all(|uid| versions.contains_key(uid.as_str()))
            && versions.iter().all(|(uid, version)| *version <= self.start || told.get(*uid) >= Some(version))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let delivered = std::mem::take(&mut self.progress.get_mut().delivered);
        self.ended.lock().insert(self.target.list_path(), delivered);
    }
}
