//! Tells whether anything more will happen in a run.
//!
//! It is at rest when the operator has no request or key under way and no timer that is worth waiting for, Kubernetes is
//! done with its objects, each watch has brought all that the server has, and nothing changed while that was checked.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::try_join_all;
use remuda_generic::__private::Pending;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    journal::Journal,
    life::Life,
    watches::Watch,
    world::{Server, Snapshot, Unfinished},
};
use crate::Result;

/// A timer that is further off is taken to be periodic.
pub(super) const HORIZON: Duration = Duration::from_secs(10);
/// So is one that has kept firing for this long, and changed nothing. A thread that stays busy is given as long.
const FRUITLESS: Duration = Duration::from_secs(2);
const SERVER_POLL: Duration = Duration::from_millis(25);
const LONGEST_POLL: Duration = Duration::from_millis(250);
/// How long one object is polled before all are read again.
const LONGEST_AWAIT: Duration = Duration::from_secs(1);

pub(super) enum Look {
    Busy(String),
    /// No waiting would help.
    Stuck(String),
    /// Only a key that keeps failing is left, which a later step may cure.
    Failing,
    AtRest(Snapshot),
}

pub(super) struct Settler<'a> {
    server: &'a Server,
    journal: &'a Journal,
    pub quiet_period: Duration,
    pub horizon: Duration,
    pub deadline: Instant,
    pub tolerates_failures: bool,
    /// The change that the next two fields count from.
    changed_at: Instant,
    /// When each key was first seen to be due.
    timers: HashMap<String, Instant>,
    computing_since: Option<Instant>,
    /// The object that Kubernetes has yet to change, and when that was found.
    awaited: Option<(Unfinished, Instant)>,
}

impl<'a> Settler<'a> {
    pub fn new(server: &'a Server, journal: &'a Journal, quiet_period: Duration, patience: Duration) -> Self {
        Self {
            server,
            journal,
            quiet_period,
            horizon: HORIZON,
            deadline: Instant::now() + patience + quiet_period,
            tolerates_failures: false,
            changed_at: journal.changed_at(),
            timers: HashMap::new(),
            computing_since: None,
            awaited: None,
        }
    }

    /// `life` is `None` while the operator is down.
    pub async fn look(&mut self, life: Option<&Life>) -> Result<Look> {
        let changed_at = self.journal.changed_at();
        if std::mem::replace(&mut self.changed_at, changed_at) != changed_at {
            self.timers.clear();
            self.computing_since = None;
        }
        if let Some(look @ (Look::Busy(_) | Look::Stuck(_))) = life.and_then(|life| self.look_at(life)) {
            return Ok(look);
        }
        if let Some(why) = self.poll_awaited().await? {
            return Ok(Look::Busy(why));
        }
        if changed_at.elapsed() < SERVER_POLL || self.journal.changed_at() != changed_at {
            return Ok(Look::Busy("the objects keep changing".to_owned()));
        }

        let snapshot = self.server.snapshot(self.journal).await?;
        if let Some(busy) = self.look_at_server(&snapshot, &[]).await? {
            return Ok(busy);
        }
        // After the snapshot, so that the operator has heard of all that it shows.
        let watches = life.map(|life| life.gate.watches.open()).unwrap_or_default();
        let list = async |watch: &Arc<Watch>| match snapshot.listed.get(&watch.target.scope()) {
            Some(listed) => Ok(listed.clone()),
            None => self.server.list_metadata(&watch.target.scope()).await,
        };
        let lists = try_join_all(watches.iter().map(list)).await?;
        let mut watched = Vec::new();
        for (watch, listed) in watches.iter().zip(lists) {
            let listed = watch.shown(listed);
            if !watch.has_reached(&listed) {
                return Ok(Look::Busy(format!("the watch of {} is behind", watch.target.id.resource)));
            }
            watched.extend(listed);
        }
        if let Some(busy) = self.look_at_server(&snapshot, &watched).await? {
            return Ok(busy);
        }
        let look = life.and_then(|life| self.look_at(life));
        if self.journal.changed_at() != changed_at {
            return Ok(Look::Busy("the objects keep changing".to_owned()));
        }
        Ok(look.unwrap_or(Look::AtRest(snapshot)))
    }

