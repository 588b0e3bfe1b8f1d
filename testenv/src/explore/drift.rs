//! Checks that a child which somebody deletes or edits comes back. It also decides which children and which of their
//! fields an operator can be expected to repair.

use serde_json::{Value, json};

use super::{
    Check, Point,
    baseline::Baseline,
    difference::{DifferenceKind, Wording},
    explorer::Explorer,
    failure::RunError,
    objects::RunSnapshot,
    request::ObjectId,
    state::Lifetime,
    supervisor::{Supervisor, Timers},
};
use crate::admin::{has_condition, meta, object_path};
use remuda_generic::apply::{__private::is_only_identity, APPLIED_ANNOTATION};

/// Jobs run once. Deleting one of the others would take more objects with it.
const LEFT_ALONE: [&str; 3] = ["jobs.batch", "namespaces", "customresourcedefinitions.apiextensions.k8s.io"];
/// Within a list only these fields are edited. Another may be the key of its item, and the edit would then add an item.
const EDITED_IN_LISTS: [&str; 5] = ["].image", "].value", "].targetPort", "].verbs[0]", "subjects[0].name"];
const MOST_EDITS: usize = 5;
/// In base64. A value of a Secret is hidden in all findings, so this is no word.
const EDITED_BYTES: &str = "eDl5OHo3";

/// A change of one field of a child.
struct Edit {
    /// As a finding shows it.
    path: String,
    pointer: String,
    /// `Null` removes the field.
    value: Value,
}

/// The points for the children that the operator has written in `step`. That write shows that it still maintains them.
pub(super) fn points(
    explorer: &Explorer<'_, '_>,
    baseline: &Baseline,
    clean: &RunSnapshot,
    step: usize,
) -> Vec<Point> {
    let normalizer = explorer.normalizer(clean);
    let mut points = Vec::new();
    // An object that runs once, such as a Backup, no longer needs its children when it has finished.
    let has_finished = |live: &Value| {
        ["Succeeded", "Completed", "Complete"]
            .iter()
            .any(|word| live["status"]["phase"] == *word || has_condition(live, word))
    };
    if clean.live.iter().any(|(id, live)| clean.written[id].child.is_none() && has_finished(live)) {
        return points;
    }
    for (id, live) in &clean.live {
        let written = &clean.written[id];
        let Some(history) = written.child.as_ref().filter(|child| child.written_in == step) else { continue };
        let child = explorer.names.label(&clean.namespace, id);
        let is_expected_back = match normalizer.lifetime(id) {
            // The operator may have written it only to let go of it.
            Lifetime::Kept => history.created_in == step,
            Lifetime::Finished { .. } => false,
            _ => true,
        };
        // Without apply's record to say otherwise, a generated value means that the child is created once.
        let is_generated = live["metadata"]["annotations"][APPLIED_ANNOTATION].is_null()
            && baseline.has_varying_data(&child);
        if !is_expected_back
            || is_generated
            || LEFT_ALONE.contains(&&*id.resource)
            || !live["metadata"]["deletionTimestamp"].is_null()
            || normalizer.ignores(&written.kind, "")
            || explorer.shared.options.skipped.has(Check::Drift, &written.kind)
        {
            continue;
        }
        let is_editable = !edits(baseline, clean, id, &child).is_empty();
        for is_deleted in [true, false].into_iter().filter(|is_deleted| *is_deleted || is_editable) {
            let point = Point::Drift { step, child: child.clone(), is_deleted };
            if !points.contains(&point) {
                points.push(point);
            }
        }
    }
    points
}

pub(super) async fn check(
    operator: &mut Supervisor<'_, '_>,
    before: &RunSnapshot,
    label: &str,
    is_deleted: bool,
) -> Result<(), RunError> {
    let explorer = operator.explorer;
    let id = before.live.keys().find(|id| explorer.names.label(&before.namespace, id) == label);
    let baseline = explorer.baselines.get(operator.journal.step()).and_then(Option::as_ref);
    let (id, baseline) = id.zip(baseline).ok_or(RunError::Unreached("the run has no such child"))?;
    let written = &before.written[id];
    let (url, advice) = (object_path(&written.collection, &id.name), Check::Drift.advice([&*written.kind]));
    let child = Child { id, label, live: &before.live[id], kind: &written.kind, url };
    let outcome = match is_deleted {
        true => child.delete(operator, baseline).await,
        false => child.edit(operator, edits(baseline, before, id, label)).await,
    };
    outcome.map_err(|error| error.or_advise(Some(advice)))
}

/// A child, as it was before it drifted.
struct Child<'a> {
    id: &'a ObjectId,
    label: &'a str,
    kind: &'a str,
    live: &'a Value,
    url: String,
}

