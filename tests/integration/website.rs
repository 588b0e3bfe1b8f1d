//! The `website` example and its manifests.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        batch::v1::Job,
        core::v1::{ConfigMap, Event, Secret, Service},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, CustomResourceExt};
use remuda_examples::website::{
    self, SECRET_VERSION,
    api::{APPLIED, AVAILABLE, SECRET_FOUND, Website, WebsiteStatus},
    child_name,
};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator};
use remuda_testenv::{TestEnv, User};
use serde_json::{Value, json};

use crate::{
    controllers::{from_json, merge, namespace, until},
    operator::Operating,
    program::{Program, printed},
    support::{env, eventually},
};

const CRD: &str = include_str!("../../examples/manifests/website/crd.yaml");
const SAMPLE: &str = include_str!("../../examples/manifests/website/sample.yaml");

/// The people who use Websites, in one namespace.
struct Tenant {
    namespace: String,
    client: kube::Client,
}

impl Tenant {
    fn api<K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>>(
        &self,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn add(&self, name: &str, labels: Value) {
        let mut website: Website = serde_saphyr::from_str(SAMPLE).unwrap();
        website.metadata = from_json(json!({"name": name, "labels": labels}));
        self.api().create(&Default::default(), &website).await.unwrap();
    }

    async fn edit(&self, name: &str, patch: Value) {
        self.api::<Website>().patch(name, &PatchParams::default(), &merge(patch)).await.unwrap();
    }

    /// Waits for a status that is about the present spec and passes `check`.
    async fn status(&self, name: &str, check: impl Fn(&WebsiteStatus) -> bool) -> WebsiteStatus {
        eventually("the status", async || {
            let website = self.api::<Website>().get(name).await.unwrap();
            let current = APPLIED.get_observed_generation(&website.status) == website.metadata.generation;
            website.status.filter(|status| current && check(status))
        })
        .await
    }

    async fn rolled_for(&self, secret: &Secret) {
        let version = format!("{}/{}", secret.uid().unwrap(), secret.resource_version().unwrap());
        self.status("shop", |status| status.secret_version.as_ref() == Some(&version)).await;
        assert_eq!(self.pod_annotation().await, Some(version));
    }

    async fn pod_annotation(&self) -> Option<String> {
        let deployment = self.api::<Deployment>().get("shop").await.unwrap();
        deployment.spec?.template.metadata?.annotations?.remove(SECRET_VERSION)
    }

    async fn event(&self, reason: &str, count: i32) {
        let fits = |event: &Event| event.reason.as_deref() == Some(reason) && event.count >= Some(count);
        until(reason, async || self.api::<Event>().list(&Default::default()).await.unwrap().iter().any(fits))
            .await;
    }

    /// The UIDs of those of its three children that exist.
    async fn children(&self, website: &str) -> Vec<String> {
        let name = child_name(website);
        let uids = [
            self.api::<ConfigMap>().get_opt(&name).await.unwrap().and_then(|child| child.uid()),
            self.api::<Deployment>().get_opt(&name).await.unwrap().and_then(|child| child.uid()),
            self.api::<Service>().get_opt(&name).await.unwrap().and_then(|child| child.uid()),
        ];
        uids.into_iter().flatten().collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shipped_crd_is_the_generated_one() {
    let shipped: CustomResourceDefinition = serde_saphyr::from_str(CRD).unwrap();
    let printed: CustomResourceDefinition =
        serde_saphyr::from_str(&printed("website --print-crd").await).unwrap();
    assert!(shipped == printed, "write the output of `website --print-crd` to crd.yaml");
}

#[tokio::test(flavor = "multi_thread")]
async fn website_does_all_its_work_under_exactly_its_printed_roles() {
    // It watches every namespace, so it gets a server of its own. There is no garbage collector to help it.
    let env =
        TestEnv::builder().apiserver_arg("--enable-admission-plugins=OwnerReferencesPermissionEnforcement");
    let env = env.start().await.unwrap();
    let args = "website --leader-elect website-system/website --listen 127.0.0.1:0";
    let manifests = printed(&format!("{args} --print-manifests website-system/website")).await;
    let deployed = env.deploy(manifests).await.unwrap();
    let mut operator = Program::start(deployed.kubeconfig(), &args.split(' ').collect::<Vec<_>>());

    let tenant = Tenant { namespace: env.namespace().await.unwrap(), client: env.client().unwrap() };
    tenant.add("shop", json!({})).await;
    let status = tenant.status("shop", |status| APPLIED.is_true(status)).await;
    assert!(SECRET_FOUND.is_false(&status) && AVAILABLE.is_false(&status));
    assert_eq!((tenant.children("shop").await.len(), tenant.pod_annotation().await), (3, None));
    tenant.event("SecretMissing", 1).await;

    the_pods_roll_with_the_secret(&tenant).await;
    the_status_follows_the_pods_and_the_spec(&tenant).await;
    drift_is_repaired(&tenant).await;
    the_pages_are_served_until_the_teardown_succeeds(&tenant).await;
    operator.signal("TERM").await;
    assert_eq!(operator.exit().await.code(), Some(0), "{:?}", operator.stderr);
    assert!(!operator.stderr.all().concat().contains("hunter"));

    let mut review = deployed.review().unwrap();
    // Apply gets a child only when its cache is behind.
    let excused = ["get configmaps", "get deployments.apps", "get services"];
    review.unused.retain(|grant| !excused.contains(&&*grant.to_string()));
    assert_eq!(review.to_string(), "");
}

async fn the_pods_roll_with_the_secret(tenant: &Tenant) {
    let secrets = tenant.api::<Secret>();
    let secret = from_json(json!({"metadata": {"name": "shop"}, "stringData": {"PASSWORD": "hunter2"}}));
    tenant.rolled_for(&secrets.create(&Default::default(), &secret).await.unwrap()).await;
    tenant.event("SecretChanged", 1).await;
    let change = merge(json!({"stringData": {"PASSWORD": "hunter3"}}));
    tenant.rolled_for(&secrets.patch("shop", &PatchParams::default(), &change).await.unwrap()).await;
    tenant.event("SecretChanged", 2).await;

    let before = tenant.pod_annotation().await;
    secrets.delete("shop", &DeleteParams::default()).await.unwrap();
    tenant.status("shop", |status| SECRET_FOUND.is_false(status)).await;
    assert_eq!(tenant.pod_annotation().await, before);
    tenant.rolled_for(&secrets.create(&Default::default(), &secret).await.unwrap()).await;
}

/// Writes the status that the Deployment's controller would.
async fn two_pods_are_available(tenant: &Tenant) {
    let deployments = tenant.api::<Deployment>();
    let generation = deployments.get("shop").await.unwrap().metadata.generation;
    let pods = merge(json!({"status": {
        "observedGeneration": generation, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2, "availableReplicas": 2,
    }}));
    deployments.patch_status("shop", &PatchParams::default(), &pods).await.unwrap();
}

async fn the_status_follows_the_pods_and_the_spec(tenant: &Tenant) {
    two_pods_are_available(tenant).await;
    tenant.status("shop", |status| AVAILABLE.is_true(status)).await;
    tenant.event("Available", 1).await;

    tenant.edit("shop", json!({"spec": {"pages": {"no/file": ""}}})).await;
    let status = tenant.status("shop", |status| APPLIED.is_false(status)).await;
    assert!(APPLIED.get_message(&status).unwrap().contains("no/file"), "{status:?}");
    let pages = json!({"no/file": null, "index.html": "closed"});
    tenant.edit("shop", json!({"spec": {"replicas": 3, "secretName": null, "pages": pages}})).await;
    let status = tenant.status("shop", |status| APPLIED.is_true(status)).await;
    assert!(AVAILABLE.is_false(&status));
    two_pods_are_available(tenant).await;
    tenant
        .status("shop", |status| AVAILABLE.get_message(status) == Some("Deployment shop: 2 of 3 available"))
        .await;
    assert_eq!((SECRET_FOUND.get(&status), tenant.pod_annotation().await), (None, None));
    assert_eq!(
        tenant.api::<ConfigMap>().get("shop").await.unwrap().data,
        from_json(json!({"index.html": "closed"}))
    );
}

async fn drift_is_repaired(tenant: &Tenant) {
    let services = tenant.api::<Service>();
    let stray = merge(json!({"spec": {"selector": {"example.com/website": "other"}}}));
    services.patch("shop", &PatchParams::default(), &stray).await.unwrap();
    let selector = async || services.get("shop").await.unwrap().spec.unwrap().selector.unwrap();
    until("the Service's repair", async || selector().await["example.com/website"] == "shop").await;
    tenant.api::<ConfigMap>().delete("shop", &DeleteParams::default()).await.unwrap();
    until("the ConfigMap's return", async || tenant.children("shop").await.len() == 3).await;
}

async fn the_pages_are_served_until_the_teardown_succeeds(tenant: &Tenant) {
    let websites = tenant.api::<Website>();
    let jobs = tenant.api::<Job>();
    websites.delete("shop", &DeleteParams::default()).await.unwrap();
    let awaited = Some("Job shop-teardown: 0 of 1 completed");
    until("the teardown", async || {
        AVAILABLE.get_message(&websites.get("shop").await.unwrap().status) == awaited
    })
    .await;
    assert_eq!(tenant.children("shop").await.len(), 3);

    // The command can be corrected until it has succeeded.
    let first = jobs.get("shop-teardown").await.unwrap().uid();
    tenant.edit("shop", json!({"spec": {"teardown": ["true"]}})).await;
    until("a new Job", async || jobs.get("shop-teardown").await.is_ok_and(|job| job.uid() != first)).await;
    let time = "2026-01-01T00:00:00Z";
    let conditions = ["SuccessCriteriaMet", "Complete"].map(|name| json!({"type": name, "status": "True"}));
    let done = json!({"status": {"succeeded": 1, "startTime": time, "completionTime": time, "conditions": conditions}});
    jobs.patch_status("shop-teardown", &PatchParams::default(), &merge(done)).await.unwrap();
    until("the Website to go", async || websites.get_opt("shop").await.unwrap().is_none()).await;
    assert!(
        tenant.children("shop").await.is_empty() && jobs.get_opt("shop-teardown").await.unwrap().is_none()
    );
}

/// A replica with a share of the Websites and a Lease of its own. Each installs the CRD.
async fn shard(namespace: &str, name: &str) -> (User, Operating) {
    let user = env().await.admin(name).await.unwrap();
    let builder = website::builder(Selector::from_labels([("shard", name)]).unwrap()).unwrap();
    let factory =
        builder.defaults(KindOptions::new().namespace(namespace)).connect(user.config()).await.unwrap();
    website::register(&factory);
    let election = LeaderElection::new(namespace, name).unwrap();
    let operator = Operating::spawn(Operator::new(&factory).crds([Website::crd()]).leader_election(election));
    factory.ready().await.unwrap();
    (user, operator)
}

/// The writes of Websites and their children, each as verb and name.
async fn writes(user: &User) -> Vec<(String, String)> {
    let requests = env().await.requests_by(user).await.unwrap().into_iter();
    let kinds = ["websites", "configmaps", "deployments", "services"];
    let writes = requests.filter(|request| request.is_write() && kinds.contains(&&*request.resource));
    writes.map(|request| (request.verb, request.name.unwrap_or_default())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_with_disjoint_selectors_split_the_work_and_a_relabelled_parent_keeps_its_children() {
    let tenant = Tenant { namespace: namespace().await, client: env().await.client().unwrap() };
    let ((a, first), (b, second)) =
        tokio::join!(shard(&tenant.namespace, "a"), shard(&tenant.namespace, "b"));
    // No Service can have the second name.
    for (name, shard) in [("blog", "a"), ("1.example.com", "b")] {
        tenant.add(name, json!({"shard": shard})).await;
        tenant.status(name, |status| APPLIED.is_true(status)).await;
    }
    // A write can be read a moment before it is in the audit log.
    until("the last write", async || writes(&b).await.iter().any(|(_, name)| name == "1.example.com")).await;
    until("the first replica's status write", async || {
        let requests = env().await.requests_by(&a).await.unwrap();
        requests
            .iter()
            .any(|request| request.resource == "websites" && request.subresource.as_deref() == Some("status"))
    })
    .await;
    let names = async |user| writes(user).await.into_iter().map(|(_, name)| name).collect::<BTreeSet<_>>();
    assert_eq!(names(&a).await, ["blog".to_owned()].into());
    assert_eq!(names(&b).await, ["1.example.com".to_owned(), child_name("1.example.com")].into());

    let (children, by_a) = (tenant.children("blog").await, writes(&a).await);
    tenant.edit("blog", json!({"metadata": {"labels": {"shard": "b"}}})).await;
    tenant.edit("blog", json!({"spec": {"replicas": 5}})).await;
    tenant.status("blog", |status| APPLIED.is_true(status)).await;
    assert_eq!(tenant.api::<Deployment>().get("blog").await.unwrap().spec.unwrap().replicas, Some(5));
    // The first replica has seen the move by the time that it handles a later Website.
    tenant.add("later", json!({"shard": "a"})).await;
    tenant.status("later", |status| APPLIED.is_true(status)).await;
    first.stop().await.unwrap();
    second.stop().await.unwrap();

    assert_eq!((children.len(), tenant.children("blog").await), (3, children));
    let since = writes(&a).await.split_off(by_a.len());
    assert!(since.iter().all(|(_, name)| name == "later"), "{since:?}");
}
