//! Tries one chain of spec changes: makes its clean runs, picks the points to check, and says what has failed.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    mem::{Discriminant, discriminant},
    time::Duration,
};

use fastrand::Rng;
use tokio::time::Instant;

use super::{
    chain::{Chain, Made, NextChange, Target},
    change::Change,
};
use crate::explore::{
    Check, ExploreError, Point,
    explorer::{CLEAN_RUNS, Explorer, Scope, Shared},
    failure::{Failure, RunError},
    fields::covers,
    plan::points_of,
    run::CompletedRun,
    state::State,
};

/// A chain that fails is tried again with all clean runs, so the first trial can do with fewer.
const QUICK_CLEAN_RUNS: usize = 2;
/// A made-up value may name something that never comes, so a handler is not waited for with the whole patience.
const SHORTEST_WAIT: Duration = Duration::from_secs(10);

/// One chain makes at most this many reads fail.
const MOST_READS: usize = 3;

/// What all chains of one exploration share.
pub(super) struct Trials<'s, 'a> {
    pub shared: &'s Shared<'s, 'a>,
    pub target: &'s Target,
    /// The trial of the valid object gives these two.
    pub scope: Scope,
    pub longest_wait: Option<Duration>,
    /// The drift checks and the failed reads that some chain has tried, without their steps.
    pub tried: RefCell<BTreeSet<String>>,
    /// The objects that have existed when some chain deleted its object.
    pub deleted: RefCell<BTreeSet<String>>,
}

