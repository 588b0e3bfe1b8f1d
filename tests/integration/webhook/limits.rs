//! The listener, as a client other than the API server meets it.

use std::{net::SocketAddr, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_operator::__private::{Connections, Limits};
use remuda_webhook::{Change, Rule, Timings};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Replica, Site, brisk, by_url, connect, exchange};
use crate::controllers::{Journal, until};

const GUARD: &str = "/validate.v1.configmaps.core";

pub fn post(path: &str, version: &str, body: &str) -> Vec<u8> {
    format!("POST {path} HTTP/{version}\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .into_bytes()
}

fn review(value: &str) -> String {
    json!({"request": {"uid": "the-uid", "operation": "CREATE", "object": {"data": {"value": value}}}})
        .to_string()
}

async fn is_closed(mut stream: TcpStream) {
    drop(timeout(Duration::from_secs(90), stream.read_to_end(&mut Vec::new())).await.unwrap());
}

const LONG: Duration = Duration::from_secs(3600);

/// A listener whose handshake is one byte, and which then answers 404.
async fn limited(limits: Limits) -> (SocketAddr, AbortOnDropHandle<std::convert::Infallible>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let open = |mut stream: TcpStream| async move {
        stream.read_u8().await.ok()?;
        Some((stream, axum::Router::new()))
    };
    let serving = tokio::spawn(async move { Connections::new(limits).serve(listener, open).await });
    (address, AbortOnDropHandle::new(serving))
}

/// A connection to such a listener that has had an answer.
async fn in_use(address: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_u8(0).await.unwrap();
    ask(&mut stream).await;
    stream
}

async fn ask(stream: &mut TcpStream) {
    stream.write_all(&post("/", "1.1", "")).await.unwrap();
    let mut answer = Vec::new();
    while !answer.ends_with(b"\r\n\r\n") {
        answer.push(stream.read_u8().await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_the_limit_silent_connections_go_before_one_that_is_in_use() {
    let (address, _serving) = limited(Limits { connections: 4, headers: LONG, lifetime: LONG }).await;
    let mut oldest = in_use(address).await;
    let mut silent = Vec::new();
    for _ in 0..10 {
        silent.push(TcpStream::connect(address).await.unwrap());
    }
    for stream in silent.drain(..7) {
        is_closed(stream).await;
    }
    ask(&mut oldest).await;

    let _newer = [in_use(address).await, in_use(address).await];
    is_closed(oldest).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_ends_when_it_has_idled_or_lived_too_long() {
    let short = Duration::from_millis(200);
    for (headers, lifetime) in [(short, LONG), (LONG, short)] {
        let (address, _serving) = limited(Limits { connections: 4, headers, lifetime }).await;
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(&[&[0], &*post("/", "1.1", "")].concat()).await.unwrap();
        is_closed(stream).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_reviews_pass_and_bad_ones_are_refused_while_other_connections_are_silent() {
    let site = Site::new().await;
    let (server, address) = by_url(site.guard(), Site::new().await.certificates());
    let replica = Replica::start(&site, server).await;
    let bundle = site.bundle().await;
    let silent = futures::future::try_join_all((0..100).map(|_| TcpStream::connect(address))).await.unwrap();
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
    let of_another_release = send(post("/validate-2.v1.configmaps.core", "1.1", &review("bad"))).await;
    for part in ["connection: close", r#""allowed":true"#, "another release"] {
        assert!(of_another_release.contains(part), "{of_another_release}");
    }
    for stream in silent {
        is_closed(stream).await;
    }
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_review_waits_while_others_take_up_the_limit_and_a_small_one_does_not() {
    let site = Site::new().await;
    let (server, address) = by_url(site.guard(), Site::new().await.certificates());
    let replica = Replica::start(&site, server).await;
    let bundle = site.bundle().await;
    let open = async || connect(address, "127.0.0.1", &bundle).await.unwrap();

    // The server asks for the body once it has made room for it.
    let mut largest = open().await;
    let head =
        format!("POST {GUARD} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n", 64 << 20);
    largest.write_all(head.as_bytes()).await.unwrap();
    largest.read_u8().await.unwrap();
    let (stream, request) = (open().await, post(GUARD, "1.0", &review(&"x".repeat(40_000))));
    let large = tokio::spawn(async move { exchange(stream, &request).await });
    for _ in 0..10 {
        assert!(exchange(open().await, &post(GUARD, "1.0", &review("good"))).await.contains("200 OK"));
    }
    assert!(!large.is_finished());
    drop(largest);
    assert!(large.await.unwrap().contains(r#""allowed":true"#));
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn at_shutdown_new_requests_are_answered_for_the_last_time_and_running_ones_finish() {
    static GATE: Semaphore = Semaphore::const_new(0);
    let site = Site::new().await;
    let own = Site::new().await;
    let calls = Journal::new();
    let journal = calls.clone();
    let rule = site.here(Rule::new().timeout(Duration::from_secs(30)));
    let webhooks = site.guard().defaults_on(rule, async move |_: &mut Change<ConfigMap>| {
        journal.push(());
        Ok(GATE.acquire().await.map(drop)?)
    });

    let (server, address) = by_url(webhooks.clone(), own.certificates());
    let lingering = Replica::start(&site, server.timings(Timings { linger: Duration::MAX, ..brisk() })).await;
    let bundle = site.bundle().await;
    lingering.shutdown.cancel();
    until("the signal", async || lingering.get("/readyz").await.contains("shutting down")).await;
    // The webhooks hear of the signal a moment after the probes, and keep the connection until then.
    let mut stream = connect(address, "127.0.0.1", &bundle).await.unwrap();
    until("the last answer", async || {
        stream.write_all(&post(GUARD, "1.1", &review("good"))).await.unwrap();
        let mut answer = String::new();
        while !answer.ends_with("}}") {
            answer.push(char::from(stream.read_u8().await.unwrap()));
        }
        assert!(answer.contains(r#""allowed":true"#), "{answer}");
        answer.contains("connection: close")
    })
    .await;
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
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
