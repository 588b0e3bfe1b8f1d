use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Service},
};
use remuda_generic::{WriteOptions, prelude::*};
use remuda_testenv::{Fault, Match, Method};
use serde_json::json;

use super::{Rig, next_events};
use crate::{
    controllers::{Journal, config_map, deployment, from_json, merge, start, until, value_of},
    toys::{self, READY, ToyStatus, Widget, note_runs, resize, status_where, widget},
};

const LATE: Fault = Fault::DelayEvents(Duration::from_secs(2));

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_creates_what_the_cache_lacks_creates_it_once() {
    let Rig { ns, proxy, factory, .. } = Rig::new().await;
    let (widgets, config_maps) = (factory.controller::<Widget>(), factory.controller::<ConfigMap>());
    let (cache, client, queue, runs) =
        (config_maps.cache(), config_maps.clone(), widgets.clone(), note_runs(&widgets));
    let journal = runs.clone();
    widgets.on_change("child", async move |key, _| {
        if cache.list(key.namespace(), &Selector::everything())?.is_empty() {
            client
                .create(&from_json(
                    json!({"metadata": {"namespace": key.namespace(), "generateName": "child-"}}),
                ))
                .await?;
        }
        if journal.all().len() < 50 {
            queue.enqueue_key(key);
        }
        Ok(None)
    });
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), LATE);
    widgets.create(&widget(&ns, "a", 1)).await.unwrap();
    runs.until(|all| all.len() >= 50).await;
    assert_eq!(config_maps.list(Some(&ns), &ListOptions::default()).await.unwrap().items.len(), 1);
}

