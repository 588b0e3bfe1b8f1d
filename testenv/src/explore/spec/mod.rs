//! Changes an object's spec in ways that its CRD's schema allows, and checks the operator after each change.
//!
//! ```text
//! the valid object -> cases from the schema -> chains of changes -> a trial of each -> shrinking -> report
//! ```

mod cases;
mod chain;
mod change;
mod shrink;
mod trial;
mod values;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use cases::FieldRules;
use chain::Target;
use change::Change;
use futures::{StreamExt, future::LocalBoxFuture, stream};
use remuda_generic::{Kind, ResourceType};
use serde::Serialize;
use serde_json::Value;
use trial::{ChainFailure, Selection, Trial, Trials};

use super::{
    Exploration, ExploreError, Finding, Report,
    explorer::Shared,
    report::{CHANGES_VARIABLE, Progress, replay_line, replayed},
};
use crate::{
    admin::{items, object_path},
    support::debug_with,
};

/// Short chains run side by side, and are quick to shrink.
const CHAIN_LENGTH: usize = 10;
const MOST_CHANGES: usize = 10_000;
const MOST_NAMED_FIELDS: usize = 10;
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// An exploration of spec changes, from [`Exploration::change_spec`]. Awaiting it gives a [`Report`], or an error if any
/// chain of changes failed.
#[must_use = "an exploration does nothing until it is awaited"]
pub struct SpecChanges<'a> {
    options: Exploration<'a>,
    target: Target,
    count: usize,
    seed: u64,
    rules: FieldRules,
    replay: Option<String>,
    /// Why an option cannot be used.
    misuse: Option<String>,
}

impl<'a> SpecChanges<'a> {
    pub(super) fn new<K: Kind>(options: Exploration<'a>, name: &str) -> Self {
        let target = Target {
            kind: K::kind(&()).into_owned(),
            name: name.to_owned(),
            resource: format!("{}.{}", K::plural(&()), K::group(&())),
            version: K::version(&()).into_owned(),
            collection: |namespace| {
                K::url_path(&(), ResourceType::of::<K>().is_namespaced().then_some(namespace))
            },
        };
        let replay = replayed(CHANGES_VARIABLE);
        Self { options, target, count: 50, seed: 0, rules: FieldRules::default(), replay, misuse: None }
    }

    /// How many changes to make, not counting those that are refused. The default is 50, and the limit 10,000.
    pub fn changes(mut self, count: usize) -> Self {
        self.count = count;
        self
    }

    /// Chooses other changes, in another order. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Makes no change to a field, or within it: `leave("spec.storageClass")`.
    ///
    /// The items of a list are `spec.ports[*]`, and the values of a map are `spec.labels.*`.
    pub fn leave(mut self, field: &str) -> Self {
        self.rules.left_alone.push(field.to_owned());
        self
    }

    /// Sets a field to these values, in place of made-up ones: `values("spec.version", ["16.4", "17.0"])`.
    pub fn values(mut self, field: &str, values: impl IntoIterator<Item = impl Serialize>) -> Self {
        match values.into_iter().map(serde_json::to_value).collect() {
            Ok(values) => self.rules.values.push((field.to_owned(), values)),
            Err(error) => self.misuse = Some(format!("a value of {field} is no JSON: {error}")),
        }
        self
    }

    /// Makes only these changes, as the variable `REMUDA_EXPLORE_CHANGES` does. A finding prints them, as a JSON patch.
    pub fn replay(mut self, changes: impl Into<String>) -> Self {
        self.replay = Some(changes.into());
        self
    }

