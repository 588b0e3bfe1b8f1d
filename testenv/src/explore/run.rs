//! Performs one run of an exploration. It takes the scenario through its steps, keeps the operator down or checks it as
//! the run's point demands, and compares the result of each step with the clean runs'.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{
    Check, Cluster, Point,
    check::ALL_KINDS,
    cluster::Signal,
    compare::Comparison,
    difference::DifferenceKind,
    drift,
    explorer::Explorer,
    failure::RunError,
    instance::{Instance, caught},
    interceptor::Interceptor,
    journal::{Entries, Journal},
    objects::RunSnapshot,
    restart,
    supervisor::{POLL, Supervisor, Timers},
    undo::undo,
};
use crate::{Result, cleanup::TempFolder};

/// If a step takes longer than this while the operator is down or lagging, the step must be waiting for the operator.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);

/// What `remuda-external` reports after a create with no answer, if the provider has no way to look for the resource.
const NEEDS_A_PERSON: &str = "Synced=False (CreateUnknown)";

pub(super) struct CompletedRun {
    pub namespace: String,
    pub entries: Entries,
    /// In the order of [`Explorer::baselines`].
    pub snapshots: Vec<Option<RunSnapshot>>,
}

struct Run<'s, 'a> {
    operator: Supervisor<'s, 'a>,
    journal: &'s Journal,
    snapshots: Vec<Option<RunSnapshot>>,
    is_in_step: bool,
    /// The run's point has passed, so the remaining steps are not compared.
    has_passed: bool,
}

pub(super) async fn perform(
    explorer: &Explorer<'_, '_>,
    point: Option<Point>,
) -> Result<CompletedRun, RunError> {
    let shared = explorer.shared;
    let namespace = shared.options.env.namespace().await?;
    let journal = Arc::new(Journal {
        namespace: namespace.clone(),
        point,
        names: explorer.names.clone(),
        local: explorer.scope.local.clone(),
        secrets: shared.secrets.clone(),
        lag: Default::default(),
        changed_at: Instant::now().into(),
        entries: Default::default(),
        panics: Default::default(),
    });
    let folder = TempFolder::create_in(&std::env::temp_dir())?;
    let (sender, signals) = mpsc::unbounded_channel();
    let scenario_interceptor = Interceptor::new(journal.clone(), shared.server.clone(), false);
    let cluster = Cluster::new(&scenario_interceptor, folder.path.clone(), sender.clone());
    let operator = Supervisor::new(explorer, &journal, cluster.without_steps());
    let mut run =
        Run { operator, journal: &journal, snapshots: Vec::new(), is_in_step: true, has_passed: false };

    let scenario = async {
        drop(sender.send(Signal::Finished(caught(explorer.scenario.play(cluster)).await)));
        pending().await
    };
    let outcome = async {
        run.operator.begin().await?;
        run.end_step().await?;
        tokio::select! {
            never = scenario => never,
            outcome = run.follow(signals) => outcome,
        }
    };
    let outcome = outcome.await;
    run.operator.kill().await?;
    scenario_interceptor.close().await;
    undo(&shared.server, &journal).await?;
    let entries = journal.entries.lock().clone();
    match outcome {
        Err(error) if !run.has_passed || matches!(error, RunError::Broken(_)) => {
            return Err(error.or_advise(run.check().map(|check| check.advice([ALL_KINDS]))));
        }
        _ => {}
    }
    match journal.point.as_ref().filter(|_| !entries.is_fault_injected) {
        Some(Point::Lag { .. }) => Err(RunError::Unreached("no event was kept back")),
        Some(_) => Err(RunError::Unreached("no such request was sent")),
        None => Ok(CompletedRun { namespace, entries, snapshots: run.snapshots }),
    }
}

impl Run<'_, '_> {
    /// The check that this run makes, if the user can turn it off.
    fn check(&self) -> Option<Check> {
        match self.journal.point.as_ref()? {
            Point::FreshCreate { step } if self.journal.entries.lock().delete_steps.contains(step) => {
                Some(Check::Delete)
            }
            Point::FreshCreate { .. } => Some(Check::Update),
            point => point.check(),
        }
    }

    /// Whether the fault prevents the operator from seeing the result of the last step.
    fn is_absent(&self) -> bool {
        self.operator.instance.is_none() || self.operator.is_holding_back()
    }

    /// Handles the scenario's signals until the scenario ends.
    async fn follow(&mut self, mut signals: mpsc::UnboundedReceiver<Signal>) -> Result<(), RunError> {
        const NEEDED: RunError = RunError::Unreached(
            "the scenario cannot go on without the operator; put assertions into `check`",
        );
        let options = self.operator.options;
        let mut heard = Instant::now();
        // The remaining steps may clean up what runs share, such as a database.
        while !self.has_passed || options.may_share_state() {
            let Ok(Some(signal)) = timeout(POLL, signals.recv()).await else {
                self.operator.supervise().await?;
                if heard.elapsed() > LONGEST_ABSENCE.min(options.patience) && self.is_absent() {
                    return Err(NEEDED);
                }
                if heard.elapsed() > options.patience {
                    return Err(self.operator.unsettled("the scenario itself does not go on".to_owned()));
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
                    return Err(self.operator.failed("the scenario failed", vec![error.to_string()]));
                }
                Signal::Finished(Ok(())) => {
                    self.end_step().await?;
                    if self.operator.instance.is_none() {
                        self.operator.start().await?;
                    }
                    "at the end".clone_into(&mut self.operator.position);
                    return if self.has_passed { Ok(()) } else { self.settle_and_compare(true).await };
                }
            }
            heard = Instant::now();
        }
        Ok(())
    }

