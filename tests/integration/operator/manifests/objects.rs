//! The objects around the Deployment, and a program's changes to the objects.

use k8s_openapi::api::{
    apps::v1::Deployment,
    authorization::v1::SubjectAccessReview,
    core::v1::{ConfigMap, ServiceAccount},
    networking::v1::NetworkPolicy,
    policy::v1::PodDisruptionBudget,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use kube::Api;
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, LeaderElection, MetricsServer};
use remuda_webhook::{Certificates, Endpoint, WebhookServer, Webhooks};
use serde_json::json;

use super::{elected, find, listening, objects, relics, rules};
use crate::{
    controllers::{from_json, namespace, until},
    support::env,
};

fn kinds(yaml: &str) -> String {
    objects(yaml).iter().map(|object| object["kind"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_program_changes_adds_and_removes_objects_and_the_labels_stay() {
    let (operator, deploy) = elected();
    let mut manifests = operator.manifests(&deploy).unwrap();
    manifests.edit(|account: &mut ServiceAccount| account.metadata.labels = None).unwrap();
    manifests.edit(|it: &mut Deployment| it.spec.as_mut().unwrap().replicas = Some(5)).unwrap();
    manifests.add(&from_json::<ConfigMap>(json!({"metadata": {"name": "settings"}}))).unwrap();
    manifests
        .add(&from_json::<ConfigMap>(json!({"metadata": {"name": "far", "namespace": "away"}})))
        .unwrap();
    manifests.add(&relics("example.com", "Cluster", "")).unwrap();
    manifests.remove(|_: &PodDisruptionBudget| true).unwrap();
    assert!(manifests.to_string().contains("# The namespace away must exist."));
    manifests.remove(|it: &ConfigMap| it.name_any() == "far").unwrap();

    let yaml = manifests.to_string();
    assert_eq!(
        kinds(&yaml),
        "Namespace CustomResourceDefinition ServiceAccount Role RoleBinding ConfigMap Deployment"
    );
    assert!(!yaml.contains("away"));
    assert_eq!(find(&yaml, "Deployment")["spec"]["replicas"], 5);
    let labels = json!({"remuda/component": "workload", "remuda/operator": "ops.shop"});
    assert_eq!(find(&yaml, "ServiceAccount")["metadata"]["labels"], labels);
    let expected = json!({"name": "settings", "namespace": "ops", "labels": labels});
    assert_eq!(json!(manifests.all::<ConfigMap>().unwrap()[0].metadata), expected);
}

#[test]
fn a_change_that_could_not_be_applied_is_refused_and_changes_nothing() {
    let deploy = Deploy::new("ops", "shop").unwrap().image("i:1".to_owned());
    let mut manifests = listening().manifests(&deploy).unwrap();
    let before = manifests.to_string();
    let errors = [
        (manifests.add(&from_json::<ServiceAccount>(json!({"metadata": {"name": "shop"}}))), "two objects"),
        (manifests.add(&ConfigMap::default()), "its name"),
        (manifests.edit(|it: &mut Deployment| it.metadata.namespace = Some("a_b".into())), "not a namespace"),
    ];
    for (outcome, named) in errors {
        assert!(outcome.unwrap_err().to_string().contains(named), "{named}");
    }
    // The type has no room for this null, and yet it stays.
    manifests.edit(|_: &mut Deployment| ()).unwrap();
    assert!(before.contains("rollingUpdate: null"));
    assert_eq!(manifests.to_string(), before);
}

#[test]
fn only_several_replicas_are_spread_and_have_a_budget() {
    let (operator, deploy) = elected();
    let yaml = operator.manifests(&deploy).unwrap().to_string();
    let spec = &find(&yaml, "Deployment")["spec"];
    let spread = &spec["template"]["spec"]["topologySpreadConstraints"][0];
    assert_eq!(
        (&spread["labelSelector"], &spread["whenUnsatisfiable"]),
        (&spec["selector"], &json!("ScheduleAnyway"))
    );
    assert_eq!(find(&yaml, "PodDisruptionBudget")["spec"]["selector"], spec["selector"]);

    let single = listening().manifests(&deploy).unwrap().to_string();
    assert!(!single.contains("PodDisruptionBudget") && !single.contains("topologySpreadConstraints"));
    let without_image = operator.manifests(&deploy.image(None)).unwrap().to_string();
    assert_eq!(kinds(&without_image), "Namespace ServiceAccount Role RoleBinding");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_server_takes_the_policy_the_budget_and_the_roles_for_users() {
    let (env, ns) = (env().await, namespace().await);
    let (near, wide) = (format!("near.{ns}.test"), format!("wide.{ns}.test"));
    let crds = [relics(&near, "Namespaced", ""), relics(&wide, "Cluster", "")];
    let deploy = Deploy::new(&ns, "shop").unwrap().image("i:1".to_owned()).network_policy(true).crds(crds);
    let endpoint = Endpoint::service(&format!("{ns}/hooks")).unwrap();
    let server = WebhookServer::new(Webhooks::new("o"), endpoint, Certificates::files("/tls"));
    let operator = listening().webhooks(server).leader_election(LeaderElection::new(&ns, "lock").unwrap());
    let deployed = env.deploy(operator.manifests(&deploy).unwrap()).await.unwrap();
    assert!(deployed.review().unwrap().unused.iter().all(|grant| !grant.resource.starts_with("relics")));

    let client = env.client().unwrap();
    let policy = Api::<NetworkPolicy>::namespaced(client.clone(), &ns).get("shop").await.unwrap();
    let open = json!([{"ports": [{"port": 8080, "protocol": "TCP"}, {"port": 9443, "protocol": "TCP"}]}]);
    let pods = json!({"matchLabels": {"app.kubernetes.io/name": "shop-operator"}});
    assert_eq!(json!(policy.spec), json!({"podSelector": pods, "policyTypes": ["Ingress"], "ingress": open}));
    let budget = Api::<PodDisruptionBudget>::namespaced(client.clone(), &ns).get("shop").await.unwrap();
    assert_eq!(json!(budget)["spec"]["maxUnavailable"], 1);

    // These are the rules that the built-in role's own selector gathers.
    let roles = Api::<ClusterRole>::all(client);
    let gained = async |built_in: &str| {
        let selectors = roles.get(built_in).await.unwrap().aggregation_rule.unwrap().cluster_role_selectors;
        let (key, value) = selectors.unwrap()[0].match_labels.clone().unwrap().pop_first().unwrap();
        let params =
            kube::api::ListParams::default().labels(&format!("{key}={value},remuda/operator={ns}.shop"));
        let rules = roles.list(&params).await.unwrap().into_iter().flat_map(|role| role.rules.unwrap());
        let rules = rules.map(|it| {
            format!(
                "{} {}: {}",
                &it.api_groups.unwrap()[0][..4],
                it.resources.unwrap()[0],
                it.verbs.join(" ")
            )
        });
        rules.collect::<Vec<_>>()
    };
    let read = |group| {
        ["relics: get list watch", "relics/status: get", "relics/scale: get"]
            .map(|rule| format!("{group} {rule}"))
    };
    assert_eq!(gained("view").await, [read("near"), read("wide")].concat());
    let write = [
        "near relics: get list watch create update patch delete deletecollection",
        "near relics/scale: get update patch",
    ];
    assert_eq!(gained("edit").await, write);
    assert_eq!(gained("admin").await, write);
}

#[tokio::test(flavor = "multi_thread")]
async fn secured_metrics_get_a_port_a_service_a_certificate_and_roles() {
    let (env, ns) = (env().await, namespace().await);
    let deploy = Deploy::new(&ns, "1.shop").unwrap().image("i:1".to_owned()).network_policy(true);
    let operator =
        listening().metrics_server(MetricsServer::new(":8443").certificate_folder("/certs")).unwrap();
    let mut manifests = operator.manifests(&deploy).unwrap();
    let yaml = manifests.to_string();
    assert_eq!(rules(&yaml), ["* subjectaccessreviews: create", "* tokenreviews: create"]);
    let pod = &find(&yaml, "Deployment")["spec"]["template"]["spec"];
    assert_eq!(pod["containers"][0]["ports"][1], json!({"name": "metrics", "containerPort": 8443}));
    assert_eq!(pod["containers"][0]["volumeMounts"][0]["mountPath"], "/certs");
    assert_eq!(pod["volumes"][0]["secret"]["secretName"], "1.shop-metrics-tls");
    assert_eq!(
        find(&yaml, "Service")["spec"]["ports"],
        json!([{"name": "metrics", "port": 8443, "targetPort": "metrics"}])
    );
    let rule = &find(&yaml, "NetworkPolicy")["spec"]["ingress"][1];
    assert_eq!(rule["ports"][0]["port"], 8443);
    assert_eq!(rule["from"], json!([{"namespaceSelector": {"matchLabels": {"metrics": "enabled"}}}]));

    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("{ns}.1.shop:metrics-reader")});
    let binding =
        json!({"metadata": {"name": ns}, "roleRef": role, "subjects": [{"kind": "User", "name": ns}]});
    manifests.add(&from_json::<ClusterRoleBinding>(binding)).unwrap();
    env.deploy(manifests).await.unwrap();
    let review = from_json(
        json!({"spec": {"user": ns, "nonResourceAttributes": {"path": "/metrics", "verb": "get"}}}),
    );
    let reviews = Api::<SubjectAccessReview>::all(env.client().unwrap());
    let is_allowed =
        async || reviews.create(&Default::default(), &review).await.unwrap().status.unwrap().allowed;
    until("the scraper to be allowed", is_allowed).await;
}

#[test]
fn metrics_get_no_more_than_their_settings_need() {
    let deploy = Deploy::new("ops", "shop").unwrap().image("i:1".to_owned());
    let with = |server: MetricsServer| listening().metrics_server(server).unwrap();
    let open =
        with(MetricsServer::new(":8443").without_authorization()).manifests(&deploy).unwrap().to_string();
    assert_eq!(kinds(&open), "Namespace ServiceAccount Service Deployment");
    for (address, named) in [(":8080", "both have the port"), ("127.0.0.1:8443", "cannot reach")] {
        assert!(
            with(MetricsServer::new(address)).manifests(&deploy).unwrap_err().to_string().contains(named)
        );
    }

    let server = WebhookServer::new(
        Webhooks::new("o"),
        Endpoint::service("ops/w").unwrap(),
        Certificates::files("/tls"),
    );
    let sharing = with(MetricsServer::new(":8443").certificate_folder("/tls")).webhooks(server);
    let pod =
        &find(&sharing.manifests(&deploy).unwrap().to_string(), "Deployment")["spec"]["template"]["spec"];
    assert_eq!(pod["volumes"], json!([{"name": "tls", "secret": {"secretName": "shop-tls"}}]));
    assert_eq!(
        pod["containers"][0]["volumeMounts"],
        json!([{"name": "tls", "mountPath": "/tls", "readOnly": true}])
    );
}