    async fn look_at_server(&mut self, snapshot: &Snapshot, watched: &[Value]) -> Result<Option<Look>> {
        let Some(mut unfinished) = self.server.unfinished(snapshot, watched).await? else { return Ok(None) };
        unfinished.why.insert_str(0, "Kubernetes is not done with ");
        let busy = Look::Busy(unfinished.why.clone());
        self.awaited = Some((unfinished, Instant::now()));
        Ok(Some(busy))
    }

    /// Reads the one object that was unfinished, which is cheaper than reading all. Gives the reason if it still is.
    async fn poll_awaited(&mut self) -> Result<Option<String>> {
        let Some((unfinished, since)) = self.awaited.take() else { return Ok(None) };
        sleep((since.elapsed() / 2).clamp(SERVER_POLL * 2, LONGEST_POLL)).await;
        let Some((id, path, version)) = &unfinished.at else { return Ok(None) };
        let Some(live) = self.server.get(path).await? else { return Ok(None) };
        let is_unchanged = live["metadata"]["resourceVersion"] == *version && since.elapsed() < LONGEST_AWAIT;
        if !is_unchanged && self.server.is_rolling_out(id, &live).is_none() {
            return Ok(None);
        }
        let why = unfinished.why.clone();
        self.awaited = Some((unfinished, since));
        Ok(Some(why))
    }

    /// `None` if the operator has nothing to do. Work moves from an event to a key to a request, and is sought in that order.
    fn look_at(&mut self, life: &Life) -> Option<Look> {
        let busy = |why: &str| Some(Look::Busy(why.to_owned()));
        if life.gate.shut.is_cancelled() {
            return busy("the operator has crashed");
        }
        if life.is_starting() {
            return busy("the program has made no request");
        }
        let watches = life.gate.watches.open();
        if let Some(watch) = watches.iter().find(|watch| watch.next_is_kept_back() == Some(false)) {
            return busy(&format!("the operator has yet to read its watch of {}", watch.target.id.resource));
        }
        // A retry may be waiting for just the events that are kept back.
        let is_lagging = watches.iter().any(|watch| watch.next_is_kept_back() == Some(true));
        let pending = life.pending().into_iter().filter(|work| !is_lagging || work.due.is_none());
        let urgency = |look: &Look| match look {
            Look::Busy(_) => 0,
            Look::Stuck(_) => 1,
            _ => 2,
        };
        let look = pending.filter_map(|work| self.judge(&work)).min_by_key(urgency);
        if matches!(look, Some(Look::Busy(_))) {
            return look;
        }
        if !life.gate.unanswered.is_empty() {
            return busy("a request is under way");
        }
        if life.is_computing() && self.computing_since.get_or_insert_with(Instant::now).elapsed() < FRUITLESS
        {
            return busy("a task is running");
        }
        if self.changed_at.elapsed() < self.quiet_period {
            return busy("the operator is never quiet for long enough");
        }
        look
    }

    fn judge(&mut self, work: &Pending) -> Option<Look> {
        let what = &work.what;
        let Some(due) = work.due else { return Some(Look::Busy(format!("{what} is not done"))) };
        let has_fired = *self.timers.entry(what.clone()).or_insert(due) != due;
        let is_fruitless = has_fired && self.changed_at.elapsed() >= FRUITLESS;
        let is_far = due > Instant::now() + self.horizon;
        let (why, is_stuck) = match &work.error {
            Some(_) if self.tolerates_failures && (is_far || is_fruitless) => return Some(Look::Failing),
            Some(_) => (format!("{what} keeps failing"), has_fired && is_far),
            None if work.is_paced => (format!("{what} keeps writing"), is_far),
            None if is_far || is_fruitless => return None,
            None => (format!("{what} keeps asking to run again"), false),
        };
        Some(if is_stuck || due > self.deadline { Look::Stuck(why) } else { Look::Busy(why) })
    }
}
