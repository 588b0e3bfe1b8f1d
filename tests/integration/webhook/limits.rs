//! The listener, as a client other than the API server meets it.

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_webhook::{Change, Rule, Timings};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
};

use super::{Replica, Site, brisk, by_url, connect, exchange};
use crate::controllers::{Journal, until};

const GUARD: &str = "/validate.v1.configmaps.core";

fn post(path: &str, version: &str, body: &str) -> Vec<u8> {
    format!("POST {path} HTTP/{version}\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .into_bytes()
}

fn review(value: &str) -> String {
    json!({"request": {"uid": "the-uid", "operation": "CREATE", "object": {"data": {"value": value}}}})
        .to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn large_reviews_pass_and_bad_ones_are_refused_while_other_connections_are_silent() {
    let site = Site::new().await;
    let (server, address) = by_url(site.guard(), Site::new().await.certificates());
    let replica = Replica::start(&site, server).await;
    let bundle = site.bundle().await;
    let _silent = futures::future::try_join_all((0..100).map(|_| TcpStream::connect(address))).await.unwrap();
    let send = async |request: Vec<u8>| {
        exchange(connect(address, "127.0.0.1", &bundle).await.unwrap(), &request).await
    };

    let answer = send(post(GUARD, "1.0", &review(&"x".repeat(13 << 20)))).await;
    assert!(answer.contains(r#""uid":"the-uid","allowed":true"#), "{answer}");
    let deep = format!("{}{}", "[".repeat(10_000), "]".repeat(10_000));
    for body in [
        r#"{"request":{"uid":"the-uid","operation":"FLY"}}"#.to_owned(),
        r#"{"request":{"uid":"the-uid","operation":"CREATE"}}"#.to_owned(),
        review("deep").replace("\"deep\"", &deep),
    ] {
        let answer = send(post(GUARD, "1.0", &body)).await;
        assert!(
            answer.contains("200 OK") && answer.contains(r#""uid":"the-uid","allowed":false"#),
            "{answer}"
        );
    }
    assert!(send(post(GUARD, "1.0", "{")).await.contains(" 400 "));
    assert!(send(post("/other", "1.0", &review("good"))).await.contains(" 404 "));
    let too_long = format!("POST {GUARD} HTTP/1.0\r\ncontent-length: {}\r\n\r\n", 65 << 20);
    assert!(send(too_long.into_bytes()).await.contains(" 413 "));
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn at_shutdown_new_requests_are_answered_for_the_last_time_and_running_ones_finish() {
    static GATE: Semaphore = Semaphore::const_new(0);
    let site = Site::new().await;
    let own = Site::new().await;
    let calls = Journal::new();
    let journal = calls.clone();
    let rule = site.here(Rule::new().timeout(std::time::Duration::from_secs(30)));
    let webhooks = site.guard().defaults_on(rule, async move |_: &mut Change<ConfigMap>| {
        journal.push(());
        Ok(GATE.acquire().await.map(drop)?)
    });

    let (server, address) = by_url(webhooks.clone(), own.certificates());
    let lingering =
        Replica::start(&site, server.timings(Timings { linger: std::time::Duration::MAX, ..brisk() })).await;
    let bundle = site.bundle().await;
    lingering.shutdown.cancel();
    until("the signal", async || lingering.get("/readyz").await.contains("shutting down")).await;
    let stream = connect(address, "127.0.0.1", &bundle).await.unwrap();
    let answer = exchange(stream, &post(GUARD, "1.1", &review("good"))).await;
    assert!(answer.contains("connection: close") && answer.contains(r#""allowed":true"#), "{answer}");
    lingering.task.abort();

    let (server, address) = by_url(webhooks, own.certificates());
    let replica = Replica::start(&site, server).await;
    let mut stream = connect(address, "127.0.0.1", &bundle).await.unwrap();
    stream.write_all(&post("/default.v1.configmaps.core", "1.1", &review("good"))).await.unwrap();
    calls.has(()).await;
    replica.shutdown.cancel();
    until("the listener to close", async || TcpStream::connect(address).await.is_err()).await;
    GATE.add_permits(1);
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains(r#""allowed":true"#), "{answer}");
    replica.stop().await;
}
