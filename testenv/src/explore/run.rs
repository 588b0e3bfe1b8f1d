//! Performs one run of an exploration. It takes the scenario through its steps, restarts the operator or keeps it down
//! as the run's fault demands, waits for each step to settle, and compares the result with the clean runs'.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    Cluster, Exploration, Point, Write,
    baseline::Baseline,
    cluster::Signal,
    instance::{Instance, caught},
    interceptor::Interceptor,
    journal::{Entries, Journal},
    names::{Names, mask_namespace},
    objects::{ObjectClient, RunSnapshot},
    secrets::Secrets,
    settle::{Activity, SettleDetector},
    state::{Normalizer, State},
};
use crate::{Error, PodRule, Result, cleanup::TempFolder};

const POLL: Duration = Duration::from_millis(10);
/// A run that differs from the clean runs gets this long to converge, in case the explorer cannot see some work.
const GRACE: Duration = Duration::from_secs(2);
/// If the operator does not settle while a kind's events are held back, it gets them after this many writes, or after a
/// quarter of the patience.
const MAX_LAGGING_WRITES: usize = 50;
/// If a step takes longer than this while the operator is down or lagging, the step must be waiting for the operator.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);
const MAX_EXITS: usize = 5;

/// What all runs of an exploration share.
pub(super) struct Explorer<'s, 'a> {
    pub options: &'s Exploration<'a>,
    pub server: ObjectClient,
    pub secrets: Arc<Secrets>,
    pub names: Arc<Names>,
    /// See [`Journal::local`].
    pub local: BTreeSet<String>,
    /// One each for the start, every step and the end. `None` where a handler keeps failing in the clean runs.
    pub baselines: Vec<Option<Baseline>>,
}

/// Why a run ended early. The lines say what went wrong, and then give details.
pub(super) enum RunError {
    Failed(Vec<String>),
    Unsettled(Vec<String>),
    /// The run's fault could not be injected.
    Unreached(&'static str),
    /// The test environment failed.
    Broken(Error),
}

impl From<Error> for RunError {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

pub(super) struct CompletedRun {
    pub namespace: String,
    pub entries: Entries,
    /// In the order of [`Explorer::baselines`].
    pub snapshots: Vec<Option<RunSnapshot>>,
}

struct Run<'s, 'a> {
    explorer: &'s Explorer<'s, 'a>,
    journal: &'s Arc<Journal>,
    cluster: Cluster,
    /// `None` while the operator is down.
    instance: Option<Instance>,
    exits: usize,
    /// The rules that keep Pods healthy, by namespace.
    pod_rules: BTreeMap<String, PodRule>,
    snapshots: Vec<Option<RunSnapshot>>,
    /// The position in the scenario, such as "after step 2", for messages.
    position: String,
    is_in_step: bool,
}

impl Explorer<'_, '_> {
    pub fn state_of(&self, snapshot: &RunSnapshot) -> State {
        Normalizer::new(snapshot, &self.names, &self.options.ignored, &self.secrets, &self.server).state()
    }

    pub async fn run(&self, point: Option<Point>) -> Result<CompletedRun, RunError> {
        let namespace = self.options.env.namespace().await?;
        let journal = Arc::new(Journal {
            namespace: namespace.clone(),
            point,
            names: self.names.clone(),
            local: self.local.clone(),
            secrets: self.secrets.clone(),
            lag: Default::default(),
            changed_at: Instant::now().into(),
            entries: Default::default(),
        });
        let folder = TempFolder::create_in(&std::env::temp_dir())?;
        let (sender, signals) = mpsc::unbounded_channel();
        let scenario_interceptor = Interceptor::new(journal.clone(), self.server.clone(), false);
        let cluster = Cluster::new(scenario_interceptor.client(), folder.path.clone(), sender.clone());
        let mut run = Run {
            explorer: self,
            journal: &journal,
            cluster: cluster.without_steps(),
            instance: None,
            exits: 0,
            pod_rules: BTreeMap::new(),
            snapshots: Vec::new(),
            position: "at start-up".to_owned(),
            is_in_step: false,
        };

        let scenario = async {
            drop(sender.send(Signal::Finished(caught((self.options.scenario)(cluster)).await)));
            pending().await
        };
        let outcome = async {
            run.start().await?;
            run.settle_and_compare(false).await?;
            tokio::select! {
                never = scenario => never,
                outcome = run.follow(signals) => outcome,
            }
        };
        let outcome = outcome.await;
        run.kill().await?;
        scenario_interceptor.close().await;
        self.server.undo(&journal).await?;
        let entries = journal.entries.lock().clone();
        outcome?;
        match journal.point.as_ref().filter(|_| !entries.is_fault_injected).map(Point::write) {
            Some(Some(_)) => Err(RunError::Unreached("no such write was sent")),
            Some(None) => Err(RunError::Unreached("no event was kept back")),
            None => Ok(CompletedRun { namespace, entries, snapshots: run.snapshots }),
        }
    }
}

impl<'s> Run<'s, '_> {
    async fn start(&mut self) -> Result<()> {
        let interceptor = Interceptor::new(self.journal.clone(), self.explorer.server.clone(), true);
        self.instance = Some(Instance::start(self.explorer.options, interceptor, &self.cluster).await?);
        self.journal.note_change();
        Ok(())
    }

