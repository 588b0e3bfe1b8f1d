//! Finds bugs in an operator: runs a scenario cleanly, then again with one fault or check at a time, and compares the results.
//!
//! Start at [`TestEnv::explore`]. [`Exploration::change_spec`] tries changes from the CRD's schema instead.
//!
//! ```text
//! clean runs -> baselines and points -> one run for each point -> report
//! ```
//!
//! A clean run has no fault. Each run gets a new namespace. The requests of the operator and of the scenario pass
//! through interceptors, which inject the run's fault and keep a journal. The objects that the journal lists are
//! compared with the clean runs' after each step, and are removed when the run ends.

mod baseline;
mod check;
mod cluster;
mod compare;
mod controllers;
mod difference;
mod drift;
mod explorer;
mod failure;
mod fields;
mod hooks;
mod instance;
mod interceptor;
mod journal;
mod names;
mod objects;
mod outside;
mod plan;
mod point;
mod problems;
mod report;
mod request;
mod restart;
mod run;
mod secrets;
mod settle;
mod spec;
mod state;
mod supervisor;
mod undo;
mod watches;

use std::{path::Path, process::Command, rc::Rc, time::Duration};

pub use check::Check;
pub use cluster::Cluster;
use futures::future::LocalBoxFuture;
use instance::Operator;
use outside::OutsideKind;
pub use point::{Point, Read, Request, Write};
use remuda_generic::{Kind, Registration, SharedControllerFactory};
pub use report::{ExploreError, Finding, Report};
use serde::Serialize;
pub use spec::SpecChanges;

use crate::{TestEnv, support::debug_with};

/// What a scenario, a step or a check returns. `?` converts any error.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Script<'a> = Box<dyn Fn(Cluster) -> LocalBoxFuture<'a, Outcome> + 'a>;

/// What a registration function may return: nothing, a [`Registration`], or a `Result`.
pub trait Registered {
    /// The error, if the registration failed.
    fn into_outcome(self) -> Outcome;
}

impl Registered for () {
    fn into_outcome(self) -> Outcome {
        Ok(())
    }
}

impl Registered for Registration {
    fn into_outcome(self) -> Outcome {
        Ok(())
    }
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> Registered for Result<T, E> {
    fn into_outcome(self) -> Outcome {
        self.map(drop).map_err(Into::into)
    }
}

impl TestEnv {
    /// Runs `scenario` against the handlers that `register` adds, first cleanly and then once for each [`Point`].
    ///
    /// `register` is called at each start of the operator, with a new factory on a runtime of its own.
    ///
    /// ```no_run
    /// use k8s_openapi::api::apps::v1::Deployment;
    /// use remuda_generic::SharedControllerFactory;
    /// use remuda_testenv::{TestEnv, explore::Outcome};
    ///
    /// # fn register(_: &SharedControllerFactory) {}
    /// # async fn example(env: &TestEnv, web: Deployment) -> Outcome {
    /// env.explore(register, async |cluster| {
    ///     cluster.create(&web).await?;
    ///     cluster.delete::<Deployment>("web").await
    /// })
    /// .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn explore<'a, R: Registered>(
        &'a self,
        register: impl Fn(&SharedControllerFactory) -> R + 'a,
        scenario: impl AsyncFn(&Cluster) -> Outcome + 'a,
    ) -> Exploration<'a> {
        let build = async move |client: kube::Client, _: &Cluster| {
            let factory = SharedControllerFactory::new(client);
            register(&factory).into_outcome()?;
            Ok(factory)
        };
        self.explore_with(build, scenario)
    }

    /// Like [`explore`](Self::explore), for a factory that you build on the given client, with your own options.
    pub fn explore_with<'a>(
        &'a self,
        build: impl AsyncFn(kube::Client, &Cluster) -> Outcome<SharedControllerFactory> + 'a,
        scenario: impl AsyncFn(&Cluster) -> Outcome + 'a,
    ) -> Exploration<'a> {
        let build = Rc::new(build);
        let operator = Operator::Factory(Box::new(move |client, cluster| {
            let build = build.clone();
            Box::pin(async move { build(client, &cluster).await })
        }));
        Exploration::new(self, operator, script(scenario), Duration::ZERO)
    }

    /// Like [`explore`](Self::explore), for any program. `command` gets the path of a kubeconfig, which is also in
    /// `KUBECONFIG`.
    ///
    /// A crash kills the program and its children. A program that exits after a fault is started again, as in a Pod.
    pub fn explore_program<'a>(
        &'a self,
        command: impl Fn(&Path, &Cluster) -> Command + 'a,
        scenario: impl AsyncFn(&Cluster) -> Outcome + 'a,
    ) -> Exploration<'a> {
        Exploration::new(self, Operator::Program(Box::new(command)), script(scenario), Duration::from_secs(1))
    }
}

fn script<'a>(function: impl AsyncFn(&Cluster) -> Outcome + 'a) -> Script<'a> {
    let function = Rc::new(function);
    Box::new(move |cluster| {
        let function = function.clone();
        Box::pin(async move { function(&cluster).await })
    })
}

/// An exploration and its options. Awaiting it gives a [`Report`], or an error if any run failed.
#[must_use = "an exploration does nothing until it is awaited"]
pub struct Exploration<'a> {
    env: &'a TestEnv,
    operator: Operator<'a>,
    scenario: Script<'a>,
    checks: Vec<Script<'a>>,
    outside: Vec<OutsideKind<'a>>,
    ignored: Vec<state::Ignored>,
    skipped: check::Skipped,
    quiet_period: Duration,
    patience: Duration,
    parallel: Option<usize>,
    only: Option<String>,
}

