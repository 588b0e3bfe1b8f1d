//! The `website` operator from `helm install` to `helm uninstall` and back. It runs as a process, under the chart's roles
//! and with the arguments of the Deployment that Helm made.

use k8s_openapi::{
    api::{
        admissionregistration::v1::ValidatingWebhookConfiguration, apps::v1::Deployment, core::v1::Service,
        rbac::v1::ClusterRole,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, CustomResourceExt, api::ListParams};
use remuda_examples::website::{self, api::Website, v1alpha1};
use remuda_generic::{prelude::*, rest::Rest};
use remuda_operator::{Deploy, LeaderElection, Manifests, Operator, install_crds};
use remuda_testenv::{TestEnv, User};
use remuda_webhook::{Certificates, Endpoint, WebhookServer};
use serde_json::{Value, json};

use super::Helm;
use crate::{
    controllers::{from_json, until},
    program::Program,
    support::eventually,
    webhook::replicas::KubeProxy,
};

const FIELDS: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";

/// The manifests of a release that installs its CRD. It has webhooks if their Service has a port.
pub fn release(namespace: &str, crd: CustomResourceDefinition, webhooks_port: Option<u16>) -> Manifests {
    let factory = website::builder(Selector::everything()).unwrap().offline();
    website::register(&factory);
    let election = LeaderElection::new(namespace, "website").unwrap();
    let mut operator = Operator::new(&factory).crds([crd]).leader_election(election).listen(":8080").unwrap();
    let mut args = format!("--install-crd --listen :8080 --leader-elect {namespace}/website");
    if let Some(port) = webhooks_port {
        let (secret, service) = (format!("{namespace}/hooks"), format!("{namespace}/hooks:{port}"));
        args += &format!(" --webhook-listen :9443 --webhook-secret {secret} --webhook-service={service}");
        let (endpoint, certificates) =
            (Endpoint::service(&service).unwrap(), Certificates::secret(&secret).unwrap());
        operator = operator.webhooks(WebhookServer::new(website::webhooks(), endpoint, certificates));
    }
    let deploy = Deploy::new(namespace, "website").unwrap().image("example.com/website:1".to_owned());
    operator.manifests(&deploy.args(args.split(' ')).network_policy(true)).unwrap()
}

/// Starts the container of the Deployment in the namespace `elsewhere`.
async fn start(env: &TestEnv, account: &User) -> Program {
    let deployment =
        Api::<Deployment>::namespaced(env.client().unwrap(), "elsewhere").get("website").await.unwrap();
    let args = deployment.spec.unwrap().template.spec.unwrap().containers.remove(0).args.unwrap();
    let args = args.iter().map(|arg| if arg.starts_with(':') { "127.0.0.1:0" } else { arg });
    Program::start(account.kubeconfig(), &["website"].into_iter().chain(args).collect::<Vec<_>>())
}

async fn live_through_releases(major: u32) {
    let env = TestEnv::builder().garbage_collector(true).start().await.unwrap();
    let (client, proxy) = (env.client().unwrap(), KubeProxy::start().await);
    let with_webhooks = |crd| {
        let mut manifests = release("website-system", crd, Some(proxy.address.port()));
        let on_loopback = json!({"type": "ExternalName", "externalName": "localhost"});
        manifests.edit(|service: &mut Service| service.spec = from_json(on_loopback.clone())).unwrap();
        manifests
    };
    let crds = Api::<CustomResourceDefinition>::all(client.clone());
    let crd = async || json!(crds.get(Website::crd_name()).await.unwrap());
    let bundle = |crd: &Value| crd["spec"]["conversion"]["webhook"]["clientConfig"]["caBundle"].clone();
    let websites = Api::<Website>::namespaced(client.clone(), "default");
    let old_websites = Api::<v1alpha1::Website>::namespaced(client.clone(), "default");
    let configurations = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let is_served = async |name: &str| {
        let website = from_json(json!({"metadata": {"name": name}, "spec": {"image": "i"}}));
        until("a Website", async || websites.create(&Default::default(), &website).await.is_ok()).await;
        let children = Api::<Deployment>::namespaced(client.clone(), "default");
        until("its Deployment", async || children.get_opt(name).await.unwrap().is_some()).await;
    };
    let converts = async |program: &Program| {
        let address = || {
            program
                .stderr
                .all()
                .iter()
                .find_map(|line| line.split_once("serving webhooks on ")?.1.parse().ok())
        };
        let address = eventually("the webhooks' address", async || address()).await;
        proxy.add(address);
        until("the webhooks", async || configurations.get_opt("website").await.unwrap().is_some()).await;
        until("a conversion", async || old_websites.get("first").await.is_ok()).await;
        address
    };

    let helm = Helm::new(major, &release("website-system", Website::crd(), None));
    helm.connect(env.kubeconfig());
    let notes = helm.run("install one chart --namespace elsewhere --create-namespace").await;
    assert!(notes.contains("in the namespace elsewhere") && notes.contains("keeps the CRDs"), "{notes}");
    let account = env.service_account("elsewhere", "website").await.unwrap();
    let mut operator = start(&env, &account).await;
    is_served("first").await;
    operator.signal("TERM").await;
    assert_eq!(operator.exit().await.code(), Some(0), "{:?}", operator.stderr);

    // The second release adds an API version, and Helm upgrades the CRD before any new pod runs.
    helm.write(&with_webhooks(website::crd_with_versions().unwrap()));
    helm.run("upgrade one chart --namespace elsewhere").await;
    assert_eq!(crd().await["spec"]["versions"][1]["name"], "v1alpha1");
    let operator = start(&env, &account).await;
    let address = converts(&operator).await;
    is_served("second").await;

    // The operator has now applied the CRD too, with its caBundle. The third release adds a field.
    let before = crd().await;
    assert!(bundle(&before).is_string());
    let mut changed = json!(website::crd_with_versions().unwrap());
    changed.pointer_mut(FIELDS).unwrap()["colour"] = json!({"type": "string"});
    helm.write(&with_webhooks(from_json(changed.clone())));
    helm.run("upgrade one chart --namespace elsewhere").await;
    assert_eq!(bundle(&crd().await), bundle(&before));
    if major == 4 {
        // Helm 4 leaves the spec to the new release's pods, which do this when they start.
        install_crds(&Rest::new(account.client().unwrap()), [from_json(changed)]).await.unwrap();
    }
    assert!(crd().await.pointer(FIELDS).unwrap()["colour"].is_object());
    helm.run("upgrade one chart --namespace elsewhere --set replicas=3").await;
    old_websites.get("first").await.unwrap();
    let requests = env.requests_by(&account).await.unwrap();
    assert_eq!(requests.iter().find(|request| request.lacked_permission), None);
    assert_eq!(requests.iter().find(|request| request.uri.contains("website-system")), None);

    proxy.remove(address);
    drop(operator);
    helm.run("uninstall one --namespace elsewhere").await;
    until("the webhooks to go", async || configurations.get_opt("website").await.unwrap().is_none()).await;
    let ours = ListParams::default().labels("remuda/operator");
    assert_eq!(Api::<ClusterRole>::all(client.clone()).list(&ours).await.unwrap().items, []);
    assert_eq!(websites.list(&Default::default()).await.unwrap().items.len(), 2);

    helm.run("install one chart --namespace elsewhere").await;
    assert_eq!(crd().await["metadata"]["uid"], before["metadata"]["uid"]);
    converts(&start(&env, &env.service_account("elsewhere", "website").await.unwrap()).await).await;

    // The last release drops the webhooks and the old version. Helm 4 must be told to take those from the operator.
    helm.write(&release("website-system", Website::crd(), None));
    let upgrade = helm.try_run("upgrade one chart --namespace elsewhere").await;
    if major == 4 {
        assert!(upgrade.unwrap_err().contains("conflict"));
        helm.run("upgrade one chart --namespace elsewhere --server-side=false").await;
    } else {
        upgrade.unwrap();
    }
    let spec = &crd().await["spec"];
    assert_eq!((&spec["conversion"], &spec["versions"][1]), (&json!({"strategy": "None"}), &Value::Null));
    until("the webhooks to go", async || configurations.get_opt("website").await.unwrap().is_none()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn website_is_installed_upgraded_uninstalled_and_installed_again_by_helm_3() {
    live_through_releases(3).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn website_is_installed_upgraded_uninstalled_and_installed_again_by_helm_4() {
    live_through_releases(4).await;
}
