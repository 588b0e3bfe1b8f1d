//! A version that a reflector is to reach soon, without a list.
//!
//! It does so by a *replay*: a new watch from where it is, which leaves a lagging connection behind. The server sends
//! a bookmark 2 s before a watch ends, so a short one also passes the versions that bring this source no event.

use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The shortest watch that gets a bookmark.
pub(super) const REPLAY: Duration = Duration::from_secs(3);
/// After this many replays in a row that bring nothing, the server is taken to send no bookmarks.
const MOST_FRUITLESS: u32 = 2;

#[derive(Default)]
pub(super) struct Goal {
    state: Mutex<State>,
    raised: Notify,
}

#[derive(Default)]
struct State {
    version: u64,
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
    pub fn raise(&self, version: u64) {
        let mut state = self.state.lock();
        state.version = state.version.max(version);
        self.raised.notify_one();
    }

    /// Ends when the present watch should make way for the [next step](Self::next_step).
    pub async fn raised(&self) {
        self.raised.notified().await;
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
