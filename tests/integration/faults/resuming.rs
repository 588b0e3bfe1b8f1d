//! A watch that fails costs no list, and a restored server is noticed all the same.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_testenv::{Fault, FaultProxy, Match, ProxiedRequest, TestEnv};

use super::{Rig, full_lists, next_events, status};
use crate::{
    controllers::{Running, builder, config_map, start, timeouts, until, value_of},
    toys::{Widget, resize, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_first_list_is_kept_while_its_watch_is_refused() {
    for code in [429, 403] {
        let rig = Rig::new().await;
        let others = rig.outsider.controller::<Widget>();
        others.create(&widget(&rig.ns, "a", 1)).await.unwrap();
        let mut events = rig.factory.controller::<Widget>().informer().events();
        let refused = rig.proxy.inject(Match::watch(), status(code));
        let _running = Running::spawn(&rig.factory);
        until("more than one round", async || refused.hits() > 6).await;
        assert!(rig.factory.readiness().unwrap_err().to_string().contains("cannot watch"));
        resize(&rig.outsider, &rig.ns, "a", 2).await;
        refused.remove();
        assert_eq!(next_events(&mut events, 2).await, ["+a=1", "~a=2"]);
        assert_eq!(rig.proxy.count(Match::list()), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kept_list_is_not_served_to_a_leader_that_has_caught_up() {
    let rig = Rig::new().await;
    let mut events = rig.factory.controller::<Widget>().informer().events();
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    let refused = rig.proxy.inject(Match::watch(), status(403));
    rig.factory.start().await;
    until("a second try", async || refused.hits() > 1).await;
    resize(&rig.outsider, &rig.ns, "a", 2).await;
    rig.factory.catch_up().await.unwrap();
    refused.remove();
    assert_eq!(next_events(&mut events, 1).await, ["+a=2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_costs_only_reads_of_one_object() {
    let rig = Rig::new().await;
    let widgets = rig.factory.controller::<Widget>();
    let others = rig.outsider.controller::<Widget>();
    for name in ["a", "b", "c", "d"] {
        others.create(&widget(&rig.ns, name, 1)).await.unwrap();
    }
    let mut events = widgets.informer().events();
    let _running = start(&rig.factory).await;
    next_events(&mut events, 4).await;

    // The last change before each outage is in turn one that is superseded, one whose object goes, and a delete.
    for (fault, name, size) in [
        (Fault::Cut, "d", Some(2)),
        (status(502), "d", None),
        (status(503), "a", Some(2)),
        (Fault::Cut, "b", None),
        (Fault::Cut, "c", Some(2)),
    ] {
        let down = rig.proxy.inject(Match::any(), fault);
        rig.proxy.inject(Match::watch().times(usize::from(fault != Fault::Cut)), Fault::Cut);
        until("the outage to show", async || down.hits() > 3 && rig.factory.readiness().is_err()).await;
        match size {
            Some(size) => resize(&rig.outsider, &rig.ns, name, size).await,
            None => others.delete(&rig.ns, name, &DeleteParams::default()).await.unwrap(),
        }
        down.remove();
        let sign = if size.is_some() { '~' } else { '-' };
        assert!(next_events(&mut events, 1).await[0].starts_with(&format!("{sign}{name}=")));
        rig.factory.readiness().unwrap();
    }
    assert_eq!(rig.proxy.count(full_lists()), 1);
    assert_eq!(rig.proxy.count(Match::list()), 1 + rig.proxy.count(Match::list().query_contains("limit=1")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_watch_resumes_without_a_list() {
    let bounds = Timeouts { silence: Duration::from_secs(10), ..timeouts() };
    let rig = Rig::with(|builder| builder.timeouts(bounds)).await;
    let mut events = rig.factory.controller::<Widget>().informer().events();
    let _running = start(&rig.factory).await;
    let stalled = rig.proxy.inject(Match::watch().times(1), Fault::Stall);
    until("the watch to stall", async || stalled.hits() == 1).await;
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    assert_eq!(next_events(&mut events, 1).await, ["+a=1"]);
    assert_eq!(rig.proxy.count(full_lists()), 1);
    rig.factory.readiness().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_path_that_passes_no_event_leads_to_a_list() {
    let bounds = Timeouts { silence: Duration::from_secs(2), ..timeouts() };
    let rig = Rig::with(|builder| builder.timeouts(bounds)).await;
    let mut events = rig.factory.controller::<Widget>().informer().events();
    rig.proxy.inject(Match::watch(), Fault::DelayEvents(Duration::from_secs(3600)));
    let _running = start(&rig.factory).await;
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    assert_eq!(next_events(&mut events, 1).await, ["+a=1"]);
    assert!(rig.proxy.count(full_lists()) > 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_that_keeps_failing_for_no_known_reason_leads_to_a_list() {
    let rig = Rig::new().await;
    let cache = rig.factory.controller::<Widget>().cache();
    let _running = start(&rig.factory).await;
    let broken = rig.proxy.inject(Match::watch(), status(500));
    rig.proxy.inject(Match::watch().times(1), Fault::Cut);
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    until("a list to bring it", async || cache.get(&rig.ns, "a").unwrap().is_some()).await;
    assert!(broken.hits() >= 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_of_a_server_whose_versions_have_no_order_leads_to_a_list() {
    let rig = Rig::new().await;
    rig.proxy.opaque_versions();
    let _cache = rig.factory.controller::<Widget>().cache();
    let _running = start(&rig.factory).await;
    let down = rig.proxy.inject(Match::any(), Fault::Cut);
    until("a second list", async || rig.proxy.count(full_lists()) > 1).await;
    down.remove();
    rig.factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();
}

/// Each case is a factory with a namespace of its own, which holds `a=old` and `b=old` at the backup.
#[tokio::test(flavor = "multi_thread")]
async fn a_restore_is_noticed_although_the_server_has_passed_our_version_again() {
    let env = TestEnv::start().await.unwrap();
    let others = SharedControllerFactory::new(env.client().unwrap()).controller::<ConfigMap>();
    let proxy = FaultProxy::start(env.config()).await.unwrap();
    let mut cases = Vec::new();
    for case in ["update", "create", "delete", "filtered delete", "own update", "own delete", "new create"] {
        let ns = env.namespace().await.unwrap();
        for name in ["a", "b"] {
            others.create(&config_map(&ns, name, "old")).await.unwrap();
        }
        let selector = if case == "filtered delete" { "!hidden" } else { "" };
        let factory = builder(&ns).kind::<ConfigMap>(KindOptions::new().labels(selector.parse().unwrap()));
        cases.push((case, ns, factory.connect(proxy.config()).await.unwrap()));
    }
    let shown = |factory: &SharedControllerFactory| {
        let all = factory.controller::<ConfigMap>().cache().list(None, &Selector::everything()).unwrap();
        all.iter().map(|found| format!("{}={} ", found.name_any(), value_of(found))).collect::<String>()
    };
    let advance = async |prefix: &str, count: usize| {
        for number in 0..count {
            others.create(&config_map("default", &format!("{prefix}{number}"), "")).await.unwrap();
        }
    };
    let backup = env.snapshot().await.unwrap();
    // So that each factory's version is beyond those that the restored server uses up as it starts.
    advance("before", 100).await;

    let mut running = Vec::new();
    for (case, ns, factory) in &cases {
        let ours = factory.controller::<ConfigMap>();
        let _cache = ours.cache();
        running.push(start(factory).await);
        if case.starts_with("own") {
            proxy.inject(Match::watch().path_contains(ns), Fault::DelayEvents(Duration::from_secs(600)));
        }
        let writer = if case.starts_with("own") { &ours } else { &others };
        match case.rsplit(' ').next().unwrap() {
            _ if *case == "new create" => continue,
            "update" => drop(writer.update(&config_map(ns, "a", "lost")).await.unwrap()),
            "create" => drop(writer.create(&config_map(ns, "c", "lost")).await.unwrap()),
            _ => writer.delete(ns, "a", &DeleteParams::default()).await.unwrap(),
        }
        until("the change to show", async || shown(factory) != "a=old b=old ").await;
    }

    let down = proxy.inject(Match::any(), Fault::Cut);
    env.restore(&backup).await.unwrap();
    for (case, ns, _) in &cases {
        if *case == "new create" {
            others.create(&config_map(ns, "c", "new")).await.unwrap();
        }
    }
    advance("after", 200).await;
    // Now the present state of this object says nothing, and only its past does.
    others.update(&config_map(&cases[0].1, "a", "new")).await.unwrap();
    let during_outage = proxy.requests().len();
    down.remove();
    proxy.clear();

    for (case, ns, factory) in &cases {
        let expected = match *case {
            "update" => "a=new b=old ",
            "new create" => "a=old b=old c=new ",
            _ => "a=old b=old ",
        };
        let lists = || proxy.count(full_lists().path_contains(ns));
        until(case, async || shown(factory) == expected && lists() == 2).await;
        let is_costly = |request: &&ProxiedRequest| {
            request.matches(&Match::watch().path_contains(ns))
                || request.matches(&full_lists().path_contains(ns))
        };
        let requests = proxy.requests();
        let first = requests[during_outage..].iter().find(is_costly).unwrap();
        assert!(first.matches(&full_lists()), "{case}: the check, and no expired watch, led to the list");
    }
}
