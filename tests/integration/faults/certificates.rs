//! Client certificates that a gateway checks in the TLS handshake, so that no 401 ever comes.

use std::{
    fs,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Config};
use remuda_generic::prelude::*;
use remuda_rest::{ResourceType, Rest, inline_config};
use serde_json::json;
use tempfile::TempDir;

use super::tls_gateway::TlsGateway;
use crate::{
    controllers::{config_map, from_json, namespace, until},
    support::env,
};

const HOUR: Duration = Duration::from_secs(3600);

/// Writes a new certificate into `folder`. Returns a configuration that gets it from a plugin, and one that reads files.
async fn issue(gateway: &TlsGateway, folder: &TempDir, lifetime: Duration) -> [Config; 2] {
    let issued = gateway.issue(&env().await.admin("gateway").await.unwrap(), lifetime);
    let [printed, certificate, key] = ["printed", "tls.crt", "tls.key"].map(|name| folder.path().join(name));
    let status = json!({"clientCertificateData": issued.certificate, "clientKeyData": issued.key});
    fs::write(&printed, json!({"status": status}).to_string()).unwrap();
    fs::write(&certificate, &issued.certificate).unwrap();
    fs::write(&key, &issued.key).unwrap();
    let exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never",
        "command": "cat", "args": [printed],
    });
    [json!({"exec": exec}), json!({"client-certificate": certificate, "client-key": key})].map(|user| {
        let mut config = inline_config(&gateway.kubeconfig(&issued)).unwrap();
        config.auth_info = from_json(user);
        config
    })
}

/// Clients that have read their certificate, and have no connection yet.
async fn unconnected(configs: [Config; 2]) -> Vec<Rest> {
    let mut clients = Vec::new();
    for config in configs {
        clients.push(Rest::connect(config).await.unwrap().independent().unwrap());
    }
    clients
}

async fn create(rest: &Rest, ns: &str, name: &str) -> remuda_rest::Result<()> {
    let key = Key::namespaced(ns, name);
    let object = config_map(ns, name, "");
    rest.create(&ResourceType::of::<ConfigMap>(), &key, &object, &Default::default()).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_is_renewed_when_it_expires_before_any_handshake_fails() {
    let ns = namespace().await;
    let gateway = TlsGateway::start("h2").await;
    let folder = tempfile::tempdir().unwrap();
    let lifetime = Duration::from_secs(10);
    let configs = issue(&gateway, &folder, lifetime).await;
    let expired = Instant::now() + lifetime + Duration::from_secs(1);
    let clients = unconnected(configs).await;
    let underneath = clients[0].independent().unwrap().client().clone();
    issue(&gateway, &folder, HOUR).await;
    until("the first certificate to expire", async || Instant::now() > expired).await;

    for (number, rest) in clients.iter().enumerate() {
        create(rest, &ns, &format!("c{number}")).await.unwrap();
    }
    Api::<ConfigMap>::namespaced(underneath, &ns).get("c0").await.unwrap();
    assert_eq!(gateway.refusals(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_that_a_handshake_refuses_is_renewed_and_the_write_is_sent_again() {
    for protocol in ["h2", "http/1.1"] {
        let ns = namespace().await;
        let gateway = TlsGateway::start(protocol).await;
        let folder = tempfile::tempdir().unwrap();
        let clients = unconnected(issue(&gateway, &folder, HOUR).await).await;
        let underneath = clients[0].independent().unwrap().client().clone();
        gateway.replace_client_ca();
        let error = create(&clients[0], &ns, "refused").await.unwrap_err();
        assert!(matches!(error.kind(), remuda_rest::ErrorKind::Connection(_)), "{error}");

        issue(&gateway, &folder, HOUR).await;
        for (number, rest) in clients.iter().enumerate() {
            create(rest, &ns, &format!("c{number}")).await.unwrap();
        }
        until("kube's client to be renewed", async || underneath.apiserver_version().await.is_ok()).await;
    }
}
