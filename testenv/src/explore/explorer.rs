//! What all runs of one scenario share. The explorer makes the clean runs, learns the baselines from them, and then makes
//! one run for each point that it is given.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::LocalBoxFuture, stream};
use tokio::sync::Semaphore;

use super::{
    Cluster, Exploration, Outcome, Point, Script,
    baseline::Baseline,
    failure::{Failure, RunError},
    names::{Names, mask_namespace},
    objects::{ObjectClient, RunSnapshot},
    run::{self, CompletedRun},
    secrets::Secrets,
    state::{FieldIds, Normalizer, State},
};

pub(super) const CLEAN_RUNS: usize = 3;
/// No further run starts after this many findings. A run that never settled counts three times, because it is slow.
const MAX_FINDINGS: usize = 12;

/// The steps of a run.
pub(super) trait Scenario {
    fn play(&self, cluster: Cluster) -> LocalBoxFuture<'_, Outcome>;
}

impl Scenario for Script<'_> {
    fn play(&self, cluster: Cluster) -> LocalBoxFuture<'_, Outcome> {
        self(cluster)
    }
}

/// What all scenarios of one exploration share.
pub(super) struct Shared<'s, 'a> {
    pub options: &'s Exploration<'a>,
    pub server: ObjectClient,
    pub secrets: Arc<Secrets>,
    /// One permit for each run that may execute at once.
    runs: Semaphore,
}

/// Where the operator and the scenario act, as a first run has shown.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// Whether the run wrote only in its own namespace.
    pub is_confined: bool,
    /// See [`Journal::local`](super::journal::Journal::local).
    pub local: BTreeSet<String>,
}

pub(super) struct Explorer<'s, 'a> {
    pub shared: &'s Shared<'s, 'a>,
    pub scenario: &'s dyn Scenario,
    pub scope: Scope,
    pub names: Arc<Names>,
    /// One each for the start, every step and the end. `None` where a handler keeps failing or waiting in the clean runs.
    pub baselines: Vec<Option<Baseline>>,
    /// The fields that change within some clean run.
    pub changing: FieldIds,
    /// How long a handler may say that it waits for something.
    pub longest_wait: Duration,
    /// The steps in which a handler has waited for that long in a clean run. Later runs do not wait again.
    pub endless_waits: RefCell<BTreeSet<usize>>,
    /// With `saves_steps`, the steps after which a handler has kept failing in a clean run.
    pub failing_steps: RefCell<BTreeSet<usize>>,
    /// Set for a scenario of many steps. A run then ends with the last step of its fault, and a fresh create is followed by
    /// a restart, which saves a run.
    pub saves_steps: bool,
}

impl<'s, 'a> Shared<'s, 'a> {
    pub fn new(options: &'s Exploration<'a>) -> crate::Result<Self> {
        let server = ObjectClient::new(options.env)?;
        Ok(Self { options, server, secrets: Arc::default(), runs: Semaphore::new(options.parallelism()) })
    }
}

impl<'s, 'a> Explorer<'s, 'a> {
    pub fn new(shared: &'s Shared<'s, 'a>, scenario: &'s dyn Scenario) -> Self {
        Self {
            shared,
            scenario,
            scope: Scope::default(),
            names: Arc::default(),
            baselines: Vec::new(),
            changing: FieldIds::new(),
            longest_wait: shared.options.patience,
            endless_waits: RefCell::default(),
            failing_steps: RefCell::default(),
            saves_steps: false,
        }
    }

    pub fn normalizer<'n>(&'n self, snapshot: &'n RunSnapshot) -> Normalizer<'n> {
        let Shared { options, server, secrets, .. } = self.shared;
        Normalizer::new(snapshot, &self.names, &options.ignored, secrets, server)
    }

