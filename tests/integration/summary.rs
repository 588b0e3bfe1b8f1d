//! The `summary` example, as a process.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use remuda_examples::summary::{LABEL, summary_name};
use remuda_generic::prelude::*;
use remuda_testenv::TestEnv;
use serde_json::json;

use crate::{
    controllers::{deployment, from_json, merge, until},
    program::Program,
    support::{env, eventually},
};

#[tokio::test(flavor = "multi_thread")]
async fn summary_follows_its_label_and_restarts_without_a_write() {
    // It watches every namespace, so it gets a server of its own. There is no garbage collector to help it.
    let env = TestEnv::start().await.unwrap();
    let (namespace, user) =
        (env.namespace().await.unwrap(), SharedControllerFactory::new(env.client().unwrap()));
    let (deployments, config_maps) = (user.controller::<Deployment>(), user.controller::<ConfigMap>());
    let long = format!("{}.{}", "a".repeat(227), "b".repeat(25));
    for name in ["web", "doomed", &long] {
        let mut labelled = deployment(&namespace, name);
        labelled.labels_mut().insert(LABEL.into(), "true".into());
        deployments.create(&labelled).await.unwrap();
    }
    deployments.create(&deployment(&namespace, "plain")).await.unwrap();
    let summaries = async || config_maps.list(Some(&namespace), &ListOptions::default()).await.unwrap().items;

    let mut first = Program::start(env.kubeconfig(), &["summary"]);
    first.stdout.has("ready").await;
    until("three summaries", async || summaries().await.len() == 3).await;
    let data = config_maps.get(&namespace, &summary_name(&long)).await.unwrap().data;
    assert_eq!(data, from_json(json!({"replicas": "1", "images": "nginx:1"})));
    first.signal("TERM").await;
    assert_eq!(first.exit().await.code(), Some(0), "{:?}", first.stderr);

    deployments.delete(&namespace, "doomed", &DeleteParams::default()).await.unwrap();
    let identity = env.admin("summary").await.unwrap();
    let mut second = Program::start(identity.kubeconfig(), &["summary"]);
    // Its parent was not seen to be deleted, so the orphan is left to the garbage collector.
    second
        .stderr
        .until(|lines| lines.iter().any(|line| line.contains("doomed") && line.contains("is absent")))
        .await;
    let unlabel = merge(json!({"metadata": {"labels": {LABEL: null}}}));
    deployments.patch(&namespace, "web", &unlabel, &PatchParams::default()).await.unwrap();
    until("the unwanted summary to go", async || summaries().await.len() == 2).await;
    second.signal("INT").await;
    assert_eq!(second.exit().await.code(), Some(0));

    let requests = env.requests_by(&identity).await.unwrap();
    let writes: Vec<_> =
        requests.iter().filter(|request| request.is_write()).map(|request| &*request.verb).collect();
    assert_eq!(writes, ["delete"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_kubeconfig_and_an_unreachable_server_are_named() {
    let folder = tempfile::tempdir().unwrap();
    // Bound but not listening, so the port is ours and refuses.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = closed.local_addr().unwrap().to_string();
    let unreachable = json!({
        "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("https://{address}")}}],
    });
    let mut plugin = unreachable.clone();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", "echo hunter2; exit 3"]});
    (plugin["contexts"][0]["context"]["user"], plugin["users"]) =
        (json!("u"), json!([{"name": "u", "user": {"exec": exec}}]));
    for (name, text, expected) in [
        ("missing", None, &["cannot load the kubeconfig", "missing"][..]),
        (
            "broken",
            Some("users:\n- name: u\n  user: {token: hunter2\nclusters: [".to_owned()),
            &["kubeconfig", "line"],
        ),
        ("plugin", Some(plugin.to_string()), &["the credential plugin failed"]),
        ("unreachable", Some(unreachable.to_string()), &["cannot reach", &address, "refused"]),
    ] {
        let path = folder.path().join(name);
        text.into_iter().for_each(|text| std::fs::write(&path, text).unwrap());
        let mut program = Program::start(&path, &["summary"]);
        assert_eq!(program.exit().await.code(), Some(1));
        let said = program.stderr.all().join("\n");
        assert!(expected.iter().all(|part| said.contains(part)) && !said.contains("hunter2"), "{said}");
        assert!(program.stdout.all().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbidden_list_is_named_and_is_not_ready() {
    let nobody = env().await.user("nobody", None, Vec::new()).await.unwrap();
    let mut program = Program::start(nobody.kubeconfig(), &["summary"]);
    let about_deployments =
        async || program.stderr.all().into_iter().find(|line| line.contains("deployments"));
    let said = eventually("the complaint", about_deployments).await;
    assert!(said.contains("cannot list apps/v1 deployments") && said.contains(r#"grant "list""#), "{said}");
    program.signal("TERM").await;
    assert_eq!((program.exit().await.code(), program.stdout.all()), (Some(0), Vec::new()));
}
