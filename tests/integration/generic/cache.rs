use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PartialObjectMeta;
use remuda_generic::{CacheError, ResourceType, WriteOptions, prelude::*};
use serde_json::json;

use crate::{
    controllers::{Journal, config_map, merge, start, until, value_of},
    logs::Logs,
    support::env,
    toys::{Gadget, Widget, gadget, setup, widget},
};

fn names<K: kube::Resource>(objects: Result<Vec<Arc<K>>, CacheError>) -> String {
    objects.unwrap().iter().map(|object| object.name_any()).collect::<Vec<_>>().join(",")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_fails_rather_than_give_an_answer_that_it_does_not_have() {
    let (ns, factory, _) = setup().await;
    let cache = factory.controller::<Widget>().cache();
    let unfilled = cache.get(&ns, "a").unwrap_err();
    assert!(unfilled.to_string().ends_with("is not filled: start the factory"), "{unfilled}");
    assert!(cache.list(None, &Selector::everything()).is_err());

    let running = start(&factory).await;
    assert_eq!(cache.get(&ns, "a").unwrap(), None);
    assert!(matches!(cache.get("default", "a"), Err(CacheError::NotWatched { .. })));
    assert!(matches!(cache.get_by_index("none", "a"), Err(CacheError::UnknownIndex { .. })));
    assert!(matches!(cache.list(Some(""), &Selector::everything()), Err(CacheError::Scope(_))));
    assert!(matches!(cache.get("", "a"), Err(CacheError::Scope(_))));
    let nowhere = SharedControllerFactory::builder().defaults(KindOptions::new().namespaces([""; 0]));
    let nowhere = nowhere.build(factory.rest().client().clone());
    assert!(matches!(nowhere.controller::<Widget>().cache().get(&ns, "a"), Err(CacheError::NoNamespaces(_))));
    running.stop().await.unwrap();
    assert!(matches!(cache.get(&ns, "a"), Err(CacheError::Stopped(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn lists_follow_labels_and_owners_in_both_scopes() {
    let (ns, factory, outsider) = setup().await;
    let owner = outsider.controller::<Gadget>().create(&gadget(&ns, 1)).await.unwrap();
    for (name, tier) in [("c", "web"), ("a", "web"), ("b", "db")] {
        let mut widget = widget(&ns, name, 1);
        widget.labels_mut().insert("tier".into(), tier.into());
        widget.owner_references_mut().extend(owner.owner_ref(&()).filter(|_| name != "a"));
        outsider.controller::<Widget>().create(&widget).await.unwrap();
    }
    let (widgets, gadgets) = (factory.controller::<Widget>().cache(), factory.controller::<Gadget>().cache());
    let _running = start(&factory).await;

    let web: Selector = "tier in (web, api)".parse().unwrap();
    assert_eq!(names(widgets.list(Some(&ns), &Selector::everything())), "a,b,c");
    assert_eq!(names(widgets.list(None, &web)), "a,c");
    assert_eq!(names(widgets.owned_by(&owner.uid().unwrap())), "b,c");
    assert_eq!(
        widgets.list_metadata(None, &web).unwrap()[1],
        widgets.get(&ns, "c").unwrap().unwrap().metadata
    );
    assert_eq!(gadgets.get(&ns).unwrap().as_deref(), Some(&owner));
    assert_eq!(gadgets.get_metadata(&ns).unwrap(), Some(owner.metadata));
    assert_eq!(names(gadgets.list(&Selector::everything())), ns);

    let relabel = merge(json!({"metadata": {"labels": {"tier": "db"}}}));
    outsider.controller::<Widget>().patch(&ns, "a", &relabel, &PatchParams::default()).await.unwrap();
    until("the new label", async || names(widgets.list(None, &web)) == "c").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn indexers_work_before_and_after_start_and_a_failing_one_stops_nothing() {
    let (logs, (ns, factory, _)) = (Logs::capture(), setup().await);
    let widgets = factory.controller::<Widget>();
    let cache = widgets.cache();
    cache.add_indexer("size", |widget| Ok(vec![widget.spec.size.to_string()])).unwrap();
    assert!(matches!(cache.add_indexer("size", |_| Ok(Vec::new())), Err(CacheError::RepeatedIndex { .. })));
    for (name, size) in [("a", 1), ("fails", 1), ("panics", 2)] {
        widgets.create(&widget(&ns, name, size)).await.unwrap();
    }
    let _running = start(&factory).await;

    let picky = |widget: &Widget| match &*widget.name_any() {
        "fails" => Err("no good".into()),
        "panics" => panic!("on purpose"),
        _ => Ok(vec!["x".to_owned(), "y".to_owned()]),
    };
    cache.add_indexer("picky", picky).unwrap();
    widgets.create(&widget(&ns, "b", 2)).await.unwrap();
    assert_eq!(
        [names(cache.get_by_index("size", "1")), names(cache.get_by_index("size", "2"))],
        ["a,fails", "b,panics"]
    );
    assert_eq!(names(cache.get_by_index("picky", "y")), "a,b");
    logs.has(&["picky", &format!("{ns}/fails"), "no good"]).await;
    logs.has(&["picky", &format!("{ns}/panics")]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_cache_keeps_its_objects_whole() {
    let (ns, factory, outsider) = setup().await;
    let (client, mut stored) = (outsider.controller::<ConfigMap>(), Vec::new());
    for number in 0..40 {
        let value = format!("{number} \"é\"\n").repeat(4000);
        stored
            .push(Arc::new(client.create(&config_map(&ns, &format!("c{number:02}"), &value)).await.unwrap()));
    }
    let cache = factory.controller::<ConfigMap>().cache();
    let untyped = factory.dynamic_controller(&ResourceType::of::<ConfigMap>()).cache();
    let _running = start(&factory).await;
    assert!(cache.list(None, &Selector::everything()).unwrap() == stored);
    assert_eq!(json!(*untyped.get(&ns, "c39").unwrap().unwrap()), json!(*stored[39]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_metadata_only_cache_holds_no_data_and_an_update_through_it_loses_none() {
    let (ns, factory, _) = setup().await;
    let (whole, partial) =
        (factory.controller::<ConfigMap>(), factory.controller::<PartialObjectMeta<ConfigMap>>());
    whole.create(&config_map(&ns, "listed", "kept")).await.unwrap();
    let (cache, seen) = (partial.cache(), crate::controllers::Journal::new());
    let journal = seen.clone();
    partial.add_generic_handler(
        "look",
        remuda_generic::Handler::new(async move |_, object: Option<Arc<kube::api::DynamicObject>>| {
            journal.push(object.unwrap().data.clone());
            Ok(None)
        }),
    );
    let _running = start(&factory).await;
    whole.create(&config_map(&ns, "written", "kept")).await.unwrap();
    assert_eq!(names(cache.list(None, &Selector::everything())), "listed,written");
    assert_eq!(seen.until(|all| all.len() == 2).await, [json!({}), json!({})]);

    let mut labelled = Arc::unwrap_or_clone(cache.get(&ns, "listed").unwrap().unwrap());
    labelled.labels_mut().insert("a".into(), "b".into());
    for version in [labelled.resource_version(), None, Some(String::new()), Some("0".into())] {
        labelled.metadata.resource_version = version;
        partial.update(&labelled).await.unwrap();
    }
    let live = whole.get(&ns, "listed").await.unwrap();
    assert_eq!((&*value_of(&live), live.labels().len()), ("kept", 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_without_managed_fields_shows_none_and_loses_none() {
    let (ns, _, outsider) = setup().await;
    let theirs = WriteOptions { field_manager: Some("theirs".into()), ..Default::default() };
    let maps = outsider.controller::<ConfigMap>();
    maps.with_write_options(theirs).create(&config_map(&ns, "a", "1")).await.unwrap();
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let factory = SharedControllerFactory::builder()
        .defaults(KindOptions::new().namespace(&ns).without_managed_fields())
        .kind::<Widget>(KindOptions::new().with_managed_fields());
    let factory = factory.connect(env().await.config()).await.unwrap();
    let ours = factory.controller::<ConfigMap>();
    let widgets = factory.controller::<Widget>().cache();
    let handled = Journal::new();
    let journal = handled.clone();
    ours.on_change("look", async move |_, map| {
        map.inspect(|map| journal.push(map.managed_fields().len()));
        Ok(None)
    });
    let _running = start(&factory).await;
    assert_eq!(handled.until(|all| !all.is_empty()).await[0], 0);
    assert_eq!(widgets.get(&ns, "a").unwrap().unwrap().managed_fields().len(), 1);
    assert_eq!(ours.cache().get_metadata(&ns, "a").unwrap().unwrap().managed_fields, None);

    let mut cached = Arc::unwrap_or_clone(ours.cache().get(&ns, "a").unwrap().unwrap());
    let mut whole = maps.get(&ns, "a").await.unwrap();
    whole.metadata.managed_fields = None;
    assert_eq!(cached, whole);
    cached.labels_mut().insert("a".into(), "b".into());
    let saved = ours.update(&cached).await.unwrap();
    assert_eq!(saved.managed_fields().len(), 2);
    assert!(saved.managed_fields().iter().any(|entry| entry.manager.as_deref() == Some("theirs")));
}
