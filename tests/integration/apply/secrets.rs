//! A Secret's values go nowhere but into the Secret.

use std::fmt::Write;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use super::{Bench, object, set, with, wrangler::record};
use crate::logs::Logs;

const MARKER: &str = "m4rk3r-m4rk3r";

#[tokio::test(flavor = "multi_thread")]
async fn a_key_dropped_from_string_data_leaves_the_secret() {
    let bench = Bench::new().await;
    let secret = object("v1", "Secret", "s", json!({"stringData": {"a": "1", "b": "2"}}));
    let apply = bench.apply();
    apply.apply(&set([&secret])).await.unwrap();
    bench.edit(&secret, json!({"stringData": {"theirs": "3"}})).await;
    bench.run(&apply, &set([&with(&secret, json!({"stringData": {"a": "2", "b": null}}))])).await;
    assert_eq!(bench.get(&secret).await["data"], json!({"a": "Mg==", "theirs": "Mw=="}));
}

#[tokio::test(flavor = "multi_thread")]
async fn no_value_shows_in_an_annotation_a_log_a_plan_or_an_error() {
    let bench = Bench::new().await;
    let logs = Logs::capture();
    let secret = object("v1", "Secret", "s", json!({"stringData": {"a": MARKER}}));
    let variants = [
        json!({}),
        json!({"stringData": {"a": format!("{MARKER}-2"), "b": MARKER}}),
        json!({"stringdata": {"misspelt": MARKER}}),
        json!({"type": "example.com/replaced"}),
        json!({"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": MARKER}}),
        json!({"stringData": {"bad key": MARKER}}),
        json!({"stringData": {"nested": {"a": MARKER}}}),
        json!({"stringData": MARKER}),
        json!({"data": {"not-base64": MARKER}}),
        json!({"immutable": "yes"}),
    ];
    let (mut seen, mut failures) = (String::new(), 0);
    for variant in variants {
        let desired = set([&with(&secret, variant)]);
        for apply in [bench.apply(), bench.apply().with_set_id("another")] {
            let (plan, report) = (apply.dry_run(&desired).await, apply.apply(&desired).await);
            write!(seen, "{apply:?} {desired:?} {plan:?} {report:?}").unwrap();
            failures += usize::from(report.is_err());
            seen += &plan.map_or_else(|error| error.to_string(), |plan| plan.to_string());
            seen += &report.map_or_else(|error| error.to_string(), |report| report.to_string());
        }
        let live = bench.get(&secret).await;
        write!(seen, "{} {}", live["metadata"], record(&live)).unwrap();
    }
    seen += &logs.text();

    assert_eq!(failures, 17);
    assert!(seen.contains("+ data.b: (hidden)") && !logs.lines(&["DEBUG", "applied"]).is_empty());
    let bytes = format!("{:?}", &MARKER.as_bytes()[..6]);
    for form in [&MARKER[..6], &STANDARD.encode(&MARKER[..6]), bytes.trim_matches(['[', ']'])] {
        assert!(!seen.contains(form), "{form} is in {seen}");
    }
}
