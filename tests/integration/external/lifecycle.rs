//! Creating, updating and deleting a resource, with no crash.

use std::{num::NonZeroU32, time::Duration};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_external::{
    BOUND, Created, ExternalHandler, Observed, Policy, Provider, READY, Recovery, SYNCED, mock::MockExternal,
};
use remuda_generic::{prelude::*, register_generating_handler};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::json;
use tokio::time::Instant;

use super::{
    ADOPT, RECORD, Scene,
    cloud::{INVALID, Mishap, Offers},
    handler,
};
use crate::{
    controllers::{builder, config_map, start, until},
    logs::Logs,
    support::{env, eventually},
    toys::{Gadget, Widget, factory_on, gadget},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_resource_is_created_kept_as_specified_and_deleted() {
    let scene = Scene::new(Offers::Tags).await;
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    let status = scene.synced("db").await;
    assert_eq!((BOUND.get_message(&status), status.size), (Some("i-1"), 1));
    assert_eq!(scene.detail("db", "host").await.unwrap(), "i-1.example.com");
    assert_eq!(scene.detail("db", "key").await.unwrap(), "given-only-once");
    let password = scene.detail("db", "password").await.unwrap();
    assert_eq!((password.len(), &password), (32, &scene.cloud.living()[0].password));
    assert_eq!(scene.event("Created").await, "created the resource i-1");

    // A poll that finds nothing to do writes nothing.
    let versions = async || (scene.get("db").await.unwrap().resource_version(), scene.secret("db").await);
    let before = versions().await;
    scene.polls("db").await;
    assert_eq!((versions().await, scene.cloud.count("update")), (before, 0));

    scene.cloud.state.lock().instances[0].size = 9;
    until("the repair", async || scene.cloud.living()[0].size == 1).await;

    scene.cloud.state.lock().instances[0].goes_at = Some(Instant::now());
    assert_eq!(scene.event("ResourceMissing").await, "the resource i-1 is gone, so a new one is created");
    until("the new host", async || scene.detail("db", "host").await.unwrap() == "i-2.example.com").await;

    // A delete that the provider accepts is not enough.
    scene.cloud.state.lock().ignores_deletes = true;
    scene.delete("db").await;
    until("a repeated delete", async || scene.cloud.count("delete") >= 2).await;
    assert_eq!(READY.get_reason(&scene.get("db").await.unwrap().status), Some("Deleting"));
    scene.cloud.state.lock().ignores_deletes = false;
    until("the object to go", async || scene.get("db").await.is_none()).await;
    assert_eq!((scene.cloud.made(), scene.cloud.living().len()), (2, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn slow_creates_hold_no_worker_and_an_edit_loses_no_id() {
    let scene = Scene::new(Offers::Nothing).await;
    let options = KindOptions::new().workers(1).handler_timeout(Duration::from_secs(20));
    let factory =
        builder(&scene.namespace).kind::<Widget>(options).connect(env().await.config()).await.unwrap();
    handler(&scene.cloud).register(&factory).unwrap();
    let _running = start(&factory).await;
    scene.cloud.holds_creates.send_replace(true);
    for name in ["a", "b", "c"] {
        scene.add(name, 1).await;
        scene.says(name, "Creating").await;
    }
    scene.edit("a", json!({"spec": {"size": 2}})).await;
    scene.delete("b").await;
    scene.cloud.state.lock().is_starting = true;
    scene.cloud.holds_creates.send_replace(false);

    // A resource that is still starting is not updated.
    scene.status_where("a", |it| READY.get_message(&it.status) == Some("it is starting")).await;
    scene.polls("a").await;
    assert_eq!(scene.cloud.count("update"), 0);
    scene.cloud.state.lock().is_starting = false;
    assert_eq!(scene.synced("a").await.size, 2);
    until("b to go", async || scene.get("b").await.is_none()).await;
    assert_eq!((scene.cloud.made(), scene.cloud.living().len()), (3, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_waits_for_a_create_and_saves_its_id() {
    let scene = Scene::new(Offers::Nothing).await;
    let running = scene.operate().await;
    scene.cloud.holds_creates.send_replace(true);
    scene.add("db", 1).await;
    until("the create", async || scene.cloud.made() == 1).await;
    let stopping = tokio::spawn(running.stop());
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(!stopping.is_finished());
    scene.cloud.holds_creates.send_replace(false);
    stopping.await.unwrap().unwrap();
    assert!(scene.get("db").await.unwrap().annotations()[RECORD].contains(r#""id":"i-1""#));
    assert_eq!(scene.detail("db", "key").await.unwrap(), "given-only-once");
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_that_fail_or_lose_their_answer_need_no_person() {
    let scene = Scene::new(Offers::Nothing).await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = factory_on(proxy.config(), &scene.namespace).await;
    handler(&scene.cloud).register(&factory).unwrap();
    // A child that cannot be created fails every run.
    let invalid = config_map(&scene.namespace, "Not Valid", "");
    register_generating_handler(
        &factory.controller::<Widget>(),
        |widget| &mut widget.status,
        factory.apply().with_kind::<ConfigMap>(),
        Cond::new("Applied"),
        "children",
        async move |_, status| Ok((ObjectSet::new().with(&invalid), status)),
        GeneratingHandlerOptions::default(),
    );
    let _running = start(&factory).await;
    let records = || Match::method(Method::PATCH).path_contains("/widgets/db");
    let mark = proxy.inject(records().times(1), Fault::StatusAfterForwarding { code: 500 });
    scene.cloud.holds_creates.send_replace(true);
    scene.add("db", 1).await;
    until("the create", async || scene.cloud.made() == 1).await;

    // The create's own tries to save the id all fail, so a later run has to.
    let id = proxy.inject(records().times(6), Fault::Status { code: 500, retry_after: None });
    scene.cloud.holds_creates.send_replace(false);
    let status = scene.synced("db").await;
    assert_eq!(
        (mark.hits(), id.hits(), scene.cloud.made(), BOUND.get_message(&status)),
        (1, 6, 1, Some("i-1"))
    );
    scene.status_where("db", |it| Cond::new("Applied").is_false(&it.status)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_terminal_refusal_waits_for_a_change_and_holds_up_no_delete() {
    let scene = Scene::new(Offers::Nothing).await;
    let _running = scene.operate().await;
    for name in ["fixed", "deleted"] {
        scene.add(name, INVALID).await;
        assert_eq!(scene.says(name, "CreateFailed").await, "cannot create the resource: the size is invalid");
    }
    scene.add("other", 1).await;
    scene.polls("other").await;
    scene.polls("other").await;
    assert_eq!((scene.cloud.count("create fixed"), scene.cloud.count("create deleted")), (1, 1));
    scene.edit("fixed", json!({"spec": {"size": 1}})).await;
    scene.synced("fixed").await;
    scene.remove("deleted").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spec_that_is_corrected_after_an_unanswered_create_keeps_its_token() {
    let scene = Scene::new(Offers::Tokens).await;
    let running = scene.operate().await;
    scene.add("db", INVALID).await;
    scene.says("db", "CreateFailed").await;
    running.stop().await.unwrap();
    // As if the operator had died before the refusal.
    let mut record: serde_json::Value = scene.get("db").await.unwrap().annotations()[RECORD].parse().unwrap();
    let recovery = json!({"token": {"expires": "2999-01-01T00:00:00Z", "spec": {"size": INVALID}}});
    record["attempt"] =
        json!({"token": "first", "sent": "2020-01-01T00:00:00Z", "sends": 1, "recovery": recovery});
    scene.annotate("db", json!({RECORD: record.to_string()})).await;

    let _running = scene.operate().await;
    scene
        .status_where("db", |it| {
            SYNCED.get_message(&it.status).is_some_and(|text| text.contains("if this lasts"))
        })
        .await;
    scene.edit("db", json!({"spec": {"size": 1}})).await;
    scene.synced("db").await;
    assert_eq!(Vec::from_iter(scene.cloud.living().into_iter().map(|it| it.token)), ["first"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_token_and_an_ambiguous_tag_are_left_to_a_person() {
    let scene = Scene::new(Offers::Tokens).await;
    scene.cloud.state.lock().token_lifetime = Some(Duration::from_millis(1));
    scene.cloud.state.lock().mishaps.push_back(Mishap::CreatesWithoutAnswering);
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    let message = scene.says("db", "CreateUnknown").await;
    for part in [
        "the connection was reset",
        &format!("put its id in the annotation {ADOPT};"),
        &format!("set the annotation {RECORD} to none"),
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!((scene.event("CreateUnknown").await, scene.cloud.count("create")), (message, 1));

    let scene = Scene::new(Offers::Tags).await;
    scene.cloud.state.lock().mishaps.push_back(Mishap::CreatesWithoutAnswering);
    scene.cloud.holds_creates.send_replace(true);
    let _running = scene.operate().await;
    scene.add("db", 1).await;
    let first = eventually("the create", async || scene.cloud.living().pop()).await;
    scene.cloud.add("snapshot", &first.token, 1, "", Duration::ZERO);
    tokio::time::sleep_until(first.shows_at).await;
    scene.cloud.holds_creates.send_replace(false);
    assert!(scene.says("db", "CreateUnknown").await.starts_with("2 resources have the token"));
    scene.annotate("db", json!({ADOPT: "i-1"})).await;
    scene.synced("db").await;
    scene.remove("db").await;
    assert_eq!(Vec::from_iter(scene.cloud.living().into_iter().map(|it| it.name)), ["snapshot"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttled_provider_is_left_alone_and_its_resources_stay_ready() {
    let scene = Scene::new(Offers::Tags).await;
    let (interval, pause) = (Duration::from_millis(100), Duration::from_secs(3));
    let provider = Provider::with_rate_limit("cloud", interval, NonZeroU32::MIN);
    let began = Instant::now();
    let _running = scene.operate_with(|handler| handler.provider(&provider)).await;
    let names = ["a", "b", "c", "d"];
    for name in names {
        scene.add(name, 1).await;
    }
    for name in names {
        scene.synced(name).await;
    }
    let earlier = {
        let mut state = scene.cloud.state.lock();
        state.throttle = Some(pause);
        state.calls.len()
    };
    assert!(interval * u32::try_from(earlier - 1).unwrap() <= began.elapsed());
    let (call, at) =
        eventually("a call", async || scene.cloud.state.lock().calls.get(earlier).cloned()).await;
    let name = call.strip_prefix("observe ").unwrap();
    let status = scene.status_where(name, |it| SYNCED.get_reason(&it.status) == Some("Throttled")).await;
    assert!(READY.is_true(&status));
    scene.synced(name).await;
    // Each object may already have had its turn for one call.
    let during =
        scene.cloud.state.lock().calls[earlier..].iter().filter(|(_, made)| *made < at + pause).count();
    assert!(during <= names.len(), "{during} calls");

    scene.cloud.state.lock().throttles_update = Some(pause);
    scene.edit("a", json!({"spec": {"size": 2}})).await;
    scene.says("a", "Throttled").await;
    assert_eq!(scene.synced("a").await.size, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_password_is_replaced_and_never_shown() {
    let logs = Logs::capture();
    let scene = Scene::new(Offers::Tags).await;
    let running = scene.operate().await;
    scene.add("db", 1).await;
    scene.synced("db").await;
    let old = scene.detail("db", "password").await.unwrap();
    scene.cloud.state.lock().refuses_updates = true;
    let secrets = scene.outsider.controller::<Secret>();
    secrets.delete(&scene.namespace, "db-connection", &DeleteParams::default()).await.unwrap();
    let hidden = "cannot update the resource: bad request: password=(hidden)";
    assert_eq!(scene.says("db", "UpdateFailed").await, hidden);
    assert_eq!(scene.event("UpdateFailed").await, hidden);
    let new = scene.detail("db", "password").await.unwrap();
    assert!(
        new != old && !logs.text().contains(&new) && READY.is_true(&scene.get("db").await.unwrap().status)
    );

    // The next operator knows that the provider lacks the password, although `observe` cannot tell.
    running.stop().await.unwrap();
    scene.cloud.state.lock().refuses_updates = false;
    let _running = scene.operate().await;
    scene.synced("db").await;
    assert_eq!(scene.cloud.living()[0].password, new);
    let updates = scene.cloud.count("update");
    scene.polls("db").await;
    assert_eq!(scene.cloud.count("update"), updates);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mock_stands_in_for_the_provider_of_a_cluster_scoped_kind() {
    let scene = Scene::new(Offers::Tags).await;
    let mock = || MockExternal::<Gadget, ()>::new();
    let handler = |name, mock| ExternalHandler::new(name, mock, |gadget: &mut Gadget| &mut gadget.status);
    let factory = scene.factory().await;
    for (handler, cause) in [
        (handler("a b", mock()), "use 1 to 57 letters"),
        (handler("zone", mock()).generate_password(), "needs a connection_secret"),
        (handler("zone", mock()).connection_secret(Gadget::name_any), "give secret_namespace"),
    ] {
        assert!(handler.register(&factory).unwrap_err().to_string().contains(cause), "{cause}");
    }

    let mut mock = mock();
    mock.expect_policy().return_const(Policy::Retain);
    mock.expect_recovery().return_const(Recovery::Manual);
    mock.expect_create().once().returning(|_, _, _| Ok(Created::new("z-1")));
    mock.expect_observe().returning(|_, id, _| Ok(Some(Observed::new((), true).with_detail("zone", &**id))));
    let handler = handler("zone", mock).connection_secret(|_| "zone-connection".into());
    handler.secret_namespace(&scene.namespace).register(&factory).unwrap();
    let _running = start(&factory).await;
    let gadgets = scene.outsider.controller::<Gadget>();
    gadgets.create(&gadget(&scene.namespace, 1)).await.unwrap();
    assert_eq!(eventually("the Secret", async || scene.detail("zone", "zone").await).await, "z-1");
    gadgets.delete(&scene.namespace, &DeleteParams::default()).await.unwrap();
    until("the object to go", async || gadgets.get(&scene.namespace).await.is_err()).await;
}
