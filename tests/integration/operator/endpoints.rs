//! `/metrics`, `/healthz` and `/readyz`.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use prometheus_parse::{Scrape, Value};
use remuda_generic::prelude::*;
use remuda_operator::{Operator, prometheus_client::metrics::counter::Counter};
use remuda_testenv::{Fault, FaultProxy, Match, TestEnv, eventually_within};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use super::{Arena, Operating, answers, block_on_another_thread, fetch};
use crate::{
    controllers::{Journal, builder, factory, from_json, until},
    program::Program,
    support::{env, eventually},
};

fn serve(operator: Operator) -> (SocketAddr, Operating) {
    let operator = operator.listen("127.0.0.1:0").unwrap();
    (operator.local_addr().unwrap(), Operating::spawn(operator))
}

struct Metrics(Scrape);

impl Metrics {
    async fn of(address: SocketAddr) -> Self {
        let (code, text) = fetch(address, "/metrics").await;
        assert_eq!(code, 200);
        // The parser passes over a line that it does not understand.
        let ignored =
            |line: &&str| prometheus_parse::LineInfo::parse(line) == prometheus_parse::LineInfo::Ignored;
        assert_eq!(text.lines().find(ignored), None);
        Self(Scrape::parse(text.lines().map(|line| Ok(line.to_owned()))).unwrap())
    }

