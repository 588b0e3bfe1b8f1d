//! Replicas that share the work, within one process.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, Secret},
};
use kube::{Api, api::ListParams};
use remuda_examples::summary::LABEL;
use remuda_generic::{__private::Buckets, prelude::*, run::Departure};
use remuda_operator::{Error, Loss, Operator};
use remuda_testenv::{Fault, FaultProxy, Match, Method, TestEnv};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Arena, BRISK, GLACIAL, Operating, answers, gauge, share_of};
use crate::{
    controllers::{Journal, builder, deployment, factory, from_json, merge, outsider, until, value_of},
    program::Program,
    support::env,
};

/// So many that a replica of two or three has some of them, whatever its name.
const KEYS: usize = 48;

/// Notes each run as `name=value`. For the value `hold` the run then waits for `go`, and it reads the Secret `shared`.
struct Replica {
    proxy: FaultProxy,
    factory: SharedControllerFactory,
    operating: Operating,
    address: SocketAddr,
    runs: Journal<String>,
    ticks: Journal<()>,
    go: CancellationToken,
}

impl Replica {
    async fn shard(arena: &Arena, timings: [u64; 3]) -> Self {
        Self::start(arena, env().await.config(), |operator| operator.sharding(arena.sharding(timings))).await
    }

    async fn plain(arena: &Arena, timings: [u64; 3]) -> Self {
        Self::start(arena, env().await.config(), |operator| operator.leader_election(arena.election(timings)))
            .await
    }

    async fn start(arena: &Arena, config: kube::Config, mode: impl FnOnce(Operator) -> Operator) -> Self {
        let proxy = FaultProxy::start(config).await.unwrap();
        Self::within(KindOptions::new().namespace(&arena.namespace), arena, proxy, mode).await
    }

    async fn within(
        scope: KindOptions,
        arena: &Arena,
        proxy: FaultProxy,
        mode: impl FnOnce(Operator) -> Operator,
    ) -> Self {
        let workers = scope.workers(KEYS + 1);
        let factory = builder(&arena.namespace).defaults(workers).connect(proxy.config()).await.unwrap();
        let secrets = factory.controller::<Secret>().cache();
        let runs = Journal::new();
        let go = CancellationToken::new();
        let journal = runs.clone();
        let released = go.clone();
        factory.controller::<ConfigMap>().on_change("note", async move |key, found| {
            let shared = secrets.get(key.namespace().unwrap_or_default(), "shared")?;
            let value = match found {
                _ if shared.is_some() => "shared".to_owned(),
                Some(found) => value_of(&found),
                None if run::departure() == Some(Departure::Deleted) => "deleted".to_owned(),
                None => "absent".to_owned(),
            };
            journal.push(format!("{}={value}", key.name()));
            if value == "hold" {
                released.cancelled().await;
            }
            Ok(None)
        });
        let ticks = Journal::new();
        let journal = ticks.clone();
        factory.every("tick", Duration::from_millis(50), async move || {
            journal.push(());
            Ok(())
        });
        let operator = mode(Operator::new(&factory)).listen("127.0.0.1:0").unwrap();
        let address = operator.local_addr().unwrap();
        let operating = Operating::spawn(operator);
        factory.ready().await.unwrap();
        Self { proxy, factory, operating, address, runs, ticks, go }
    }

    /// The keys that it has run with `value`, each as often as it did.
    fn ran(&self, value: &str) -> Vec<String> {
        let suffix = format!("={value}");
        self.runs.all().iter().filter_map(|run| Some(run.strip_suffix(&suffix)?.to_owned())).collect()
    }

    async fn has_run(&self, value: &str, keys: usize) {
        let done = async || self.ran(value).iter().collect::<BTreeSet<_>>().len() == keys;
        until(&format!("{keys} keys to run with {value}"), done).await;
    }
}

fn names() -> impl Iterator<Item = String> {
    (0..KEYS).map(|number| format!("key-{number}"))
}

async fn arena() -> Arena {
    let arena = Arena::new().await;
    for name in names() {
        arena.add(&name).await;
    }
    arena
}

