//! Merges the label selector of a webhook or an admission policy by label key.
//!
//! Platforms add terms to these selectors: AKS exempts its own namespaces, and puts its terms back when they are
//! removed. `managedFields` credits the whole selector to its last writer, so only a term's key can tell who owns the
//! term. Apply owns a key if it desires or has recorded a term for it, in `matchLabels` or in `matchExpressions`.

use serde_json::Value;

use super::{Merge, equal};
use crate::{json::Object, marks};

pub(super) const LABELS: &str = "matchLabels";
pub(super) const EXPRESSIONS: &str = "matchExpressions";

impl Merge<'_, '_> {
    /// Gives each key that apply owns exactly the desired terms. The caller has already merged `matchLabels`.
    pub(super) fn selector(&mut self, record: Option<&Object>, desired: &Object, live: &mut Object) {
        let is_desired = |key: &str| keys(desired).any(|ours| ours == key);
        let was_recorded =
            |key: &str| record.into_iter().flat_map(keys).any(|old| marks::is_recorded_as(old, key));

        self.field(EXPRESSIONS.into(), live, |merge, slot| {
            let recorded = record.and_then(|record| record.get(EXPRESSIONS));
            let wanted = desired.get(EXPRESSIONS);
            if let Some(malformed) = wanted.filter(|wanted| !wanted.is_array() && !wanted.is_null()) {
                // Send the malformed value as it is, so that the server says what is wrong with it.
                let live = slot.as_ref().unwrap_or(&Value::Null);
                if !equal::is_stored_as(true, "", EXPRESSIONS, malformed, live) {
                    merge.set(recorded, wanted, slot);
                }
                return;
            }
            let (ours, theirs): (Vec<_>, Vec<_>) = (items(slot.as_ref()).iter().cloned())
                .partition(|term| is_desired(key_of(term)) || was_recorded(key_of(term)));
            let is_right = includes(&ours, items(wanted)) && includes(items(wanted), &ours);
            if !is_right && merge.differs(recorded, wanted, list_of(ours).as_ref()) {
                *slot = list_of([items(wanted), &theirs].concat());
            }
        });

        // Another writer may have added a label for a key for which only expressions are desired.
        self.field(LABELS.into(), live, |merge, slot| {
            let Some(Value::Object(labels)) = slot else { return };
            let is_desired_label =
                |key: &str| desired.get(LABELS).is_some_and(|ours| ours.get(key).is_some());
            let is_extra = |key: &&String| is_desired(key) && !is_desired_label(key);
            for key in labels.keys().filter(is_extra).cloned().collect::<Vec<_>>() {
                merge.field(key.into(), labels, |merge, slot| merge.set(None, None, slot));
            }
        });
    }
}

fn keys(selector: &Object) -> impl Iterator<Item = &str> {
    let labels = selector.get(LABELS).and_then(Value::as_object).into_iter().flatten();
    let labels = labels.filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str());
    labels.chain(items(selector.get(EXPRESSIONS)).iter().map(key_of))
}

fn key_of(term: &Value) -> &str {
    term["key"].as_str().unwrap_or_default()
}

fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn list_of(terms: Vec<Value>) -> Option<Value> {
    (!terms.is_empty()).then(|| terms.into())
}

/// Whether `all` has each term of `some`, in any order. The server leaves out an empty `values`.
fn includes(all: &[Value], some: &[Value]) -> bool {
    some.iter().all(|term| all.iter().any(|other| crate::json::same_ignoring_zeros(term, other)))
}