    /// The value of the one series that has these labels. For a histogram it is the last bucket.
    fn get(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let named = self.0.samples.iter().filter(|sample| sample.metric == name);
        let found: Vec<_> = named
            .filter(|sample| labels.iter().all(|(key, value)| sample.labels.get(key) == Some(value)))
            .collect();
        assert_eq!(found.len(), 1, "{name} {labels:?}");
        match &found[0].value {
            Value::Counter(value) | Value::Gauge(value) => *value,
            Value::Histogram(buckets) => buckets.iter().map(|bucket| bucket.count).fold(0.0, f64::max),
            untyped => panic!("{name} is {untyped:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_metrics_count_a_known_workload() {
    let arena = Arena::new().await;
    for name in ["object-1", "object-2", "object-3", "object-flaky"] {
        arena.add(name).await;
    }
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = builder(&arena.namespace).connect(proxy.config()).await.unwrap();
    let (config_maps, own) = (factory.controller::<ConfigMap>(), Counter::<u64>::default());
    let (client, counter, namespace) = (config_maps.clone(), own.clone(), arena.namespace.clone());
    config_maps.on_change("work", async move |key, _| {
        counter.inc();
        if key.name() == "object-flaky" && run::attempt() < Some(3) {
            client.get(&namespace, "object-missing").await?;
        }
        Ok(None)
    });
    let (address, operator) = serve(
        Operator::new(&factory).metrics(|registry| registry.register("shop_calls", "Calls", own.clone())),
    );
    answers(address, "/metrics", 200, "workqueue_work_duration_seconds_count{name=\"configmaps\"} 6\n").await;

    let metrics = Metrics::of(address).await;
    let (queue, handler) = ([("name", "configmaps")], [("resource", "configmaps"), ("handler", "work")]);
    for (name, labels, expected) in [
        ("workqueue_adds_total", &queue[..], 6.0),
        ("workqueue_retries_total", &queue, 2.0),
        ("workqueue_depth", &queue, 0.0),
        ("workqueue_queue_duration_seconds", &queue, 6.0),
        ("workqueue_work_duration_seconds", &queue, 6.0),
        ("workqueue_unfinished_work_seconds", &queue, 0.0),
        ("workqueue_longest_running_processor_seconds", &queue, 0.0),
        ("remuda_queue_drops_total", &queue, 0.0),
        ("remuda_handler_runs_total", &handler, 6.0),
        ("remuda_handler_errors_total", &handler, 2.0),
        ("remuda_handler_duration_seconds", &handler, 6.0),
        ("remuda_api_requests_total", &[("verb", "get"), ("code", "404")], 2.0),
        ("remuda_api_requests_total", &[("verb", "list"), ("code", "200")], 1.0),
        ("remuda_api_request_duration_seconds", &[("verb", "get")], 2.0),
        ("remuda_cache_objects", &handler[..1], 4.0),
        ("remuda_watch_restarts_total", &handler[..1], 0.0),
        ("shop_calls_total", &[], 6.0),
    ] {
        assert_eq!(metrics.get(name, labels), expected, "{name}");
    }
    let text = fetch(address, "/metrics").await.1;
    assert!(!text.contains("object-") && !text.contains(&arena.namespace), "{text}");

    proxy.inject(Match::watch().times(1), Fault::Cut);
    answers(address, "/metrics", 200, "remuda_watch_restarts_total{resource=\"configmaps\"} 1\n").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn stuck_work_shows_in_the_gauges_and_a_drain_in_readyz() {
    let arena = Arena::new().await;
    for name in ["a", "b", "c", "d", "e"] {
        arena.add(name).await;
    }
    let two = KindOptions::new().workers(2);
    let factory =
        builder(&arena.namespace).kind::<ConfigMap>(two).connect(env().await.config()).await.unwrap();
    let (started, finish) = (Journal::new(), CancellationToken::new());
    let (journal, finished) = (started.clone(), finish.clone());
    factory.controller::<ConfigMap>().on_change("say \"hi\"\\\n", async move |key, _| {
        journal.push(key);
        finished.cancelled().await;
        Ok(None)
    });
    let (address, operator) = serve(Operator::new(&factory));
    started.until(|keys| keys.len() == 2).await;

    let metrics = Metrics::of(address).await;
    let longest = metrics.get("workqueue_longest_running_processor_seconds", &[]);
    assert_eq!(metrics.get("workqueue_depth", &[]), 3.0);
    assert!(0.0 < longest && longest < metrics.get("workqueue_unfinished_work_seconds", &[]));
    answers(address, "/metrics", 200, r#"handler="say \"hi\"\\\n""#).await;

    operator.shutdown.cancel();
    answers(address, "/readyz", 503, "shutting down").await;
    answers(address, "/healthz", 200, "ok").await;
    finish.cancel();
    operator.ended().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn readyz_names_a_forbidden_cache_and_a_failing_check() {
    let arena = Arena::new().await;
    let user = env().await.user("reader", Some(&arena.namespace), Vec::new()).await.unwrap();
    let factory = builder(&arena.namespace).connect(user.config()).await.unwrap();
    factory.controller::<ConfigMap>().cache();
    let connected = Arc::new(AtomicBool::new(false));
    let flag = connected.clone();
    let check = move || if flag.load(Ordering::SeqCst) { Ok(()) } else { Err("not connected") };
    let (address, operator) = serve(Operator::new(&factory).readiness_check("database", check));
    let body = answers(address, "/readyz", 503, "cannot list v1 configmaps").await;
    assert!(body.ends_with("\ndatabase: not connected\n"), "{body}");
    assert_eq!((fetch(address, "/healthz").await.0, fetch(address, "/").await.0), (200, 404));

    let read = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}]);
    user.grant(from_json(read)).await.unwrap();
    connected.store(true, Ordering::SeqCst);
    answers(address, "/readyz", 200, "ok").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "current_thread")]
async fn healthz_fails_while_the_runtime_stands_still() {
    let factory = factory("default").await;
    let (address, operator) = serve(Operator::new(&factory).stall_limit(Duration::from_millis(300)));
    answers(address, "/healthz", 200, "ok").await;
    block_on_another_thread(async || drop(answers(address, "/healthz", 503, "stood still").await));
    answers(address, "/healthz", 200, "ok").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_address_that_is_taken_or_malformed_is_named() {
    let (factory, taken) = (factory("default").await, std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    for (address, cause) in [(&*taken.local_addr().unwrap().to_string(), "in use"), ("8080", "HOST:PORT")] {
        let error = Operator::new(&factory).listen(address).unwrap_err().to_string();
        assert!(error.contains(address) && error.contains(cause), "{error}");
    }
    assert_eq!(Operator::new(&factory).local_addr(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_summary_standby_is_ready_and_takes_over() {
    // It watches every namespace, so it gets a server of its own.
    let env = TestEnv::start().await.unwrap();
    let replica = async |leads: u8| {
        let args = ["summary", "--leader-elect", "default/summary", "--listen", "127.0.0.1:0"];
        let program = Program::start(env.kubeconfig(), &args);
        program.stdout.has("ready").await;
        let logged = async || {
            program.stderr.all().iter().find_map(|line| line.split_once("/readyz on ")?.1.parse().ok())
        };
        let address: SocketAddr = eventually("the address", logged).await;
        answers(address, "/metrics", 200, &format!("master_status{{name=\"summary\"}} {leads}\n")).await;
        assert_eq!((fetch(address, "/readyz").await.0, fetch(address, "/healthz").await.0), (200, 200));
        (program, address)
    };
    let ((mut leader, _), (_standby, address)) = (replica(1).await, replica(0).await);
    leader.signal("TERM").await;
    assert_eq!(leader.exit().await.code(), Some(0));
    until("the handover", async || {
        Metrics::of(address).await.get("leader_election_master_status", &[]) == 1.0
    })
    .await;

    let mut wrong = Program::start(env.kubeconfig(), &["summary", "--leader-elect", "summary"]);
    assert_eq!(wrong.exit().await.code(), Some(2));
    assert!(wrong.stderr.all().join("\n").contains("write NAMESPACE/NAME"));
}

/// Reads whatever has arrived, and tells whether the server has closed the connection.
fn is_closed(stream: &TcpStream) -> bool {
    match stream.try_read(&mut [0; 1024]) {
        Ok(length) => length == 0,
        Err(error) => error.kind() != std::io::ErrorKind::WouldBlock,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn probes_get_through_hundreds_of_idle_connections_of_which_few_are_kept() {
    let (address, operator) = serve(Operator::new(&factory("default").await));
    let mut idle = Vec::new();
    for _ in 0..6 {
        for _ in 0..50 {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert_eq!(fetch(address, "/healthz").await.0, 200);
    }
    // The probe was accepted after all of them, so the server has closed the oldest. A process that another test is
    // starting keeps copies of their sockets until its `exec`. The wait is shorter than the idle timeout.
    let oldest: Vec<_> = idle.drain(..300 - 64).map(|stream| stream.into_std().unwrap()).collect();
    let are_closed =
        async || oldest.iter().all(|stream| matches!(stream.peek(&mut [0]), Ok(0))).then_some(());
    eventually_within(Duration::from_secs(5), "the oldest to be closed", are_closed).await.unwrap();
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_is_silent_or_stops_in_its_headers_or_idles_is_closed() {
    let (address, operator) = serve(Operator::new(&factory("default").await));
    let request = "GET /healthz HTTP/1.1\r\nHost: operator\r\n\r\n";
    let mut streams = Vec::new();
    for sent in ["", &request[..30], request] {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(sent.as_bytes()).await.unwrap();
        streams.push(stream);
    }
    let mut status = [0; 12];
    streams[2].read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    until("the server to close them", async || streams.iter().all(is_closed)).await;
    operator.stop().await.unwrap();
}
