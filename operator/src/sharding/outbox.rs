//! Carries the keys that a shard enqueues for other shards, in the writes of its Lease that it makes anyway. No I/O.
//!
//! The annotation `remuda/enqueued` is a JSON array: the sequence number of the first enqueue, and a list of enqueues. Each
//! enqueue stays for one lease duration, within which every member that may work has listed the Leases.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::__private::ForwardedEnqueue;

use super::record::set_annotation;

const ENQUEUED: &str = "remuda/enqueued";
/// A quarter of what an object's annotations may hold. Further enqueues wait for room.
const MOST_BYTES: usize = 64 << 10;
/// No object's key is this long, so a longer enqueue is dropped.
const LONGEST_ENQUEUE: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    /// The sequence number of the first enqueue in `posted`.
    first: u64,
    /// Each enqueue as JSON, with the time at which it was added.
    posted: VecDeque<(String, Instant)>,
}

impl Outbox {
    /// Drops the enqueues that are `age` old, and returns how many bytes are free.
    pub fn make_room(&mut self, age: Duration, now: Instant) -> usize {
        while self.posted.pop_front_if(|(_, added)| now - *added >= age).is_some() {
            self.first += 1;
        }
        MOST_BYTES.saturating_sub(self.posted.iter().map(|(json, _)| json.len()).sum())
    }

    pub fn post(&mut self, enqueues: Vec<String>, now: Instant) {
        self.posted.extend(enqueues.into_iter().map(|json| (json, now)));
    }

    pub fn write(&self, lease: &mut Lease) {
        let all: Vec<_> = self.posted.iter().map(|(json, _)| json.as_str()).collect();
        set_annotation(
            lease,
            ENQUEUED,
            (!all.is_empty()).then(|| format!("[{},[{}]]", self.first, all.join(","))),
        );
    }
}

/// Takes enqueues from `waiting`, as JSON, until they fill `bytes`.
pub(super) fn take(mut bytes: usize, mut waiting: impl FnMut() -> Option<ForwardedEnqueue>) -> Vec<String> {
    let mut taken = Vec::new();
    while bytes > 0
        && let Some(enqueue) = waiting()
    {
        let json = serde_json::to_string(&enqueue).ok().filter(|json| json.len() <= LONGEST_ENQUEUE);
        taken.extend(json.inspect(|json| bytes = bytes.saturating_sub(json.len())));
    }
    taken
}

/// Returns the enqueues in a peer's Lease from the sequence number `next` on, and moves `next` past them.
pub(super) fn read(lease: &Lease, next: &mut u64) -> Vec<ForwardedEnqueue> {
    let parse = |json: &String| serde_json::from_str::<(u64, Vec<ForwardedEnqueue>)>(json).ok();
    let Some((first, all)) = lease.annotations().get(ENQUEUED).and_then(parse) else { return Vec::new() };
    let seen = usize::try_from(next.saturating_sub(first)).unwrap_or(usize::MAX);
    *next = first.saturating_add(all.len() as u64).max(*next);
    all.into_iter().skip(seen).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_enqueues_than_fit_arrive_once_each_and_in_order() {
        let enqueue = |number| serde_json::from_str(&format!(r#"["pods","shop/web-{number}"]"#)).unwrap();
        let sent: Vec<ForwardedEnqueue> = (0..10_000).map(enqueue).collect();
        let mut waiting = sent.iter().cloned();
        let mut outbox = Outbox::default();
        let mut lease = Lease::default();
        let mut next = 0;
        let mut arrived = Vec::new();
        for age in [Duration::MAX, Duration::ZERO].repeat(6) {
            let room = outbox.make_room(age, Instant::now());
            outbox.post(take(room, || waiting.next()), Instant::now());
            outbox.write(&mut lease);
            assert!(lease.annotations().get(ENQUEUED).is_none_or(|text| text.len() < 2 * MOST_BYTES));
            arrived.extend(read(&lease, &mut next));
        }
        assert_eq!(arrived, sent);
        assert!(lease.annotations().is_empty());
    }
}
