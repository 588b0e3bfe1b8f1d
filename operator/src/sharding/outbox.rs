//! Carries what a member enqueues for the others, in the writes of its Lease that it makes anyway.
//!
//! The annotation `remuda/enqueued` is a JSON array of a number and a list of [`ForwardedEnqueue`]s, which count on from that
//! number. Each stays for a term, within which every member that may work has listed the Leases.

use std::{collections::VecDeque, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::__private::ForwardedEnqueue;
use tokio::time::Instant;

use super::record::set;

const ENQUEUED: &str = "remuda/enqueued";
/// A quarter of what an object's annotations may hold. Further referrals wait for room.
const MOST_BYTES: usize = 64 << 10;
/// No object's key is this long.
const LONGEST_REFERRAL: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    /// The number of the first that is posted.
    first: u64,
    /// Each as JSON, with the time at which it was posted.
    posted: VecDeque<(String, Instant)>,
}

impl Outbox {
    /// Drops what has been posted for `term`, and adds from `waiting` while there is room.
    pub fn write(
        &mut self,
        lease: &mut Lease,
        term: Duration,
        mut waiting: impl FnMut() -> Option<ForwardedEnqueue>,
    ) {
        while self.posted.pop_front_if(|(_, at)| at.elapsed() >= term).is_some() {
            self.first += 1;
        }
        let mut size: usize = self.posted.iter().map(|(json, _)| json.len()).sum();
        while size < MOST_BYTES
            && let Some(referral) = waiting()
        {
            if let Some(json) =
                serde_json::to_string(&referral).ok().filter(|json| json.len() <= LONGEST_REFERRAL)
            {
                size += json.len();
                self.posted.push_back((json, Instant::now()));
            }
        }
        let all: Vec<_> = self.posted.iter().map(|(json, _)| json.as_str()).collect();
        set(lease, ENQUEUED, (!all.is_empty()).then(|| format!("[{},[{}]]", self.first, all.join(","))));
    }
}

/// The referrals in a peer's Lease from the number `next` on, which is moved past them.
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
    fn more_referrals_than_fit_arrive_once_each_and_in_order() {
        let referral = |number| serde_json::from_str(&format!(r#"["pods","shop/web-{number}"]"#)).unwrap();
        let sent: Vec<ForwardedEnqueue> = (0..10_000).map(referral).collect();
        let mut waiting = sent.iter().cloned();
        let mut outbox = Outbox::default();
        let mut lease = Lease::default();
        let mut next = 0;
        let mut arrived = Vec::new();
        for term in [Duration::MAX, Duration::ZERO].repeat(6) {
            outbox.write(&mut lease, term, || waiting.next());
            assert!(lease.annotations().get(ENQUEUED).is_none_or(|text| text.len() < 2 * MOST_BYTES));
            arrived.extend(read(&lease, &mut next));
        }
        assert_eq!(arrived, sent);
        assert!(lease.annotations().is_empty());
    }
}
