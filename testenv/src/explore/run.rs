//! One run: takes the scenario through its steps, keeps the operator alive or down, and judges each state that settles.

use std::{collections::BTreeMap, future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    Cluster, Exploration, Point,
    cluster::Signal,
    gate::Gate,
    journal::Journal,
    life::{Life, caught},
    names::without,
    setting::{Record, Setting, Stop},
    settle::{Look, Settler},
    world::Snapshot,
};
use crate::{PodRule, Result, error::Context, folder::Folder};

const POLL: Duration = Duration::from_millis(10);
/// A run that differs gets this long to come right, in case something is at work that cannot be seen.
const GRACE: Duration = Duration::from_secs(2);
/// An operator that does not come to rest without a kind's events gets them after this many writes, or after a quarter
/// of the patience.
const MOST_LAGGING_WRITES: usize = 50;
/// A step that takes longer while the operator is down or behind is taken to be waiting for it.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);
const MOST_EXITS: usize = 5;

struct Run<'s, 'a> {
    setting: &'s Setting<'s, 'a>,
    journal: &'s Journal,
    new_gate: &'s dyn Fn() -> Arc<Gate>,
    folder: &'s Folder,
    cluster: Cluster,
    life: Option<Life>,
    exits: usize,
    /// By namespace.
    pod_rules: BTreeMap<String, PodRule>,
    snapshots: Vec<Option<Snapshot>>,
    /// The place in the scenario, for messages.
    place: String,
    is_in_step: bool,
}

impl Setting<'_, '_> {
    pub async fn run(&self, point: Option<Point>) -> Result<Record, Stop> {
        let namespace = self.options.env.namespace().await?;
        let journal = Arc::new(Journal::new(
            namespace.clone(),
            point,
            self.names.clone(),
            self.local.clone(),
            self.secrets.clone(),
        ));
        let folder = Folder::create_in(&std::env::temp_dir())?;
        let files = folder.path().join("files");
        std::fs::create_dir(&files).cannot("create the run's folder")?;
        let (sender, signals) = mpsc::unbounded_channel();
        let scenarios_gate = Gate::new(journal.clone(), self.server.clone(), false);
        let cluster = Cluster::new(scenarios_gate.client(), files, sender.clone());
        let mut run = Run {
            setting: self,
            journal: &journal,
            new_gate: &|| Gate::new(journal.clone(), self.server.clone(), true),
            folder: &folder,
            cluster: cluster.without_steps(),
            life: None,
            exits: 0,
            pod_rules: BTreeMap::new(),
            snapshots: Vec::new(),
            place: "at start-up".to_owned(),
            is_in_step: false,
        };

        let scenario = async {
            drop(sender.send(Signal::Finished(caught((self.options.scenario)(cluster)).await)));
            pending().await
        };
        let outcome = async {
            run.start().await?;
            run.conclude(false).await?;
            tokio::select! {
                never = scenario => never,
                outcome = run.follow(signals) => outcome,
            }
        };
        let outcome = outcome.await;
        run.kill().await?;
        scenarios_gate.close().await;
        self.server.undo(&journal).await?;
        let entries = journal.entries.lock().clone();
        outcome.map(|()| Record { namespace, entries, snapshots: run.snapshots })
    }
}

impl Run<'_, '_> {
    async fn start(&mut self) -> Result<()> {
        let Exploration { operator, patience, .. } = self.setting.options;
        self.life =
            Some(Life::start(operator, (self.new_gate)(), &self.cluster, self.folder, *patience).await?);
        self.journal.note_change();
        Ok(())
    }

    async fn kill(&mut self) -> Result<()> {
        if let Some(life) = self.life.take() {
            life.kill().await?;
        }
        // As if they had expired, so that the next life leads at once.
        let leases = std::mem::take(&mut self.journal.entries.lock().leases);
        for lease in leases {
            self.setting.server.delete(&lease).await?;
        }
        Ok(())
    }

