//! Decides when to list, when to watch, and how long to wait after a failure, for one namespace or for all.
//!
//! A list is expensive, so a watch that fails is resumed from its last resourceVersion. The reflector lists again only if
//! the server cannot continue from that version, or was restored from a backup.

use std::{mem::take, time::Duration};

use remuda_rest::{
    __private::{EventType, doubled},
    ErrorKind,
};
use tokio::time::Instant;

use super::{
    Snapshot,
    liveness::WatchLiveness,
    target::{Approach, CatchUpTarget},
};
use crate::{ClientError, Timeouts, cache::version_number};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After this many failures in a row that the resourceVersion may have caused, the reflector lists.
const MOST_UNEXPLAINED_FAILURES: u32 = 5;
/// The lifetime of a watch that is opened only to catch up. It is the shortest in which the server sends a bookmark.
const REPLAY_LIFETIME: Duration = Duration::from_secs(3);
/// A watch that lasts this long, or for nearly its whole lifetime, resets the backoff.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);
/// The server takes less than this to send an event that it already has.
const SHORTEST_SILENCE: Duration = Duration::from_secs(1);
/// Nobody can restore etcd in a gap this short between two watches. The longer gap applies behind a proxy that holds back
/// the response headers, because it takes 3 s to find that out.
const SAFE_GAP: Duration = Duration::from_secs(1);
const SAFE_GAP_BEHIND_PROXY: Duration = Duration::from_secs(4);
/// A first list that has waited longer than this for its watch is too old to start handlers on.
const OLDEST_LIST: Duration = Duration::from_secs(120);

/// What the reflector is told. The first two are commands, which can come at any time. The others answer a
/// [`ReflectorRequest`].
#[derive(Debug)]
pub enum ReflectorEvent<'a> {
    RelistRequested,
    TargetRaised(u64, Option<Snapshot>),
    /// The reflector starts, or its `Sleep` is over.
    Woke,
    Listed {
        version: String,
        count: i64,
    },
    RestoreChecked {
        was_restored: bool,
    },
    /// `is_held`: a proxy holds back the headers. `is_awaited`: the cache's readers still wait for the first list.
    WatchOpened {
        is_held: bool,
        is_awaited: bool,
    },
    /// A `List`, `CheckForRestore` or `OpenWatch` failed.
    Failed(ClientError),
    /// The cache has taken in a watch event with this resourceVersion.
    Received(EventType, &'a str),
    WatchEnded {
        error: Option<ClientError>,
        is_pinged: bool,
    },
    /// Whether the cache agreed to a `SkipTo`.
    Skipped(bool),
}

/// What the caller does next, and reports the result of. `List`, `OpenWatch` and `Sleep` close any open watch.
#[derive(Debug, PartialEq, Eq)]
pub enum ReflectorRequest {
    /// List, and keep the objects aside until [`ReflectorEffect::CommitList`].
    List,
    /// Ask whether the server still has the history that led to `version`, at which there were `count` objects.
    CheckForRestore {
        version: u64,
        count: i64,
    },
    OpenWatch {
        version: String,
        lifetime: Duration,
        is_replay: bool,
    },
    /// Read the open watch, and fail with a timeout if it sends nothing for `max_silence`.
    ReadWatch {
        max_silence: Option<Duration>,
        had_events: bool,
    },
    /// Have the cache count this version as reached, without the events before it.
    SkipTo(u64),
    Sleep(Duration),
}

/// What the caller does at once, before the request.
#[derive(Debug)]
pub enum ReflectorEffect {
    /// Make the cache equal to the last list, which has this resourceVersion.
    CommitList(String),
    /// A watch is open, so any reported failure is over.
    ReportWatching,
    ReportFailure(ClientError, Severity),
    /// The server cannot be reached, so it may come back restored.
    NoteOutage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    /// One expired version or one broken connection, which readiness ignores.
    Routine,
    Failing,
    /// The permission to watch was revoked, so the cache must stop answering for this namespace.
    Revoked,
}

#[derive(Debug)]
pub struct ReflectorStep {
    pub effects: Vec<ReflectorEffect>,
    pub request: ReflectorRequest,
}

/// The request that is under way.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Sleeping,
    Listing,
    CheckingForRestore {
        is_watch_open: bool,
    },
    Opening,
    Watching,
    Skipping {
        version: u64,
        is_watch_open: bool,
    },
}

/// The watch that is being opened or read.
#[derive(Default)]
struct Attempt {
    lifetime: Duration,
    is_replay: bool,
    /// Whether it continues an earlier attempt, rather than a list that was made for it.
    is_resumed: bool,
    healthy_at: Option<Instant>,
    had_events: bool,
}

