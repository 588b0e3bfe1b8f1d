//! The Grafana dashboard, against the `/metrics` of an operator with handlers, shards and webhooks.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_operator::{Operator, Sharding};
use serde_json::Value;

use super::{Replica, Site, by_url};
use crate::{controllers::config_map, operator::answers};

const DASHBOARD: &str = include_str!("../../../docs/grafana-dashboard.json");
const FUNCTIONS: [&str; 8] =
    ["by", "histogram_quantile", "label_values", "max", "min", "rate", "sum", "time"];
/// Prometheus adds these to every series.
const TARGET_LABELS: [&str; 2] = ["instance", "job"];

/// Each name outside quotes, with the character that follows it. Numbers and Grafana's variables are left out.
fn names(text: &str) -> Vec<(&str, Option<char>)> {
    let is_in_word = |letter: char| letter.is_alphanumeric() || "_$.".contains(letter);
    let pieces =
        text.split('"').step_by(2).flat_map(|code| code.split_inclusive(move |letter| !is_in_word(letter)));
    let words =
        pieces.map(|piece| (piece.trim_end_matches(|letter| !is_in_word(letter)), piece.chars().last()));
    words.filter(|(word, _)| word.starts_with(char::is_alphabetic)).collect()
}

/// What `query` names and `metrics` lacks. A name before `{` is a metric, and any other is a function or a label.
fn missing(query: &str, metrics: &str) -> Vec<String> {
    let mut served = BTreeMap::<_, BTreeSet<_>>::new();
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        if let [(metric, _), labels @ ..] = &*names(line) {
            served.entry(*metric).or_default().extend(labels.iter().map(|(label, _)| *label));
        }
    }
    let (used, others): (Vec<_>, Vec<_>) = names(query).into_iter().partition(|(_, next)| *next == Some('{'));
    assert!(!used.is_empty(), "{query} has no metric");
    let mut missing = Vec::new();
    for (metric, _) in used {
        let Some(labels) = served.get(metric) else {
            missing.push(metric.to_owned());
            continue;
        };
        let is_known =
            |name| FUNCTIONS.contains(name) || TARGET_LABELS.contains(name) || labels.contains(name);
        let unknown = others.iter().filter(|(name, _)| !is_known(name));
        missing.extend(unknown.map(|(label, _)| format!("{label} of {metric}")));
    }
    missing
}

#[tokio::test(flavor = "multi_thread")]
async fn every_metric_and_label_of_the_dashboard_is_served() {
    let (site, own) = (Site::new().await, Site::new().await);
    site.api().create(&Default::default(), &config_map(&site.name, "a", "")).await.unwrap();
    let factory = site.factory().await;
    factory.controller::<ConfigMap>().on_change("work", async |_, _| Ok(None));
    let operator = Operator::new(&factory)
        .sharding(Sharding::new(&own.name, "lock").unwrap())
        .webhooks(by_url(site.guard(), own.certificates()).0);
    let replica = Replica::spawn(operator).ready().await;
    site.is_guarded().await;
    let metrics = answers(replica.probes, "/metrics", 200, "remuda_handler_runs_total{").await;

    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let variables = list(&dashboard["templating"]["list"]);
    assert_eq!([&variables[0]["name"], &variables[0]["type"]], ["datasource"; 2]);
    let mut queries: Vec<_> = variables[1..].iter().map(|variable| text(&variable["query"])).collect();
    for panel in list(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row") {
        assert_eq!(panel["datasource"]["uid"], "${datasource}");
        for target in list(&panel["targets"]) {
            let (query, legend) = (text(&target["expr"]), text(&target["legendFormat"]));
            for (label, _) in names(&legend).into_iter().filter(|(_, next)| *next == Some('}')) {
                assert!(names(&query).iter().any(|(name, _)| *name == label), "{query} drops {label}");
            }
            queries.push(query);
        }
    }
    assert_eq!(queries.len(), DASHBOARD.matches("\"expr\"").count() + 2);
    for query in &queries {
        assert_eq!(missing(query, &metrics), [""; 0], "{query}");
    }
    let wrong = r#"sum by (queue) (workqueue_depth{kind="a"}) / workqueue_height{}"#;
    assert_eq!(
        missing(wrong, &metrics),
        ["queue of workqueue_depth", "kind of workqueue_depth", "workqueue_height"]
    );
    replica.stop().await;
}
