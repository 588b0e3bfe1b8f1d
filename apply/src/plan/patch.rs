//! Computes the merge patch for one existing child, and the create body for a new one. Around the three-way merge in
//! `diff`, it handles adoption, ignored fields, fields that the server or another writer changed, and the record.

use std::{borrow::Cow, collections::HashSet};

use json_patch::Patch;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::adoption;
use crate::{
    ALTERED_ANNOTATION, APPLIED_ANNOTATION, Action, Adoption, Error, FieldChange, HASH_LABEL,
    HOME_ANNOTATION, Membership, PRUNE_LABEL, READY_WHEN_ANNOTATION, Result,
    diff::{self, Difference, Manager, Managers, Path, Transition},
    error::OLD_OBJECT,
    format::{
        altered::{AlteredFields, LONGEST_ANNOTATION},
        identity::Ownership,
        record, secret,
    },
    json,
    kind::{JOB, JOB_TTL, SECRET, is_built_in},
    marks::MARK_PREFIX,
    set::{Child, Set},
};

/// The server's limit on the total size of an object's annotations.
const ALL_ANNOTATIONS: usize = 256 << 10;

/// The three versions of a child that the merge takes: last applied, desired and live.
#[derive(Clone, Copy)]
pub(crate) struct MergeInput<'a> {
    pub child: &'a Child,
    pub record: Option<&'a Value>,
    pub desired: &'a Value,
    pub live: &'a Value,
    /// The object is being adopted, so it is not a member yet.
    pub adopts: bool,
}

