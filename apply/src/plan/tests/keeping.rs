use kube::core::{ApiResource, GroupVersionKind};
use remuda_rest::{Key, ResourceType};
use serde_json::{Value, json};

use super::{World, named, object, resource};
use crate::{
    KeepReason, ObjectId, STAGE_ANNOTATION,
    plan::{
        adoption,
        contents::Contents,
        removal,
        removal_order::{self, DeleteTiming, Deletion, PruneProgress},
        replace,
    },
};

fn owned_by(name: &str, kind: &str, uid: &str) -> Value {
    object(name, json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": kind, "uid": uid}]}}))
}

#[test]
fn a_namespace_is_held_by_what_would_not_go_anyway() {
    let world = World::new().with(&named(&["Namespace a", "ConfigMap a/old"]));
    let (set, to_delete) = (world.set(), world.to_delete(&[]));
    let contents = Contents::new(&set, &to_delete[1], Some(&[]), &to_delete);
    let listed = ["ConfigMap", "Pod", "ServiceAccount"].map(resource);
    let orphaning = json!({"metadata": {"deletionTimestamp": "t", "finalizers": ["orphan"]}});
    let cases = [
        (world.live[1].clone(), false),
        (object("ConfigMap a/kube-root-ca.crt", json!({})), false),
        (object("ConfigMap a/theirs", json!({})), true),
        (object("ConfigMap a/going", json!({"metadata": {"deletionTimestamp": "t"}})), false),
        (object("ConfigMap a/orphaning", orphaning), true),
        (owned_by("Pod a/of-a-neighbour", "ConfigMap", "other"), false),
        (owned_by("Pod a/of-an-account", "ServiceAccount", "other"), true),
        (owned_by("Pod a/of-a-node", "Node", "other"), true),
        (owned_by("PersistentVolumeClaim a/of-a-member", "ConfigMap", "ConfigMap a/old"), false),
        (owned_by("PersistentVolumeClaim a/of-a-neighbour", "ConfigMap", "other"), true),
        (owned_by("PersistentVolumeClaim a/of-its-namespace", "Namespace", "Namespace a"), true),
    ];
    for (object, holds) in cases {
        let reason_to_keep =
            contents.reason_to_keep(&resource(object["kind"].as_str().unwrap()), &object, &listed);
        assert_eq!(reason_to_keep.is_some(), holds, "{object}");
    }
}

#[test]
fn each_member_that_stays_has_its_reason() {
    let marked = json!({"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}});
    let world = World::new().with(&[object("ConfigMap a/kept", marked), object("Namespace a", json!({}))]);
    let kept = removal::undesired_members(&world.set(), &[], &[], &world.found()).kept;
    let held = ObjectId { resource: resource("ConfigMap"), key: Key::namespaced("a", "kept") };
    let expected =
        [KeepReason::Protected("its annotation helm.sh/resource-policy=keep"), KeepReason::HoldsMember(held)];
    assert_eq!(kept.into_iter().map(|kept| kept.reason).collect::<Vec<_>>(), expected);
}

/// The groups of members that each have their stage, and their API group if that is not the core one.
fn groups(members: &[(Value, &str, &str)]) -> Vec<Vec<String>> {
    let world = World::new();
    let to_delete = members.iter().map(|(object, stage, group)| {
        let (_, children, _) = world.arrange(std::slice::from_ref(object));
        let mut live = world.set().desired(&children[0], None).unwrap();
        live["metadata"]["annotations"][STAGE_ANNOTATION] = (*stage).into();
        let gvk = GroupVersionKind::gvk(group, "v1", &children[0].entry.gvk.kind);
        let resource = ResourceType::new(ApiResource::from_gvk(&gvk), true);
        removal::LiveMember { id: ObjectId { resource, key: children[0].id.key.clone() }, live }
    });
    let groups = removal_order::groups(&world.set(), to_delete.collect(), &[]);
    groups.iter().map(|group| group.iter().map(|member| member.id.key.name().to_owned()).collect()).collect()
}

#[test]
fn nothing_is_awaited_ahead_of_what_keeps_it_from_going() {
    let bound = json!({"spec": {"claimRef": {"namespace": "a", "name": "claim"}}});
    let members = [
        (object("PersistentVolume volume", bound), "3", ""),
        (object("PersistentVolumeClaim a/claim", json!({})), "2", ""),
        (object("Secret a/other", json!({})), "1", ""),
        (object("Pod a/pod", json!({"spec": {"volumes": [{"claimName": "claim"}]}})), "0", ""),
    ];
    assert_eq!(groups(&members), [&["other"][..], &["claim", "pod", "volume"]]);
}

#[test]
fn a_custom_resource_goes_ahead_of_a_workload_only_if_that_may_operate_it() {
    let with_role = |verb: &str| {
        let rules = json!({"rules": [{"apiGroups": ["example.com"], "verbs": [verb]}]});
        groups(&[
            (object("Pod a/pod", json!({})), "0", ""),
            (object("Role a/role", rules), "0", crate::kind::RBAC),
            (object("Gadget a/gadget", json!({})), "0", "example.com"),
        ])
    };
    assert_eq!(with_role("update"), [&["gadget"][..], &["pod", "role"]]);
    assert_eq!(with_role("get"), [["pod", "role", "gadget"]]);
}

#[test]
fn a_rollout_postpones_what_pods_need_and_its_namespace_but_not_the_next_group() {
    let world = World::new().with(&named(&["ConfigMap a/c", "Service a/s", "Node n", "Namespace a"]));
    let to_delete = world.to_delete(&[]);
    let [map, service, node, namespace] = [0, 1, 2, 3].map(|at| &to_delete[at]);
    let mut progress = PruneProgress::new(true, false);
    assert!(!progress.next_group());
    assert_eq!([progress.timing(map), progress.timing(namespace)], [DeleteTiming::Later; 2]);
    assert!(!progress.next_group());
    assert_eq!(progress.timing(service), DeleteTiming::Now);
    progress.record(&service.id, Deletion::Failed, true);
    assert!(progress.next_group());
    assert_eq!(
        [progress.timing(node), progress.timing(namespace)],
        [DeleteTiming::Later, DeleteTiming::Never]
    );
}

#[test]
fn only_the_tool_that_holds_the_most_is_the_previous_applier() {
    let manager = |name: &str, operation: &str, keys: &[&str]| {
        let fields: serde_json::Map<_, _> = keys.iter().map(|key| (format!("f:{key}"), json!({}))).collect();
        json!({"manager": name, "operation": operation, "fieldsV1": {"f:data": fields}})
    };
    let managers = [
        manager("helm", "Update", &["a", "b", "shared"]),
        manager("kubectl", "Apply", &["amended", "shared"]),
        manager("kubectl-edit", "Update", &["edited"]),
    ];
    let data = json!({"a": "1", "b": "2", "shared": "3", "amended": "4", "edited": "5"});
    let live = object("ConfigMap a/c", json!({"metadata": {"managedFields": managers}, "data": data}));
    assert_eq!(
        adoption::previous_record(("", "ConfigMap"), &live).unwrap()["data"],
        json!({"a": "1", "b": "2"})
    );
}

#[test]
fn only_a_pod_that_a_stateful_set_would_adopt_counts_as_its_replica() {
    let db = object("StatefulSet a/db", json!({"spec": {"ordinals": {"start": 2}}}));
    let replicas = |pod: Value| replace::replicas_to_keep(&db, &pod);
    let pods = named(&["Pod a/db-4", "Pod a/db-1", "Pod a/db-backup-4", "Pod a/db4"]);
    assert_eq!(pods.into_iter().map(replicas).collect::<Vec<_>>(), [Some(3), None, None, None]);
    assert_eq!(
        replicas(object("Pod a/db-4", json!({"metadata": {"ownerReferences": [{"controller": true}]}}))),
        None
    );
}