    async fn explore(&self, progress: &Progress) -> Result<Report, ExploreError> {
        let too_many = (self.count > MOST_CHANGES)
            .then(|| format!("the limit is {MOST_CHANGES} changes; for more, use several seeds"));
        if let Some(why) = self.misuse.clone().or(too_many) {
            return Err(ExploreError::SpecChanges(why));
        }
        let shared = Shared::new(&self.options)?;
        let schema = self.schema(&shared).await?;
        let fields = cases::fields_of(&schema, &self.rules).map_err(ExploreError::SpecChanges)?;
        let mut trials = Trials {
            shared: &shared,
            target: &self.target,
            scope: Default::default(),
            longest_wait: None,
            tried: RefCell::default(),
            deleted: RefCell::default(),
        };
        let results =
            RefCell::new(Results { shared: &shared, report: Report::default(), effects: BTreeMap::new() });
        if let Some(replay) = &self.replay {
            let not_a_patch = |error| {
                ExploreError::SpecChanges(format!("the changes to replay are no JSON patch: {error}"))
            };
            let changes: Vec<Change> = serde_json::from_str(replay).map_err(not_a_patch)?;
            let trial = trials.try_changes(&changes, Selection::All).await?;
            let mut results = results.into_inner();
            results.add(&trial);
            trial.failures.into_iter().for_each(|failure| results.add_finding(failure));
            return Ok(results.finish());
        }

        let valid = trials.try_changes(&[], Selection::Sample(self.seed)).await?;
        self.follow_up(&trials, &valid, &results).await?;
        (trials.scope, trials.longest_wait) = (valid.scope, Some(valid.longest_wait));

        let mut random = fastrand::Rng::with_seed(self.seed);
        let size = (self.count.div_ceil(CHAIN_LENGTH), CHAIN_LENGTH);
        let hands = cases::deal(&fields, &self.rules, shared.server.runs_workloads, size, &mut random);
        let is_broken = Cell::new(false);
        let try_hand = async |(index, hand): (usize, Vec<(&change::Field<'_>, change::Action)>)| {
            if is_broken.get() || !results.borrow().report.findings.is_empty() {
                return Ok(());
            }
            let mut hand = hand.into_iter();
            let source = Box::new(move |object: &Value| {
                hand.find_map(|(field, action)| field.change(&action, object))
            });
            let length = CHAIN_LENGTH.min(self.count - index * CHAIN_LENGTH);
            let trial = trials
                .try_chain(source, length, Selection::Sample(self.seed.wrapping_add(index as u64)))
                .await?;
            let made = results.borrow().report.changes + trial.changes.len();
            let shrinking =
                if trial.failures.is_empty() { "" } else { ", shrinking a chain that has failed" };
            progress.set(format!("{made} of {} spec changes checked{shrinking}", self.count));
            self.follow_up(&trials, &trial, &results).await
        };
        progress.set(format!("0 of {} spec changes checked", self.count));
        // A chain in progress may finish after another has broken, so that it cleans up.
        let chains = stream::iter(hands.into_iter().enumerate())
            .map(try_hand)
            .buffer_unordered(self.options.parallelism());
        let outcomes: Vec<_> =
            chains.inspect(|outcome| is_broken.set(is_broken.get() || outcome.is_err())).collect().await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        let mut results = results.into_inner();
        results.note_unchanged(&fields);
        Ok(results.finish())
    }

    /// Records a trial, checks the deletions that it has left out, and shrinks its first failure that repeats.
    async fn follow_up(
        &self,
        trials: &Trials<'_, '_>,
        trial: &Trial,
        results: &RefCell<Results<'_, '_>>,
    ) -> Result<(), ExploreError> {
        results.borrow_mut().add(trial);
        let mut failures = trial.failures.clone();
        for length in trial.unchecked_deletions.iter().filter(|_| trial.failures.is_empty()) {
            let deletion = trials.try_changes(&trial.changes[..*length], Selection::Deletion).await?;
            results.borrow_mut().report.passed.extend(deletion.passed);
            failures.extend(deletion.failures);
        }
        for failure in failures {
            if let Some(shortest) = shrink::shrink(trials, &failure, &trial.changes).await? {
                results.borrow_mut().add_finding(shortest);
                break;
            }
            let finding = results.borrow().finding(failure);
            let remark = format!("failed once, and not again: {}: {}", finding.name, finding.lines.join(" "));
            results.borrow_mut().report.remarks.push(remark);
        }
        Ok(())
    }

    /// The schema of the spec, in the version of the object's Rust type.
    async fn schema(&self, shared: &Shared<'_, '_>) -> Result<Value, ExploreError> {
        let Target { resource, version, .. } = &self.target;
        let crd = shared.server.get(&object_path(CRDS, resource)).await?;
        let crd =
            crd.ok_or_else(|| ExploreError::SpecChanges(format!("the server has no CRD {resource}")))?;
        let served = items(&crd["spec"]["versions"]).find(|served| served["name"] == **version);
        let spec = served.map(|served| &served["schema"]["openAPIV3Schema"]["properties"]["spec"]);
        let spec =
            spec.filter(|spec| spec["properties"].is_object() || spec["additionalProperties"].is_object());
        let no_fields = || {
            ExploreError::SpecChanges(format!("the CRD {resource} describes no field of `spec` in {version}"))
        };
        spec.cloned().ok_or_else(no_fields)
    }
}

/// Collects the trials into a report.
struct Results<'s, 'a> {
    shared: &'s Shared<'s, 'a>,
    report: Report,
    /// For each field, whether some change of it had an effect.
    effects: BTreeMap<String, bool>,
}

impl Results<'_, '_> {
    fn add(&mut self, trial: &Trial) {
        self.report.changes += trial.changes.len();
        self.report.refused_changes += trial.refused;
        self.report.passed.extend(trial.passed.iter().cloned());
        for (point, why) in &trial.unreached {
            self.report.remarks.push(format!(
                "not reached: {} ({why})",
                self.shared.secrets.redact_name(&point.to_string())
            ));
            self.report.unreached.push(point.clone());
        }
        for (field, has_effect) in &trial.effects {
            *self.effects.entry(field.clone()).or_default() |= has_effect;
        }
    }