    async fn kill(&mut self) -> Result<()> {
        if let Some(instance) = self.instance.take() {
            instance.kill().await?;
        }
        // The Leases are deleted as if they had expired, so that the next instance becomes the leader at once.
        let leases = std::mem::take(&mut self.journal.entries.lock().leases);
        for lease in leases {
            self.explorer.server.delete(&lease).await?;
        }
        Ok(())
    }

    /// Does what a kubelet would: restarts an operator that has died, and keeps Pods healthy.
    async fn supervise(&mut self) -> Result<(), RunError> {
        if let Some(instance) = &mut self.instance {
            let has_crashed = instance.interceptor.shut.is_cancelled();
            let exit = instance.exit().filter(|_| !has_crashed);
            self.exits += usize::from(exit.is_some());
            match exit {
                Some(why) if self.journal.point.is_none() || self.exits > MAX_EXITS => {
                    return Err(self.failed("the operator stopped", why));
                }
                None if !has_crashed => {}
                _ => {
                    self.kill().await?;
                    self.start().await?;
                }
            }
        }
        let is_new =
            |id: &&_| self.explorer.server.is_workload(id) && !self.pod_rules.contains_key(&id.namespace);
        let namespace =
            self.journal.entries.lock().written.keys().find(is_new).map(|id| id.namespace.clone());
        if let Some(namespace) = namespace {
            let rule = self.explorer.options.env.pods(&namespace).keep_healthy().await?;
            self.pod_rules.insert(namespace, rule);
        }
        Ok(())
    }

    fn failed(&self, what: &str, details: Vec<String>) -> RunError {
        RunError::Failed(self.with_heading(what, details))
    }

    fn with_heading(&self, what: &str, details: Vec<String>) -> Vec<String> {
        let lines = [format!("{what} {}:", self.position)].into_iter().chain(details);
        lines.map(|line| mask_namespace(&self.journal.namespace, &line)).collect()
    }

    fn step(&self) -> usize {
        self.journal.entries.lock().step
    }

    /// Whether the fault prevents the operator from seeing the result of the last step.
    fn is_absent(&self) -> bool {
        let is_behind = matches!(self.journal.point, Some(Point::Lag { .. })) && self.is_holding_back();
        self.instance.is_none() || is_behind
    }

    fn is_holding_back(&self) -> bool {
        let mut watches = self.instance.iter().flat_map(|instance| instance.interceptor.watches.open());
        watches.any(|watch| watch.next_is_held_back() == Some(true))
    }

    /// Handles the scenario's signals until the scenario ends.
    async fn follow(&mut self, mut signals: mpsc::UnboundedReceiver<Signal>) -> Result<(), RunError> {
        const NEEDED: RunError = RunError::Unreached("the scenario cannot go on without the operator");
        let mut heard = Instant::now();
        loop {
            let Ok(Some(signal)) = timeout(POLL, signals.recv()).await else {
                self.supervise().await?;
                if heard.elapsed() > LONGEST_ABSENCE.min(self.explorer.options.patience) && self.is_absent() {
                    return Err(NEEDED);
                }
                if heard.elapsed() > self.explorer.options.patience {
                    return Err(self.unsettled("the scenario itself does not go on".to_owned()));
                }
                continue;
            };
            match signal {
                Signal::Begin(name, resume) => {
                    self.end_step().await?;
                    self.begin_step(&name).await?;
                    let _ = resume.send(());
                }
                Signal::End(resume) => {
                    self.end_step().await?;
                    let _ = resume.send(());
                }
                Signal::Finished(Err(_)) if self.is_absent() => return Err(NEEDED),
                Signal::Finished(Err(error)) => {
                    return Err(self.failed("the scenario failed", vec![error.to_string()]));
                }
                Signal::Finished(Ok(())) => {
                    self.end_step().await?;
                    if self.instance.is_none() {
                        self.start().await?;
                    }
                    "at the end".clone_into(&mut self.position);
                    return self.settle_and_compare(true).await;
                }
            }
            heard = Instant::now();
        }
    }

    async fn begin_step(&mut self, name: &str) -> Result<()> {
        let step = self.step() + 1;
        self.journal.entries.lock().step = step;
        self.position = format!("after step {step} ({name})");
        self.is_in_step = true;
        match &self.journal.point {
            Some(Point::Down { first, .. }) if *first == step => self.kill().await?,
            Some(Point::Lag { resource, past_step }) if past_step.unwrap_or(1) == step => {
                self.journal.lag.send_modify(|lag| lag.resource = Some(resource.clone()));
            }
            _ => {}
        }
        Ok(())
    }

