//! Installing CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, core::GroupVersionKind};
use remuda_generic::prelude::*;
use remuda_operator::{Operator, install_crds};
use remuda_testenv::{Fault, FaultProxy, Match};
use serde_json::json;

use super::{Operating, answers};
use crate::{
    controllers::{from_json, merge, outsider, until},
    support::env,
};

fn crd(group: &str, plural: &str, kind: &str, field: &str) -> CustomResourceDefinition {
    let schema = json!({"type": "object", "properties": {field: {"type": "string"}}});
    from_json(json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    }))
}

async fn api() -> Api<CustomResourceDefinition> {
    Api::all(env().await.client().unwrap())
}

#[tokio::test]
async fn a_crd_is_served_on_return_and_is_updated_only_when_it_differs() {
    let (group, name) = ("install.example.com", "gadgets.install.example.com");
    let rule = json!([{
        "apiGroups": ["apiextensions.k8s.io"], "resources": ["customresourcedefinitions"],
        "resourceNames": [name], "verbs": ["create", "patch"],
    }]);
    let user = env().await.user("installer", None, from_json(rule)).await.unwrap();
    let factory = SharedControllerFactory::new(user.client().unwrap());
    let install = async |field| install_crds(factory.rest(), [crd(group, "gadgets", "Gadget", field)]).await;
    tokio::try_join!(install("size"), install("size")).unwrap();
    let gadgets = outsider().await.discover_controller(&GroupVersionKind::gvk(group, "v1", "Gadget")).await;
    gadgets.unwrap().list(None, &ListOptions::default()).await.unwrap();

    let api = api().await;
    let label = merge(json!({"metadata": {"labels": {"team": "shop"}}}));
    let before = api.patch(name, &PatchParams::default(), &label).await.unwrap();
    install("size").await.unwrap();
    assert_eq!(api.get(name).await.unwrap().resource_version(), before.resource_version());
    install("colour").await.unwrap();
    let after = api.get(name).await.unwrap();
    assert_eq!(after.spec.versions, crd(group, "gadgets", "Gadget", "colour").spec.versions);
    assert_eq!(after.labels(), before.labels());

    let error = install_crds(factory.rest(), [crd(group, "others", "Other", "size")]).await.unwrap_err();
    assert!(error.to_string().contains(r#"grant "patch""#), "{error}");
}

#[tokio::test]
async fn a_crd_that_is_invalid_or_whose_names_are_taken_is_refused_with_the_cause() {
    let (factory, group) = (outsider().await, "clash.example.com");
    install_crds(factory.rest(), [crd(group, "firsts", "Same", "size")]).await.unwrap();
    for (plural, kind, cause) in
        [("seconds", "Same", "already in use"), ("thirds", "no kind", "spec.names.kind")]
    {
        let error =
            install_crds(factory.rest(), [crd(group, plural, kind, "size")]).await.unwrap_err().to_string();
        assert!(error.contains(plural) && error.contains(cause), "{error}");
    }
    api().await.delete("seconds.clash.example.com", &DeleteParams::default()).await.unwrap();
}

#[tokio::test]
async fn an_operator_is_not_ready_until_its_crd_is_installed_through_an_outage() {
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = SharedControllerFactory::builder().connect(proxy.config()).await.unwrap();
    let outage = proxy.inject(Match::writes(), Fault::Status { code: 500, retry_after: None });
    let operator = Operator::new(&factory).crds([crd("late.example.com", "gadgets", "Gadget", "size")]);
    let operator = operator.listen("127.0.0.1:0").unwrap();
    let (address, operator) = (operator.local_addr().unwrap(), Operating::spawn(operator));
    until("a retry", async || outage.hits() > 1).await;
    answers(address, "/readyz", 503, "installing CRDs").await;
    outage.remove();
    answers(address, "/readyz", 200, "ok").await;
    api().await.get("gadgets.late.example.com").await.unwrap();
    operator.stop().await.unwrap();
}
