//! A whole exploration: the clean runs, the points that follow from them, and a run for each.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use tokio::time::{Instant, interval_at};

use super::{
    Exploration, ExploreError, Finding, Point, Report,
    baseline::Baseline,
    life::Operator,
    names::Names,
    report::{replay_line, show},
    setting::{Record, Setting, Stop},
    target::ObjectId,
    world::Server,
};

const CLEAN_RUNS: usize = 3;
/// No further point is begun after this many findings. One that never settled counts thrice, since it is slow.
const MOST_FINDINGS: usize = 12;
const MOST_LINES: usize = 8;
const LONGEST_LINE: usize = 400;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// How far the exploration is.
#[derive(Clone, Copy, Default)]
struct Progress {
    points: Option<usize>,
    done: usize,
    failed: usize,
}

pub(super) async fn explore(options: &Exploration<'_>) -> Result<Report, ExploreError> {
    let mut setting = Setting {
        options,
        server: Server::new(options.env)?,
        secrets: Arc::default(),
        names: Arc::default(),
        local: BTreeSet::new(),
        baselines: Vec::new(),
    };
    let progress = Cell::new(Progress::default());
    let started = Instant::now();
    let show_progress = async {
        let mut ticks = interval_at(started + PROGRESS_EVERY, PROGRESS_EVERY);
        loop {
            ticks.tick().await;
            let seconds = started.elapsed().as_secs();
            show(&match progress.get() {
                Progress { points: None, .. } => format!("running cleanly, {seconds} s"),
                Progress { points: Some(points), done, failed } => {
                    format!("{done} of {points} points, {failed} failed, {seconds} s")
                }
            });
        }
    };
    let report = tokio::select! {
        never = show_progress => never,
        report = setting.explore(&progress) => report?,
    };
    if !report.findings.is_empty() {
        return Err(ExploreError::Found(Box::new(report)));
    }
    report.to_string().lines().for_each(show);
    Ok(report)
}

