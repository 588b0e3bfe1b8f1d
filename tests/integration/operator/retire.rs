//! Retiring a version of a CRD, and dropping it.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject},
    core::GroupVersionKind,
};
use remuda_generic::{prelude::*, rest::Rest};
use remuda_operator::{
    Error, Operator, Retirement, RetirementProgress, allow_drops, install_crds, retire_version,
};
use remuda_testenv::{Fault, FaultProxy, Match, Method, TestEnv, eventually_within};
use remuda_webhook::Webhooks;
use serde_json::{Value, json};

use super::{Arena, GLACIAL, Operating};
use crate::{
    controllers::{from_json, merge, outsider, until},
    logs::Logs,
    program::Program,
    support::env,
};

const OLD: &str = "v1alpha1";
const NEW: &str = "v1";
const PATIENCE: Duration = Duration::from_secs(600);

/// A kind of one test's own, and a proxy through which its operator works with only the documented rights.
struct Gadgets<'a> {
    env: &'a TestEnv,
    group: String,
    name: String,
    namespaces: [String; 2],
    admin: Rest,
    proxy: FaultProxy,
}

impl<'a> Gadgets<'a> {
    /// With `count` objects in the old version, every other one made by a server-side apply.
    async fn stored(env: &'a TestEnv, test: &str, count: usize) -> Self {
        let group = format!("{test}.retire.example.com");
        let name = format!("gadgets.{group}");
        let crds = "apiextensions.k8s.io";
        let rules = json!([
            {"apiGroups": [crds], "resources": ["customresourcedefinitions"], "resourceNames": [name], "verbs": ["list", "watch"]},
            {"apiGroups": [crds], "resources": ["customresourcedefinitions/status"], "resourceNames": [name], "verbs": ["patch"]},
            {"apiGroups": [group], "resources": ["gadgets"], "verbs": ["get", "list", "patch"]},
            {"apiGroups": [group], "resources": ["gadgets/status"], "verbs": ["patch"]},
        ]);
        let user = env.user("retirer", None, from_json(rules)).await.unwrap();
        let gadgets = Self {
            env,
            group,
            name,
            namespaces: [env.namespace().await.unwrap(), env.namespace().await.unwrap()],
            admin: Rest::new(env.client().unwrap()),
            proxy: FaultProxy::start(user.config()).await.unwrap(),
        };
        env.install_crds([gadgets.crd(&[OLD])]).await.unwrap();
        let create = async |at: usize| {
            let object = gadgets.object(OLD, at, json!({"size": at, "colour": "red"}));
            match at % 2 {
                0 => {
                    drop(gadgets.api(OLD, at).create(&Default::default(), &from_json(object)).await.unwrap())
                }
                _ => drop(gadgets.server_side_apply(OLD, at, object).await),
            }
        };
        stream::iter(0..count).for_each_concurrent(4, create).await;
        gadgets
    }

    /// The last version is the storage version.
    fn crd(&self, versions: &[&str]) -> CustomResourceDefinition {
        let free = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": free, "status": free}}});
        let version = |name: &&str| {
            let storage = Some(name) == versions.last();
            json!({"name": name, "served": true, "storage": storage, "schema": schema, "subresources": {"status": {}}})
        };
        let spec = json!({
            "group": self.group, "scope": "Namespaced", "names": {"plural": "gadgets", "kind": "Gadget"},
            "versions": versions.iter().map(version).collect::<Vec<_>>(),
        });
        from_json(json!({"metadata": {"name": self.name}, "spec": spec}))
    }

    fn object(&self, version: &str, at: usize, spec: Value) -> Value {
        let api_version = format!("{}/{version}", self.group);
        json!({"apiVersion": api_version, "kind": "Gadget", "metadata": {"name": format!("g{at}")}, "spec": spec})
    }

