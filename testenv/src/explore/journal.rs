//! The journal of one explorer run: the requests and watches that its interceptors have seen, across restarts of the
//! operator. It also decides at which request the run's fault is injected.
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
    Point, Request,
    names::Names,
    point::{CALL, Injection},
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
    /// The messages of the operator's panics. A panic may happen while `entries` is locked.
    pub panics: Mutex<Vec<String>>,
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
    pub attempts: Vec<Attempt>,
    pub written: BTreeMap<ObjectId, WrittenObject>,
    /// The resources that the operator has watched.
    pub watched: BTreeSet<String>,
    /// For each resource of which the operator has received objects, whether all of those were in the run's namespace.
    pub shown: BTreeMap<String, bool>,
    /// The resources that the scenario has written, each with the number of the step.
    pub scenario_writes: BTreeSet<(usize, String)>,
    /// The steps in which the scenario has deleted something.
    pub delete_steps: BTreeSet<usize>,
    /// The Pods that were evicted, and that a disruption budget may still count, each with the time of the eviction.
    pub evictions: Vec<(ObjectId, Instant)>,
    /// The UIDs of the objects that a delete has removed at once.
    removed: BTreeSet<String>,
    /// Whether the last step ended with no handler that keeps failing or waiting.
    pub has_settled: bool,
    /// The keys that were failing when the last step ended, each with its error.
    pub errors: Vec<String>,
    /// Whether the operator has recorded a Warning Event in this step.
    pub has_warned: bool,
    /// Whether the present step has named an image that no Pod can run.
    pub has_missing_image: bool,
    /// The paths of the Leases that the operator has created.
    pub leases: Vec<String>,
}

/// A request that the operator has sent.
#[derive(Clone)]
pub(super) struct Attempt {
    step: usize,
    verb: &'static str,
    pub is_write: bool,
    /// For a call outside the cluster, the resource is the call's name.
    pub id: ObjectId,
    subresource: Option<String>,
}

impl Attempt {
    pub fn request(verb: &'static str, is_write: bool, target: &RequestTarget) -> Self {
        Self { step: 0, verb, is_write, id: target.id.clone(), subresource: target.subresource.clone() }
    }

    pub fn call(name: String, is_write: bool) -> Self {
        let id = ObjectId { resource: name, namespace: String::new(), name: String::new() };
        Self { step: 0, verb: CALL, is_write, id, subresource: None }
    }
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
    /// The object as each write has left it.
    pub versions: Vec<Arc<Value>>,
    /// Whether the run has written the subresource `status`.
    pub has_written_status: bool,
    /// Set if the operator has created the object.
    pub child: Option<ChildHistory>,
    /// Whether this is an entry of the state outside the cluster.
    pub is_outside: bool,
    pub resource_version: String,
}

impl WrittenObject {
    /// Whether one of Kubernetes' controllers has created the object during the run.
    pub fn is_foreign(&self) -> bool {
        self.creates == 0 && self.child.is_none() && self.original.is_none() && !self.is_outside
    }
}

#[derive(Clone)]
pub(super) struct ChildHistory {
    /// The body of the operator's create.
    pub created: Arc<Value>,
    pub created_in: usize,
    /// The last step in which the operator has written the child, apart from its subresources.
    pub written_in: usize,
}

impl Journal {
    pub fn note_change(&self) {
        *self.changed_at.lock() = Instant::now();
    }

    pub fn changed_at(&self) -> Instant {
        *self.changed_at.lock()
    }

    pub fn step(&self) -> usize {
        self.entries.lock().step
    }

    /// Records a request of the operator. Returns the run's fault if it must be injected at this request.
    pub fn attempt(&self, attempt: Attempt) -> Option<Injection> {
        let mut entries = self.entries.lock();
        let (step, verb) = (entries.step, attempt.verb);
        entries.attempts.push(Attempt { step, ..attempt });
        let (wanted, injection) = self.point.as_ref().filter(|_| !entries.is_fault_injected)?.injection()?;
        if wanted.step != step
            || wanted.verb != verb
            || entries.requests(&self.namespace, &self.names).last() != Some(wanted)
        {
            return None;
        }
        entries.is_fault_injected = true;
        self.note_change();
        Some(injection)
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

    /// Records the server's response to a successful write. `sent` is the body of the request, if the operator sent it.
    pub fn note_written(
        &self,
        target: &RequestTarget,
        is_created: bool,
        answer: &Value,
        sent: Option<&[u8]>,
    ) {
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
        let step = entries.step;
        if target.subresource.as_deref() == Some("eviction") {
            entries.evictions.push((id.clone(), Instant::now()));
        }
        // A handler whose cache lags may create a child for an owner that has just gone. The garbage collector deletes it, so
        // it does not count.
        let mut owners = items(&answer["metadata"]["ownerReferences"]);
        let is_orphan = owners.len() > 0 && owners.all(|owner| entries.removed.contains(text(&owner["uid"])));
        entries.removed.extend(answer["details"]["uid"].as_str().map(str::to_owned));
        let written = entries.written.entry(id).or_default();
        written.collection.clone_from(&target.collection);
        let is_whole = !matches!(text(&answer["kind"]), "Status" | "PartialObjectMetadata");
        let is_status = target.subresource.as_deref() == Some("status");
        written.has_written_status |= is_status;
        if target.subresource.is_none() {
            written.creates += usize::from(is_created && !is_orphan);
            let uids = [&answer["metadata"]["uid"], &answer["details"]["uid"]];
            written
                .uids
                .extend(uids.into_iter().filter_map(Value::as_str).filter(|_| !is_orphan).map(str::to_owned));
            if is_whole {
                text(&answer["kind"]).clone_into(&mut written.kind);
            }
            match (&mut written.child, sent) {
                (child, Some(sent)) if is_created => {
                    let created = Arc::new(serde_json::from_slice(sent).unwrap_or_default());
                    *child = Some(ChildHistory { created, created_in: step, written_in: step });
                }
                (Some(child), Some(_)) => child.written_in = step,
                _ => {}
            }
        }
        let version = meta(answer, "resourceVersion");
        if version.is_empty() || written.resource_version != version {
            version.clone_into(&mut written.resource_version);
            if is_whole && (is_status || target.subresource.is_none()) {
                written.versions.push(Arc::new(answer.clone()));
            }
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
    /// The operator's requests, named as in a [`Point`].
    pub fn requests(&self, namespace: &str, names: &Names) -> Vec<Request> {
        let mut counts = BTreeMap::<Request, usize>::new();
        let name = |Attempt { step, verb, is_write, id, subresource }: &Attempt| {
            let subresource = subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
            let resource = format!("{}{subresource}", id.resource);
            let object = if *verb == CALL { String::new() } else { names.key(namespace, id) };
            let request = Request { step: *step, verb, resource, object, occurrence: 0, is_write: *is_write };
            let count = counts.entry(request.clone()).or_default();
            *count += 1;
            Request { occurrence: *count, ..request }
        };
        self.attempts.iter().map(name).collect()
    }

    pub fn has_children(&self) -> bool {
        self.written.values().any(|written| written.child.is_some())
    }
}
