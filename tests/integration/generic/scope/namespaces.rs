use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::Secret,
    rbac::v1::{Role, RoleBinding},
};
use remuda_examples::summary::LABEL;
use remuda_generic::{__private::once_filled, CacheError, Event, enqueue, related};
use remuda_testenv::{Fault, FaultProxy, Match};

use super::*;
use crate::{
    controllers::{Running, deployment, from_json, namespace, outsider, start},
    generic::removal::metrics,
    logs::Logs,
    program::Program,
    support::env,
};

fn count(cache: &dyn CacheInterface<ConfigMap>) -> Result<usize, CacheError> {
    Ok(cache.list(None, &Selector::everything())?.len())
}

/// Like [`scoped`], for a test in which no namespace may be set aside for being slow.
fn patient(options: KindOptions) -> FactoryBuilder {
    scoped(options).timeouts(Timeouts { startup: Duration::from_secs(60), ..timeouts() })
}

/// Lets `user` read the ConfigMaps of one namespace.
async fn allow(admin: &SharedControllerFactory, user: &str, namespace: &str) {
    let metadata = json!({"name": "reader", "namespace": namespace});
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]});
    admin
        .controller::<Role>()
        .create(&from_json(json!({"metadata": metadata, "rules": [rule]})))
        .await
        .unwrap();
    let role = json!({"kind": "Role", "name": "reader"});
    let binding =
        json!({"metadata": metadata, "roleRef": role, "subjects": [{"kind": "User", "name": user}]});
    admin.controller::<RoleBinding>().create(&from_json(binding)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_that_loses_its_label_is_not_deleted_and_is_listed_afresh_when_it_returns() {
    let stays = namespace().await;
    let moves = namespace().await;
    let admin = outsider().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = scoped(tenants_of(&stays)).connect(proxy.config()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    let cache = maps.cache();
    cache.add_indexer("all", |_| Ok(vec!["all".into()])).unwrap();
    let runs = Journal::new();
    note(&*maps, &runs);
    let removed = Journal::<String>::new();
    let journal = removed.clone();
    let remove = async move |key: Key, _| {
        journal.push(key.to_string());
        Ok(None)
    };
    maps.on_remove("hold", remove).unwrap();
    let counts = Journal::new();
    let journal = counts.clone();
    let read = cache.clone();
    factory.controller::<Secret>().on_change("count", async move |_, _| {
        journal.push(count(&*read)?);
        Ok(None)
    });
    let secret = from_json(json!({"metadata": {"namespace": stays, "name": "reader"}}));
    admin.controller::<Secret>().create(&secret).await.unwrap();
    put(&admin, &moves, "a").await;
    let _running = start(&factory).await;
    assert_eq!(count(&*cache).unwrap(), 0);

    label(&admin, &stays, Some(&stays)).await;
    label(&admin, &moves, Some(&stays)).await;
    let is_held =
        async || !admin.controller::<ConfigMap>().get(&moves, "a").await.unwrap().finalizers().is_empty();
    until("the finalizer", is_held).await;
    counts.until(|all| all.last() == Some(&1)).await;

    label(&admin, &moves, None).await;
    counts.until(|all| all.last() == Some(&0)).await;
    assert!(matches!(cache.get(&moves, "a"), Err(CacheError::NotWatched { .. })));
    assert!(cache.get_by_index("all", "all").unwrap().is_empty());
    maps.enqueue(&moves, "a");
    put(&admin, &moves, "b").await;
    put(&admin, &stays, "marker").await;
    assert!(!runs.has("marker").await.contains(&"b".to_owned()));
    assert!(is_held().await);

    label(&admin, &moves, Some(&stays)).await;
    assert!(runs.has("b").await.iter().all(|run| !run.ends_with("gone")));
    assert!(removed.all().is_empty());
    assert_eq!(
        proxy.count(Match::list().path_contains(format!("{moves}/configmaps")).query_contains("limit=500")),
        2
    );
    // The shared server may have more namespaces than fit one page.
    let is_of_namespaces = |request: &&remuda_testenv::ProxiedRequest| {
        request.matches(&Match::list().query_contains("limit=500"))
            && !request.matches(&Match::any().query_contains("continue="))
            && !request.matches(&Match::any().path_contains("namespaces/"))
    };
    assert_eq!(proxy.requests().iter().filter(is_of_namespaces).count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_that_is_being_deleted_stays_until_it_is_gone_even_without_its_label() {
    let ns = namespace().await;
    let admin = outsider().await;
    label(&admin, &ns, Some(&ns)).await;
    put(&admin, &ns, "a").await;
    let factory = scoped(tenants_of(&ns)).connect(env().await.config()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    let runs = Journal::new();
    note(&*maps, &runs);
    maps.on_remove("hold", async |_, _| Ok(None)).unwrap();
    let _running = start(&factory).await;
    let is_held = async || !maps.get(&ns, "a").await.unwrap().finalizers().is_empty();
    until("the finalizer", is_held).await;

    admin.controller::<Namespace>().delete(&ns, &DeleteParams::default()).await.unwrap();
    label(&admin, &ns, None).await;
    // The namespace controller goes through every kind on the shared server, in no fixed order.
    let is_emptied = async || runs.all().contains(&"a gone".to_owned()).then_some(());
    remuda_testenv::eventually_within(Duration::from_secs(180), "the ConfigMap to go", is_emptied)
        .await
        .unwrap();
    let has_left =
        async || matches!(maps.cache().get(&ns, "a"), Err(CacheError::NotWatched { .. })).then_some(());
    remuda_testenv::eventually_within(Duration::from_secs(180), "the namespace to go", has_left)
        .await
        .unwrap();
    assert!(admin.controller::<Namespace>().get(&ns).await.unwrap_err().is_not_found());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_starts_empty_refuses_bad_names_and_drops_the_keys_of_what_leaves() {
    let ns = namespace().await;
    let admin = outsider().await;
    for name in ["a", "b", "c"] {
        put(&admin, &ns, name).await;
    }
    let list = Namespaces::new();
    let options = KindOptions::new().namespace_list(&list).workers(1);
    let factory = patient(options).connect(env().await.config()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    let runs = Journal::<String>::new();
    let journal = runs.clone();
    let go_on = tokio_util::sync::CancellationToken::new();
    let gate = go_on.clone();
    maps.on_change("wait", async move |key, _| {
        journal.push(key.name().to_owned());
        gate.cancelled().await;
        Ok(None)
    });
    let everywhere = factory.controller::<Namespace>().cache();
    let _running = start(&factory).await;
    assert_eq!(count(&*maps.cache()).unwrap(), 0);
    assert!(everywhere.get("default").unwrap().is_some());
    for bad in ["", "a/b", "Upper", "-a"] {
        assert!(list.insert(bad).is_err() && list.set([&*ns, bad]).is_err());
    }
    assert!(list.to_vec().is_empty());

    list.insert(&ns).unwrap();
    factory.ready().await.unwrap();
    assert_eq!(count(&*maps.cache()).unwrap(), 3);
    let depth =
        |depth: u8| metrics(&factory).contains(&format!("workqueue_depth{{name=\"configmaps\"}} {depth}"));
    runs.until(|all| !all.is_empty()).await;
    until("two keys to wait", async || depth(2)).await;
    list.remove(&ns);
    assert!(depth(0) && matches!(maps.cache().get(&ns, "a"), Err(CacheError::NotWatched { .. })));
    go_on.cancel();
    maps.enqueue_key(Key::cluster("marker"));
    assert_eq!(runs.has("marker").await[1..], ["marker"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbidden_namespace_blocks_no_other_and_heals() {
    let logs = Logs::capture();
    let open = namespace().await;
    let closed = namespace().await;
    let admin = outsider().await;
    let user = env().await.user("tenant", Some(&open), Vec::new()).await.unwrap();
    allow(&admin, user.name(), &open).await;
    put(&admin, &open, "a").await;
    put(&admin, &closed, "b").await;
    let list = Namespaces::new();
    list.set([&open, &closed]).unwrap();
    let factory = patient(KindOptions::new().namespace_list(&list)).connect(user.config()).await.unwrap();
    let fixed =
        patient(KindOptions::new().namespaces([&open, &closed])).connect(user.config()).await.unwrap();
    let runs = [&factory, &fixed].map(|factory| {
        let runs = Journal::new();
        note(&*factory.controller::<ConfigMap>(), &runs);
        factory.controller::<ConfigMap>().enqueue(&closed, "b");
        runs
    });
    let _running = (start(&factory).await, Running::spawn(&fixed));

    for (factory, runs) in [&factory, &fixed].into_iter().zip(&runs) {
        assert_eq!(runs.has("a").await, ["a"]);
        factory.catch_up().await.unwrap();
        let cache = factory.controller::<ConfigMap>().cache();
        assert!(cache.get(&open, "a").unwrap().is_some());
        assert!(cache.get(&closed, "b").unwrap_err().to_string().contains("forbidden"));
        assert!(count(&*cache).unwrap_err().to_string().contains(&closed));
        assert_eq!(count(&*cache.skipping_unreadable_namespaces()).unwrap(), 1);
        assert!(metrics(factory).contains("remuda_cache_unreadable_namespaces{resource=\"configmaps\"} 1"));
    }
    assert!(factory.readiness().is_ok() && fixed.readiness().is_err());
    logs.has(&["WARN", &closed, "forbidden"]).await;

    allow(&admin, user.name(), &closed).await;
    for (factory, runs) in [&factory, &fixed].into_iter().zip(&runs) {
        assert!(!runs.has("b").await.contains(&"b gone".to_owned()));
        assert_eq!(count(&*factory.controller::<ConfigMap>().cache()).unwrap(), 2);
        factory.ready().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_namespace_and_one_whose_right_is_revoked_are_set_aside() {
    let quick = namespace().await;
    let slow = namespace().await;
    let admin = outsider().await;
    put(&admin, &quick, "a").await;
    put(&admin, &slow, "b").await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let stall = proxy.inject(Match::any().path_contains(&slow), Fault::Stall);
    let list = Namespaces::new();
    list.set([&quick, &slow]).unwrap();
    let bounds =
        Timeouts { startup: Duration::from_millis(300), request: Duration::from_secs(3600), ..timeouts() };
    let factory = scoped(KindOptions::new().namespace_list(&list)).timeouts(bounds);
    let factory = factory.connect(proxy.config()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    let runs = Journal::new();
    note(&*factory.controller::<ConfigMap>(), &runs);
    let _running = start(&factory).await;
    runs.has("a").await;
    factory.catch_up().await.unwrap();
    assert!(matches!(cache.get(&slow, "b"), Err(CacheError::NotFilled { .. })));
    stall.remove();
    runs.has("b").await;

    let refusal =
        proxy.inject(Match::any().path_contains(&slow), Fault::Status { code: 403, retry_after: None });
    factory.catch_up().await.unwrap();
    assert!(matches!(cache.get(&slow, "b"), Err(CacheError::Failing { .. })));
    factory.readiness().unwrap();
    put(&admin, &slow, "c").await;
    refusal.remove();
    assert!(!runs.has("c").await.contains(&"b gone".to_owned()));
    assert_eq!(count(&*cache).unwrap(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_right_to_watch_namespaces_the_factory_says_so() {
    let ns = namespace().await;
    let user = env().await.user("blind", None, Vec::new()).await.unwrap();
    let factory = scoped(tenants_of(&ns)).connect(user.config()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    factory.start().await;
    let says_so = async || factory.readiness().unwrap_err().to_string().contains("cannot list v1 namespaces");
    until("the complaint", says_so).await;
    assert!(count(&*cache).is_err() && cache.get(&ns, "a").is_err());
    let rule = json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list", "watch"]});
    user.grant(vec![from_json(rule)]).await.unwrap();
    factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_follows_the_labels_of_namespaces() {
    let first = namespace().await;
    let second = namespace().await;
    let admin = outsider().await;
    for ns in [&first, &second] {
        let mut labelled = deployment(ns, "web");
        labelled.labels_mut().insert(LABEL.into(), "true".into());
        admin.controller::<Deployment>().create(&labelled).await.unwrap();
    }
    let has_summary = async |ns: &str| admin.controller::<ConfigMap>().get(ns, "web-summary").await.is_ok();
    let selector = format!("{TENANT}={first}");
    let mut program = Program::start(env().await.kubeconfig(), &["summary", "--namespace-labels", &selector]);
    program.stdout.has("ready").await;
    label(&admin, &first, Some(&first)).await;
    until("the first summary", async || has_summary(&first).await).await;
    assert!(!has_summary(&second).await);

    label(&admin, &first, None).await;
    label(&admin, &second, Some(&first)).await;
    until("the second summary", async || has_summary(&second).await).await;
    program.signal("TERM").await;
    assert_eq!(program.exit().await.code(), Some(0));
    assert!(has_summary(&first).await);
    let complaints =
        program.stderr.all().into_iter().filter(|line| line.contains("WARN") || line.contains("ERROR"));
    assert_eq!(complaints.collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn leaving_is_no_deletion_to_event_handlers_and_no_failure_of_a_resolver() {
    let logs = Logs::capture();
    let stays = namespace().await;
    let moves = namespace().await;
    let admin = outsider().await;
    put(&admin, &moves, "a").await;
    let list = Namespaces::new();
    list.set([&stays, &moves]).unwrap();
    let factory =
        scoped(KindOptions::new().namespace_list(&list)).connect(env().await.config()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    let heard = Journal::<String>::new();
    let noting = |word: &'static str| {
        let heard = heard.clone();
        move |map: &ConfigMap| heard.push(format!("{word} {}", map.name_any()))
    };
    enqueue::add_event_handlers(&maps.informer(), noting("add"), |_, _| {}, noting("delete"));
    let mut mirror = maps.informer().events();
    let cache = maps.cache();
    let resolved = Journal::<String>::new();
    let journal = resolved.clone();
    let resolver = move |map: &ConfigMap| {
        journal.push(map.name_any());
        cache.get(&map.namespace().unwrap(), "other")?;
        Ok(Vec::new())
    };
    related::watch("reading", resolver, &maps, &maps);
    let _running = start(&factory).await;
    heard.has("add a").await;
    resolved.has("a").await;

    list.remove(&moves);
    put(&admin, &stays, "marker").await;
    assert_eq!(heard.has("add marker").await, ["add a", "add marker"]);
    resolved.has("marker").await;
    assert_eq!(logs.lines(&["resolver reading", &moves]), [""; 0]);
    assert!(matches!(mirror.next().await, Some(Event::Added(_))));
    assert!(matches!(mirror.next().await, Some(Event::Deleted(_))));
}

/// This is how a webhook waits for the caches that it reads.
#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_is_repeated_once_filled_waits_for_its_own_namespace_alone() {
    let late = namespace().await;
    let never = namespace().await;
    put(&outsider().await, &late, "a").await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let [stall, _] = [&late, &never].map(|ns| proxy.inject(Match::any().path_contains(ns), Fault::Stall));
    let list = Namespaces::new();
    list.set([&late, &never]).unwrap();
    let bounds = Timeouts { request: Duration::from_secs(3600), ..timeouts() };
    let factory = scoped(KindOptions::new().namespace_list(&list)).timeouts(bounds);
    let factory = factory.connect(proxy.config()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    factory.start().await;
    let attempts = Journal::<String>::new();
    let deadline = tokio::time::Instant::now() + Duration::from_secs(120);
    let read = once_filled(deadline, || async {
        let found = cache.get(&late, "a");
        attempts.push(if found.is_ok() { "answered" } else { "failed" }.to_owned());
        found
    });
    let release = async {
        attempts.has("failed").await;
        until("the list", async || stall.hits() > 0).await;
        stall.remove();
    };
    assert!(tokio::join!(read, release).0.unwrap().unwrap().is_some());
    assert_eq!(attempts.all(), ["failed", "answered"]);
}
