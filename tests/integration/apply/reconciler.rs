//! What a reconciler sees, and its answer "wait".

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use remuda_apply::Reconciled;
use serde_json::json;

use super::{Bench, config_map, gvk, job, secret, set, with};
use crate::controllers::Journal;

#[tokio::test(flavor = "multi_thread")]
async fn a_child_whose_reconciler_waits_is_pending_and_nothing_is_pruned() {
    let bench = Bench::new().await;
    let is_running = Arc::new(AtomicBool::new(true));
    let apply = bench.apply().with_reconciler(gvk(&job("")), {
        let is_running = is_running.clone();
        async move |_| match is_running.load(Ordering::SeqCst) {
            true => Ok(Reconciled::Wait("its last run to end")),
            false => Ok(Reconciled::Replace),
        }
    });
    apply.apply(&set([&job("one"), &config_map("old")])).await.unwrap();
    let uid = bench.uid(&job("")).await;

    let desired = set([&job("two")]);
    let writes = bench.writes();
    // More often than a repair may be undone: waiting is no fight.
    for _ in 0..12 {
        let error = apply.apply(&desired).await.unwrap_err();
        assert!(error.is_pending() && error.retry_after().is_some(), "{error}");
        assert!(error.to_string().contains("/job is waiting for its last run to end"), "{error}");
        assert_eq!(error.unpruned().len(), 1);
    }
    assert_eq!(bench.writes(), writes);

    is_running.store(false, Ordering::SeqCst);
    crate::support::eventually("the replacement", async || apply.apply(&desired).await.ok()).await;
    assert_ne!(bench.uid(&job("")).await, uid);
    assert!(!bench.exists(&config_map("old")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reconciler_sees_the_fields_that_differ_without_a_secrets_values() {
    let bench = Bench::new().await;
    let seen = Journal::new();
    let mut apply = bench.apply();
    for child in [config_map("c"), secret("s")] {
        let seen = seen.clone();
        apply = apply.with_reconciler(gvk(&child), async move |update| {
            for field in update.fields {
                seen.push(format!("{} {} {}", field.path, field.old.unwrap(), field.new.unwrap()));
            }
            Ok(Reconciled::Patch)
        });
    }
    apply.apply(&set([&config_map("c"), &secret("s")])).await.unwrap();
    let config_map = with(&config_map("c"), json!({"data": {"a": "2"}}));
    let secret = with(&secret("s"), json!({"stringData": {"a": "hunter2"}}));
    apply.apply(&set([&config_map, &secret])).await.unwrap();
    let mut seen = seen.all();
    seen.sort();
    assert_eq!(seen, [r#"data.a "1" "2""#, "data.a (hidden) (hidden)"]);
}
