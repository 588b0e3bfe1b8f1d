use serde_json::{Value, json};

use super::{CrdAction, CrdBreakage::*, CrdChange, compare::differences};

fn version(name: &str, spec: &Value) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    json!({"name": name, "served": true, "storage": name == "v1", "schema": schema})
}

fn crd(spec: &Value) -> Value {
    let names = json!({"kind": "Gadget", "shortNames": ["g"]});
    json!({"spec": {"scope": "Namespaced", "names": names, "versions": [version("v1", spec)]}})
}

/// The differences as text, with `!` in place of what a breaking one says.
fn lines(old: &Value, new: &Value) -> Vec<String> {
    let lines = differences(old, new).into_iter().map(|difference| difference.to_string());
    lines
        .map(|line| line.split_once(" (breaking: ").map_or(line.clone(), |(start, _)| format!("{start}!")))
        .collect()
}

#[test]
fn each_change_to_a_schema_is_judged_in_both_directions() {
    let rules = |rules: Value| json!({"x-kubernetes-validations": rules});
    let keys = |keys: Value| json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": keys});
    let free = |fields: Value| json!({"x-kubernetes-preserve-unknown-fields": true, "properties": fields});
    let (a, b) = (json!({"required": ["a"]}), json!({"required": ["b"]}));
    let defaulted = json!({"a": {"default": 1}});
    // Two schemas, what going from the first to the second breaks, and what going back does.
    let cases = [
        (json!({"description": "a"}), json!({"description": "b"}), None, None),
        (json!({"properties": {"a": {}}}), json!({}), Some(FieldRemoved), None),
        (free(json!({"a": {}})), free(json!({})), None, Some(TypeChanged)),
        (json!({"additionalProperties": {}}), json!({}), Some(FieldRemoved), None),
        (
            json!({"type": "string", "maxLength": 1}),
            json!({"type": "integer"}),
            Some(TypeChanged),
            Some(TypeChanged),
        ),
        (json!({}), json!({"x-kubernetes-int-or-string": true}), Some(TypeChanged), Some(TypeChanged)),
        (
            json!({"properties": {"a": {}}}),
            json!({"properties": {"a": {}}, "required": ["a"]}),
            Some(NewlyRequired),
            None,
        ),
        (json!({"properties": defaulted}), json!({"properties": defaulted, "required": ["a"]}), None, None),
        (json!({"required": ["a", "b"]}), json!({"required": ["b", "a"]}), None, None),
        (json!({}), json!({"enum": ["a"]}), Some(EnumNarrowed), None),
        (json!({"enum": ["b", "a"]}), json!({"enum": ["a"]}), Some(EnumNarrowed), None),
        (json!({}), json!({"maximum": 5}), Some(BoundNarrowed), None),
        (json!({"items": {"maxLength": 9}}), json!({"items": {"maxLength": 5}}), Some(BoundNarrowed), None),
        (json!({}), json!({"minimum": -1}), Some(BoundNarrowed), None),
        (json!({"minItems": 1}), json!({"minItems": 2}), Some(BoundNarrowed), None),
        (json!({}), json!({"minLength": 0}), None, None),
        (json!({"minimum": 0}), json!({"minimum": 0, "exclusiveMinimum": true}), Some(BoundNarrowed), None),
        (json!({"maximum": 9, "exclusiveMaximum": true}), json!({"maximum": 5}), Some(BoundNarrowed), None),
        (json!({"multipleOf": 2}), json!({"multipleOf": 4}), Some(BoundNarrowed), None),
        (json!({}), json!({"multipleOf": 4}), Some(BoundNarrowed), None),
        (json!({}), json!({"pattern": "a"}), Some(RuleChanged), None),
        (json!({"format": "date"}), json!({"format": "uri"}), Some(RuleChanged), Some(RuleChanged)),
        (json!({}), rules(json!([{"rule": "a"}])), Some(RuleChanged), None),
        (rules(json!([{"rule": "a"}])), rules(json!([{"rule": "b"}])), Some(RuleChanged), Some(RuleChanged)),
        (rules(json!([{"rule": "a"}])), rules(json!([{"rule": "a", "message": "no"}])), None, None),
        (
            rules(json!([{"rule": "a"}, {"rule": "b"}])),
            rules(json!([{"rule": "b"}, {"rule": "a"}])),
            None,
            None,
        ),
        (json!({"oneOf": [a, b]}), json!({"oneOf": [a]}), Some(RuleChanged), None),
        (json!({"allOf": [a]}), json!({"allOf": [a, b]}), Some(RuleChanged), None),
        (json!({}), json!({"nullable": true}), Some(NullabilityChanged), Some(NullabilityChanged)),
        (json!({}), json!({"default": false}), Some(DefaultChanged), Some(DefaultChanged)),
        (json!({}), keys(json!(["a"])), Some(ListTypeChanged), Some(ListTypeChanged)),
        (keys(json!(["a"])), keys(json!(["a", "b"])), Some(ListTypeChanged), Some(ListTypeChanged)),
        (json!({}), json!({"x-kubernetes-list-type": "atomic"}), None, None),
        (json!({}), json!({"x-kubernetes-map-type": "atomic"}), Some(ListTypeChanged), Some(ListTypeChanged)),
        (free(json!({})), json!({"properties": {}}), Some(UnknownFieldsPruned), None),
    ];
    for (first, second, forward, back) in &cases {
        for (old, new, expected) in [(first, second, forward), (second, first, back)] {
            let found = differences(&crd(old), &crd(new));
            let breakages: Vec<_> = found.iter().filter_map(|difference| difference.breakage).collect();
            assert!(!found.is_empty() && breakages == expected.as_slice(), "{old} to {new}: {found:?}");
        }
    }
}

