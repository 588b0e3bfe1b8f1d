//! What a kubeconfig from a Secret may hold.

use std::os::unix::fs::PermissionsExt;

use k8s_openapi::ByteString;
use remuda_generic::Selector;
use remuda_operator::{ClusterFault, Clusters, Operator};
use remuda_rest::{Rest, inline_config};
use remuda_testenv::Match;
use serde_json::{Value, json};

use super::{Place, fault_of, is_ready, proxy, read, selector};
use crate::{
    controllers::{factory, from_json},
    logs::Logs,
    operator::Operating,
    support::env,
};

pub(super) fn with(kubeconfig: &[u8], section: &str, field: &str, value: Value) -> Vec<u8> {
    let mut file: Value = serde_json::from_slice(kubeconfig).unwrap();
    file[format!("{section}s")][0][section][field] = value;
    serde_json::to_vec(&file).unwrap()
}

fn refusal(kubeconfig: &[u8]) -> String {
    inline_config(kubeconfig).map(drop).unwrap_err().to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_runs_no_program_reads_no_file_and_shows_in_no_log() {
    let logs = Logs::capture();
    let place = Place::new().await;
    let target = proxy().await;
    let good = read(target.kubeconfig());
    let folder = tempfile::tempdir().unwrap();
    let [program, trace, file] = ["hunter2.sh", "ran", "hunter2.txt"].map(|name| folder.path().join(name));
    std::fs::write(&program, format!("#!/bin/sh\ntouch {}\n", trace.display())).unwrap();
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o700)).unwrap();
    std::fs::write(&file, "hunter2").unwrap();
    let cases = [
        ("user", "exec", json!({"apiVersion": "client.authentication.k8s.io/v1", "command": program})),
        ("user", "auth-provider", json!({"name": "gcp", "config": {"cmd-path": program}})),
        ("user", "tokenFile", json!(file)),
        ("user", "client-certificate", json!(file)),
        ("user", "client-key", json!(file)),
        ("user", "password", json!("hunter2")),
        ("user", "as", json!("hunter2")),
        ("cluster", "certificate-authority", json!(file)),
        ("cluster", "proxy-url", json!(target.config().cluster_url.to_string())),
        ("cluster", "insecure-skip-tls-verify", json!(true)),
    ];
    let clusters = Clusters::new("set", async |_| Ok(())).secrets(&place.namespace, selector());
    let operator =
        Operating::spawn(Operator::new(&factory(&place.namespace).await).clusters(clusters.clone()));
    for (number, (section, field, value)) in cases.into_iter().enumerate() {
        let name = format!("c{number}");
        place.describe(&name, with(&good, section, field, value)).await;
        let fault = fault_of(&clusters, &name).await;
        assert!(matches!(fault, ClusterFault::InvalidKubeconfig { .. }), "{fault}");
        let secret = format!("Secret {}/{name}", place.namespace);
        logs.has(&[&secret, &format!("{section}s[0].{section}.{field} is not allowed")]).await;
    }
    place.describe("yaml", "users:\n- name: a\n  user: {token: \"hunter2\n").await;
    assert!(fault_of(&clusters, "yaml").await.to_string().contains("at line"));
    assert_eq!(target.count(Match::any()), 0);
    assert!(!trace.exists());

    place.describe("stranger", with(&good, "user", "token", json!("hunter2"))).await;
    assert!(matches!(fault_of(&clusters, "stranger").await, ClusterFault::Unreachable(_)));
    place.describe("c0", good).await;
    is_ready(&clusters, "c0").await;
    assert!(!format!("{clusters:?}").contains("hunter2"));
    operator.stop().await.unwrap();
    assert_eq!(logs.lines(&["hunter2"]), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kubeconfig_works_as_people_save_it() {
    let plain = read(env().await.admin("saved").await.unwrap().kubeconfig());
    let plain = with(&plain, "cluster", "insecure-skip-tls-verify", json!(false));
    let plain = with(&plain, "cluster", "extensions", json!([{"name": "tool", "extension": {"version": 1}}]));
    let mut file: Value = serde_json::from_slice(&plain).unwrap();
    file.as_object_mut().unwrap().remove("current-context");
    let windows = format!("\u{feff}{}\n\n", serde_saphyr::to_string(&file).unwrap()).replace('\n', "\r\n");
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [plain, windows.into_bytes(), utf16] {
        let config = inline_config(&saved).unwrap();
        assert!(config.proxy_url.is_none());
        let client = Rest::connect(config).await.unwrap().client().clone();
        Place::at(client, "default").secrets.list(&Default::default()).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_kubeconfig_is_refused_by_its_field_and_never_quoted() {
    let good = read(env().await.admin("malformed").await.unwrap().kubeconfig());
    for (section, field, value, cause) in [
        ("cluster", "server", "http://hunter2.invalid", "server must be"),
        ("cluster", "server", "https://me:hunter2@host.invalid", "server must be"),
        ("cluster", "certificate-authority-data", "hunter2!", "certificate-authority-data is not"),
        ("cluster", "disable-compression", "hunter2", "not a kubeconfig"),
        ("user", "client-key-data", "aHVudGVyMg==", "client-key-data is not"),
        ("user", "client-key-data", "", "must come together"),
        ("user", "token", "hunter2\nX-More: 1", "token has"),
        ("user", "hunter2", "x", "users[0].user has an unknown field"),
        ("context", "user", "hunter2", "not among users"),
        ("context", "cluster", "hunter2", "not among clusters"),
    ] {
        let said = refusal(&with(&good, section, field, json!(value)));
        assert!(said.contains(cause) && !said.contains("hunter2"), "{field}: {said}");
    }
    let unused = b"users: [{name: a}, {name: b, user: {tokenFile: token}}]";
    assert!(refusal(unused).contains("users[1].user.tokenFile"));
    assert!(refusal(b"").contains("no contexts"));
    assert!(refusal(b"\xff\x00").contains("not UTF-8"));
    assert!(refusal(&vec![b' '; (1 << 20) + 1]).contains("1 MiB"));
    assert!(
        refusal(format!("a: {}{}", "[".repeat(5000), "]".repeat(5000)).as_bytes())
            .contains("not a kubeconfig")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn of_cluster_apis_secrets_only_the_kubeconfig_is_a_cluster() {
    const LABEL: &str = "cluster.x-k8s.io/cluster-name";
    let place = Place::new().await;
    let kubeconfig = ByteString(read(env().await.kubeconfig()));
    let other = ByteString(b"#cloud-config".to_vec());
    for (name, data) in [
        ("edge-ca", json!({"tls.crt": other, "tls.key": other})),
        ("edge-control-plane-x7k2p", json!({"value": other, "format": other})),
        ("edge-user-kubeconfig", json!({"value": kubeconfig})),
        ("edge-kubeconfig", json!({"value": kubeconfig})),
        ("by-hand", json!({"kubeconfig": kubeconfig})),
    ] {
        let metadata = json!({"name": name, "labels": {LABEL: "edge"}});
        let secret = json!({"metadata": metadata, "type": "cluster.x-k8s.io/secret", "data": data});
        place.secrets.create(&Default::default(), &from_json(secret)).await.unwrap();
    }
    let selector: Selector = LABEL.parse().unwrap();
    let clusters = Clusters::new("set", async |_| Ok(())).secrets(&place.namespace, selector);
    let operator =
        Operating::spawn(Operator::new(&factory(&place.namespace).await).clusters(clusters.clone()));
    is_ready(&clusters, "edge-kubeconfig").await;
    assert_eq!(Vec::from_iter(clusters.statuses().into_keys()), ["by-hand", "edge-kubeconfig"]);
    operator.stop().await.unwrap();
}
