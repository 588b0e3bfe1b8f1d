//! Crash-tests an operator: runs a scenario cleanly, then again with one fault at a time, and compares the results.
//!
//! Start at [`TestEnv::explore`].
//!
//! ```text
//! clean runs -> baseline and fault points -> one run for each point -> report
//! ```
//!
//! A clean run has no fault. Each run gets a new namespace. The requests of the operator and of the scenario pass
//! through interceptors, which inject the run's fault and keep a journal. The objects that the journal lists are
//! compared with the clean runs' after each step, and are removed when the run ends.

mod baseline;
mod cluster;
mod instance;
mod interceptor;
mod journal;
mod names;
mod objects;
mod plan;
mod point;
mod report;
mod request;
mod run;
mod secrets;
mod settle;
mod state;
mod watches;

use std::{path::Path, process::Command, rc::Rc, time::Duration};

pub use cluster::Cluster;
use futures::future::LocalBoxFuture;
use instance::Operator;
pub use point::{Point, Write};
use remuda_generic::{Registration, SharedControllerFactory};
pub use report::{ExploreError, Finding, Report};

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
    ignored: Vec<state::Ignored>,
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
            ignored: Vec::new(),
            quiet_period,
            patience: Duration::from_secs(60),
            parallel: None,
            only: std::env::var(report::REPLAY_VARIABLE).ok().filter(|point| !point.trim().is_empty()),
        }
    }

    /// Adds a check for the end of each run, for example of state outside the cluster. An error or a panic fails the
    /// run.
    pub fn check(mut self, check: impl AsyncFn(&Cluster) -> Outcome + 'a) -> Self {
        self.checks.push(script(check));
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
    /// The default is 1 for a program or with a [check](Self::check), since the runs may then share a port or other
    /// state. Otherwise it is four for each core, up to 16.
    pub fn parallel(mut self, runs: usize) -> Self {
        self.parallel = Some(runs.max(1));
        self
    }

    /// Tries only the point with this name, as the variable `REMUDA_EXPLORE_ONLY` does.
    pub fn only(mut self, point: impl Into<String>) -> Self {
        self.only = Some(point.into());
        self
    }
}

/// Longer waits are shortened to this, so that adding a wait to the clock cannot overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

impl<'a> IntoFuture for Exploration<'a> {
    type Output = Result<Report, ExploreError>;
    type IntoFuture = LocalBoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { plan::explore(&self).await })
    }
}

debug_with!(Exploration<'_>, only);