#[test]
fn what_the_server_does_not_store_is_no_difference() {
    let sent = json!({"maximum": 5.0, "nullable": false, "required": []});
    assert_eq!(differences(&crd(&json!({"maximum": 5})), &crd(&sent)), []);
}

#[test]
fn a_field_is_named_by_its_path_in_an_object() {
    let nested = |leaf: Value| {
        let values = json!({"additionalProperties": {"properties": {"a.b\n": leaf}}});
        crd(&json!({"properties": {"ports": {"items": values}}}))
    };
    let (mut old, new) = (nested(json!({"maximum": 10})), nested(json!({"maximum": 5})));
    old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["kind"] = json!({"type": "string"});
    let expected =
        ["v1: kind: field is removed", r#"v1: spec.ports[].*["a.b\n"]: maximum changes from 10 to 5!"#];
    assert_eq!(lines(&old, &new), expected);
}

#[test]
fn names_versions_columns_and_subresources_are_compared() {
    let spec = json!({});
    let mut old = crd(&spec);
    old["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": {}});
    old["spec"]["versions"] = ["v1", "v2", "v3", "v4"].map(|name| version(name, &spec)).into();
    old["spec"]["versions"][3]["served"] = false.into();
    old["spec"]["versions"][0]["subresources"] = json!({"scale": {"specReplicasPath": ".spec.a"}});
    old["spec"]["versions"][0]["selectableFields"] = json!([{"jsonPath": ".spec.a"}]);
    let mut new = crd(&spec);
    new["metadata"] = json!({"labels": {"team": "shop"}, "annotations": {"remuda-webhook/revision": "1"}});
    new["spec"]["scope"] = "Cluster".into();
    new["spec"]["names"] = json!({"kind": "Gadget", "categories": ["all"]});
    new["spec"]["conversion"] = json!({"strategy": "None"});
    new["spec"]["versions"] = ["v1", "v2", "v5"].map(|name| version(name, &spec)).into();
    let versions = &mut new["spec"]["versions"];
    (versions[0]["storage"], versions[1]["served"], versions[2]["storage"]) =
        (false.into(), false.into(), true.into());
    versions[0]["subresources"] = json!({"status": {}});
    versions[0]["additionalPrinterColumns"] = json!([{"name": "Age"}]);
    let expected = [
        r#"labels.team is set to "shop""#,
        r#"conversion.strategy changes from "Webhook" to "None"!"#,
        r#"names.categories is set to ["all"]"#,
        r#"names.shortNames is removed, and was ["g"]!"#,
        r#"scope changes from "Namespaced" to "Cluster"!"#,
        r#"storage version changes from "v1" to "v5""#,
        r#"v1: columns.Age is set to {"name":"Age"}"#,
        r#"v1: selectableFields is removed, and was [{"jsonPath":".spec.a"}]!"#,
        r#"v1: subresources.scale is removed, and was {"specReplicasPath":".spec.a"}!"#,
        "v1: subresources.status is set to {}",
        "v2: served changes from true to false!",
        "v3: version is removed!",
        "v4: version is removed",
        "v5: version is added",
    ];
    assert_eq!(lines(&old, &new), expected);
}

#[test]
fn the_text_shows_every_breaking_difference_and_counts_the_surplus_of_the_others() {
    let many = |text: &str, pattern: Value| {
        let mut fields: Value = (10..30).map(|at| (format!("f{at}"), json!({"description": text}))).collect();
        fields["z"] = json!({"pattern": pattern});
        crd(&json!({"properties": fields}))
    };
    let differences = differences(&many("a", Value::Null), &many("b", "é".repeat(500).into()));
    let change = CrdChange {
        name: "gadgets.a.b".into(),
        action: CrdAction::Update,
        refusal: None,
        differences,
        if_applied: vec![],
    };
    let text = change.to_string();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[0], "update CustomResourceDefinition gadgets.a.b");
    assert!(lines[1].ends_with("éé... (breaking: valid values may become invalid)"), "{text}");
    assert_eq!(lines[13..], ["  v1: spec.f21: description changes", "  and 8 more, with nothing breaking"]);
    assert_eq!(json!(change)["differences"][20]["breakage"], "ruleChanged");
}
