//! The line that a refused request shows, and what a review finds.

use k8s_openapi::api::{
    core::v1::{ConfigMap, ResourceQuota, Secret},
    rbac::v1::Role,
};
use kube::{Api, core::GroupVersionKind};
use remuda_generic::prelude::*;
use remuda_operator::Operator;
use remuda_testenv::Deployed;
use serde_json::json;

use super::manifests;
use crate::{
    controllers::{builder, config_map, from_json, merge, namespace},
    support::{env, eventually},
};

async fn deploy(ns: &str, declare: impl Fn(&SharedControllerFactory)) -> (Deployed, SharedControllerFactory) {
    let offline = builder(ns).offline();
    declare(&offline);
    let deployed = env().await.deploy(manifests(Operator::new(&offline), ns)).await.unwrap();
    let factory = builder(ns).connect(deployed.config()).await.unwrap();
    declare(&factory);
    (deployed, factory)
}

/// Makes five calls, and returns the lines that their errors show.
async fn lines(factory: &SharedControllerFactory, ns: &str) -> Vec<String> {
    let secrets = factory.controller::<Secret>();
    let untyped =
        factory.discover_controller(&GroupVersionKind::gvk("apps", "v1", "Deployment")).await.unwrap();
    let nothing = merge(json!({}));
    let errors = [
        secrets.get(ns, "s").await.err(),
        secrets.get("default", "s").await.err(),
        factory.controller::<ConfigMap>().list(None, &ListOptions::default()).await.err(),
        factory
            .controller::<ResourceQuota>()
            .patch_status(ns, "q", &nothing, &PatchParams::default())
            .await
            .err(),
        untyped.delete(ns, "d", &DeleteParams::default()).await.err(),
    ];
    errors
        .iter()
        .flatten()
        .filter_map(|error| Some(error.to_string().split('`').nth(1)?.to_owned()))
        .collect()
}

/// The source text of some declarations, and a function that makes them.
macro_rules! pasted {
    ($factory:ident => $($line:expr;)*) => {
        ([$(format!("{};", stringify!($line))),*], |$factory: &SharedControllerFactory| { $($line;)* })
    };
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_shows_the_line_that_mends_it() {
    let ns = namespace().await;
    let (expected, paste) = pasted! { factory =>
        factory.needs(Permission::on::<Secret>([Verb::Get]));
        factory.needs(Permission::on::<Secret>([Verb::Get]).in_namespace("default"));
        factory.needs(Permission::on::<ConfigMap>([Verb::List]).in_all_namespaces());
        factory.needs(Permission::on::<ResourceQuota>([Verb::Patch]).subresource("status"));
        factory.needs(Permission::on_resource("apps", "deployments", [Verb::Delete]));
    };
    let spare = |factory: &SharedControllerFactory| {
        factory.needs(Permission::on::<Secret>([Verb::Delete]).named("spare"));
    };
    let (deployed, factory) = deploy(&ns, spare).await;
    let squeezed = |lines: &[String]| lines.join("|").replace(char::is_whitespace, "");
    assert_eq!(squeezed(&lines(&factory, &ns).await), squeezed(&expected));
    let review = deployed.review().unwrap();
    assert_eq!(review.refused.len(), 5, "{review}");
    let unused: Vec<_> = review.unused.iter().map(ToString::to_string).collect();
    assert_eq!(unused, [format!("delete secrets spare in {ns}")]);

    let (deployed, factory) = deploy(&ns, paste).await;
    assert_eq!(lines(&factory, &ns).await, Vec::<String>::new());
    assert_eq!(deployed.review().unwrap().to_string(), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_quota_is_no_missing_permission() {
    let ns = namespace().await;
    let quotas = Api::<ResourceQuota>::namespaced(env().await.client().unwrap(), &ns);
    let none = json!({"configmaps": "0"});
    let quota = from_json(json!({"metadata": {"name": "q"}, "spec": {"hard": none}}));
    quotas.create(&Default::default(), &quota).await.unwrap();
    let status = merge(json!({"status": {"hard": none, "used": none}}));
    quotas.patch_status("q", &PatchParams::default(), &status).await.unwrap();
    let (deployed, factory) = deploy(&ns, |it| it.needs(Permission::on::<ConfigMap>([Verb::Create]))).await;

    let config_maps = factory.controller::<ConfigMap>();
    let full =
        async || config_maps.create(&config_map(&ns, "a", "")).await.err().filter(ClientError::is_forbidden);
    let said = eventually("the quota", full).await.to_string();
    assert!(said.contains("quota") && !said.contains("factory.needs") && !said.contains("grant"), "{said}");
    assert_eq!(deployed.review().unwrap().to_string(), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_role_shows_what_its_creator_must_hold() {
    let ns = namespace().await;
    let rule = json!({"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]});
    let role: Role = from_json(json!({"metadata": {"name": "r", "namespace": ns}, "rules": [rule]}));
    let create = |factory: &SharedControllerFactory| factory.needs(Permission::on::<Role>([Verb::Create]));
    let (deployed, factory) = deploy(&ns, create).await;
    let said = factory.controller::<Role>().create(&role).await.unwrap_err().to_string();
    let line = r#"`factory.needs(Permission::on_resource("", "pods", [Verb::Get]).subresource("log"));`"#;
    assert!(said.contains(line), "{said}");
    assert_eq!(deployed.review().unwrap().refused.len(), 1);

    let both = |factory: &SharedControllerFactory| {
        create(factory);
        factory.needs(Permission::on_resource("", "pods", [Verb::Get]).subresource("log"));
    };
    deploy(&ns, both).await.1.controller::<Role>().create(&role).await.unwrap();
}