    /// Makes `count` clean runs, and learns the baselines from them.
    pub async fn learn(&mut self, count: usize) -> Result<Vec<CompletedRun>, RunError> {
        let first = self.run_in_turn(None).await?;
        let is_confined = first.entries.written.keys().all(|id| id.namespace == first.namespace);
        let local = first.entries.shown.iter().filter(|(_, is_local)| is_confined && **is_local);
        self.scope = Scope { is_confined, local: local.map(|(resource, _)| resource.clone()).collect() };
        let others = futures::future::join_all((1..count).map(|_| self.run_in_turn(None))).await;
        let clean = [Ok(first)].into_iter().chain(others).collect::<Result<Vec<_>, _>>()?;

        let unlike = |details: Vec<String>| {
            let what = "the clean runs differ from each other, so there is nothing to compare with:";
            RunError::Failed(Failure::new(what.to_owned(), details))
        };
        let steps = clean[0].snapshots.len();
        if clean.iter().any(|run| run.snapshots.len() != steps) {
            return Err(unlike(vec!["the scenario must take the same steps each time".to_owned()]));
        }
        self.names = Arc::new(Names::learn(&clean.iter().map(names_in).collect::<Vec<_>>()));
        let mut earlier: Vec<State> = Vec::new();
        for index in 0..steps {
            let state_of = |run: &CompletedRun| Some(self.normalizer(run.snapshots[index].as_ref()?).state());
            let states: Option<Vec<_>> = clean.iter().map(state_of).collect();
            let baseline = states.as_ref().map(|states| Baseline::learn(states, &earlier));
            self.baselines.push(baseline.transpose().map_err(unlike)?);
            self.changing.extend(states.iter().flatten().flat_map(|state| state.changed.iter().cloned()));
            earlier.extend(states.into_iter().flatten().take(1));
        }
        Ok(clean)
    }

    /// Makes a run for each point, and returns the outcomes in the same order. A point that was left out has `None`.
    ///
    /// `note_progress` gets the number of finished runs, and of failed ones.
    pub async fn try_points(
        &self,
        points: &[Point],
        note_progress: impl Fn(usize, usize),
    ) -> Vec<Option<Result<(), RunError>>> {
        let weight = Cell::new(0);
        let try_point = async |(index, point): (usize, &Point)| {
            // Lasting crashes come last, and would only repeat an earlier finding.
            let limit = if matches!(point, Point::LastingCrash { .. }) { 1 } else { MAX_FINDINGS };
            match weight.get() < limit {
                true => (index, Some(self.run_in_turn(Some(point.clone())).await.map(drop))),
                false => (index, None),
            }
        };
        let parallelism = if self.scope.is_confined { self.shared.options.parallelism() } else { 1 };
        let is_early = |point: &&Point| self.saves_steps || !matches!(point, Point::LastingCrash { .. });
        let first_lasting = points.iter().take_while(is_early).count();
        let (mut outcomes, mut failed) = (BTreeMap::new(), 0);
        for batch in [0..first_lasting, first_lasting..points.len()] {
            let batch = batch.map(|index| (index, &points[index]));
            let mut runs = stream::iter(batch).map(try_point).buffer_unordered(parallelism);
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
        }
        outcomes.into_values().collect()
    }

    /// A run that may write outside its namespace waits until no other run uses the environment.
    async fn run_in_turn(&self, point: Option<Point>) -> Result<CompletedRun, RunError> {
        let _permit = self.shared.runs.acquire().await;
        let turns = &self.shared.options.env.exploring;
        let _turn = match self.scope.is_confined {
            true => (Some(turns.read().await), None),
            false => (None, Some(turns.write().await)),
        };
        Box::pin(run::perform(self, point)).await
    }
}

/// The names and the namespaces of what a run has written or has asked for, in the cluster and outside it.
fn names_in(run: &CompletedRun) -> Vec<String> {
    let last = run.snapshots.iter().flatten().last().into_iter().flat_map(|snapshot| &snapshot.written);
    let outside = last.filter(|(_, it)| it.is_outside && it.original.is_none()).map(|(id, _)| id);
    let ids = run
        .entries
        .written
        .keys()
        .chain(run.entries.attempts.iter().map(|attempt| &attempt.id))
        .chain(outside);
    ids.flat_map(|id| [&id.namespace, &id.name]).map(|name| mask_namespace(&run.namespace, name)).collect()
}