impl Setting<'_, '_> {
    async fn explore(&mut self, progress: &Cell<Progress>) -> Result<Report, ExploreError> {
        let (clean, is_confined) = match self.learn().await {
            Ok(learned) => learned,
            Err(Stop::Broken(error)) => return Err(error.into()),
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
        progress.set(Progress { points: Some(points.len()), ..Progress::default() });

        let this = &*self;
        let weight = Cell::new(0);
        let try_point = async |(index, point): (usize, &Point)| match weight.get() {
            ..MOST_FINDINGS => (index, Some(this.run_in_turn(Some(point.clone()), is_confined).await)),
            _ => (index, None),
        };
        let mut runs =
            stream::iter(points.iter().enumerate()).map(try_point).buffer_unordered(self.width(is_confined));
        let mut outcomes = BTreeMap::new();
        while let Some((index, outcome)) = runs.next().await {
            let added = match &outcome {
                Some(Err(Stop::Failed(_))) => 1,
                Some(Err(Stop::Unsettled(_))) => 3,
                // The runs under way are let finish, so that they clean up.
                Some(Err(Stop::Broken(_))) => MOST_FINDINGS,
                _ => 0,
            };
            weight.set(weight.get() + added);
            let Progress { points, done, failed } = progress.get();
            progress.set(Progress { points, done: done + 1, failed: failed + added.min(1) });
            outcomes.insert(index, outcome.map(|outcome| outcome.map(|record| record.entries.has_struck)));
        }

        let mut report = Report::default();
        for (point, outcome) in points.iter().cloned().zip(outcomes.into_values()) {
            let missed =
                if point.write().is_some() { "no such write was sent" } else { "no event was kept back" };
            match outcome.map(|outcome| {
                outcome.and_then(|has_struck| has_struck.then_some(()).ok_or(Stop::Unreached(missed)))
            }) {
                None => report.untried.push(point),
                Some(Ok(())) => report.passed.push(point),
                Some(Err(Stop::Unreached(why))) => {
                    report.remarks.push(format!("{} ({why})", self.name_of(&point)));
                    report.unreached.push(point);
                }
                Some(Err(Stop::Broken(error))) => return Err(error.into()),
                Some(Err(stop)) => report.findings.push(self.finding(Some(point), stop)),
            }
        }
        Ok(report)
    }

    /// Makes the clean runs. Also tells whether they keep to their namespaces.
    async fn learn(&mut self) -> Result<(Vec<Record>, bool), Stop> {
        let first = self.run_in_turn(None, false).await?;
        let is_confined = first.entries.touched.keys().all(|id| id.namespace == first.namespace);
        let local = first.entries.shown.iter().filter(|(_, is_local)| is_confined && **is_local);
        self.local = local.map(|(resource, _)| resource.clone()).collect();
        let others = stream::iter(1..CLEAN_RUNS).map(|_| self.run_in_turn(None, is_confined));
        let others: Vec<_> = others.buffered(self.width(is_confined)).collect().await;
        let clean = [Ok(first)].into_iter().chain(others).collect::<Result<Vec<_>, _>>()?;

        let unlike = |details: Vec<String>| {
            let what =
                "the clean runs differ from each other, so there is nothing to compare with:".to_owned();
            Stop::Failed([what].into_iter().chain(details).collect())
        };
        let states = clean[0].snapshots.len();
        if clean.iter().any(|run| run.snapshots.len() != states) {
            return Err(unlike(vec!["the scenario must take the same steps each time".to_owned()]));
        }
        let objects: Vec<_> = clean.iter().map(|run| (run.namespace.as_str(), objects_of(run))).collect();
        self.names = Arc::new(Names::learn(&objects));
        for index in 0..states {
            let states = clean.iter().map(|run| Some(self.rules().state_of(run.snapshots[index].as_ref()?)));
            let baseline = states.collect::<Option<Vec<_>>>().map(|states| Baseline::learn(&states));
            self.baselines.push(baseline.transpose().map_err(unlike)?);
        }
        Ok((clean, is_confined))
    }

    fn width(&self, is_confined: bool) -> usize {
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

    async fn run_in_turn(&self, point: Option<Point>, is_confined: bool) -> Result<Record, Stop> {
        let turns = &self.options.env.exploring;
        let _turn =
            if is_confined { (Some(turns.read().await), None) } else { (None, Some(turns.write().await)) };
        Box::pin(self.run(point)).await
    }

    fn name_of(&self, point: &Point) -> String {
        self.secrets.redact_name(&point.to_string())
    }

    fn finding(&self, point: Option<Point>, stop: Stop) -> Finding {
        let all = match stop {
            Stop::Failed(lines) | Stop::Unsettled(lines) => lines,
            Stop::Unreached(why) => vec![why.to_owned()],
            Stop::Broken(error) => vec![error.to_string()],
        };
        // Cut after it is redacted, so that no part of a value is left.
        let shorten = |line: &String| self.secrets.redact(line).chars().take(LONGEST_LINE).collect();
        let mut lines: Vec<String> = all.iter().take(MOST_LINES).map(shorten).collect();
        if all.len() > MOST_LINES {
            lines.push(format!("and {} more", all.len() - MOST_LINES));
        }
        let name = point.as_ref().map(|point| self.name_of(point));
        let replay = name.as_deref().map(replay_line);
        Finding { point, lines, replay, name: name.unwrap_or_else(|| "a run with no fault".to_owned()) }
    }
}

fn objects_of(run: &Record) -> Vec<&ObjectId> {
    run.entries.touched.keys().chain(run.entries.attempts.iter().map(|attempt| &attempt.id)).collect()
}

/// The faults at each write that any clean run made, in the order of their steps. Then the lags and the absences.
fn points_of(clean: &[Record], names: &Names) -> Vec<Point> {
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
    let Some(Record { entries, .. }) = clean.first() else { return points };
    let steps = entries.step;
    for (step, resource) in &entries.acted_on {
        if (1..steps).contains(step) && watched.contains(resource) {
            points.push(Point::Lag { resource: resource.clone(), past_step: Some(*step) });
        }
    }
    // Only across two steps does a state come and go unseen.
    points.extend((1..=steps).map(|first| Point::Down { first, last: first }));
    points.extend((1..steps).map(|first| Point::Down { first, last: first + 1 }));
    points
}
