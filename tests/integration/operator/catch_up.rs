//! What a new owner sees of the old one's writes, under an election and under sharding alike.

use std::{net::SocketAddr, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_generic::{__private::Leadership, ControllerOf, prelude::*};
use remuda_operator::Operator;
use remuda_testenv::{Fault, FaultProxy, Match, TestEnv, eventually_within};
use serde_json::json;

use super::{Arena, BRISK, GLACIAL, Operating, share_of};
use crate::{
    controllers::{Journal, builder, from_json, merge, outsider, until},
    support::env,
};

const FOR_EVER: Fault = Fault::DelayEvents(Duration::from_secs(600));

/// A replica behind a proxy. Its one key notes the Secrets in its cache.
struct Replica {
    proxy: FaultProxy,
    factory: SharedControllerFactory,
    operating: Operating,
    address: SocketAddr,
    seen: Journal<String>,
}

impl Replica {
    async fn start(arena: &Arena, shard: bool, timings: [u64; 3]) -> Self {
        Self::start_on(env().await.config(), arena, shard, timings).await
    }

    async fn start_on(server: kube::Config, arena: &Arena, shard: bool, timings: [u64; 3]) -> Self {
        let proxy = FaultProxy::start(server).await.unwrap();
        let factory = builder(&arena.namespace).connect(proxy.config()).await.unwrap();
        let secrets = factory.controller::<Secret>().cache();
        let seen = Journal::new();
        let journal = seen.clone();
        factory.controller::<ConfigMap>().on_change("note", async move |key, _| {
            let all = run::untracked(|| secrets.list(key.namespace(), &Selector::everything()))?;
            let describe = |one: &Secret| format!("{}={}", one.name_any(), one.labels()["value"]);
            journal.push(all.iter().map(|one| describe(one)).collect::<Vec<_>>().join(" "));
            Ok(None)
        });
        let operator = Operator::new(&factory)
            .sharding(shard.then(|| arena.sharding(timings)))
            .leader_election((!shard).then(|| arena.election(timings)))
            .listen("127.0.0.1:0")
            .unwrap();
        let address = operator.local_addr().unwrap();
        let operating = Operating::spawn(operator);
        factory.ready().await.unwrap();
        Self { proxy, factory, operating, address, seen }
    }

    async fn write(&self, arena: &Arena) {
        write(&self.factory.controller::<Secret>(), arena).await;
    }

    /// Lists that fetch the Secrets themselves, and are narrowed neither to one object nor to one name.
    fn full_lists(&self) -> usize {
        let lists = Match::list().path_contains("/secrets");
        let is_small = |pair: &str| pair == "limit=1" || pair.starts_with("fieldSelector=metadata.name");
        let mut requests = self.proxy.requests();
        requests.retain(|one| !one.is_metadata_only);
        requests.iter().filter(|one| one.matches(&lists) && !one.query.split('&').any(is_small)).count()
    }
}

/// The last write is a delete, which has no version.
async fn write(secrets: &ControllerOf<Secret>, arena: &Arena) {
    let change = merge(json!({"metadata": {"labels": {"value": "new"}}}));
    secrets.patch(&arena.namespace, "kept", &change, &PatchParams::default()).await.unwrap();
    secrets.delete(&arena.namespace, "gone", &DeleteParams::default()).await.unwrap();
}

const KEYS: usize = 24;

/// An owner of keys, and a successor whose watch of the Secrets has stopped moving. Under sharding, each has run its
/// own keys once.
async fn owner_and_successor(shard: bool, timings: [u64; 3]) -> (Arena, Replica, Replica) {
    let (arena, owner, successor) = pair(env().await, env().await.config(), shard, timings).await;
    let lag = successor.proxy.inject(Match::watch().path_contains("/secrets").times(1), FOR_EVER);
    until("the watch to lag", async || lag.hits() == 1).await;
    (arena, owner, successor)
}

/// An owner of keys, and a successor that is connected to `server`.
async fn pair(
    env: &TestEnv,
    server: kube::Config,
    shard: bool,
    timings: [u64; 3],
) -> (Arena, Replica, Replica) {
    let arena = Arena::on(env).await;
    let owner = Replica::start_on(env.config(), &arena, shard, timings).await;
    for name in ["kept", "gone"] {
        let metadata = json!({"namespace": arena.namespace, "name": name, "labels": {"value": "old"}});
        let secret: Secret = from_json(json!({"metadata": metadata}));
        owner.factory.controller::<Secret>().create(&secret).await.unwrap();
    }
    arena.record().await;
    let successor = Replica::start_on(server, &arena, shard, timings).await;
    if shard {
        until("two shares", async || {
            let shares = [share_of(owner.address).await, share_of(successor.address).await];
            shares[0] > 0.0 && shares[1] > 0.0 && shares[0] + shares[1] == 1.0
        })
        .await;
    }
    for number in 0..KEYS {
        arena.add(&format!("key-{number}")).await;
    }
    until("a run of each key", async || owner.seen.all().len() + successor.seen.all().len() == KEYS).await;
    (arena, owner, successor)
}

/// Each key that the owner had runs on the successor, with the owner's last writes in its cache.
async fn check_takeover(successor: Replica, owners_keys: usize) {
    let seen = successor.seen.until(|seen| seen.len() == KEYS).await;
    assert_eq!(seen[KEYS - owners_keys..], vec!["kept=new"; owners_keys]);
    assert_eq!(successor.full_lists(), 1, "{:?}", successor.proxy.requests());
    successor.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_release_a_lagging_successor_sees_every_write_without_a_list() {
    for shard in [false, true] {
        let (arena, owner, successor) = owner_and_successor(shard, GLACIAL).await;
        owner.write(&arena).await;
        owner.operating.stop().await.unwrap();
        check_takeover(successor, owner.seen.all().len()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_whose_own_watch_lags_hands_over_its_deletes_too() {
    let (arena, owner, successor) = owner_and_successor(false, GLACIAL).await;
    owner.proxy.inject(Match::watch().path_contains("/secrets"), FOR_EVER);
    owner.write(&arena).await;
    owner.operating.stop().await.unwrap();
    check_takeover(successor, KEYS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_death_a_lagging_successor_sees_every_write_without_a_list() {
    let scenario = async |shard| {
        let (arena, owner, successor) = owner_and_successor(shard, BRISK).await;
        owner.write(&arena).await;
        // A change elsewhere has a version that no event brings to the successor's watch.
        let metadata = json!({"namespace": Arena::new().await.namespace, "name": "elsewhere"});
        let elsewhere: Secret = from_json(json!({"metadata": metadata}));
        outsider().await.controller::<Secret>().create(&elsewhere).await.unwrap();
        owner.proxy.inject(Match::any(), Fault::Stall);
        assert!(owner.operating.ended().await.is_err());
        check_takeover(successor, owner.seen.all().len()).await;
    };
    tokio::join!(scenario(false), scenario(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_shard_hands_on_what_another_wrote_while_it_was_stopping() {
    let (arena, owner, last) = owner_and_successor(true, GLACIAL).await;
    let plain = Replica::start(&arena, false, GLACIAL).await;
    plain.proxy.inject(Match::watch().path_contains("/secrets").times(1), FOR_EVER);
    owner.write(&arena).await;
    let stopped = tokio::join!(owner.operating.stop(), last.operating.stop());
    assert!(matches!(stopped, (Ok(()), Ok(()))), "{stopped:?}");
    check_takeover(plain, KEYS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_a_later_holder_merely_kept_is_not_trusted() {
    let (arena, owner, successor) = owner_and_successor(false, GLACIAL).await;
    let blind = successor.proxy.inject(Match::any().path_contains("/leases"), Fault::Stall);
    owner.operating.stop().await.unwrap();
    assert!(arena.leases.get("lock").await.unwrap().annotations()["remuda/handover"].contains("released"));

    // What client-go leaves of the Lease when it has led and released it.
    arena.edit(json!({"acquireTime": "2030-01-01T00:00:00.000000Z"})).await;
    let secrets = outsider().await.controller::<Secret>();
    write(&secrets, &arena).await;
    blind.remove();
    check_takeover(successor, KEYS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_successor_that_does_not_lag_makes_no_request_to_catch_up() {
    let arena = Arena::new().await;
    arena.add("a").await;
    let owner = Replica::start(&arena, false, GLACIAL).await;
    owner.seen.has("").await;
    let successor = Replica::start(&arena, false, GLACIAL).await;
    let lists = || successor.proxy.count(Match::list());
    let before = lists();
    owner.operating.stop().await.unwrap();
    successor.seen.has("").await;
    assert_eq!((before, lists()), (2, 2));
    successor.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_that_are_no_numbers_leave_only_a_list() {
    let arena = Arena::new().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    proxy.opaque_versions();
    let factory = builder(&arena.namespace).connect(proxy.config()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    factory.start().await;
    factory.ready().await.unwrap();
    proxy.inject(Match::watch(), FOR_EVER);
    arena.add("a").await;
    factory.catch_up().await.unwrap();
    assert!(cache.get(&arena.namespace, "a").unwrap().is_some());
    assert_eq!(proxy.count(Match::list()), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_successor_whose_api_server_has_a_lagging_watch_cache_sees_every_write() {
    let env = TestEnv::start().await.unwrap();
    let lagging = env.add_apiserver().await.unwrap();
    // A consistent list waits 3 s for a watch cache that lags, and the Leases are listed too.
    let timings = [12_000, 10_000, 200];
    let cases = [(false, true), (false, false), (true, true), (true, false)];
    let pairs = join_all(cases.map(|(shard, _)| pair(&env, lagging.config(), shard, timings))).await;
    lagging.pause_watch_cache();

    let scenario = async |((arena, owner, successor), (_, is_killed)): ((Arena, Replica, Replica), _)| {
        owner.write(&arena).await;
        if is_killed {
            owner.proxy.inject(Match::any(), Fault::Stall);
            assert!(owner.operating.ended().await.is_err());
        } else {
            owner.operating.stop().await.unwrap();
        }
        let all_runs = async || Some(successor.seen.all()).filter(|seen| seen.len() >= KEYS);
        let seen = eventually_within(Duration::from_secs(120), "the takeover", all_runs).await.unwrap();
        let owners_keys = owner.seen.all().len();
        assert_eq!(seen[KEYS - owners_keys..KEYS], vec!["kept=new"; owners_keys]);
        successor.operating.stop().await.unwrap();
    };
    join_all(pairs.into_iter().zip(cases).map(scenario)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_came_and_went_before_the_catch_up_does_not_appear_after_it() {
    let arena = Arena::new().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&arena.namespace).connect(proxy.config()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    let indexed = Journal::new();
    let journal = indexed.clone();
    let note = move |found: &ConfigMap| {
        journal.push(found.name_any());
        Ok(Vec::new())
    };
    cache.add_indexer("note", note).unwrap();
    factory.start().await;
    factory.ready().await.unwrap();
    let lag = proxy.inject(Match::watch().times(1), FOR_EVER);
    until("the watch to lag", async || lag.hits() == 1).await;
    arena.add("brief").await;
    arena.config_maps.delete("brief", &DeleteParams::default()).await.unwrap();
    let before = factory.handover().await;
    factory.catch_up().await.unwrap();
    assert_ne!(factory.handover().await, before, "the next owner must come past the object's end too");
    arena.add("later").await;
    assert_eq!(indexed.has("later").await, ["later"]);
}