/// Waits until the shares are whole and about even.
async fn settled(replicas: &[&Replica]) {
    until("even shares", async || {
        let shares = futures::future::join_all(replicas.iter().map(|one| share_of(one.address))).await;
        let even = 1.0 / replicas.len() as f64;
        shares.iter().sum::<f64>() == 1.0 && shares.iter().all(|share| (share - even).abs() < 0.03)
    })
    .await;
}

/// Waits until the replicas together have run every key with `value`, and checks that each key ran in only one.
async fn run_once(replicas: &[&Replica], value: &str) {
    let all = || replicas.iter().flat_map(|one| one.ran(value)).collect::<Vec<_>>();
    until("every key", async || all().iter().collect::<BTreeSet<_>>().len() == KEYS).await;
    assert_eq!(all().len(), KEYS);
    assert!(replicas.iter().all(|one| !one.ran(value).is_empty()));
}

async fn set_all(arena: &Arena, value: &str) {
    for name in names() {
        arena.set(&name, value).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn all_replicas_work_each_key_has_one_owner_and_periodic_tasks_have_one_leader() {
    let arena = arena().await;
    let first = Replica::shard(&arena, GLACIAL).await;
    first.ticks.has(()).await;
    first.has_run("old", KEYS).await;
    let (second, third) = tokio::join!(Replica::shard(&arena, GLACIAL), Replica::shard(&arena, GLACIAL));
    let all = [&first, &second, &third];
    settled(&all).await;
    // After this round, the keys that moved have run once on their new owners.
    set_all(&arena, "new").await;
    until("every key", async || {
        all.iter().flat_map(|one| one.ran("new")).collect::<BTreeSet<_>>().len() == KEYS
    })
    .await;
    set_all(&arena, "newer").await;
    run_once(&all, "newer").await;

    // What a key has read wakes it on its owner, and no longer where it once ran.
    let shared: Secret = from_json(json!({"metadata": {"namespace": arena.namespace, "name": "shared"}}));
    first.factory.controller::<Secret>().create(&shared).await.unwrap();
    run_once(&all, "shared").await;

    for replica in all {
        let leads = gauge(replica.address, "leader_election_master_status").await == 1.0;
        assert_eq!(leads, !replica.ticks.all().is_empty());
        assert_eq!(leads, replica.address == first.address);
        answers(replica.address, "/readyz", 200, "ok").await;
    }
    first.operating.stop().await.unwrap();
    settled(&[&second, &third]).await;
    until("a new leader", async || !second.ticks.all().is_empty() || !third.ticks.all().is_empty()).await;
    assert!(second.ticks.all().is_empty() || third.ticks.all().is_empty());

    let stopped = tokio::join!(second.operating.stop(), third.operating.stop());
    assert!(matches!(stopped, (Ok(()), Ok(()))), "{stopped:?}");
    assert_eq!(arena.holder().await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_one_replica_enqueues_runs_on_its_owner() {
    let arena = Arena::new().await;
    let (first, second) = tokio::join!(Replica::shard(&arena, BRISK), Replica::shard(&arena, BRISK));
    let both = [&first, &second];
    settled(&both).await;
    let runs = |value| first.ran(value).len() + second.ran(value).len();
    let controller = first.factory.controller::<ConfigMap>();
    names().for_each(|name| controller.enqueue(&arena.namespace, &name));
    run_once(&both, "absent").await;
    names().for_each(|name| controller.enqueue_after(&arena.namespace, &name, Duration::from_millis(10)));
    until("the timers", async || runs("absent") == 2 * KEYS).await;

    for name in names() {
        arena.add(&name).await;
    }
    run_once(&both, "old").await;
    controller.enqueue_all();
    until("a second run of each", async || runs("old") == 2 * KEYS).await;
    arena.renewals(3).await;
    assert_eq!((runs("absent"), runs("old")), (2 * KEYS, 2 * KEYS));
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_follow_labelled_namespaces_and_a_forbidden_one_holds_no_share_back() {
    let home = Arena::new().await;
    let tenant = arena().await;
    let forbidden = Arena::new().await;
    let namespaces = outsider().await.controller::<Namespace>();
    let label = async |arena: &Arena, value: Option<&str>| {
        let patch = merge(json!({"metadata": {"labels": {"shards": value}}}));
        namespaces.patch(&arena.namespace, &patch, &PatchParams::default()).await.unwrap();
    };
    label(&forbidden, Some(&home.namespace)).await;
    let start = async || {
        let proxy = FaultProxy::start(env().await.config()).await.unwrap();
        let inside = Match::any().path_contains(format!("{}/", forbidden.namespace));
        proxy.inject(inside, Fault::Status { code: 403, retry_after: None });
        let scope = KindOptions::new()
            .namespace_labels(Selector::everything().equal("shards", &home.namespace).unwrap());
        let mode = |operator: Operator| operator.sharding(home.sharding(GLACIAL));
        Replica::within(scope, &home, proxy, mode).await
    };
    let (first, second) = tokio::join!(start(), start());
    let both = [&first, &second];
    settled(&both).await;
    label(&tenant, Some(&home.namespace)).await;
    let ran = |replica: &Replica, value| replica.ran(value).into_iter().collect::<BTreeSet<_>>();
    until("every key", async || ran(&first, "old").union(&ran(&second, "old")).count() == KEYS).await;
    assert!(ran(&first, "old").is_disjoint(&ran(&second, "old")));

    // Leaving the scope is no deletion, also for the keys that arrive afterwards.
    label(&tenant, None).await;
    for replica in both {
        let cache = replica.factory.controller::<ConfigMap>().cache();
        until("the namespace to leave", async || cache.get(&tenant.namespace, "key-0").is_err()).await;
    }
    first.operating.stop().await.unwrap();
    settled(&[&second]).await;
    set_all(&tenant, "new").await;
    label(&tenant, Some(&home.namespace)).await;
    second.has_run("new", KEYS).await;
    assert!(second.ran("deleted").is_empty() && second.ran("absent").is_empty());
    second.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_moves_only_after_its_running_keys_and_holds_no_other_back() {
    let arena = arena().await;
    set_all(&arena, "hold").await;
    let old = Replica::shard(&arena, GLACIAL).await;
    old.has_run("hold", KEYS).await;
    let new = Replica::shard(&arena, GLACIAL).await;
    new.go.cancel();
    until("half of the buckets", async || share_of(new.address).await > 0.45).await;

    old.operating.shutdown.cancel();
    let busy: Buckets = names().map(|name| Buckets::of(&Key::namespaced(&arena.namespace, &name))).collect();
    let idle = 1.0 - busy.len() as f64 / Buckets::COUNT as f64;
    until("all idle buckets", async || share_of(new.address).await == idle).await;
    assert_eq!((new.runs.all(), new.ticks.all()), (Vec::new(), Vec::new()));

    old.go.cancel();
    old.operating.ended().await.unwrap();
    new.has_run("hold", KEYS).await;
    new.ticks.has(()).await;
    assert_eq!(new.runs.all().len(), KEYS);
    new.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_dead_owner_missed_runs_when_its_buckets_arrive() {
    let arena = arena().await;
    let (doomed, heir) = tokio::join!(Replica::shard(&arena, BRISK), Replica::shard(&arena, BRISK));
    settled(&[&doomed, &heir]).await;
    doomed.proxy.inject(Match::any(), Fault::Stall);
    let timers = heir.factory.controller::<ConfigMap>();
    for name in names() {
        arena.config_maps.delete(&name, &DeleteParams::default()).await.unwrap();
        timers.enqueue_after(&arena.namespace, &format!("never-{name}"), Duration::from_millis(1));
    }
    let lost = doomed.operating.ended().await;
    assert!(matches!(lost, Err(Error::LeadershipLost { loss: Loss::NotRenewed { .. }, .. })), "{lost:?}");
    heir.has_run("deleted", KEYS).await;
    heir.has_run("absent", KEYS).await;
    assert_eq!(heir.ran("deleted").len(), KEYS);
    heir.ticks.has(()).await;

    let members = ListParams::default().labels("remuda/sharding=lock");
    until("the dead Lease to go", async || arena.leases.list(&members).await.unwrap().items.len() == 2).await;
    heir.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_update_from_an_election_and_back_never_has_both_at_work() {
    let arena = arena().await;
    let leader = Replica::plain(&arena, BRISK).await;
    leader.has_run("old", KEYS).await;
    let (first, second) = tokio::join!(Replica::shard(&arena, BRISK), Replica::shard(&arena, BRISK));
    arena.renewals(3).await;
    for shard in [&first, &second] {
        answers(shard.address, "/readyz", 200, "ok").await;
        assert_eq!((shard.runs.all().len(), shard.proxy.count(Match::writes())), (0, 0));
    }
    leader.operating.stop().await.unwrap();
    settled(&[&first, &second]).await;

    // The standby outwaits the sharded leader's Lease, but the other shard keeps the group's.
    let standby = Replica::plain(&arena, BRISK).await;
    until("a leader", async || !first.ticks.all().is_empty() || !second.ticks.all().is_empty()).await;
    let (dying, last) = if first.ticks.all().is_empty() { (second, first) } else { (first, second) };
    dying.proxy.inject(Match::any(), Fault::Stall);
    assert!(dying.operating.ended().await.is_err());
    settled(&[&last]).await;
    set_all(&arena, "new").await;
    last.has_run("new", KEYS).await;
    assert_eq!((standby.runs.all(), standby.ticks.all()), (Vec::new(), Vec::new()));

    last.operating.stop().await.unwrap();
    standby.has_run("new", KEYS).await;
    standby.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn at_rest_a_replica_writes_its_own_lease_and_now_and_then_the_groups() {
    let arena = arena().await;
    let (first, second) = tokio::join!(Replica::shard(&arena, BRISK), Replica::shard(&arena, BRISK));
    settled(&[&first, &second]).await;
    let began = std::time::Instant::now();
    arena.renewals(5).await;
    for replica in [first, second] {
        let requests = replica.proxy.requests();
        let periods = began.elapsed().as_millis() as usize / BRISK[2] as usize;
        let writes = requests.iter().filter(|one| one.at > began && one.matches(&Match::writes()));
        let (groups, own): (Vec<_>, Vec<_>) = writes.partition(|one| one.path.ends_with("/leases/lock"));
        assert!(own.iter().all(|one| one.method == Method::PUT && one.path == own[0].path), "{own:?}");
        // A slow machine makes fewer.
        assert!(own.len() <= periods + 2 && groups.len() <= 2 * (periods + 2), "{own:?} {groups:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_leases_come_back_and_a_taken_one_stops_the_work() {
    let arena = arena().await;
    let (first, second) = tokio::join!(Replica::shard(&arena, BRISK), Replica::shard(&arena, BRISK));
    settled(&[&first, &second]).await;
    let all = ListParams::default();
    arena.leases.delete_collection(&DeleteParams::default(), &all).await.unwrap();
    until("three Leases", async || arena.leases.list(&all).await.unwrap().items.len() == 3).await;
    arena.renewals(3).await;
    settled(&[&first, &second]).await;
    set_all(&arena, "new").await;
    let ran = |replica: &Replica| replica.ran("new").into_iter().collect::<BTreeSet<_>>();
    until("every key", async || ran(&first).union(&ran(&second)).count() == KEYS).await;
    assert!(ran(&first).is_disjoint(&ran(&second)));

    arena.edit(json!({"holderIdentity": "rival"})).await;
    for replica in [first, second] {
        let lost = replica.operating.ended().await;
        assert!(matches!(lost, Err(Error::LeadershipLost { loss: Loss::TakenBy(_), .. })), "{lost:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_says_which_permission_it_lacks_and_works_without_watch() {
    let arena = arena().await;
    let rules = |verbs: &[&str]| {
        from_json(json!([
            {"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": ["list", "watch"]},
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs},
        ]))
    };
    let user = env().await.user("shard", Some(&arena.namespace), rules(&["get"])).await.unwrap();
    let replica =
        Replica::start(&arena, user.config(), |operator| operator.sharding(arena.sharding(BRISK))).await;
    answers(replica.address, "/readyz", 503, r#"grant "list""#).await;
    user.grant(rules(&["get", "list", "create", "update", "delete"])).await.unwrap();
    replica.has_run("old", KEYS).await;
    answers(replica.address, "/readyz", 200, "ok").await;
    replica.operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn sharding_beside_an_election_is_refused() {
    let arena = Arena::new().await;
    let both = Operator::new(&factory(&arena.namespace).await)
        .leader_election(arena.election(BRISK))
        .sharding(arena.sharding(BRISK));
    assert!(both.run(std::future::pending()).await.unwrap_err().to_string().contains("only one of"));

    let mut program =
        Program::start(env().await.kubeconfig(), &["summary", "--shard", "a/b", "--leader-elect", "a/b"]);
    assert_eq!(program.exit().await.code(), Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_shares_its_deployments_and_repairs_children_on_their_parents_owner() {
    // It watches every namespace, so it gets a server of its own.
    let env = TestEnv::start().await.unwrap();
    let namespace = env.namespace().await.unwrap();
    let deployments = Api::<Deployment>::namespaced(env.client().unwrap(), &namespace);
    let config_maps = Api::<ConfigMap>::namespaced(env.client().unwrap(), &namespace);
    let users = [env.admin("first").await.unwrap(), env.admin("second").await.unwrap()];
    let lease = format!("{namespace}/summary");
    let mut replicas =
        users.each_ref().map(|user| Program::start(user.kubeconfig(), &["summary", "--shard", &lease]));
    for name in names() {
        let mut labelled = deployment(&namespace, &name);
        labelled.labels_mut().insert(LABEL.into(), "true".into());
        deployments.create(&Default::default(), &labelled).await.unwrap();
    }
    let all = ListParams::default();
    let restore = async || {
        config_maps.delete_collection(&DeleteParams::default(), &all).await.unwrap();
        until("every summary", async || config_maps.list(&all).await.unwrap().items.len() == KEYS).await;
    };
    until("both to have written summaries", async || {
        restore().await;
        let requests = futures::future::join_all(users.iter().map(|user| env.requests_by(user))).await;
        requests
            .into_iter()
            .all(|all| all.unwrap().iter().any(|one| one.is_write() && one.resource == "configmaps"))
    })
    .await;
    replicas[0].signal("TERM").await;
    assert_eq!(replicas[0].exit().await.code(), Some(0), "{:?}", replicas[0].stderr);
    restore().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_work_on_while_etcd_answers_late() {
    const DEFAULTS: [u64; 3] = [15_000, 10_000, 2000];
    let env = TestEnv::start().await.unwrap();
    let slow = env.add_apiserver().await.unwrap();
    let arena = Arena::on(&env).await;
    for name in names() {
        arena.add(&name).await;
    }
    let shard =
        || Replica::start(&arena, slow.config(), |operator| operator.sharding(arena.sharding(DEFAULTS)));
    let (first, second, third) = tokio::join!(shard(), shard(), shard());
    let shards = [&first, &second, &third];
    settled(&shards).await;

    slow.delay_etcd(Duration::from_secs(2));
    // Longer than either Lease lets a shard work without a renewal.
    let began = std::time::Instant::now();
    while began.elapsed() < Duration::from_secs(60) {
        let value = began.elapsed().as_secs().to_string();
        set_all(&arena, &value).await;
        run_once(&shards, &value).await;
        arena.renewals(1).await;
    }
    let own_writes = first.proxy.count(Match::writes());
    slow.delay_etcd(Duration::ZERO);
    until("further rounds", async || first.proxy.count(Match::writes()) > own_writes + 2).await;
    for shard in [first, second, third] {
        shard.operating.stop().await.unwrap();
    }
}
