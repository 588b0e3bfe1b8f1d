//! Which caches a set of options holds for.

use k8s_openapi::{
    api::core::v1::Secret, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    CustomResourceExt,
    api::{DynamicObject, PartialObjectMeta},
};
use remuda_generic::prelude::*;
use serde_json::json;

use crate::{
    controllers::{Journal, builder, from_json, namespace, outsider, start},
    logs::Logs,
    support::env,
    toys::{self, Widget},
};

fn labelled(label: &str) -> KindOptions {
    KindOptions::new().labels(label.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn whole_objects_and_their_metadata_have_options_of_their_own() {
    let ns = namespace().await;
    for name in ["a", "b"] {
        let secret = from_json(json!({"metadata": {"namespace": ns, "name": name, "labels": {name: ""}}}));
        outsider().await.controller::<Secret>().create(&secret).await.unwrap();
    }
    let whole = || builder(&ns).kind::<Secret>(labelled("a"));
    let cases = [
        (whole().kind::<PartialObjectMeta<Secret>>(labelled("b")), "a", "b"),
        (whole(), "a", "ab"),
        (builder(&ns).kind::<PartialObjectMeta<Secret>>(labelled("b")), "ab", "b"),
    ];
    for (builder, in_whole, in_metadata) in cases {
        let factory = builder.connect(env().await.config()).await.unwrap();
        let whole = factory.controller::<Secret>().cache();
        let metadata = factory.controller::<PartialObjectMeta<Secret>>().cache();
        let _running = start(&factory).await;
        let whole = whole.list(None, &Selector::everything()).unwrap();
        let metadata = metadata.list(None, &Selector::everything()).unwrap();
        assert_eq!(whole.iter().map(|secret| secret.name_any()).collect::<String>(), in_whole);
        assert_eq!(metadata.iter().map(|secret| secret.name_any()).collect::<String>(), in_metadata);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn options_for_the_cache_that_is_not_used_are_pointed_out() {
    let logs = Logs::capture();
    let builder = builder(&namespace().await).kind::<Secret>(labelled("a"));
    let factory = builder.connect(env().await.config()).await.unwrap();
    let _cache = factory.controller::<PartialObjectMeta<Secret>>().cache();
    factory.start().await;
    logs.has(&["WARN", "set its own with `kind::<PartialObjectMeta<Secret>>`"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_selector_hides_a_new_kind_from_a_matching_handler() {
    let ns = namespace().await;
    let group = format!("{ns}.remuda.test");
    let factory = builder(&ns)
        .defaults(labelled("ours").namespace(&ns))
        .kind::<PartialObjectMeta<CustomResourceDefinition>>(labelled(&ns))
        .connect(env().await.config())
        .await
        .unwrap();
    let own_crds = factory.controller::<PartialObjectMeta<CustomResourceDefinition>>().cache();
    let seen = Journal::new();
    let journal = seen.clone();
    let looked = Journal::new();
    let looking = looked.clone();
    let wanted = group.clone();
    let accepts = move |gvk: &kube::core::GroupVersionKind| {
        looking.push(());
        gvk.group == wanted
    };
    factory.on_change_matching("note", accepts, async move |object| {
        journal.push(object.name_any());
        Ok(None)
    });
    let _running = start(&factory).await;
    looked.until(|all| !all.is_empty()).await;

    let mut crd = toys::lenient(Widget::crd());
    crd.metadata.name = Some(format!("widgets.{group}"));
    crd.spec.group.clone_from(&group);
    env().await.install_crds([crd]).await.unwrap();
    let gvk = kube::core::GroupVersionKind::gvk(&group, "v1", "Widget");
    let widgets = outsider().await.discover_controller(&gvk).await.unwrap();
    let mut object = DynamicObject::new("late", widgets.resource_type().api()).within(&ns);
    object.labels_mut().insert("ours".into(), String::new());
    widgets.create(&object).await.unwrap();
    seen.has("late").await;
    assert!(own_crds.list(&Selector::everything()).unwrap().is_empty());
}
