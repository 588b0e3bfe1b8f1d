//! Elections within one process, against Leases that the test edits.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::PolicyRule};
use kube::Api;
use remuda_generic::{__private::Leadership, RateLimit, RunError, prelude::*};
use remuda_operator::{Error, Loss, Operator};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Arena, BRISK, GLACIAL, Operating, answers, block_on_another_thread};
use crate::{
    controllers::{Journal, builder, factory, from_json, merge, timeouts, until, value_of},
    support::env,
};

/// Competes with a handler that notes each ConfigMap's value.
fn compete(
    factory: &SharedControllerFactory,
    arena: &Arena,
    timings: [u64; 3],
) -> (Operating, Journal<String>) {
    let seen = Journal::new();
    let journal = seen.clone();
    factory.controller::<ConfigMap>().on_change("note", async move |_, found| {
        found.inspect(|found| journal.push(value_of(found)));
        Ok(None)
    });
    (Operating::spawn(Operator::new(factory).leader_election(arena.election(timings))), seen)
}

async fn proxied(arena: &Arena) -> (FaultProxy, SharedControllerFactory) {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&arena.namespace).connect(proxy.config()).await.unwrap();
    (proxy, factory)
}

fn lease_reads() -> Match {
    Match::method(Method::GET).path_contains("/leases/lock")
}

