//! A fast check that a live object already matches the desired one. It reads the live JSON once and builds no `Value`.
//!
//! The check only ever answers "matches" or "not sure", and the three-way merge decides the rest. The check exists
//! because a restart compares every desired object, which otherwise takes at least a tenth more CPU.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::{
    UNPATCHABLE,
    shape::{MergeRule, Shape},
};
use crate::{
    APPLIED_ANNOTATION,
    kind::{GroupKind, JOB_TTL},
    marks::MARK_PREFIX,
    other_tools::keep_marks,
};

/// Values read from a matching object. Each is empty if the object lacks it, or if the desired object sets it.
#[derive(Default)]
pub(crate) struct QuickMatch<'j> {
    pub uid: &'j str,
    pub version: &'j str,
    pub record: &'j str,
}

/// `Some` only if merging `desired` into `live` would change nothing, assuming that the record equals `desired`. The
/// object then is not being deleted, and has no keep mark or `objectset` key besides the desired ones and the record.
pub(crate) fn quick_match<'j>(
    kind: GroupKind<'_>,
    desired: &Value,
    live: &'j [u8],
) -> Option<QuickMatch<'j>> {
    let mut found = QuickMatch::default();
    let expected =
        Expected { desired, shape: Shape::of(kind), position: Position::Object, found: &mut found };
    expected.deserialize(&mut serde_json::Deserializer::from_str(str::from_utf8(live).ok()?)).ok()?;
    Some(found)
}

/// Where a value is in the object, which decides what an undesired field there means.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Object,
    Metadata,
    LabelsOrAnnotations,
    /// Inside a selector or a value that is replaced whole. Only the merge can tell whether an extra field matters.
    Whole,
    Elsewhere,
}

impl Position {
    fn of_field(self, name: &str, shape: &Shape) -> Self {
        match (self, name) {
            _ if self == Self::Whole || matches!(shape.rule, MergeRule::Whole | MergeRule::Selector) => {
                Self::Whole
            }
            (Self::Object, "metadata") => Self::Metadata,
            (Self::Metadata, "labels" | "annotations") => Self::LabelsOrAnnotations,
            _ => Self::Elsewhere,
        }
    }

    fn ignores(self, name: &str) -> bool {
        self == Self::Object && UNPATCHABLE.contains(&name)
    }
}

/// A visitor that compares one live value with `desired`, and fails as soon as it is not sure that they match.
struct Expected<'a, 'j> {
    desired: &'a Value,
    shape: &'a Shape,
    position: Position,
    found: &'a mut QuickMatch<'j>,
}

fn not_sure<E: de::Error>() -> E {
    E::custom("")
}

fn check<E: de::Error>(holds: bool) -> Result<(), E> {
    holds.then_some(()).ok_or_else(not_sure)
}

impl<'j> Expected<'_, 'j> {
    /// Reads a field that is not desired.
    fn extra<A: MapAccess<'j>>(&mut self, name: &str, fields: &mut A) -> Result<(), A::Error> {
        match (self.position, name) {
            (Position::Whole, _) | (Position::Metadata, "deletionTimestamp") => return Err(not_sure()),
            (Position::Metadata, "uid") => self.found.uid = fields.next_value()?,
            (Position::Metadata, "resourceVersion") => self.found.version = fields.next_value()?,
            (Position::LabelsOrAnnotations, APPLIED_ANNOTATION) => self.found.record = fields.next_value()?,
            (Position::LabelsOrAnnotations, _)
                if name.starts_with(MARK_PREFIX) || keep_marks::is_key(name) =>
            {
                return Err(not_sure());
            }
            // Admission may have added the TTL to a Job, and then the merge has to remove it.
            (Position::Elsewhere, JOB_TTL) => return Err(not_sure()),
            // With serde_json's `arbitrary_precision`, a number comes as a map with such a key.
            _ if name.starts_with("$serde_json") => return Err(not_sure()),
            // The protocol is part of a port's key, and defaults to TCP.
            (Position::Elsewhere, "protocol") => check(fields.next_value::<&str>()? == "TCP")?,
            _ => drop(fields.next_value::<IgnoredAny>()?),
        }
        Ok(())
    }
}

