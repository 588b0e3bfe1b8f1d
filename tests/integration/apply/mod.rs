//! Apply, on a real server.

mod admission;
mod adoption;
mod apply_set;
mod caches;
mod changes;
mod chart_hooks;
mod child_options;
mod contents;
mod fields;
mod format_1;
mod format_2;
mod generating;
mod immutable;
mod keep_marks;
mod kinds;
mod lists;
mod load;
mod membership;
mod mocked;
mod options;
mod order;
mod owners;
mod parents;
mod readiness;
mod reconciler;
mod replace;
mod reported;
mod restore;
mod rollout;
mod room;
mod secrets;
mod selectors;
mod stages;
mod strangers;
mod successors;
mod takeover;
mod teardown;
mod transitions;
mod user_patches;
mod wrangler;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    api::{DeleteParams, DynamicObject, Patch},
    core::{GroupVersion, GroupVersionKind},
};
use remuda_apply::{Apply, Error, ObjectSet, Report};
use remuda_generic::{KindOptions, SharedControllerFactory};
use remuda_rest::{Key, ResourceType, Rest};
use remuda_testenv::{FaultProxy, Match, TestEnv};
use serde_json::{Value, json};

use crate::support::env;

/// A namespace, a proxy through which apply works, and a direct line for everyone else.
struct Bench {
    env: &'static TestEnv,
    namespace: String,
    proxy: FaultProxy,
    admin: Rest,
}

impl Bench {
    async fn new() -> Self {
        Self::on(env().await).await
    }

    async fn on(env: &'static TestEnv) -> Self {
        let (namespace, proxy) =
            (env.namespace().await.unwrap(), FaultProxy::start(env.config()).await.unwrap());
        Self { env, namespace, proxy, admin: rest(env.config()) }
    }

    /// A set of this test's own, as a new process would see it.
    fn strict(&self) -> Apply {
        Apply::new(rest(self.proxy.config()))
            .with_set_id(&self.namespace)
            .with_default_namespace(&self.namespace)
    }

    fn apply(&self) -> Apply {
        self.strict().with_dynamic_lookup()
    }

    /// A factory that works through the proxy.
    async fn factory(&self, defaults: KindOptions) -> SharedControllerFactory {
        SharedControllerFactory::builder().defaults(defaults).connect(self.proxy.config()).await.unwrap()
    }

    /// The writes that apply has sent, dry runs apart.
    fn writes(&self) -> usize {
        self.proxy.count(Match::writes()) - self.proxy.count(Match::writes().query_contains("dryRun"))
    }

    async fn locate(&self, object: &Value) -> (ResourceType, Key) {
        let resource = self.admin.resolve(&gvk(object)).await.unwrap();
        let meta = object.get("metadata").unwrap_or(object);
        let namespace = meta["namespace"].as_str().unwrap_or(&self.namespace);
        let key = Key::new(resource.is_namespaced().then_some(namespace), meta["name"].as_str().unwrap());
        (resource, key)
    }

    async fn create(&self, object: &Value) -> Value {
        let (resource, key) = self.locate(object).await;
        self.admin.create(&resource, &key, object, &Default::default()).await.unwrap().decode().unwrap()
    }

    async fn find(&self, object: &Value) -> Option<Value> {
        let (resource, key) = self.locate(object).await;
        self.admin.get_opt(&resource, &key).await.unwrap().map(|raw| raw.decode().unwrap())
    }

    async fn get(&self, object: &Value) -> Value {
        self.find(object).await.unwrap_or_else(|| panic!("{} is missing", object["metadata"]))
    }

    async fn exists(&self, object: &Value) -> bool {
        self.find(object).await.is_some()
    }

    async fn uid(&self, object: &Value) -> Value {
        self.get(object).await["metadata"]["uid"].take()
    }

    async fn patch(&self, object: &Value, patch: Patch<Value>) {
        let (resource, key) = self.locate(object).await;
        let params = kube::api::PatchParams { field_manager: Some("rival".into()), ..Default::default() };
        self.admin.patch(&resource, &key, None, &patch, &params).await.unwrap();
    }

    async fn edit(&self, object: &Value, patch: Value) {
        self.patch(object, Patch::Merge(patch)).await;
    }

    async fn delete(&self, object: &Value) {
        self.delete_with(object, DeleteParams::background()).await;
    }

    async fn delete_with(&self, object: &Value, params: DeleteParams) {
        let (resource, key) = self.locate(object).await;
        self.admin.delete(&resource, &key, &params).await.unwrap();
    }

    async fn gone(&self, object: &Value) {
        crate::support::eventually("the object to go", async || (!self.exists(object).await).then_some(()))
            .await;
    }

