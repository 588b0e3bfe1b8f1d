//! A generating handler with stages, on a server that runs its Jobs. The fixtures here serve the tests of teardown too.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        batch::v1::Job,
        core::v1::ConfigMap,
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetStatus},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use remuda_generic::{
    apply::{Error, Report},
    prelude::*,
    register_generating_handler,
};
use remuda_testenv::{Fault, Match, Method, PodState};
use serde_json::{Value, json};

use super::{Bench, config_map, dynamic, object, set, stages::named_job, with};
use crate::{
    controllers::{Journal, Running, start, timeouts, until},
    logs::Logs,
    support::workloads_env,
    toys::READY,
};

/// The parent. It has a generation and standard conditions, and the garbage collector knows its kind from the start.
pub(super) type Parent = PodDisruptionBudget;
pub(super) type Status = PodDisruptionBudgetStatus;
pub(super) type Wanted = Result<Generated<Status>, HandlerError>;

const FAILED: Cond = Cond::new("Failed");

pub(super) fn parent() -> Value {
    version(1)
}

pub(super) fn version(version: i32) -> Value {
    object("policy/v1", "PodDisruptionBudget", "p", json!({"spec": {"minAvailable": version}}))
}

pub(super) fn version_of(parent: &Parent) -> i32 {
    match parent.spec.as_ref().unwrap().min_available {
        Some(IntOrString::Int(version)) => version,
        _ => unreachable!(),
    }
}

pub(super) fn a_job(name: &str) -> Value {
    named_job(name, "")
}

/// Two Jobs, one after the other, and then a ConfigMap that is named for the version.
fn three_stages(parent: &Parent) -> Wanted {
    let version = version_of(parent);
    let job = |name: &str| dynamic(&named_job(name, &format!("example.com/app:{version}")));
    let last = dynamic(&config_map(&format!("web-{version}")));
    Ok(ObjectSet::new().with(&job("setup")).then().with(&job("migrate")).then().with(&last).into())
}

pub(super) struct Cluster {
    pub bench: Bench,
    pub options: GeneratingHandlerOptions,
    is_filtered: bool,
}

impl Cluster {
    pub async fn new() -> Self {
        let options = GeneratingHandlerOptions { report_readiness: true, ..Default::default() };
        Self { bench: Bench::on(workloads_env().await).await, options, is_filtered: true }
    }

    /// A new process that is yet to run. It has no resync, and only a change of the spec passes its filter, if it has one. With dynamic
    /// lookup it has no cache of any child.
    pub async fn operator(&self, wanted: fn(&Parent) -> Wanted) -> SharedControllerFactory {
        let defaults = KindOptions::new().namespace(&self.bench.namespace).resync(None);
        let builder = SharedControllerFactory::builder().timeouts(timeouts());
        let builder = builder.defaults(match self.is_filtered {
            true => defaults.filter(EventFilter::generation_changed()),
            false => defaults,
        });
        let factory = builder.connect(self.bench.proxy.config()).await.unwrap();
        let mut apply = factory.apply();
        if !self.options.dynamic_lookup {
            apply = apply
                .with_cache_types(&factory.controller::<Job>())
                .with_cache_types(&factory.controller::<Deployment>())
                .with_cache_types(&factory.controller::<StatefulSet>())
                .with_cache_types(&factory.controller::<ConfigMap>());
        }
        register_generating_handler(
            &factory.controller::<Parent>(),
            |parent: &mut Parent| &mut parent.status,
            apply,
            (READY, Negative(FAILED)),
            "app",
            async move |parent, status| Ok((wanted(&parent)?, status)),
            self.options.clone(),
        );
        factory
    }

    pub async fn run(&self, wanted: fn(&Parent) -> Wanted) -> Running {
        start(&self.operator(wanted).await).await
    }

