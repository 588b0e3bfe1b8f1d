use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{CustomResourceExt, api::WatchEvent};
use remuda_generic::{prelude::*, rest::ErrorKind};
use remuda_testenv::{Fault, FaultProxy, Match, TestEnv};

use super::{Rig, full_lists, next_events, status};
use crate::{
    controllers::{Running, builder, config_map, start, timeouts, until, value_of},
    toys::{Widget, lenient, note_runs, resize, widget},
};

const SECOND: Duration = Duration::from_secs(1);

fn pages_of_two() -> KindOptions {
    KindOptions::new().page_size(2)
}

async fn create_five(rig: &Rig) {
    for name in ["a", "b", "c", "d", "e"] {
        rig.outsider.controller::<Widget>().create(&widget(&rig.ns, name, 1)).await.unwrap();
    }
}

fn gaps(proxy: &FaultProxy, which: &Match) -> Vec<Duration> {
    let times: Vec<Instant> =
        proxy.requests().iter().filter(|request| request.matches(which)).map(|request| request.at).collect();
    times.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_that_was_compacted_away_arrives_with_its_last_state() {
    let env = TestEnv::builder().watch_cache(false).start().await.unwrap();
    env.install_crds([lenient(Widget::crd())]).await.unwrap();
    let (ns, proxy) = (env.namespace().await.unwrap(), FaultProxy::start(env.config()).await.unwrap());
    let factory = builder(&ns).connect(proxy.config()).await.unwrap();
    let (owners, children) = (factory.controller::<ConfigMap>(), factory.controller::<Widget>());
    let mut child = widget(&ns, "child", 7);
    child
        .owner_references_mut()
        .extend(owners.create(&config_map(&ns, "owner", "")).await.unwrap().owner_ref(&()));
    children.create(&child).await.unwrap();
    children.cache().add_indexer("size", |widget| Ok(vec![widget.spec.size.to_string()])).unwrap();
    related::watch_owned(&owners, &children);
    let (causes, mut events) = (crate::controllers::Journal::new(), children.informer().events());
    let journal = causes.clone();
    owners.on_change("note", async move |_, _| {
        journal.push(run::cause().unwrap().to_string());
        Ok(None)
    });
    let _running = start(&factory).await;
    causes.until(|all| !all.is_empty()).await;

    let watch = || Match::watch().path_contains("widgets");
    let reconnect = proxy.hold(watch());
    proxy.inject(watch().times(1), Fault::Cut);
    reconnect.arrived().await.unwrap();
    let outsider = SharedControllerFactory::new(env.client().unwrap());
    outsider.controller::<Widget>().delete(&ns, "child", &DeleteParams::default()).await.unwrap();
    outsider.controller::<ConfigMap>().create(&config_map("default", "later", "")).await.unwrap();
    env.compact().await.unwrap();
    reconnect.release();

    assert_eq!(next_events(&mut events, 2).await, ["+child=7", "-child=7"]);
    assert!(children.cache().get_by_index("size", "7").unwrap().is_empty());
    causes.has(format!("Widget {ns}/child deleted")).await;
    assert_eq!(proxy.count(full_lists().path_contains("widgets")), 2, "it took a relist");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_watch_resumes_without_a_list() {
    let rig = Rig::new().await;
    let runs = note_runs(&rig.factory.controller::<Widget>());
    let _running = start(&rig.factory).await;
    rig.proxy.inject(Match::watch().times(1), Fault::Cut);
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    runs.has("a=1").await;
    until("a second watch", async || rig.proxy.count(Match::watch()) == 2).await;
    assert_eq!(rig.proxy.count(full_lists()), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_connection_ends_a_list_a_watch_and_a_write() {
    let bounds = Timeouts { request: 3 * SECOND, watch: SECOND, ..timeouts() };
    let Rig { ns, proxy, factory, outsider } = Rig::with(|builder| builder.timeouts(bounds)).await;
    let widgets = factory.controller::<Widget>();
    let runs = note_runs(&widgets);
    let list = proxy.inject(Match::list().times(1), Fault::Stall);
    let _running = start(&factory).await;

    let watch = proxy.inject(Match::watch().times(1), Fault::Stall);
    until("the watch to stall", async || watch.hits() == 1).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    runs.has("a=1").await;

    let write = proxy.inject(Match::writes().times(1), Fault::Stall);
    let error = widgets.create(&widget(&ns, "b", 1)).await.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::TimedOut(bound) if *bound == 3 * SECOND), "{error}");
    widgets.create(&widget(&ns, "b", 1)).await.unwrap();
    assert_eq!([list.hits(), write.hits()], [1, 1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_page_or_watch_shows_no_partial_cache_and_no_false_delete() {
    let rig = Rig::with(|builder| builder.kind::<Widget>(pages_of_two())).await;
    create_five(&rig).await;
    let (widgets, next_page) =
        (rig.factory.controller::<Widget>(), || Match::list().query_contains("continue="));
    let (cache, mut events) = (widgets.cache(), widgets.informer().events());
    let expired = rig.proxy.inject(next_page(), status(410));
    let mut next_try = rig.proxy.hold(Match::list());
    let _running = Running::spawn(&rig.factory);
    // Each try's first page is released only once the hold for the next is in place.
    for _ in 0..2 {
        next_try.arrived().await.unwrap();
        next_try = rig.proxy.hold(Match::list());
    }
    next_try.arrived().await.unwrap();
    assert_eq!(expired.hits(), 2);
    assert!(cache.list(None, &Selector::everything()).is_err());
    assert!(gaps(&rig.proxy, &next_page()).iter().all(|gap| *gap >= SECOND / 10));
    expired.remove();
    next_try.release();
    assert_eq!(next_events(&mut events, 5).await, ["+a=1", "+b=1", "+c=1", "+d=1", "+e=1"]);

    let expired = rig.proxy.inject(next_page().times(2), status(410));
    let refused = rig.proxy.inject(Match::watch().times(2), status(410));
    rig.proxy.inject(Match::watch().times(1), Fault::Cut);
    until("the faults to pass", async || {
        assert_eq!(cache.list(None, &Selector::everything()).unwrap().len(), 5);
        expired.hits() == 2 && refused.hits() == 2 && rig.factory.readiness().is_ok()
    })
    .await;
    resize(&rig.outsider, &rig.ns, "e", 2).await;
    assert_eq!(next_events(&mut events, 1).await, ["~e=2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_whose_pages_always_expire_is_made_in_one_piece() {
    let rig = Rig::with(|builder| builder.kind::<Widget>(pages_of_two())).await;
    create_five(&rig).await;
    let widgets = rig.factory.controller::<Widget>();
    let expired = rig.proxy.inject(Match::list().query_contains("continue="), status(410));
    let all = widgets.list(Some(&rig.ns), &ListOptions::default()).await.unwrap();
    assert_eq!(all.iter().map(|widget| widget.name_any()).collect::<String>(), "abcde");
    assert_eq!((expired.hits(), rig.proxy.count(Match::list())), (3, 7));

    let watch = widgets.watch(Some(&rig.ns), &WatchOptions::default()).await.unwrap();
    let names = watch.take(5).map(|event| match event.unwrap() {
        WatchEvent::Added(widget) => widget.name_any(),
        other => panic!("{other:?}"),
    });
    assert_eq!(names.collect::<String>().await, "abcde");

    let mut events = widgets.informer().events();
    let _running = start(&rig.factory).await;
    assert_eq!(next_events(&mut events, 5).await, ["+a=1", "+b=1", "+c=1", "+d=1", "+e=1"]);
    assert_eq!(expired.hits(), 9);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relist_delivers_exactly_the_differences() {
    let rig = Rig::with(|builder| builder.kind::<Widget>(pages_of_two().workers(1))).await;
    create_five(&rig).await;
    let (runs, others) =
        (note_runs(&rig.factory.controller::<Widget>()), rig.outsider.controller::<Widget>());
    let _running = start(&rig.factory).await;
    runs.until(|all| all.len() == 5).await;
    runs.take();

    rig.while_disconnected(async {}).await;
    rig.while_disconnected(async {
        resize(&rig.outsider, &rig.ns, "b", 2).await;
        others.create(&widget(&rig.ns, "f", 1)).await.unwrap();
        others.delete(&rig.ns, "d", &DeleteParams::default()).await.unwrap();
    })
    .await;
    others.create(&widget(&rig.ns, "marker", 1)).await.unwrap();
    assert_eq!(runs.has("marker=1").await, ["b=2", "f=1", "d gone", "marker=1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_is_obeyed() {
    let Rig { ns, proxy, factory, .. } = Rig::new().await;
    let (widgets, busy) =
        (factory.controller::<Widget>(), || Fault::Status { code: 429, retry_after: Some(3 * SECOND) });
    let cache = widgets.cache();
    let kinds = || [Match::list(), Match::writes()];
    kinds().into_iter().for_each(|requests| drop(proxy.inject(requests.times(1), busy())));
    let new = widget(&ns, "a", 1);
    let (_running, created) = tokio::join!(start(&factory), widgets.create(&new));
    assert_eq!(cache.get(&ns, "a").unwrap().as_deref(), Some(&created.unwrap()));
    for requests in kinds() {
        assert!(matches!(gaps(&proxy, &requests)[..], [gap] if gap >= 3 * SECOND));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_outlives_an_outage_and_follows_a_restored_server() {
    let env = TestEnv::start().await.unwrap();
    let (ns, proxy) = (env.namespace().await.unwrap(), FaultProxy::start(env.config()).await.unwrap());
    let factory = builder(&ns)
        .timeouts(Timeouts { reconnect: 2 * SECOND, ..timeouts() })
        .connect(proxy.config())
        .await
        .unwrap();
    let others = SharedControllerFactory::new(env.client().unwrap()).controller::<ConfigMap>();
    let (config_maps, lists) = (factory.controller::<ConfigMap>(), Match::list());
    let cache = config_maps.cache();
    let shows = |expected: &[&str]| {
        let all = cache.list(None, &Selector::everything()).unwrap();
        all.iter()
            .map(|found| format!("{}={}", found.name_any(), value_of(found)))
            .eq(expected.iter().copied())
    };
    config_maps.create(&config_map(&ns, "a", "old")).await.unwrap();
    let _running = start(&factory).await;
    let backup = env.snapshot().await.unwrap();

    env.stop_apiserver().await.unwrap();
    until("four tries", async || proxy.count(Match::list()) >= 5).await;
    assert!(shows(&["a=old"]) && factory.readiness().is_err());
    let waits = gaps(&proxy, &lists);
    assert!(waits[1] >= SECOND * 2 / 5 && waits[3] >= SECOND, "{waits:?}");
    env.start_apiserver().await.unwrap();
    others.create(&config_map(&ns, "b", "new")).await.unwrap();
    config_maps.update(&config_map(&ns, "a", "new")).await.unwrap();
    until("the recovery", async || shows(&["a=new", "b=new"])).await;

    env.restore(&backup).await.unwrap();
    until("the older state", async || shows(&["a=old"])).await;
    others.create(&config_map(&ns, "c", "newer")).await.unwrap();
    until("new changes", async || shows(&["a=old", "c=newer"])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_that_shows_only_as_a_silent_watch_is_noticed() {
    let env = TestEnv::start().await.unwrap();
    let (ns, proxy) = (env.namespace().await.unwrap(), FaultProxy::start(env.config()).await.unwrap());
    let factory = builder(&ns).timeouts(Timeouts { watch: 2 * SECOND, request: 120 * SECOND, ..timeouts() });
    let factory = factory.connect(proxy.config()).await.unwrap();
    let (config_maps, backup) = (factory.controller::<ConfigMap>(), env.snapshot().await.unwrap());
    for number in 0..200 {
        config_maps.create(&config_map(&ns, &format!("c{number}"), "")).await.unwrap();
    }
    let cache = config_maps.cache();
    let _running = start(&factory).await;
    // The next watch waits out the restore at the proxy, so the controller sees no connection fail.
    let hold = proxy.hold(Match::watch());
    hold.arrived().await.unwrap();
    env.restore(&backup).await.unwrap();
    hold.release();
    until("the older state", async || cache.list(None, &Selector::everything()).unwrap().is_empty()).await;
}