#[derive(Default)]
pub struct Reflector {
    timeouts: Timeouts,
    has_dynamic_namespaces: bool,
    random: fastrand::Rng,
    state: State,
    attempt: Attempt,
    effects: Vec<ReflectorEffect>,
    /// The resourceVersion at which the next watch starts, and the number of objects there. `None` calls for a list.
    position: Option<(String, i64)>,
    is_cache_filled: bool,
    /// When a first list ended, if it is not committed yet. Without a watch it would be stale from its first moment.
    uncommitted_since: Option<Instant>,
    is_relist_requested: bool,
    target: CatchUpTarget,
    liveness: WatchLiveness,
    /// The last moment at which the server was known not to have been restored.
    verified_at: Option<Instant>,
    /// Whether the server has been unreachable since a watch last opened.
    had_outage: bool,
    had_no_connection: bool,
    failures: u32,
    unexplained_failures: u32,
}

impl Reflector {
    /// Send it [`ReflectorEvent::Woke`] first. `seed` decides the jitter.
    pub fn new(timeouts: Timeouts, has_dynamic_namespaces: bool, seed: u64) -> Self {
        Self { timeouts, has_dynamic_namespaces, random: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    /// Records a command without acting on it yet, so that several commands lead to one list or one replay.
    pub fn note_command(&mut self, command: &ReflectorEvent<'_>) {
        match *command {
            ReflectorEvent::RelistRequested => self.is_relist_requested = true,
            ReflectorEvent::TargetRaised(version, snapshot) => self.target.raise(version, snapshot),
            _ => {}
        }
    }

    /// Takes one event. `None` means that the request under way goes on.
    pub fn handle(&mut self, event: ReflectorEvent<'_>, now: Instant) -> Option<ReflectorStep> {
        let request = match (self.state, event) {
            (state, command @ (ReflectorEvent::RelistRequested | ReflectorEvent::TargetRaised(..))) => {
                self.note_command(&command);
                (state == State::Watching).then(|| self.start_attempt(now))?
            }
            (State::Sleeping, ReflectorEvent::Woke) => self.start_attempt(now),
            (State::Listing, ReflectorEvent::Listed { version, count }) => {
                match self.is_cache_filled {
                    true => self.effects.push(ReflectorEffect::CommitList(version.clone())),
                    false => self.uncommitted_since = Some(now),
                }
                (self.position, self.had_outage) = (Some((version, count)), false);
                self.prepare_watch(now)
            }
            (State::Listing, ReflectorEvent::Failed(error)) => self.back_off(error),
            (
                State::CheckingForRestore { is_watch_open },
                ReflectorEvent::RestoreChecked { was_restored },
            ) => self.after_restore_check(was_restored, is_watch_open, now),
            (State::CheckingForRestore { .. }, ReflectorEvent::Failed(error)) => {
                self.note_unanswered(&error);
                if !is_connection_error(&error) && !has_code(&error, &[429]) {
                    self.note_unexplained_failure();
                }
                self.back_off(error)
            }
            (State::Opening, ReflectorEvent::WatchOpened { is_held, is_awaited }) => {
                let gap = if is_held { SAFE_GAP_BEHIND_PROXY } else { SAFE_GAP };
                let is_continuous = !self.attempt.is_resumed
                    || self.verified_at.take().is_some_and(|verified| now - verified < gap)
                    || (self.uncommitted_since.is_some() && !self.had_outage);
                match is_continuous {
                    true => self.use_watch(is_awaited, now),
                    false => self.check_for_restore(true, now),
                }
            }
            (State::Opening, ReflectorEvent::Failed(error)) => {
                self.note_unanswered(&error);
                self.after_watch_failure(error)
            }
            (State::Watching, ReflectorEvent::Received(kind, version)) => {
                let (reached, count) = self.position.as_mut()?;
                version.clone_into(reached);
                *count += i64::from(kind == EventType::Added) - i64::from(kind == EventType::Deleted);
                self.attempt.had_events = true;
                self.try_skip(true)?
            }
            (State::Watching, ReflectorEvent::WatchEnded { error, is_pinged }) => {
                self.after_watch(error, is_pinged, now)
            }
            (State::Skipping { version, is_watch_open }, ReflectorEvent::Skipped(is_skipped)) => {
                match (self.position.as_mut().filter(|_| is_skipped), is_watch_open) {
                    // The next watch starts there, so that it delivers no object that came and went in between.
                    (Some((reached, _)), _) => {
                        *reached = version.to_string();
                        self.start_attempt(now)
                    }
                    (None, true) => self.read_watch(now),
                    (None, false) => self.plan_attempt(now),
                }
            }
            _ => return None,
        };
        Some(ReflectorStep { effects: take(&mut self.effects), request })
    }

    fn require_list(&mut self) {
        (self.position, self.uncommitted_since) = (None, None);
        (self.had_no_connection, self.unexplained_failures) = (false, 0);
    }

    fn start_attempt(&mut self, now: Instant) -> ReflectorRequest {
        if take(&mut self.is_relist_requested) {
            self.require_list();
        }
        self.try_skip(false).unwrap_or_else(|| self.plan_attempt(now))
    }

    fn try_skip(&mut self, is_watch_open: bool) -> Option<ReflectorRequest> {
        let (reached, count) = self.position.as_ref()?;
        let version = self.target.skip_from(reached, *count)?;
        self.state = State::Skipping { version, is_watch_open };
        Some(ReflectorRequest::SkipTo(version))
    }

    fn plan_attempt(&mut self, now: Instant) -> ReflectorRequest {
        let approach =
            self.target.approach(self.position.as_ref().and_then(|(version, _)| version_number(version)));
        if approach == Approach::List {
            self.require_list();
        }
        let (is_replay, jitter) = (approach == Approach::Replay, self.random.f64());
        let lifetime =
            if is_replay { REPLAY_LIFETIME } else { self.liveness.next_lifetime(&self.timeouts, jitter) };
        self.attempt =
            Attempt { lifetime, is_replay, is_resumed: self.position.is_some(), ..Attempt::default() };
        if self.attempt.is_resumed {
            return self.prepare_watch(now);
        }
        self.state = State::Listing;
        ReflectorRequest::List
    }

    fn prepare_watch(&mut self, now: Instant) -> ReflectorRequest {
        self.attempt.healthy_at = Some(now + HEALTHY_WATCH.min(self.attempt.lifetime.mul_f64(0.9)));
        // The check is a cheaper way than a watch to learn whether the server is back.
        if take(&mut self.had_no_connection) { self.check_for_restore(false, now) } else { self.open_watch() }
    }

    fn open_watch(&mut self) -> ReflectorRequest {
        self.state = State::Opening;
        let version = self.position.as_ref().map(|(version, _)| version.clone()).unwrap_or_default();
        ReflectorRequest::OpenWatch {
            version,
            lifetime: self.attempt.lifetime,
            is_replay: self.attempt.is_replay,
        }
    }

    fn check_for_restore(&mut self, is_watch_open: bool, now: Instant) -> ReflectorRequest {
        match self.position.as_ref().and_then(|(version, count)| Some((version_number(version)?, *count))) {
            Some((version, count)) => {
                self.state = State::CheckingForRestore { is_watch_open };
                ReflectorRequest::CheckForRestore { version, count }
            }
            // Versions that are not numbers cannot be compared, so any outage counts as a restore.
            None => self.after_restore_check(self.had_outage, is_watch_open, now),
        }
    }

    fn after_restore_check(
        &mut self,
        was_restored: bool,
        is_watch_open: bool,
        now: Instant,
    ) -> ReflectorRequest {
        if was_restored {
            self.require_list();
            self.start_attempt(now)
        } else if is_watch_open {
            self.use_watch(false, now)
        } else {
            self.verified_at = Some(now);
            self.open_watch()
        }
    }

    /// Commits a first list, now that its watch is open.
    fn use_watch(&mut self, is_awaited: bool, now: Instant) -> ReflectorRequest {
        if let Some((listed, (version, _))) = self.uncommitted_since.take().zip(self.position.as_ref()) {
            // While the cache was failing, a caller that asked for a newer list was told that the cache answers no read.
            // That caller has gone on, so the older list must not become readable.
            let was_failing = self.attempt.is_resumed || !is_awaited;
            if was_failing && (now - listed >= OLDEST_LIST || self.is_relist_requested) {
                self.require_list();
                return self.start_attempt(now);
            }
            self.effects.push(ReflectorEffect::CommitList(version.clone()));
            self.is_cache_filled = true;
        }
        (self.had_outage, self.verified_at) = (false, None);
        self.effects.push(ReflectorEffect::ReportWatching);
        self.read_watch(now)
    }

    fn read_watch(&mut self, now: Instant) -> ReflectorRequest {
        if self.is_relist_requested || self.target.is_new {
            return self.start_attempt(now);
        }
        self.state = State::Watching;
        ReflectorRequest::ReadWatch { max_silence: self.max_silence(), had_events: self.attempt.had_events }
    }

    /// `None` for a brief watch, which only has to end on time.
    fn max_silence(&self) -> Option<Duration> {
        let silence = self.timeouts.silence.max(SHORTEST_SILENCE);
        (!self.attempt.is_replay && self.attempt.lifetime > silence).then_some(silence)
    }

    fn after_watch(&mut self, error: Option<ClientError>, is_pinged: bool, now: Instant) -> ReflectorRequest {
        let Attempt { had_events, healthy_at, .. } = self.attempt;
        let was_healthy = Some(now) >= healthy_at;
        if was_healthy {
            self.failures = 0;
        }
        if was_healthy || had_events {
            self.unexplained_failures = 0;
        }
        match error {
            // A restored server sends nothing on a watch from a version that it has not reached. So `verified_at` stays
            // unset, and the next attempt checks for a restore.
            Some(error) if matches!(error.kind(), ErrorKind::TimedOut(_)) => {
                if self.liveness.note_timeout(had_events) {
                    return self.start_attempt(now);
                }
                self.require_list();
                self.back_off(error)
            }
            error => {
                self.liveness.note_end(is_pinged, had_events);
                match error {
                    Some(error) => self.after_watch_failure(error),
                    None if !was_healthy => self.sleep(Duration::ZERO),
                    None => {
                        // The events of a long watch may have come before a restore, so only a brief one proves anything.
                        self.verified_at = (had_events && self.max_silence().is_none()).then_some(now);
                        self.start_attempt(now)
                    }
                }
            }
        }
    }

    fn note_unanswered(&mut self, error: &ClientError) {
        (self.had_no_connection, self.verified_at) = (is_connection_error(error), None);
        if is_outage(error) {
            self.had_outage = true;
            self.effects.push(ReflectorEffect::NoteOutage);
        }
    }

    fn note_unexplained_failure(&mut self) {
        self.unexplained_failures += 1;
        if self.unexplained_failures >= MOST_UNEXPLAINED_FAILURES {
            self.require_list();
        }
    }

    fn after_watch_failure(&mut self, error: ClientError) -> ReflectorRequest {
        let details = error.status().into_iter().flat_map(|status| &status.details);
        let is_too_new = details
            .flat_map(|details| &details.causes)
            .any(|cause| cause.reason == "ResourceVersionTooLarge");
        if error.is_expired() || error.is_not_served() || is_too_new {
            self.require_list();
        } else if !is_outage(&error) && !has_code(&error, &[401, 403, 429]) {
            self.note_unexplained_failure();
        }
        self.back_off(error)
    }

    fn back_off(&mut self, error: ClientError) -> ReflectorRequest {
        let retry_after = error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER);
        // Gateways answer 502 or 504 when they cut an idle connection.
        let can_resume =
            self.position.is_some() && (is_connection_error(&error) || has_code(&error, &[429, 502, 504]));
        let severity = if self.failures == 0 && self.is_cache_filled && (error.is_expired() || can_resume) {
            Severity::Routine
        } else if error.is_forbidden() && self.has_dynamic_namespaces && take(&mut self.is_cache_filled) {
            // Readiness ignores one forbidden namespace, so nobody would learn that the cache has gone stale.
            self.require_list();
            Severity::Revoked
        } else {
            Severity::Failing
        };
        self.effects.push(ReflectorEffect::ReportFailure(error, severity));
        self.sleep(retry_after)
    }

    fn sleep(&mut self, at_least: Duration) -> ReflectorRequest {
        self.failures = self.failures.saturating_add(1);
        self.state = State::Sleeping;
        let longest = doubled(FIRST_BACKOFF, self.failures).min(self.timeouts.reconnect);
        ReflectorRequest::Sleep(at_least + longest.mul_f64(0.5 + self.random.f64() / 2.0))
    }
}

fn has_code(error: &ClientError, codes: &[u16]) -> bool {
    error.status().is_some_and(|status| codes.contains(&status.code))
}

fn is_connection_error(error: &ClientError) -> bool {
    matches!(error.kind(), ErrorKind::Connection(_))
}

/// Whether the API server could not be reached, by this process or by a gateway.
fn is_outage(error: &ClientError) -> bool {
    is_connection_error(error)
        || matches!(error.kind(), ErrorKind::TimedOut(_))
        || has_code(error, &[502, 503, 504])
}
