//! The Leases of shards, and that of an election.

use std::{collections::BTreeSet, io::Read, net::SocketAddr, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use flate2::read::DeflateDecoder;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use remuda_examples::summary::{self, summary_name};
use remuda_generic::{
    __private::{Buckets, Handover},
    prelude::*,
};
use remuda_operator::{LeaderElection, Operator, Sharding, Timings};
use remuda_testenv::Method;
use serde_json::{Value, json};

use super::{Restored, first_server};
use crate::{
    apply::{
        Bench, config_map,
        restore::recording,
        wrangler::{items, text},
    },
    controllers::until,
    operator::{Operating, fetch},
};

const BUCKETS: usize = 32_768;
const HANDOVER: &str = "remuda/handover";

/// No Lease of this duration runs out within a test.
const TIMINGS: Timings = Timings {
    lease_duration: Duration::from_secs(900),
    renew_deadline: Duration::from_secs(600),
    retry_period: Duration::from_millis(500),
};

/// A handover names resource versions that the next replica's caches must reach. A cluster has passed those of its own
/// past, so this first writes until the server has passed those of the recording.
async fn restore(name: &str) -> Restored {
    let version = |object: &Value| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
    let latest = items(&recording("format-2", name)["members"]).iter().map(version).max().unwrap();
    let bench = Bench::on(first_server().await).await;
    let counter = bench.create(&config_map("counter")).await;
    for count in version(&counter)..latest {
        bench.edit(&counter, json!({"data": {"count": count.to_string()}})).await;
    }
    Restored::new(bench.env, name, None).await
}

async fn summary_operator(restored: &Restored) -> Operator {
    let builder =
        summary::builder().unwrap().defaults(KindOptions::new().namespace(&restored.bench.namespace));
    let factory = builder.connect(restored.bench.proxy.config()).await.unwrap();
    summary::register(&factory);
    Operator::new(&factory)
}

/// Scales each Deployment, and checks that its recorded summary is changed in place.
async fn assert_works(restored: &Restored) {
    for deployment in restored.of_kind("Deployment") {
        let summary = restored.object("ConfigMap", &summary_name(text(&deployment["metadata"]["name"])));
        restored.assert_kept([deployment, summary]).await;
        restored.bench.edit(deployment, json!({"spec": {"replicas": 7}})).await;
        restored.assert_updated(summary, json!({"data": {"replicas": "7"}})).await;
    }
    assert_eq!(restored.sent(Method::DELETE), Vec::<String>::new());
}

/// The buckets that a Lease claims, read as the recorded release would read them.
fn buckets(lease: &Value) -> BTreeSet<usize> {
    let Some(claim) = lease["metadata"]["annotations"]["remuda/buckets"].as_str() else {
        return BTreeSet::new();
    };
    let deflated = STANDARD_NO_PAD.decode(claim.strip_prefix("32768:").unwrap()).unwrap();
    let mut bitmap = Vec::new();
    DeflateDecoder::new(&*deflated).read_to_end(&mut bitmap).unwrap();
    (0..BUCKETS).filter(|bucket| bitmap[bucket / 8] & (1 << (bucket % 8)) != 0).collect()
}

/// The Lease that is not in the recording.
async fn new_lease(restored: &Restored) -> Option<Value> {
    let leases = Api::<Lease>::namespaced(restored.bench.env.client().unwrap(), &restored.bench.namespace);
    let is_new = |lease: &Value| {
        restored.of_kind("Lease").all(|recorded| recorded["metadata"]["name"] != lease["metadata"]["name"])
    };
    leases.list(&Default::default()).await.unwrap().into_iter().map(|lease| json!(lease)).find(is_new)
}

/// The number of buckets in which a replica works, by its metrics.
async fn working_in(address: SocketAddr) -> usize {
    let metrics = fetch(address, "/metrics").await.1;
    let share = metrics.lines().find_map(|line| line.strip_prefix("remuda_shard_share{name=\"summary\"} "));
    (share.unwrap().parse::<f64>().unwrap() * BUCKETS as f64).round() as usize
}

fn leads(lease: &Value) -> bool {
    lease["metadata"]["annotations"]["remuda/leader"] == "true"
}

#[test]
fn each_key_is_in_a_bucket_of_the_shard_that_had_it() {
    let recorded = recording("format-2", "shards");
    for (holder, keys) in recorded["keys"].as_object().unwrap() {
        let lease =
            items(&recorded["members"]).iter().find(|lease| lease["spec"]["holderIdentity"] == *holder);
        let claimed = buckets(lease.unwrap());
        for key in items(keys) {
            assert!(claimed.contains(&Buckets::of(&text(key).parse().unwrap())), "{key}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_joins_the_recorded_ones_and_takes_their_buckets_as_their_leases_run_out() {
    let restored = restore("shards").await;
    let working = || restored.of_kind("Lease").filter(|lease| !buckets(lease).is_empty());
    let leader = working().find(|lease| leads(lease)).unwrap();
    let follower = working().find(|lease| !leads(lease)).unwrap();
    // Nobody renews the recorded Leases, so the test decides by their durations when each runs out.
    let lasts = async |lease, seconds: u32| {
        restored.bench.edit(lease, json!({"spec": {"leaseDurationSeconds": seconds}})).await;
    };
    lasts(leader, 900).await;
    lasts(follower, 900).await;
    let sharding = Sharding::new("shards", "summary").unwrap().timings(TIMINGS).unwrap();
    let operator = summary_operator(&restored).await.sharding(sharding).listen("127.0.0.1:0").unwrap();
    let address = operator.local_addr().unwrap();
    let operating = Operating::spawn(operator);
    until("the new replica to join", async || new_lease(&restored).await.is_some()).await;
    assert_eq!(working_in(address).await, 0);

    // The new replica claims its whole share at once, and works only where no other Lease has a claim.
    lasts(follower, 1).await;
    until("the follower's buckets to move", async || {
        let free = buckets(&new_lease(&restored).await.unwrap()).difference(&buckets(leader)).count();
        free > 0 && working_in(address).await == free
    })
    .await;
    assert!(!leads(&new_lease(&restored).await.unwrap()));

    lasts(leader, 1).await;
    until("all buckets and the lead to move", async || {
        working_in(address).await == BUCKETS && leads(&new_lease(&restored).await.unwrap())
    })
    .await;
    assert_works(&restored).await;

    // The group has held its Lease all along.
    let before = restored.object("Lease", "summary");
    let after = restored.bench.get(before).await;
    for field in ["/metadata/uid", "/spec/holderIdentity", "/spec/acquireTime", "/spec/leaseTransitions"] {
        assert_eq!(after.pointer(field), before.pointer(field), "{field}");
    }
    operating.stop().await.unwrap();
}

/// What follows the time in the Lease's handover. It counts only if that time is the Lease's `acquireTime`.
fn handover(lease: &Value) -> &str {
    let (time, handover) = text(&lease["metadata"]["annotations"][HANDOVER]).split_once(' ').unwrap();
    let lease: Lease = serde_json::from_value(lease.clone()).unwrap();
    assert_eq!(time, lease.spec.unwrap().acquire_time.unwrap().0.as_microsecond().to_string());
    handover
}

/// The hashes by which a handover names caches.
fn caches(handover: &str) -> BTreeSet<&str> {
    handover.split(' ').filter_map(|word| Some(word.split_once(':')?.0)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_lease_is_taken_and_its_handover_names_the_caches_of_the_new_leader() {
    let restored = restore("election").await;
    let before = restored.object("Lease", "summary");
    let election = LeaderElection::new("election", "summary").unwrap().timings(TIMINGS).unwrap();
    let operating = Operating::spawn(summary_operator(&restored).await.leader_election(election));
    assert_works(&restored).await;
    operating.stop().await.unwrap();

    let after = restored.bench.get(before).await;
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!([&before["spec"]["leaseTransitions"], &after["spec"]["leaseTransitions"]], [0, 1]);
    // A text that is not understood loses its versions.
    assert_eq!(Handover::parse(handover(before)).to_string(), handover(before));
    assert_eq!(caches(handover(&after)), caches(handover(before)));
}