impl Child<'_> {
    async fn delete(&self, operator: &mut Supervisor<'_, '_>, baseline: &Baseline) -> Result<(), RunError> {
        let explorer = operator.explorer;
        let deleted = explorer.shared.server.delete(&self.url).await;
        deleted.map_err(|_| RunError::Unreached("the server refuses the delete"))?;
        operator.journal.note_change();
        let is_created_once = is_only_identity(self.live);
        let judge = async |operator: &Supervisor<'_, '_>, after: &RunSnapshot| {
            if after.live.get(self.id).is_some_and(|live| meta(live, "uid") == meta(self.live, "uid")) {
                return Err(RunError::Unreached("a finalizer keeps the child"));
            }
            let mut differences = baseline.differences(&explorer.normalizer(after).state(), Wording::DRIFT);
            differences.retain(|it| {
                it.label == self.label && !(is_created_once && it.kind == DifferenceKind::Field)
            });
            if differences.is_empty() {
                return Ok(());
            }
            Err(operator.failed(
                "a deleted child is not repaired",
                differences.iter().map(ToString::to_string).collect(),
            ))
        };
        operator.settle_until(false, Timers::All, judge).await.map(drop)
    }

    /// Edits one field at a time, since an operator that notices one field may rewrite all of them.
    async fn edit(&self, operator: &mut Supervisor<'_, '_>, edits: Vec<Edit>) -> Result<(), RunError> {
        let Self { id, label, kind, .. } = *self;
        let mut accepted = 0;
        for Edit { path, pointer, value } in edits {
            let op = if value.is_null() { "remove" } else { "replace" };
            let patch = json!([{ "op": op, "path": pointer, "value": value }]);
            if accepted == MOST_EDITS
                || operator.explorer.shared.server.patch(&self.url, &patch).await.is_err()
            {
                continue;
            }
            accepted += 1;
            operator.journal.note_change();
            let is_repaired = |live: &Value| live.pointer(&pointer) == self.live.pointer(&pointer);
            let judge = async |operator: &Supervisor<'_, '_>, after: &RunSnapshot| {
                // The operator may have replaced the child by one of another name.
                if after.live.get(id).is_none_or(is_repaired) {
                    return Ok(());
                }
                let skip = Check::Drift.advice([kind]);
                let advice = format!("{skip}, or for this field alone .ignore({kind:?}, {path:?})");
                let line = format!("{label}: {path} was edited, and has not got its value back");
                Err(operator.failed("an edited child is not repaired", vec![line]).or_advise(Some(advice)))
            };
            operator.settle_until(false, Timers::All, judge).await?;
        }
        if accepted == 0 { Err(RunError::Unreached("the server refuses each edit")) } else { Ok(()) }
    }
}

/// The edits of the fields that the operator has set, and that are the same in every clean run.
fn edits(baseline: &Baseline, snapshot: &RunSnapshot, id: &ObjectId, child: &str) -> Vec<Edit> {
    let (live, Some(history)) = (&snapshot.live[id], &snapshot.written[id].child) else { return Vec::new() };
    if is_only_identity(live) || live["immutable"] == true {
        return Vec::new();
    }
    let is_autoscaled =
        snapshot.live.values().any(|other| other["spec"]["scaleTargetRef"]["name"] == *id.name);
    let mut edits = Vec::new();
    for top in ["data", "spec", "rules", "subjects"] {
        collect_edits(top.to_owned(), format!("/{top}"), &live[top], &mut edits);
    }
    edits.retain(|Edit { path, pointer, .. }| {
        let is_set = path.starts_with("data.")
            || path.ends_with("].image")
            || history.created.pointer(pointer) == live.pointer(pointer);
        is_set && baseline.is_constant(child, path) && !(is_autoscaled && path == "spec.replicas")
    });
    for edit in edits.iter_mut().filter(|_| id.resource == "secrets") {
        edit.value = EDITED_BYTES.into();
    }
    // An operator that loops over the live entries does not see one that is gone.
    if let Some(Edit { path, pointer, .. }) = edits.first().filter(|edit| edit.path.starts_with("data.")) {
        edits.insert(1, Edit { path: path.clone(), pointer: pointer.clone(), value: Value::Null });
    }
    edits.sort_by_key(|edit| !edit.path.ends_with("].image"));
    edits
}

fn collect_edits(path: String, pointer: String, value: &Value, edits: &mut Vec<Edit>) {
    let value = match value {
        Value::Object(fields) => {
            // An edited selector or label can cut the child off from what it manages.
            for (name, value) in
                fields.iter().filter(|(name, _)| !matches!(name.as_str(), "selector" | "metadata"))
            {
                let token = name.replace('~', "~0").replace('/', "~1");
                collect_edits(format!("{path}.{name}"), format!("{pointer}/{token}"), value, edits);
            }
            return;
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                collect_edits(format!("{path}[{index}]"), format!("{pointer}/{index}"), item, edits);
            }
            return;
        }
        _ if path.contains('[') && !EDITED_IN_LISTS.iter().any(|end| path.ends_with(end)) => {
            return;
        }
        Value::Null => return,
        Value::Bool(flag) => json!(!flag),
        Value::Number(number) => json!(number.as_i64().unwrap_or_default().saturating_add(1)),
        Value::String(text) => json!(format!("{text}-edited")),
    };
    edits.push(Edit { path, pointer, value });
}
