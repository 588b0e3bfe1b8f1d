//! Looks after the operator during one run: starts it, kills it, restarts it after a crash, keeps its Pods healthy, and
//! waits until it has settled.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use remuda_generic::__private::TimersOf;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Check, Cluster, Exploration, Outcome, Point, Request,
    controllers::Controllers,
    explorer::Explorer,
    failure::{Failure, RunError},
    instance::{Instance, caught},
    interceptor::Interceptor,
    journal::Journal,
    names::mask_namespace,
    objects::RunSnapshot,
    outside::{self, OutsideHistory},
    request::ObjectId,
    settle::{Activity, IDLE_LIMIT, SettleDetector, kind_in},
};
use crate::{PodRule, Result};

pub(super) const POLL: Duration = Duration::from_millis(10);
/// A run that looks wrong gets this long to converge, in case the explorer cannot see some work.
const GRACE: Duration = Duration::from_secs(2);
/// If the operator does not settle while a kind's events are held back, it gets them after this many writes, or after a
/// quarter of the patience.
const MAX_LAGGING_WRITES: usize = 50;
const MAX_EXITS: usize = 5;
/// How long a key is watched that has kept failing in the same step of an earlier run.
const KNOWN_FAILURE: Duration = Duration::from_millis(200);
/// Within this time after an eviction, the controller of disruption budgets has seen the Pod go or be replaced.
const EVICTION: Duration = Duration::from_millis(200);

pub(super) struct Supervisor<'s, 'a> {
    pub explorer: &'s Explorer<'s, 'a>,
    pub options: &'s Exploration<'a>,
    pub journal: &'s Arc<Journal>,
    pub cluster: Cluster,
    /// `None` while the operator is down.
    pub instance: Option<Instance>,
    /// The last step that the operator misses, while it is down.
    pub down_through: Option<usize>,
    /// The position in the scenario, such as "after step 2", for messages.
    pub position: String,
    exits: usize,
    /// The rules that keep Pods healthy, by namespace.
    pod_rules: BTreeMap<String, PodRule>,
    outside: OutsideHistory,
}

/// Which timers a run that looks wrong may still use to converge.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timers {
    /// Those that are due within half the patience.
    Near,
    /// All of them, which are made to fire at once.
    All,
}

impl<'s, 'a> Supervisor<'s, 'a> {
    pub fn new(explorer: &'s Explorer<'s, 'a>, journal: &'s Arc<Journal>, cluster: Cluster) -> Self {
        Self {
            explorer,
            options: explorer.shared.options,
            journal,
            cluster,
            instance: None,
            down_through: None,
            position: "at start-up".to_owned(),
            exits: 0,
            pod_rules: BTreeMap::new(),
            outside: OutsideHistory::default(),
        }
    }

    /// Notes the state outside the cluster, and starts the operator for the first time.
    pub async fn begin(&mut self) -> Result<(), RunError> {
        self.outside = OutsideHistory::starting_with(self.list_outside().await?);
        Ok(self.start().await?)
    }

    pub async fn start(&mut self) -> Result<()> {
        let interceptor = Interceptor::new(self.journal.clone(), self.explorer.shared.server.clone(), true);
        self.instance = Some(Instance::start(self.options, interceptor, &self.cluster).await?);
        self.down_through = None;
        self.journal.note_change();
        Ok(())
    }

    pub async fn kill(&mut self) -> Result<()> {
        if let Some(instance) = self.instance.take() {
            instance.kill().await?;
        }
        // The Leases are deleted as if they had expired, so that the next instance becomes the leader at once.
        let leases = std::mem::take(&mut self.journal.entries.lock().leases);
        for lease in leases {
            self.explorer.shared.server.delete(&lease).await?;
        }
        Ok(())
    }