/// Which points of a chain are tried.
#[derive(Clone, Copy)]
pub(super) enum Selection<'p> {
    /// Each check that no other chain has made, and a few faults, which are chosen with this seed.
    Sample(u64),
    /// The checks of what the deletion leaves behind.
    Deletion,
    /// The points like this one, from the last change on. With `None`, only the clean runs are made.
    Like(Option<&'p Point>),
    Exactly(Option<&'p Point>),
    /// All points from the first change on.
    All,
}

#[derive(Default)]
pub(super) struct Trial {
    pub changes: Vec<Change>,
    pub refused: usize,
    pub passed: Vec<Point>,
    pub unreached: Vec<(Point, &'static str)>,
    pub failures: Vec<ChainFailure>,
    /// The fields that were changed, and for each whether that had an effect.
    pub effects: Vec<(String, bool)>,
    /// The lengths at which the chain has a child that is gone by its end, and whose deletion no chain has checked.
    pub unchecked_deletions: Vec<usize>,
    pub scope: Scope,
    pub longest_wait: Duration,
}

#[derive(Clone)]
pub(super) struct ChainFailure {
    /// The changes up to the one at which the point is.
    pub changes: Vec<Change>,
    /// `None` if a clean run failed.
    pub point: Option<Point>,
    pub failure: Failure,
}

impl ChainFailure {
    /// Tells failures apart, whatever their steps.
    pub fn sort(&self) -> (Option<Discriminant<Point>>, &str) {
        let heading = self.failure.lines.first().and_then(|heading| heading.split(" after ").next());
        (self.point.as_ref().map(discriminant), heading.unwrap_or_default())
    }
}

impl Trials<'_, '_> {
    pub async fn try_changes(
        &self,
        changes: &[Change],
        selection: Selection<'_>,
    ) -> Result<Trial, ExploreError> {
        let mut rest = changes.iter().cloned();
        self.try_chain(Box::new(move |_| rest.next()), changes.len(), selection).await
    }

    pub async fn try_chain(
        &self,
        source: NextChange<'_>,
        length: usize,
        selection: Selection<'_>,
    ) -> Result<Trial, ExploreError> {
        let chain = Chain::new(self.shared.options, self.target, source, length);
        let mut explorer = Explorer::new(self.shared, &chain);
        explorer.saves_steps = true;
        explorer.longest_wait = explorer.longest_wait.min(self.longest_wait.unwrap_or(Duration::MAX));
        let is_quick = matches!(selection, Selection::Sample(_) | Selection::Deletion);
        // A change may make the operator write outside its namespace, so a failure is confirmed without this assumption.
        if is_quick {
            explorer.scope = self.scope.clone();
        }
        let started = Instant::now();
        let learned = explorer.learn(if is_quick { QUICK_CLEAN_RUNS } else { CLEAN_RUNS }).await;
        let made = chain.log.borrow().made.clone();
        if let Some(why) = chain.log.borrow_mut().misuse.take() {
            return Err(ExploreError::SpecChanges(why));
        }
        let mut trial = Trial {
            changes: made.iter().map(|made| made.change.clone()).collect(),
            refused: chain.log.borrow().refused,
            scope: explorer.scope.clone(),
            longest_wait: started.elapsed().max(SHORTEST_WAIT),
            ..Trial::default()
        };
        let clean = match learned {
            Ok(clean) => clean,
            Err(error) => {
                let failure = error.into_failure()?;
                let failure = chain.log.borrow_mut().failure.take().unwrap_or(failure);
                trial.failures.push(ChainFailure { changes: trial.changes.clone(), point: None, failure });
                return Ok(trial);
            }
        };
        if matches!(selection, Selection::Sample(_)) {
            self.note_effects(&explorer, &clean[0], &made, &mut trial);
        }

        let points = self.select(points_of(&explorer, &clean), &made, clean[0].entries.step, selection);
        let outcomes = explorer.try_points(&points, |_, _| ()).await;
        for (point, outcome) in points.into_iter().zip(outcomes) {
            match outcome {
                None => {}
                Some(Ok(())) => trial.passed.push(point),
                Some(Err(RunError::Unreached(why))) => trial.unreached.push((point, why)),
                Some(Err(error)) => {
                    let before = made.iter().filter(|made| made.step <= point.last_step());
                    let changes = before.map(|made| made.change.clone()).collect();
                    let mut failure = error.into_failure()?;
                    if let Some(made) = made.iter().find(|made| made.is_bad && made.step == point.last_step())
                    {
                        failure.lines.extend(made.retried_errors.iter().cloned());
                        failure.advice = Some(format!(
                            "if that is intended: return a terminal error, or .leave(\"spec.{}\")",
                            made.change.top_field()
                        ));
                    }
                    trial.failures.push(ChainFailure { changes, point: Some(point), failure });
                }
            }
        }
        // A check that needs no fault names the cause more directly.
        trial
            .failures
            .sort_by_key(|failure| failure.point.as_ref().is_some_and(|point| point.injection().is_some()));
        Ok(trial)
    }

    fn select(
        &self,
        mut points: Vec<Point>,
        made: &[Made],
        last_step: usize,
        selection: Selection<'_>,
    ) -> Vec<Point> {
        let fresh: Vec<_> = points
            .iter()
            .filter(|point| matches!(point, Point::FreshCreate { .. }))
            .map(Point::last_step)
            .collect();
        points.retain(|point| {
            let step = point.last_step();
            !made.iter().any(|made| made.is_bad && made.step == step)
                && match point {
                    Point::Restart { .. } => !fresh.contains(&step),
                    Point::LastingCrash { write, .. } => write.step + 1 == step,
                    _ => {
                        matches!(point, Point::FreshCreate { .. } | Point::Drift { .. } | Point::ReadError(_))
                    }
                }
        });
        if !self.shared.options.skipped.has(Check::Update, &self.target.kind) {
            let failing = made.iter().filter(|made| !made.retried_errors.is_empty());
            points.extend(failing.map(|made| Point::FreshCreate { step: made.step }));
        }
        let is_from =
            |made: Option<&Made>, point: &Point| made.is_none_or(|made| point.last_step() >= made.step);
        match selection {
            Selection::All => points.retain(|point| is_from(made.first(), point)),
            Selection::Exactly(wanted) => points.retain(|point| Some(point) == wanted),
            Selection::Deletion => points.retain(|point| *point == Point::FreshCreate { step: last_step }),
            Selection::Like(wanted) => {
                points.retain(|point| {
                    Some(discriminant(point)) == wanted.map(discriminant) && is_from(made.last(), point)
                });
            }
            Selection::Sample(seed) => {
                points.retain(|point| is_from(made.first(), point));
                points = self.sample(points, &mut Rng::with_seed(seed));
            }
        }
        points
    }

    /// Leaves out what another chain has tried, and most of the faults.
    fn sample(&self, points: Vec<Point>, random: &mut Rng) -> Vec<Point> {
        let (mut faults, mut checks): (Vec<_>, Vec<_>) =
            points.into_iter().partition(|point| point.injection().is_some());
        random.shuffle(&mut faults);
        let is_new = |point: &Point| match point {
            Point::Drift { child, is_deleted, .. } => {
                self.tried.borrow_mut().insert(format!("{child} {is_deleted}"))
            }
            Point::ReadError(read) => {
                self.tried.borrow_mut().insert(format!("{} {} {}", read.verb, read.resource, read.object))
            }
            _ => true,
        };
        checks.retain(is_new);
        let (reads, crashes): (Vec<_>, Vec<_>) =
            faults.into_iter().partition(|point| matches!(point, Point::ReadError(_)));
        // The faults take the longest, so they start first.
        reads
            .into_iter()
            .filter(is_new)
            .take(MOST_READS)
            .chain(crashes.into_iter().take(1))
            .chain(checks)
            .collect()
    }

    /// Notes which changes had an effect, and which have made a child that no deletion has met yet.
    fn note_effects(
        &self,
        explorer: &Explorer<'_, '_>,
        clean: &CompletedRun,
        made: &[Made],
        trial: &mut Trial,
    ) {
        let label = format!("{} {}", self.target.resource, self.target.name);
        let without_spec = |step: usize| {
            let State { mut objects, .. } = explorer.normalizer(clean.snapshots[step].as_ref()?).state();
            objects
                .get_mut(&label)
                .into_iter()
                .flatten()
                .for_each(|fields| fields.retain(|path, _| !covers("spec", path)));
            Some(objects)
        };
        let mut deleted = self.deleted.borrow_mut();
        deleted.extend(without_spec(clean.entries.step.saturating_sub(1)).unwrap_or_default().into_keys());
        for (index, Made { change, step, is_bad, .. }) in made.iter().enumerate() {
            let after = without_spec(*step).filter(|_| !is_bad);
            let has_effect = after.is_none() || after != without_spec(step - 1);
            trial.effects.extend(change.field.clone().map(|field| (field, has_effect)));
            let known = deleted.len();
            deleted.extend(after.unwrap_or_default().into_keys());
            trial.unchecked_deletions.extend((deleted.len() > known).then_some(index + 1));
        }
    }
}
