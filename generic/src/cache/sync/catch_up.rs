//! Decides when a cache shows everything that the previous leader or shard owner wrote, however far its watch lags.
//!
//! The cache gets a resourceVersion to reach, from the previous owner's [`Handover`] or else from a consistent read. That
//! version is never lowered. In particular, the version of the API server's watch cache proves nothing, because that cache
//! can lag behind etcd. If the watch does not get there promptly, the reflector is given the version as a
//! [target](super::target). A full list is the last resort: for versions that are not numbers, or if all else times out.

use std::time::Duration;

use tokio::time::Instant;

use super::{Handover, Snapshot};
use crate::cache::RequiredVersions;

/// A watch that does not lag delivers a change within this time.
pub(crate) const PROMPT_DELIVERY: Duration = Duration::from_millis(250);

/// The state of one namespace of a cache, or of all namespaces if it has a single watch.
#[derive(Debug, Clone, Copy)]
pub struct CacheProgress {
    /// The last resourceVersion from its list or watch. `None` before the first list, or if that is not a number.
    pub reached: Option<u64>,
    pub has_listed: bool,
    /// Whether it holds a list that began after the catch-up did.
    pub has_fresh_list: bool,
    /// Whether it has nothing that could be stale: it left the scope, is forbidden, failed to fill, or is not served.
    pub answers_no_read: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum CatchUpAction {
    /// Read etcd's current resourceVersion, and answer with [`CatchUpAnswer::Version`].
    ReadVersion,
    /// List the metadata, and answer with [`CatchUpAnswer::Snapshot`].
    TakeSnapshot,
    /// Send the reflector a `TargetRaised`.
    RaiseTarget(u64, Option<Snapshot>),
    /// Send the reflector a `RelistRequested`.
    RequestList,
}

/// The result of a request. `None` stands for a failure.
#[derive(Debug, Clone, Copy)]
pub enum CatchUpAnswer {
    Version(Option<u64>),
    Snapshot(Option<Snapshot>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    AwaitingFirstList,
    ReadingVersion,
    /// An event has the target's version, so a watch that does not lag is about to get there.
    AwaitingEvent {
        target: u64,
        until: Instant,
    },
    /// No event need have the target's version, so a quiet watch may never get there by itself.
    TakingSnapshot {
        target: u64,
    },
    AwaitingReflector {
        target: u64,
        until: Instant,
    },
    AwaitingList,
    Done,
}

#[derive(Debug)]
pub struct CatchUp {
    state: State,
    /// What the previous owner recorded for this watch.
    recorded: RequiredVersions,
    /// Whether the previous owner may have written more than it recorded.
    must_ask_server: bool,
    reflector_timeout: Duration,
}

impl CatchUp {
    /// `watch_id` names the watch in the handover. The reflector gets `reflector_timeout` to reach a target.
    pub fn new(handover: &Handover, watch_id: u64, reflector_timeout: Duration) -> Self {
        let recorded = handover
            .released
            .as_ref()
            .map_or(Some(RequiredVersions::default()), |all| all.get(&watch_id).copied());
        let must_ask_server = recorded.is_none() || handover.has_expired;
        Self {
            state: State::AwaitingFirstList,
            recorded: recorded.unwrap_or_default(),
            must_ask_server,
            reflector_timeout,
        }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// When [`step`](Self::step) must be called, even if nothing has changed.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::AwaitingEvent { until, .. } | State::AwaitingReflector { until, .. } => Some(until),
            _ => None,
        }
    }

    /// Call at the start, after each change in the cache, at the deadline, and with each answer.
    pub fn step(
        &mut self,
        answer: Option<CatchUpAnswer>,
        cache: CacheProgress,
        now: Instant,
    ) -> Option<CatchUpAction> {
        use CatchUpAction::{RaiseTarget, ReadVersion, RequestList, TakeSnapshot};
        let has_reached = |target| cache.reached >= Some(target);
        let aim_at = |target| match target {
            _ if has_reached(target) => (State::Done, None),
            _ if target <= self.recorded.changed => {
                (State::AwaitingEvent { target, until: now + PROMPT_DELIVERY }, None)
            }
            _ => (State::TakingSnapshot { target }, Some(TakeSnapshot)),
        };
        let raise = |target, snapshot| {
            (
                State::AwaitingReflector { target, until: now + self.reflector_timeout },
                Some(RaiseTarget(target, snapshot)),
            )
        };
        let list = (State::AwaitingList, Some(RequestList));
        let action;
        (self.state, action) = match (self.state, answer) {
            (State::Done, _) => return None,
            _ if cache.has_fresh_list => (State::Done, None),
            (State::AwaitingList, _) if cache.answers_no_read => (State::Done, None),
            // The request keeps an older list, which still waits for its watch, from being committed later.
            _ if cache.answers_no_read => (State::Done, Some(RequestList)),
            (State::AwaitingFirstList, _) if !cache.has_listed => return None,
            (State::AwaitingFirstList, _) if cache.reached.is_none() => list,
            (State::AwaitingFirstList, _) if self.must_ask_server => {
                (State::ReadingVersion, Some(ReadVersion))
            }
            (State::AwaitingFirstList, _) => aim_at(self.recorded.changed.max(self.recorded.listed)),
            (State::ReadingVersion, Some(CatchUpAnswer::Version(version))) => version.map_or(list, aim_at),
            (
                State::AwaitingEvent { target, .. }
                | State::TakingSnapshot { target }
                | State::AwaitingReflector { target, .. },
                _,
            ) if has_reached(target) => (State::Done, None),
            (State::AwaitingEvent { target, until }, _) if now >= until => raise(target, None),
            (State::TakingSnapshot { target }, Some(CatchUpAnswer::Snapshot(snapshot))) => {
                snapshot.map_or(list, |snapshot| raise(target, Some(snapshot)))
            }
            (State::AwaitingReflector { until, .. }, _) if now >= until => list,
            _ => return None,
        };
        action
    }
}
