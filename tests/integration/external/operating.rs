//! Explanations, metrics and sharding, for a resource outside the cluster.

use remuda_generic::prelude::*;
use remuda_operator::Operator;

use super::{
    Scene,
    cloud::{Mishap, Offers},
    handler,
};
use crate::{
    controllers::until,
    operator::{Arena, BRISK, Operating, fetch},
};

#[tokio::test(flavor = "multi_thread")]
async fn explanations_and_metrics_show_an_unanswered_create() {
    let scene = Scene::new(Offers::Nothing).await;
    scene.cloud.state.lock().mishaps.push_back(Mishap::CreatesWithoutAnswering);
    let factory = scene.factory().await;
    handler(&scene.cloud).register(&factory).unwrap();
    let operator = Operator::new(&factory).listen("127.0.0.1:0").unwrap();
    let (address, _operating) = (operator.local_addr().unwrap(), Operating::spawn(operator));
    scene.add("db", 1).await;
    scene.says("db", "CreateUnknown").await;

    let concern =
        "handler instance: a person must decide about the resource; the condition Synced says what to do";
    until("the overview", async || fetch(address, "/explain").await.1.contains(concern)).await;
    let page = fetch(address, &format!("/explain/widgets.toys.remuda.test/{}/db", scene.namespace)).await.1;
    assert!(page.contains("note: a create was sent, or about to be, and its id was not saved"), "{page}");
    let metrics = fetch(address, "/metrics").await.1;
    for series in [
        r#"remuda_external_calls_total{provider="instance",call="create",result="unknown"} 1"#,
        r#"remuda_external_call_duration_seconds_count{provider="instance",call="create"} 1"#,
    ] {
        assert!(metrics.contains(series), "{metrics}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_moves_to_another_shard_during_its_create_gets_one_resource() {
    let (scene, arena) = (Scene::new(Offers::Tags).await, Arena::new().await);
    let shard = async || {
        let factory = scene.factory().await;
        handler(&scene.cloud).register(&factory).unwrap();
        Operating::spawn(Operator::new(&factory).sharding(arena.sharding(BRISK)))
    };
    let names = Vec::from_iter((0..24).map(|number| format!("db-{number}")));
    scene.cloud.holds_creates.send_replace(true);
    let _first = shard().await;
    for name in &names {
        scene.add(name, 1).await;
    }
    until("the creates", async || scene.cloud.made() == names.len()).await;

    // The first shard's creates have not answered, so only the second can have found these by their tags.
    let _second = shard().await;
    assert!(scene.event("Created").await.starts_with("found the resource"));
    scene.cloud.holds_creates.send_replace(false);
    for name in &names {
        scene.synced(name).await;
    }
    for name in &names {
        scene.delete(name).await;
    }
    let all = async || scene.widgets.list(Some(&scene.namespace), &ListOptions::default()).await.unwrap();
    until("the objects to go", async || all().await.items.is_empty()).await;
    assert_eq!((scene.cloud.made(), scene.cloud.living().len()), (names.len(), 0));
}
