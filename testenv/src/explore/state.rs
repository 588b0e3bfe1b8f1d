//! Normalizes the objects of one run of the explorer, so that a run with a fault can be compared with the *clean*
//! runs, which have none. No I/O.
//!
//! The run's namespace and all times become placeholders. A UID or a varying name becomes a reference, which says which
//! object it names and whether that object still exists. Fields that only count earlier writes, such as a generation,
//! are left out.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use regex::{Captures, regex};
use remuda_generic::apply::{
    __private::{is_only_identity, keep_mark},
    APPLIED_ANNOTATION,
};
use serde_json::Value;

use super::{
    fields::{covers, flatten, is_about_now, is_bookkeeping, may_be_a_credential, may_be_a_digest},
    names::{Names, mask_namespace},
    objects::{ObjectClient, RunSnapshot},
    problems::problems_of,
    request::ObjectId,
    secrets::Secrets,
};
use crate::admin::{has_condition, items, meta, text};

/// The annotation of a connection Secret of `remuda-external`. The Secret of a retained resource has no owner reference, and
/// once its object has gone, the annotation ends with the resource's id.
const CONNECTION_OWNER: &str = "remuda-external/owner";

/// Replaces each time.
pub(super) const TIME: &str = "<time>";

/// A field that the user has asked to leave out of the comparison.
pub(super) struct Ignored {
    pub kind: String,
    pub path: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Field {
    pub text: String,
    /// Whether the text may reveal something of a Secret's value.
    pub is_secret: bool,
}

/// An object's fields, by path.
pub(super) type Fields = BTreeMap<String, Field>;

/// Fields, each as its object's label and its path.
pub(super) type FieldIds = BTreeSet<(String, String)>;

/// What a comparison needs to know about an object, beside its fields.
#[derive(Clone, Default)]
pub(super) struct ObjectInfo {
    pub kind: String,
    pub lifetime: Lifetime,
}

/// How far an object follows the present spec.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Lifetime {
    #[default]
    Maintained,
    /// A child whose content apply does not maintain.
    CreatedOnce,
    /// A child that is marked to stay.
    Kept,
    /// A Job or a Pod that has run to its end.
    Finished { has_owner: bool },
    /// One of Kubernetes' controllers has created it, as a StatefulSet's Pod.
    Foreign,
}

