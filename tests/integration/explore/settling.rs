//! A step lasts for as long as a handler waits, and what Kubernetes does meanwhile is no finding.

use std::time::{Duration, Instant};

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod, policy::v1::PodDisruptionBudget};
use remuda_generic::register_children_handler;

use super::*;

async fn env() -> &'static TestEnv {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    started(&ENV).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_lasts_while_a_handler_polls_for_something() {
    let explore = async |takes: u64, delay: Duration, succeeds: bool| {
        let register = |factory: &SharedControllerFactory| {
            let ready_at = Instant::now() + Duration::from_secs(takes);
            operate(factory, async move |toy| match Instant::now() < ready_at {
                true if succeeds => {
                    run::poll_after(delay);
                    Ok(())
                }
                true => Err(HandlerError::retry_after(delay)),
                false => toy.set_note("ready").await,
            });
        };
        let scenario = async |cluster: &Cluster| {
            create(cluster).await?;
            let status = cluster.get::<Widget>("toy").await?.and_then(|widget| widget.status);
            assert_eq!(status.unwrap_or_default().note, "ready");
            Ok(())
        };
        let report = env().await.explore(register, scenario).only("lag of widgets.toys.remuda.test").await;
        assert_eq!(report.unwrap().passed.len(), 1);
    };
    let (often, seldom) = (Duration::from_millis(100), Duration::from_secs(3600));
    tokio::join!(
        explore(2, often, false),
        explore(4, often, false),
        explore(3, seldom, false),
        explore(3, often, true)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_lasts_while_a_work_queue_polls_for_something() {
    let register = |factory: &SharedControllerFactory| {
        let (queue, ready_at) =
            (factory.queue::<Key>("slow", Backoff::default()), Instant::now() + Duration::from_secs(4));
        let widgets = factory.controller::<Widget>();
        let queued = queue.clone();
        widgets.on_change("queue", async move |key, _| {
            queued.add(key);
            Ok(None)
        });
        let work = async move |key: Key| {
            if Instant::now() < ready_at {
                return Err(HandlerError::retry_after(Duration::from_millis(100)));
            }
            let labels = crate::controllers::merge(json!({"metadata": {"labels": {"ready": "true"}}}));
            Ok(widgets
                .patch(key.namespace().unwrap(), "toy", &labels, &PatchParams::default())
                .await
                .map(drop)?)
        };
        factory.spawn("slow", remuda_generic::When::Leading, async move |stop| {
            Ok(remuda_generic::work::run(stop.cancelled(), "slow", &queue, Default::default(), work).await?)
        });
    };
    let scenario = async |cluster: &Cluster| {
        create(cluster).await?;
        assert!(cluster.get::<Widget>("toy").await?.unwrap().labels().contains_key("ready"));
        Ok(())
    };
    env().await.explore(register, scenario).only("lag of widgets.toys.remuda.test").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_may_wait_for_a_later_step_but_not_past_the_last() {
    let register = |factory: &SharedControllerFactory| {
        operate(factory, async |toy| match toy.widget.spec.size {
            1 => Err(HandlerError::retry_after(Duration::from_secs(3600))),
            _ => toy.set_note("ready").await,
        });
    };
    let (env, patience) = (env().await, Duration::from_secs(10));
    let cured = env.explore(register, create_and_resize).patience(patience).only("restart after step 2");
    assert_eq!(cured.await.unwrap().passed.len(), 1);

    let report = found(env.explore(register, create).patience(patience)).await;
    assert_found(&report, &["none"], "/toy still says that it waits for something");
    assert_advises(&report, r#".skip(Check::Waiting, "Widget")"#);
    env.explore(register, create).skip(Check::Waiting, "Widget").await.unwrap();
}

/// Keeps a StatefulSet that Kubernetes does not roll, and evicts its outdated Pods one by one.
fn register_evicting(factory: &SharedControllerFactory) {
    let children = async |widget: Arc<Widget>| {
        let selector = json!({"matchLabels": {"app": "toy"}});
        let container = json!({"name": "main", "image": format!("app:{}", widget.spec.size)});
        let template = json!({"metadata": {"labels": {"app": "toy"}}, "spec": {"containers": [container]}});
        let spec = json!({"replicas": 2, "selector": selector, "template": template, "updateStrategy": {"type": "OnDelete"}});
        let set: StatefulSet = from_json(json!({"metadata": {"name": "toy"}, "spec": spec}));
        let spec = json!({"maxUnavailable": 1, "selector": selector});
        let budget: PodDisruptionBudget = from_json(json!({"metadata": {"name": "toy"}, "spec": spec}));
        Ok(ObjectSet::new().with(&set).with(&budget))
    };
    let (sets, pods) = (factory.controller::<StatefulSet>(), factory.controller::<Pod>());
    let apply = factory
        .apply()
        .with_cache_types(&sets)
        .with_cache_types(&factory.controller::<PodDisruptionBudget>());
    register_children_handler(&factory.controller::<Widget>(), apply, "toy", children, Default::default());
    let cache = pods.cache();
    sets.on_change("evict", async move |key, set| {
        let is_current = |set: &Arc<StatefulSet>| {
            set.status.iter().any(|it| it.observed_generation == set.metadata.generation)
        };
        let Some(revision) = set.filter(is_current).and_then(|set| set.status.clone()?.update_revision)
        else {
            return Ok(None);
        };
        let mut all = cache.list(key.namespace(), &Selector::everything())?;
        all.sort_by_key(|pod| pod.name_any());
        match all.iter().find(|pod| pod.labels()["controller-revision-hash"] != revision) {
            Some(outdated) if pods.evict(outdated).await? != Eviction::Evicted => {
                Err(HandlerError::retry_after(Duration::from_millis(200)))
            }
            _ => Ok(None),
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn evictions_under_a_disruption_budget_raise_no_alarm() {
    let env = TestEnv::builder().workloads(true).controller("disruption").start().await.unwrap();
    env.install_crds([toys::lenient(Widget::crd())]).await.unwrap();
    let report = env.explore(register_evicting, create_and_resize).await.unwrap();
    let evicts = |point: &remuda_testenv::explore::Point| {
        point.write().is_some_and(|write| write.resource == "pods/eviction")
    };
    assert!(report.passed.iter().filter(|point| evicts(point)).count() >= 8, "{report}");
}