    fn resource(&self, version: &str) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(&self.group, version, "Gadget"))
    }

    fn api(&self, version: &str, at: usize) -> Api<DynamicObject> {
        Api::namespaced_with(self.admin.client().clone(), &self.namespaces[at % 2], &self.resource(version))
    }

    async fn server_side_apply(&self, version: &str, at: usize, object: Value) -> DynamicObject {
        let params = PatchParams::apply("gitops");
        self.api(version, at).patch(&format!("g{at}"), &params, &Patch::Apply(object)).await.unwrap()
    }

    fn crds(&self) -> Api<CustomResourceDefinition> {
        Api::all(self.admin.client().clone())
    }

    async fn edit_crd(&self, spec: Value) {
        self.crds().patch(&self.name, &PatchParams::default(), &merge(json!({"spec": spec}))).await.unwrap();
    }

    async fn stored_versions(&self) -> Vec<String> {
        self.crds().get(&self.name).await.unwrap().status.unwrap().stored_versions.unwrap()
    }

    async fn upgrade(&self) {
        install_crds(&self.admin, [self.crd(&[OLD, NEW])]).await.unwrap();
    }

    async fn retire(&self) -> (SharedControllerFactory, Retirement, Operating) {
        let factory = SharedControllerFactory::builder().connect(self.proxy.config()).await.unwrap();
        let retirement = retire_version(&factory, &self.name, OLD);
        let operating = Operating::spawn(Operator::new(&factory));
        (factory, retirement, operating)
    }

    /// Drops the old version, and reads every object. The server cannot read one that is stored in that version.
    async fn drop_old_version(&self) -> Vec<DynamicObject> {
        install_crds(&self.admin, [allow_drops(self.crd(&[NEW]))]).await.unwrap();
        until("the old version to go", async || self.api(OLD, 0).list(&Default::default()).await.is_err())
            .await;
        let all = Api::<DynamicObject>::all_with(self.admin.client().clone(), &self.resource(NEW));
        let objects = all.list(&Default::default()).await.unwrap().items;
        let entries = objects.iter().flat_map(|object| object.managed_fields());
        assert!(entries.into_iter().all(|entry| entry.api_version.as_ref().unwrap().ends_with(NEW)));
        objects
    }
}

fn rewrites() -> Match {
    Match::method(Method::PATCH).path_contains("/gadgets/")
}

async fn finished(retirement: &Retirement) {
    let outcome = tokio::time::timeout(PATIENCE, retirement.finished()).await;
    outcome.unwrap_or_else(|_| panic!("{}", retirement.progress())).unwrap();
}

async fn blocked(retirement: &Retirement, cause: &str) {
    let is_blocked = async || {
        matches!(retirement.progress(), RetirementProgress::Blocked(text) if text.contains(cause))
            .then_some(())
    };
    eventually_within(PATIENCE, cause, is_blocked).await.unwrap();
}

/// The kind of the next test, whose new version calls the size `replicas`.
mod thousand {
    use kube::CustomResource;
    use serde::{Deserialize, Serialize};

