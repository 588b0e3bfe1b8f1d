//! Derives the points from what the clean runs did, and drives an exploration of all of them.

use std::collections::BTreeSet;

use super::{
    Check, Exploration, ExploreError, Finding, Point, Report, Request,
    check::ALL_KINDS,
    drift,
    explorer::{CLEAN_RUNS, Explorer, Shared},
    failure::RunError,
    point::CALL,
    report::{POINT_VARIABLE, Progress, replay_line},
    run::CompletedRun,
};

/// A handler that polls repeats a read any number of times, so only the first few in each step are points.
const MOST_REPEATED_READS: usize = 3;

pub(super) async fn explore(options: &Exploration<'_>, progress: &Progress) -> Result<Report, ExploreError> {
    let shared = Shared::new(options)?;
    let secrets = &shared.secrets;
    let name_of = |point: &Point| secrets.redact_name(&point.to_string());
    let mut explorer = Explorer::new(&shared, &options.scenario);
    let mut report = Report::default();
    let clean = match explorer.learn(CLEAN_RUNS).await {
        Ok(clean) => clean,
        Err(error) => {
            report.findings.push(Finding::new(
                "a run with no fault".to_owned(),
                error.into_failure()?,
                secrets,
            ));
            return Ok(report);
        }
    };
    for step in (1..=clean[0].entries.step).filter(|step| explorer.baselines[*step].is_none()) {
        report
            .remarks
            .push(format!("not checked: step {step}, after which a handler keeps failing or waiting"));
    }
    let mut points = points_of(&explorer, &clean);
    if let Some(wanted) = options.only.as_deref().map(str::trim) {
        let known = points.iter().map(name_of).collect();
        points.retain(|point| point.to_string() == wanted || name_of(point) == wanted);
        if points.is_empty() {
            return Err(ExploreError::UnknownPoint { wanted: wanted.to_owned(), known });
        }
    }
    let note_progress =
        |done, failed| progress.set(format!("{done} of {} points, {failed} failed", points.len()));
    note_progress(0, 0);
    let outcomes = explorer.try_points(&points, note_progress).await;

    for (point, outcome) in points.into_iter().zip(outcomes) {
        let name = name_of(&point);
        match outcome {
            None => report.untried.push(point),
            Some(Ok(())) => report.passed.push(point),
            Some(Err(RunError::Unreached(why))) => {
                report.remarks.push(format!("not reached: {name} ({why})"));
                report.unreached.push(point);
            }
            Some(Err(error)) => {
                let replay = Some(replay_line(POINT_VARIABLE, &name));
                let finding = Finding::new(name, error.into_failure()?, secrets);
                report.findings.push(Finding { point: Some(point), replay, ..finding });
            }
        }
    }
    Ok(report)
}

/// All points. Those that need no fault come first, since their findings name a cause most directly.
pub(super) fn points_of(explorer: &Explorer<'_, '_>, clean: &[CompletedRun]) -> Vec<Point> {
    let Some(first) = clean.first() else { return Vec::new() };
    let steps = first.entries.step;
    let mut known = BTreeSet::new();
    let mut requests: Vec<_> =
        clean.iter().flat_map(|run| run.entries.requests(&run.namespace, &explorer.names)).collect();
    requests.retain(|request| known.insert(request.clone()));
    requests.sort_by_key(|request| request.step);

    let mut points: Vec<_> = (1..=steps).flat_map(|step| checks_after(explorer, first, step)).collect();
    points.extend(requests.iter().flat_map(faults_at));

    let watched: BTreeSet<_> = clean.iter().flat_map(|run| &run.entries.watched).collect();
    points
        .extend(watched.iter().map(|resource| Point::Lag { resource: (*resource).clone(), past_step: None }));
    for (step, resource) in &first.entries.scenario_writes {
        if (1..steps).contains(step) && watched.contains(resource) {
            points.push(Point::Lag { resource: resource.clone(), past_step: Some(*step) });
        }
    }
    // Two steps of downtime let a state appear and disappear without the operator seeing it.
    points.extend((1..=steps).map(|first| Point::Down { first, last: first }));
    points.extend((1..steps).map(|first| Point::Down { first, last: first + 1 }));

    for write in requests.iter().filter(|request| request.is_write && request.step < steps) {
        for last in BTreeSet::from([write.step + 1, steps]) {
            points.extend([false, true].map(|is_after| Point::LastingCrash {
                write: write.clone(),
                is_after,
                last,
            }));
        }
    }
    let skipped = &explorer.shared.options.skipped;
    points.retain(|point| point.check().is_none_or(|check| !skipped.has(check, ALL_KINDS)));
    points
}

/// The checks that need no fault. None applies to a step at which a handler keeps failing or waiting.
fn checks_after(explorer: &Explorer<'_, '_>, clean: &CompletedRun, step: usize) -> Vec<Point> {
    let Some((baseline, snapshot)) = explorer.baselines[step].as_ref().zip(clean.snapshots[step].as_ref())
    else {
        return Vec::new();
    };
    let mut points = vec![Point::Restart { step }];
    let check = if clean.entries.delete_steps.contains(&step) { Check::Delete } else { Check::Update };
    if step > 1 && !explorer.shared.options.skipped.has(check, ALL_KINDS) {
        points.push(Point::FreshCreate { step });
    }
    // What the operator writes for an object that goes, such as a last backup, is never repaired.
    if check == Check::Update {
        points.extend(drift::points(explorer, baseline, snapshot, step));
    }
    points
}

fn faults_at(request: &Request) -> Vec<Point> {
    let faults: &[fn(Request) -> Point] = match (request.is_write, request.verb) {
        (true, CALL) => &[Point::CrashBefore, Point::CrashAfter, Point::ServerError, Point::LostAnswer],
        (true, _) => &[Point::CrashBefore, Point::CrashAfter, Point::Conflict, Point::ServerError],
        (false, _) if request.occurrence <= MOST_REPEATED_READS => &[Point::ReadError],
        (false, _) => &[],
    };
    faults.iter().map(|fault| fault(request.clone())).collect()
}