impl<'a> Exploration<'a> {
    fn new(env: &'a TestEnv, operator: Operator<'a>, scenario: Script<'a>, quiet_period: Duration) -> Self {
        Self {
            env,
            operator,
            scenario,
            checks: Vec::new(),
            outside: Vec::new(),
            ignored: Vec::new(),
            skipped: check::Skipped::default(),
            quiet_period,
            patience: Duration::from_secs(60),
            parallel: None,
            only: report::replayed(report::POINT_VARIABLE),
        }
    }

    /// Adds a check of your own for the end of each run. An error or a panic fails the run.
    pub fn check(mut self, check: impl AsyncFn(&Cluster) -> Outcome + 'a) -> Self {
        self.checks.push(script(check));
        self
    }

    /// Adds state outside the cluster, such as the databases at a provider. It is compared like objects of `kind`.
    ///
    /// After each step, `list` returns each entry's name and value. An entry that was there before the run counts only if
    /// the run changes it. An operator should put the namespace into the name, so that one run's leftovers are not the next one's.
    pub fn outside<Entries, Entry>(
        mut self,
        kind: &str,
        list: impl AsyncFn(&Cluster) -> Outcome<Entries> + 'a,
    ) -> Self
    where
        Entries: IntoIterator<Item = (String, Entry)>,
        Entry: Serialize,
    {
        let list = Rc::new(list);
        let list = Box::new(move |cluster: Cluster| -> LocalBoxFuture<'a, _> {
            let list = list.clone();
            Box::pin(async move {
                let entries = list(&cluster).await?.into_iter();
                entries.map(|(name, entry)| Ok((name, serde_json::to_value(entry)?))).collect()
            })
        });
        self.outside.push(OutsideKind { kind: kind.to_owned(), list });
        self
    }

    /// Turns a check off for one kind, or with `*` for all: `skip(Check::Drift, "ConfigMap")`.
    pub fn skip(mut self, check: Check, kind: &str) -> Self {
        self.skipped.0.push((check, kind.to_owned()));
        self
    }

    /// Leaves a field of a kind, and everything below it, out of the comparison: `ignore("Website",
    /// "status.attempts")`.
    ///
    /// The path is written as a finding shows it, and `*` stands for any text. The path `*` ignores the whole kind.
    pub fn ignore(mut self, kind: &str, path: &str) -> Self {
        self.ignored.push(state::Ignored { kind: kind.to_owned(), path: path.to_owned() });
        self
    }

    /// How long nothing must change before the operator counts as done. For a program the default is 1 s.
    ///
    /// A factory reports when it is done. It needs a quiet period only for timers that it does not know of, such as a
    /// spawned task that sleeps.
    pub fn quiet_period(mut self, period: Duration) -> Self {
        self.quiet_period = period.min(LONGEST_WAIT);
        self
    }

    /// How long a step may take to settle, beyond the quiet period. The default is 60 s.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience.min(LONGEST_WAIT);
        self
    }

    /// How many runs may execute at once. This applies only if the clean run writes in no namespace but its own.
    ///
    /// The default is 1 for a program, and with a [check](Self::check) or [outside state](Self::outside), since the
    /// runs may then share a port or other state. Otherwise it is four for each core, up to 16.
    pub fn parallel(mut self, runs: usize) -> Self {
        self.parallel = Some(runs.clamp(1, MOST_PARALLEL));
        self
    }

    /// Tries only the point with this name, as the variable `REMUDA_EXPLORE_ONLY` does.
    pub fn only(mut self, point: impl Into<String>) -> Self {
        self.only = Some(point.into());
        self
    }

    /// Changes the spec of the object `name` in ways that its CRD's schema allows, instead of trying each fault.
    ///
    /// The scenario must create that object with a valid spec, and whatever the object needs. Set other options first.
    ///
    /// ```no_run
    /// use remuda_generic::{Kind, SharedControllerFactory};
    /// use remuda_testenv::{TestEnv, explore::Outcome};
    ///
    /// # fn register(_: &SharedControllerFactory) {}
    /// # async fn example<Website: Kind>(env: &TestEnv, shop: Website) -> Outcome {
    /// env.explore(register, async |cluster| cluster.create(&shop).await).change_spec::<Website>("shop").await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn change_spec<K: Kind>(self, name: &str) -> SpecChanges<'a> {
        SpecChanges::new::<K>(self, name)
    }

    /// Whether one run may disturb another through something that is not in its namespace.
    fn may_share_state(&self) -> bool {
        matches!(self.operator, Operator::Program(_)) || !self.checks.is_empty() || !self.outside.is_empty()
    }

    /// How many runs execute at once, if each writes only in its own namespace.
    fn parallelism(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.parallel.unwrap_or(if self.may_share_state() { 1 } else { (cores * 4).min(16) })
    }
}

const MOST_PARALLEL: usize = 1024;
/// Longer waits are shortened to this, so that adding a wait to the clock cannot overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

impl<'a> IntoFuture for Exploration<'a> {
    type Output = Result<Report, ExploreError>;
    type IntoFuture = LocalBoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            report::Progress::show_during(async |progress| plan::explore(&self, progress).await).await
        })
    }
}

debug_with!(Exploration<'_>, only);
