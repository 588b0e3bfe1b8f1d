//! Turns a run's objects into fields that can be compared with another run's. No I/O.
//!
//! The namespace and times become placeholders. A UID or a varying name becomes a reference, which says what it names
//! and whether that still exists. What only counts the writes that led here, such as a generation, is left out.

use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
    time::SystemTime,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use regex::{Captures, Regex};
use remuda_generic::apply::{ALTERED_ANNOTATION, APPLIED_ANNOTATION};
use serde_json::Value;

use super::{
    names::{Names, without},
    secrets::{Secrets, is_like_a_digest},
    target::ObjectId,
    world::{Server, Snapshot},
};
use crate::admin::text;

static UID_OR_TIME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let uid = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}";
    let time =
        "[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.][0-9]+)?(?:Z|[+-][0-9]{2}:[0-9]{2})?";
    Regex::new(&format!("({uid})|{time}")).ok()
});

pub(super) struct Ignored {
    pub kind: String,
    pub path: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Field {
    pub text: String,
    /// Whether it may tell something of a Secret's value.
    pub is_secret: bool,
}

/// By path.
pub(super) type Fields = BTreeMap<String, Field>;

#[derive(Default)]
pub(super) struct State {
    /// By resource and alias, which several objects may share.
    pub objects: BTreeMap<String, Vec<Fields>>,
    pub creates: BTreeMap<String, usize>,
    pub deletes: BTreeMap<String, usize>,
}

pub(super) struct Rules<'a> {
    pub names: &'a Names,
    pub ignored: &'a [Ignored],
    pub secrets: &'a Secrets,
    pub server: &'a Server,
}

struct Reader<'a> {
    rules: &'a Rules<'a>,
    namespace: &'a str,
    uids: HashMap<&'a str, String>,
    /// The longest first, since one name may hold another.
    varying_names: Vec<(&'a str, String)>,
}

impl Rules<'_> {
    pub fn state_of(&self, snapshot: &Snapshot) -> State {
        let reader = Reader::new(self, snapshot);
        let live_uids = snapshot.live_uids();
        let mut state = State::default();
        for (id, touched) in &snapshot.touched {
            let live = snapshot.live.get(id);
            let kind = live
                .or(touched.original.as_ref())
                .map_or(touched.kind.as_str(), |object| text(&object["kind"]));
            if self.ignores(kind, "") {
                continue;
            }
            let label = reader.label(id);
            let deletes = touched.uids.iter().filter(|uid| !live_uids.contains(uid.as_str())).count();
            *state.creates.entry(label.clone()).or_default() += touched.creates;
            *state.deletes.entry(label.clone()).or_default() += deletes;
            let fields = live.map(|object| reader.fields_of(id, kind, object));
            // An object from before the run counts only while it differs, since other runs may not touch it at all.
            if fields != touched.original.as_ref().map(|object| reader.fields_of(id, kind, object)) {
                state.objects.entry(label).or_default().push(fields.unwrap_or_default());
            }
        }
        state
    }

    fn ignores(&self, kind: &str, path: &str) -> bool {
        self.ignored
            .iter()
            .any(|ignored| ignored.kind.eq_ignore_ascii_case(kind) && covers(&ignored.path, path))
    }
}

/// Whether `path` is at or below `pattern`.
pub(super) fn covers(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        None => {
            path.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        }
        Some((start, pattern)) => path.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| covers(pattern, rest))
        }),
    }
}

impl<'a> Reader<'a> {
    fn new(rules: &'a Rules<'a>, snapshot: &'a Snapshot) -> Self {
        let namespace = snapshot.namespace.as_str();
        let mut reader = Self { rules, namespace, uids: HashMap::new(), varying_names: Vec::new() };
        let live_uids = snapshot.live_uids();
        for (id, touched) in &snapshot.touched {
            let label = reader.label(id);
            for uid in &touched.uids {
                let former = if live_uids.contains(uid.as_str()) { "" } else { "a deleted " };
                reader.uids.insert(uid, format!("«UID of {former}{label}»"));
            }
            let alias = rules.names.alias(namespace, &id.name);
            if alias.contains('*') && id.name.len() >= 5 {
                let is_live = snapshot.live.keys().any(|live| live.name == id.name);
                let former = if is_live { "" } else { "a deleted " };
                reader.varying_names.push((&id.name, format!("«name of {former}{alias}»")));
            }
        }
        reader.varying_names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
        reader
    }

    fn label(&self, id: &ObjectId) -> String {
        format!("{} {}", id.resource, self.rules.names.key(self.namespace, id))
    }

    fn fields_of(&self, id: &ObjectId, kind: &str, object: &Value) -> Fields {
        let mut leaves = Vec::new();
        flatten(String::new(), object, &mut leaves);
        let is_workload = self.rules.server.is_workload(id);
        let has_secrets = self.rules.secrets.exist();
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
                || (has_secrets && (self.rules.secrets.are_in(&raw) || may_be_a_digest(&path, &text)));
            let path = self.normalize(&path);
            if !self.rules.ignores(kind, &path) {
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
        text = without(self.namespace, &text);
        let Some(pattern) = UID_OR_TIME.as_ref().filter(|_| text.len() >= 19 && text.contains('-')) else {
            return text;
        };
        // Any other UUID stays. It may be the scenario's own, and if it varies, the clean runs show that.
        let replace = |found: &Captures<'_>| match found.get(1).map(|uid| uid.as_str()) {
            Some(uid) => self.uids.get(uid).map_or(uid, String::as_str).to_owned(),
            None => "<time>".to_owned(),
        };
        pattern.replace_all(&text, replace).into_owned()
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

/// Whether it is a Unix time within a day of now, in seconds or any finer unit.
fn is_about_now(text: &str) -> bool {
    let Ok(number) = text.parse::<f64>() else { return false };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    [1.0, 1e3, 1e6, 1e9].iter().any(|unit| (number / unit - now).abs() < 86_400.0)
}

/// A list whose order means nothing has its items under their names.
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