fn rules(lease_verbs: &[&str]) -> Vec<PolicyRule> {
    from_json(json!([
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "resourceNames": ["lock"], "verbs": lease_verbs},
    ]))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lease_is_written_and_released_as_client_go_does() {
    let arena = Arena::new().await;
    arena.add("a").await;
    let (leader, seen) = compete(&factory(&arena.namespace).await, &arena, BRISK);
    seen.has("old").await;
    let won = arena.record().await;
    let host = gethostname::gethostname().into_string().unwrap();
    assert!(won.holder_identity.as_ref().unwrap().starts_with(&format!("{host}_")));
    assert_eq!((won.lease_duration_seconds, won.lease_transitions), (Some(8), Some(0)));
    arena.renewals(2).await;
    assert_eq!(arena.record().await.acquire_time, won.acquire_time);

    leader.stop().await.unwrap();
    let freed = arena.record().await;
    assert_eq!((freed.holder_identity.as_deref(), freed.lease_duration_seconds), (Some(""), Some(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rivals_lease_lasts_for_its_own_duration_by_our_clock() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.give_to_rival(2).await;
    let began = Instant::now();
    let (leader, seen) = compete(&factory(&arena.namespace).await, &arena, GLACIAL);
    seen.has("old").await;
    assert!(began.elapsed() >= Duration::from_secs(2));
    let lease = arena.leases.get("lock").await.unwrap();
    assert_eq!((&*lease.labels()["team"], lease.spec.clone().unwrap().lease_transitions), ("shop", Some(8)));
    leader.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_that_stops_leaves_the_lease_alone() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.give_to_rival(600).await;
    let (proxy, factory) = proxied(&arena).await;
    let (standby, seen) = compete(&factory, &arena, BRISK);
    factory.ready().await.unwrap();
    until("a few looks", async || proxy.count(lease_reads()) > 3).await;
    standby.stop().await.unwrap();
    assert_eq!((proxy.count(Match::writes()), seen.all()), (0, Vec::new()));
}

#[tokio::test(flavor = "current_thread")]
async fn renewals_pass_the_rate_limit_a_blocked_runtime_and_a_drain() {
    let (arena, config) = (Arena::new().await, env().await.config());
    arena.add("a").await;
    // The list and the watch take both tokens.
    let limit = RateLimit::every(Duration::from_secs(3600), NonZeroU32::new(2).unwrap());
    let factory = builder(&arena.namespace).rate_limit(limit).connect(config.clone()).await.unwrap();
    let (steps, finish, namespace) =
        (Journal::<&str>::new(), CancellationToken::new(), arena.namespace.clone());
    let (journal, finished) = (steps.clone(), finish.clone());
    factory.controller::<ConfigMap>().on_change("block", async move |_, _| {
        block_on_another_thread(async || {
            let client = kube::Client::try_from(config).unwrap();
            let leases = Api::namespaced(client.clone(), &namespace);
            Arena { leases, config_maps: Api::all(client), namespace }.renewals(3).await;
        });
        journal.push("renewed while blocked");
        finished.cancelled().await;
        Ok(None)
    });
    let leader = Operating::spawn(Operator::new(&factory).leader_election(arena.election(BRISK)));
    steps.has("renewed while blocked").await;

    leader.shutdown.cancel();
    arena.renewals(3).await;
    assert_ne!(arena.holder().await, "");
    finish.cancel();
    leader.ended().await.unwrap();
    assert_eq!(arena.holder().await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_lease_is_not_released_when_a_handler_had_to_be_cancelled() {
    for abort in [false, true] {
        let arena = Arena::new().await;
        arena.add("a").await;
        let hasty = Timeouts { shutdown: Duration::from_millis(50), ..timeouts() };
        let factory = builder(&arena.namespace).timeouts(hasty).connect(env().await.config()).await.unwrap();
        let started = Journal::<()>::new();
        let journal = started.clone();
        factory.controller::<ConfigMap>().on_change("hang", async move |_, _| {
            journal.push(());
            std::future::pending().await
        });
        let leader = Operating::spawn(Operator::new(&factory).leader_election(arena.election(GLACIAL)));
        started.has(()).await;
        if abort {
            factory.abort();
            leader.ended().await.unwrap();
        } else {
            assert!(matches!(leader.stop().await, Err(Error::Run(RunError::GraceExceeded { .. }))));
        }
        assert_ne!(arena.holder().await, "");
    }
}

/// On two threads, both keys may rightly pass the fence before either handler closes it.
#[tokio::test(flavor = "current_thread")]
async fn a_fence_stops_the_chain_even_between_handlers_that_never_wait() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.add("b").await;
    let (factory, open, ran) =
        (factory(&arena.namespace).await, Arc::new(AtomicBool::new(true)), Journal::new());
    for name in ["first", "second"] {
        let (open, ran) = (open.clone(), ran.clone());
        factory.controller::<ConfigMap>().on_change(name, async move |_, _| {
            open.store(false, Ordering::SeqCst);
            ran.push(name);
            Ok(None)
        });
    }
    factory.fence(move || open.load(Ordering::SeqCst)).unwrap();
    factory.run(std::future::pending()).await.unwrap();
    assert_eq!((ran.all(), factory.is_drained()), (vec!["first"], false));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_leader_sees_the_last_writes_though_its_watch_lags() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.give_to_rival(600).await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let hasty = Timeouts { request: Duration::from_secs(10), ..timeouts() };
    let factory = builder(&arena.namespace).timeouts(hasty).connect(proxy.config()).await.unwrap();
    let (standby, seen) = compete(&factory, &arena, GLACIAL);
    factory.ready().await.unwrap();

    // No new watch helps, which leaves a list.
    proxy.inject(Match::watch().path_contains("/configmaps"), Fault::DelayEvents(Duration::from_secs(600)));
    let change = merge(json!({"data": {"value": "new"}}));
    arena.config_maps.patch("a", &PatchParams::default(), &change).await.unwrap();
    arena.edit(json!({"holderIdentity": ""})).await;
    assert_eq!(seen.has("new").await[0], "new");
    standby.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_leader_that_cannot_refresh_its_cache_gives_the_lease_back() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.give_to_rival(600).await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let hasty = Timeouts { request: Duration::from_secs(5), ..timeouts() };
    let factory = builder(&arena.namespace).timeouts(hasty).connect(proxy.config()).await.unwrap();
    let (standby, seen) = compete(&factory, &arena, GLACIAL);
    factory.ready().await.unwrap();

    proxy.inject(Match::list(), Fault::Status { code: 500, retry_after: None });
    arena.edit(json!({"holderIdentity": ""})).await;
    let error = standby.ended().await.unwrap_err();
    assert!(matches!(error, Error::StaleCaches(_)) && error.to_string().contains("configmaps"), "{error}");
    let record = arena.record().await;
    assert_eq!((record.holder_identity.as_deref(), record.lease_transitions), (Some(""), Some(8)));
    assert!(seen.all().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_stops_at_once_when_its_lease_is_taken_or_cleared() {
    for holder in ["rival", ""] {
        let arena = Arena::new().await;
        arena.add("a").await;
        let (leader, seen) = compete(&factory(&arena.namespace).await, &arena, GLACIAL);
        seen.has("old").await;
        arena.edit(json!({"holderIdentity": holder})).await;
        match leader.ended().await {
            Err(Error::LeadershipLost { loss: Loss::TakenBy(other), .. }) => assert_eq!(other, holder),
            Err(Error::LeadershipLost { loss: Loss::Cleared, .. }) => assert_eq!("", holder),
            other => panic!("{other:?}"),
        }
        assert_eq!(arena.holder().await, holder);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_lease_is_created_again_by_its_holder_and_waited_out_by_a_standby() {
    let arena = Arena::new().await;
    arena.add("a").await;
    arena.give_to_rival(5).await;
    let (proxy, factory) = proxied(&arena).await;
    let (leader, seen) = compete(&factory, &arena, GLACIAL);
    until("its first look", async || proxy.count(Match::watch().path_contains("/leases")) > 0).await;
    let deleted = Instant::now();
    arena.leases.delete("lock", &DeleteParams::default()).await.unwrap();
    seen.has("old").await;
    assert!(deleted.elapsed() >= Duration::from_secs(5));

    let holder = arena.holder().await;
    arena.leases.delete("lock", &DeleteParams::default()).await.unwrap();
    assert_eq!(arena.holder().await, holder);
    leader.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn creating_the_lease_does_not_overwrite_one_that_a_rival_just_created() {
    let arena = Arena::new().await;
    arena.add("a").await;
    let (proxy, factory) = proxied(&arena).await;
    let claim = proxy.hold(Match::writes());
    let (standby, seen) = compete(&factory, &arena, GLACIAL);
    claim.arrived().await.unwrap();
    arena.give_to_rival(600).await;
    claim.release();
    until("another look", async || proxy.count(lease_reads()) > 1).await;
    standby.stop().await.unwrap();
    assert_eq!((&*arena.holder().await, seen.all()), ("rival", Vec::new()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_claim_or_renewal_that_succeeds_behind_an_error_keeps_the_lease() {
    let arena = Arena::new().await;
    arena.add("a").await;
    let (proxy, factory) = proxied(&arena).await;
    let lie = || proxy.inject(Match::writes().times(1), Fault::StatusAfterForwarding { code: 504 });
    lie();
    let (leader, seen) = compete(&factory, &arena, BRISK);
    seen.has("old").await;
    let second = lie();
    arena.renewals(4).await;
    assert_eq!((second.hits(), arena.record().await.lease_transitions), (1, Some(0)));
    leader.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn permissions_on_the_one_lease_are_enough_and_watch_is_optional() {
    let with_watch = (&["get", "create", "update", "watch"][..], GLACIAL);
    for (verbs, timings) in [with_watch, (&["get", "create", "update"], BRISK)] {
        let arena = Arena::new().await;
        arena.add("a").await;
        let user = env().await.user("replica", Some(&arena.namespace), rules(verbs)).await.unwrap();
        let connect = async || builder(&arena.namespace).connect(user.config()).await.unwrap();
        let (leader, led) = compete(&connect().await, &arena, timings);
        led.has("old").await;
        let second = connect().await;
        let (standby, followed) = compete(&second, &arena, timings);
        second.ready().await.unwrap();
        leader.stop().await.unwrap();
        followed.has("old").await;
        standby.stop().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_that_may_not_take_the_lease_is_not_ready_until_it_may() {
    let arena = Arena::new().await;
    let user = env().await.user("replica", Some(&arena.namespace), rules(&["watch"])).await.unwrap();
    let factory = builder(&arena.namespace).connect(user.config()).await.unwrap();
    let operator =
        Operator::new(&factory).leader_election(arena.election(BRISK)).listen("127.0.0.1:0").unwrap();
    let (address, replica) = (operator.local_addr().unwrap(), Operating::spawn(operator));
    assert!(answers(address, "/readyz", 503, "leases").await.contains(r#"grant "get""#));
    answers(address, "/healthz", 200, "ok").await;
    answers(address, "/metrics", 200, "leader_election_master_status{name=\"lock\"} 0\n").await;

    user.grant(rules(&["get", "create", "update"])).await.unwrap();
    answers(address, "/metrics", 200, "leader_election_master_status{name=\"lock\"} 1\n").await;
    answers(address, "/readyz", 200, "ok").await;
    replica.stop().await.unwrap();
}
