use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use remuda_generic::{
    apply::{HASH_LABEL, KINDS_ANNOTATION_PREFIX},
    register_children_handler,
};
use remuda_testenv::{Fault, FaultProxy, Match};

use super::*;
use crate::{
    controllers::{builder, outsider, start},
    generic::removal::{has_kinds, metrics},
    logs::Logs,
    support::env,
    toys::{self, Gadget, READY, gadget, own_gadgets, widget},
};

/// A Widget has a ConfigMap unless its size is 0, and from size 2 an object of `extra`.
fn register_chart(factory: &SharedControllerFactory, extra: &GroupVersionKind) {
    let extra = DynamicObject::new("extra", &ApiResource::from_gvk(extra));
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        factory.apply(),
        NoCondition,
        "chart",
        async move |widget: Arc<Widget>, status| {
            let map = config_map(&widget.namespace().unwrap(), "child", "1");
            let children = match widget.spec.size {
                0 => ObjectSet::new(),
                1 => ObjectSet::new().with(&map),
                _ => ObjectSet::new().with(&map).with(&extra),
            };
            Ok((children, status))
        },
        GeneratingHandlerOptions { dynamic_caches: true, ..Default::default() },
    );
}

/// Deletes an object as soon as it exists, and waits until it is back.
async fn is_repaired(client: &ControllerOf<DynamicObject>, namespace: &str, name: &str) {
    eventually("the child", async || client.delete(namespace, name, &DeleteParams::default()).await.ok())
        .await;
    eventually("its repair", async || client.get(namespace, name).await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kinds_that_are_known_only_at_run_time_are_cached_repaired_and_let_go() {
    let (ns, first, admin) = toys::setup().await;
    let kind = OwnKind::new(&admin, &ns);
    kind.install("Namespaced").await;
    let maps = admin.dynamic_controller(&ResourceType::of::<ConfigMap>());
    put(&admin, &ns, "bystander").await;
    admin.controller::<Widget>().create(&widget(&ns, "a", 2)).await.unwrap();
    register_chart(&first, &kind.gvk);
    let running = start(&first).await;
    is_repaired(&maps, &ns, "child").await;
    is_repaired(&kind.client(true), &ns, "extra").await;
    running.stop().await.unwrap();

    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&ns).connect(proxy.config()).await.unwrap();
    register_chart(&factory, &kind.gvk);
    let _running = start(&factory).await;
    let is_cached = async || metrics(&factory).contains("remuda_cache_objects{resource=\"configmaps\"} 1");
    until("just the child to be cached", is_cached).await;
    is_repaired(&maps, &ns, "child").await;
    is_repaired(&kind.client(true), &ns, "extra").await;
    let lists = Match::list().path_contains("configmaps");
    assert_eq!(proxy.count(lists.clone()), proxy.count(lists.query_contains(HASH_LABEL.replace('/', "%2F"))));

    kind.uninstall().await;
    until("the kind without a CRD to go", async || has_kinds(&factory, 2)).await;
    factory.readiness().unwrap();
    toys::resize(&admin, &ns, "a", 0).await;
    until("the child to be pruned", async || maps.get(&ns, "child").await.is_err()).await;
    until("the kind that nobody desires to go", async || has_kinds(&factory, 1)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_that_may_not_be_watched_is_listed_until_it_may() {
    let (ns, _, admin) = toys::setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let refusal = Fault::Status { code: 403, retry_after: None };
    let refusal = proxy.inject(Match::watch().path_contains("configmaps"), refusal);
    let factory = builder(&ns).connect(proxy.config()).await.unwrap();
    register_chart(&factory, &ResourceType::of::<ConfigMap>().gvk());
    admin.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = start(&factory).await;
    let maps = admin.controller::<ConfigMap>();
    eventually("the child", async || maps.delete(&ns, "child", &DeleteParams::default()).await.ok()).await;
    factory.readiness().unwrap();
    refusal.remove();
    eventually("its repair", async || maps.get(&ns, "child").await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_waits_for_its_childrens_cache_in_its_own_namespace_only() {
    let quick = toys::namespace().await;
    let slow = toys::namespace().await;
    let admin = outsider().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let list = Namespaces::new();
    let factory = scoped(KindOptions::new().namespace_list(&list)).connect(proxy.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    toys::register_widget_generating_handler(
        &widgets,
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        READY,
        "copy",
        async |widget: Arc<Widget>, status| {
            Ok((ObjectSet::new().with(&config_map(&widget.namespace().unwrap(), "child", "1")), status))
        },
        GeneratingHandlerOptions::default(),
    );
    let runs = Journal::new();
    note(&*widgets, &runs);
    for (ns, name) in [(&quick, "quick"), (&slow, "slow")] {
        admin.controller::<Widget>().create(&widget(ns, name, 1)).await.unwrap();
    }
    let _running = start(&factory).await;
    let stall = proxy.inject(Match::list().path_contains(format!("{slow}/configmaps")), Fault::Stall);
    list.set([&quick, &slow]).unwrap();
    let maps = admin.controller::<ConfigMap>();
    eventually("the quick child", async || maps.get(&quick, "child").await.ok()).await;
    runs.has("slow").await;
    assert_eq!(proxy.count(Match::writes().path_contains(&slow)), 0);

    stall.remove();
    eventually("the slow child", async || maps.get(&slow, "child").await.ok()).await;
    let parent = admin.controller::<Widget>().get(&slow, "slow").await.unwrap();
    assert!(parent.annotations().keys().all(|key| !key.starts_with(KINDS_ANNOTATION_PREFIX)));
    for _ in 0..10 {
        list.remove(&slow);
        list.insert(&slow).unwrap();
        factory.ready().await.unwrap();
    }
    assert_eq!(proxy.count(Match::writes().path_contains(format!("{slow}/configmaps"))), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_in_a_namespace_that_leaves_is_not_pruned_until_that_returns() {
    let stays = toys::namespace().await;
    let moves = toys::namespace().await;
    let admin = outsider().await;
    let list = Namespaces::new();
    list.set([&stays, &moves]).unwrap();
    let own = KindOptions::new().labels(own_gadgets(&stays));
    let factory = scoped(KindOptions::new().namespace_list(&list)).kind::<Gadget>(own);
    let factory = factory.connect(env().await.config()).await.unwrap();
    let sources = factory.controller::<Widget>().cache();
    toys::register_gadget_generating_handler(
        &factory.controller::<Gadget>(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        NoCondition,
        "spread",
        async move |_, mut status: toys::ToyStatus| {
            let widgets = sources.list(None, &Selector::everything())?;
            status.size = widgets.len().try_into()?;
            let maps: Vec<_> =
                widgets.iter().map(|widget| config_map(&widget.namespace().unwrap(), "child", "1")).collect();
            Ok((maps.iter().collect::<ObjectSet>(), status))
        },
        GeneratingHandlerOptions::default(),
    );
    for ns in [&stays, &moves] {
        admin.controller::<Widget>().create(&widget(ns, "source", 1)).await.unwrap();
    }
    let gadgets = admin.controller::<Gadget>();
    gadgets.create(&gadget(&stays, 1)).await.unwrap();
    let _running = start(&factory).await;
    let counts =
        async |size| gadgets.get(&stays).await.unwrap().status.is_some_and(|status| status.size == size);
    until("both children", async || counts(2).await).await;

    list.remove(&moves);
    until("a pass without the namespace", async || counts(1).await).await;
    let maps = admin.controller::<ConfigMap>();
    maps.get(&moves, "child").await.unwrap();

    admin.controller::<Widget>().delete(&moves, "source", &DeleteParams::default()).await.unwrap();
    list.insert(&moves).unwrap();
    until("the child to be pruned", async || maps.get(&moves, "child").await.is_err()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_is_it_pruned_if_the_namespace_leaves_while_the_handler_still_wants_it() {
    let stays = toys::namespace().await;
    let moves = toys::namespace().await;
    let admin = outsider().await;
    let list = Namespaces::new();
    list.set([&stays, &moves]).unwrap();
    let own = KindOptions::new().labels(own_gadgets(&stays));
    let factory = scoped(KindOptions::new().namespace_list(&list)).kind::<Gadget>(own);
    let factory = factory.connect(env().await.config()).await.unwrap();
    let leaves = Arc::new(AtomicBool::new(false));
    let is_leaving = leaves.clone();
    let moving = moves.clone();
    toys::register_gadget_generating_handler(
        &factory.controller::<Gadget>(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        NoCondition,
        "spread",
        async move |_, mut status: toys::ToyStatus| {
            let maps: Vec<_> = list.to_vec().iter().map(|ns| config_map(ns, "child", "1")).collect();
            status.size = maps.len().try_into()?;
            if is_leaving.load(Ordering::SeqCst) {
                list.remove(&moving);
            }
            Ok((maps.iter().collect::<ObjectSet>(), status))
        },
        GeneratingHandlerOptions::default(),
    );
    let gadgets = admin.controller::<Gadget>();
    gadgets.create(&gadget(&stays, 1)).await.unwrap();
    let _running = start(&factory).await;
    let counts =
        async |size| gadgets.get(&stays).await.unwrap().status.is_some_and(|status| status.size == size);
    until("both children", async || counts(2).await).await;

    leaves.store(true, Ordering::SeqCst);
    factory.controller::<Gadget>().enqueue(&stays);
    until("a pass without the namespace", async || counts(1).await).await;
    admin.controller::<ConfigMap>().get(&moves, "child").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_whose_namespace_leaves_while_it_runs_gets_no_child_and_no_condition() {
    let (ns, _, admin) = toys::setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let list = Namespaces::new();
    list.insert(&ns).unwrap();
    let factory = scoped(KindOptions::new().namespace_list(&list)).connect(proxy.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    let maps = factory.controller::<ConfigMap>().cache();
    let both_run = Arc::new(tokio::sync::Barrier::new(2));
    toys::register_widget_generating_handler(
        &widgets,
        factory.apply().with_cache_types(&maps),
        READY,
        "late",
        async move |widget: Arc<Widget>, status| {
            let home = widget.namespace().unwrap();
            both_run.wait().await;
            list.remove(&home);
            if widget.name_any() == "reads" {
                maps.get(&home, "other")?;
            }
            Ok((ObjectSet::new().with(&config_map(&home, "child", "1")), status))
        },
        GeneratingHandlerOptions::default(),
    );
    let runs = Journal::new();
    note(&*widgets, &runs);
    for name in ["reads", "applies"] {
        admin.controller::<Widget>().create(&widget(&ns, name, 1)).await.unwrap();
    }
    let _running = start(&factory).await;
    runs.has("reads").await;
    runs.has("applies").await;
    assert_eq!(proxy.count(Match::writes()), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_teardown_rests_while_its_namespace_is_away() {
    let (ns, _, admin) = toys::setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let list = Namespaces::new();
    list.insert(&ns).unwrap();
    let factory = scoped(KindOptions::new().namespace_list(&list)).connect(proxy.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    let is_first = Arc::new(AtomicBool::new(true));
    let leaving = list.clone();
    toys::register_widget_generating_handler(
        &widgets,
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        NoCondition,
        "app",
        async move |widget: Arc<Widget>, status| {
            let home = widget.namespace().unwrap();
            if widget.metadata.deletion_timestamp.is_some() && is_first.swap(false, Ordering::SeqCst) {
                leaving.remove(&home);
            }
            let [child, farewell] =
                ["child", "farewell"].map(|name| ObjectSet::new().with(&config_map(&home, name, "1")));
            Ok((Generated::<toys::ToyStatus>::new(child).with_teardown(farewell), status))
        },
        GeneratingHandlerOptions { no_owner_reference: true, ..Default::default() },
    );
    let ended_away = Journal::new();
    let journal = ended_away.clone();
    let scope = list.clone();
    widgets.on_change("note", async move |key, _| {
        if !scope.contains(key.namespace().unwrap()) {
            journal.push("ended".to_owned());
        }
        Ok(None)
    });
    let parents = admin.controller::<Widget>();
    let maps = admin.controller::<ConfigMap>();
    parents.create(&widget(&ns, "a", 1)).await.unwrap();
    let _running = start(&factory).await;
    eventually("the child", async || maps.get(&ns, "child").await.ok()).await;
    let writes = || proxy.count(Match::writes().path_contains("configmaps"));
    parents.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    ended_away.has("ended").await;
    assert_eq!(writes(), 1);
    assert_eq!(parents.get(&ns, "a").await.unwrap().finalizers().len(), 3);

    list.insert(&ns).unwrap();
    until("the parent to go", async || parents.get(&ns, "a").await.is_err()).await;
    assert!(writes() >= 4, "both were created and deleted");
    assert!(maps.get(&ns, "child").await.is_err() && maps.get(&ns, "farewell").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbidden_namespace_holds_only_the_deleted_parents_that_have_children_there() {
    let logs = Logs::capture();
    let (home, _, admin) = toys::setup().await;
    let far = toys::namespace().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let list = Namespaces::new();
    list.set([&home, &far]).unwrap();
    let factory = scoped(KindOptions::new().namespace_list(&list)).connect(proxy.config()).await.unwrap();
    let places = [home.clone(), far.clone()];
    register_children_handler(
        &factory.controller::<Widget>(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        "spread",
        async move |widget: Arc<Widget>| {
            Ok(ObjectSet::new().with(&config_map(&places[usize::from(widget.spec.size)], "child", "1")))
        },
        GeneratingHandlerOptions {
            allow_cross_namespace: true,
            no_owner_reference: true,
            ..Default::default()
        },
    );
    let parents = admin.controller::<Widget>();
    parents.create(&widget(&home, "near", 0)).await.unwrap();
    parents.create(&widget(&home, "reaching", 1)).await.unwrap();
    let _running = start(&factory).await;
    let cache = factory.controller::<ConfigMap>().cache();
    for ns in [&home, &far] {
        eventually("the child", async || cache.get(ns, "child").ok().flatten()).await;
    }

    let refusal =
        proxy.inject(Match::any().path_contains(&far), Fault::Status { code: 403, retry_after: None });
    factory.catch_up().await.unwrap();
    assert!(cache.get(&far, "child").is_err());
    for name in ["reaching", "near"] {
        parents.delete(&home, name, &DeleteParams::default()).await.unwrap();
    }
    until("the other parent to go", async || parents.get(&home, "near").await.is_err()).await;
    logs.has(&["ERROR", "reaching", "cannot read the cache"]).await;
    parents.get(&home, "reaching").await.unwrap();

    refusal.remove();
    until("the parent to go", async || parents.get(&home, "reaching").await.is_err()).await;
    assert!(admin.controller::<ConfigMap>().get(&far, "child").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_watch_of_an_awaited_kind_without_a_cache_ends_when_the_namespace_leaves() {
    let (ns, _, admin) = toys::setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let list = Namespaces::new();
    list.insert(&ns).unwrap();
    let factory = scoped(KindOptions::new().namespace_list(&list)).connect(proxy.config()).await.unwrap();
    register_children_handler(
        &factory.controller::<Widget>(),
        factory.apply(),
        "awaited",
        async |widget: Arc<Widget>| {
            Ok(ObjectSet::new().with(&config_map(&widget.namespace().unwrap(), "child", "1")))
        },
        GeneratingHandlerOptions { dynamic_lookup: true, report_readiness: true, ..Default::default() },
    );
    let _running = start(&factory).await;
    let maps = admin.dynamic_controller(&ResourceType::of::<ConfigMap>());
    admin.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let watches = || proxy.count(Match::watch().path_contains("configmaps"));
    until("the watch", async || watches() > 0).await;
    is_repaired(&maps, &ns, "child").await;

    // Only a watch that has ended is started again. Each absence is longer than the last.
    let before = watches();
    for seconds in [3, 6, 12, 24] {
        list.remove(&ns);
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        list.insert(&ns).unwrap();
        let is_new = async || (watches() > before).then_some(());
        if remuda_testenv::eventually_within(Duration::from_secs(seconds), "a new watch", is_new)
            .await
            .is_ok()
        {
            break;
        }
    }
    assert!(watches() > before);
    is_repaired(&maps, &ns, "child").await;
}
