use std::{
    sync::{Arc, Barrier},
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::api::{apps::v1::ControllerRevision, coordination::v1::Lease, core::v1::ConfigMap};
use remuda_generic::{
    CacheError, Event, Informer, Registration, SharedInformerFactory, informers, prelude::*,
};
use remuda_testenv::{Fault, FaultProxy, Match, TestEnv};
use serde_json::json;

use super::{PATIENCE, factory_on, quiet_env};
use crate::{
    controllers::{
        Journal, builder, config_map, factory, from_json, merge, namespace, outsider, start, until, value_of,
    },
    support::env,
};

fn describe(event: &Event<ConfigMap>) -> String {
    let name = event.object().name_any();
    match event {
        Event::Added(object) => format!("add {name}={}", value_of(object)),
        Event::Updated { old, new } => format!("update {name}={}>{}", value_of(old), value_of(new)),
        Event::Deleted(object) => format!("delete {name}={}", value_of(object)),
    }
}

fn journal_of(informer: &Informer<ConfigMap>) -> (Journal<String>, Registration) {
    let seen = Journal::new();
    let journal = seen.clone();
    (seen, informer.add_event_handler(async move |event| journal.push(describe(&event))))
}

async fn started(informers: &SharedInformerFactory) {
    informers.start().await;
    informers.wait_for_cache_sync(PATIENCE).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_and_streams_see_what_is_cached_and_then_each_change() {
    let namespace = namespace().await;
    let (informers, user) =
        (factory(&namespace).await.informers(), outsider().await.controller::<ConfigMap>());
    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    let informer = informers.for_kind::<ConfigMap>().informer();
    let (early, _) = journal_of(&informer);
    started(&informers).await;
    let ((late, _), (gone, registration), stream) =
        (journal_of(&informer), journal_of(&informer), informer.events());
    gone.has("add a=1").await;
    registration.unregister();

    user.update(&config_map(&namespace, "a", "2")).await.unwrap();
    user.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    let expected = ["add a=1", "update a=1>2", "delete a=2"];
    assert_eq!([early.has(expected[2]).await, late.has(expected[2]).await], [expected; 2]);
    assert_eq!(gone.all(), expected[..1]);
    informers.shut_down();
    assert_eq!(stream.map(|event| describe(&event)).collect::<Vec<_>>().await, expected);
}

#[tokio::test(flavor = "current_thread")]
async fn a_handler_that_blocks_its_thread_or_panics_holds_up_no_other() {
    let namespace = namespace().await;
    let (informers, user) =
        (factory(&namespace).await.informers(), outsider().await.controller::<ConfigMap>());
    let (informer, gate) = (informers.for_kind::<ConfigMap>().informer(), Arc::new(Barrier::new(2)));
    let (slow, quick) = (Journal::<String>::new(), journal_of(&informer).0);
    let (journal, held) = (slow.clone(), gate.clone());
    informer.add_event_handler(async move |event| {
        journal.push(describe(&event));
        if event.object().name_any() == "a" {
            held.wait();
            panic!("on purpose");
        }
        // The runtime's timers work here too.
        tokio::time::sleep(Duration::from_millis(1)).await;
        journal.push("done".into());
    });
    started(&informers).await;

    user.create(&config_map(&namespace, "a", "1")).await.unwrap();
    slow.has("add a=1").await;
    user.create(&config_map(&namespace, "b", "1")).await.unwrap();
    quick.has("add b=1").await;
    assert_eq!(slow.all(), ["add a=1"]);
    gate.wait();
    assert_eq!(slow.has("done").await, ["add a=1", "add b=1", "done"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn stopping_or_unregistering_drops_a_handler() {
    let informers = factory(&namespace().await).await.informers();
    let (informer, captured) = (informers.for_kind::<ConfigMap>().informer(), Arc::new(()));
    let registrations = [captured.clone(), captured.clone()]
        .map(|held| informer.add_event_handler(async move |_| drop(held)));
    started(&informers).await;
    registrations[0].unregister();
    until("the unregistered one to go", async || Arc::strong_count(&captured) == 2).await;
    drop(informers);
    until("the other to go", async || Arc::strong_count(&captured) == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_falls_behind_gets_a_bounded_backlog_and_the_true_end() {
    let namespace = namespace().await;
    let options = KindOptions::new().namespace(&namespace).resync(Duration::from_millis(100));
    let informers = builder(&namespace).defaults(options).build(env().await.client().unwrap()).informers();
    let user = outsider().await.controller::<ConfigMap>();
    for number in 0..100 {
        user.create(&config_map(&namespace, &format!("c{number}"), "1")).await.unwrap();
    }
    let informer = informers.for_kind::<ConfigMap>().informer();
    let (idle, mut keeping_up) = (informer.events(), informer.events());
    started(&informers).await;
    let resyncs = (&mut keeping_up)
        .take(2000)
        .filter(|event| std::future::ready(matches!(event, Event::Updated { old, new } if old == new)));
    assert_eq!(resyncs.count().await, 1900);
    user.update(&config_map(&namespace, "c0", "2")).await.unwrap();
    while value_of(keeping_up.next().await.unwrap().object()) != "2" {}

    informers.shut_down();
    let backlog: Vec<_> = idle.map(|event| describe(&event)).collect().await;
    assert!(backlog.len() <= 1024 + 100, "{}", backlog.len());
    assert_eq!(backlog.iter().rfind(|event| event.contains(" c0=")).unwrap(), "update c0=1>2");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_accessor_watches_nothing_until_it_is_used_and_a_late_kind_starts_by_itself() {
    let proxy = FaultProxy::start(quiet_env().await.config()).await.unwrap();
    let informers = SharedInformerFactory::new(proxy.config().try_into().unwrap(), None);
    let (_pods, roles, namespaces) =
        (informers.pods(), informers.cluster_roles(), informers.namespaces().lister());
    assert!(matches!(namespaces.get("default"), Err(CacheError::NotFilled { started: false, .. })));
    started(&informers).await;
    assert!(namespaces.get("default").unwrap().is_some());
    assert_eq!(proxy.count(Match::list()), 1);

    roles.informer().wait_for_sync(PATIENCE).await.unwrap();
    assert!(roles.informer().has_synced() && roles.lister().get("cluster-admin").unwrap().is_some());
    assert_eq!(proxy.count(Match::list()), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_for_a_sync_ends_with_the_reason() {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    proxy.inject(Match::list(), Fault::Stall);
    let informers = SharedInformerFactory::new(proxy.config().try_into().unwrap(), None);
    let jobs = informers.jobs().informer();
    informers.start().await;
    let error = informers.wait_for_cache_sync(Duration::from_millis(50)).await.unwrap_err().to_string();
    assert!(error.contains("batch/v1 jobs is not filled") && !jobs.has_synced(), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn each_named_accessor_and_standalone_informer_lists_its_kind() {
    let client = quiet_env().await.client().unwrap();
    let factory = SharedInformerFactory::new(client.clone(), None);
    macro_rules! check {
        ($($accessor:ident $($standalone:ident)?,)+) => {$(
            let plural = stringify!($accessor).replace('_', "");
            assert_eq!(factory.$accessor().informer().resource_type().api().plural, plural);
            $(
                let own = informers::$standalone(client.clone(), Duration::ZERO);
                own.start().await;
                own.wait_for_sync(PATIENCE).await.unwrap();
                assert_eq!(own.resource_type().api().plural, plural);
            )?
        )+};
    }
    check! {
        cluster_role_bindings, cluster_roles, daemon_sets, deployments, jobs new_job_informer,
        limit_ranges new_limit_range_informer, namespaces new_namespace_informer, nodes new_node_informer,
        persistent_volume_claims new_pvc_informer, persistent_volumes new_pv_informer, pods new_pod_informer,
        replica_sets, replication_controllers new_replication_controller_informer, role_bindings, roles,
        service_accounts new_service_account_informer, storage_classes,
    }
    started(&factory).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standalone_informer_has_a_namespace_index_and_stops_when_told() {
    let (env, in_use) = (quiet_env().await, Journal::new());
    let namespace = env.namespace().await.unwrap();
    let lease: Lease = from_json(json!({"metadata": {"namespace": namespace, "name": "a"}}));
    factory_on(env).controller::<Lease>().create(&lease).await.unwrap();
    let informer = informers::StandaloneInformer::<Lease>::new(env.client().unwrap(), None);
    informer
        .run(async {
            informer.wait_for_sync(PATIENCE).await.unwrap();
            let found = informer.lister().get_by_index("namespace", &namespace).unwrap();
            found.iter().for_each(|lease| in_use.push(Key::of(&**lease)));
        })
        .await;
    assert_eq!(in_use.all(), [Key::of(&lease)]);
    assert!(matches!(informer.lister().get(&namespace, "a"), Err(CacheError::Stopped(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn for_resource_finds_custom_and_cluster_scoped_kinds_and_names_a_missing_one() {
    let env = quiet_env().await;
    let (informers, namespace) = (factory_on(env).informers(), env.namespace().await.unwrap());
    let config = json!({"metadata": {"namespace": namespace, "name": "a"}, "spec": {"ntpConfigs": {"ntpServers": "s"}}});
    factory_on(env)
        .controller::<remuda_node_harvesterhci_v1beta1::NodeConfig>()
        .create(&from_json(config))
        .await
        .unwrap();
    let configs = informers.for_resource("node.harvesterhci.io", "nodeconfigs").await.unwrap().lister();
    let namespaces = informers.for_resource("", "namespaces").await.unwrap().informer();
    started(&informers).await;

    assert_eq!(configs.get(&namespace, "a").unwrap().unwrap().data["spec"]["ntpConfigs"]["ntpServers"], "s");
    assert!(
        informers
            .for_resource_type(namespaces.resource_type())
            .lister()
            .get("", &namespace)
            .unwrap()
            .is_some()
    );
    let error = informers.for_resource("apps", "unicorns").await.unwrap_err();
    assert!(error.is_not_served() && error.to_string().contains("unicorns"), "{error}");
}

/// The server's count of open watches of a resource, and of the lists of it that it has answered.
async fn watches_and_lists(env: &TestEnv, plural: &str) -> [u32; 2] {
    let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
    let (metrics, resource) =
        (env.client().unwrap().request_text(request).await.unwrap(), format!("resource=\"{plural}\""));
    [("apiserver_longrunning_requests{", "verb=\"WATCH\""), ("apiserver_request_total{", "verb=\"LIST\"")]
        .map(|(name, verb)| {
            let samples = metrics
                .lines()
                .filter(|line| line.starts_with(name) && line.contains(&resource) && line.contains(verb));
            samples.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum()
        })
}

#[tokio::test(flavor = "multi_thread")]
async fn two_controllers_an_informer_and_for_resource_make_one_watch() {
    // No group crate has this kind, so no other test uses it on this server.
    let (env, plural) = (quiet_env().await, "controllerrevisions");
    let (factory, namespace, seen) = (factory_on(env), env.namespace().await.unwrap(), Journal::new());
    let [watches, lists] = watches_and_lists(env, plural).await;
    let untyped = factory.informers().for_resource("apps", plural).await.unwrap();
    for reader in ["first", "second"] {
        let journal = seen.clone();
        factory.controller::<ControllerRevision>().on_change(reader, async move |_, _| {
            journal.push(reader);
            Ok(None)
        });
    }
    let (typed_journal, untyped_journal) = (seen.clone(), seen.clone());
    let typed = factory.informers().for_kind::<ControllerRevision>();
    typed.informer().add_event_handler(async move |_| typed_journal.push("typed"));
    untyped.informer().add_event_handler(async move |_| untyped_journal.push("untyped"));
    let running = start(&factory).await;

    let user = factory_on(env).controller::<ControllerRevision>();
    let revision = json!({"metadata": {"namespace": namespace, "name": "a"}, "revision": 1, "data": {}});
    user.create(&from_json(revision)).await.unwrap();
    seen.until(|all| ["first", "second", "typed", "untyped"].iter().all(|reader| all.contains(reader))).await;
    let label = merge(json!({"metadata": {"labels": {"a": "b"}}}));
    let saved = factory
        .controller::<ControllerRevision>()
        .patch(&namespace, "a", &label, &PatchParams::default())
        .await;
    assert_eq!(untyped.lister().get(&namespace, "a").unwrap().unwrap().labels(), saved.unwrap().labels());
    // The server ends a watch now and then, and for a moment there is none.
    let counts = crate::support::eventually("a watch", async || {
        Some(watches_and_lists(env, plural).await).filter(|counts| counts[0] > watches)
    });
    assert_eq!(counts.await, [watches + 1, lists + 1]);

    running.stop().await.unwrap();
    until("the watch to close", async || watches_and_lists(env, plural).await[0] == watches).await;
}
