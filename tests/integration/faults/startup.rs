use std::time::Duration;

use k8s_openapi::{
    api::core::v1::ConfigMap, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    CustomResourceExt,
    core::{ApiResource, DynamicObject, GroupVersionKind},
};
use remuda_generic::{ResourceType, prelude::*};
use remuda_testenv::{Fault, Match};
use serde_json::json;
use tokio::sync::Semaphore;

use super::Rig;
use crate::{
    controllers::{Journal, Running, from_json, start, timeouts, until},
    logs::Logs,
    support::{env, eventually},
    toys::{self, Widget, lenient, note_runs, setup, widget},
};

/// A kind in an API group that belongs to one test.
fn own_kind(namespace: &str) -> (CustomResourceDefinition, ResourceType) {
    let (mut crd, group) = (lenient(Widget::crd()), format!("{namespace}.remuda.test"));
    (crd.metadata.name, crd.spec.group) = (Some(format!("widgets.{group}")), group.clone());
    (crd, ResourceType::new(ApiResource::from_gvk(&GroupVersionKind::gvk(&group, "v1", "Widget")), true))
}

async fn complaint(factory: &SharedControllerFactory, about: &str) -> String {
    let said =
        async || factory.readiness().err().map(|why| why.to_string()).filter(|why| why.contains(about));
    eventually(about, said).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_crd_is_named_holds_up_nobody_else_and_may_come_and_go() {
    let (logs, (ns, factory, outsider)) = (Logs::capture(), setup().await);
    let ((crd, kind), seen) = (own_kind(&ns), Journal::new());
    let journal = seen.clone();
    factory.dynamic_controller(&kind).on_change("note", async move |key, object| {
        journal.push((key.name().to_owned(), object.is_some()));
        Ok(None)
    });
    let unrelated = note_runs(&factory.controller::<Widget>());
    let _running = Running::spawn(&factory);

    for (name, size) in [("first", 1), ("second", 2)] {
        assert!(complaint(&factory, "install its CRD").await.contains(&kind.to_string()));
        logs.has(&["WARN", &format!("cannot list {kind}"), "install its CRD"]).await;
        outsider.controller::<Widget>().create(&widget(&ns, name, size)).await.unwrap();
        unrelated.has(format!("{name}={size}")).await;

        env().await.install_crds([crd.clone()]).await.unwrap();
        outsider
            .dynamic_controller(&kind)
            .create(&DynamicObject::new(name, kind.api()).within(&ns))
            .await
            .unwrap();
        seen.has((name.to_owned(), true)).await;
        factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
        outsider
            .controller::<CustomResourceDefinition>()
            .delete(&crd.name_any(), &DeleteParams::default())
            .await
            .unwrap();
        seen.has((name.to_owned(), false)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_for_matching_kinds_follows_crds() {
    let (ns, factory, outsider) = setup().await;
    let ((crd, kind), seen) = (own_kind(&ns), Journal::new());
    let (journal, group) = (seen.clone(), crd.spec.group.clone());
    let note = async move |object: std::sync::Arc<DynamicObject>| {
        journal.push(object.name_any());
        Ok(None)
    };
    factory.on_change_matching("note", move |gvk| gvk.group == group, note);
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "other-kind", 1)).await.unwrap();
    let crds = outsider.controller::<CustomResourceDefinition>();
    for name in ["first", "second"] {
        env().await.install_crds([crd.clone()]).await.unwrap();
        outsider
            .dynamic_controller(&kind)
            .create(&DynamicObject::new(name, kind.api()).within(&ns))
            .await
            .unwrap();
        seen.has(name).await;
        crds.delete(&crd.name_any(), &DeleteParams::default()).await.unwrap();
        let cache = factory.dynamic_controller(&kind).informer();
        until("the kind to be missed", async || cache.wait_for_sync(Duration::ZERO).await.is_err()).await;
        until("that not to matter", async || factory.readiness().is_ok()).await;
    }
    assert!(seen.all().iter().all(|name| name == "first" || name == "second"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denied_verb_is_named_until_it_is_granted() {
    let (ns, _, outsider) = setup().await;
    let user = env().await.user("denied", Some(&ns), Vec::new()).await.unwrap();
    let factory = toys::factory_on(user.config(), &ns).await;
    let widgets = factory.controller::<Widget>();
    let runs = note_runs(&widgets);
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = Running::spawn(&factory);
    for verb in ["list", "watch"] {
        let said = complaint(&factory, &format!("cannot {verb} toys.remuda.test/v1 widgets")).await;
        assert!(said.ends_with(&format!("grant \"{verb}\"")), "{said}");
        assert!(
            widgets.cache().get(&ns, "a").unwrap_err().to_string().contains("forbidden")
                && runs.all().is_empty()
        );
        user.grant(vec![from_json(
            json!({"apiGroups": ["toys.remuda.test"], "resources": ["widgets"], "verbs": [verb]}),
        )])
        .await
        .unwrap();
    }
    runs.has("a=1").await;
    factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_that_hangs_is_named_and_the_other_handlers_start() {
    let bounds =
        Timeouts { startup: Duration::from_millis(300), request: Duration::from_secs(3600), ..timeouts() };
    let (logs, rig) = (Logs::capture(), Rig::with(|builder| builder.timeouts(bounds)).await);
    rig.proxy.inject(Match::list().path_contains("configmaps"), Fault::Stall);
    let (_cache, runs) =
        (rig.factory.controller::<ConfigMap>().cache(), note_runs(&rig.factory.controller::<Widget>()));
    let _running = Running::spawn(&rig.factory);
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    runs.has("a=1").await;
    logs.has(&["WARN", "the cache of v1 configmaps is not filled: waiting for the API server"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_wait_for_the_caches_that_are_on_their_way() {
    let bounds = Timeouts { startup: Duration::from_secs(3600), ..timeouts() };
    let (rig, reads) = (Rig::with(|builder| builder.timeouts(bounds)).await, Journal::new());
    rig.proxy.inject(Match::list().path_contains("configmaps"), Fault::Delay(Duration::from_millis(500)));
    let (cache, journal) = (rig.factory.controller::<ConfigMap>().cache(), reads.clone());
    rig.factory.controller::<Widget>().on_change("read", async move |_, _| {
        journal.push(cache.list(None, &Selector::everything()).is_ok());
        Ok(None)
    });
    rig.factory.controller::<Widget>().enqueue(&rig.ns, "a");
    let _running = Running::spawn(&rig.factory);
    assert_eq!(reads.has(true).await, [true]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fresh_change_overtakes_the_start_up_backlog() {
    let rig = Rig::with(|builder| builder.kind::<Widget>(KindOptions::new().workers(1))).await;
    let (widgets, gate) = (rig.factory.controller::<Widget>(), std::sync::Arc::new(Semaphore::new(0)));
    for number in 0..20 {
        widgets.create(&widget(&rig.ns, &format!("old-{number:02}"), 1)).await.unwrap();
    }
    let (runs, waiting) = (note_runs(&widgets), gate.clone());
    widgets.on_change("wait", async move |_, _| Ok(waiting.acquire().await.map(|_| None)?));
    let _running = start(&rig.factory).await;
    runs.has("old-00=1").await;
    widgets.create(&widget(&rig.ns, "fresh", 1)).await.unwrap();
    gate.add_permits(1);
    assert_eq!(runs.until(|all| all.len() == 21).await[1], "fresh=1");
}
