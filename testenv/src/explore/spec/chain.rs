//! The scenario of one chain of spec changes: the user's scenario, a step for each change, and the object's deletion.
//!
//! The first run chooses the changes, goes back from each one that the operator cannot follow, and watches for panics and
//! silent failures. Later runs repeat its steps.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::future::LocalBoxFuture;
use kube::{
    api::{DeleteParams, GetParams, Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::change::Change;
use crate::{
    admin::has_code,
    explore::{
        Check, Cluster, Exploration, Outcome, explorer::Scenario, failure::Failure, problems::problems_of,
    },
    pods::MISSING_IMAGE,
};

/// An Event is sent in the background, so it may arrive this long after its step.
const EVENT_DELAY: Duration = Duration::from_secs(1);

/// The object whose spec is changed.
pub(super) struct Target {
    pub kind: String,
    pub name: String,
    /// The name of its CRD.
    pub resource: String,
    pub version: String,
    /// The path of its collection, for a run's namespace.
    pub collection: fn(&str) -> String,
}

/// Gives the next change for the object as it is, until there is none.
pub(super) type NextChange<'s> = Box<dyn FnMut(&Value) -> Option<Change> + 's>;

pub(super) struct Chain<'s, 'a> {
    options: &'s Exploration<'a>,
    target: &'s Target,
    /// Taken by the first run.
    source: Cell<Option<NextChange<'s>>>,
    length: usize,
    pub log: RefCell<Log>,
}

/// What the first run did.
#[derive(Default)]
pub(super) struct Log {
    pub made: Vec<Made>,
    pub refused: usize,
    /// The errors that came with a Warning Event. The recorder may hold back a repeat of that Event.
    warned_of: Vec<Vec<String>>,
    /// What the first run found, if it stopped for that.
    pub failure: Option<Failure>,
    /// The scenario cannot be used, for this reason.
    pub misuse: Option<String>,
}

#[derive(Clone)]
pub(super) struct Made {
    pub change: Change,
    pub step: usize,
    /// The operator could not follow the change.
    pub is_bad: bool,
    /// The errors with which handlers kept retrying after the change.
    pub retried_errors: Vec<String>,
    /// The next step restores the spec from before the change.
    pub goes_back: bool,
}

impl Scenario for Chain<'_, '_> {
    fn play(&self, cluster: Cluster) -> LocalBoxFuture<'_, Outcome> {
        Box::pin(async move {
            let source = self.source.take();
            let is_first = source.is_some();
            (self.options.scenario)(cluster.clone()).await?;
            match source {
                Some(source) => self.choose(&cluster, source).await?,
                None => self.repeat(&cluster).await?,
            }
            let Target { kind, name, .. } = self.target;
            let delete = self.requests(&cluster).delete(name, &DeleteParams::background())?;
            let step = format!("delete {kind} {name}");
            cluster.step(&step, async { Ok(cluster.client().request_text(delete).await?) }).await?;
            if is_first { self.check_panics(&cluster, &step) } else { Ok(()) }
        })
    }
}

impl<'s, 'a> Chain<'s, 'a> {
    /// The chain ends once the server has accepted `length` changes.
    pub fn new(
        options: &'s Exploration<'a>,
        target: &'s Target,
        source: NextChange<'s>,
        length: usize,
    ) -> Self {
        Self { options, target, source: Cell::new(Some(source)), length, log: RefCell::default() }
    }

    async fn choose(&self, cluster: &Cluster, mut source: NextChange<'_>) -> Outcome {
        let mut good = self.get(cluster).await?;
        self.check_panics(cluster, "the end of the scenario")?;
        if let Some(trouble) = self.trouble(cluster, &good, &good) {
            return self.fail(
                cluster,
                "the operator cannot follow the valid object",
                "the end of the scenario",
                trouble,
                None,
            );
        }
        while self.log.borrow().made.len() < self.length {
            let Some(change) = source(&good) else { break };
            match self.dry_run(cluster, &change).await? {
                Some(changed) if changed["spec"] != good["spec"] => {}
                unchanged => {
                    self.log.borrow_mut().refused += usize::from(unchanged.is_none());
                    continue;
                }
            }
            let made = Made {
                change: change.clone(),
                step: cluster.journal.step() + 1,
                is_bad: false,
                retried_errors: Vec::new(),
                goes_back: false,
            };
            self.log.borrow_mut().made.push(made);
            let step = change.to_string();
            self.make(cluster, &step, &change).await?;
            self.check_panics(cluster, &step)?;
            let changed = self.get(cluster).await?;
            if self.trouble(cluster, &good, &changed).is_none() {
                good = changed;
                continue;
            }
            self.check_reported(cluster, &step, &good, &changed).await?;

            let back = Change::set("/spec".to_owned(), good["spec"].clone());
            let goes_back = self.dry_run(cluster, &back).await?.is_some();
            if let Some(made) = self.log.borrow_mut().made.last_mut() {
                let entries = cluster.journal.entries.lock();
                (made.is_bad, made.goes_back) = (true, goes_back);
                made.retried_errors = if entries.has_settled { Vec::new() } else { entries.errors.clone() };
            }
            if !goes_back {
                break;
            }
            let step = going_back(&change);
            self.make_back(cluster, &step, &back).await?;
            self.check_panics(cluster, &step)?;
            let recovered = self.get(cluster).await?;
            if let Some(trouble) = self.trouble(cluster, &good, &recovered) {
                return self.fail(cluster, "the operator does not recover", &step, trouble, None);
            }
            good = recovered;
        }
        Ok(())
    }

    async fn repeat(&self, cluster: &Cluster) -> Outcome {
        let made = self.log.borrow().made.clone();
        for Made { change, goes_back, .. } in made {
            let good = if goes_back { Some(self.get(cluster).await?["spec"].take()) } else { None };
            self.make(cluster, &change.to_string(), &change).await?;
            if let Some(good) = good {
                self.make_back(cluster, &going_back(&change), &Change::set("/spec".to_owned(), good)).await?;
            }
        }
        Ok(())
    }

    /// Why the operator has not followed the last step, which turned `before` into `after`. `None` if it has.
    fn trouble(&self, cluster: &Cluster, before: &Value, after: &Value) -> Option<Vec<String>> {
        let entries = cluster.journal.entries.lock();
        let known = problems_of(before);
        let problems = problems_of(after).into_iter().filter(|problem| !known.contains(problem));
        let mut lines: Vec<_> =
            problems.map(|problem| format!("the {} says {problem}", self.target.kind)).collect();
        lines.extend(entries.errors.iter().cloned());
        if lines.is_empty() && (!entries.has_settled || entries.has_missing_image) {
            lines.push("a handler keeps waiting for something".to_owned());
        }
        Some(lines).filter(|lines| !lines.is_empty())
    }

    /// Fails if a handler keeps failing, and neither the object's status nor a Warning Event says so.
    async fn check_reported(&self, cluster: &Cluster, step: &str, before: &Value, after: &Value) -> Outcome {
        let kind = &*self.target.kind;
        let errors = cluster.journal.entries.lock().errors.clone();
        let has_news = without_bookkeeping(&before["status"]) != without_bookkeeping(&after["status"]);
        if errors.is_empty() || has_news || self.options.skipped.has(Check::SilentFailure, kind) {
            return Ok(());
        }
        sleep(EVENT_DELAY).await;
        if cluster.journal.entries.lock().has_warned || self.log.borrow().warned_of.contains(&errors) {
            self.log.borrow_mut().warned_of.push(errors);
            return Ok(());
        }
        let what = "a handler keeps failing, and neither the status nor a Warning Event says so,";
        self.fail(cluster, what, step, errors, Some(Check::SilentFailure.advice([kind])))
    }

    fn check_panics(&self, cluster: &Cluster, step: &str) -> Outcome {
        let first = cluster.journal.panics.lock().first().cloned();
        first.map_or(Ok(()), |panic| self.fail(cluster, "the operator panics", step, vec![panic], None))
    }

    fn fail(
        &self,
        cluster: &Cluster,
        what: &str,
        step: &str,
        details: Vec<String>,
        advice: Option<String>,
    ) -> Outcome {
        self.log.borrow_mut().failure = Some(Failure {
            advice,
            ..Failure::new(format!("{what} after step {} ({step}):", cluster.journal.step()), details)
        });
        Err(what.into())
    }

    async fn make(&self, cluster: &Cluster, step: &str, change: &Change) -> Outcome {
        self.patch_in_step(cluster, step, change, change.value.to_string().contains(MISSING_IMAGE)).await
    }

    async fn make_back(&self, cluster: &Cluster, step: &str, change: &Change) -> Outcome {
        self.patch_in_step(cluster, step, change, false).await
    }

    async fn patch_in_step(
        &self,
        cluster: &Cluster,
        step: &str,
        change: &Change,
        has_missing_image: bool,
    ) -> Outcome {
        let patch = async {
            cluster.journal.entries.lock().has_missing_image = has_missing_image;
            Ok(self.patch(cluster, change, PatchParams::default()).await??)
        };
        cluster.step(step, patch).await.map(drop)
    }

    /// The object as the change would leave it. `None` if the server or a webhook refuses the change.
    async fn dry_run(&self, cluster: &Cluster, change: &Change) -> Outcome<Option<Value>> {
        match self.patch(cluster, change, PatchParams::default().dry_run()).await? {
            Err(kube::Error::Api(status)) if (400..500).contains(&status.code) && status.code != 429 => {
                Ok(None)
            }
            answer => Ok(Some(answer?)),
        }
    }

    async fn patch(
        &self,
        cluster: &Cluster,
        change: &Change,
        options: PatchParams,
    ) -> Outcome<kube::Result<Value>> {
        let patch = Patch::<()>::Json(serde_json::from_value(json!([change]))?);
        Ok(cluster.client().request(self.requests(cluster).patch(&self.target.name, &options, &patch)?).await)
    }

    async fn get(&self, cluster: &Cluster) -> Outcome<Value> {
        let Target { kind, name, .. } = self.target;
        match cluster.client().request(self.requests(cluster).get(name, &GetParams::default())?).await {
            Err(error) if has_code(&error, 404) && self.log.borrow().made.is_empty() => {
                let why = format!("the scenario must leave a {kind} named {name} in the run's namespace");
                self.log.borrow_mut().misuse = Some(why.clone());
                Err(why.into())
            }
            answer => Ok(answer?),
        }
    }

    fn requests(&self, cluster: &Cluster) -> Request {
        Request::new((self.target.collection)(cluster.namespace()))
    }
}

fn going_back(change: &Change) -> String {
    format!("go back from: {change}")
}

/// A status without the generations and times, which change without saying anything.
fn without_bookkeeping(status: &Value) -> Value {
    match status {
        Value::Object(fields) => {
            let telling =
                fields.iter().filter(|(name, _)| !name.ends_with("Generation") && !name.ends_with("Time"));
            telling.map(|(name, value)| (name.clone(), without_bookkeeping(value))).collect()
        }
        Value::Array(items) => items.iter().map(without_bookkeeping).collect(),
        other => other.clone(),
    }
}