/// How often objects were created and deleted, keyed by `"created"` or `"deleted"` and the object's label.
pub(super) type Counts = BTreeMap<(&'static str, String), usize>;

/// A run's normalized objects.
#[derive(Default)]
pub(super) struct State {
    /// Keyed by the resource and the *alias*, which is the name with its varying parts masked. Several objects may share a key.
    pub objects: BTreeMap<String, Vec<Fields>>,
    pub info: BTreeMap<String, ObjectInfo>,
    pub counts: Counts,
    /// The fields whose value is not the first that they had in this run.
    pub changed: FieldIds,
    /// The [problems](problems_of) of the scenario's objects, each with its object's label. A terminal error has no label.
    pub problems: BTreeSet<(String, String)>,
}

/// Normalizes the objects of one snapshot.
pub(super) struct Normalizer<'a> {
    snapshot: &'a RunSnapshot,
    names: &'a Names,
    ignored: &'a [Ignored],
    secrets: &'a Secrets,
    api: &'a ObjectClient,
    live_uids: HashSet<&'a str>,
    /// The reference that replaces each UID.
    uids: HashMap<&'a str, String>,
    /// Each varying name and the reference that replaces it. The longest comes first, since one name may contain
    /// another.
    varying_names: Vec<(&'a str, String)>,
}

impl<'a> Normalizer<'a> {
    pub fn new(
        snapshot: &'a RunSnapshot,
        names: &'a Names,
        ignored: &'a [Ignored],
        secrets: &'a Secrets,
        api: &'a ObjectClient,
    ) -> Self {
        let live_uids: HashSet<_> = snapshot.live.values().map(|object| meta(object, "uid")).collect();
        let (mut uids, mut varying_names) = (HashMap::new(), Vec::new());
        for (id, written) in &snapshot.written {
            let label = names.label(&snapshot.namespace, id);
            for uid in &written.uids {
                let former = if live_uids.contains(uid.as_str()) { "" } else { "a deleted " };
                uids.insert(uid.as_str(), format!("«UID of {former}{label}»"));
            }
            let alias = names.alias(&snapshot.namespace, &id.name);
            if alias.contains('*') && id.name.len() >= 5 {
                let is_live = snapshot.live.keys().any(|live| live.name == id.name);
                let former = if is_live { "" } else { "a deleted " };
                varying_names.push((id.name.as_str(), format!("«name of {former}{alias}»")));
            }
        }
        varying_names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        Self { snapshot, names, ignored, secrets, api, live_uids, uids, varying_names }
    }

    pub fn state(&self) -> State {
        let mut state = State::default();
        state
            .problems
            .extend(self.snapshot.has_errors.then(|| (String::new(), "a terminal error".to_owned())));
        for (id, written) in &self.snapshot.written {
            let live = self.snapshot.live.get(id);
            let object = live.or(written.original.as_ref());
            let kind = object.map_or(written.kind.as_str(), |object| text(&object["kind"]));
            if self.ignores(kind, "") {
                continue;
            }
            let label = self.names.label(&self.snapshot.namespace, id);
            if live.is_some() || !state.info.contains_key(&label) {
                state
                    .info
                    .insert(label.clone(), ObjectInfo { kind: kind.to_owned(), lifetime: self.lifetime(id) });
            }
            let deletes = written.uids.iter().filter(|uid| !self.live_uids.contains(uid.as_str())).count();
            *state.counts.entry(("created", label.clone())).or_default() += written.creates;
            *state.counts.entry(("deleted", label.clone())).or_default() += deletes;
            if let Some(live) = live {
                state
                    .changed
                    .extend(self.changed_paths(id, live).into_iter().map(|path| (label.clone(), path)));
                let problems = if written.child.is_none() { problems_of(live) } else { Vec::new() };
                state.problems.extend(problems.into_iter().map(|problem| (label.clone(), problem)));
            }
            let fields = live.map(|object| self.fields_of(id, object));
            // An object that existed before the run counts only while it is changed, since other runs may not write it
            // at all.
            if fields != written.original.as_ref().map(|object| self.fields_of(id, object)) {
                state.objects.entry(label).or_default().push(fields.unwrap_or_default());
            }
        }
        state
    }

    pub fn ignores(&self, kind: &str, path: &str) -> bool {
        self.ignored.iter().any(|field| field.kind.eq_ignore_ascii_case(kind) && covers(&field.path, path))
    }

    pub fn lifetime(&self, id: &ObjectId) -> Lifetime {
        let written = &self.snapshot.written[id];
        if written.is_foreign() {
            return Lifetime::Foreign;
        }
        let retains = |secret: &Value| {
            text(&secret["metadata"]["annotations"][CONNECTION_OWNER]).splitn(3, '/').nth(2) == Some(&id.name)
        };
        if written.is_outside && self.snapshot.live.values().any(retains) {
            return Lifetime::Kept;
        }
        let Some(live) = self.snapshot.live.get(id).filter(|_| written.child.is_some()) else {
            return Lifetime::Maintained;
        };
        let is_finished = match id.resource.as_str() {
            // Without the Job controller, no Job would ever count as finished.
            "jobs.batch" => {
                !self.api.runs_workloads || has_condition(live, "Complete") || has_condition(live, "Failed")
            }
            "pods" => matches!(text(&live["status"]["phase"]), "Succeeded" | "Failed"),
            _ => false,
        };
        let has_owner = items(&live["metadata"]["ownerReferences"]).len() > 0;
        if keep_mark(live).is_some()
            || !has_owner && live["metadata"]["annotations"][CONNECTION_OWNER].is_string()
        {
            Lifetime::Kept
        } else if is_finished {
            Lifetime::Finished { has_owner }
        } else if is_only_identity(live) {
            Lifetime::CreatedOnce
        } else {
            Lifetime::Maintained
        }
    }

    /// The fields of `live` that had another value when the run first wrote them.
    fn changed_paths(&self, id: &ObjectId, live: &Value) -> Vec<String> {
        let mut first = BTreeMap::new();
        for (path, value) in
            self.snapshot.written[id].versions.iter().flat_map(|version| self.raw_fields(id, version))
        {
            // An empty text is no value yet, and a message in the status may have been about the fault itself.
            let is_message =
                covers("status", &path) && (path.contains("conditions[") || text(value).contains(' '));
            if !is_message && value != "" {
                first.entry(path).or_insert(value);
            }
        }
        let fields = self.raw_fields(id, live).into_iter();
        fields
            .filter(|(path, value)| first.get(path).is_some_and(|first| first != value))
            .map(|(path, _)| path)
            .collect()
    }

    /// The fields that are compared, with their values as they are.
    pub fn raw_fields<'v>(&self, id: &ObjectId, object: &'v Value) -> BTreeMap<String, &'v Value> {
        let mut leaves = Vec::new();
        flatten(String::new(), object, &mut leaves);
        // Kubernetes writes the status of its own kinds, such as the `disruptedPods` of a disruption budget, when it likes.
        let is_built_in = id
            .resource
            .split_once('.')
            .is_none_or(|(_, group)| !group.contains('.') || group.ends_with(".k8s.io"));
        let hides_status =
            self.api.is_workload(id) || is_built_in && !self.snapshot.written[id].has_written_status;
        leaves.retain(|(path, _)| !(is_bookkeeping(path) || hides_status && covers("status", path)));
        let leaves = leaves.into_iter().map(|(path, value)| (self.normalize(&path), value));
        leaves.filter(|(path, _)| !self.ignores(text(&object["kind"]), path)).collect()
    }

    fn fields_of(&self, id: &ObjectId, object: &Value) -> Fields {
        let has_secrets = self.secrets.exist();
        let mut fields = Fields::new();
        for (path, value) in self.raw_fields(id, object) {
            let annotation = path.strip_prefix("metadata.annotations.").unwrap_or_default();
            let mut raw = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let is_data = id.resource == "secrets" && covers("data", &path);
            if is_data {
                raw =
                    STANDARD.decode(&raw).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(raw);
            }
            let generations = value.as_i64().zip(object["metadata"]["generation"].as_i64());
            let text = match generations {
                Some((observed, present)) if path.ends_with(".observedGeneration") => {
                    if observed == present { "<the present generation>" } else { "<an earlier generation>" }
                        .to_owned()
                }
                _ if matches!(
                    annotation,
                    APPLIED_ANNOTATION | "kubectl.kubernetes.io/last-applied-configuration"
                ) =>
                {
                    "<a record>".to_owned()
                }
                _ if is_about_now(&raw) => TIME.to_owned(),
                _ => self.normalize(&raw),
            };
            let is_secret = is_data
                || (id.resource == "secrets" && !annotation.is_empty())
                || (self.snapshot.written[id].is_outside && may_be_a_credential(&path))
                || (has_secrets && (self.secrets.are_in(&raw) || may_be_a_digest(&path, &text)));
            fields.insert(path, Field { text, is_secret });
        }
        fields
    }

    fn normalize(&self, raw: &str) -> String {
        let mut text = raw.to_owned();
        for (name, reference) in &self.varying_names {
            text = text.replace(name, reference);
        }
        text = mask_namespace(&self.snapshot.namespace, &text);
        if text.len() < 19 || !text.contains('-') {
            return text;
        }
        let uid_or_time = regex!(
            "([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|\
             [0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.][0-9]+)?(?:Z|[+-][0-9]{2}:[0-9]{2})?"
        );
        // An unknown UUID stays. It may be a constant of the scenario, and if it varies, the clean runs show that.
        let replace = |found: &Captures<'_>| match found.get(1).map(|uid| uid.as_str()) {
            Some(uid) => self.uids.get(uid).map_or(uid, String::as_str).to_owned(),
            None => TIME.to_owned(),
        };
        uid_or_time.replace_all(&text, replace).into_owned()
    }
}