    async fn end_step(&mut self) -> Result<(), RunError> {
        if !std::mem::take(&mut self.is_in_step) {
            return Ok(());
        }
        let step = self.step();
        match self.journal.point {
            Some(Point::Down { first, last }) if (first..=last).contains(&step) => {
                self.settle(self.detector(), false).await?;
                if step < last {
                    self.snapshots.push(None);
                    return Ok(());
                }
                self.journal.entries.lock().is_fault_injected = true;
                self.start().await?;
            }
            Some(Point::Lag { past_step, .. }) if past_step == Some(step) => {
                let mut detector = self.detector();
                detector.tolerates_failures = true;
                self.settle(detector, false).await?;
                self.snapshots.push(None);
                return Ok(());
            }
            _ => {}
        }
        self.settle_and_compare(false).await
    }

    /// Waits for the run to settle, and compares its state with the clean runs'. At the end, also runs the user's
    /// checks.
    async fn settle_and_compare(&mut self, is_end: bool) -> Result<(), RunError> {
        let explorer = self.explorer;
        let baseline =
            if is_end { explorer.baselines.last() } else { explorer.baselines.get(self.snapshots.len()) };
        let baseline = baseline.and_then(Option::as_ref);
        let mut differs_since = None;
        loop {
            let mut detector = self.detector();
            detector.tolerates_failures = !is_end && baseline.is_none();
            if differs_since.is_some() {
                detector.horizon = detector.horizon.max(explorer.options.patience / 2);
            }
            let snapshot = self.settle(detector, true).await?;
            let mut problem = None;
            if let Some((baseline, snapshot)) = baseline.zip(snapshot.as_ref()) {
                let state = explorer.state_of(snapshot);
                let mut lines = baseline.differences(&state);
                if is_end || !lines.is_empty() {
                    lines.extend(baseline.excesses(&state));
                }
                problem =
                    (!lines.is_empty()).then(|| self.failed("the run differs from the clean one", lines));
            }
            if is_end && problem.is_none() {
                problem = self.check().await.err();
            }
            let Some(problem) = problem else {
                self.snapshots.push(snapshot);
                return Ok(());
            };
            let since = differs_since.get_or_insert_with(Instant::now);
            if since.elapsed() >= GRACE.max(explorer.options.quiet_period) {
                return Err(problem);
            }
            sleep(GRACE / 4).await;
        }
    }

    async fn check(&self) -> Result<(), RunError> {
        for check in &self.explorer.options.checks {
            let outcome = timeout(self.explorer.options.patience, caught(check(self.cluster.clone()))).await;
            let outcome = outcome.unwrap_or_else(|_| Err("it does not return".into()));
            outcome.map_err(|error| self.failed("the check failed", vec![error.to_string()]))?;
        }
        Ok(())
    }

    fn unsettled(&self, why: String) -> RunError {
        let mut lines = vec![why];
        if let Some(instance) = &self.instance {
            for work in instance.pending() {
                let error = work.error.filter(|error| !error.is_empty());
                lines.extend(error.map(|error| format!("{}: {error}", work.what)));
            }
            lines.dedup();
        }
        let writes = self.journal.entries.lock().writes(&self.journal.namespace, &self.journal.names);
        let step = self.step();
        let hottest =
            writes.into_iter().filter(|write| write.step == step).max_by_key(|write| write.occurrence);
        if let Some(write) = hottest.filter(|write| write.occurrence > 3) {
            let Write { verb, resource, object, occurrence, .. } = write;
            lines.push(format!("{verb} {resource} {object} was sent {occurrence} times"));
        }
        lines.extend(self.instance.iter().flat_map(Instance::log_tail));
        RunError::Unsettled(self.with_heading("the run never settles", lines))
    }

    fn detector(&self) -> SettleDetector<'s> {
        SettleDetector::new(&self.explorer.server, self.journal, self.explorer.options)
    }

    /// Waits for the run to settle, releasing held-back events if `releases` is set. Returns `None` if the run stops
    /// short of settling: at a tolerated failure, or at events that may not be released.
    async fn settle(
        &mut self,
        mut detector: SettleDetector<'s>,
        releases: bool,
    ) -> Result<Option<RunSnapshot>, RunError> {
        let longest_lag = self.explorer.options.patience / 4 + detector.quiet_period;
        let mut lagging_since = None;
        loop {
            self.supervise().await?;
            let activity = detector.activity(self.instance.as_ref()).await?;
            if self.is_holding_back() {
                self.journal.entries.lock().is_fault_injected = true;
                let writes = self.journal.entries.lock().attempts.len();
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
                Activity::Settled(snapshot) => return Ok(Some(snapshot)),
                Activity::Failing => return Ok(None),
                Activity::Busy(_) if Instant::now() < detector.deadline => sleep(POLL).await,
                Activity::Busy(why) | Activity::Stuck(why) => return Err(self.unsettled(why)),
            }
        }
    }
}