async fn every_read_shows_each_write_at_once(Rig { ns, proxy, factory, outsider }: Rig) {
    let widgets = factory.controller::<Widget>();
    let (cache, mut events) = (widgets.cache(), widgets.informer().events());
    cache.add_indexer("all", |_| Ok(vec![String::new()])).unwrap();
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), LATE);
    let size = || {
        let got = cache.get(&ns, "a").unwrap();
        assert_eq!(cache.list(None, &Selector::everything()).unwrap(), Vec::from_iter(got.clone()));
        assert_eq!(cache.get_by_index("all", "").unwrap(), Vec::from_iter(got.clone()));
        got.map(|widget| widget.spec.size)
    };

    let mut saved = widgets.create(&widget(&ns, "a", 1)).await.unwrap();
    assert_eq!(size(), Some(1));
    saved.spec.size = 2;
    widgets
        .with_write_options(WriteOptions { dry_run: true, field_manager: None })
        .update(&saved)
        .await
        .unwrap();
    widgets.delete(&ns, "a", &DeleteParams::default().dry_run()).await.unwrap();
    assert_eq!(size(), Some(1));
    widgets.update(&saved).await.unwrap();
    assert_eq!(size(), Some(2));
    widgets.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    assert_eq!(size(), None);
    factory
        .apply()
        .with_set_id("set")
        .with_cache_types(&widgets)
        .apply(&ObjectSet::new().with(&widget(&ns, "a", 3)))
        .await
        .unwrap();
    assert_eq!(size(), Some(3));

    // The watch now delivers its stale news, and the marker comes last.
    outsider.controller::<Widget>().create(&widget(&ns, "marker", 0)).await.unwrap();
    assert_eq!(next_events(&mut events, 5).await, ["+a=1", "~a=2", "-a=2", "+a=3", "+marker=0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_show_our_writes_at_once_and_never_step_back() {
    every_read_shows_each_write_at_once(Rig::new().await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn they_do_so_where_versions_are_not_numbers() {
    let rig = Rig::new().await;
    rig.proxy.opaque_versions();
    every_read_shows_each_write_at_once(rig).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_moves_an_object_into_and_out_of_a_filtered_cache() {
    let filter =
        KindOptions::new().labels("keep".parse().unwrap()).fields("metadata.name!=b".parse().unwrap());
    let Rig { ns, proxy, factory, .. } = Rig::with(|builder| builder.kind::<Widget>(filter)).await;
    let widgets = factory.controller::<Widget>();
    let (cache, mut events) = (widgets.cache(), widgets.informer().events());
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), LATE);
    for name in ["a", "b"] {
        widgets.create(&widget(&ns, name, 1)).await.unwrap();
        for label in [Some("yes"), None, Some("again")] {
            widgets
                .patch(
                    &ns,
                    name,
                    &merge(json!({"metadata": {"labels": {"keep": label}}})),
                    &PatchParams::default(),
                )
                .await
                .unwrap();
            assert_eq!(cache.get(&ns, name).unwrap().is_some(), label.is_some() && name == "a");
        }
    }
    assert_eq!(next_events(&mut events, 3).await, ["+a=1", "-a=1", "+a=1"]);
    assert_eq!(proxy.count(Match::list()), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_way_of_deleting_shows_at_once() {
    let Rig { ns, proxy, factory, outsider } = Rig::new().await;
    let (config_maps, pods, services) =
        (factory.controller::<ConfigMap>(), factory.controller::<Pod>(), factory.controller::<Service>());
    let (cache, pod_cache, service_cache, params) =
        (config_maps.cache(), pods.cache(), services.cache(), DeleteParams::default());
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), Fault::Stall);
    let state = |name| cache.get(&ns, name).unwrap().map(|found| found.metadata.deletion_timestamp.is_some());

    for name in ["held", "swept", "swept-too"] {
        let mut object = config_map(&ns, name, "");
        object.finalizers_mut().extend((name != "swept").then(|| "example.com/hold".to_owned()));
        config_maps.create(&object).await.unwrap();
    }
    config_maps.delete(&ns, "held", &params).await.unwrap();
    assert_eq!(state("held"), Some(true));
    config_maps
        .patch(&ns, "held", &merge(json!({"metadata": {"finalizers": null}})), &PatchParams::default())
        .await
        .unwrap();
    assert_eq!(state("held"), None);
    config_maps.delete_collection(&ns, &ListOptions::default(), &params).await.unwrap();
    assert_eq!([state("swept"), state("swept-too")], [None, Some(true)]);

    config_maps.create(&config_map(&ns, "replaced", "old")).await.unwrap();
    outsider.controller::<ConfigMap>().delete(&ns, "replaced", &params).await.unwrap();
    outsider.controller::<ConfigMap>().create(&config_map(&ns, "replaced", "new")).await.unwrap();
    config_maps.delete(&ns, "replaced", &params).await.unwrap();
    assert_eq!(state("replaced"), None, "we deleted an object that the cache never saw");

    let metadata = json!({"namespace": ns, "name": "a"});
    pods.create(&from_json(
        json!({"metadata": metadata, "spec": {"nodeName": "n", "containers": [{"name": "c", "image": "i"}]}}),
    ))
    .await
    .unwrap();
    pods.delete(&ns, "a", &params).await.unwrap();
    assert!(pod_cache.get(&ns, "a").unwrap().unwrap().metadata.deletion_timestamp.is_some());
    pods.delete(&ns, "a", &params.clone().grace_period(0)).await.unwrap();
    services.create(&from_json(json!({"metadata": metadata, "spec": {"clusterIP": "None"}}))).await.unwrap();
    services.delete(&ns, "a", &params).await.unwrap();
    assert!(pod_cache.get(&ns, "a").unwrap().is_none() && service_cache.get(&ns, "a").unwrap().is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_to_a_subresource_shows_at_once() {
    let Rig { ns, proxy, factory, .. } = Rig::new().await;
    let deployments = factory.controller::<Deployment>();
    let cache = deployments.cache();
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), Fault::Stall);
    deployments.create(&deployment(&ns, "web")).await.unwrap();
    deployments
        .patch_subresource(
            &ns,
            "web",
            "scale",
            &merge(json!({"spec": {"replicas": 7}})),
            &PatchParams::default(),
        )
        .await
        .unwrap();
    assert_eq!(cache.get(&ns, "web").unwrap().unwrap().spec.as_ref().unwrap().replicas, Some(7));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_was_read_before_our_write_does_not_undo_it() {
    let Rig { ns, proxy, factory, .. } = Rig::new().await;
    let config_maps = factory.controller::<ConfigMap>();
    for name in ["changed", "deleted"] {
        config_maps.create(&config_map(&ns, name, "old")).await.unwrap();
    }
    let (cache, hold) = (config_maps.cache(), proxy.hold(Match::watch()));
    factory.start().await;
    hold.arrived().await.unwrap();
    config_maps.update(&config_map(&ns, "changed", "new")).await.unwrap();
    config_maps.delete(&ns, "deleted", &DeleteParams::default()).await.unwrap();
    config_maps.create(&config_map(&ns, "created", "new")).await.unwrap();
    proxy.inject(Match::watch(), LATE);
    hold.release();
    factory.ready().await.unwrap();
    let all = cache.list(None, &Selector::everything()).unwrap();
    assert_eq!(
        all.iter().map(|found| found.name_any() + &value_of(found)).collect::<Vec<_>>(),
        ["changednew", "creatednew"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spec_edit_just_before_our_status_write_is_handled() {
    let Rig { ns, proxy, factory, outsider } = Rig::new().await;
    let copy = async |widget: Arc<Widget>, status| Ok(ToyStatus { size: widget.spec.size, ..status });
    toys::register_widget_status_handler(&factory.controller::<Widget>(), READY, "size", copy);
    let _running = start(&factory).await;
    let hold = proxy.hold(Match::method(Method::PUT).path_contains("/status"));
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    hold.arrived().await.unwrap();
    resize(&outsider, &ns, "a", 2).await;
    hold.release();
    assert_eq!(
        status_where(&outsider, &ns, "a", |status| status.size == 2).await.conditions[0].observed_generation,
        Some(2)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spec_edit_that_we_learn_of_from_our_own_idle_write_is_handled_even_in_a_backoff() {
    let patient = KindOptions::new().backoff(Backoff::from_fn(|_| Duration::from_secs(3600)));
    let Rig { ns, proxy, factory, outsider } = Rig::with(|builder| builder.kind::<Widget>(patient)).await;
    let (widgets, sizes) = (factory.controller::<Widget>(), Journal::new());
    let (client, journal) = (widgets.clone(), sizes.clone());
    widgets.on_change("idle write", async move |key, widget| {
        client
            .patch_status(key.namespace().unwrap(), key.name(), &merge(json!({})), &PatchParams::default())
            .await?;
        journal.push(widget.unwrap().spec.size);
        Err("it broke".into())
    });
    let _running = start(&factory).await;
    proxy.inject(Match::watch(), Fault::Stall);
    let hold = proxy.hold(Match::method(Method::PATCH));
    widgets.create(&widget(&ns, "a", 1)).await.unwrap();
    hold.arrived().await.unwrap();
    resize(&outsider, &ns, "a", 2).await;
    hold.release();
    assert_eq!(sizes.has(2).await, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_that_may_have_succeeded_is_not_sent_again() {
    let Rig { ns, proxy, factory, outsider } = Rig::new().await;
    let anonymous: ConfigMap = from_json(json!({"metadata": {"namespace": ns, "generateName": "child-"}}));
    // The second client has kube's own retries on.
    for (factory, expected) in [(factory, 1), (SharedControllerFactory::new(proxy.client().unwrap()), 2)] {
        proxy.inject(Match::method(Method::POST).times(1), Fault::StatusAfterForwarding { code: 504 });
        let error = factory.controller::<ConfigMap>().create(&anonymous).await.unwrap_err();
        assert_eq!((error.status().unwrap().code, proxy.count(Match::writes())), (504, expected));
        let count = async || {
            outsider
                .controller::<ConfigMap>()
                .list(Some(&ns), &ListOptions::default())
                .await
                .unwrap()
                .items
                .len()
        };
        until("the one child", async || count().await == expected).await;
    }
}
