//! Logs, exec and port-forward, through a real API server to a stand-in for the kubelet.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt, TryStreamExt};
use remuda_core_v1::{self as core, PodController, prelude::*};
use remuda_generic::WriteOptions;
use remuda_testenv::ExecAnswer;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_tungstenite::tungstenite::{
    Message,
    handshake::server::{Request, Response},
};

use super::subresources::pod;
use crate::{
    controllers::{factory, from_json, namespace, until},
    support::env,
};

async fn setup() -> (String, PodController, Key) {
    let namespace = namespace().await;
    let pods = core::new(&factory(&namespace).await).pod();
    let key = Key::of(&pods.create(&pod(&namespace, "db")).await.unwrap());
    (namespace, pods, key)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_comes_line_by_line() {
    let (namespace, pods, key) = setup().await;
    let long = "€".repeat(1 << 20);
    let text = format!("\r\n\n{long}\nlast");
    let all = env().await.pods(&namespace);
    let _rule =
        all.labelled("app=db").answer_logs(move |asked| asked.container.clone() + &text).await.unwrap();
    let read =
        async |key: &Key, params: LogParams| pods.logs(key, &params).await?.try_collect::<Vec<_>>().await;

    let lines = read(&key, LogParams::default()).await.unwrap();
    assert!(lines[..2] == ["main", ""] && lines.len() > 4 && lines[2..].concat() == long + "last");
    let tail = LogParams { tail_lines: Some(1), follow: true, ..LogParams::default() };
    assert_eq!(read(&key, tail).await.unwrap(), ["last"]);
    assert!(
        read(&Key::namespaced(&namespace, "absent"), LogParams::default()).await.unwrap_err().is_not_found()
    );

    // A Pod that is created later is served too, and the newest rule answers.
    let _newer = all.answer_logs(|asked| asked.pod.clone()).await.unwrap();
    let later = Key::of(&pods.create(&pod(&namespace, "later")).await.unwrap());
    until("the later Pod's log", async || {
        read(&later, LogParams::default()).await.is_ok_and(|lines| lines == ["later"])
    })
    .await;
    assert_eq!(read(&key, LogParams::default()).await.unwrap(), ["db"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_gets_its_words_and_its_input_and_gives_its_exit_code() {
    let (namespace, pods, key) = setup().await;
    let rule = env().await.pods(&namespace).named("db");
    let rule = rule.answer_exec(|asked| match &*asked.command[0] {
        "cat" => ExecAnswer::success(&*asked.stdin),
        _ => ExecAnswer::failure(3, format!("{} {:?}", asked.container, asked.command)),
    });
    let rule = rule.await.unwrap();

    let words = ["sh", "a b+c&container=other#%", "", "ü\n"];
    let failed = pods.exec(&key, &Exec::new(words).in_container("main")).await.unwrap();
    assert_eq!((failed.exit_code, String::from_utf8(failed.stderr).unwrap()), (3, format!("main {words:?}")));
    let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let cat = Exec::new(["cat", "hunter2"]).with_stdin(&*input);
    let output = pods.exec(&key, &cat).await.unwrap();
    assert!(output == ExecOutput { exit_code: 0, stdout: input, stderr: Vec::new() });
    assert_eq!(
        format!("{cat:?} {output:?}"),
        r#"Exec { program: Some("cat"), .. } ExecOutput { exit_code: 0, .. }"#
    );

    let supplied = core::new(&SharedControllerFactory::new(env().await.client().unwrap())).pod();
    assert_eq!(supplied.exec(&key, &Exec::new(["false"])).await.unwrap().exit_code, 3);
    let rehearsal = pods.with_write_options(WriteOptions { dry_run: true, ..WriteOptions::default() });
    assert!(rehearsal.exec(&key, &cat).await.unwrap_err().to_string().contains("dry run"));
    let error = pods.exec(&key, &Exec::new(["cat"]).in_container("other")).await.unwrap_err();
    assert!(error.to_string().contains("container other is not valid"), "{error}");
    drop(rule);
    let error = pods.exec(&key, &cat).await.unwrap_err().to_string();
    assert!(
        error.contains("no rule from `answer_exec` covers the Pod db") && !error.contains("hunter2"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_rule_answers_no_new_command_while_an_earlier_one_is_open() {
    let (namespace, pods, key) = setup().await;
    let rule = env().await.pods(&namespace).answer_exec(|_| ExecAnswer::default()).await.unwrap();
    // This command waits for its input, which never ends.
    let path = format!("/api/v1/namespaces/{namespace}/pods/db/exec?command=cat&stdin=true&stdout=true");
    let request = http::Request::get(path)
        .header("Connection", "Upgrade")
        .header("Upgrade", "websocket")
        .header("Sec-WebSocket-Version", "13")
        .header("Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA==")
        .header("Sec-WebSocket-Protocol", "v5.channel.k8s.io");
    let open = env().await.client().unwrap().send(request.body(Vec::new().into()).unwrap()).await.unwrap();
    assert_eq!(open.status(), 101);
    assert_eq!(pods.exec(&key, &Exec::new(["true"])).await.unwrap().exit_code, 0);

    drop(rule);
    let error = pods.exec(&key, &Exec::new(["true"])).await.unwrap_err().to_string();
    assert!(error.contains("no rule from `answer_exec`"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_that_does_not_end_times_out() {
    let (namespace, pods, key) = setup().await;
    // Nothing accepts the kubelet's connections, so the command never starts.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    put_on_own_node(&namespace, &pods, &listener).await;
    let error =
        pods.exec(&key, &Exec::new(["sleep"]).with_timeout(Duration::from_millis(300))).await.unwrap_err();
    assert!(error.to_string().contains("within 300ms"), "{error}");
}

/// Binds the Pod `db` to a new Node whose kubelet is `listener`.
async fn put_on_own_node(namespace: &str, pods: &PodController, listener: &TcpListener) {
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
    });
    let node = from_json(json!({"metadata": {"name": namespace}, "status": status}));
    core::new(&factory(namespace).await).node().create(&node).await.unwrap();
    let binding = json!({"metadata": {"name": "db"}, "target": {"name": namespace}});
    pods.create_subresource::<kube::core::Status>(&Key::namespaced(namespace, "db"), "binding", &binding)
        .await
        .unwrap();
}

/// Serves port-forward as a kubelet does over a WebSocket. Port 7 echoes, and nothing listens on any other.
async fn forward_ports(listener: TcpListener) {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the provider that kube uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_no_client_auth().with_single_cert(vec![issued.cert.der().clone()], key);
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
    loop {
        let stream = tls.accept(listener.accept().await.unwrap().0).await.unwrap();
        let mut port = 0_u16;
        #[allow(clippy::result_large_err, reason = "tungstenite chooses the type")]
        let agree = |request: &Request, mut response: Response| {
            port = request.uri().query().unwrap().strip_prefix("port=").unwrap().parse().unwrap();
            response
                .headers_mut()
                .insert("Sec-WebSocket-Protocol", request.headers()["Sec-WebSocket-Protocol"].clone());
            Ok(response)
        };
        let (mut sink, messages) = tokio_tungstenite::accept_hdr_async(stream, agree).await.unwrap().split();
        for channel in [0, 1] {
            sink.send(Message::binary([&[channel], &port.to_le_bytes()[..]].concat())).await.unwrap();
        }
        if port != 7 {
            sink.send(Message::binary(&b"\x01connection refused"[..])).await.unwrap();
        }
        drop(messages.forward(sink).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forwarded_port_carries_bytes_both_ways_and_reports_a_refusal() {
    let (namespace, pods, key) = setup().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    put_on_own_node(&namespace, &pods, &listener).await;
    let _kubelet = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(forward_ports(listener)));

    let sent: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let (mut reader, mut writer) = tokio::io::split(pods.port_forward(&key, 7).await.unwrap());
    let mut echoed = vec![0; sent.len()];
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut echoed)).unwrap();
    assert!(echoed == sent);
    // The kubelet above serves one connection at a time, so the next shows that dropping this one has closed it.
    drop((reader, writer));
    let error = pods.port_forward(&key, 8).await.unwrap().read_u8().await.unwrap_err();
    assert_eq!(error.to_string(), "connection refused");
}