    /// Does what a kubelet would: restarts an operator that has died, and keeps Pods healthy.
    pub async fn supervise(&mut self) -> Result<(), RunError> {
        if let Some(instance) = &mut self.instance {
            let has_crashed = instance.interceptor.shut.is_cancelled();
            let exit = instance.exit().filter(|_| !has_crashed);
            self.exits += usize::from(exit.is_some());
            match (exit, &self.journal.point) {
                (Some(why), point) if point.is_none() || self.exits > MAX_EXITS => {
                    return Err(self.failed("the operator stopped", why));
                }
                (None, _) if !has_crashed => {}
                (None, Some(Point::LastingCrash { last, .. })) => {
                    self.kill().await?;
                    self.down_through = Some(*last);
                }
                _ => {
                    self.kill().await?;
                    self.start().await?;
                }
            }
        }
        let is_over = |(_, at): &mut (ObjectId, Instant)| at.elapsed() > EVICTION;
        let evictions: Vec<_> = self.journal.entries.lock().evictions.extract_if(.., is_over).collect();
        for (pod, _) in evictions {
            Controllers(&self.explorer.shared.server).finish_eviction(&pod).await?;
            self.journal.note_change();
        }
        let is_new = |id: &&_| {
            self.explorer.shared.server.is_workload(id) && !self.pod_rules.contains_key(&id.namespace)
        };
        let namespace =
            self.journal.entries.lock().written.keys().find(is_new).map(|id| id.namespace.clone());
        if let Some(namespace) = namespace {
            let rule = self.options.env.pods(&namespace).keep_healthy().await?;
            self.pod_rules.insert(namespace, rule);
        }
        Ok(())
    }

    pub fn failed(&self, what: &str, details: Vec<String>) -> RunError {
        RunError::Failed(self.failure(what, details))
    }

    fn failure(&self, what: &str, details: Vec<String>) -> Failure {
        let masked = |line: &String| mask_namespace(&self.journal.namespace, line);
        Failure::new(masked(&format!("{what} {}:", self.position)), details.iter().map(masked).collect())
    }

    pub fn unsettled(&self, why: String) -> RunError {
        let mut lines = vec![why];
        if let Some(instance) = &self.instance {
            for work in instance.pending() {
                let error = work.error.filter(|error| !error.is_empty());
                lines.extend(error.map(|error| format!("{}: {error}", work.what)));
            }
            lines.dedup();
        }
        let requests = self.journal.entries.lock().requests(&self.journal.namespace, &self.journal.names);
        let step = self.journal.step();
        let writes = requests.into_iter().filter(|request| request.is_write && request.step == step);
        if let Some(write) = writes.max_by_key(|write| write.occurrence).filter(|write| write.occurrence > 3)
        {
            let Request { verb, resource, object, occurrence, .. } = write;
            lines.push(format!(
                "{} was sent {occurrence} times",
                format!("{verb} {resource} {object}").trim_end()
            ));
        }
        lines.extend(self.instance.iter().flat_map(Instance::log_tail));
        RunError::Unsettled(self.failure("the run never settles", lines))
    }

    /// Runs the user's code, and turns its error, its panic or its silence into a failure.
    pub async fn call_user<T>(
        &self,
        what: &str,
        code: impl Future<Output = Outcome<T>>,
    ) -> Result<T, RunError> {
        let outcome = timeout(self.options.patience, caught(code)).await;
        let outcome = outcome.unwrap_or_else(|_| Err("it does not return".into()));
        outcome.map_err(|error| self.failed(what, vec![error.to_string()]))
    }

    async fn list_outside(&self) -> Result<BTreeMap<ObjectId, Value>, RunError> {
        let list = outside::list(&self.options.outside, &self.cluster);
        self.call_user("the snapshot of outside state failed", list).await
    }

    pub fn is_holding_back(&self) -> bool {
        let mut watches = self.instance.iter().flat_map(|instance| instance.interceptor.watches.open());
        watches.any(|watch| watch.next_is_held_back() == Some(true))
    }

