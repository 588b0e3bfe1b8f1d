//! Drives a whole exploration: makes the clean runs, derives the fault points from what they did, makes one run for
//! each point, and collects the report.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::time::{Instant, interval_at};

use super::{
    Exploration, ExploreError, Finding, Point, Report,
    baseline::Baseline,
    instance::Operator,
    names::{Names, mask_namespace},
    objects::ObjectClient,
    report::{replay_line, show},
    run::{CompletedRun, Explorer, RunError},
};

const CLEAN_RUNS: usize = 3;
/// No further run starts after this many findings. A run that never settled counts three times, because it is slow.
const MAX_FINDINGS: usize = 12;
const MAX_LINES: usize = 8;
const LONGEST_LINE: usize = 400;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub(super) async fn explore(options: &Exploration<'_>) -> Result<Report, ExploreError> {
    let mut explorer = Explorer {
        options,
        server: ObjectClient::new(options.env)?,
        secrets: Arc::default(),
        names: Arc::default(),
        local: BTreeSet::new(),
        baselines: Vec::new(),
    };
    let progress = RefCell::new("running cleanly".to_owned());
    let started = Instant::now();
    let show_progress = async {
        let mut ticks = interval_at(started + PROGRESS_EVERY, PROGRESS_EVERY);
        loop {
            ticks.tick().await;
            show(&format!("{}, {} s", progress.borrow(), started.elapsed().as_secs()));
        }
    };
    let report = tokio::select! {
        never = show_progress => never,
        report = explorer.explore(&progress) => report?,
    };
    if !report.findings.is_empty() {
        return Err(ExploreError::Found(Box::new(report)));
    }
    report.to_string().lines().for_each(show);
    Ok(report)
}

impl Explorer<'_, '_> {
    async fn explore(&mut self, progress: &RefCell<String>) -> Result<Report, ExploreError> {
        let (clean, is_confined) = match self.learn().await {
            Ok(learned) => learned,
            Err(RunError::Broken(error)) => return Err(error.into()),
            Err(stop) => return Ok(Report { findings: vec![self.finding(None, stop)], ..Report::default() }),
        };
        let mut points = points_of(&clean, &self.names);
        if let Some(wanted) = self.options.only.as_deref().map(str::trim) {
            let known = points.iter().map(|point| self.name_of(point)).collect();
            points.retain(|point| point.to_string() == wanted || self.name_of(point) == wanted);
            if points.is_empty() {
                return Err(ExploreError::UnknownPoint { wanted: wanted.to_owned(), known });
            }
        }
        let note_progress = |done: usize, failed: usize| {
            progress.replace(format!("{done} of {} points, {failed} failed", points.len()))
        };
        note_progress(0, 0);

        let weight = Cell::new(0);
        let try_point = async |(index, point): (usize, &Point)| match weight.get() {
            ..MAX_FINDINGS => {
                (index, Some(self.run_in_turn(Some(point.clone()), is_confined).await.map(drop)))
            }
            _ => (index, None),
        };
        let mut runs = stream::iter(points.iter().enumerate())
            .map(try_point)
            .buffer_unordered(self.parallelism(is_confined));
        let (mut outcomes, mut failed) = (BTreeMap::new(), 0);
        while let Some((index, outcome)) = runs.next().await {
            let added = match &outcome {
                Some(Err(RunError::Failed(_))) => 1,
                Some(Err(RunError::Unsettled(_))) => 3,
                // No further run starts. The runs in progress may finish, so that they clean up.
                Some(Err(RunError::Broken(_))) => MAX_FINDINGS,
                _ => 0,
            };
            weight.set(weight.get() + added);
            failed += added.min(1);
            outcomes.insert(index, outcome);
            note_progress(outcomes.len(), failed);
        }

        let mut report = Report::default();
        for (point, outcome) in points.iter().cloned().zip(outcomes.into_values()) {
            match outcome {
                None => report.untried.push(point),
                Some(Ok(())) => report.passed.push(point),
                Some(Err(RunError::Unreached(why))) => {
                    report.remarks.push(format!("{} ({why})", self.name_of(&point)));
                    report.unreached.push(point);
                }
                Some(Err(RunError::Broken(error))) => return Err(error.into()),
                Some(Err(stop)) => report.findings.push(self.finding(Some(point), stop)),
            }
        }
        Ok(report)
    }

