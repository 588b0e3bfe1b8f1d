use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use remuda_generic::{Skip, prelude::*};

use crate::{
    controllers::{Journal, deployment, start, until},
    support::env,
    toys::{self, Gadget, READY, ToyStatus, Widget, gadget, note_runs, resize, setup, status_where, widget},
};

/// Copies the size to the status, and goes wrong in a way of its own for some sizes.
fn register(factory: &SharedControllerFactory) {
    toys::register_widget_status_handler(
        &factory.controller::<Widget>(),
        READY,
        "size",
        async |widget, mut status| {
            status.size = widget.spec.size;
            match widget.spec.size {
                10 => Err("it broke".into()),
                11 => Err(HandlerError::from("too big").with_reason("TooBig").with_status(status)),
                12 => panic!("on purpose"),
                20 => Err(ClientError::conflict("other").into()),
                21 => Err(Skip.into()),
                22 => Err(anyhow::Error::from(Skip).context("wrapped").into()),
                23 => Err(HandlerError::retry_after(Duration::from_secs(60)).into()),
                _ => Ok(status),
            }
        },
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_condition_tells_how_the_handler_did() {
    let (ns, factory, outsider) = setup().await;
    register(&factory);
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let after = async |size, generation| {
        resize(&outsider, &ns, "a", size).await;
        let observed = |status: &ToyStatus| {
            status.conditions.first().is_some_and(|ready| ready.observed_generation == Some(generation))
        };
        let status = status_where(&outsider, &ns, "a", observed).await;
        let ready = &status.conditions[0];
        format!("{} {} {} {}", status.size, ready.status, ready.reason, ready.message)
    };
    assert_eq!(after(1, 1).await, "1 True Ready ");
    assert_eq!(after(10, 2).await, "1 False Error it broke");
    assert_eq!(after(11, 3).await, "11 False TooBig too big");
    assert!(after(12, 4).await.starts_with("11 False Error panicked"));
    assert_eq!(after(2, 5).await, "2 True Ready ");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conflict_a_skip_and_a_not_yet_leave_the_condition_alone() {
    let (ns, factory, outsider) = setup().await;
    register(&factory);
    let runs = note_runs(&factory.controller::<Widget>());
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 10)).await.unwrap();
    let failed = status_where(&outsider, &ns, "a", |status| READY.is_false(status)).await;
    for size in 20..=23 {
        resize(&outsider, &ns, "a", size).await;
        runs.has(format!("a={size}")).await;
        assert_eq!(status_where(&outsider, &ns, "a", |_| true).await, failed, "{size}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_that_is_built_afresh_is_written_once_at_cluster_scope() {
    let ns = toys::namespace().await;
    let identity = env().await.admin("status").await.unwrap();
    let factory = toys::factory_on(identity.config(), &ns).await;
    let (gadgets, runs) = (factory.controller::<Gadget>(), Journal::new());
    let journal = runs.clone();
    toys::register_gadget_status_handler(&gadgets, READY, "size", async move |gadget, _| {
        journal.push(());
        Ok(ToyStatus { size: gadget.spec.size, ..ToyStatus::default() })
    });
    crate::controllers::outsider().await.controller::<Gadget>().create(&gadget(&ns, 7)).await.unwrap();
    let running = start(&factory).await;
    runs.until(|all| all.len() == 2).await;
    let status = gadgets.cache().get(&ns).unwrap().unwrap().status.clone().unwrap();
    assert!(status.size == 7 && READY.is_true(&status));
    running.stop().await.unwrap();

    let requests = env().await.requests_by(&identity).await.unwrap();
    let others: Vec<_> =
        requests.iter().filter(|request| request.uri.contains(&format!("gadgets/{ns}"))).collect();
    assert!(
        matches!(&others[..], [only] if only.verb == "update" && only.uri.contains("/status")),
        "{others:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_built_in_kind_takes_a_condition() {
    let (ns, factory, _) = setup().await;
    let (deployments, checked) = (factory.controller::<Deployment>(), Cond::new("Checked"));
    remuda_apps_v1::register_deployment_status_handler(
        &deployments,
        checked.clone(),
        "check",
        async |_, status| Ok(status),
    );
    let _running = start(&factory).await;
    deployments.create(&deployment(&ns, "web")).await.unwrap();
    until("the condition", async || checked.is_true(&deployments.get(&ns, "web").await.unwrap().status))
        .await;
    let condition = &deployments.get(&ns, "web").await.unwrap().status.unwrap().conditions.unwrap()[0];
    assert!(condition.last_transition_time.is_some() && condition.last_update_time.is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_saves_its_object_can_still_write_its_status() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, attempts) = (factory.controller::<Widget>(), Journal::new());
    let (client, journal) = (widgets.clone(), attempts.clone());
    toys::register_widget_status_handler(&widgets, READY, "label", async move |widget, status| {
        journal.push(run::attempt());
        let mut labelled = Widget::clone(&widget);
        labelled.labels_mut().insert("seen".into(), "yes".into());
        client.update(&labelled).await?;
        Ok(status)
    });
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    status_where(&outsider, &ns, "a", |status| READY.is_true(status)).await;
    assert_eq!(attempts.until(|all| all.len() == 2).await, [Some(1), Some(1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conflict_with_another_field_manager_is_a_failure() {
    let (ns, factory, outsider) = setup().await;
    let widgets = factory.controller::<Widget>();
    let client = widgets.clone();
    toys::register_widget_status_handler(&widgets, READY, "apply", async move |widget, status| {
        let grown = Patch::Apply(serde_json::json!(toys::widget(&widget.namespace().unwrap(), "a", 2)));
        client.patch(&widget.namespace().unwrap(), "a", &grown, &PatchParams::apply("rival")).await?;
        Ok(status)
    });
    let _running = start(&factory).await;
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let status = status_where(&outsider, &ns, "a", |status| READY.is_false(status)).await;
    assert!(status.conditions[0].message.contains(".spec.size"), "{status:?}");
}
