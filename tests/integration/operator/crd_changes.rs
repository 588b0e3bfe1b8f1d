//! Previewing the install of CRDs.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_generic::SharedControllerFactory;
use remuda_operator::{CrdBreakage, CrdChange, Operator, Preview, allow_drops, install_crds};
use remuda_testenv::{Fault, Match};
use serde_json::{Value, json};

use super::crds::{Releases, object, strings, version, with};
use crate::{controllers::from_json, support::env};

async fn preview_as(client: kube::Client, crd: &CustomResourceDefinition) -> Preview {
    let factory = SharedControllerFactory::builder().for_preview().build(client);
    Operator::new(&factory).crds([crd.clone()]).preview().await.unwrap()
}

async fn preview(releases: &Releases, crd: &CustomResourceDefinition) -> Option<CrdChange> {
    let writes = releases.writes();
    let mut preview = preview_as(releases.factory.rest().client().clone(), crd).await;
    assert_eq!((releases.writes(), preview.failures), (writes, Vec::new()));
    preview.crds.pop()
}

/// Previews and installs `crd`. A second preview must then show no more than what the install has left undone.
async fn release(releases: &Releases, crd: CustomResourceDefinition) -> CrdChange {
    let change = preview(releases, &crd).await.unwrap();
    install_crds(releases.factory.rest(), [crd.clone()]).await.unwrap();
    let second = preview(releases, &crd).await.map(|second| (second.differences, second.if_applied));
    assert_eq!(second, (!change.if_applied.is_empty()).then(|| (Vec::new(), change.if_applied.clone())));
    change
}

fn breakages(change: &CrdChange) -> Vec<CrdBreakage> {
    change.differences.iter().filter_map(|difference| difference.breakage).collect()
}

fn replicas(maximum: f64) -> Value {
    object(json!({"replicas": {"type": "integer", "maximum": maximum, "nullable": false}}))
}

