//! The resourceVersion that a new leader or shard owner needs its cache to reach, if possible without a full list.
//!
//! The reflector has two cheap ways to get there:
//!
//! - A *replay* is a new, short watch from the reflector's current version. It replaces a connection that lags.
//! - A [`Snapshot`] can prove that the events up to a version change nothing, so the reflector skips them.

use crate::cache::version_number;

/// After this many replays from the same version, the reflector lists.
const MOST_REPLAYS: u32 = 2;

/// The summary of a consistent list of metadata.
///
/// A watch that has passed `newest` has delivered each listed object in its listed state. If the cache also holds the
/// same number of objects as the list, it has no others, so it equals what the server had at `version`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Snapshot {
    /// The resourceVersion of the list.
    pub version: u64,
    /// The highest resourceVersion of any object in it.
    pub newest: u64,
    pub count: i64,
}

#[derive(Default)]
pub(super) struct CatchUpTarget {
    version: u64,
    snapshot: Option<Snapshot>,
    /// Whether the target was raised after the last call of `approach`.
    pub is_new: bool,
    /// The version at which the last replay began, and how many replays began there.
    replays: (u64, u32),
}

/// How the reflector goes on. `Watch` means as usual, because no target is left to reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Approach {
    Watch,
    Replay,
    List,
}

impl CatchUpTarget {
    pub fn raise(&mut self, version: u64, snapshot: Option<Snapshot>) {
        self.version = self.version.max(version);
        self.snapshot = self.snapshot.into_iter().chain(snapshot).max_by_key(|snapshot| snapshot.version);
        self.is_new = true;
    }

    /// The version to which a watch may skip, if it has come to `reached` and counts `count` objects.
    pub fn skip_from(&self, reached: &str, count: i64) -> Option<u64> {
        let snapshot = self.snapshot.filter(|snapshot| snapshot.count == count)?;
        (snapshot.newest..snapshot.version).contains(&version_number(reached)?).then_some(snapshot.version)
    }

    /// `reached` is `None` if the reflector is about to list anyway. A list reaches any earlier target.
    pub fn approach(&mut self, reached: Option<u64>) -> Approach {
        let Some(reached) = reached.filter(|reached| *reached < self.version) else {
            *self = Self::default();
            return Approach::Watch;
        };
        self.is_new = false;
        self.replays = (reached, if self.replays.0 == reached { self.replays.1 + 1 } else { 1 });
        if self.replays.1 <= MOST_REPLAYS {
            return Approach::Replay;
        }
        *self = Self::default();
        Approach::List
    }
}