    async fn begin_step(&mut self, name: &str) -> Result<()> {
        let step = self.journal.step() + 1;
        {
            let mut entries = self.journal.entries.lock();
            (entries.step, entries.has_warned) = (step, false);
        }
        self.operator.position = format!("after step {step} ({name})");
        self.is_in_step = true;
        let down_through = match &self.journal.point {
            Some(Point::Down { first, last }) if *first == step => *last,
            Some(Point::FreshCreate { step: last }) if step == 1 => *last,
            Some(Point::Lag { resource, past_step }) if past_step.unwrap_or(1) == step => {
                self.journal.lag.send_modify(|lag| lag.resource = Some(resource.clone()));
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.operator.down_through = Some(down_through);
        self.operator.kill().await
    }

    async fn end_step(&mut self) -> Result<(), RunError> {
        if !std::mem::take(&mut self.is_in_step) {
            return Ok(());
        }
        let step = self.journal.step();
        let is_lagging =
            matches!(self.journal.point, Some(Point::Lag { past_step, .. }) if past_step == Some(step));
        if self.operator.down_through.is_some() || is_lagging || self.has_passed {
            // Until the operator has written something, Kubernetes has nothing to do that could matter to it.
            let is_early =
                self.operator.down_through > Some(step) && !self.journal.entries.lock().has_children();
            if !is_early {
                self.operator.settle(self.operator.detector(true), false).await?;
            }
            if self.operator.down_through != Some(step) {
                self.snapshots.push(None);
                return Ok(());
            }
            self.journal.entries.lock().is_fault_injected = true;
            self.operator.start().await?;
        }
        self.settle_and_compare(false).await?;
        self.check_step(step).await
    }

    /// Makes the check of the run's point, if that is due after this step.
    async fn check_step(&mut self, step: usize) -> Result<(), RunError> {
        let point = self.journal.point.as_ref().filter(|point| point.last_step() == step);
        if matches!(point, Some(Point::FreshCreate { .. }))
            && matches!(self.operator.explorer.baselines.get(step), Some(None))
        {
            // The update keeps failing in the clean runs, which is right only if the spec itself is bad.
            let entries = self.journal.entries.lock();
            self.has_passed = !entries.has_settled || !entries.errors.is_empty();
            let what = "a fresh create works, but the update keeps failing";
            return if self.has_passed { Ok(()) } else { Err(self.operator.failed(what, Vec::new())) };
        }
        let Some((point, Some(Some(snapshot)))) = point.map(|point| (point, self.snapshots.last())) else {
            return Ok(());
        };
        let operator = &mut self.operator;
        match point {
            Point::Restart { .. } => {
                restart::check(operator, snapshot).await?;
                self.snapshots.pop();
                self.settle_and_compare(false).await?;
            }
            Point::FreshCreate { .. } if operator.explorer.saves_steps => {
                restart::check(operator, snapshot).await?
            }
            Point::FreshCreate { .. } => {}
            Point::Drift { child, is_deleted, .. } => {
                drift::check(operator, snapshot, child, *is_deleted).await?
            }
            _ if operator.explorer.saves_steps && self.journal.entries.lock().is_fault_injected => {}
            _ => return Ok(()),
        }
        self.journal.entries.lock().is_fault_injected = true;
        self.has_passed = true;
        Ok(())
    }

    /// Waits for the run to settle, and compares its state with the clean runs'. At the end, also runs the user's
    /// checks.
    async fn settle_and_compare(&mut self, is_end: bool) -> Result<(), RunError> {
        let (explorer, journal) = (self.operator.explorer, self.journal);
        let baseline =
            if is_end { explorer.baselines.last() } else { explorer.baselines.get(self.snapshots.len()) };
        let baseline = baseline.and_then(Option::as_ref);
        let delete_steps = journal.entries.lock().delete_steps.clone();
        let comparison = Comparison {
            point: journal.point.as_ref(),
            skipped: &explorer.shared.options.skipped,
            changing: &explorer.changing,
            is_delete_step: delete_steps.contains(&journal.step()),
            has_deleted: !delete_steps.is_empty(),
        };
        let judge = async |operator: &Supervisor<'_, '_>, snapshot: &RunSnapshot| {
            let state = explorer.normalizer(snapshot).state();
            if let Some(mismatch) =
                baseline.and_then(|baseline| comparison.mismatch(baseline, &state, is_end))
            {
                if state.problems.iter().any(|(_, problem)| problem == NEEDS_A_PERSON) {
                    return Err(RunError::Unreached(
                        "the operator rightly asks a person whether the create took effect",
                    ));
                }
                let kinds = mismatch.differences.iter().map(|difference| &*difference.object.kind);
                let is_about_fields = mismatch.differences.iter().all(|it| it.kind == DifferenceKind::Field);
                let narrower = if is_about_fields { ", or for one field .ignore(kind, path)" } else { "" };
                let advice = mismatch.check.map(|check| check.advice(kinds) + narrower);
                let lines = mismatch.differences.iter().map(ToString::to_string).collect();
                return Err(operator.failed(mismatch.heading, lines).or_advise(advice));
            }
            for check in operator.options.checks.iter().filter(|_| is_end) {
                operator.call_user("the check failed", check(operator.cluster.clone())).await?;
            }
            Ok(())
        };
        let snapshot = self.operator.settle_until(!is_end && baseline.is_none(), Timers::Near, judge).await?;
        let mut entries = journal.entries.lock();
        entries.errors = self.operator.instance.iter().flat_map(Instance::errors).collect();
        entries.has_settled = snapshot.is_some();
        // A rollout that cannot finish stops at a different place in each run.
        self.snapshots.push(snapshot.filter(|_| !entries.has_missing_image));
        Ok(())
    }
}