    /// Waits until `Ready` has this reason and begins with this message, for the present generation.
    pub async fn says(&self, reason: &str, message: &str) -> Status {
        let mut last = None;
        let found = remuda_testenv::eventually("the condition", async || {
            let parent: Parent = serde_json::from_value(self.bench.get(&parent()).await).unwrap();
            last.clone_from(&parent.status);
            parent.status.filter(|status| {
                READY.get_observed_generation(status) == parent.metadata.generation
                    && READY.get_reason(status) == Some(reason)
                    && READY.get_message(status).unwrap_or_default().starts_with(message)
            })
        });
        let status = found.await.unwrap_or_else(|_| panic!("no {reason}: {message} in {last:?}"));
        assert_eq!(READY.is_true(&status), reason == "Ready");
        assert_eq!(FAILED.is_true(&status), reason.ends_with("Failed") || reason == "Error");
        status
    }

    /// Ends the Pod of the Job as it is now.
    pub async fn end(&self, job: &str, state: PodState) {
        let uid = self.bench.uid(&a_job(job)).await;
        let selector = format!("batch.kubernetes.io/controller-uid={}", uid.as_str().unwrap());
        self.bench.env.pods(&self.bench.namespace).labelled(&selector).make(state).await.unwrap();
    }

    pub fn jobs_created(&self) -> usize {
        let creates = Match::method(Method::POST).path_contains("/jobs");
        self.bench.proxy.count(creates.clone()) - self.bench.proxy.count(creates.query_contains("dryRun"))
    }

