//! `--print-manifests`, and the Deployment.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Namespace, Pod},
};
use kube::{Api, api::PostParams};
use remuda_examples::summary::LABEL;
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, Operator};
use remuda_webhook::{Certificates, Endpoint, WebhookServer};
use serde_json::json;

use super::{find, objects, rules};
use crate::{
    controllers::{deployment, from_json, merge, namespace, until},
    program::{Program, printed},
    support::env,
};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/manifests/website/operator.yaml");
const SHIPPED_BY: &str = "website --print-manifests website-system/website --image example.com/website-operator:0.1.0 \
    --leader-elect website-system/website --listen :8080 --webhook-listen :9443 \
    --webhook-secret website-system/website-webhooks --webhook-service website-system/website-webhooks --install-crd";

#[tokio::test(flavor = "multi_thread")]
async fn the_shipped_manifests_are_the_printed_ones() {
    let shipped = std::fs::read_to_string(SHIPPED).unwrap();
    assert!(printed(SHIPPED_BY).await == shipped, "write the output of `{SHIPPED_BY}` to operator.yaml");
    let kinds: Vec<_> = shipped.lines().filter_map(|line| line.strip_prefix("kind: ")).collect();
    let roles = "ClusterRole ClusterRoleBinding Role RoleBinding ClusterRole ClusterRoleBinding";
    assert_eq!(
        kinds.join(" "),
        format!(
            "Namespace CustomResourceDefinition ServiceAccount {roles} ClusterRole ClusterRole Service PodDisruptionBudget Deployment"
        )
    );
    assert_eq!(find(&shipped, "CustomResourceDefinition")["spec"]["conversion"]["strategy"], "Webhook");
    assert!(shipped.contains("x-kubernetes-list-map-keys"), "the conditions are keyed, as by an install");
    let spec = &find(&shipped, "Deployment")["spec"];
    assert_eq!(spec["replicas"], 2);
    assert_eq!(spec["template"]["spec"]["terminationGracePeriodSeconds"], 40);
    assert_eq!(find(&shipped, "Service")["spec"]["selector"], spec["template"]["metadata"]["labels"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_roles_follow_the_flags() {
    let summary =
        async |flags: &str| rules(&printed(&format!("summary --print-manifests o/s {flags}")).await);
    let work = |place: &str| {
        vec![
            format!("{place} configmaps: get list watch create patch delete"),
            format!("{place} deployments: get list watch"),
        ]
    };
    let with = |rule: &str| [work("*"), vec![rule.to_owned()]].concat();
    // Printing binds nothing.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert_eq!(summary(&format!("--listen {}", taken.local_addr().unwrap())).await, work("*"));
    assert_eq!(summary("--namespace a --namespace b").await, [work("a"), work("b")].concat());
    assert_eq!(summary("--namespace-labels t=x").await, with("* namespaces: list watch"));
    assert_eq!(summary("--leader-elect l/s").await, with("l leases=s: get watch create update"));
    assert_eq!(summary("--shard l/s").await, with("l leases: get list watch create update delete"));

    let plain = printed("website --print-manifests default/w").await;
    let installing = printed("website --print-manifests default/w --install-crd").await;
    assert_eq!(
        objects(&plain).len(),
        6,
        "the CRD, the account, its role and binding, and two roles for users"
    );
    let mut added = rules(&installing);
    added.retain(|rule| !rules(&plain).contains(rule));
    assert_eq!(added, ["* customresourcedefinitions=websites.example.com: create patch"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_ca_of_the_webhooks_clients_is_mounted() {
    let manifests =
        printed(&format!("{SHIPPED_BY} --webhook-client-ca /etc/clients/ca.crt --network-policy")).await;
    for part in [
        "the key ca.crt of the ConfigMap website-client-ca",
        "mountPath: /etc/clients\n",
        "kind: NetworkPolicy",
    ] {
        assert!(manifests.contains(part), "{part} is not in {manifests}");
    }
    assert!(!manifests.contains("--network-policy"));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_could_not_work_is_named_and_nothing_is_printed() {
    let webhooks = "website --print-manifests a/b --image i --listen :80 --webhook-secret a/s";
    for (args, named) in [
        ("summary --print-manifests b", "write NAMESPACE/NAME"),
        ("summary --print-manifests A/b", "not a namespace"),
        ("summary --print-manifests a/b:c", "not a ServiceAccount's name"),
        ("summary --print-manifests a/b --namespace x_y", "not a namespace"),
        ("summary --print-manifests a/b --listen 80", "no address"),
        ("summary --print-manifests a/b --image i", "--listen"),
        ("summary --print-manifests a/b --image= --listen :80", "not an image"),
        ("summary --print-manifests a/b --image i --listen 127.0.0.1:80", "the probes cannot reach"),
        (&*format!("{webhooks} --webhook-listen :443 --webhook-service c/s"), "cannot select pods"),
        (&*format!("{webhooks} --webhook-listen :80 --webhook-service a/s"), "both have the port"),
    ] {
        let mut program = Program::start("/absent".as_ref(), &args.split(' ').collect::<Vec<_>>());
        assert!(matches!(program.exit().await.code(), Some(1 | 2)), "{args}");
        assert!(program.stderr.all().concat().contains(named), "{args}: {:?}", program.stderr);
        assert!(program.stdout.all().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pod_is_restricted_and_its_arguments_stay_text() {
    let env = env().await;
    let ns = namespace().await;
    let restricted =
        merge(json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}));
    Api::<Namespace>::all(env.client().unwrap())
        .patch(&ns, &PatchParams::default(), &restricted)
        .await
        .unwrap();
    let texts =
        ["on", "0644", "1e3", "~", "", "a: b #c", "x\n---\nkind: Role", "\"\\\t\u{85}\u{2028}é😀", "- [a"];
    let args = ["--image=i", "--print-manifests", "a/b", "--write-chart", "c"]
        .into_iter()
        .chain(texts)
        .chain(["$(HOME)"]);
    let deploy = Deploy::new(&ns, "no").unwrap().image("example.com/o:1".to_owned()).args(args);
    let factory = SharedControllerFactory::builder().offline();
    let endpoint = Endpoint::service(&format!("{ns}/hooks:8443")).unwrap();
    let server =
        WebhookServer::new(remuda_webhook::Webhooks::new("o"), endpoint, Certificates::files("/tls"));
    let operator = Operator::new(&factory).webhooks(server).listen("0.0.0.0:8080").unwrap();
    let yaml = operator.manifests(&deploy).unwrap().to_string();
    env.deploy(&yaml).await.unwrap();

    let spec =
        Api::<Deployment>::namespaced(env.client().unwrap(), &ns).get("no").await.unwrap().spec.unwrap();
    assert_eq!(spec.replicas, Some(1));
    assert_eq!(spec.strategy.unwrap().type_.unwrap(), "Recreate");
    let expected = json!([&texts[..], &["$$(HOME)"]].concat());
    assert_eq!(find(&yaml, "Deployment")["spec"]["template"]["spec"]["containers"][0]["args"], expected);
    let mut pod: Pod = from_json(json!({"metadata": {"name": "p"}, "spec": spec.template.spec}));
    assert_eq!(json!(pod)["spec"]["containers"][0]["args"], expected);

    let pods = Api::<Pod>::namespaced(env.client().unwrap(), &ns);
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let context = pod.spec.as_mut().unwrap().containers[0].security_context.take();
    until("the level to be enforced", async || pods.create(&dry_run, &pod).await.is_err()).await;
    pod.spec.as_mut().unwrap().containers[0].security_context = context;
    pods.create(&dry_run, &pod).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_works_in_one_namespace_under_its_printed_roles() {
    let ns = namespace().await;
    summary_works(&ns, &format!("--namespace {ns} --leader-elect {ns}/lock")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn summary_works_sharded_in_labelled_namespaces_under_its_printed_roles() {
    let ns = namespace().await;
    summary_works(&ns, &format!("--namespace-labels kubernetes.io/metadata.name={ns} --shard {ns}/lock"))
        .await;
}

async fn summary_works(ns: &str, flags: &str) {
    let env = env().await;
    let yaml = printed(&format!("summary --print-manifests {ns}/summary {flags}")).await;
    let deployed = env.deploy(yaml).await.unwrap();
    let args: Vec<_> = ["summary"].into_iter().chain(flags.split(' ')).collect();
    let mut program = Program::start(deployed.kubeconfig(), &args);
    let deployments = Api::<Deployment>::namespaced(env.client().unwrap(), ns);
    let config_maps = Api::<ConfigMap>::namespaced(env.client().unwrap(), ns);
    let shows = async |replicas: Option<&str>| {
        until("the summary", async || {
            let summary = config_maps.get_opt("web-summary").await.unwrap();
            summary.map(|summary| summary.data.unwrap()["replicas"].clone()).as_deref() == replicas
        })
        .await
    };
    let edit =
        async |patch| drop(deployments.patch("web", &PatchParams::default(), &merge(patch)).await.unwrap());

    deployments.create(&Default::default(), &deployment(ns, "web")).await.unwrap();
    edit(json!({"metadata": {"labels": {LABEL: "true"}}})).await;
    shows(Some("1")).await;
    edit(json!({"spec": {"replicas": 3}})).await;
    shows(Some("3")).await;
    let drift = merge(json!({"data": {"replicas": "9"}}));
    config_maps.patch("web-summary", &PatchParams::default(), &drift).await.unwrap();
    shows(Some("3")).await;
    edit(json!({"metadata": {"labels": {LABEL: null}}})).await;
    shows(None).await;
    edit(json!({"metadata": {"labels": {LABEL: "true"}}})).await;
    shows(Some("3")).await;
    deployments.delete("web", &DeleteParams::default()).await.unwrap();
    shows(None).await;
    program.signal("TERM").await;
    assert_eq!(program.exit().await.code(), Some(0), "{:?}", program.stderr);

    let mut review = deployed.review().unwrap();
    // An object is read only after a race, and a replica's Lease is deleted only some time after it has left.
    review.unused.retain(|grant| grant.verb != "get" && !grant.to_string().starts_with("delete leases"));
    assert_eq!(review.to_string(), "");
}