    fn finding(&self, ChainFailure { changes, point, failure }: ChainFailure) -> Finding {
        let steps: Vec<_> = changes.iter().map(ToString::to_string).collect();
        let mut name = if steps.is_empty() { "the valid object".to_owned() } else { steps.join("; then ") };
        name.extend(point.iter().map(|point| format!(" [{point}]")));
        let changes = serde_json::to_string(&changes).unwrap_or_default();
        let finding = Finding::new(self.shared.secrets.redact_name(&name), failure, &self.shared.secrets);
        Finding {
            point,
            replay: Some(replay_line(CHANGES_VARIABLE, &changes)),
            changes: Some(changes),
            ..finding
        }
    }

    /// Several chains often shrink to the same failure.
    fn add_finding(&mut self, failure: ChainFailure) {
        let finding = self.finding(failure);
        if !self.report.findings.iter().any(|known| known.name == finding.name) {
            self.report.findings.push(finding);
        }
    }

    fn note_unchanged(&mut self, fields: &[change::Field<'_>]) {
        let is_leaf = |field: &&change::Field<'_>| {
            field.schemas.last().is_some_and(|it| it.item().is_none() && it.properties().next().is_none())
        };
        let paths = fields.iter().filter(is_leaf).map(|field| &field.path);
        let unchanged: Vec<_> =
            paths.filter(|path| !self.effects.contains_key(*path)).map(String::as_str).collect();
        if !unchanged.is_empty() && self.report.findings.is_empty() {
            let (named, rest) = unchanged.split_at(unchanged.len().min(MOST_NAMED_FIELDS));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            self.report
                .remarks
                .push(format!("fields that no change has reached: {}{more}", named.join(", ")));
        }
    }

    fn finish(self) -> Report {
        let without_effect = self.effects.into_iter().filter(|(_, has_effect)| !has_effect);
        Report { fields_without_effect: without_effect.map(|(field, _)| field).collect(), ..self.report }
    }
}

impl<'a> IntoFuture for SpecChanges<'a> {
    type Output = Result<Report, ExploreError>;
    type IntoFuture = LocalBoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Progress::show_during(async |progress| self.explore(progress).await).await })
    }
}

debug_with!(SpecChanges<'_>, seed);