impl<'j> DeserializeSeed<'j> for Expected<'_, 'j> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'j>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'j> Visitor<'j> for Expected<'_, 'j> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the desired value")
    }

    fn visit_map<A: MapAccess<'j>>(mut self, mut fields: A) -> Result<(), A::Error> {
        let desired = self.desired.as_object().ok_or_else(not_sure)?;
        let position = self.position;
        let mut present = 0;
        while let Some(name) = fields.next_key::<&str>()? {
            let Some(desired) = desired.get(name).filter(|_| !position.ignores(name)) else {
                self.extra(name, &mut fields)?;
                continue;
            };
            let shape = self.shape.field(name);
            let position = position.of_field(name, shape);
            fields.next_value_seed(Expected { desired, shape, position, found: self.found })?;
            present += usize::from(!desired.is_null());
        }
        let required = desired.iter().filter(|(name, value)| !value.is_null() && !position.ignores(name));
        check(present == required.count())
    }

    fn visit_seq<A: SeqAccess<'j>>(self, mut items: A) -> Result<(), A::Error> {
        let desired = self.desired.as_array().ok_or_else(not_sure)?;
        let (shape, position) = match self.shape.rule {
            MergeRule::List(_, item) if self.position != Position::Whole && self.shape.can_merge(desired) => {
                (item, Position::Elsewhere)
            }
            _ => (self.shape, Position::Whole),
        };
        for desired in desired {
            let item = Expected { desired, shape, position, found: self.found };
            check(items.next_element_seed(item)?.is_some())?;
        }
        check(items.next_element::<IgnoredAny>()?.is_none())
    }

    fn visit_str<E: de::Error>(self, live: &str) -> Result<(), E> {
        check(*self.desired == live)
    }

    fn visit_u64<E: de::Error>(self, live: u64) -> Result<(), E> {
        check(*self.desired == live)
    }

    fn visit_i64<E: de::Error>(self, live: i64) -> Result<(), E> {
        check(*self.desired == live)
    }

    fn visit_f64<E: de::Error>(self, live: f64) -> Result<(), E> {
        check(self.desired.is_f64() && *self.desired == live)
    }

    fn visit_bool<E: de::Error>(self, live: bool) -> Result<(), E> {
        check(*self.desired == live)
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        check(self.desired.is_null())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use serde_json::json;

    use super::*;
    use crate::{
        PRUNE_LABEL,
        diff::{merge, tests::seeded},
        kind::SERVICE,
    };

    fn matches(kind: GroupKind<'_>, desired: &Value, live: &Value) -> bool {
        quick_match(kind, desired, live.to_string().as_bytes()).is_some()
    }

    #[test]
    fn what_the_server_adds_is_no_difference() {
        let desired = json!({
            "kind": "Service", "metadata": {"annotations": {"a": "<\"b\">"}},
            "spec": {"ports": [{"port": 80}], "type": null}, "status": {"a": 1},
        });
        let live = json!({
            "metadata": {"uid": "u", "resourceVersion": "7", "annotations": {"a": "<\"b\">", APPLIED_ANNOTATION: "r"}},
            "spec": {"ports": [{"port": 80, "protocol": "TCP", "targetPort": 80}], "clusterIP": "10.0.0.1"},
        });
        let live = live.to_string();
        let QuickMatch { uid, version, record } = quick_match(SERVICE, &desired, live.as_bytes()).unwrap();
        assert_eq!([uid, version, record], ["u", "7", "r"]);
    }

    #[test]
    fn a_deletion_and_a_further_mark_are_left_to_the_merge() {
        let desired = json!({"metadata": {"labels": {}}});
        assert!(matches(SERVICE, &desired, &json!({"metadata": {"labels": {"a": "false"}}})));
        assert!(!matches(SERVICE, &desired, &json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}})));
        assert!(!matches(SERVICE, &desired, &json!({"metadata": {"labels": {}, "deletionTimestamp": "t"}})));
    }

    /// One object of each sort of shape.
    fn examples() -> Vec<(GroupKind<'static>, Value)> {
        let metadata =
            json!({"labels": {"a": "b"}, "finalizers": ["a", "b"], "ownerReferences": [{"uid": "a"}]});
        let container = json!({
            "name": "a", "args": ["a", "b"], "ports": [{"containerPort": 1}, {"containerPort": 1, "protocol": "UDP"}],
            "env": [{"name": "a", "value": "b"}, {"name": "b"}], "stdin": true, "resources": {},
        });
        let pod =
            json!({"containers": [container], "tolerations": [{"key": "a"}], "volumes": [{"name": "a"}]});
        let spec = json!({"strategy": {"type": "a"}, "template": {"metadata": metadata, "spec": pod}});
        let term = json!({"key": "b", "operator": "a"});
        let webhook = json!({
            "name": "a", "objectSelector": {"matchLabels": {"b": "a"}, "matchExpressions": [term]},
            "namespaceSelector": {"matchLabels": {"b": "a"}, "matchExpressions": [{"key": "a"}]},
        });
        vec![
            (
                ("admissionregistration.k8s.io", "MutatingWebhookConfiguration"),
                json!({"webhooks": [webhook]}),
            ),
            (("apps", "Deployment"), json!({"metadata": metadata, "spec": spec})),
            (SERVICE, json!({"spec": {"ports": [{"port": 1}], "selector": {"a": "b"}}})),
            (("policy", "PodDisruptionBudget"), json!({"spec": {"selector": {"matchLabels": {"a": "b"}}}})),
            (("example.com", "Widget"), json!({"data": {"a": null}, "spec": {"a": [{"b": -1}], "b": 0.5}})),
        ]
    }

    fn pointers(value: &Value, path: String, all: &mut Vec<String>) {
        match value {
            Value::Object(map) => {
                map.iter().for_each(|(key, value)| pointers(value, format!("{path}/{key}"), all))
            }
            Value::Array(items) => {
                (0..).zip(items).for_each(|(at, item)| pointers(item, format!("{path}/{at}"), all))
            }
            _ => {}
        }
        all.push(path);
    }

    /// Each object that is one small edit away.
    fn edits(object: &Value) -> Vec<Value> {
        let values =
            [json!(null), json!("a"), json!("UDP"), json!(1), json!(1.0), json!(false), json!({}), json!([])];
        let (mut paths, mut edited) = (Vec::new(), Vec::new());
        pointers(object, String::new(), &mut paths);
        for path in &paths[..paths.len() - 1] {
            let (parent, _) = path.rsplit_once('/').unwrap();
            let moves = [
                json!({"op": "remove", "path": path}),
                json!({"op": "copy", "from": path, "path": format!("{parent}/0")}),
                json!({"op": "move", "from": path, "path": format!("{parent}/0")}),
            ];
            let sets = values.iter().flat_map(|value| {
                ["", "/a", "/protocol"]
                    .map(|field| json!({"op": "add", "path": format!("{path}{field}"), "value": value}))
            });
            for operation in moves.into_iter().chain(sets) {
                let mut object = object.clone();
                if json_patch::patch(&mut object, &[serde_json::from_value(operation).unwrap()]).is_ok() {
                    edited.push(object);
                }
            }
        }
        edited
    }

    fn agrees_with_the_merge(kind: GroupKind<'_>, desired: &Value, live: &Value) -> bool {
        !matches(kind, desired, live)
            || merge(kind, Some(desired), desired, &mut live.clone(), &mut |_| false).is_empty()
    }

    #[test]
    fn no_edit_of_either_side_hides_from_it_what_the_merge_would_change() {
        for (kind, object) in examples() {
            let edited = edits(&object);
            assert!(edited.iter().any(|live| *live != object && matches(kind, &object, live)));
            for edited in &edited {
                assert!(agrees_with_the_merge(kind, &object, edited), "live {edited}");
                assert!(agrees_with_the_merge(kind, edited, &object), "desired {edited}");
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, ..seeded() })]

        #[test]
        fn nor_does_an_edit_on_top_of_another(example: Index, first: Index, second: Index) {
            let (kind, object) = example.get(&examples()).clone();
            let desired = first.get(&edits(&object)).clone();
            for live in edits(&desired).iter().skip(second.index(8)).step_by(8) {
                prop_assert!(agrees_with_the_merge(kind, &desired, live), "{desired} {live}");
            }
        }
    }
}
