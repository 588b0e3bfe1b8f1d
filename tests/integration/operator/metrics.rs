//! The metrics' own port, and the metrics of the process.

use std::{fs, net::SocketAddr, num::NonZeroU32, path::Path, time::Duration};

use futures::future::join_all;
use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use remuda_generic::prelude::*;
use remuda_operator::{
    MetricsServer, Operator,
    prometheus_client::metrics::{counter::Counter, gauge::Gauge},
};
use remuda_rest::RateLimit;
use remuda_testenv::{Fault, FaultProxy, Match, User};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Operating, answers, fetch};
use crate::{
    controllers::{builder, factory, from_json, namespace, until},
    support::env,
    webhook::{certificates::issue, connect, exchange},
};

const ANY_PORT: &str = "127.0.0.1:0";

/// Writes a new certificate into `folder`, and returns its CA.
fn write_certificate(folder: &Path) -> String {
    let files = issue("metrics", 2999);
    files.iter().for_each(|(name, pem)| fs::write(folder.join(name), pem).unwrap());
    files[0].1.clone()
}

/// An operator whose metrics server has a certificate in a folder.
struct Secured {
    probes: SocketAddr,
    address: SocketAddr,
    folder: TempDir,
    ca: String,
    operator: Operating,
}

impl Secured {
    fn start(factory: &SharedControllerFactory, server: MetricsServer) -> Self {
        let folder = TempDir::new().unwrap();
        let ca = write_certificate(folder.path());
        let server = server.certificate_folder(folder.path());
        let operator = Operator::new(factory).listen(ANY_PORT).unwrap().metrics_server(server).unwrap();
        let (probes, address) = (operator.local_addr().unwrap(), operator.metrics_addr().unwrap());
        Self { probes, address, folder, ca, operator: Operating::spawn(operator) }
    }

    async fn get(&self, path: &str, authorization: &str) -> (u16, String) {
        let stream = connect(self.address, "127.0.0.1", self.ca.as_bytes()).await.unwrap();
        let request = format!("GET {path} HTTP/1.0\r\nauthorization: {authorization}\r\n\r\n");
        let answer = exchange(stream, request.as_bytes()).await;
        (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer)
    }

    async fn scrape(&self, token: &str) -> u16 {
        let (code, answer) = self.get("/metrics", &format!("Bearer {token}")).await;
        assert_eq!(code == 200, answer.contains("tokio_workers"), "{answer}");
        code
    }
}

