//! The journal of one explorer run: the writes and watches that its interceptors have seen, across restarts of the
//! operator. It also decides at which write the run's fault is injected.
//!
//! Creates and deletes are counted from the server's responses, whether or not the operator received those.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};

use super::{
    Point, Write,
    names::Names,
    request::{ObjectId, RequestTarget},
    secrets::Secrets,
};
use crate::admin::{items, meta, text};

pub(super) struct Journal {
    pub namespace: String,
    /// The run's fault. `None` in a clean run.
    pub point: Option<Point>,
    pub names: Arc<Names>,
    /// The resources whose objects the first clean run saw only in its own namespace. Later runs list and watch these
    /// only in their own namespace, which spares them each other's events.
    pub local: BTreeSet<String>,
    pub secrets: Arc<Secrets>,
    pub lag: watch::Sender<Lag>,
    /// When the run last showed any activity.
    pub changed_at: Mutex<Instant>,
    pub entries: Mutex<Entries>,
}

/// The state of a lag fault. Events of `resource` that arrive in the current round are held back until the next round.
#[derive(Default)]
pub(super) struct Lag {
    pub resource: Option<String>,
    pub round: u64,
}

#[derive(Clone, Default)]
pub(super) struct Entries {
    pub step: usize,
    pub is_fault_injected: bool,
    pub attempts: Vec<WriteAttempt>,
    pub written: BTreeMap<ObjectId, WrittenObject>,
    /// The resources that the operator has watched.
    pub watched: BTreeSet<String>,
    /// For each resource of which the operator has received objects, whether all of those were in the run's namespace.
    pub shown: BTreeMap<String, bool>,
    /// The resources that the scenario has written, each with the number of the step.
    pub scenario_writes: BTreeSet<(usize, String)>,
    /// The paths of the Leases that the operator has created.
    pub leases: Vec<String>,
}

/// A write that the operator has sent.
#[derive(Clone)]
pub(super) struct WriteAttempt {
    pub step: usize,
    pub verb: &'static str,
    pub target: RequestTarget,
}

/// An object that the operator or the scenario has written.
#[derive(Clone, Default)]
pub(super) struct WrittenObject {
    pub collection: String,
    pub kind: String,
    /// The object as it was before the run, if it is outside the run's namespace.
    pub original: Option<Value>,
    pub creates: usize,
    pub uids: BTreeSet<String>,
    version: String,
}

impl Journal {
    pub fn note_change(&self) {
        *self.changed_at.lock() = Instant::now();
    }

    pub fn changed_at(&self) -> Instant {
        *self.changed_at.lock()
    }

    /// Records a write of the operator. Returns the run's fault if it must be injected at this write.
    pub fn attempt(&self, verb: &'static str, target: &RequestTarget) -> Option<&Point> {
        let mut entries = self.entries.lock();
        let step = entries.step;
        entries.attempts.push(WriteAttempt { step, verb, target: target.clone() });
        let point = self.point.as_ref().filter(|_| !entries.is_fault_injected)?;
        let wanted = point.write().filter(|write| write.step == step && write.verb == verb)?;
        if entries.writes(&self.namespace, &self.names).last() != Some(wanted) {
            return None;
        }
        entries.is_fault_injected = true;
        self.note_change();
        Some(point)
    }

    /// Records an object's original state. If two writers have both read the object, the first read precedes both
    /// writes, so that one is kept.
    pub fn note_original(&self, target: &RequestTarget, original: Option<Value>) {
        self.entries.lock().written.entry(target.id.clone()).or_insert_with(|| WrittenObject {
            collection: target.collection.clone(),
            uids: original.iter().map(|object| meta(object, "uid").to_owned()).collect(),
            original,
            ..WrittenObject::default()
        });
    }

    /// Records the server's response to a successful write.
    pub fn note_written(&self, target: &RequestTarget, is_created: bool, answer: &Value) {
        let mut id = target.id.clone();
        if id.name.ends_with('*') {
            meta(answer, "name").clone_into(&mut id.name);
        }
        let mut entries = self.entries.lock();
        if id.name.is_empty() {
            if items(&answer["items"]).len() > 0 {
                self.note_change();
            }
            return;
        }
        let written = entries.written.entry(id).or_default();
        written.collection.clone_from(&target.collection);
        if target.subresource.is_none() {
            written.creates += usize::from(is_created);
            let uids = [&answer["metadata"]["uid"], &answer["details"]["uid"]];
            written.uids.extend(uids.into_iter().filter_map(Value::as_str).map(str::to_owned));
            if !matches!(text(&answer["kind"]), "Status" | "PartialObjectMetadata") {
                text(&answer["kind"]).clone_into(&mut written.kind);
            }
        }
        let version = meta(answer, "resourceVersion");
        if version.is_empty() || written.version != version {
            version.clone_into(&mut written.version);
            self.note_change();
        }
    }

    /// Whether the operator may see an object in the answer to `target`. The objects that it may see are recorded.
    ///
    /// A request for all namespaces hides the objects of other tests and runs. Such an object's namespace, or the
    /// Namespace that it is, comes from [`TestEnv::namespace`](crate::TestEnv::namespace) or is named after one that
    /// does, and this run has not written there.
    pub fn shows(&self, target: &RequestTarget, namespace: &str, name: &str) -> bool {
        let home = if target.id.resource == "namespaces" { name } else { namespace };
        let suffix = home.strip_prefix("test-").and_then(|rest| rest.get(..10));
        let mut entries = self.entries.lock();
        let is_hidden = target.id.namespace.is_empty()
            && suffix.is_some_and(|suffix| suffix.bytes().all(|byte| byte.is_ascii_hexdigit()))
            && !home.starts_with(&self.namespace)
            && !entries.written.keys().any(|id| id.namespace == home);
        // A bookmark has no name.
        if !is_hidden && !name.is_empty() {
            *entries.shown.entry(target.id.resource.clone()).or_insert(true) &= namespace == self.namespace;
        }
        !is_hidden
    }
}

impl Entries {
    /// The operator's writes, named as in a [`Point`].
    pub fn writes(&self, namespace: &str, names: &Names) -> Vec<Write> {
        let mut counts = BTreeMap::<Write, usize>::new();
        let name = |WriteAttempt { step, verb, target }: &WriteAttempt| {
            let subresource = target.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
            let resource = format!("{}{subresource}", target.id.resource);
            let object = names.key(namespace, &target.id);
            let write = Write { step: *step, verb, resource, object, occurrence: 0 };
            let count = counts.entry(write.clone()).or_default();
            *count += 1;
            Write { occurrence: *count, ..write }
        };
        self.attempts.iter().map(name).collect()
    }
}
