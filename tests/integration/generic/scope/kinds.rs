use std::sync::Arc;

use remuda_generic::CacheError;
use remuda_testenv::{FaultProxy, Match};
use tokio::sync::Semaphore;

use super::*;
use crate::{
    controllers::{builder, factory, from_json, namespace, outsider, start},
    generic::removal::{has_kinds, metrics},
    logs::Logs,
    support::env,
    toys,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_handle_takes_its_handlers_along_and_the_last_one_the_kind() {
    let ns = namespace().await;
    let admin = outsider().await;
    put(&admin, &ns, "a").await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&ns).connect(proxy.config()).await.unwrap();
    let typed = factory.watch_kind::<ConfigMap>().await.unwrap();
    let typed_runs = Journal::new();
    note(&**typed, &typed_runs);
    let _running = start(&factory).await;
    let untyped = factory.watch(GroupVersionKind::gvk("", "v1", "ConfigMap")).await.unwrap();
    let untyped_runs = Journal::new();
    note(&**untyped, &untyped_runs);
    typed_runs.has("a").await;

    let stale = typed.controller();
    drop(typed);
    put(&admin, &ns, "b").await;
    untyped_runs.has("b").await;
    assert!(!typed_runs.all().contains(&"b".to_owned()));
    assert_eq!(proxy.count(Match::list().path_contains("configmaps")), 1);

    drop(untyped);
    assert!(has_kinds(&factory, 0) && factory.readiness().is_ok());
    assert!(matches!(stale.cache().get(&ns, "a"), Err(CacheError::Stopped(_))));
    drop(stale);
    until("the series to go", async || !metrics(&factory).contains("configmaps")).await;

    put(&admin, &ns, "c").await;
    let again = factory.watch_kind::<ConfigMap>().await.unwrap();
    assert!(again.cache().get(&ns, "c").unwrap().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kind_that_is_watched_again_at_once_waits_for_the_keys_that_still_run() {
    let ns = namespace().await;
    let factory = factory(&ns).await;
    let _running = start(&factory).await;
    let steps = Journal::<&str>::new();
    let go_on = Arc::new(Semaphore::new(0));
    let first = factory.watch_kind::<ConfigMap>().await.unwrap();
    let journal = steps.clone();
    let permits = go_on.clone();
    first.on_change("slow", async move |_, _| {
        journal.push("first begins");
        drop(permits.acquire().await);
        journal.push("first ends");
        Ok(None)
    });
    first.create(&config_map(&ns, "a", "1")).await.unwrap();
    steps.has("first begins").await;

    drop(first);
    let second = factory.watch_kind::<ConfigMap>().await.unwrap();
    let journal = steps.clone();
    second.on_change("quick", async move |_, _| {
        journal.push("second");
        Ok(None)
    });
    second.get(&ns, "a").await.unwrap();
    go_on.add_permits(1);
    assert_eq!(steps.has("second").await, ["first begins", "first ends", "second"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_fails_with_its_cause_and_leaves_nothing() {
    let ns = namespace().await;
    let user = env().await.user("nobody", Some(&ns), Vec::new()).await.unwrap();
    let factory = builder(&ns).connect(user.config()).await.unwrap();
    factory.start().await;
    let absent = GroupVersionKind::gvk("absent.remuda.test", "v1", "Widget");
    assert!(factory.watch(&absent).await.unwrap_err().is_not_served());
    assert!(factory.watch_kind::<ConfigMap>().await.unwrap_err().is_forbidden());
    assert!(has_kinds(&factory, 0) && factory.readiness().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_optional_handler_follows_its_crd_quietly_and_with_no_right_on_crds() {
    let logs = Logs::capture();
    let ns = namespace().await;
    let kind = OwnKind::new(&outsider().await, &ns);
    let rule = json!({"apiGroups": [kind.gvk.group], "resources": ["widgets"], "verbs": ["list", "watch"]});
    let user = env().await.user("optional", None, vec![from_json(rule)]).await.unwrap();
    let factory = scoped(KindOptions::new()).connect(user.config()).await.unwrap();
    let runs = Journal::new();
    let scopes = Journal::new();
    let journal = runs.clone();
    let seen = scopes.clone();
    let optional = factory.while_served_dynamic(&kind.gvk, move |widgets| {
        seen.push(widgets.resource_type().is_namespaced());
        note(&**widgets, &journal);
        Ok(())
    });
    let _running = start(&factory).await;
    factory.catch_up().await.unwrap();

    kind.install("Namespaced").await;
    kind.create(Some(&ns), "first").await;
    runs.has("first").await;
    kind.uninstall().await;
    runs.has("first gone").await;
    let is_gone = async || {
        factory.readiness().unwrap();
        has_kinds(&factory, 0) && !metrics(&factory).contains(&kind.gvk.group)
    };
    until("the kind to go", is_gone).await;
    factory.catch_up().await.unwrap();

    // The second time, it is back before anybody has missed it.
    for (scope, namespace) in [("Cluster", None), ("Namespaced", Some(&*ns))] {
        kind.install(scope).await;
        kind.create(namespace, scope.to_lowercase().as_str()).await;
        runs.has(scope.to_lowercase()).await;
        scopes.until(|all| all.last() == Some(&namespace.is_some())).await;
        kind.uninstall().await;
    }
    optional.unregister();
    until("the kind to go", async || has_kinds(&factory, 0)).await;
    assert_eq!(logs.lines(&["WARN", "does not serve"]), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_typed_optional_handler_whose_setup_fails_is_set_up_again() {
    let (ns, factory, admin) = toys::setup().await;
    admin.controller::<Widget>().create(&toys::widget(&ns, "a", 1)).await.unwrap();
    let attempts = Journal::new();
    let journal = attempts.clone();
    factory.while_served::<Widget>(move |widgets| {
        let runs = Journal::new();
        note(&**widgets, &runs);
        journal.push(runs);
        if journal.all().len() == 1 { Err("not yet".into()) } else { Ok(()) }
    });
    let _running = start(&factory).await;
    let attempts = attempts.until(|all| all.len() == 2).await;
    attempts[1].has("a").await;
    assert!(attempts[0].all().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watched_kind_whose_crd_is_deleted_leaves_the_factory_ready() {
    let ns = namespace().await;
    let kind = OwnKind::new(&outsider().await, &ns);
    kind.install("Namespaced").await;
    let factory = factory(&ns).await;
    let _running = start(&factory).await;
    let widgets = eventually("the watch", async || factory.watch(&kind.gvk).await.ok()).await;
    kind.uninstall().await;
    let is_missed = async || {
        let synced = widgets.informer().wait_for_sync(std::time::Duration::ZERO).await;
        matches!(synced, Err(CacheError::Failing { cause, .. }) if cause.is_not_served())
    };
    until("the kind to be missed", is_missed).await;
    factory.ready().await.unwrap();
    factory.catch_up().await.unwrap();
    assert!(widgets.cache().list(None, &Selector::everything()).unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resolver_goes_with_the_handle_that_is_its_target() {
    let factory = factory(&namespace().await).await;
    let target = factory.watch_kind::<ConfigMap>().await.unwrap();
    let captured = Arc::new(());
    let held = captured.clone();
    let resolver = move |_: &Namespace| {
        let _held = &held;
        Ok(Vec::new())
    };
    related::watch("none", resolver, &target, &factory.controller::<Namespace>());
    assert_eq!(Arc::strong_count(&captured), 2);
    drop(target);
    assert_eq!(Arc::strong_count(&captured), 1);
}
