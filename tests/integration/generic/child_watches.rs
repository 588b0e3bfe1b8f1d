//! The watch that a generating handler keeps of children for which it has no cache.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::batch::v1::Job;
use remuda_generic::{prelude::*, prometheus_client};
use remuda_testenv::{Fault, FaultProxy, Match};
use serde_json::json;

use crate::{
    controllers::{builder, from_json, start, timeouts, until},
    support::env,
    toys::{READY, Widget, register_widget_generating_handler, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn it_has_the_factorys_timeouts_and_shows_in_its_metrics_readiness_and_explanations() {
    let (ns, _, outsider) = setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let timeouts = Timeouts { watch: Duration::from_secs(40), ..timeouts() };
    let factory = builder(&ns).timeouts(timeouts).connect(proxy.config()).await.unwrap();
    let explainer = factory.explainer();
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]});
    let job: Job = from_json(json!({"metadata": {"name": "migrate"}, "spec": {"template": {"spec": pod}}}));
    let registration = register_widget_generating_handler(
        &factory.controller::<Widget>(),
        factory.apply().with_kind::<Job>(),
        READY,
        "jobs",
        async move |_: Arc<Widget>, status| Ok((ObjectSet::new().with(&job), status)),
        GeneratingHandlerOptions { report_readiness: true, ..Default::default() },
    );
    let of_jobs = || Match::watch().path_contains("/jobs");
    let refusal = proxy.inject(of_jobs(), Fault::Status { code: 403, retry_after: None });
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();

    until("the watch to fail", async || factory.readiness().is_err()).await;
    assert!(factory.readiness().unwrap_err().to_string().contains("jobs"));
    assert_eq!(explainer.overview().caches.items[0].resource.api().kind, "Job");
    refusal.remove();
    factory.wait_for_cache_sync(Duration::from_secs(30)).await.unwrap();

    let metrics = || {
        let mut registry = prometheus_client::registry::Registry::default();
        factory.register_metrics(&mut registry);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
        text
    };
    let is_measured =
        || metrics().lines().any(|line| line.contains("watch_restarts") && line.contains("jobs.batch"));
    assert!(is_measured(), "{}", metrics());
    for watch in proxy.requests().iter().filter(|request| request.matches(&of_jobs())) {
        let seconds = watch.query.split('&').find_map(|pair| pair.strip_prefix("timeoutSeconds="));
        assert!(seconds.unwrap().parse::<u32>().unwrap() <= 40, "{watch:?}");
    }

    registration.unregister();
    until("the watch to go", async || !is_measured() && explainer.overview().resources.len() == 1).await;
}
