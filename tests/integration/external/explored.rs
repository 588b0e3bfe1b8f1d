//! The explorer injects faults into a provider's calls by itself, and needs no shorter timings for that.

use std::collections::HashMap;

use parking_lot::Mutex;
use remuda_testenv::explore::{Cluster, Outcome};

use super::*;
use crate::toys::WidgetSpec;

/// Each run of a scenario has a namespace, and so a provider, of its own.
fn cloud_for_each_run(offers: Offers) -> impl Fn(&Cluster) -> Cloud {
    let clouds = Mutex::new(HashMap::new());
    move |cluster| {
        clouds.lock().entry(cluster.namespace().to_owned()).or_insert_with(|| Cloud::new(offers)).clone()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_call_to_a_provider_is_a_point_and_none_leaks_an_instance() {
    let cloud_of = cloud_for_each_run(Offers::Tags);
    let build = async |client: kube::Client, cluster: &Cluster| {
        let factory = SharedControllerFactory::new(client);
        let handler: Handler =
            ExternalHandler::new("instance", cloud_of(cluster), |widget| &mut widget.status);
        handler.connection_secret(|widget| widget.name_any()).generate_password().register(&factory)?;
        Ok(factory)
    };
    let scenario = async |cluster: &Cluster| {
        cluster.create(&Widget::new("toy", WidgetSpec { size: 1, parts: Vec::new() })).await?;
        cluster.delete::<Widget>("toy").await
    };
    let instances = async |cluster: &Cluster| -> Outcome<Vec<_>> {
        let entry = |it: Instance| (it.id, json!({"size": it.size, "password": it.password}));
        Ok(cloud_of(cluster).living().into_iter().map(entry).collect())
    };
    let env = crate::explore::env().await;
    let exploration = env.explore_with(build, scenario).outside("Instance", instances).parallel(16);
    // The provider gives this detail only in its answer to the create, so a crash can lose it.
    let report = exploration.ignore("Secret", "data.key").await.unwrap();
    let passed: Vec<_> = report.passed.iter().map(ToString::to_string).collect();
    for point in [
        "crash before call instance create #1 in step 1",
        "crash after call instance create #1 in step 1, down through step 2",
        "lost answer to call instance create #1 in step 1",
        "error on call instance observe #1 in step 1",
        "error on call instance delete #1 in step 2",
    ] {
        assert!(passed.iter().any(|name| name == point), "no `{point}` in {passed:#?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retained_instance_and_a_question_for_a_person_are_no_findings() {
    let cloud_of = cloud_for_each_run(Offers::Nothing);
    let build = async |client: kube::Client, cluster: &Cluster| {
        let factory = SharedControllerFactory::new(client);
        handler(&cloud_of(cluster)).poll(Duration::from_secs(60)).register(&factory)?;
        Ok(factory)
    };
    let scenario = async |cluster: &Cluster| {
        let mut toy = widget(cluster.namespace(), "toy", 1);
        toy.labels_mut().insert("policy".into(), "retain".into());
        cluster.create(&toy).await?;
        cluster.delete::<Widget>("toy").await
    };
    let instances =
        async |cluster: &Cluster| Ok(cloud_of(cluster).living().into_iter().map(|it| (it.id, it.size)));
    let env = crate::explore::env().await;
    let explore = |point| env.explore_with(build, scenario).outside("Instance", instances).only(point);
    assert_eq!(explore("fresh create after step 2").await.unwrap().passed.len(), 1);
    let report = explore("lost answer to call instance create #1 in step 1").await.unwrap();
    assert!(report.to_string().contains("rightly asks a person"), "{report}");
}