    /// Waits until the garbage collector knows every ConfigMap so far. It watches each kind apart, and takes a deleted
    /// parent whose dependents it has not seen yet for one that has none.
    async fn await_the_collector(&self) {
        self.await_the_collector_of(&config_map("stray")).await;
    }

    /// The same for the kind of `stray`, which must not exist.
    async fn await_the_collector_of(&self, stray: &Value) {
        let uid = format!("absent-{}", self.namespace);
        let absent = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "absent", "uid": uid});
        let stray = with(stray, json!({"metadata": {"ownerReferences": [absent]}}));
        self.create(&stray).await;
        self.gone(&stray).await;
    }

    /// The owner of the test's set, as it is now. It is created on first use.
    async fn owner(&self) -> ConfigMap {
        let owner = config_map("owner");
        let live = match self.find(&owner).await {
            Some(live) => live,
            None => self.create(&owner).await,
        };
        serde_json::from_value(live).unwrap()
    }

    /// Checks that this process, and then a new one, find nothing to write.
    async fn assert_settled(&self, apply: &Apply, desired: &ObjectSet) {
        let before = self.writes();
        for apply in [apply, &self.apply()] {
            assert_eq!(apply.apply(desired).await.unwrap(), Report::default());
        }
        assert_eq!(self.writes(), before);
    }

    /// Applies, and checks that a dry run foretold it. Returns the changes, without the test's namespace.
    async fn run(&self, apply: &Apply, desired: &ObjectSet) -> Vec<String> {
        let before = self.writes();
        let plan = apply.dry_run(desired).await.unwrap();
        assert_eq!(self.writes(), before);
        let report = apply.apply(desired).await.unwrap();
        assert_eq!((plan.changes(), plan.kept()), (report.changes(), report.kept()));
        report.to_string().replace(&format!("{}/", self.namespace), "").lines().map(str::to_owned).collect()
    }

    /// Applies, and checks that both that and a dry run fail in the same way.
    async fn refused(&self, apply: &Apply, desired: &ObjectSet) -> Error {
        let foretold = apply.dry_run(desired).await.unwrap_err();
        let error = apply.apply(desired).await.unwrap_err();
        let kinds = |error: &Error| error.failures().iter().map(std::mem::discriminant).collect::<Vec<_>>();
        assert_eq!(kinds(&foretold), kinds(&error), "{foretold}\n{error}");
        error
    }
}

fn rest(config: kube::Config) -> Rest {
    Rest::new(config.try_into().unwrap())
}

fn gvk(object: &Value) -> GroupVersionKind {
    let version: GroupVersion = object["apiVersion"].as_str().unwrap().parse().unwrap();
    version.with_kind(object["kind"].as_str().unwrap())
}

fn dynamic(object: &Value) -> DynamicObject {
    serde_json::from_value(object.clone()).unwrap()
}

fn set<'a>(objects: impl IntoIterator<Item = &'a Value>) -> ObjectSet {
    objects.into_iter().fold(ObjectSet::new(), |set, object| set.with(&dynamic(object)))
}

/// `object` with a merge patch applied.
fn with(object: &Value, patch: Value) -> Value {
    let mut object = object.clone();
    json_patch::merge(&mut object, &patch);
    object
}

fn within(namespace: &str, object: &Value) -> Value {
    with(object, json!({"metadata": {"namespace": namespace}}))
}

fn object(api_version: &str, kind: &str, name: &str, fields: Value) -> Value {
    with(&fields, json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}))
}

fn config_map(name: &str) -> Value {
    object("v1", "ConfigMap", name, json!({"data": {"a": "1"}}))
}

fn secret(name: &str) -> Value {
    object("v1", "Secret", name, json!({"stringData": {"a": "1"}}))
}

fn claim(name: &str, class: Option<&str>) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    object(
        "v1",
        "PersistentVolumeClaim",
        name,
        json!({"spec": with(&spec, json!({"storageClassName": class}))}),
    )
}

fn cluster_role(name: &str) -> Value {
    object("rbac.authorization.k8s.io/v1", "ClusterRole", name, json!({}))
}

fn deployment(container: Value) -> Value {
    let container = with(&json!({"name": "app", "image": "example.com/app:1"}), container);
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    object("apps/v1", "Deployment", "web", json!({"spec": spec}))
}

fn job(image: &str) -> Value {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "app", "image": image}]});
    object("batch/v1", "Job", "job", json!({"spec": {"template": {"spec": pod}}}))
}

/// The CRD of a kind `Gadget`.
fn crd(group: &str, spec_schema: Value) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec_schema}}});
    let spec = json!({
        "group": group, "scope": "Namespaced", "names": {"kind": "Gadget", "plural": "gadgets"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    });
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("gadgets.{group}"),
        json!({"spec": spec}),
    )
}