    /// Plays the kubelet: starts an operator that has died, and makes Pods healthy.
    async fn tend(&mut self) -> Result<(), Stop> {
        if let Some(life) = &mut self.life {
            let has_crashed = life.gate.shut.is_cancelled();
            let exit = life.exit().filter(|_| !has_crashed);
            self.exits += usize::from(exit.is_some());
            match exit {
                Some(why) if self.journal.point.is_none() || self.exits > MOST_EXITS => {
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
            |id: &&_| self.setting.server.is_workload(id) && !self.pod_rules.contains_key(&id.namespace);
        let namespace =
            self.journal.entries.lock().touched.keys().find(is_new).map(|id| id.namespace.clone());
        if let Some(namespace) = namespace {
            let rule = self.setting.options.env.pods(&namespace).keep_healthy().await?;
            self.pod_rules.insert(namespace, rule);
        }
        Ok(())
    }

    fn failed(&self, what: &str, details: Vec<String>) -> Stop {
        Stop::Failed(self.headed(what, details))
    }

    fn headed(&self, what: &str, details: Vec<String>) -> Vec<String> {
        let lines = [format!("{what} {}:", self.place)].into_iter().chain(details);
        lines.map(|line| without(&self.journal.namespace, &line)).collect()
    }

    fn step(&self) -> usize {
        self.journal.entries.lock().step
    }

    /// Whether the fault keeps the operator from the result of the last step that ended.
    fn is_absent(&self) -> bool {
        let is_behind = matches!(self.journal.point, Some(Point::Lag { .. })) && self.is_keeping_back();
        self.life.is_none() || is_behind
    }

    fn is_keeping_back(&self) -> bool {
        let watches = self.life.iter().flat_map(|life| life.gate.watches.open());
        watches.into_iter().any(|watch| watch.next_is_kept_back() == Some(true))
    }

    async fn follow(&mut self, mut signals: mpsc::UnboundedReceiver<Signal>) -> Result<(), Stop> {
        const NEEDED: Stop = Stop::Unreached("the scenario cannot go on without the operator");
        let mut heard = Instant::now();
        loop {
            let Ok(Some(signal)) = timeout(POLL, signals.recv()).await else {
                self.tend().await?;
                if heard.elapsed() > LONGEST_ABSENCE.min(self.setting.options.patience) && self.is_absent() {
                    return Err(NEEDED);
                }
                if heard.elapsed() > self.setting.options.patience {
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
                    if self.life.is_none() {
                        self.start().await?;
                    }
                    "at the end".clone_into(&mut self.place);
                    return self.conclude(true).await;
                }
            }
            heard = Instant::now();
        }
    }

    async fn begin_step(&mut self, name: &str) -> Result<()> {
        let step = self.step() + 1;
        self.journal.entries.lock().step = step;
        self.place = format!("after step {step} ({name})");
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

    async fn end_step(&mut self) -> Result<(), Stop> {
        if !std::mem::take(&mut self.is_in_step) {
            return Ok(());
        }
        let step = self.step();
        match self.journal.point {
            Some(Point::Down { first, last }) if (first..=last).contains(&step) => {
                self.settle(self.settler(), false).await?;
                if step < last {
                    self.snapshots.push(None);
                    return Ok(());
                }
                self.journal.entries.lock().has_struck = true;
                self.start().await?;
            }
            Some(Point::Lag { past_step, .. }) if past_step == Some(step) => {
                let mut settler = self.settler();
                settler.tolerates_failures = true;
                self.settle(settler, false).await?;
                self.snapshots.push(None);
                return Ok(());
            }
            _ => {}
        }
        self.conclude(false).await
    }

    /// Waits for rest, and compares the state with the clean runs'.
    async fn conclude(&mut self, is_end: bool) -> Result<(), Stop> {
        let setting = self.setting;
        let baseline = setting.baselines.get(self.snapshots.len()).filter(|_| !is_end);
        let baseline = baseline.or(setting.baselines.last().filter(|_| is_end)).and_then(Option::as_ref);
        let mut differs_since = None;
        loop {
            let mut settler = self.settler();
            settler.tolerates_failures = !is_end && baseline.is_none();
            if differs_since.is_some() {
                settler.horizon = settler.horizon.max(setting.options.patience / 2);
            }
            let snapshot = self.settle(settler, true).await?;
            let mut problem = None;
            if let Some((baseline, snapshot)) = baseline.zip(snapshot.as_ref()) {
                let state = setting.rules().state_of(snapshot);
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
            if differs_since.get_or_insert_with(Instant::now).elapsed()
                >= GRACE.max(setting.options.quiet_period)
            {
                return Err(problem);
            }
            sleep(GRACE / 4).await;
        }
    }

    async fn check(&self) -> Result<(), Stop> {
        for check in &self.setting.options.checks {
            let outcome = timeout(self.setting.options.patience, caught(check(self.cluster.clone()))).await;
            let outcome = outcome.unwrap_or_else(|_| Err("it does not return".into()));
            outcome.map_err(|error| self.failed("the check failed", vec![error.to_string()]))?;
        }
        Ok(())
    }

    fn unsettled(&self, why: String) -> Stop {
        let mut lines = vec![why];
        if let Some(life) = &self.life {
            let errors = life.pending().into_iter().filter_map(|work| Some((work.what, work.error?)));
            lines.extend(
                errors.filter(|(_, error)| !error.is_empty()).map(|(what, error)| format!("{what}: {error}")),
            );
            lines.dedup();
        }
        let writes = self.journal.entries.lock().writes(&self.journal.namespace, &self.journal.names);
        let step = self.step();
        let hottest =
            writes.into_iter().filter(|write| write.step == step).max_by_key(|write| write.occurrence);
        if let Some(write) = hottest.filter(|write| write.occurrence > 3) {
            lines.push(format!(
                "{} {} {} was sent {} times",
                write.verb, write.resource, write.object, write.occurrence
            ));
        }
        lines.extend(self.life.iter().flat_map(Life::last_words));
        Stop::Unsettled(self.headed("the run never settles", lines))
    }
}

impl<'s> Run<'s, '_> {
    fn settler(&self) -> Settler<'s> {
        let Exploration { quiet_period, patience, .. } = self.setting.options;
        Settler::new(&self.setting.server, self.journal, *quiet_period, *patience)
    }

    /// `None` if it stops short of rest: at a tolerated failure, or at events that it may not release.
    async fn settle(&mut self, mut settler: Settler<'s>, releases: bool) -> Result<Option<Snapshot>, Stop> {
        let longest_lag = self.setting.options.patience / 4 + settler.quiet_period;
        let mut lagging_since = None;
        loop {
            self.tend().await?;
            let look = settler.look(self.life.as_ref()).await?;
            if self.is_keeping_back() {
                self.journal.entries.lock().has_struck = true;
                let writes = self.journal.entries.lock().attempts.len();
                let (since, earlier_writes) = *lagging_since.get_or_insert_with(|| (Instant::now(), writes));
                let is_overdue =
                    since.elapsed() > longest_lag || writes - earlier_writes > MOST_LAGGING_WRITES;
                if is_overdue || !matches!(look, Look::Busy(_)) {
                    if !releases {
                        return Ok(None);
                    }
                    if Instant::now() > settler.deadline {
                        return Err(self.unsettled("the lagging kind keeps changing".to_owned()));
                    }
                    self.journal.lag.send_modify(|lag| lag.round += 1);
                    self.journal.note_change();
                    lagging_since = None;
                    continue;
                }
            }
            match look {
                Look::AtRest(snapshot) => return Ok(Some(snapshot)),
                Look::Failing => return Ok(None),
                Look::Busy(_) if Instant::now() < settler.deadline => sleep(POLL).await,
                Look::Busy(why) | Look::Stuck(why) => return Err(self.unsettled(why)),
            }
        }
    }
}
