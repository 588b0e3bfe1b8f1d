//! A version that a reflector is to reach soon, without listing its objects again.
//!
//! The reflector has two ways to get there:
//!
//! - A *replay* is a new, short watch from where the reflector is. It leaves a lagging connection behind.
//! - A [`Snapshot`] shows that the events up to a version would change nothing, so the reflector can skip them.

use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The shortest watch that gets a bookmark.
pub(super) const REPLAY: Duration = Duration::from_secs(3);
/// After this many replays from one version, only a list will do.
const MOST_FRUITLESS: u32 = 2;

/// What a consistent list of a source's metadata has shown.
///
/// A watch that has passed `newest` has brought each of these objects in its listed state. If it also counts as many
/// objects, it has no others, and so its cache is what the server had at `version`.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Snapshot {
    pub version: u64,
    /// The highest resourceVersion of any object.
    pub newest: u64,
    pub count: i64,
}

#[derive(Default)]
pub(super) struct Goal {
    state: Mutex<State>,
    raised: Notify,
}

#[derive(Default)]
struct State {
    version: u64,
    snapshot: Option<Snapshot>,
    /// Where the last replay began, and how many began there.
    from: u64,
    replays: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Watch,
    Replay,
    List,
}

impl Goal {
    pub fn raise(&self, version: u64, snapshot: Option<Snapshot>) {
        let mut state = self.state.lock();
        state.version = state.version.max(version);
        state.snapshot = state.snapshot.into_iter().chain(snapshot).max_by_key(|snapshot| snapshot.version);
        self.raised.notify_one();
    }

    /// Ends when the present watch should make way for the [next step](Self::next_step).
    pub async fn raised(&self) {
        self.raised.notified().await;
    }

    /// The version to which a watch may skip, if it has come to `reached` and counts `count` objects there.
    pub fn skip_from(&self, reached: u64, count: i64) -> Option<u64> {
        let snapshot = self.state.lock().snapshot?;
        ((snapshot.newest..snapshot.version).contains(&reached) && snapshot.count == count)
            .then_some(snapshot.version)
    }

    /// `reached` is `None` if a list comes next anyway, which passes any goal that was raised before it.
    pub fn next_step(&self, reached: Option<u64>) -> Step {
        let mut state = self.state.lock();
        self.raised().now_or_never();
        let Some(reached) = reached.filter(|reached| *reached < state.version) else {
            *state = State::default();
            return Step::Watch;
        };
        state.replays = if state.from == reached { state.replays + 1 } else { 1 };
        state.from = reached;
        if state.replays <= MOST_FRUITLESS {
            return Step::Replay;
        }
        *state = State::default();
        Step::List
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_skips_only_from_a_state_that_equals_the_snapshot() {
        let goal = Goal::default();
        goal.raise(20, Some(Snapshot { version: 20, newest: 10, count: 2 }));
        assert_eq!(goal.skip_from(10, 2), Some(20));
        assert_eq!(goal.skip_from(9, 2), None, "an update has yet to arrive");
        assert_eq!(goal.skip_from(12, 3), None, "a delete has yet to arrive");
        assert_eq!(goal.skip_from(21, 2), None, "the watch must not go back");
    }
}
