//! What one run's gates have seen, across the operator's lives.
//!
//! Creates and deletes are counted from the server's answers, whether or not the operator got them.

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
    secrets::Secrets,
    target::{ObjectId, Target},
};
use crate::admin::{segment, text};

pub(super) struct Journal {
    pub namespace: String,
    pub point: Option<Point>,
    pub names: Arc<Names>,
    /// The resources of which a clean run saw objects only in its namespace. Other runs read just theirs, and are
    /// spared each other's events.
    pub local: BTreeSet<String>,
    pub secrets: Arc<Secrets>,
    pub lag: watch::Sender<Lag>,
    pub entries: Mutex<Entries>,
}

/// The events of `resource` that arrive in the present round are kept back.
#[derive(Default)]
pub(super) struct Lag {
    pub resource: Option<String>,
    pub round: u64,
}

#[derive(Clone)]
pub(super) struct Entries {
    pub step: usize,
    pub has_struck: bool,
    pub changed_at: Instant,
    pub attempts: Vec<Attempt>,
    pub touched: BTreeMap<ObjectId, Touched>,
    /// The resources that the operator has watched.
    pub watched: BTreeSet<String>,
    /// For each resource that the operator has been shown, whether all were in the run's namespace.
    pub shown: BTreeMap<String, bool>,
    /// The resources that the scenario has written, each with the step.
    pub acted_on: BTreeSet<(usize, String)>,
    /// The paths of the Leases that the operator has created.
    pub leases: Vec<String>,
}

/// A write that the operator has sent.
#[derive(Clone)]
pub(super) struct Attempt {
    pub step: usize,
    pub verb: &'static str,
    pub id: ObjectId,
    pub subresource: Option<String>,
}

/// An object that the operator or the scenario has written.
#[derive(Clone, Default)]
pub(super) struct Touched {
    pub collection: String,
    pub kind: String,
    /// As it was before the run, if it is outside the run's namespace.
    pub original: Option<Value>,
    pub creates: usize,
    pub uids: BTreeSet<String>,
    version: String,
}

impl Touched {
    pub fn path(&self, id: &ObjectId) -> String {
        format!("{}/{}", self.collection, segment(&id.name))
    }
}

impl Journal {
    pub fn new(
        namespace: String,
        point: Option<Point>,
        names: Arc<Names>,
        local: BTreeSet<String>,
        secrets: Arc<Secrets>,
    ) -> Self {
        let entries = Entries {
            step: 0,
            has_struck: false,
            changed_at: Instant::now(),
            attempts: Vec::new(),
            touched: BTreeMap::new(),
            watched: BTreeSet::new(),
            shown: BTreeMap::new(),
            acted_on: BTreeSet::new(),
            leases: Vec::new(),
        };
        Self {
            namespace,
            point,
            names,
            local,
            secrets,
            lag: watch::Sender::default(),
            entries: Mutex::new(entries),
        }
    }

    pub fn note_change(&self) {
        self.entries.lock().changed_at = Instant::now();
    }

    pub fn changed_at(&self) -> Instant {
        self.entries.lock().changed_at
    }

    /// Records a write of the operator. Returns the run's point if this is where it strikes.
    pub fn attempt(&self, verb: &'static str, target: &Target) -> Option<&Point> {
        let mut entries = self.entries.lock();
        let step = entries.step;
        entries.attempts.push(Attempt {
            step,
            verb,
            id: target.id.clone(),
            subresource: target.subresource.clone(),
        });
        let point = self.point.as_ref().filter(|_| !entries.has_struck)?;
        let wanted = point.write().filter(|write| write.step == step && write.verb == verb)?;
        if entries.writes(&self.namespace, &self.names).last() != Some(wanted) {
            return None;
        }
        entries.has_struck = true;
        entries.changed_at = Instant::now();
        Some(point)
    }

    /// Whether the object has to be read before it is written, so that it can be put back.
    pub fn needs_original(&self, id: &ObjectId) -> bool {
        id.namespace != self.namespace && !self.entries.lock().touched.contains_key(id)
    }

    /// Of two writers that both read the object, the first one's is from before either write.
    pub fn touch(&self, target: &Target, original: Option<Value>) {
        self.entries.lock().touched.entry(target.id.clone()).or_insert_with(|| Touched {
            collection: target.collection.clone(),
            uids: original.iter().map(|object| text(&object["metadata"]["uid"]).to_owned()).collect(),
            original,
            ..Touched::default()
        });
    }

    /// Records the server's answer to a write that it carried out.
    pub fn landed(&self, target: &Target, is_created: bool, answer: &Value) {
        let meta = &answer["metadata"];
        let mut id = target.id.clone();
        if id.name.ends_with('*') {
            text(&meta["name"]).clone_into(&mut id.name);
        }
        let mut entries = self.entries.lock();
        if id.name.is_empty() {
            if answer["items"].as_array().is_some_and(|deleted| !deleted.is_empty()) {
                entries.changed_at = Instant::now();
            }
            return;
        }
        let touched = entries.touched.entry(id).or_default();
        touched.collection.clone_from(&target.collection);
        if target.subresource.is_none() {
            touched.creates += usize::from(is_created);
            let uids = [&meta["uid"], &answer["details"]["uid"]];
            touched.uids.extend(uids.into_iter().filter_map(Value::as_str).map(str::to_owned));
            if !matches!(text(&answer["kind"]), "Status" | "PartialObjectMetadata") {
                text(&answer["kind"]).clone_into(&mut touched.kind);
            }
        }
        let version = text(&meta["resourceVersion"]);
        if version.is_empty() || touched.version != version {
            version.clone_into(&mut touched.version);
            entries.changed_at = Instant::now();
        }
    }

    /// Whether an object belongs to another test or run: it is, or is in, a namespace from
    /// [`TestEnv::namespace`](crate::TestEnv::namespace) or named after one, and this run has not written there.
    pub fn hides(&self, resource: &str, namespace: &str, name: &str) -> bool {
        let namespace = if resource == "namespaces" { name } else { namespace };
        let suffix = namespace.strip_prefix("test-").and_then(|rest| rest.get(..10)).unwrap_or_default();
        !suffix.is_empty()
            && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())
            && !namespace.starts_with(&self.namespace)
            && !self.entries.lock().touched.keys().any(|id| id.namespace == namespace)
    }
}

impl Entries {
    /// The operator's writes, as points name them.
    pub fn writes(&self, namespace: &str, names: &Names) -> Vec<Write> {
        let mut counts = BTreeMap::<Write, usize>::new();
        let name = |attempt: &Attempt| {
            let subresource = attempt.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
            let write = Write {
                step: attempt.step,
                verb: attempt.verb,
                resource: format!("{}{subresource}", attempt.id.resource),
                object: names.key(namespace, &attempt.id),
                occurrence: 0,
            };
            let count = counts.entry(write.clone()).or_default();
            *count += 1;
            Write { occurrence: *count, ..write }
        };
        self.attempts.iter().map(name).collect()
    }
}