    #[derive(Clone, Debug, Serialize, Deserialize, CustomResource)]
    #[kube(group = "thousand.retire.example.com", version = "v1alpha1", kind = "Gadget", root = "Old")]
    #[kube(namespaced, schema = "disabled")]
    pub struct OldSpec {
        size: usize,
        colour: Option<String>,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, CustomResource)]
    #[kube(group = "thousand.retire.example.com", version = "v1", kind = "Gadget", root = "Hub")]
    #[kube(namespaced, schema = "disabled")]
    pub struct HubSpec {
        replicas: usize,
        colour: Option<String>,
    }

    impl From<Old> for Hub {
        fn from(old: Old) -> Self {
            Self::new("", HubSpec { replicas: old.spec.size, colour: old.spec.colour })
        }
    }

    impl From<Hub> for Old {
        fn from(new: Hub) -> Self {
            Self::new("", OldSpec { size: new.spec.replicas, colour: new.spec.colour })
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_objects_outlive_their_version_although_the_rewrite_is_killed() {
    let gadgets = Gadgets::stored(env().await, "thousand", 1000).await;
    // Another replica of the new release, which installs its CRD and converts throughout.
    let converter = outsider().await;
    let webhooks = Webhooks::new("thousand").convert::<thousand::Old, thousand::Hub>();
    let webhooks = gadgets.env.run_webhooks(&converter, webhooks, [gadgets.crd(&[OLD, NEW])]).await.unwrap();
    let early =
        install_crds(&gadgets.admin, [allow_drops(gadgets.crd(&[NEW]))]).await.unwrap_err().to_string();
    assert!(early.contains("drops version v1alpha1") && early.contains("retire_version"), "{early}");

    let second_page = gadgets.proxy.hold(Match::list().query_contains("continue="));
    let mut killed = Program::start(gadgets.proxy.kubeconfig(), &["retire", &gadgets.name, OLD]);
    let is_through =
        async || killed.stderr.all().concat().contains("200 of 1000 objects rewritten").then_some(());
    eventually_within(PATIENCE, "the first page", is_through).await.unwrap();
    let one_write = gadgets.proxy.hold(rewrites());
    second_page.release();
    one_write.arrived().await.unwrap();
    killed.signal("KILL").await;
    killed.exit().await;
    drop(one_write);
    assert_eq!(gadgets.stored_versions().await, [OLD, NEW]);

    // A replica of the old release starts meanwhile.
    install_crds(&gadgets.admin, [gadgets.crd(&[OLD])]).await.unwrap();
    let (_, retirement, operating) = gadgets.retire().await;
    finished(&retirement).await;
    operating.stop().await.unwrap();
    assert_eq!(gadgets.stored_versions().await, [NEW]);

    let objects = gadgets.drop_old_version().await;
    webhooks.stop().await.unwrap();
    assert_eq!(objects.len(), 1000);
    let check = async |object: &DynamicObject| {
        let at: usize = object.name_any()[1..].parse().unwrap();
        assert_eq!(object.data["spec"], json!({"replicas": at, "colour": "red"}));
        assert_eq!(object.metadata.generation, Some(1));
        let desired = gadgets.object(NEW, at, json!({"replicas": at + 1}));
        let applied = gadgets.server_side_apply(NEW, at, desired).await;
        // An apply still owns what it set in the old version, and so removes what it now leaves out.
        let colour = at.is_multiple_of(2).then_some("red");
        assert_eq!(applied.data["spec"]["colour"].as_str(), colour);
        assert_eq!(applied.data["spec"]["replicas"], at + 1);
        assert!(!json!(applied.managed_fields()).to_string().contains("before-first-apply"));
    };
    stream::iter(&objects).for_each_concurrent(4, check).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rewrite_that_stored_nothing_is_made_again_and_a_later_run_cleans_up_after_old_clients() {
    let gadgets = Gadgets::stored(env().await, "late", 4).await;
    let (factory, retirement, _aborted) = gadgets.retire().await;
    blocked(&retirement, "it is the storage version").await;
    factory.abort();
    assert!(matches!(retirement.finished().await, Err(Error::NotRetired { .. })));
    let (_, retirement, operating) = gadgets.retire().await;
    blocked(&retirement, "it is the storage version").await;
    // As an API server answers that has not learnt of the new storage version.
    gadgets.proxy.inject(rewrites().times(4), Fault::Status { code: 200, retry_after: None });
    gadgets.upgrade().await;
    finished(&retirement).await;
    operating.stop().await.unwrap();

    let edit = merge(json!({"spec": {"colour": "blue"}}));
    gadgets.api(OLD, 0).patch("g0", &PatchParams::default(), &edit).await.unwrap();
    let before = gadgets.proxy.count(Match::writes());
    let (_, retirement, operating) = gadgets.retire().await;
    finished(&retirement).await;
    operating.stop().await.unwrap();
    assert_eq!(gadgets.proxy.count(Match::writes()), before + 1);
    assert_eq!(gadgets.drop_old_version().await.len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_change_of_the_storage_version_voids_a_rewrite() {
    let logs = Logs::capture();
    let gadgets = Gadgets::stored(env().await, "guard", 2).await;
    gadgets.upgrade().await;
    let trims = || Match::method(Method::PATCH).path_contains("/customresourcedefinitions/");
    let trim = gadgets.proxy.hold(trims());
    let (_, retirement, _operating) = gadgets.retire().await;
    let arrival = async |count| {
        let has_come = async || (gadgets.proxy.count(trims()) == count).then_some(());
        eventually_within(PATIENCE, "the trim", has_come).await.unwrap();
    };
    arrival(1).await;
    // An installer that knows no better goes back, an object is stored, and the next one goes forward again.
    gadgets.edit_crd(json!({"versions": gadgets.crd(&[NEW, OLD]).spec.versions})).await;
    let object = gadgets.object(OLD, 2, json!({}));
    gadgets.server_side_apply(OLD, 2, object).await;
    gadgets.edit_crd(json!({"versions": gadgets.crd(&[OLD, NEW]).spec.versions})).await;
    let second_trim = gadgets.proxy.hold(trims());
    trim.release();
    logs.has(&["storage version may have changed"]).await;
    assert_eq!(gadgets.stored_versions().await, [OLD, NEW]);

    arrival(2).await;
    // These change the generation as a new caBundle does.
    for category in ["one", "two", "three"] {
        gadgets.edit_crd(json!({"names": {"categories": [category]}})).await;
    }
    let before = gadgets.proxy.count(rewrites());
    second_trim.release();
    finished(&retirement).await;
    assert_eq!(gadgets.proxy.count(rewrites()), before);
    assert_eq!(gadgets.drop_old_version().await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_admission_refuses_is_named_and_keeps_the_version_stored() {
    let gadgets = Gadgets::stored(env().await, "admission", 4).await;
    // With no managedFields to clean, a write through `status` is enough for this one.
    let clear = merge(json!({"metadata": {"managedFields": [{}]}}));
    gadgets.api(OLD, 0).patch("g0", &PatchParams::default(), &clear).await.unwrap();
    gadgets.upgrade().await;
    let rule = json!({"apiGroups": [gadgets.group], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["gadgets"]});
    let policy = json!({"metadata": {"name": gadgets.group}, "spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "object.spec.size > 1", "message": "too small"}],
    }});
    let binding = json!({"metadata": {"name": gadgets.group}, "spec": {"policyName": gadgets.group, "validationActions": ["Deny"]}});
    let client = gadgets.env.client().unwrap();
    let policies = Api::<ValidatingAdmissionPolicy>::all(client.clone());
    policies.create(&Default::default(), &from_json(policy)).await.unwrap();
    let bindings = Api::<ValidatingAdmissionPolicyBinding>::all(client);
    bindings.create(&Default::default(), &from_json(binding)).await.unwrap();
    let trial = PatchParams::default().dry_run();
    until("the policy", async || {
        let answer = gadgets.api(NEW, 1).patch("g1", &trial, &merge(json!({}))).await;
        answer.is_err_and(|error| error.to_string().contains("too small"))
    })
    .await;

    let logs = Logs::capture();
    let (_, retirement, _operating) = gadgets.retire().await;
    logs.has(&["1 of its objects could not be rewritten", "/g1", "too small"]).await;
    assert_eq!(gadgets.stored_versions().await, [OLD, NEW]);
    gadgets.api(NEW, 1).delete("g1", &DeleteParams::default()).await.unwrap();
    finished(&retirement).await;
    assert_eq!(gadgets.drop_old_version().await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_whose_token_expires_goes_on_where_it_was() {
    let env = TestEnv::builder().watch_cache(false).start().await.unwrap();
    let gadgets = Gadgets::stored(&env, "expired", 205).await;
    gadgets.upgrade().await;
    let later_pages = || Match::list().query_contains("continue=");
    let second_page = gadgets.proxy.hold(later_pages());
    let (_, retirement, _operating) = gadgets.retire().await;
    let has_come = async || (gadgets.proxy.count(later_pages()) == 1).then_some(());
    eventually_within(PATIENCE, "the second page", has_come).await.unwrap();
    env.compact().await.unwrap();
    second_page.release();
    finished(&retirement).await;
    // Two rounds, and one page that was asked for twice.
    assert_eq!(gadgets.proxy.count(rewrites()), 2 * 205);
    assert_eq!(gadgets.proxy.count(later_pages()), 3);
    assert_eq!(gadgets.drop_old_version().await.len(), 205);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_retires_nothing_until_it_leads() {
    let gadgets = Gadgets::stored(env().await, "standby", 0).await;
    gadgets.upgrade().await;
    let arena = Arena::new().await;
    arena.give_to_rival(900).await;
    let proxy = FaultProxy::start(gadgets.env.config()).await.unwrap();
    let factory = SharedControllerFactory::builder().connect(proxy.config()).await.unwrap();
    let retirement = retire_version(&factory, &gadgets.name, OLD);
    let _operating = Operating::spawn(Operator::new(&factory).leader_election(arena.election(GLACIAL)));
    until("the campaign", async || proxy.count(Match::watch().path_contains("/leases")) > 0).await;
    assert_eq!(proxy.count(Match::any().path_contains("customresourcedefinitions")), 0);
    arena.edit(json!({"holderIdentity": null})).await;
    finished(&retirement).await;
    assert_eq!(gadgets.stored_versions().await, [NEW]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_install_keeps_the_ca_bundle_and_drops_the_webhook_with_the_last_other_version() {
    // With no objects, the server never calls the webhook.
    let gadgets = Gadgets::stored(env().await, "bundle", 0).await;
    let der = BASE64_STANDARD.encode(&gadgets.env.config().root_cert.unwrap()[0]);
    let pem = format!("-----BEGIN CERTIFICATE-----\n{der}\n-----END CERTIFICATE-----\n");
    let conversion = |bundle: Option<&str>| {
        let service = json!({"namespace": "default", "name": "converter", "port": 443});
        let mut client = json!({"service": service});
        if let Some(bundle) = bundle {
            client["caBundle"] = BASE64_STANDARD.encode(bundle).into();
        }
        json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client}})
    };
    let release = |conversion: Value| {
        let mut crd = gadgets.crd(&[OLD, NEW]);
        crd.spec.conversion = from_json(conversion);
        crd
    };
    let install = async |crd| {
        install_crds(&gadgets.admin, [crd]).await.unwrap();
        json!(gadgets.crds().get(&gadgets.name).await.unwrap().spec.conversion)
    };
    assert_eq!(install(release(conversion(Some(&pem)))).await, conversion(Some(&pem)));
    for without in [conversion(None), conversion(Some("\n")), Value::Null] {
        assert_eq!(install(release(without.clone())).await, conversion(Some(&pem)));
        assert_eq!(install(allow_drops(release(without))).await, conversion(Some(&pem)));
    }
    let rotated = conversion(Some(&pem.repeat(2)));
    gadgets.edit_crd(json!({"conversion": rotated})).await;
    assert_eq!(install(release(conversion(None))).await, rotated);

    finished(&gadgets.retire().await.1).await;
    assert_eq!(install(allow_drops(gadgets.crd(&[NEW]))).await, json!({"strategy": "None"}));
}
