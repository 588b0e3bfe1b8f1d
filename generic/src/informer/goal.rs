//! A version that a reflector is to reach soon, without a list.
//!
//! It does so by a *replay*: a new, short watch from where it is, which leaves a lagging watch behind. Versions
//! that bring this source no event are passed in one of two ways:
//!
//! - The server sends a bookmark 2 s before a watch ends, but only if it has moved on since the watch began.
//! - A replay that the server ends without a word shows that it had nothing for us up to where it was known to be.

use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The shortest watch that gets a bookmark.
pub(super) const REPLAY: Duration = Duration::from_secs(3);
/// A server takes less than this to send the first event that it has.
pub(super) const SILENCE: Duration = Duration::from_secs(1);
/// After this many replays from one version, only a list will do.
const MOST_FRUITLESS: u32 = 2;

/// How far a source must come.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Target {
    /// The version of a change, which must arrive.
    pub event: u64,
    /// A version that the server has been seen to serve watches up to.
    pub served: u64,
}

#[derive(Default)]
pub(super) struct Goal {
    state: Mutex<State>,
    raised: Notify,
}

#[derive(Default)]
struct State {
    target: Target,
    /// Where the last replay began, and how many began there.
    from: u64,
    replays: u32,
    /// What was known to be served before the present watch began, if that is a replay.
    replaying: u64,
    /// No event up to this version is still to come.
    passed: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Watch,
    Replay,
    List,
}

impl Target {
    /// The version that the source's watch must itself have reached.
    fn beyond(self, passed: u64) -> u64 {
        if passed >= self.served { self.event } else { self.event.max(self.served) }
    }
}

impl Goal {
    pub fn raise(&self, to: Target) {
        let mut state = self.state.lock();
        state.target.event = state.target.event.max(to.event);
        state.target.served = state.target.served.max(to.served);
        self.raised.notify_one();
    }

    /// Ends when the present watch should make way for the [next step](Self::next_step).
    pub async fn raised(&self) {
        self.raised.notified().await;
    }

    /// The version that the source must have reached to have met `target`.
    pub fn version_for(&self, target: Target) -> u64 {
        target.beyond(self.state.lock().passed)
    }

    /// Notes that the server has ended the present watch in good order, with no event for at least [`SILENCE`].
    pub fn note_silence(&self) {
        let mut state = self.state.lock();
        state.passed = state.passed.max(state.replaying);
    }

    /// `reached` is `None` if a list comes next anyway, which passes any goal that was raised before it.
    pub fn next_step(&self, reached: Option<u64>) -> Step {
        let mut state = self.state.lock();
        self.raised().now_or_never();
        // A list may come from a restored server, whose versions mean something else.
        let passed = reached.map_or(0, |_| state.passed);
        let Some(reached) = reached.filter(|reached| *reached < state.target.beyond(passed)) else {
            *state = State { passed, ..State::default() };
            return Step::Watch;
        };
        state.replays = if state.from == reached { state.replays + 1 } else { 1 };
        state.from = reached;
        state.replaying = state.target.served;
        if state.replays <= MOST_FRUITLESS {
            return Step::Replay;
        }
        *state = State::default();
        Step::List
    }
}
