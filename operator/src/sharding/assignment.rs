//! Decides which shard should own which bucket, by rendezvous hashing. No I/O.
//!
//! Each member has a score for each bucket, which depends only on those two, and the highest score wins. So when a member
//! joins, only the buckets that it wins move, and when a member leaves, only its own buckets move.

use std::collections::BTreeSet;

use remuda_generic::__private::{Buckets, scramble, stable_hash};

use super::record::Claims;

/// The buckets that `member` should own, and whether it should claim leadership when there is no leader. Members are known
/// by the names of their Leases. `others` may include `member`.
pub(super) fn assign(member: &str, others: &BTreeSet<String>) -> Claims {
    let seed = stable_hash(member);
    let rivals: Vec<_> = others.iter().map(|other| stable_hash(other)).collect();
    // Different seeds never tie, since `scramble` is one-to-one.
    let wins = |bucket: &usize| {
        let salt = scramble(*bucket as u64);
        let score = scramble(seed ^ salt);
        rivals.iter().all(|rival| scramble(rival ^ salt) <= score)
    };
    Claims { buckets: (0..Buckets::COUNT).filter(wins).collect(), leadership: wins(&Buckets::COUNT) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use remuda_rest::Key;

    use super::*;

    /// Each member works its share out by itself, as a replica does.
    fn assign(members: &BTreeSet<String>) -> BTreeMap<String, Buckets> {
        let all: Vec<_> = members.iter().map(|member| super::assign(member, members)).collect();
        assert_eq!(all.iter().filter(|one| one.leadership).count(), 1);
        assert_eq!(all.iter().map(|one| one.buckets.len()).sum::<usize>(), Buckets::COUNT);
        assert_eq!(all.iter().fold(Buckets::default(), |sum, one| sum.union(&one.buckets)), Buckets::all());
        members.iter().cloned().zip(all.into_iter().map(|one| one.buckets)).collect()
    }

    /// How far the most uneven share is from an even one, as a part of that.
    fn unevenness(shares: &BTreeMap<String, Buckets>) -> f64 {
        let even = Buckets::COUNT as f64 / shares.len() as f64;
        shares.values().map(|share| (share.len() as f64 / even - 1.0).abs()).fold(0.0, f64::max)
    }

    #[test]
    fn up_to_100_replicas_have_even_shares_and_a_join_or_a_departure_moves_only_its_own() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut name = || format!("shop-{:016x}", random.u64(..));
        let mut members = BTreeSet::new();
        for (size, tolerance) in [(2, 0.02), (4, 0.03), (10, 0.06), (30, 0.1), (100, 0.2)] {
            while members.len() < size - 1 {
                members.insert(name());
            }
            let before = assign(&members);
            let newcomer = name();
            members.insert(newcomer.clone());
            let after = assign(&members);
            println!("{size} replicas are within {:.3} of even", unevenness(&after));
            assert!(unevenness(&after) < tolerance, "{after:?}");
            // Read backwards, the same comparison is the newcomer's departure.
            for (member, had) in &before {
                assert_eq!(after[member], had.difference(&after[&newcomer]), "{member} among {size}");
            }
        }
    }

    #[test]
    fn keys_with_like_names_spread_evenly() {
        let shares = assign(&(0..4).map(|number| format!("shop-{number}")).collect());
        for share in shares.values() {
            let keys = (0..20_000).map(|number| Key::namespaced("shop", &format!("web-{number}")));
            let owned = keys.filter(|key| share.contains(Buckets::of(key))).count();
            assert!((4750..5250).contains(&owned), "{owned}");
        }
    }

    /// Replicas of different releases work together only while these hold.
    #[test]
    fn the_hashes_are_fixed() {
        assert_eq!(Buckets::of(&Key::namespaced("shop", "web")), 14011);
        assert_eq!(Buckets::of(&Key::cluster("node-1")), 26197);
        assert_eq!(super::assign("a", &["b".to_owned()].into()).buckets.len(), 16513);
    }
}
