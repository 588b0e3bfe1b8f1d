//! The promises that every schedule must keep. A broken promise panics.

use remuda_generic::__private::Buckets;

use super::{
    network::{Network, ReplicaId},
    replica::{BUCKETS, Replica},
    server::Server,
};

/// No other replica may start or is running a key that `replica` may start, and no other leads if `replica` does.
///
/// A replica that may not work never does so again, so an overlap can only begin when a replica takes something over.
pub fn is_the_only_owner(replica: &Replica, replicas: &[Replica], network: &Network) {
    let working = |replica: &&Replica| replica.may_work(network);
    for other in replicas.iter().filter(working).filter(|other| other.id != replica.id && working(&replica)) {
        let (one, two) = (replica.id, other.id);
        let shared = replica.open.intersection(&other.open);
        assert!(shared.is_empty(), "two owners: r{one} and r{two} both work in {shared:?}");
        let running = other.running.iter().find(|key| replica.open.contains(BUCKETS[**key]));
        assert_eq!(running, None, "two owners: r{one} may start a key that r{two} is running");
        assert!(!(replica.is_leader && other.is_leader), "two leaders: r{one} and r{two}");
    }
}

/// A write reaches the server only while the key has no newer owner than its author.
pub fn write_comes_from_the_owner(author: ReplicaId, key: usize, last_started_by: Option<ReplicaId>) {
    assert_eq!(
        last_started_by,
        Some(author),
        "two owners: r{author} wrote key {key} after another replica started it"
    );
}

/// When `replica` starts `key`, its cache shows the last write of every earlier owner.
pub fn has_seen_earlier_owners(replica: &Replica, key: usize, server: &Server) {
    let changes = server.history.iter().rev().filter(|change| change.key == key);
    let cached = replica.cache.objects[key];
    // From the present back to the change that the cache shows, which must come before any other replica's write.
    for change in changes.take_while(|change| change.objects[key] != cached) {
        if let Some(author) = change.author.filter(|author| *author != replica.id) {
            let (id, version) = (replica.id, change.version);
            panic!(
                "stale owner: r{id} starts key {key} at version {cached:?}, but r{author} wrote version {version}"
            );
        }
    }
}

/// What is still amiss after the faults have ended. `None` if all buckets have an owner, one replica leads, and every cache
/// equals the server.
pub fn unsettled(replicas: &[Replica], server: &Server, network: &Network) -> Option<&'static str> {
    let working = || replicas.iter().filter(|replica| replica.may_work(network));
    let objects = server.objects();
    if !working().any(|replica| replica.is_leader) {
        Some("no replica leads")
    } else if working().map(|replica| replica.open.len()).sum::<usize>() != Buckets::COUNT {
        Some("some buckets have no owner")
    } else if replicas.iter().any(|replica| replica.is_staying() && replica.cache.objects != objects) {
        Some("a cache differs from the server")
    } else {
        None
    }
}

/// No replica has lost its Lease.
pub fn all_survive(replicas: &[Replica]) {
    for replica in replicas {
        if let Some(Err(error)) = &replica.exit {
            panic!("r{} did not survive a slow etcd: {error}", replica.id);
        }
    }
}
