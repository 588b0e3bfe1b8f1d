//! A preview of an external handler.

use remuda_operator::{Operator, PreviewOutcome};

use super::*;
use crate::controllers::builder;

#[tokio::test(flavor = "multi_thread")]
async fn a_preview_only_observes_and_tells_what_would_be_created_updated_or_adopted() {
    let scene = Scene::new(Offers::Tags).await;
    let running = scene.operate().await;
    for name in ["same", "resized"] {
        scene.add(name, 1).await;
        scene.synced(name).await;
    }
    running.stop().await.unwrap();
    let preview = async || {
        let factory = builder(&scene.namespace).for_preview().connect(env().await.config()).await.unwrap();
        handler(&scene.cloud).register(&factory).unwrap();
        Operator::new(&factory).preview().await.unwrap()
    };
    let unchanged = preview().await;
    assert_eq!(
        (unchanged.outcome(), unchanged.totals.previewed_parents),
        (PreviewOutcome::Unchanged, 2),
        "{unchanged}"
    );

    scene.edit("resized", json!({"spec": {"size": 2}})).await;
    scene.add("new", 1).await;
    let id = scene.cloud.add("found", "", 1, "old", Duration::ZERO);
    scene.add_with("adopts", 1, json!({"metadata": {"annotations": {ADOPT: id}}})).await;
    let objects =
        async || scene.widgets.list(Some(&scene.namespace), &ListOptions::default()).await.unwrap().items;
    let before = objects().await;
    scene.cloud.state.lock().calls.clear();

    let changed = preview().await;
    let outside = changed.parents.iter().flat_map(|of| of.others.iter().map(move |change| (of, change)));
    let outside = outside.filter(|(_, change)| change.kind == "instance resource");
    let outside: Vec<_> =
        outside.map(|(of, change)| format!("{} {}", change.action, of.parent.key.name())).collect();
    // The adopted resource gets the generated password.
    assert_eq!(outside, ["adopt adopts", "update adopts", "create new", "update resized"], "{changed}");
    let calls = scene.cloud.state.lock().calls.clone();
    assert!(calls.len() == 3 && calls.iter().all(|(call, _)| call.starts_with("observe")), "{calls:?}");
    assert!(objects().await == before && scene.secret("adopts").await.is_none());
}