    /// Makes the clean runs and learns the baselines. Also returns whether the runs write only in their own namespaces.
    async fn learn(&mut self) -> Result<(Vec<CompletedRun>, bool), RunError> {
        let first = self.run_in_turn(None, false).await?;
        let is_confined = first.entries.written.keys().all(|id| id.namespace == first.namespace);
        let local = first.entries.shown.iter().filter(|(_, is_local)| is_confined && **is_local);
        self.local = local.map(|(resource, _)| resource.clone()).collect();
        let others = stream::iter(1..CLEAN_RUNS).map(|_| self.run_in_turn(None, is_confined));
        let others: Vec<_> = others.buffered(self.parallelism(is_confined)).collect().await;
        let clean = [Ok(first)].into_iter().chain(others).collect::<Result<Vec<_>, _>>()?;

        let unlike = |details: Vec<String>| {
            let what =
                "the clean runs differ from each other, so there is nothing to compare with:".to_owned();
            RunError::Failed([what].into_iter().chain(details).collect())
        };
        let states = clean[0].snapshots.len();
        if clean.iter().any(|run| run.snapshots.len() != states) {
            return Err(unlike(vec!["the scenario must take the same steps each time".to_owned()]));
        }
        self.names = Arc::new(Names::learn(&clean.iter().map(names_in).collect::<Vec<_>>()));
        for index in 0..states {
            let states = clean.iter().map(|run| Some(self.state_of(run.snapshots[index].as_ref()?)));
            let baseline = states.collect::<Option<Vec<_>>>().map(|states| Baseline::learn(&states));
            self.baselines.push(baseline.transpose().map_err(unlike)?);
        }
        Ok((clean, is_confined))
    }

    /// How many runs execute at once.
    fn parallelism(&self, is_confined: bool) -> usize {
        let Exploration { operator, checks, parallel, .. } = self.options;
        let may_share_state = matches!(operator, Operator::Program(_)) || !checks.is_empty();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        match parallel {
            _ if !is_confined => 1,
            Some(runs) => *runs,
            None if may_share_state => 1,
            None => (cores * 4).min(16),
        }
    }

    /// A run that writes outside its namespace waits until no other run uses the environment.
    async fn run_in_turn(&self, point: Option<Point>, is_confined: bool) -> Result<CompletedRun, RunError> {
        let turns = &self.options.env.exploring;
        let _turn =
            if is_confined { (Some(turns.read().await), None) } else { (None, Some(turns.write().await)) };
        Box::pin(self.run(point)).await
    }

    fn name_of(&self, point: &Point) -> String {
        self.secrets.redact_name(&point.to_string())
    }

    fn finding(&self, point: Option<Point>, stop: RunError) -> Finding {
        let all = match stop {
            RunError::Failed(lines) | RunError::Unsettled(lines) => lines,
            RunError::Unreached(why) => vec![why.to_owned()],
            RunError::Broken(error) => vec![error.to_string()],
        };
        // A line is shortened only after it is redacted, so that no part of a Secret's value is left.
        let shorten = |line: &String| self.secrets.redact(line).chars().take(LONGEST_LINE).collect();
        let mut lines: Vec<String> = all.iter().take(MAX_LINES).map(shorten).collect();
        if all.len() > MAX_LINES {
            lines.push(format!("and {} more", all.len() - MAX_LINES));
        }
        let name = point.as_ref().map(|point| self.name_of(point));
        let replay = name.as_deref().map(replay_line);
        Finding { point, lines, replay, name: name.unwrap_or_else(|| "a run with no fault".to_owned()) }
    }
}

/// The names and the namespaces of the objects that a run has written, or has tried to write.
fn names_in(run: &CompletedRun) -> Vec<String> {
    let ids = run.entries.written.keys().chain(run.entries.attempts.iter().map(|attempt| &attempt.target.id));
    ids.flat_map(|id| [&id.namespace, &id.name]).map(|name| mask_namespace(&run.namespace, name)).collect()
}

/// The fault points: four for each write of any clean run, in the order of the steps, then the lags and the downtimes.
fn points_of(clean: &[CompletedRun], names: &Names) -> Vec<Point> {
    let mut known = BTreeSet::new();
    let mut writes: Vec<_> = clean.iter().flat_map(|run| run.entries.writes(&run.namespace, names)).collect();
    writes.retain(|write| known.insert(write.clone()));
    writes.sort_by_key(|write| write.step);
    let faults = [Point::CrashBefore, Point::CrashAfter, Point::Conflict, Point::ServerError];
    let mut points: Vec<_> =
        writes.iter().flat_map(|write| faults.map(|fault| fault(write.clone()))).collect();

    let watched: BTreeSet<_> = clean.iter().flat_map(|run| &run.entries.watched).collect();
    points
        .extend(watched.iter().map(|resource| Point::Lag { resource: (*resource).clone(), past_step: None }));
    let Some(CompletedRun { entries, .. }) = clean.first() else { return points };
    let steps = entries.step;
    for (step, resource) in &entries.scenario_writes {
        if (1..steps).contains(step) && watched.contains(resource) {
            points.push(Point::Lag { resource: resource.clone(), past_step: Some(*step) });
        }
    }
    // Two steps of downtime let a state appear and disappear without the operator seeing it.
    points.extend((1..=steps).map(|first| Point::Down { first, last: first }));
    points.extend((1..steps).map(|first| Point::Down { first, last: first + 1 }));
    points
}
