//! Works out the patch for one child. No I/O.

use std::{borrow::Cow, collections::HashSet};

use json_patch::Patch;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{Pass, child::Child};
use crate::{
    ALTERED_ANNOTATION, APPLIED_ANNOTATION, FieldChange, HASH_LABEL, PRUNE_LABEL,
    altered::{Altered, LONGEST_ANNOTATION},
    identity::MARK_PREFIX,
    json,
    kind::{JOB, SECRET},
    merge::{Difference, merge},
    record, secret,
};

/// The server's limit on the keys and values of an object's annotations.
const ALL_ANNOTATIONS: usize = 256 << 10;

pub(super) struct Comparison {
    /// Absent if there is nothing to write.
    pub patch: Option<Value>,
    pub differences: Vec<Difference>,
}

impl Pass<'_> {
    pub(super) fn compare(
        &self,
        child: &Child,
        desired: &Value,
        live: &Value,
        record: Option<&Value>,
    ) -> Comparison {
        let mut base = record.filter(|_| !self.apply.rules.ignore_record).map(Cow::Borrowed);
        if let Some(base) = base.as_mut().filter(|_| child.kind() == SECRET) {
            // Go records `stringData` as it is. A record that cannot be folded removes less.
            secret::fold(base.to_mut()).ok();
        }
        let known = Altered::read(live);
        let mut still_altered = Altered::default();
        let mut target = live.clone();
        let differences = self.merge(child, base.as_deref(), desired, &mut target, &mut |difference| {
            // Replacing a Job runs it again, so it must never follow from what admission did to the template.
            let frozen = child.kind() == JOB && difference.path.fields().starts_with(&["spec", "template"]);
            let tolerated = known.explains(difference) || frozen && known.was_asked_before(difference);
            if tolerated {
                still_altered.insert(difference);
            }
            tolerated
        });
        self.set.stamp(&mut target);

        let next = record::of(child.kind(), desired);
        let current = json::annotation(live, APPLIED_ANNOTATION).map_or(0, str::len);
        if record != Some(&next) || !differences.is_empty() && current > room(&target) {
            let (next, text) = record::fit(child.kind(), next, room(&target));
            if record != Some(&next) {
                json::set_annotation(&mut target, APPLIED_ANNOTATION, Some(text));
            }
        }
        let patch = (target != *live).then(|| {
            json::set_annotation(&mut target, ALTERED_ANNOTATION, still_altered.text());
            json::merge_patch(live, &target)
        });
        Comparison { patch, differences }
    }

    /// The fields in which the server's answer to a write is not what was desired.
    pub(super) fn alterations(&self, child: &Child, desired: &Value, mut stored: Value) -> Altered {
        let mut altered = Altered::default();
        self.merge(child, Some(desired), desired, &mut stored, &mut |difference| {
            if !is_hidden(child, difference) {
                altered.insert(difference);
            }
            true
        });
        altered
    }

    pub(super) fn diff_patches(&self, child: &Child) -> impl Iterator<Item = &Patch> {
        let patches = self.apply.rules_for(child.kind()).diff_patches.iter();
        patches.filter(|(key, _)| key.as_ref().is_none_or(|key| *key == child.id.key)).map(|(_, patch)| patch)
    }

    /// Merges, leaving out what the diff patches hide.
    fn merge(
        &self,
        child: &Child,
        record: Option<&Value>,
        desired: &Value,
        live: &mut Value,
        tolerate: &mut dyn FnMut(&Difference) -> bool,
    ) -> Vec<Difference> {
        if self.diff_patches(child).next().is_none() {
            return merge(child.kind(), record, desired, live, tolerate);
        }
        let masked = |object: &Value| {
            let mut object = object.clone();
            for patch in self.diff_patches(child) {
                json_patch::patch(&mut object, patch).ok();
            }
            object
        };
        let (record, desired) = (record.map(masked), masked(desired));
        let visible = merge(child.kind(), record.as_ref(), &desired, &mut masked(live), &mut |_| false);
        let visible: HashSet<_> = visible.into_iter().map(|difference| difference.path).collect();
        // Lists are sent whole, so the result must be built on the real object, with its hidden fields.
        merge(child.kind(), record.as_ref(), &desired, live, &mut |difference| {
            !visible.contains(&difference.path) || tolerate(difference)
        })
    }
}

/// The JSON that creates `desired`, with its record. `desired` ends as it began.
pub(super) fn with_record(child: &Child, desired: &mut Value) -> Box<RawValue> {
    let text = record::text_of(child.kind(), desired, room(desired));
    json::set_annotation(desired, APPLIED_ANNOTATION, Some(text));
    // A tree has only string keys, so this cannot fail.
    let body = to_raw_value(&child.entry.to_create(desired)).unwrap_or_default();
    json::set_annotation(desired, APPLIED_ANNOTATION, None);
    body
}

/// How long the record on `object` may be.
fn room(object: &Value) -> usize {
    let others = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let taken: usize = others
        .filter(|(key, _)| *key != APPLIED_ANNOTATION && *key != ALTERED_ANNOTATION)
        .map(|(key, value)| key.len() + value.as_str().map_or(0, str::len))
        .sum();
    ALL_ANNOTATIONS
        .saturating_sub(taken + APPLIED_ANNOTATION.len() + ALTERED_ANNOTATION.len() + LONGEST_ANNOTATION)
}

fn is_hidden(child: &Child, difference: &Difference) -> bool {
    child.kind() == SECRET && secret::is_sensitive(&difference.path.fields())
}

/// Whether the difference is only in the label or annotations that name the set.
pub(super) fn is_mark(difference: &Difference) -> bool {
    match difference.path.fields()[..] {
        ["metadata", "labels", key] => key == HASH_LABEL,
        ["metadata", "annotations", key] => key != PRUNE_LABEL && key.starts_with(MARK_PREFIX),
        _ => false,
    }
}

pub(super) fn is_reference(difference: &Difference) -> bool {
    difference.path.fields().starts_with(&["metadata", "ownerReferences"])
}

pub(super) fn describe(child: &Child, differences: &[Difference]) -> Vec<FieldChange> {
    let describe = |difference: &Difference| {
        let show = |value: &Option<Value>| {
            let value = value.as_ref().filter(|value| !value.is_null())?;
            Some(if is_hidden(child, difference) { "(hidden)".to_owned() } else { json::canonical(value) })
        };
        FieldChange {
            path: difference.path.to_string(),
            old: show(&difference.live),
            new: show(&difference.desired),
        }
    };
    differences.iter().filter(|difference| !is_mark(difference)).map(describe).collect()
}
