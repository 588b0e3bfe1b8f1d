//! Traces, as OpenTelemetry's exporter delivers them to a collector.

use std::{num::NonZeroU32, time::Duration};

use axum::{Router, body::Bytes, routing::post};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::WatchParams;
use opentelemetry::trace::TracerProvider;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::any_value::Value,
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use opentelemetry_sdk::trace::SdkTracerProvider;
use prost::Message;
use remuda_generic::prelude::*;
use remuda_rest::{RateLimit, Representation, ResourceType};
use remuda_testenv::{Fault, FaultProxy, Match};
use serde_json::json;
use tokio::{net::TcpListener, process::Command};
use tokio_util::task::AbortOnDropHandle;
use tracing_subscriber::{
    filter::{LevelFilter, filter_fn},
    prelude::*,
};

use super::Arena;
use crate::{
    controllers::{Journal, builder, config_map, from_json},
    support::env,
};

const TEST: &str = "operator::traces::a_run_reaches_a_collector_with_its_apply_and_its_requests";
/// The test runs itself again with this variable, since the exporter needs a process's global subscriber.
const NAMESPACE: &str = "REMUDA_TRACED_NAMESPACE";
const PASSWORD: &str = "hunter2";

/// Runs a handler for the ConfigMap `parent` until the collector's side ends this process.
async fn export(namespace: String) {
    // As in docs/operating.md.
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build().unwrap();
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    let spans = filter_fn(|span| {
        span.is_span()
            && span.target().starts_with("remuda")
            && !["cluster", "task", "work"].contains(&span.name())
    });
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_ansi(false).with_filter(LevelFilter::INFO))
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("remuda")).with_filter(spans))
        .init();

    let factory = builder(&namespace).connect(kube::Config::infer().await.unwrap()).await.unwrap();
    let own = factory.clone();
    factory.controller::<ConfigMap>().on_change("traced", async move |key, found| {
        let Some(parent) = found.filter(|_| key.name() == "parent") else { return Ok(None) };
        if run::attempt() > Some(1) {
            return std::future::pending().await;
        }
        let (rest, secrets) = (own.rest().clone(), ResourceType::of::<Secret>());
        let secret: Secret =
            from_json(json!({"metadata": {"name": "s"}, "stringData": {"password": PASSWORD}}));
        let children =
            ObjectSet::new().with(&config_map("", "a", "")).with(&config_map("", "b", "")).with(&secret);
        let apply = own
            .apply()
            .with_kind::<ConfigMap>()
            .with_kind::<Secret>()
            .with_owner(&*parent)
            .with_set_id("parts")
            .with_default_namespace(&namespace);
        apply.apply(&children).await?;

        let limit = RateLimit::every(Duration::from_millis(100), NonZeroU32::MIN);
        // Each reservation makes the request wait longer, also on a busy machine.
        while limit.reserve() < Duration::from_millis(500) {}
        let selected = kube::api::ListParams::default().labels(&format!("password={PASSWORD}"));
        let pods = ResourceType::of::<k8s_openapi::api::core::v1::Pod>();
        rest.clone().with_rate_limit(limit).list(&pods, Some(&namespace), &selected).await?;

        // Neither an open watch nor a carried task may keep the run from being exported.
        let params = WatchParams::default();
        let watch = rest.open_watch(&secrets, Some(&namespace), &params, "0", Representation::Whole).await?;
        let (sender, answer) = tokio::sync::oneshot::channel();
        let client = own.controller::<ConfigMap>();
        tokio::spawn(run::carry(async move {
            drop(sender.send(client.get(&namespace, "missing").await));
            let _open = watch;
            std::future::pending::<()>().await;
        }));
        run::in_background(async move { rest.ping().await.unwrap() });
        answer.await??;
        Ok(None)
    });
    factory.run(tokio::time::sleep(Duration::from_secs(120))).await.unwrap();
}

fn attribute(span: &Span, key: &str) -> Option<serde_json::Value> {
    let mut found = span.attributes.iter().filter(|attribute| attribute.key == key);
    let value = found.next()?.value.clone()?.value?;
    assert!(found.next().is_none(), "{key} is there twice");
    match value {
        Value::StringValue(text) => Some(text.into()),
        Value::IntValue(number) => Some(number.into()),
        other => panic!("{key} is {other:?}"),
    }
}