    async fn finish_both_jobs(&self) {
        for job in ["setup", "migrate"] {
            self.says("Waiting", &format!("Job {job}: 0 of 1 completed")).await;
            self.end(job, PodState::Succeeded).await;
        }
        self.says("Ready", "").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_stage_is_reported_and_then_fixed() {
    let cluster = Cluster::new().await;
    let _running = cluster.run(three_stages).await;
    cluster.bench.create(&parent()).await;
    cluster.says("Waiting", "Job setup: 0 of 1 completed").await;
    cluster.end("setup", PodState::Failed).await;
    cluster.says("ChildFailed", "Job setup: BackoffLimitExceeded").await;
    assert_eq!(cluster.jobs_created(), 1);

    cluster.bench.edit(&parent(), version(2)).await;
    cluster.finish_both_jobs().await;
    assert!(cluster.bench.exists(&config_map("web-2")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_spec_in_mid_rollout_starts_over_and_the_old_members_stay_to_the_end() {
    let cluster = Cluster::new().await;
    let bench = &cluster.bench;
    let _running = cluster.run(three_stages).await;
    bench.create(&parent()).await;
    cluster.finish_both_jobs().await;
    bench.edit(&parent(), version(2)).await;
    cluster.says("Waiting", "Job setup").await;
    cluster.end("setup", PodState::Succeeded).await;
    cluster.says("Waiting", "Job migrate").await;
    let second_migration = bench.uid(&a_job("migrate")).await;

    bench.edit(&parent(), version(3)).await;
    cluster.says("Waiting", "Job setup").await;
    assert_eq!(bench.uid(&a_job("migrate")).await, second_migration);
    assert!(bench.exists(&config_map("web-1")).await);
    cluster.finish_both_jobs().await;
    for (name, exists) in [("web-1", false), ("web-2", false), ("web-3", true)] {
        assert_eq!(bench.exists(&config_map(name)).await, exists, "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_at_each_stage_loses_no_progress_and_repeats_no_job() {
    let cluster = Cluster::new().await;
    let bench = &cluster.bench;
    bench.create(&parent()).await;
    for (stage, child) in [a_job("setup"), a_job("migrate"), config_map("web-1")].iter().enumerate() {
        // The process dies with its create stored and unanswered, and the stage becomes ready while none runs.
        let unanswered =
            bench.proxy.inject(Match::method(Method::POST), Fault::DelayEvents(timeouts().request));
        let factory = cluster.operator(three_stages).await;
        let running = start(&factory).await;
        until("the stage's child", async || bench.exists(child).await).await;
        factory.abort();
        drop(running.stop().await);
        unanswered.remove();
        if stage < 2 {
            cluster.end(child["metadata"]["name"].as_str().unwrap(), PodState::Succeeded).await;
        }
    }
    let _running = cluster.run(three_stages).await;
    cluster.says("Ready", "").await;
    assert_eq!(cluster.jobs_created(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn children_with_no_cache_wake_a_parent_that_applies_once_for_each_version() {
    fn one_deployment(_: &Parent) -> Wanted {
        Ok(set([&super::deployment(json!({}))]).into())
    }
    let mut cluster = Cluster::new().await;
    cluster.options.dynamic_lookup = true;
    cluster.options.unique_apply_for_resource_version = true;
    let _running = cluster.run(one_deployment).await;
    cluster.bench.create(&parent()).await;
    let pods = cluster.bench.env.pods(&cluster.bench.namespace);
    for _ in 0..2 {
        cluster.says("Waiting", "Deployment web: 0 of 1").await;
        pods.make(PodState::Ready).await.unwrap();
        cluster.says("Ready", "").await;
        pods.make(PodState::Unready).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_is_no_failure_and_only_a_change_runs_the_parent() {
    let mut cluster = Cluster::new().await;
    // A stage that waits shows in the condition even without the option.
    cluster.options.report_readiness = false;
    let factory = cluster.operator(three_stages).await;
    let causes = Journal::new();
    let noted = causes.clone();
    factory.controller::<Parent>().on_change("cause", async move |_, _| {
        noted.push((run::cause().unwrap(), run::attempt().unwrap()));
        Ok(None)
    });
    let _running = start(&factory).await;
    cluster.bench.create(&parent()).await;
    cluster.finish_both_jobs().await;
    assert!(causes.all().iter().all(|(cause, attempt)| *cause != run::Cause::Retry && *attempt == 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_sees_the_result_of_the_apply_before_the_status_is_written() {
    fn counted(parent: &Parent) -> Wanted {
        let key = if version_of(parent) == 1 { "a" } else { "no/key" };
        let children = set([&with(&config_map("map"), json!({"data": {key: ""}})), &named_job("job", "app")]);
        let count = |applied: Result<&Report, &Error>, status: &mut Status| match applied {
            Ok(report) => status.observed_generation = Some(100 + report.unready().len() as i64),
            Err(error) => status.observed_generation = Some(200 + error.failures().len() as i64),
        };
        Ok(Generated::new(children).after_apply(count))
    }
    let cluster = Cluster::new().await;
    let _running = cluster.run(counted).await;
    cluster.bench.create(&parent()).await;
    assert_eq!(cluster.says("Waiting", "Job job").await.observed_generation, Some(101));
    cluster.bench.edit(&parent(), version(2)).await;
    assert_eq!(cluster.says("Error", "").await.observed_generation, Some(201));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_childs_change_frees_a_parent_that_is_slowed_down_for_its_status() {
    fn restless(parent: &Parent) -> Wanted {
        let count = |_: Result<&Report, &Error>, status: &mut Status| status.expected_pods += 1;
        Ok(three_stages(parent)?.after_apply(count))
    }
    let logs = Logs::capture();
    let cluster = Cluster { is_filtered: false, ..Cluster::new().await };
    let _running = cluster.run(restless).await;
    cluster.bench.create(&parent()).await;
    cluster.says("Waiting", "Job setup").await;
    // A key is warned of once for each time that it is held, so a further warning shows that it was free in between.
    let holds = || logs.lines(&["WARN", "slowed down"]).len();
    until("the parent to be held", async || holds() > 0).await;
    let before = holds();
    cluster.end("setup", PodState::Succeeded).await;
    cluster.says("Waiting", "Job migrate").await;
    until("the parent to be held anew", async || holds() > before).await;
}
