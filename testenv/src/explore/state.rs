//! Normalizes the objects of one run of the crash explorer, so that a run with a fault can be compared with the *clean*
//! runs, which have none. No I/O.
//!
//! The run's namespace and all times become placeholders. A UID or a varying name becomes a reference, which says which
//! object it names and whether that object still exists. Fields that only count earlier writes, such as a generation,
//! are left out.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::SystemTime,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use regex::{Captures, regex};
use remuda_generic::apply::{ALTERED_ANNOTATION, APPLIED_ANNOTATION};
use serde_json::Value;

use super::{
    names::{Names, mask_namespace},
    objects::{ObjectClient, RunSnapshot},
    request::ObjectId,
    secrets::{Secrets, is_like_a_digest},
};
use crate::admin::{meta, text};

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

/// How often objects were created and deleted, keyed by `"created"` or `"deleted"` and the object's label.
pub(super) type Counts = BTreeMap<(&'static str, String), usize>;

/// A run's normalized objects.
#[derive(Default)]
pub(super) struct State {
    /// Keyed by the resource and the *alias*, which is the name with its varying parts masked. Several objects may share a key.
    pub objects: BTreeMap<String, Vec<Fields>>,
    pub counts: Counts,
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
        for (id, written) in &self.snapshot.written {
            let live = self.snapshot.live.get(id);
            let object = live.or(written.original.as_ref());
            let kind = object.map_or(written.kind.as_str(), |object| text(&object["kind"]));
            if self.ignores(kind, "") {
                continue;
            }
            let label = self.names.label(&self.snapshot.namespace, id);
            let deletes = written.uids.iter().filter(|uid| !self.live_uids.contains(uid.as_str())).count();
            *state.counts.entry(("created", label.clone())).or_default() += written.creates;
            *state.counts.entry(("deleted", label.clone())).or_default() += deletes;
            let fields = live.map(|object| self.fields_of(id, kind, object));
            // An object that existed before the run counts only while it is changed, since other runs may not write it
            // at all.
            if fields != written.original.as_ref().map(|object| self.fields_of(id, kind, object)) {
                state.objects.entry(label).or_default().push(fields.unwrap_or_default());
            }
        }
        state
    }

    fn ignores(&self, kind: &str, path: &str) -> bool {
        self.ignored.iter().any(|field| field.kind.eq_ignore_ascii_case(kind) && covers(&field.path, path))
    }

    fn fields_of(&self, id: &ObjectId, kind: &str, object: &Value) -> Fields {
        let mut leaves = Vec::new();
        flatten(String::new(), object, &mut leaves);
        let is_workload = self.api.is_workload(id);
        let has_secrets = self.secrets.exist();
        let mut fields = Fields::new();
        for (path, value) in leaves {
            let annotation = path.strip_prefix("metadata.annotations.").unwrap_or_default();
            if is_bookkeeping(&path, annotation) || (is_workload && covers("status", &path)) {
                continue;
            }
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
                _ if is_about_now(&raw) => "<time>".to_owned(),
                _ => self.normalize(&raw),
            };
            let is_secret = is_data
                || (id.resource == "secrets" && !annotation.is_empty())
                || (has_secrets && (self.secrets.are_in(&raw) || may_be_a_digest(&path, &text)));
            let path = self.normalize(&path);
            if !self.ignores(kind, &path) {
                fields.insert(path, Field { text, is_secret });
            }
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
            None => "<time>".to_owned(),
        };
        uid_or_time.replace_all(&text, replace).into_owned()
    }
}

/// Whether `path` is at or below `pattern`.
fn covers(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        None => {
            path.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        }
        Some((start, pattern)) => path.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| covers(pattern, rest))
        }),
    }
}

fn is_bookkeeping(path: &str, annotation: &str) -> bool {
    let metadata = path.strip_prefix("metadata.").unwrap_or_default();
    matches!(path, "apiVersion" | "kind")
        || matches!(
            metadata,
            "name" | "namespace" | "uid" | "resourceVersion" | "generation" | "creationTimestamp"
        )
        || matches!(annotation, ALTERED_ANNOTATION | "deprecated.daemonset.template.generation")
        || annotation.starts_with("deployment.kubernetes.io/")
}

fn may_be_a_digest(path: &str, text: &str) -> bool {
    let path = path.to_lowercase();
    ["hash", "checksum", "digest", "sha", "md5", "crc", "fingerprint"].iter().any(|word| path.contains(word))
        || text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()).any(is_like_a_digest)
}

/// Whether the text is a Unix time within a day of now, in seconds or any finer unit.
fn is_about_now(text: &str) -> bool {
    let Ok(number) = text.parse::<f64>() else { return false };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    [1.0, 1e3, 1e6, 1e9].iter().any(|unit| (number / unit - now).abs() < 86_400.0)
}

/// Collects the leaves of `value` with their paths. In a list whose order has no meaning, items are keyed by name.
fn flatten<'v>(path: String, value: &'v Value, leaves: &mut Vec<(String, &'v Value)>) {
    match value {
        _ if path == "metadata.managedFields" => {}
        Value::Null => {}
        Value::Object(fields) => {
            let dot = if path.is_empty() { "" } else { "." };
            fields.iter().for_each(|(name, value)| flatten(format!("{path}{dot}{name}"), value, leaves));
        }
        Value::Array(items) => {
            let name = |item: &'v Value| match path.rsplit('.').next() {
                Some("conditions") => item["type"].as_str(),
                Some("ownerReferences") => item["name"].as_str(),
                Some("finalizers") => item.as_str(),
                _ => None,
            };
            for (index, item) in items.iter().enumerate() {
                let is_unique =
                    |wanted: &&str| items.iter().filter(|item| name(item) == Some(wanted)).count() == 1;
                let key = name(item).filter(is_unique).map_or_else(|| index.to_string(), str::to_owned);
                flatten(format!("{path}[{key}]"), item, leaves);
            }
        }
        leaf => leaves.push((path, leaf)),
    }
}
