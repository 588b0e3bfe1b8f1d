//! Ingress proxies and aggregated APIs, which answer otherwise than the API server itself.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use kube::api::{PartialObjectMeta, WatchEvent};
use remuda_generic::{prelude::*, rest::ErrorKind};
use remuda_operator::{LeaderElection, Operator, Timings};
use remuda_testenv::{Fault, Match};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Rig, full_lists, status};
use crate::{
    controllers::{Running, config_map, from_json, merge, start, timeouts, until},
    operator::Operating,
    toys::{Widget, note_runs, widget},
};

const SECOND: Duration = Duration::from_secs(1);

/// Leaves out the trial that lasts a second.
fn long_watches(rig: &Rig) -> usize {
    let requests = rig.proxy.requests();
    let watches = requests.iter().filter(|request| request.matches(&Match::watch()));
    watches.filter(|request| !request.query.split('&').any(|pair| pair == "timeoutSeconds=1")).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_is_ready_and_lists_once_although_its_watches_headers_are_held() {
    let bounds = Timeouts { request: 4 * SECOND, watch: 8 * SECOND, ..timeouts() };
    let rig = Rig::with(|builder| builder.timeouts(bounds)).await;
    rig.proxy.inject(Match::watch(), Fault::HoldHeaders);
    let runs = note_runs(&rig.factory.controller::<Widget>());
    let _running = start(&rig.factory).await;
    until("two more watches", async || {
        rig.factory.readiness().unwrap();
        long_watches(&rig) > 2
    })
    .await;
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    runs.has("a=1").await;
    assert_eq!(rig.proxy.count(full_lists()), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_that_is_denied_slowly_or_never_answered_fills_no_cache() {
    for (fault, said) in [(Fault::Delay(3 * SECOND), "injected"), (Fault::Stall, "no answer")] {
        let rig = Rig::with(|builder| builder.timeouts(Timeouts { request: 5 * SECOND, ..timeouts() })).await;
        rig.proxy.inject(Match::watch(), fault);
        rig.proxy.inject(Match::watch(), status(403));
        let informer = rig.factory.controller::<Widget>().informer();
        let _running = Running::spawn(&rig.factory);
        until(said, async || rig.factory.readiness().unwrap_err().to_string().contains(said)).await;
        assert!(!informer.has_synced());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clients_watch_opens_although_its_headers_are_held_and_reports_a_late_refusal() {
    let rig = Rig::new().await;
    rig.proxy.inject(Match::watch(), Fault::HoldHeaders);
    let widgets = rig.factory.controller::<Widget>();
    let options = WatchOptions { timeout: Some(600 * SECOND), ..WatchOptions::default() };
    let mut watch = widgets.watch(Some(&rig.ns), &options).await.unwrap();
    widgets.create(&widget(&rig.ns, "a", 1)).await.unwrap();
    assert!(matches!(watch.next().await, Some(Ok(WatchEvent::Added(_)))));

    let the_watch = || Match::watch().query_contains("timeoutSeconds=600");
    let hold = rig.proxy.hold(the_watch());
    rig.proxy.inject(the_watch(), status(403));
    let mut watch = widgets.watch(Some(&rig.ns), &options).await.unwrap().skip(1);
    hold.release();
    assert!(
        matches!(watch.next().await.unwrap().unwrap_err().kind(), ErrorKind::Refused(status) if status.code == 403)
    );
    assert!(watch.next().await.is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_hears_of_a_release_although_the_lease_watchs_headers_are_held() {
    let rig = Rig::new().await;
    rig.proxy.inject(Match::watch(), Fault::HoldHeaders);
    let leases = rig.outsider.controller::<Lease>();
    let spec = json!({"holderIdentity": "rival", "leaseDurationSeconds": 900});
    leases
        .create(&from_json(json!({"metadata": {"namespace": rig.ns, "name": "lock"}, "spec": spec})))
        .await
        .unwrap();
    let timings =
        Timings { lease_duration: 900 * SECOND, renew_deadline: 600 * SECOND, retry_period: 300 * SECOND };
    let election = LeaderElection::new(&rig.ns, "lock").unwrap().timings(timings).unwrap();
    let standby = Operating::spawn(Operator::new(&rig.factory).leader_election(election));
    until("the trial", async || rig.proxy.count(Match::watch()) == 2).await;
    // It is answered while this one is.
    drop(rig.factory.controller::<ConfigMap>().watch(Some(&rig.ns), &WatchOptions::default()).await.unwrap());

    let release = merge(json!({"spec": {"holderIdentity": ""}}));
    leases.patch(&rig.ns, "lock", &release, &PatchParams::default()).await.unwrap();
    let holder = async || leases.get(&rig.ns, "lock").await.unwrap().spec.unwrap().holder_identity;
    until("the takeover", async || holder().await.is_some_and(|holder| !holder.is_empty())).await;
    assert_eq!(rig.proxy.count(Match::watch().path_contains("leases")), 2);
    standby.stop().await.unwrap();
}

/// Asks for a Secret's metadata, and shows whatever else the cache kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Nosy {
    metadata: ObjectMeta,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl kube::Resource for Nosy {
    type DynamicType = ();
    type Scope = k8s_openapi::NamespaceResourceScope;

    fn kind((): &()) -> std::borrow::Cow<'_, str> {
        "Secret".into()
    }

    fn group((): &()) -> std::borrow::Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> std::borrow::Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> std::borrow::Cow<'_, str> {
        "secrets".into()
    }

    fn metadata_api() -> bool {
        true
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_with_only_plain_json_fills_a_metadata_cache_that_keeps_no_more() {
    let rig = Rig::new().await;
    rig.proxy.inject(Match::any(), Fault::PlainJsonOnly);
    let create = async |name: &str| {
        let secret =
            json!({"metadata": {"namespace": rig.ns, "name": name}, "stringData": {"password": "hunter2"}});
        rig.outsider.controller::<Secret>().create(&from_json(secret)).await.unwrap();
    };
    create("listed").await;
    let cache = rig.factory.controller::<Nosy>().cache();
    let _running = start(&rig.factory).await;
    rig.proxy.inject(Match::watch().times(1), Fault::Cut);
    create("watched").await;
    until("the event", async || cache.get(&rig.ns, "watched").unwrap().is_some()).await;
    for name in ["listed", "watched"] {
        let kept = Value::from(cache.get(&rig.ns, name).unwrap().unwrap().rest.clone());
        assert_eq!(kept, json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata"}));
    }
    assert_eq!(rig.proxy.count(full_lists()), 1);

    rig.outsider.controller::<ConfigMap>().create(&config_map(&rig.ns, "a", "")).await.unwrap();
    let client = rig.factory.controller::<PartialObjectMeta<ConfigMap>>();
    assert_eq!(client.list(Some(&rig.ns), &ListOptions::default()).await.unwrap().items[0].name_any(), "a");
    let refused =
        kube::Api::<ConfigMap>::all(rig.proxy.client().unwrap()).list_metadata(&Default::default()).await;
    assert!(matches!(refused, Err(kube::Error::Api(status)) if status.code == 406));
}
