use proptest::{collection, option, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::merge;
use crate::{
    json::merge_patch,
    kind::{GroupKind, SERVICE},
};

const POD: GroupKind<'static> = ("", "Pod");
const WIDGET: GroupKind<'static> = ("example.com", "Widget");

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

fn merged(kind: GroupKind<'_>, record: &Value, desired: &Value, live: &Value) -> Value {
    let mut target = live.clone();
    let changed = merge(kind, Some(record), desired, &mut target, &mut |_| false);
    assert_eq!(changed.is_empty(), target == *live, "{changed:?}");
    target
}

fn container(fields: Value) -> Value {
    let mut container = json!({"name": "app"});
    json_patch::merge(&mut container, &fields);
    json!({"spec": {"containers": [container]}})
}

#[test]
fn ports_are_told_apart_by_protocol() {
    let ports = |ports: &[&Value]| json!({"spec": {"ports": ports}});
    let (tcp, udp) = (json!({"name": "t", "port": 53}), json!({"name": "u", "port": 53, "protocol": "UDP"}));
    let stored = json!({"name": "t", "port": 53, "protocol": "TCP"});
    let both = merged(SERVICE, &ports(&[&tcp]), &ports(&[&tcp, &udp]), &ports(&[&stored]));
    assert_eq!(both, ports(&[&stored, &udp]));
    assert_eq!(merged(SERVICE, &ports(&[&tcp, &udp]), &ports(&[&udp]), &both), ports(&[&udp]));
}

#[test]
fn a_port_whose_number_was_changed_is_put_back_and_not_doubled() {
    let port = |number: u16| json!({"spec": {"ports": [{"name": "http", "port": number}]}});
    assert_eq!(merged(SERVICE, &port(80), &port(80), &port(81)), port(80));
}

#[test]
fn a_list_with_repeated_keys_is_replaced_whole() {
    let twice = container(json!({"env": [{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]}));
    let once = container(json!({"env": [{"name": "A", "value": "2"}]}));
    assert_eq!(merged(POD, &once, &twice, &once), twice);
    assert_eq!(merged(POD, &twice, &twice, &twice), twice);
    assert_eq!(merged(POD, &twice, &once, &twice), once);
}

#[test]
fn dropping_our_last_entry_keeps_those_of_others() {
    let object = |names: &[&str]| {
        let map: Value = names.iter().map(|name| (*name, "x")).collect();
        let references: Value = names.iter().map(|uid| json!({"uid": uid})).collect();
        json!({"metadata": {"labels": map, "finalizers": names, "ownerReferences": references}, "data": map})
    };
    assert_eq!(
        merged(WIDGET, &object(&["ours"]), &json!({}), &object(&["ours", "theirs"])),
        object(&["theirs"])
    );
}

#[test]
fn go_filler_removes_nothing() {
    let (record, desired) = (container(json!({"resources": {}})), container(json!({})));
    for live in [container(json!({"resources": {"limits": {"cpu": "1"}}})), record.clone()] {
        assert_eq!(merged(POD, &record, &desired, &live), live);
    }
    let port = |target: u16| json!({"spec": {"ports": [{"port": 80, "targetPort": target}]}});
    assert_eq!(merged(SERVICE, &port(0), &json!({"spec": {"ports": [{"port": 80}]}}), &port(80)), port(80));
}

#[test]
fn an_empty_struct_that_has_a_meaning_is_set_and_removed() {
    let (on, off) = (json!({"spec": {"tls": {}}}), json!({"spec": {}}));
    assert_eq!(merged(WIDGET, &off, &on, &off), on);
    assert_eq!(merged(WIDGET, &on, &off, &on), off);
}

#[test]
fn a_changed_union_loses_the_other_alternative() {
    let recreate = json!({"spec": {"strategy": {"type": "Recreate"}}});
    let live = json!({"spec": {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%"}}}});
    assert_eq!(merged(("apps", "Deployment"), &json!({}), &recreate, &live), recreate);
}

#[test]
fn a_missing_zero_is_drift_where_zero_has_a_meaning() {
    let desired = json!({
        "metadata": {"labels": {"value": ""}},
        "spec": {"automountServiceAccountToken": false, "securityContext": {"runAsUser": 0}},
    });
    assert_eq!(merged(POD, &desired, &desired, &json!({})), desired);
}

#[test]
fn a_field_added_inside_a_plain_list_is_drift_unless_it_is_a_default() {
    let kind = ("networking.k8s.io", "NetworkPolicy");
    let policy = |port: Value| json!({"spec": {"ingress": [{"ports": [port]}]}});
    let (desired, stored) = (policy(json!({"port": 80})), policy(json!({"port": 80, "protocol": "TCP"})));
    assert_eq!(merged(kind, &desired, &desired, &stored), stored);
    assert_eq!(merged(kind, &desired, &desired, &policy(json!({"port": 80, "endPort": 9000}))), desired);
}

#[test]
fn a_null_removes_a_custom_field_once() {
    let (null, set) = (json!({"spec": {"a": null}}), json!({"spec": {"a": 1}}));
    assert_eq!(merged(WIDGET, &set, &null, &set), json!({"spec": {}}));
    assert_eq!(merged(WIDGET, &null, &null, &set), set);
}

/// Pods over a few names, so that record, desired and live overlap in every way.
fn pod() -> impl Strategy<Value = Value> {
    let names = || prop::sample::subsequence(vec!["a", "b", "c", "d"], 0..=4).prop_shuffle();
    let named = move |item: BoxedStrategy<Value>| {
        (names(), collection::vec(item, 4)).prop_map(|(names, items)| {
            let name = |(name, mut item): (&str, Value)| {
                item["name"] = name.into();
                item
            };
            names.into_iter().zip(items).map(name).collect::<Value>()
        })
    };
    let without_nulls = |mut value: Value| {
        value.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        value
    };
    let env = named("[xy]".prop_map(|value| json!({"value": value})).boxed());
    let container = (option::of(env), option::of("[xy]"), option::of(collection::vec("[xy]", 1..3)))
        .prop_map(move |(env, image, args)| without_nulls(json!({"env": env, "image": image, "args": args})));
    (collection::btree_map("[a-d]", "[xy]", 0..4), named(container.boxed())).prop_map(
        |(labels, containers)| json!({"metadata": {"labels": labels}, "spec": {"containers": containers}}),
    )
}

/// Every leaf by its path, with named items keyed by name.
fn leaves(value: &Value, path: String, found: &mut Vec<(String, Value)>) {
    match value {
        Value::Object(map) => {
            map.iter().for_each(|(key, value)| leaves(value, format!("{path}/{key}"), found))
        }
        Value::Array(items) if items.iter().all(Value::is_object) => {
            items.iter().for_each(|item| leaves(item, format!("{path}/{}", item["name"]), found));
        }
        leaf => found.push((path, leaf.clone())),
    }
}

fn flat(value: &Value) -> std::collections::BTreeMap<String, Value> {
    let mut found = Vec::new();
    leaves(value, String::new(), &mut found);
    found.into_iter().collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn merging_again_changes_nothing(record in pod(), desired in pod(), live in pod()) {
        let once = merged(POD, &record, &desired, &live);
        prop_assert_eq!(&merged(POD, &desired, &desired, &once), &once);
        prop_assert_eq!(&merged(POD, &record, &desired, &once), &once);
    }

    #[test]
    fn desired_fields_are_reached_dropped_ones_go_and_foreign_ones_stay(
        record in pod(), desired in pod(), live in pod(),
    ) {
        let result = flat(&merged(POD, &record, &desired, &live));
        let (record, desired, live) = (flat(&record), flat(&desired), flat(&live));
        let dropped: Vec<_> = record.keys().filter(|path| !desired.contains_key(*path)).collect();
        let mut expected = live;
        // An item that is dropped takes all that is in it.
        expected.retain(|path, _| !dropped.iter().any(|gone| path.starts_with(gone.trim_end_matches("name"))));
        expected.extend(desired.clone());
        prop_assert_eq!(result, expected);
    }

    #[test]
    fn desired_items_take_their_order_and_foreign_ones_keep_theirs(desired in pod(), live in pod()) {
        let names = |pod: &Value| -> Vec<Value> {
            pod["spec"]["containers"].as_array().unwrap().iter().map(|item| item["name"].clone()).collect()
        };
        let split = |pod: &Value| -> (Vec<_>, Vec<_>) {
            names(pod).into_iter().partition(|name| names(&desired).contains(name))
        };
        prop_assert_eq!(split(&merged(POD, &json!({}), &desired, &live)), (names(&desired), split(&live).1));
    }

    #[test]
    fn the_patch_leads_from_the_live_object_to_the_merged_one(record in pod(), desired in pod(), mut live in pod()) {
        let target = merged(POD, &record, &desired, &live);
        let patch = merge_patch(&live, &target);
        json_patch::merge(&mut live, &patch);
        prop_assert_eq!(live, target);
    }

    #[test]
    fn an_outline_removes_what_the_whole_record_does(record in pod(), desired in pod(), live in pod()) {
        let outline = super::outline(POD, &record);
        prop_assert_eq!(merged(POD, &outline, &desired, &live), merged(POD, &record, &desired, &live));
    }
}
