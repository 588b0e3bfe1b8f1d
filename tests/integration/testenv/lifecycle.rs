//! Stopping, restoring and compacting, which need a server of their own.

use std::fs;

use kube::{Api, ResourceExt, api::WatchEvent};
use remuda_testenv::{Error, FaultProxy, TestEnv};

use super::{code, create, exists, next, next_added, process::processes_in, watch};
use crate::support::{self, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn a_server_is_compacted_restarted_restored_and_then_leaves_nothing() {
    let parent = tempfile::Builder::new().prefix("a b'$x").tempdir().unwrap();
    let env = TestEnv::builder().watch_cache(false).data_dir(parent.path()).start().await.unwrap();
    let (user, namespace) = (env.admin("survivor").await.unwrap(), env.namespace().await.unwrap());
    let proxy = FaultProxy::start(env.config()).await.unwrap();
    let api = Api::namespaced(user.client().unwrap(), &namespace);
    let proxied = Api::namespaced(proxy.client().unwrap(), &namespace);

    let version = create(&api, "early").await.unwrap().resource_version().unwrap();
    env.compact().await.unwrap();
    let expired = next(&mut watch(&api, &version).await).await;
    assert!(matches!(&expired, Some(Ok(WatchEvent::Error(status))) if status.code == 410), "{expired:?}");

    create(&api, "saved").await.unwrap();
    let snapshot = env.snapshot().await.unwrap();
    let mut events =
        watch(&proxied, &api.list(&Default::default()).await.unwrap().metadata.resource_version.unwrap())
            .await;
    create(&api, "late").await.unwrap();
    assert_eq!(next_added(&mut events).await, "late");

    env.stop_apiserver().await.unwrap();
    assert!(matches!(next(&mut events).await, None | Some(Err(_))));
    assert_eq!((code(api.get("late").await), code(proxied.get("late").await)), (None, None));
    env.start_apiserver().await.unwrap();
    assert!(exists(&api, "late").await && exists(&proxied, "late").await);

    env.restore(&snapshot).await.unwrap();
    eventually("a new connection", async || api.get("saved").await.ok()).await;
    assert!(!exists(&api, "late").await);
    assert_eq!(env.requests_by(&user).await.unwrap().iter().filter(|request| request.is_write()).count(), 3);
    let foreign = support::env().await.restore(&snapshot).await.unwrap_err().to_string();
    assert!(foreign.contains("another environment"), "{foreign}");

    assert_eq!(processes_in(parent.path()).len(), 4, "two servers and two watchdogs");
    drop(env);
    assert_eq!(processes_in(parent.path()), [] as [String; 0]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_cannot_start_shows_its_log_and_leaves_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let error =
        TestEnv::builder().data_dir(parent.path()).apiserver_arg("--no-such-flag").start().await.unwrap_err();
    assert!(matches!(&error, Error::Exited { log, .. } if log.contains("--no-such-flag")), "{error}");
    assert_eq!(processes_in(parent.path()), [] as [String; 0]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
}
