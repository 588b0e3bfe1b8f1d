//! A second API server, and the faults between it and etcd.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt};
use remuda_testenv::TestEnv;

use super::{create, exists, next_added, watch};

#[tokio::test(flavor = "multi_thread")]
async fn a_second_api_server_shares_the_data_and_can_be_slow_or_lag_by_itself() {
    let env = TestEnv::start().await.unwrap();
    let second = env.add_apiserver().await.unwrap();
    let namespace = env.namespace().await.unwrap();
    let healthy = Api::<ConfigMap>::namespaced(env.client().unwrap(), &namespace);
    let disturbed = Api::<ConfigMap>::namespaced(second.client().unwrap(), &namespace);
    let first = create(&healthy, "first").await.unwrap();
    let from_cache = kube::api::ListParams::default().match_any();
    let cached = async || disturbed.list(&from_cache).await.unwrap().items.len();
    crate::controllers::until("the watch cache", async || cached().await == 1).await;

    second.pause_watch_cache();
    let mut events = watch(&disturbed, &first.resource_version().unwrap()).await;
    create(&disturbed, "late").await.unwrap();
    assert!(exists(&healthy, "late").await);
    let delay = std::time::Duration::from_millis(500);
    second.delay_etcd(delay);
    let asked = std::time::Instant::now();
    assert!(exists(&disturbed, "late").await);
    assert!(asked.elapsed() >= delay);
    assert_eq!(cached().await, 1);
    second.resume_watch_cache();
    assert_eq!(next_added(&mut events).await, "late");
}