#[tokio::test(flavor = "multi_thread")]
async fn an_install_makes_the_changes_that_the_preview_has_shown() {
    let releases = Releases::new("previewed").await;
    let crd = |versions: &[Value]| releases.crd(json!({"versions": versions}));
    let created =
        release(&releases, crd(&[version("v1", true, with(replicas(10.0), strings(&["old"])))])).await;
    assert!(created.is_create() && !created.is_refused() && !created.is_breaking());
    assert_eq!(created.to_string(), "create CustomResourceDefinition gadgets.previewed.example.com");

    // This release lacks a field, so the install keeps that, and does not lower the maximum.
    let column = json!({"name": "New", "type": "string", "jsonPath": ".spec.new"});
    let extras = json!({"subresources": {"status": {}}, "additionalPrinterColumns": [column]});
    let second =
        |spec| [with(version("v1", false, spec), extras.clone()), version("v2", true, strings(&["a"]))];
    let exact = second(with(replicas(5.0), strings(&["new"])));
    let merged = release(&releases, crd(&exact)).await;
    let expected = r#"update CustomResourceDefinition gadgets.previewed.example.com
  storage version changes from "v1" to "v2"
  v1: columns.New is set to {"jsonPath":".spec.new","name":"New","type":"string"}
  v1: spec.new: field is added
  v1: subresources.status is set to {}
  v2: version is added
  if kubectl or Helm replaces the CRD, or the operator installs it with allow_drops:
    v1: spec.old: field is removed (breaking: objects lose these values)
    v1: spec.replicas: maximum changes from 10 to 5 (breaking: valid values may become invalid)"#;
    assert_eq!(merged.to_string(), expected);
    let stored = |maximum, fields: &[&str]| {
        let spec = with(replicas(maximum), json!({"properties": {"replicas": {"nullable": null}}}));
        json!(second(with(spec, strings(fields))))
    };
    assert_eq!(releases.live().await["versions"], stored(10.0, &["new", "old"]));

    let dropped = release(&releases, allow_drops(crd(&exact))).await;
    assert!(
        merged.is_breaking() && breakages(&merged).is_empty() && dropped.differences == merged.if_applied
    );
    let differences = json!([
        {"version": "v1", "field": "spec.old", "setting": "field", "old": "\"string\"", "breakage": "fieldRemoved"},
        {"version": "v1", "field": "spec.replicas", "setting": "maximum", "old": "10", "new": "5", "breakage": "boundNarrowed"},
    ]);
    assert_eq!(
        json!(dropped),
        json!({"name": dropped.name, "action": "update", "differences": differences, "ifApplied": []})
    );
    assert_eq!(releases.live().await["versions"], stored(5.0, &["new"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_preview_gives_the_reason_for_which_the_install_then_fails() {
    let releases = Releases::new("refused").await;
    let refused = async |crd: CustomResourceDefinition, cause: &str| {
        let change = preview(&releases, &crd).await.unwrap();
        assert!(
            change.refusal.as_ref().unwrap().contains(cause) && change.to_string().contains(cause),
            "{change}"
        );
        let error = install_crds(releases.factory.rest(), [crd]).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        change
    };
    assert!(
        refused(releases.crd(json!({"names": {"kind": "no kind"}})), "spec.names.kind").await.is_create()
    );

    let first = json!({"versions": [version("v1", true, replicas(10.0))]});
    release(&releases, releases.crd(first.clone())).await;
    let moved = refused(releases.crd(with(first, json!({"scope": "Cluster"}))), "immutable").await;
    assert_eq!((moved.differences.len(), breakages(&moved)), (1, vec![CrdBreakage::ScopeChanged]));
    let only_new = allow_drops(releases.crd(json!({"versions": [version("v2", true, replicas(10.0))]})));
    assert_eq!(breakages(&refused(only_new, "retire_version").await), [CrdBreakage::VersionRemoved]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_preview_outlasts_a_conflict_and_fails_if_it_cannot_find_out() {
    let releases = Releases::new("unknown").await;
    let crd = releases.crd(json!({}));
    let conflict =
        releases.proxy.inject(Match::writes().times(1), Fault::Status { code: 409, retry_after: None });
    assert!(preview(&releases, &crd).await.unwrap().is_create() && conflict.hits() == 1);

    let user = env().await.user("crd-previewer", None, Vec::new()).await.unwrap();
    let refused = preview_as(user.client().unwrap(), &crd).await;
    assert!(refused.failures[0].message.contains(r#"grant "patch""#), "{refused}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_webhook_server_adds_to_a_crd_is_no_change() {
    let releases = Releases::new("converted").await;
    let versions = [version("v1", true, strings(&["a"])), version("v2", false, strings(&["b"]))];
    // With no objects, the server never calls it.
    let client = json!({"service": {"namespace": "default", "name": "converter"}});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": client});
    let printed = releases
        .crd(json!({"versions": versions, "conversion": {"strategy": "Webhook", "webhook": webhook}}));
    let der = BASE64_STANDARD.encode(&env().await.config().root_cert.unwrap()[0]);
    let bundle =
        BASE64_STANDARD.encode(format!("-----BEGIN CERTIFICATE-----\n{der}\n-----END CERTIFICATE-----\n"));
    let additions = json!({
        "metadata": {"annotations": {"remuda-webhook/revision": "1"}},
        "spec": {"conversion": {"webhook": {"clientConfig": {"caBundle": bundle}}}},
    });
    install_crds(releases.factory.rest(), [from_json(with(json!(printed), additions))]).await.unwrap();
    assert_eq!(preview(&releases, &printed).await, None);

    let unconverted = releases.crd(json!({"versions": versions, "conversion": {"strategy": "None"}}));
    let change = release(&releases, allow_drops(unconverted)).await;
    assert_eq!((change.differences.len(), breakages(&change)), (1, vec![CrdBreakage::ConversionRemoved]));
    assert_eq!(releases.live().await["conversion"], json!({"strategy": "None"}));
}