/// The token of a new ServiceAccount. If it `may_scrape`, it has that right through its namespace's group.
async fn token(may_scrape: bool) -> String {
    let (name, client, params) = (namespace().await, env().await.client().unwrap(), Default::default());
    if may_scrape {
        let rules = json!([{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]);
        let role: ClusterRole = from_json(json!({"metadata": {"name": name}, "rules": rules}));
        kube::Api::all(client.clone()).create(&params, &role).await.unwrap();
        let binding: ClusterRoleBinding = from_json(json!({
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "Group", "name": format!("system:serviceaccounts:{name}")}],
        }));
        kube::Api::all(client.clone()).create(&params, &binding).await.unwrap();
    }
    let account: ServiceAccount = from_json(json!({"metadata": {"name": "scraper"}}));
    kube::Api::namespaced(client, &name).create(&params, &account).await.unwrap();
    let user = env().await.service_account(&name, "scraper").await.unwrap();
    if may_scrape {
        let client = user.client().unwrap();
        // The API server's own `/metrics` needs the same right.
        let request = || http::Request::get("/metrics").body(Vec::new()).unwrap();
        until("the role to be in force", async || client.request_text(request()).await.is_ok()).await;
    }
    let kubeconfig: Value = serde_saphyr::from_str(&fs::read_to_string(user.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"].as_str().unwrap().to_owned()
}

/// A user with just the rights that the docs name.
async fn reviewer() -> User {
    let rules = from_json(json!([
        {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"]},
        {"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]},
    ]));
    env().await.user("reviewer", None, rules).await.unwrap()
}

fn token_reviews() -> Match {
    Match::any().path_contains("tokenreviews")
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_token_that_may_get_the_path_gets_the_metrics() {
    let (allowed, forbidden) = (token(true).await, token(false).await);
    let proxy = FaultProxy::start(reviewer().await.config()).await.unwrap();
    // The handlers' rate limit is used up for an hour.
    let limit = RateLimit::every(Duration::from_secs(3600), NonZeroU32::MIN);
    assert!(limit.try_acquire());
    let factory = builder("default").rate_limit(limit).connect(proxy.config()).await.unwrap();
    let secured = Secured::start(&factory, MetricsServer::new(ANY_PORT));

    for authorization in
        ["", "Bearer ", &format!("Basic {allowed}"), &format!("Bearer {}", "x".repeat(20_000))]
    {
        let (code, answer) = secured.get("/metrics", authorization).await;
        assert!(code == 401 && answer.contains("www-authenticate: Bearer"), "{answer}");
    }
    assert_eq!(secured.get("/healthz", "Bearer other").await.0, 404);
    assert_eq!(proxy.count(token_reviews()), 0);
    for (token, code) in [(&*allowed, 200), (&forbidden, 403), (r#"no"token"#, 401)] {
        assert_eq!([secured.scrape(token).await, secured.scrape(token).await], [code; 2]);
    }
    assert_eq!(proxy.count(token_reviews()), 3);

    let plain = format!("GET /metrics HTTP/1.0\r\nauthorization: Bearer {allowed}\r\n\r\n");
    assert!(
        !exchange(TcpStream::connect(secured.address).await.unwrap(), plain.as_bytes())
            .await
            .contains("HTTP")
    );
    assert_eq!(
        (fetch(secured.probes, "/metrics").await.0, fetch(secured.probes, "/healthz").await.0),
        (404, 200)
    );
    secured.operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_review_lets_nobody_in_and_unknown_tokens_get_few_reviews() {
    let allowed = token(true).await;
    let proxy = FaultProxy::start(reviewer().await.config()).await.unwrap();
    let factory = builder("default").connect(proxy.config()).await.unwrap();
    let secured = Secured::start(&factory, MetricsServer::new(ANY_PORT));
    for (path, fault) in [
        ("tokenreviews", Fault::Cut),
        ("subjectaccessreviews", Fault::Status { code: 500, retry_after: None }),
    ] {
        let rule = proxy.inject(Match::any().path_contains(path), fault);
        assert_eq!(secured.scrape(&allowed).await, 503, "{path}");
        rule.remove();
    }
    assert_eq!(secured.scrape(&allowed).await, 200);

    let before = proxy.count(token_reviews());
    let mut codes = Vec::new();
    while !codes.contains(&429) {
        assert!(codes.len() < 1000, "every token was reviewed");
        let tokens: Vec<_> = (0..30).map(|at| format!("unknown-{}", codes.len() + at)).collect();
        codes.extend(join_all(tokens.iter().map(|token| secured.scrape(token))).await);
    }
    assert!(codes.iter().all(|code| matches!(code, 401 | 429)), "{codes:?}");
    assert_eq!(proxy.count(token_reviews()) - before, codes.iter().filter(|code| **code == 401).count());
    assert_eq!(secured.scrape(&allowed).await, 200);
    secured.operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_certificate_in_the_folder_is_served() {
    let server = MetricsServer::new(ANY_PORT).without_authorization();
    let mut secured = Secured::start(&factory("default").await, server);
    assert_eq!(secured.get("/metrics", "").await.0, 200);
    fs::write(secured.folder.path().join("tls.key"), "damaged").unwrap();
    // The files are read every 500 ms, and used when two reads agree.
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert_eq!(secured.get("/metrics", "").await.0, 200);

    secured.ca = write_certificate(secured.folder.path());
    let is_served = async || connect(secured.address, "127.0.0.1", secured.ca.as_bytes()).await.is_some();
    until("the new certificate", is_served).await;
    secured.operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_default_has_a_certificate_of_its_own_and_an_insecure_server_has_none() {
    let start = async |server: MetricsServer| {
        let operator = Operator::new(&factory("default").await).metrics_server(server).unwrap();
        (operator.metrics_addr().unwrap(), Operating::spawn(operator))
    };
    let (address, operator) = start(MetricsServer::new(ANY_PORT)).await;
    let mut config = kube::Config::new(format!("https://{address}").parse().unwrap());
    config.accept_invalid_certs = true;
    let request = http::Request::get("/metrics").body(kube::client::Body::empty()).unwrap();
    assert_eq!(kube::Client::try_from(config).unwrap().send(request).await.unwrap().status(), 401);
    operator.stop().await.unwrap();

    let (address, operator) = start(MetricsServer::new(ANY_PORT).insecure()).await;
    answers(address, "/metrics", 200, "tokio_workers").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_settings_are_named_and_an_offline_operator_binds_and_reads_nothing() {
    let (factory, empty) = (factory("default").await, TempDir::new().unwrap());
    let taken = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let on_taken = MetricsServer::new(&taken.local_addr().unwrap().to_string());
    let with_folder = MetricsServer::new(ANY_PORT).certificate_folder(empty.path());
    for (server, cause) in [
        (on_taken.clone(), "cannot listen on"),
        (MetricsServer::new("8443"), "write HOST:PORT"),
        (with_folder.clone(), "cannot read tls.crt"),
        (with_folder.insecure(), "takes no certificate folder"),
    ] {
        let error = Operator::new(&factory).metrics_server(server).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let offline = SharedControllerFactory::builder().offline();
    let operator = Operator::new(&offline).metrics_server(on_taken.certificate_folder(empty.path())).unwrap();
    assert_eq!(operator.metrics_addr(), None);
}

#[test]
fn the_process_and_the_programs_runtime_are_measured_and_the_programs_own_names_win() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
    let text = runtime.block_on(async {
        let own = Gauge::<i64>::default();
        own.set(-7);
        let operator =
            Operator::new(&factory("default").await).listen(ANY_PORT).unwrap().metrics(|registry| {
                registry.register("tokio_worker_parks", "By hand", Counter::<u64>::default());
                registry.sub_registry_with_prefix("process").register("threads", "By hand", own);
            });
        let (address, operator) = (operator.metrics_addr().unwrap(), Operating::spawn(operator));
        let _tasks: Vec<_> = (0..500).map(|_| tokio::spawn(std::future::pending::<()>())).collect();
        let text = answers(address, "/metrics", 200, "").await;
        operator.stop().await.unwrap();
        text
    });
    let value = |name: &str| {
        let values: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).collect();
        assert_eq!(
            (values.len(), text.matches(&format!("# TYPE {name} ")).count()),
            (1, 1),
            "{name}: {text}"
        );
        values[0].parse::<f64>().unwrap()
    };
    assert_eq!(
        [value("process_threads"), value("tokio_worker_parks_total"), value("tokio_workers")],
        [-7.0, 0.0, 3.0]
    );
    assert!(value("tokio_alive_tasks") >= 500.0 && value("tokio_worker_busy_seconds_total") > 0.0);
    assert!(value("process_cpu_seconds_total") > 0.0 && value("process_open_fds") > 3.0);
    assert!((1e6..value("process_virtual_memory_bytes")).contains(&value("process_resident_memory_bytes")));
    let now = k8s_openapi::jiff::Timestamp::now().as_second() as f64;
    assert!((now - 86_400.0..now + 60.0).contains(&value("process_start_time_seconds")));
}
