use serde_json::{Value, json};

use super::{World, named, object, resource};
use crate::{
    DEPENDS_ON_ANNOTATION, Error, ObjectSet, Result, STAGE_ANNOTATION,
    plan::{children, pvcs::PvcUse, removal_order, stages},
    set::{Availability, Child, PassMode},
};

fn after(name: &str, targets: &str) -> Value {
    object(name, json!({"metadata": {"annotations": {DEPENDS_ON_ANNOTATION: targets}}}))
}

/// The children of a set with `then` between its parts.
fn ordered(world: &World, parts: &[Value]) -> Result<Vec<Child>> {
    let mut set = ObjectSet::new();
    for part in parts {
        set.append(ObjectSet::load(part.to_string()).unwrap());
        set = set.then();
    }
    let entries = set.entries()?;
    let kinds =
        entries.iter().map(|entry| (&entry.gvk, Ok((resource(&entry.gvk.kind), Availability::Served))));
    let (mut children, _) = children::arrange(&world.set(), entries, kinds.collect());
    stages::order(&world.set(), &mut children)?;
    Ok(children)
}

fn numbered(parts: &[Value]) -> Result<Vec<String>> {
    let children = ordered(&World::new(), parts)?;
    Ok(children.iter().map(|child| format!("{} {}", child.stage, child.id.key.name())).collect())
}

#[test]
fn an_object_comes_after_its_last_dependency_and_a_part_after_all_of_the_one_before() {
    let first = json!([
        after("Secret c", "/Secret/a,/namespaces/default/Secret/b"),
        after("Secret b", "/Secret/a"),
        object("Secret a", json!({})),
    ]);
    let second = json!([after("Secret e", "/Secret/d"), after("Secret d", "/Secret/a")]);
    let stages = numbered(&[first, second, json!([]), json!(named(&["Secret f"]))]);
    assert_eq!(stages.unwrap(), ["0 a", "1 b", "2 c", "3 d", "4 e", "6 f"]);
}

#[test]
fn an_object_is_never_ahead_of_its_namespace() {
    let objects = json!([
        object("Secret a/s", json!({})),
        after("Namespace a", "/Node/n"),
        object("Node n", json!({}))
    ]);
    assert_eq!(numbered(&[objects]).unwrap(), ["0 n", "1 a", "1 s"]);
}

#[test]
fn a_cycle_is_named_without_what_merely_leads_to_it() {
    let length = |parts: &[Value]| match numbered(parts) {
        Err(Error::DependencyCycle(objects)) => objects.len(),
        other => panic!("{other:?}"),
    };
    assert_eq!(length(&[after("Secret a", "/Secret/a")]), 1);
    let lasso = json!([
        after("Secret a", "/Secret/b"),
        after("Secret b", "/Secret/c"),
        after("Secret c", "/Secret/b")
    ]);
    assert_eq!(length(&[lasso]), 2);
    assert_eq!(length(&[after("Secret a", "/Secret/b"), object("Secret b", json!({}))]), 2);
    assert_eq!(
        length(&[json!([after("Namespace a", "/namespaces/a/Secret/s"), object("Secret a/s", json!({}))])]),
        2
    );
}

#[test]
fn a_target_must_match_in_group_kind_and_namespace() {
    for target in ["apps/Secret/b", "/ConfigMap/b", "/namespaces/other/Secret/b", "/Secret/elsewhere"] {
        let objects = json!([after("Secret a", target), named(&["Secret b", "Secret other/elsewhere"])]);
        assert!(matches!(numbered(&[objects]), Err(Error::UnknownDependency { .. })), "{target}");
    }
}

#[test]
fn a_long_chain_needs_no_stack() {
    let link = |at: u32| after(&format!("Secret s{at}"), &format!("/Secret/s{}", at + 1));
    let chain: Vec<_> = (0..5000).map(link).chain(named(&["Secret s5000"])).collect();
    assert_eq!(numbered(&[json!(chain)]).unwrap().last().unwrap(), "5000 s0");
}

#[test]
fn a_pending_claim_holds_back_all_but_what_mounts_it() {
    let claim = object(
        "PersistentVolumeClaim data",
        json!({"spec": {"storageClassName": "local"}, "status": {"phase": "Pending"}}),
    );
    let holds_back = |pvc_use: &str| {
        let volumes = json!([{"persistentVolumeClaim": {"claimName": pvc_use}}]);
        let world = World::new();
        let children =
            ordered(&world, &[claim.clone(), object("Pod p", json!({"spec": {"volumes": volumes}}))])
                .unwrap();
        assert!(stages::may_await_consumer(&world.set(), &children[0], &claim));
        PvcUse::of(&children[0], &children) != PvcUse::ByALaterStage
    };
    assert_eq!([holds_back("data"), holds_back("other")], [false, true]);
}

#[test]
fn deletion_goes_by_the_stages_on_the_members_with_the_teardown_first() {
    let mut world = World::owned(true).with(&named(&[
        "Namespace a",
        "ConfigMap a/inside",
        "ConfigMap home/a",
        "ConfigMap home/b",
        "ConfigMap home/c",
    ]));
    for (live, stage) in world.live.iter_mut().zip(["10", "2", "damaged", "teardown-0", "10"]) {
        live["metadata"]["annotations"][STAGE_ANNOTATION] = stage.into();
    }
    world.mode = PassMode::CleanUp;
    world.options.ordered_deletion = true;
    let stages = removal_order::groups(&world.set(), world.to_delete(&[]), &world.found());
    let keys: Vec<Vec<_>> =
        stages.iter().map(|stage| stage.iter().map(|member| member.id.key.as_str()).collect()).collect();
    assert_eq!(keys, [&["home/b"][..], &["home/c"], &["a/inside", "a"], &["home/a"]]);
}
