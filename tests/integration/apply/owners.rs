//! What happens to children when the owner goes.

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRole};
use kube::api::DeleteParams;
use remuda_apply::{Apply, Error, OWNER_GVK_ANNOTATION, PRUNE_LABEL};
use remuda_rest::{Key, ResourceType};
use remuda_testenv::Match;
use serde_json::{Value, json};

use super::{Bench, cluster_role, config_map, dynamic, set, with, within};

async fn owned(bench: &Bench) -> Apply {
    let apply = bench.strict().with_kind::<ConfigMap>().with_kind::<ClusterRole>();
    apply.with_owner(&bench.owner().await).with_set_owner_reference(true, false)
}

fn by_key(bench: &Bench, apply: &Apply) -> Apply {
    apply.with_owner_key(Key::namespaced(&bench.namespace, "owner"), ResourceType::of::<ConfigMap>())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_finalizer_is_needed_where_a_reference_cannot_reach() {
    let bench = Bench::new().await;
    let apply = owned(&bench).await;
    let needs = async |apply: &Apply, child: Value| apply.needs_finalizer(&set([&child])).await.unwrap();
    assert!(!needs(&apply, config_map("c")).await);
    assert!(
        needs(&apply, cluster_role("r")).await && needs(&apply, within("default", &config_map("c"))).await
    );
    let at_home = apply.with_restrict_namespace(&bench.namespace);
    assert!(needs(&at_home, cluster_role("r")).await);
    let confined = at_home.with_restrict_cluster_scoped();
    assert!(!needs(&confined, config_map("c")).await);
    assert!(needs(&confined.with_forced_default_namespace("default"), config_map("c")).await);
    assert!(needs(&confined.with_restrict_namespace("default"), within("default", &config_map("c"))).await);
    assert!(needs(&bench.apply().with_owner(&bench.owner().await), config_map("c")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pass_that_outlives_its_owner_leaves_nothing_behind() {
    let bench = Bench::new().await;
    let (apply, children) = (owned(&bench).await, [config_map("c"), cluster_role(&bench.namespace)]);
    let (hold, desired) = (bench.proxy.hold(Match::writes()), set(&children));
    let (result, ()) = tokio::join!(apply.apply(&desired), async {
        hold.arrived().await.unwrap();
        bench.delete(&config_map("owner")).await;
        hold.release();
    });
    assert!(result.unwrap_err().is_conflict());
    assert!(!bench.exists(&children[1]).await);
    bench.gone(&children[0]).await;

    let writes = bench.writes();
    assert!(matches!(apply.apply(&desired).await, Err(Error::OwnerGone(_))));
    assert_eq!(bench.writes(), writes, "nothing is brought back");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_orphaning_delete_is_respected_and_a_new_owner_takes_the_children_back() {
    let bench = Bench::new().await;
    let (apply, children) = (owned(&bench).await, [config_map("c"), cluster_role(&bench.namespace)]);
    apply.apply(&set(&children)).await.unwrap();
    assert!(!apply.was_orphaned().await.unwrap());
    bench.delete_with(&config_map("owner"), DeleteParams::orphan()).await;
    bench.gone(&config_map("owner")).await;

    assert!(
        matches!(apply.apply(&set(&children)).await, Err(Error::OwnerGone(_))),
        "the reference is not put back"
    );
    let gone = by_key(&bench, &apply);
    assert!(gone.was_orphaned().await.unwrap());
    assert_eq!(gone.release().await.unwrap().changes().len(), 2);
    assert!(gone.clean_up().await.unwrap().is_empty());
    assert!(!gone.purge_orphan(&dynamic(&bench.get(&children[1]).await)).await.unwrap());

    assert_eq!(bench.run(&owned(&bench).await, &set(&children)).await.len(), 2);
    let references = &bench.get(&children[0]).await["metadata"]["ownerReferences"];
    assert_eq!(references[0]["uid"], bench.uid(&config_map("owner")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn cleaning_up_spares_a_child_that_is_orphaned_at_the_last_moment() {
    let bench = Bench::new().await;
    let (apply, children) = (owned(&bench).await, [config_map("a"), config_map("b")]);
    apply.apply(&set(&children)).await.unwrap();
    let hold = bench.proxy.hold(Match::writes());
    let (result, ()) = tokio::join!(apply.clean_up(), async {
        hold.arrived().await.unwrap();
        bench.edit(&children[0], json!({"metadata": {"ownerReferences": null}})).await;
        hold.release();
    });
    assert_eq!(result.unwrap().changes().len(), 1);
    assert!(bench.exists(&children[0]).await && !bench.exists(&children[1]).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_protected_child_outlives_its_owner() {
    let bench = Bench::new().await;
    let label = json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}});
    let children = [with(&config_map("a"), label.clone()), config_map("b"), config_map("c")];
    let apply = by_key(&bench, &owned(&bench).await);
    apply.apply(&set(&children)).await.unwrap();
    bench.edit(&children[1], label).await;
    assert_eq!(bench.run(&apply, &set(&children)).await, ["update ConfigMap b"]);
    bench.delete(&config_map("owner")).await;
    bench.gone(&children[2]).await;
    assert!(apply.clean_up().await.unwrap().is_empty());
    for child in &children[..2] {
        assert_eq!(bench.get(child).await["metadata"]["ownerReferences"], Value::Null);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_orphan_is_purged_only_when_the_server_says_that_its_owner_is_gone() {
    let bench = Bench::new().await;
    let (apply, owner) = (bench.apply(), bench.owner().await);
    let protected = with(&config_map("kept"), json!({"metadata": {"labels": {PRUNE_LABEL: "false"}}}));
    apply.with_owner(&owner).apply(&set([&config_map("c"), &protected])).await.unwrap();
    let live = bench.get(&config_map("c")).await;
    let named =
        |gvk: &str| dynamic(&with(&live, json!({"metadata": {"annotations": {OWNER_GVK_ANNOTATION: gvk}}})));
    let child = dynamic(&live);

    for child in [&child, &named("/v0, Kind=ConfigMap")] {
        assert_eq!(apply.find_owner(child).await.unwrap().unwrap().metadata.uid, owner.metadata.uid);
        assert!(!apply.purge_orphan(child).await.unwrap());
    }
    assert!(apply.purge_orphan(&named("unserved.example.com/v1, Kind=X")).await.is_err());
    assert!(matches!(apply.find_owner(&owner).await, Err(Error::NoOwner)));
    assert!(!apply.purge_orphan(&owner).await.unwrap());

    bench.delete(&config_map("owner")).await;
    assert!(apply.find_owner(&child).await.unwrap().is_none());
    assert!(!apply.with_no_delete().purge_orphan(&child).await.unwrap());
    assert!(!apply.purge_orphan(&dynamic(&bench.get(&protected).await)).await.unwrap());
    assert!(apply.purge_orphan(&child).await.unwrap() && !bench.exists(&live).await);
}