impl<'a> MergeInput<'a> {
    pub fn managers(&self, set: &Set<'_>) -> Managers<'a> {
        let managers = Managers::of(self.live, set.options.field_manager());
        if self.adopts { managers.adopting(self.child.kind()) } else { managers }
    }

    /// The record to merge with, if the options allow using one.
    fn base(&self, set: &Set<'_>) -> Option<Cow<'a, Value>> {
        let mut base = self.record.filter(|_| !set.options.rules.ignore_record).map(Cow::Borrowed);
        if let Some(base) = base.as_mut().filter(|_| self.child.kind() == SECRET) {
            // Go records `stringData` as it is. If it cannot be folded into `data`, the merge only removes less.
            secret::fold(base.to_mut()).ok();
        }
        base
    }
}

/// How a comparison departs from the usual one.
#[derive(Clone, Default)]
pub(crate) struct CompareOptions {
    /// A field that is no longer desired is removed even if another writer has taken it over.
    pub removes_taken_over: bool,
    /// Values that the server derived from the old spec stay. By default they are removed.
    pub keeps_derived: bool,
    /// The live fields that a dry run has shown to be defaults.
    pub defaults: Vec<Path>,
    /// The fields to send again although the `altered` annotation says that the server drops them.
    pub resent: Vec<Path>,
}

pub(crate) struct Comparison {
    /// `None` if there is nothing to write.
    pub patch: Option<Value>,
    pub differences: Vec<Difference>,
    /// The desired fields that are not sent, since the server has dropped them before.
    pub dropped: Vec<Path>,
    pub possible_defaults: Vec<Path>,
    /// The server would accept the patch but ignore the change, so the object has to be replaced.
    pub needs_replacement: bool,
}

/// Fails unless the set may write `live`. Returns whether that is an update or an adoption, and the record to use.
pub(crate) fn check_ownership(set: &Set<'_>, child: &Child, live: &Value) -> Result<(Action, Option<Value>)> {
    let object = || child.id.clone();
    let record = record::read(live);
    let ownership = set.identity.ownership(&child.id, live, record.as_ref());
    let update = match (ownership, set.options.rules.adoption) {
        (Ownership::Member | Ownership::PartlyMarked | Ownership::UnknownHome, _) => (Action::Update, record),
        (Ownership::Unmanaged, Adoption::Never) => return Err(Error::NotAdopted(object())),
        (Ownership::Unmanaged, _) => (Action::Adopt, adoption::previous_record(child.kind(), live)),
        (Ownership::OtherSet | Ownership::OtherHome, Adoption::Any) => (Action::Adopt, record),
        (Ownership::OtherHome, _) => {
            let home = json::annotation(live, HOME_ANNOTATION).unwrap_or_default().to_owned();
            return Err(Error::OtherHome { object: object(), home });
        }
        (Ownership::OtherSet, _) => {
            return Err(Error::OtherSet { object: object(), set: Membership::of_value(live).map(Box::new) });
        }
    };
    match json::is_terminating(live) {
        true => Err(Error::Pending { object: object(), awaited: OLD_OBJECT }),
        false => Ok(update),
    }
}

/// Compares a child with the desired object, and computes the patch, including any new record.
pub(crate) fn compare(set: &Set<'_>, input: MergeInput<'_>, options: &CompareOptions) -> Comparison {
    let MergeInput { child, record, desired, live, adopts } = input;
    let kind = child.kind();
    let base = input.base(set);
    let known = AlteredFields::read(live);
    let managers = input.managers(set);
    let protected = base.as_deref().filter(|_| adopts && !options.removes_taken_over);
    let protected =
        protected.map(|base| adoption::protect_shared_maps(&child.entry.gvk, base, desired, &managers));
    let wanted = protected.as_ref().unwrap_or(desired);
    let mut still_altered = AlteredFields::default();
    let mut dropped = Vec::new();
    let mut target = live.clone();
    let mut differences = merge(set, child, base.as_deref(), wanted, &mut target, &mut |difference| {
        // Replacing a Job runs it again, so a change that admission made to the template must never cause that.
        let frozen = kind == JOB && difference.path.fields().starts_with(&["spec", "template"]);
        let explained = known.explains(difference) && !options.resent.contains(&difference.path);
        if explained || frozen && known.was_asked_before(difference) {
            still_altered.insert(difference);
            dropped.extend((!frozen && difference.lacks_a_field(kind)).then(|| difference.path.clone()));
            return true;
        }
        !options.removes_taken_over && is_taken_over(child, difference, &managers, &known)
    });
    set.identity.mark_as_member(&mut target);
    if let Some(ttl) = injected_ttl(set, child, &target, &managers) {
        ttl.path.set(&mut target, None);
        differences.push(ttl);
    }

    let next = record::of(kind, desired);
    let mut possible_defaults = Vec::new();
    let mut needs_replacement = false;
    if !options.keeps_derived && !set.options.rules.ignore_record && !child.entry.options.is_created_once {
        let intended = differences.iter().filter(|it| is_substantial(it) && !known.was_asked_before(it));
        let intended: Vec<_> = intended.collect();
        let transition =
            Transition { kind, record, next: &next, desired, live, managers: &managers, intended: &intended };
        let visible = masked(set, child, live);
        let is_visible = |path: &Path| path.get(&visible) == path.get(live);
        let edits = match is_built_in(kind.0) {
            true => transition.edits(),
            false => {
                possible_defaults.extend(transition.possible_defaults().into_iter().filter(is_visible));
                transition.without_defaults(&options.defaults, &target)
            }
        };
        let address = Path::of(&["spec", "clusterIP"]);
        needs_replacement = transition.needs_another_address() && is_visible(&address);
        for (path, value) in edits.into_iter().filter(|(path, _)| is_visible(path)) {
            path.set(&mut target, value);
        }
        if needs_replacement && differences.iter().all(|difference| difference.path != address) {
            address.set(&mut target, None);
            let live = Some("None".into());
            differences.push(Difference { path: address, recorded: None, desired: None, live });
        }
    }

    let current = json::annotation(live, APPLIED_ANNOTATION).map_or(0, str::len);
    // A record that Go wrote for the same object is not worth a write of its own.
    let is_equivalent =
        |record: &Value| *record == next || target == *live && record::is_typed_form_of(record, &next);
    if !record.is_some_and(is_equivalent) || !differences.is_empty() && current > record_space(&target) {
        let (next, text) = record::fit(child.kind(), next, record_space(&target));
        if record != Some(&next) {
            json::set_annotation(&mut target, APPLIED_ANNOTATION, Some(text));
        }
    }
    let patch = (target != *live).then(|| {
        json::set_annotation(&mut target, ALTERED_ANNOTATION, still_altered.text());
        json::merge_patch(live, &target)
    });
    Comparison { patch, differences, dropped, possible_defaults, needs_replacement }
}

/// The TTL that admission added to a Job, which would make the Job run again. A TTL that another writer set stays.
fn injected_ttl(set: &Set<'_>, child: &Child, job: &Value, managers: &Managers<'_>) -> Option<Difference> {
    let path = (child.kind() == JOB).then(|| Path::of(&["spec", JOB_TTL]))?;
    let live = path.get(&masked(set, child, job)).filter(|_| !managers.is_foreign(&path))?.clone();
    Some(Difference { path, recorded: None, desired: None, live: Some(live) })
}

/// The live object after a plain merge, which keeps the fields that other writers have taken over.
pub(super) fn merged(set: &Set<'_>, input: MergeInput<'_>) -> Value {
    let MergeInput { child, desired, live, .. } = input;
    let (known, managers) = (AlteredFields::read(live), input.managers(set));
    let mut merged = live.clone();
    merge(set, child, input.base(set).as_deref(), desired, &mut merged, &mut |difference| {
        is_taken_over(child, difference, &managers, &known)
    });
    merged
}

/// Compares the server's answer to a write with `desired`. Returns the altered fields, and the dropped ones among them.
pub(crate) fn alterations(
    set: &Set<'_>,
    child: &Child,
    desired: &Value,
    mut stored: Value,
) -> (AlteredFields, Vec<Path>) {
    let mut altered = AlteredFields::default();
    let mut dropped = Vec::new();
    merge(set, child, Some(desired), desired, &mut stored, &mut |difference| {
        if !is_hidden(child, difference) {
            altered.insert(difference);
            dropped.extend(difference.lacks_a_field(child.kind()).then(|| difference.path.clone()));
        }
        true
    });
    (altered, dropped)
}

/// `object` after the user's diff patches, which hide the fields that apply should ignore.
pub(super) fn masked<'v>(set: &Set<'_>, child: &Child, object: &'v Value) -> Cow<'v, Value> {
    let mut object = Cow::Borrowed(object);
    for patch in diff_patches(set, child) {
        json_patch::patch(object.to_mut(), patch).ok();
    }
    object
}

pub(super) fn diff_patches<'a>(set: &Set<'a>, child: &'a Child) -> impl Iterator<Item = &'a Patch> {
    let patches = set.rules_for(child).diff_patches.iter();
    patches.filter(|(key, _)| key.as_ref().is_none_or(|key| *key == child.id.key)).map(|(_, patch)| patch)
}

/// Runs the three-way merge, and ignores the differences that the diff patches hide.
fn merge(
    set: &Set<'_>,
    child: &Child,
    record: Option<&Value>,
    desired: &Value,
    live: &mut Value,
    tolerate: &mut dyn FnMut(&Difference) -> bool,
) -> Vec<Difference> {
    let is_created_once = child.entry.options.is_created_once;
    let tolerate =
        &mut |difference: &Difference| is_created_once && is_substantial(difference) || tolerate(difference);
    if diff_patches(set, child).next().is_none() {
        return diff::merge(child.kind(), record, desired, live, tolerate);
    }
    let mask = |object: &Value| masked(set, child, object).into_owned();
    let record = record.map(mask);
    let desired = mask(desired);
    let visible = diff::merge(child.kind(), record.as_ref(), &desired, &mut mask(live), &mut |_| false);
    let visible: HashSet<_> = visible.into_iter().map(|difference| difference.path).collect();
    // Lists are sent whole, so the result must be built on the real object, with its hidden fields.
    diff::merge(child.kind(), record.as_ref(), &desired, live, &mut |difference| {
        !visible.contains(&difference.path) || tolerate(difference)
    })
}

/// Whether a field that is no longer desired has been changed by another writer, who then owns it.
///
/// Only a scalar can be taken over. A map, a list or an item may still hold apply's values, so it is removed whole.
fn is_taken_over(
    child: &Child,
    difference: &Difference,
    managers: &Managers<'_>,
    known: &AlteredFields,
) -> bool {
    let recorded = difference.recorded.as_ref().unwrap_or(&Value::Null);
    let is_undesired = difference.desired.as_ref().is_none_or(Value::is_null)
        && !matches!(recorded, Value::Null | Value::Object(_) | Value::Array(_))
        && !difference.path.is_item()
        && !is_mark(difference);
    // The record has no Secret values to compare. A manager that owns `type` created the Secret, and took nothing over.
    let has_changed = |other: &Manager<'_>| match is_hidden(child, difference) {
        true => !other.holds(&Path::of(&["type"])),
        false => other.scales() || difference.has_drifted(child.kind()),
    };
    // Other code in this program may share apply's field manager, and a restore credits everything to one manager. A
    // number that has changed since the server stored it still reveals another writer.
    let has_moved = recorded.is_number()
        && *recorded != 0
        && difference.has_drifted(child.kind())
        && !known.has_stored(difference);
    is_undesired
        && (has_moved && !is_hidden(child, difference) || managers.others(&difference.path).any(has_changed))
}

/// The create body for `desired`, with its record. `desired` is only changed temporarily, to avoid a copy.
pub(crate) fn with_record(child: &Child, desired: &mut Value) -> Box<RawValue> {
    let text = record::text_of(child.kind(), desired, record_space(desired));
    body(child, desired, text)
}

/// The create body for `object`, which may have more fields than `desired`, with the record of `desired`.
pub(crate) fn with_record_of(child: &Child, desired: &Value, mut object: Value) -> Box<RawValue> {
    let text = record::text_of(child.kind(), desired, record_space(&object));
    body(child, &mut object, text)
}

fn body(child: &Child, object: &mut Value, record: String) -> Box<RawValue> {
    json::set_annotation(object, APPLIED_ANNOTATION, Some(record));
    let without_nulls = child.entry.creates_without_nulls.then(|| json::without_nulls(object));
    // A `Value` has only string keys, so serializing it cannot fail.
    let body = to_raw_value(without_nulls.as_ref().unwrap_or(object)).unwrap_or_default();
    json::set_annotation(object, APPLIED_ANNOTATION, None);
    body
}

/// How many bytes the other annotations of `object` leave for the record.
pub(super) fn record_space(object: &Value) -> usize {
    let taken: usize = json::fields(&object["metadata"]["annotations"])
        .filter(|(key, _)| *key != APPLIED_ANNOTATION && *key != ALTERED_ANNOTATION)
        .map(|(key, value)| key.len() + value.as_str().map_or(0, str::len))
        .sum();
    ALL_ANNOTATIONS
        .saturating_sub(taken + APPLIED_ANNOTATION.len() + ALTERED_ANNOTATION.len() + LONGEST_ANNOTATION)
}

fn is_hidden(child: &Child, difference: &Difference) -> bool {
    child.kind() == SECRET && secret::is_sensitive(&difference.path.fields())
}

/// Whether the difference is in the label or the annotations that apply itself maintains.
fn is_mark(difference: &Difference) -> bool {
    match difference.path.fields()[..] {
        ["metadata", "labels", key] => key == HASH_LABEL,
        ["metadata", "annotations", key] => {
            key.starts_with(MARK_PREFIX) && ![PRUNE_LABEL, READY_WHEN_ANNOTATION].contains(&key)
        }
        _ => false,
    }
}

pub(crate) fn is_reference(difference: &Difference) -> bool {
    difference.path.fields().starts_with(&["metadata", "ownerReferences"])
}

/// Whether the difference is in more than what apply adds to a desired object: its marks and the owner reference.
pub(crate) fn is_substantial(difference: &Difference) -> bool {
    !is_mark(difference) && !is_reference(difference)
}

/// The differences as a report shows them, with a Secret's values hidden.
pub(crate) fn describe(child: &Child, differences: &[Difference]) -> Vec<FieldChange> {
    let describe = |difference: &Difference| {
        let show = |value: &Option<Value>| {
            let value = value.as_ref().filter(|value| !value.is_null())?;
            Some(if is_hidden(child, difference) { "(hidden)".to_owned() } else { json::canonical(value) })
        };
        let path = difference.path.to_string();
        FieldChange { path, old: show(&difference.live), new: show(&difference.desired) }
    };
    differences.iter().filter(|difference| !is_mark(difference)).map(describe).collect()
}
