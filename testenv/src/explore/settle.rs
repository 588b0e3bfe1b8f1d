//! Detects when an explorer run has settled, so that its state can be compared.
//!
//! A run has settled when the operator has no request or key in progress and no timer worth waiting for, no handler says
//! that it waits for something, Kubernetes' controllers are done with the run's objects, each watch has caught up with the
//! server, and nothing changed while all that was checked.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use remuda_generic::__private::{Pending, TimersOf};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Check, Exploration,
    check::Skipped,
    controllers::{Controllers, Unfinished},
    instance::Instance,
    journal::Journal,
    objects::{ObjectClient, RunSnapshot},
    watches::Watch,
};
use crate::{Result, admin::meta};

/// A timer that is further away than this is assumed to be periodic, and is not waited for.
const HORIZON: Duration = Duration::from_secs(10);
/// A timer that keeps firing for this long without changing anything is assumed to be periodic too. A busy thread is
/// waited for just as long.
pub(super) const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// A handler that waits for something runs at least this often, whatever delay it has asked for.
const WAITING_POLL: Duration = Duration::from_millis(500);
const SERVER_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// How long one unfinished object is polled before all objects are read again.
const LONGEST_AWAIT: Duration = Duration::from_secs(1);

/// What a run is doing. The strings say why the run has not settled.
pub(super) enum Activity {
    Busy(String),
    /// Waiting would not help.
    Stuck(String),
    /// The only work left is a key that keeps failing, which a later step may fix.
    Failing,
    /// The only work left is this key, which has said for too long that it waits for something.
    Waiting(String),
    Settled(RunSnapshot),
}

pub(super) struct SettleDetector<'a> {
    server: &'a ObjectClient,
    journal: &'a Journal,
    skipped: &'a Skipped,
    quiet_period: Duration,
    /// When a handler has waited for too long.
    wait_deadline: Instant,
    pub horizon: Duration,
    /// How long a key must keep failing and change nothing before that is tolerated.
    pub failing_limit: Duration,
    pub deadline: Instant,
    pub tolerates_failures: bool,
    /// The time of the run's last activity. The next two fields are reset when it changes.
    changed_at: Instant,
    /// The first due time that was seen for each key.
    timers: HashMap<String, Instant>,
    computing_since: Option<Instant>,
    /// The object that Kubernetes' controllers still have to change, and when that was noticed.
    awaited: Option<(Unfinished, Instant)>,
}

impl<'a> SettleDetector<'a> {
    pub fn new(
        server: &'a ObjectClient,
        journal: &'a Journal,
        options: &'a Exploration<'_>,
        tolerates_failures: bool,
        longest_wait: Duration,
    ) -> Self {
        Self {
            server,
            journal,
            quiet_period: options.quiet_period,
            horizon: HORIZON,
            failing_limit: IDLE_LIMIT,
            deadline: Instant::now() + options.patience + options.quiet_period,
            tolerates_failures,
            skipped: &options.skipped,
            wait_deadline: Instant::now() + longest_wait,
            changed_at: journal.changed_at(),
            timers: HashMap::new(),
            computing_since: None,
            awaited: None,
        }
    }

    /// Checks the run once. `instance` is `None` while the operator is down.
    pub async fn activity(&mut self, instance: Option<&Instance>) -> Result<Activity> {
        let changed_at = self.journal.changed_at();
        if std::mem::replace(&mut self.changed_at, changed_at) != changed_at {
            self.timers.clear();
            self.computing_since = None;
        }
        if let Some(activity @ (Activity::Busy(_) | Activity::Stuck(_))) = self.operator_activity(instance) {
            return Ok(activity);
        }
        if let Some(why) = self.poll_awaited().await? {
            return Ok(Activity::Busy(why));
        }
        if !self.journal.entries.lock().evictions.is_empty() {
            return Ok(Activity::Busy("Pods keep being evicted".to_owned()));
        }
        if changed_at.elapsed() < SERVER_POLL || self.journal.changed_at() != changed_at {
            return Ok(Activity::Busy("the objects keep changing".to_owned()));
        }

        let mut snapshot = self.server.snapshot(self.journal).await?;
        if let Some(busy) = self.check_server(&snapshot, &[]).await? {
            return Ok(busy);
        }
        // The watches are checked after the snapshot, so that the operator has received everything in the snapshot.
        let watches = instance.map(|instance| instance.interceptor.watches.open()).unwrap_or_default();
        let list = async |watch: &Arc<Watch>| match snapshot.listed.get(&watch.target.list_path()) {
            Some(listed) => Ok(listed.clone()),
            None => self.server.list_metadata(&watch.target.list_path()).await,
        };
        let lists = try_join_all(watches.iter().map(list)).await?;
        let mut watched = Vec::new();
        for (watch, mut listed) in watches.iter().zip(lists) {
            listed.retain(|it| self.journal.shows(&watch.target, meta(it, "namespace"), meta(it, "name")));
            if !watch.has_reached(&listed) {
                return Ok(Activity::Busy(format!("the watch of {} is behind", watch.target.id.resource)));
            }
            watched.extend(listed);
        }
        if let Some(busy) = self.check_server(&snapshot, &watched).await? {
            return Ok(busy);
        }
        let activity = self.operator_activity(instance);
        if self.journal.changed_at() != changed_at {
            return Ok(Activity::Busy("the objects keep changing".to_owned()));
        }
        snapshot.has_errors = instance.is_some_and(|instance| !instance.errors().is_empty());
        Ok(activity.unwrap_or(Activity::Settled(snapshot)))
    }