    /// With `tolerates_failures`, a handler may keep failing or waiting, since a later step may give it what it needs.
    pub fn detector(&self, tolerates_failures: bool) -> SettleDetector<'s> {
        let is_endless = self.explorer.endless_waits.borrow().contains(&self.journal.step())
            || self.journal.entries.lock().has_missing_image;
        let longest_wait = if is_endless { IDLE_LIMIT } else { self.explorer.longest_wait };
        let mut detector = SettleDetector::new(
            &self.explorer.shared.server,
            self.journal,
            self.options,
            tolerates_failures,
            longest_wait,
        );
        // The state after a bad spec change is not compared, so a run that only passes through it need not be sure.
        let is_passing_through =
            self.journal.point.as_ref().is_none_or(|point| point.last_step() != self.journal.step());
        if is_passing_through && self.explorer.failing_steps.borrow().contains(&self.journal.step()) {
            detector.failing_limit = KNOWN_FAILURE;
        }
        detector
    }

    /// Waits for the run to settle in a state that `judge` accepts. Returns `None` as [`settle`](Self::settle) does.
    pub async fn settle_until(
        &mut self,
        tolerates_failures: bool,
        timers: Timers,
        judge: impl AsyncFn(&Self, &RunSnapshot) -> Result<(), RunError>,
    ) -> Result<Option<RunSnapshot>, RunError> {
        let mut wrong_since = None;
        loop {
            let mut detector = self.detector(tolerates_failures);
            if wrong_since.is_some() && timers == Timers::Near {
                detector.horizon = detector.horizon.max(self.options.patience / 2);
            }
            let Some(mut snapshot) = self.settle(detector, true).await? else { return Ok(None) };
            let outside = self.list_outside().await?;
            self.outside.add_to(&mut snapshot, outside);
            let Err(wrong) = judge(self, &snapshot).await else { return Ok(Some(snapshot)) };
            if wrong_since.get_or_insert_with(Instant::now).elapsed() >= GRACE.max(self.options.quiet_period)
            {
                return Err(wrong);
            }
            if let Some(instance) = self.instance.as_ref().filter(|_| timers == Timers::All) {
                instance.advance_timers(POLL, TimersOf::AllKeys);
            }
            sleep(GRACE / 4).await;
        }
    }

    /// Waits for the run to settle, releasing held-back events if `releases` is set. Returns `None` if the run stops
    /// short of settling: at a tolerated failure, at events that may not be released, or because the operator is down.
    pub async fn settle(
        &mut self,
        mut detector: SettleDetector<'s>,
        releases: bool,
    ) -> Result<Option<RunSnapshot>, RunError> {
        let longest_lag = self.options.patience / 4 + self.options.quiet_period;
        let mut lagging_since = None;
        loop {
            self.supervise().await?;
            let activity = detector.activity(self.instance.as_ref()).await?;
            if self.is_holding_back() {
                self.journal.entries.lock().is_fault_injected = true;
                let writes =
                    self.journal.entries.lock().attempts.iter().filter(|attempt| attempt.is_write).count();
                let (since, earlier_writes) = *lagging_since.get_or_insert_with(|| (Instant::now(), writes));
                let is_overdue =
                    since.elapsed() > longest_lag || writes - earlier_writes > MAX_LAGGING_WRITES;
                if is_overdue || !matches!(activity, Activity::Busy(_)) {
                    if !releases {
                        return Ok(None);
                    }
                    if Instant::now() > detector.deadline {
                        return Err(self.unsettled("the lagging kind keeps changing".to_owned()));
                    }
                    self.journal.lag.send_modify(|lag| lag.round += 1);
                    self.journal.note_change();
                    lagging_since = None;
                    continue;
                }
            }
            match activity {
                Activity::Settled(snapshot) => return Ok(self.instance.is_some().then_some(snapshot)),
                Activity::Failing => {
                    let step = (self.explorer.saves_steps && self.journal.point.is_none())
                        .then(|| self.journal.step());
                    self.explorer.failing_steps.borrow_mut().extend(step);
                    return Ok(None);
                }
                Activity::Waiting(_) if detector.tolerates_failures => {
                    let step = self.journal.point.is_none().then(|| self.journal.step());
                    self.explorer.endless_waits.borrow_mut().extend(step);
                    return Ok(None);
                }
                Activity::Waiting(key) => {
                    let advice = Check::Waiting.advice([kind_in(&key)]);
                    let why = format!(
                        "{key} still says that it waits for something; for a timer that never ends, use `run::again_after`"
                    );
                    return Err(self.unsettled(why).or_advise(Some(advice)));
                }
                Activity::Busy(_) if Instant::now() < detector.deadline => sleep(POLL).await,
                Activity::Busy(why) | Activity::Stuck(why) => return Err(self.unsettled(why)),
            }
        }
    }
}
