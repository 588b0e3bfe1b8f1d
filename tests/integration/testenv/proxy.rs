use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, Preconditions, WatchEvent},
};
use remuda_testenv::{Fault, FaultProxy, Match, Method};
use serde_json::json;

use super::{code, create, exists, next, next_added, watch};
use crate::support::{env, eventually};

const HOUR: Duration = Duration::from_secs(3600);

struct Setup {
    proxy: FaultProxy,
    /// Through the proxy, without kube's retries.
    proxied: Api<ConfigMap>,
    direct: Api<ConfigMap>,
}

async fn setup() -> Setup {
    let env = env().await;
    let (proxy, namespace) = (FaultProxy::start(env.config()).await.unwrap(), env.namespace().await.unwrap());
    let mut config = proxy.config();
    config.default_retry = false;
    let proxied = Api::namespaced(config.try_into().unwrap(), &namespace);
    Setup { proxy, proxied, direct: Api::namespaced(env.client().unwrap(), &namespace) }
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_are_forwarded_recorded_and_counted() {
    let Setup { proxy, proxied, direct } = setup().await;
    let mut events = watch(&proxied, "0").await;
    create(&proxied, "a").await.unwrap();
    assert!(exists(&direct, "a").await);
    assert_eq!(next_added(&mut events).await, "a");
    assert_eq!(code(proxied.get("absent").await), Some(404));
    proxied.list(&kube::api::ListParams::default().limit(7)).await.unwrap();

    let counts = [
        Match::any(),
        Match::watch(),
        Match::writes(),
        Match::list().query_contains("limit=7"),
        Match::method(Method::GET),
        Match::any().path_contains("configmaps").path_contains("absent"),
        Match::list().path_contains("secrets"),
    ];
    assert_eq!(counts.map(|matcher| proxy.count(matcher)), [4, 1, 1, 1, 3, 1, 0]);
    let requests = proxy.requests();
    assert_eq!((&requests[1].method, requests[1].path.as_str()), (&Method::POST, proxied.resource_url()));
    assert!(requests.is_sorted_by_key(|request| request.at));

    drop(proxy);
    assert!(matches!(next(&mut events).await, None | Some(Err(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_proxys_token_gets_the_upstreams_identity() {
    let env = env().await;
    let (user, namespace) = (env.admin("upstream").await.unwrap(), env.namespace().await.unwrap());
    let proxy = FaultProxy::start(user.config()).await.unwrap();
    for token in [None, Some("wrong".to_owned().into())] {
        let mut config = proxy.config();
        config.auth_info.token = token;
        assert_eq!(
            code(create(&Api::namespaced(config.try_into().unwrap(), &namespace), "a").await),
            Some(401)
        );
    }
    assert_eq!(env.requests_by(&user).await.unwrap(), []);
    create(&Api::namespaced(proxy.client().unwrap(), &namespace), "a").await.unwrap();
    assert_eq!(env.requests_by(&user).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delay_comes_before_forwarding() {
    let Setup { proxy, proxied, direct } = setup().await;
    let delay = Duration::from_millis(300);
    proxy.inject(Match::writes().times(1), Fault::Delay(delay));
    let started = Instant::now();
    let (created, appeared) = tokio::join!(
        create(&proxied, "a"),
        eventually("the object", async || exists(&direct, "a").await.then(|| started.elapsed()))
    );
    created.unwrap();
    assert!(appeared >= delay);
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_events_hit_an_open_watch_and_do_not_add_up() {
    let Setup { proxy, proxied, direct } = setup().await;
    let mut events = watch(&proxied, "0").await;
    let delay = Duration::from_secs(1);
    let rule = proxy.inject(Match::watch(), Fault::DelayEvents(delay));
    let started = Instant::now();
    for index in 0..60 {
        create(&direct, &format!("c{index}")).await.unwrap();
        if index == 0 {
            assert!(events.next().now_or_never().is_none() || started.elapsed() >= delay);
        }
    }
    // Added up, the delays would come to twice this wait's deadline.
    let all = tokio::time::timeout(delay * 30, events.by_ref().take(60).count()).await;
    assert_eq!((all, rule.hits()), (Ok(60), 1));

    let started = Instant::now();
    create(&direct, "last").await.unwrap();
    assert_eq!(next_added(&mut events).await, "last");
    assert!(started.elapsed() >= delay);
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_and_delayed_events_arrive_once_the_rule_is_removed() {
    for fault in [Fault::Stall, Fault::DelayEvents(HOUR)] {
        let Setup { proxy, proxied, direct } = setup().await;
        let mut hit = watch(&proxied, "0").await;
        let rule = proxy.inject(Match::watch().times(1), fault);
        let mut spared = watch(&proxied, "0").await;
        for name in ["a", "b"] {
            create(&direct, name).await.unwrap();
            assert_eq!(next_added(&mut spared).await, name);
        }
        assert!(hit.next().now_or_never().is_none());
        rule.remove();
        assert_eq!([next_added(&mut hit).await, next_added(&mut hit).await], ["a", "b"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_write_waits_until_the_proxy_is_cleared() {
    let Setup { proxy, proxied, direct } = setup().await;
    // Used up, with its handle dropped and a later rule added, it must still be cleared.
    proxy.inject(Match::writes().times(1), Fault::Stall);
    let write = tokio::spawn(async move { create(&proxied, "a").await });
    eventually("the write", async || (proxy.count(Match::writes()) == 1).then_some(())).await;
    proxy.inject(Match::list(), Fault::Cut);
    assert!(!exists(&direct, "a").await && !write.is_finished());
    proxy.clear();
    eventually("the object", async || exists(&direct, "a").await.then_some(())).await;
    write.await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_ends_open_watches_and_new_requests() {
    let Setup { proxy, proxied, direct } = setup().await;
    let mut events = watch(&proxied, "0").await;
    let rule = proxy.inject(Match::any(), Fault::Cut);
    assert!(matches!(next(&mut events).await, None | Some(Err(_))));
    assert_eq!(code(create(&proxied, "a").await), None);
    assert!(!exists(&direct, "a").await);
    assert_eq!(rule.hits(), 2);
    rule.remove();
    create(&proxied, "a").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_answers_in_the_servers_place_as_often_as_told() {
    let Setup { proxy, proxied, direct } = setup().await;
    let retry_after = Some(Duration::from_millis(2500));
    let first = proxy.inject(Match::writes().times(2), Fault::Status { code: 429, retry_after });
    let second = proxy.inject(Match::writes().times(1), Fault::Status { code: 409, retry_after: None });

    let request = http::Request::post(proxied.resource_url()).body(Vec::new().into()).unwrap();
    let response = proxied.clone().into_client().send(request).await.unwrap();
    assert_eq!((response.status().as_u16(), response.headers()["retry-after"].to_str().unwrap()), (429, "3"));
    assert_eq!(code(create(&proxied, "a").await), Some(429));
    assert!(
        matches!(create(&proxied, "a").await, Err(kube::Error::Api(status)) if status.reason == "Conflict")
    );
    assert!(!exists(&direct, "a").await);
    create(&proxied, "a").await.unwrap();
    assert_eq!((first.hits(), second.hits()), (2, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_status_after_forwarding_hides_a_write_that_happened() {
    let Setup { proxy, proxied, direct } = setup().await;
    proxy.inject(Match::writes(), Fault::StatusAfterForwarding { code: 504 });
    assert_eq!(code(create(&proxied, "a").await), Some(504));
    assert!(exists(&direct, "a").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hold_keeps_one_request_while_others_pass() {
    let Setup { proxy, proxied, direct } = setup().await;
    let hold = proxy.hold(Match::writes());
    let (held, ()) = tokio::join!(create(&proxied, "held"), async {
        assert_eq!(hold.arrived().await.unwrap().method, Method::POST);
        create(&proxied, "free").await.unwrap();
        assert!(!exists(&direct, "held").await);
        hold.release();
    });
    held.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn opaque_versions_work_wherever_a_version_is_sent_back() {
    let Setup { proxy, proxied, direct } = setup().await;
    proxy.opaque_versions();
    let is_opaque = |version: &str| !version.is_empty() && !version.contains(|c: char| c.is_ascii_digit());
    let version = proxied.list(&Default::default()).await.unwrap().metadata.resource_version.unwrap();
    assert!(is_opaque(&version), "{version}");
    let mut events = watch(&proxied, &version).await;

    // Large enough to reach the proxy in several pieces, and holding text that only looks like a version.
    let mut object = create(&proxied, "a").await.unwrap();
    object.data = Some([("json".into(), r#"{"resourceVersion":"12"}"#.repeat(10_000))].into());
    let updated = proxied.replace("a", &Default::default(), &object).await.unwrap();
    assert_eq!(code(proxied.replace("a", &Default::default(), &object).await), Some(409));
    assert!(updated.data == object.data && direct.get("a").await.unwrap().data == object.data);
    assert!(is_opaque(&updated.resource_version().unwrap()));
    assert_eq!(next_added(&mut events).await, "a");
    assert!(matches!(next(&mut events).await, Some(Ok(WatchEvent::Modified(seen))) if seen == updated));

    let test =
        json!([{ "op": "test", "path": "/metadata/resourceVersion", "value": updated.resource_version() }]);
    let test = Patch::<()>::Json(serde_json::from_value(test).unwrap());
    proxied.patch("a", &Default::default(), &test).await.unwrap();
    let preconditions = Preconditions { resource_version: updated.resource_version(), uid: None };
    proxied.delete("a", &DeleteParams::default().preconditions(preconditions)).await.unwrap();
}
