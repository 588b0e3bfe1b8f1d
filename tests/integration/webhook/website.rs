//! The `website` example with its webhooks.

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::Deployment,
    core::v1::{Secret, Service},
};
use kube::Api;
use remuda_examples::website::{api::Website, v1alpha1};
use remuda_generic::prelude::*;
use serde_json::json;

use super::{Site, conversion::noise, env, fields, replicas::KubeProxy};
use crate::{
    controllers::{merge, until},
    program::Program,
    support::eventually,
};

const OPERATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/manifests/website/operator.yaml");

#[tokio::test(flavor = "multi_thread")]
async fn bad_combinations_of_flags_are_named() {
    let listen = "--webhook-listen 127.0.0.1:0";
    for (args, named) in [
        (listen.to_owned(), "--webhook-secret"),
        (format!("{listen} --webhook-secret a/b"), "--webhook-url"),
        ("--webhook-secret a/b".to_owned(), "--webhook-listen"),
        ("--webhook-url https://127.0.0.1".to_owned(), "--webhook-listen"),
        (
            format!("{listen} --webhook-secret a/b --webhook-service a/b --webhook-url https://127.0.0.1"),
            "cannot be used with",
        ),
        (format!("{listen} --webhook-secret b --webhook-service a/b"), "names no Secret"),
        (format!("{listen} --webhook-secret a/b --webhook-service a/b:0"), "names no Service"),
        (format!("{listen} --webhook-secret a/b --webhook-url http://127.0.0.1"), "https://HOST"),
    ] {
        let args: Vec<_> = ["website"].into_iter().chain(args.split(' ')).collect();
        let mut program = Program::start("/absent".as_ref(), &args);
        assert_eq!(program.exit().await.code(), Some(2), "{args:?}");
        assert!(program.stderr.all().concat().contains(named), "{:?}", program.stderr);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn website_defaults_validates_and_converts_under_the_shipped_role_and_then_runs_without() {
    let env = env().await;
    let site = Site::new().await;
    env.deploy(std::fs::read_to_string(OPERATOR).unwrap()).await.unwrap();
    let admin = SharedControllerFactory::new(env.client().unwrap());
    let to_loopback = merge(json!({"spec": {"type": "ExternalName", "externalName": "localhost"}}));
    admin
        .controller::<Service>()
        .patch("website-system", "website-webhooks", &to_loopback, &PatchParams::default())
        .await
        .unwrap();
    let account = env.service_account("website-system", "website").await.unwrap();
    let secrets = Api::<Secret>::namespaced(account.client().unwrap(), "website-system");
    let mutating = Api::<MutatingWebhookConfiguration>::all(account.client().unwrap());
    until("the roles to be in force", async || {
        secrets.get_opt("website-webhooks").await.is_ok() && mutating.get_opt("website").await.is_ok()
    })
    .await;
    let earlier = env.requests_by(&account).await.unwrap().len();

    let proxy = KubeProxy::start().await;
    let shipped = admin.controller::<Deployment>().get("website-system", "website").await.unwrap();
    let args = shipped.spec.unwrap().template.spec.unwrap().containers.remove(0).args.unwrap().join(" ");
    let args = args.replace(":8080", "127.0.0.1:0").replace(":9443", "127.0.0.1:0");
    let service = "--webhook-service website-system/website-webhooks";
    let args = format!("website {}", args.replace(service, &format!("{service}:{}", proxy.address.port())));
    let mut operator = Program::start(account.kubeconfig(), &args.split(' ').collect::<Vec<_>>());
    let listening = async || {
        operator.stderr.all().iter().find_map(|line| line.split_once("serving webhooks on ")?.1.parse().ok())
    };
    proxy.add(eventually("the listener", listening).await);

    let new = site.untyped::<Website>();
    let old = site.untyped::<v1alpha1::Website>();
    let pages = json!({"ok.html": "", "no/file": "", "..up": "", "": ""});
    let refusal = eventually("both webhooks", async || {
        let good =
            old.create(json!({"metadata": {"generateName": "w-"}, "spec": {"image": "i"}})).await.ok()?;
        let bad = old
            .create(json!({"metadata": {"generateName": "w-"}, "spec": {"image": "i", "pages": pages}}))
            .await;
        bad.err().filter(|_| good["spec"]["size"] == 1)
    })
    .await;
    assert_eq!(fields(&refusal), ["spec.pages[]", "spec.pages[..up]", "spec.pages[no/file]"]);

    new.apply("new", "shop", json!({"image": "i", "secretName": "db"})).await.unwrap();
    assert_eq!(old.get("shop").await.unwrap()["spec"], json!({"image": "i", "pages": {}, "size": 1}));
    // A restore through the old version takes a dry run by the operator.
    let mut backup = old.get("shop").await.unwrap();
    backup["metadata"] = json!({"name": "restored", "annotations": backup["metadata"]["annotations"]});
    old.create(backup).await.unwrap();
    assert_eq!(new.get("restored").await.unwrap()["spec"]["secretName"], "db");
    old.apply("old", "shop", json!({"size": 3})).await.unwrap();
    new.apply("new", "shop", json!({"image": "j", "secretName": "db"})).await.unwrap();
    let shop = new.get("shop").await.unwrap();
    assert_eq!(shop["spec"], json!({"image": "j", "pages": {}, "replicas": 3, "secretName": "db"}));
    assert_eq!(shop["metadata"].get("annotations"), None);
    // To find what only the applier owned, the server converts the object with a null in place of `pages`.
    new.apply("new", "paged", json!({"image": "i"})).await.unwrap();
    old.edit("paged", json!({"spec": {"pages": {"index.html": "old"}}})).await.unwrap();
    let paged = new.apply("new", "paged", json!({"image": "j"})).await.unwrap();
    assert_eq!(paged["spec"], json!({"image": "j", "pages": {"index.html": "old"}, "replicas": 1}));
    let pages = json!({"index.html": noise(900_000)});
    new.apply("new", "large", json!({"image": "i", "pages": pages, "secretName": "db"})).await.unwrap();
    assert!(old.edit("large", json!({"spec": {"size": 2}})).await.unwrap()["spec"]["pages"] == pages);
    let large = new.get("large").await.unwrap();
    assert!(large["spec"] == json!({"image": "i", "pages": pages, "replicas": 2, "secretName": "db"}));
    let has_replicas = async |name: &str, count| {
        let deployment = site.api::<Deployment>().get_opt(name).await.unwrap();
        deployment.is_some_and(|deployment| deployment.spec.unwrap().replicas == Some(count))
    };
    until("the Deployment", async || has_replicas("shop", 3).await).await;
    operator.signal("TERM").await;
    assert_eq!(operator.exit().await.code(), Some(0), "{:?}", operator.stderr);
    let requests = env.requests_by(&account).await.unwrap().split_off(earlier);
    assert_eq!(requests.iter().find(|request| request.code == 403), None);

    let plain = Program::start(account.kubeconfig(), &["website", "--install-crd"]);
    let blog = json!({"metadata": {"name": "blog"}, "spec": {"image": "i", "replicas": 2}});
    until("the webhooks to be gone", async || new.create(blog.clone()).await.is_ok()).await;
    until("the Deployment", async || has_replicas("blog", 2).await).await;
    new.edit("shop", json!({"spec": {"replicas": 4}})).await.unwrap();
    until("an object with a manager in the old version", async || has_replicas("shop", 4).await).await;
    drop(plain);
}
