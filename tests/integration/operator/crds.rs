//! Installing CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, core::GroupVersionKind};
use remuda_generic::prelude::*;
use remuda_operator::{Error, Operator, allow_drops, install_crds};
use remuda_testenv::{Fault, FaultProxy, Match};
use serde_json::{Value, json};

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

#[tokio::test(flavor = "multi_thread")]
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
    assert_eq!(json!(after.spec.versions[0].schema)["openAPIV3Schema"], strings(&["colour", "size"]));
    assert_eq!(after.labels(), before.labels());
    let exact = crd(group, "gadgets", "Gadget", "colour");
    install_crds(factory.rest(), [allow_drops(exact.clone())]).await.unwrap();
    let after = api.get(name).await.unwrap();
    assert_eq!(after.spec.versions, exact.spec.versions);
    assert!(after.annotations().is_empty());

    let error = install_crds(factory.rest(), [crd(group, "others", "Other", "size")]).await.unwrap_err();
    assert!(error.to_string().contains(r#"grant "patch""#), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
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

#[tokio::test(flavor = "multi_thread")]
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

pub(super) fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

pub(super) fn strings(names: &[&str]) -> Value {
    object(names.iter().map(|name| (*name, json!({"type": "string"}))).collect())
}

pub(super) fn with(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub(super) fn version(name: &str, storage: bool, spec: Value) -> Value {
    let schema = json!({"openAPIV3Schema": object(json!({"spec": spec}))});
    json!({"name": name, "served": true, "storage": storage, "schema": schema})
}

/// The releases of one CRD, installed through a proxy.
pub(super) struct Releases {
    pub group: String,
    pub proxy: FaultProxy,
    pub factory: SharedControllerFactory,
}

impl Releases {
    pub async fn new(test: &str) -> Self {
        let proxy = FaultProxy::start(env().await.config()).await.unwrap();
        let factory = SharedControllerFactory::builder().connect(proxy.config()).await.unwrap();
        Self { group: format!("{test}.example.com"), proxy, factory }
    }

    pub fn crd(&self, spec: Value) -> CustomResourceDefinition {
        from_json(with(json!(crd(&self.group, "gadgets", "Gadget", "unused")), json!({"spec": spec})))
    }

    async fn try_install(&self, versions: &[&Value]) -> Result<(), Error> {
        install_crds(self.factory.rest(), [self.crd(json!({"versions": versions}))]).await
    }

    /// Returns the versions that the cluster has afterwards.
    pub async fn install(&self, versions: &[&Value]) -> Value {
        self.try_install(versions).await.unwrap();
        self.live().await["versions"].take()
    }

    pub async fn live(&self) -> Value {
        json!(api().await.get(&format!("gadgets.{}", self.group)).await.unwrap().spec)
    }

    pub fn writes(&self) -> usize {
        self.proxy.count(Match::writes()) - self.proxy.count(Match::writes().query_contains("dryRun"))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_release_drops_nothing_and_writes_nothing() {
    let releases = Releases::new("older").await;
    let old = object(json!({
        "list": {"type": "array", "items": strings(&["a"])},
        "map": {"type": "object", "additionalProperties": strings(&["a"])},
        "free": {"type": "object"},
        "mode": {"type": "string", "enum": ["a"]},
        "count": {"type": "integer", "maximum": 5.0},
        "grown": {"type": "string"},
        "source": with(strings(&["a"]), json!({"oneOf": [{"required": ["a"]}]})),
    }));
    let new = with(
        old.clone(),
        object(json!({
            "list": {"items": strings(&["b"])},
            "map": {"additionalProperties": strings(&["b"])},
            "free": {"x-kubernetes-preserve-unknown-fields": true},
            "mode": {"enum": ["b", "a"]},
            "count": {"maximum": 9.0},
            "grown": strings(&["a"]),
            "source": with(strings(&["b"]), json!({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})),
            "added": {"type": "string", "default": "a"},
        })),
    );
    let old = version("v1", true, with(old, json!({"required": ["mode"]})));
    let column = json!({"name": "Added", "type": "string", "jsonPath": ".spec.added"});
    let extras = json!({"subresources": {"status": {}}, "additionalPrinterColumns": [column]});
    let new = with(version("v1", true, new), extras);
    releases.install(&[&old]).await;
    assert_eq!(releases.install(&[&new]).await, json!([new]));

    let writes = releases.writes();
    for release in [&old, &new] {
        assert_eq!(releases.install(&[release]).await, json!([new]));
    }
    assert_eq!(releases.writes(), writes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_adds_and_lacks_gets_both_and_one_that_lacks_nothing_may_tighten() {
    let releases = Releases::new("both").await;
    let release = |fields: &[&str], required: &[&str], modes: &[&str]| {
        let mode = json!({"mode": {"type": "string", "enum": modes}});
        version("v1", true, with(strings(fields), json!({"required": required, "properties": mode})))
    };
    releases.install(&[&release(&["a", "b"], &["a", "b"], &["x", "y"])]).await;
    let merged = releases.install(&[&release(&["b", "c"], &["b", "c"], &["y", "z"])]).await;
    assert_eq!(merged, json!([release(&["a", "b", "c"], &["b", "c"], &["y", "z", "x"])]));
    let tighter = release(&["a", "b", "c"], &["a", "mode"], &["x", "y", "z"]);
    assert_eq!(releases.install(&[&tighter]).await, json!([tighter]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolled_back_release_runs_and_leaves_the_newer_storage_version() {
    let releases = Releases::new("rollback").await;
    let alpha = |storage| version("v1alpha1", storage, strings(&["a"]));
    let stable = |storage| version("v1", storage, strings(&["a", "b"]));
    let both = json!([alpha(false), stable(true)]);
    releases.install(&[&alpha(true)]).await;
    assert_eq!(releases.install(&[&stable(true)]).await, both);
    let writes = releases.writes();
    assert_eq!(releases.install(&[&alpha(true)]).await, both);
    assert_eq!(releases.install(&[&alpha(true), &stable(false)]).await, both);
    assert_eq!(releases.install(&[&with(alpha(false), json!({"served": false})), &stable(true)]).await, both);
    assert_eq!(releases.writes(), writes);
    let old_kind = GroupVersionKind::gvk(&releases.group, "v1alpha1", "Gadget");
    let gadgets = outsider().await.discover_controller(&old_kind).await.unwrap();
    gadgets.list(None, &ListOptions::default()).await.unwrap();

    let only_stable = allow_drops(releases.crd(json!({"versions": [stable(true)]})));
    let error = install_crds(releases.factory.rest(), [only_stable]).await.unwrap_err();
    assert!(error.to_string().contains("storedVersions"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conversion_webhook_stays_with_its_versions() {
    let releases = Releases::new("webhook").await;
    let versions = [version("v1", true, strings(&["a"])), version("v2", false, strings(&["b"]))];
    // With no objects, the server never calls it.
    let service = json!({"namespace": "default", "name": "converter", "port": 443});
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}});
    let conversion = json!({"strategy": "Webhook", "webhook": webhook});
    let new = releases.crd(json!({"versions": versions, "conversion": conversion}));
    install_crds(releases.factory.rest(), [new]).await.unwrap();
    assert_eq!(releases.install(&[&versions[0]]).await, json!(versions));
    assert_eq!(releases.live().await["conversion"], conversion);
}

#[tokio::test(flavor = "multi_thread")]
async fn schemas_that_do_not_combine_stop_only_a_release_that_adds_something() {
    let releases = Releases::new("clashing").await;
    let ports = |fields: &[&str]| {
        let items = with(strings(fields), json!({"required": fields}));
        let keys = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": fields});
        version("v1", true, with(json!({"type": "array", "items": items}), keys))
    };
    let new = releases.install(&[&ports(&["a", "b"])]).await;
    assert_eq!(releases.install(&[&ports(&["a"])]).await, new);
    let other = version("v2", false, strings(&["a"]));
    let error = releases.try_install(&[&ports(&["a"]), &other]).await.unwrap_err();
    assert!(error.to_string().contains("allow_drops"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_that_create_or_update_at_once_lose_no_field() {
    let releases = Releases::new("racing").await;
    let fields = ["a", "b", "c", "d", "e", "f", "g", "h"];
    for end in [4, 8] {
        let replicas = fields[end - 4..end].iter().map(async |field| {
            releases.try_install(&[&version("v1", true, strings(&[field]))]).await.unwrap();
        });
        futures::future::join_all(replicas).await;
        assert_eq!(releases.live().await["versions"], json!([version("v1", true, strings(&fields[..end]))]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_run_while_their_crd_is_being_deleted_and_it_is_installed_again_afterwards() {
    let ns = crate::controllers::namespace().await;
    let definition = crd("terminating.example.com", "gadgets", "Gadget", "size");
    let name = definition.name_any();
    env().await.install_crds([definition.clone()]).await.unwrap();
    let gvk = GroupVersionKind::gvk("terminating.example.com", "v1", "Gadget");
    let factory = crate::controllers::factory(&ns).await;
    let gadgets = factory.discover_controller(&gvk).await.unwrap();
    let mut held = kube::api::DynamicObject::new("held", gadgets.resource_type().api()).within(&ns);
    held.finalizers_mut().push("wrangler.cattle.io/tidy".into());
    gadgets.create(&held).await.unwrap();
    let old_uid = api().await.get(&name).await.unwrap().uid();
    api().await.delete(&name, &DeleteParams::default()).await.unwrap();

    // A program that installs its CRDs by itself is not held up either.
    install_crds(factory.rest(), [definition.clone()]).await.unwrap();
    gadgets.on_remove("tidy", async |_, _| Ok(None)).unwrap();
    let operator = Operator::new(&factory).crds([definition]).listen("127.0.0.1:0").unwrap();
    let address = operator.local_addr().unwrap();
    let operator = Operating::spawn(operator);
    until("a new CRD", async || api().await.get(&name).await.is_ok_and(|crd| crd.uid() != old_uid)).await;
    answers(address, "/readyz", 200, "ok").await;
    operator.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn conditions_stay_unkeyed_while_another_release_may_omit_their_type() {
    let releases = Releases::new("unkeyed").await;
    let release = |field: &str| {
        let conditions = json!({"type": "array", "items": strings(&["type", "status"])});
        let status = object(json!({"status": object(json!({"conditions": conditions}))}));
        with(version("v1", true, strings(&[field])), json!({"schema": {"openAPIV3Schema": status}}))
    };
    let list_type = async || {
        let fields = releases.live().await["versions"][0]["schema"]["openAPIV3Schema"]["properties"].take();
        fields["status"]["properties"]["conditions"]["x-kubernetes-list-type"].clone()
    };
    api()
        .await
        .create(&Default::default(), &releases.crd(json!({"versions": [release("a")]})))
        .await
        .unwrap();
    releases.install(&[&release("b")]).await;
    assert_eq!(list_type().await, Value::Null);
    releases.install(&[&with(release("a"), release("b"))]).await;
    assert_eq!(list_type().await, "map");
    releases.install(&[&release("c")]).await;
    assert_eq!(list_type().await, "map");
}