    async fn check_server(&mut self, snapshot: &RunSnapshot, watched: &[Value]) -> Result<Option<Activity>> {
        let Some(mut unfinished) = Controllers(self.server).unfinished(snapshot, watched).await? else {
            return Ok(None);
        };
        unfinished.why.insert_str(0, "Kubernetes is not done with ");
        let busy = Activity::Busy(unfinished.why.clone());
        self.awaited = Some((unfinished, Instant::now()));
        Ok(Some(busy))
    }

    /// Reads only the object that was unfinished, which is cheaper than reading all. Returns the reason if it is still
    /// unfinished.
    async fn poll_awaited(&mut self) -> Result<Option<String>> {
        let Some((unfinished, since)) = self.awaited.take() else { return Ok(None) };
        sleep((since.elapsed() / 2).clamp(SERVER_POLL * 2, LONGEST_POLL)).await;
        let Some((id, path, version)) = &unfinished.at else { return Ok(None) };
        let Some(live) = self.server.get(path).await? else { return Ok(None) };
        Controllers(self.server).replace_stuck_pods(id, &live).await?;
        let is_unchanged = live["metadata"]["resourceVersion"] == *version && since.elapsed() < LONGEST_AWAIT;
        if !is_unchanged && Controllers(self.server).is_rolling_out(id, &live).is_none() {
            return Ok(None);
        }
        let why = unfinished.why.clone();
        self.awaited = Some((unfinished, since));
        Ok(Some(why))
    }

    /// `None` if the operator has nothing to do. Work moves from an event to a key to a request, so it is looked for in
    /// that order, and cannot be missed in transit.
    fn operator_activity(&mut self, instance: Option<&Instance>) -> Option<Activity> {
        let instance = instance?;
        let busy = |why: &str| Some(Activity::Busy(why.to_owned()));
        if instance.interceptor.shut.is_cancelled() {
            return busy("the operator has crashed");
        }
        if instance.is_starting() {
            return busy("the program has made no request");
        }
        if let Some(resource) = instance.interceptor.watches.interrupted() {
            return busy(&format!("the operator has yet to watch {resource} again"));
        }
        let watches = instance.interceptor.watches.open();
        if let Some(watch) = watches.iter().find(|watch| watch.next_is_held_back() == Some(false)) {
            return busy(&format!("the operator has yet to read its watch of {}", watch.target.id.resource));
        }
        // A key that waits for a retry may need exactly the events that are held back, so it is not waited for.
        let is_lagging = watches.iter().any(|watch| watch.next_is_held_back() == Some(true));
        let mut pending = instance.pending();
        pending.retain(|work| !is_lagging || work.due.is_none());
        if pending.iter().any(|work| self.is_waiting(work)) {
            instance.advance_timers(WAITING_POLL, TimersOf::WaitingKeys);
            // The run needs some time to settle after the wait.
            self.deadline = self.deadline.max(self.wait_deadline + HORIZON);
        }
        let urgency = |activity: &Activity| match activity {
            Activity::Busy(_) => 0,
            Activity::Stuck(_) => 1,
            Activity::Waiting(_) => 2,
            _ => 3,
        };
        let activity = pending.iter().filter_map(|work| self.classify(work)).min_by_key(urgency);
        if matches!(activity, Some(Activity::Busy(_))) {
            return activity;
        }
        if !instance.interceptor.unanswered.is_empty() {
            return busy("a request is under way");
        }
        if instance.is_computing()
            && self.computing_since.get_or_insert_with(Instant::now).elapsed() < IDLE_LIMIT
        {
            return busy("a task is running");
        }
        if self.changed_at.elapsed() < self.quiet_period {
            return busy("the operator is never quiet for long enough");
        }
        activity
    }

    fn is_waiting(&self, work: &Pending) -> bool {
        work.is_waiting && work.error.is_none() && !self.skipped.has(Check::Waiting, kind_in(&work.what))
    }

    /// `None` if this work is not worth waiting for.
    fn classify(&mut self, work: &Pending) -> Option<Activity> {
        let what = &work.what;
        let Some(due) = work.due else { return Some(Activity::Busy(format!("{what} is not done"))) };
        if self.is_waiting(work) {
            return Some(match Instant::now() < self.wait_deadline {
                true => Activity::Busy(format!("{what} waits for something")),
                false => Activity::Waiting(what.clone()),
            });
        }
        let has_fired = *self.timers.entry(what.clone()).or_insert(due) != due;
        let is_idle = has_fired && self.changed_at.elapsed() >= IDLE_LIMIT;
        let keeps_failing = has_fired && self.changed_at.elapsed() >= self.failing_limit;
        let is_far = due > Instant::now() + self.horizon;
        let (why, is_stuck) = match &work.error {
            Some(_) if self.tolerates_failures && (is_far || keeps_failing) => {
                return Some(Activity::Failing);
            }
            Some(_) => (format!("{what} keeps failing"), has_fired && is_far),
            None if work.is_paced => (format!("{what} keeps writing"), is_far),
            None if is_far || is_idle => return None,
            None => (format!("{what} keeps asking to run again"), false),
        };
        Some(if is_stuck || due > self.deadline { Activity::Stuck(why) } else { Activity::Busy(why) })
    }
}

/// The kind in the name of a key, or the name of a work queue.
pub(super) fn kind_in(what: &str) -> &str {
    what.strip_prefix("the queue ").or(what.split(' ').next()).unwrap_or_default()
}