fn has_failed(span: &Span) -> bool {
    span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_reaches_a_collector_with_its_apply_and_its_requests() {
    if let Ok(namespace) = std::env::var(NAMESPACE) {
        return export(namespace).await;
    }
    let arena = Arena::new().await;
    arena.add("parent").await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    proxy
        .inject(Match::any().path_contains("/pods").times(2), Fault::Status { code: 429, retry_after: None });

    let (received, listener) = (Journal::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (journal, collector) = (received.clone(), format!("http://{}", listener.local_addr().unwrap()));
    let collect = async move |body: Bytes| {
        let scopes = ExportTraceServiceRequest::decode(body).unwrap().resource_spans.into_iter();
        scopes
            .flat_map(|one| one.scope_spans)
            .flat_map(|scope| scope.spans)
            .for_each(|span| journal.push(span));
    };
    let serve = axum::serve(listener, Router::new().route("/v1/traces", post(collect)));
    let _collector = AbortOnDropHandle::new(tokio::spawn(serve.into_future()));

    let log = tempfile::NamedTempFile::new().unwrap();
    let mut program = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", TEST, "--nocapture"])
        // No proxy, other collector or other cluster may come from the environment.
        .env_clear()
        .env("KUBECONFIG", proxy.kubeconfig())
        .envs([
            (NAMESPACE, &*arena.namespace),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector),
            ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ])
        .stdout(log.reopen().unwrap())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let is_run = |span: &&Span| {
        span.name == "run" && attribute(span, "key") == Some(format!("{}/parent", arena.namespace).into())
    };
    let is_background = |span: &&Span| span.name == "background";
    let spans = received
        .until(|all| all.iter().any(|span| is_run(&span)) && all.iter().any(|span| is_background(&span)))
        .await;
    program.kill().await.unwrap();

    let children = |parent: &Span| -> Vec<&Span> {
        let mut found: Vec<_> = spans.iter().filter(|span| span.parent_span_id == parent.span_id).collect();
        found.sort_by_key(|span| span.start_time_unix_nano);
        assert!(found.iter().all(|span| span.trace_id == parent.trace_id));
        found
    };
    let names = |spans: &[&Span]| spans.iter().map(|span| span.name.clone()).collect::<Vec<_>>();
    let run = spans.iter().find(is_run).unwrap();
    assert!(run.parent_span_id.is_empty() && has_failed(run));
    let steps = children(run);
    assert_eq!(names(&steps), ["apply", "list pods", "watch secrets", "get configmaps"]);
    let [apply, list, watch, missing] = steps[..] else { unreachable!() };

    assert_eq!(
        [attribute(apply, "set_id"), attribute(apply, "changes")],
        [Some(json!("parts")), Some(json!(3))]
    );
    let mut creates: Vec<_> =
        children(apply).into_iter().filter(|span| span.name.starts_with("create")).collect();
    creates.sort_by_key(|span| &span.name);
    assert_eq!(names(&creates), ["create configmaps", "create configmaps", "create secrets"]);
    assert_eq!(names(&children(list)), ["wait for the rate limit", "wait to retry", "wait to retry"]);
    for (span, path, expected) in [
        (creates[2], "secrets", json!(["POST", 201, null, null])),
        (list, "pods", json!(["GET", 200, 2, null])),
        (watch, "secrets", json!(["GET", 200, null, null])),
        (missing, "configmaps/missing", json!(["GET", 404, null, "404"])),
    ] {
        let keys =
            ["http.request.method", "http.response.status_code", "http.request.resend_count", "error.type"];
        assert_eq!(json!(keys.map(|key| attribute(span, key))), expected, "{}", span.name);
        assert_eq!(
            attribute(span, "url.path").unwrap(),
            format!("/api/v1/namespaces/{}/{path}", arena.namespace)
        );
        assert_eq!((span.kind(), has_failed(span)), (SpanKind::Client, !expected[3].is_null()));
    }

    let background = spans.iter().find(is_background).unwrap();
    assert_eq!(
        (&background.links[0].span_id, &*names(&children(background))),
        (&run.span_id, &["get discovery".to_owned()][..])
    );
    let everything = format!("{spans:?}");
    assert!(!everything.contains(PASSWORD) && !everything.contains("aHVudGVyMg"));
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("handler traced") && !log.contains("otel.") && !log.contains("request{"), "{log}");
}
