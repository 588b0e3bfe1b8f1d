//! What Helm makes of a chart: in other namespaces, with values, and with text that looks like a template.

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Event},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, api::DynamicObject};
use remuda_examples::website::crd_with_versions;
use remuda_generic::prelude::*;
use remuda_operator::{Deploy, LeaderElection, MetricsServer, Operator};
use serde_json::{Value, json};

use super::{Helm, life::release};
use crate::{
    controllers::{from_json, namespace},
    operator::manifests::{elected, find, listening, objects, relics},
    support::env,
};

fn container(yaml: &str) -> Value {
    find(yaml, "Deployment")["spec"]["template"]["spec"]["containers"][0].clone()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn a_release_has_the_manifests_that_would_be_printed_for_its_namespace() {
    let printed = |namespace: &str| release(namespace, crd_with_versions().unwrap(), Some(443));
    // This namespace is also the operator's name, and part of many other names.
    for helm in Helm::both(&printed("website")) {
        // With the last two, a label is cut in each of its two ways.
        for namespace in ["website", "123", &"n".repeat(56), &"n".repeat(63)] {
            helm.assert_renders(namespace, &printed(namespace)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn text_stays_text_and_only_what_names_the_namespace_moves() {
    let texts = [
        "{{ fail \"run\" }}",
        "{{{",
        "}} {",
        "<no value>",
        "`a` 'b' \\n",
        "x\n---\nkind: Role\n",
        "on",
        "N",
        "0644",
        "1e3",
        "~",
        "",
        "a: b #c",
        "\t\r\u{7f}\u{85}\u{a0}\u{2028}\u{feff}é😀",
        "<<",
        "- [a",
        "ops",
        "--team",
        "ops",
        "--team=ops",
        "ops/a/b",
        "ops.shop",
        "--helper-image=ops/helper",
    ];
    let printed = |namespace: &str| {
        let moving = [
            format!("--namespace={namespace}"),
            "--watch-namespaces".into(),
            format!("a{{,{namespace}"),
            format!("{namespace}/x:1"),
        ];
        let deploy = Deploy::new(namespace, "shop").unwrap().image("i:1".to_owned());
        let deploy = deploy.args(moving.iter().map(|arg| &**arg).chain(texts));
        let mut crd = json!(relics("example.com", "Namespaced", &texts.concat()));
        let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        schema["x-kubernetes-validations"] = json!([{"rule": "self.a != '{{' && self.b == \"<no value>\""}]);
        schema["default"] = json!({"name": "a", "namespace": "ops", "lists": [[], [1.5, {}], [[null]]]});
        let mut manifests = listening().crds([from_json(crd)]).manifests(&deploy).unwrap();
        let map: Value =
            texts.iter().map(|text| (*text, *text)).chain([("name", "a"), ("namespace", "ops")]).collect();
        manifests.add(&from_json::<ConfigMap>(json!({"metadata": {"name": "texts"}, "data": map}))).unwrap();
        let annotate = |it: &mut Deployment| {
            it.spec.as_mut().unwrap().template.metadata.as_mut().unwrap().annotations =
                from_json(map.clone());
        };
        manifests.edit(annotate).unwrap();
        manifests
    };
    for helm in Helm::both(&printed("ops")) {
        helm.assert_renders("other", &printed("other")).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn each_value_reaches_its_place() {
    let (operator, deploy) = elected();
    let mut manifests = operator.manifests(&deploy.crds([relics("example.com", "Cluster", "")])).unwrap();
    let request = |it: &mut Deployment| {
        let pod = it.spec.as_mut().unwrap().template.spec.as_mut().unwrap();
        pod.containers[0].resources = from_json(json!({"requests": {"cpu": "1"}}));
    };
    manifests.edit(request).unwrap();
    let pod = json!({
        "imagePullSecrets": [{"name": "pull"}], "nodeSelector": {"disk": "ssd"}, "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}}, "topologySpreadConstraints": [{"maxSkew": 2}], "priorityClassName": "high",
    });
    let mut values = json!({
        "image": {"repository": "mirror/shop", "tag": 20270101, "digest": "sha256:0a", "pullPolicy": "Always"},
        "replicas": 1,
        "resources": {"limits": {"memory": "1Gi"}},
        "securityContext": {"runAsUser": null},
        "podLabels": {"team": "<no value>", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"scrape": true},
        "networkPolicy": {"enabled": true},
        "serviceMonitor": {"enabled": true, "labels": {"release": "prometheus"}, "interval": "1m"},
        "crds": {"enabled": false},
    });
    values.as_object_mut().unwrap().extend(pod.as_object().unwrap().clone());
    for helm in Helm::both(&manifests) {
        helm.assert_renders("ops", &manifests).await;
        let yaml = helm.render("other", values.clone()).await;
        let (spec, container) = (&find(&yaml, "Deployment")["spec"], container(&yaml));
        assert_eq!(spec["replicas"], 1);
        pod.as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(spec["template"]["spec"][name], *value));
        let labels = json!({"team": "<no value>", "app.kubernetes.io/name": "shop-operator"});
        assert_eq!(
            spec["template"]["metadata"],
            json!({"labels": labels, "annotations": {"scrape": "true"}})
        );
        assert_eq!(container["image"], "mirror/shop:20270101@sha256:0a");
        assert_eq!(container["imagePullPolicy"], "Always");
        assert_eq!(container["resources"], json!({"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}));
        let context = &container["securityContext"];
        assert_eq!((context.get("runAsUser"), &context["runAsNonRoot"]), (None, &json!(true)));
        assert!(!yaml.contains("PodDisruptionBudget") && !yaml.contains("CustomResourceDefinition"));
        assert_eq!(find(&yaml, "NetworkPolicy")["metadata"]["namespace"], "other");

        let (monitor, service) = (find(&yaml, "ServiceMonitor"), find(&yaml, "Service"));
        assert_eq!(
            service["spec"]["ports"],
            json!([{"name": "metrics", "port": 8080, "targetPort": "http"}])
        );
        let selected = json!({"remuda/operator": service["metadata"]["labels"]["remuda/operator"]});
        let endpoint = json!({"port": "metrics", "path": "/metrics", "scheme": "http", "interval": "1m"});
        assert_eq!(monitor["spec"], json!({"selector": {"matchLabels": selected}, "endpoints": [endpoint]}));
        assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn values_that_could_not_work_are_refused() {
    for helm in Helm::both(&listening().manifests(&"ops/shop".parse().unwrap()).unwrap()) {
        let yaml = helm.render("other", json!({"image": {"repository": "shop"}})).await;
        assert_eq!(container(&yaml)["image"], "shop:0.3.0");
        for (values, named) in [
            ("replicas=1", "set image.repository"),
            ("image.repository=shop,replicas=2", "neither leader election nor sharding"),
            ("image.repository=shop,replicaCount=1", "replicaCount"),
        ] {
            let error = helm.try_run(&format!("template one chart --set {values}")).await.unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn a_release_in_a_namespace_that_has_a_role_of_its_own_gets_both_roles() {
    let factory = SharedControllerFactory::builder().offline();
    factory.needs(Permission::on::<Event>([Verb::Create]).in_namespace("default"));
    let operator = Operator::new(&factory).listen(":8080").unwrap();
    let operator = operator.leader_election(LeaderElection::new("ops", "lock").unwrap());
    for helm in Helm::both(&operator.manifests(&elected().1).unwrap()) {
        let objects = objects(&helm.render("default", json!({})).await);
        let bound = objects.iter().filter(|object| object["kind"] == "RoleBinding").map(|binding| {
            assert_eq!(binding["metadata"]["name"], binding["roleRef"]["name"]);
            let is_bound =
                |one: &&Value| one["kind"] == "Role" && one["metadata"]["name"] == binding["roleRef"]["name"];
            objects.iter().find(is_bound).unwrap()["rules"][0]["resources"][0].as_str().unwrap()
        });
        assert_eq!(bound.collect::<std::collections::BTreeSet<_>>(), ["events", "leases"].into());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn a_crd_that_only_the_chart_installs_follows_each_release() {
    let env = env().await;
    let follows = async |major| {
        let ns = namespace().await;
        let group = format!("{ns}.helm.test");
        let release = |operator: Operator, description| {
            operator.manifests(&elected().1.crds([relics(&group, "Namespaced", description)])).unwrap()
        };
        let description = async || {
            let crd = Api::<CustomResourceDefinition>::all(env.client().unwrap())
                .get(&format!("relics.{group}"))
                .await;
            json!(crd.unwrap())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"].clone()
        };
        let helm = Helm::new(major, &release(elected().0, "first"));
        helm.connect(env.kubeconfig());
        let run = async |command: &str| helm.run(&format!("{command} --namespace {ns}")).await;
        run("install one chart").await;
        // This release also drops the election, and with it the rolling strategy.
        helm.write(&release(listening(), "second"));
        run("upgrade one chart").await;
        assert_eq!(description().await, "second");

        helm.write(&release(listening(), "first"));
        run("upgrade one chart --set crds.enabled=false").await;
        run("uninstall one").await;
        assert_eq!(description().await, "second");
        helm.write(&release(listening(), "third"));
        run("install one chart").await;
        assert_eq!(description().await, "third");
    };
    tokio::join!(follows(3), follows(4));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs Helm"]
async fn the_service_monitor_fits_secured_metrics() {
    let printed = |namespace: &str, server: MetricsServer| {
        let deploy = Deploy::new(namespace, "shop").unwrap().image("i:1".to_owned()).network_policy(true);
        let mut manifests = listening().metrics_server(server).unwrap().manifests(&deploy).unwrap();
        let certificate: DynamicObject = from_json(json!({
            "apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": "c", "namespace": namespace},
            "spec": {"dnsNames": [format!("shop-metrics.{namespace}.svc"), "other.ops.svc"]},
        }));
        manifests.add(&certificate).unwrap();
        manifests
    };
    let endpoint = |yaml: &str| find(yaml, "ServiceMonitor")["spec"]["endpoints"][0].clone();
    let with_files = MetricsServer::new(":8443").certificate_folder("/certs");
    for helm in Helm::both(&printed("ops", with_files.clone())) {
        helm.assert_renders("other", &printed("other", with_files.clone())).await;
        let enabled = json!({"serviceMonitor": {"enabled": true}});
        let tls = json!({"ca": {"secret": {"name": "shop-metrics-tls", "key": "ca.crt"}}, "serverName": "shop-metrics.other.svc"});
        let expected = json!({
            "port": "metrics", "path": "/metrics", "scheme": "https", "tlsConfig": tls,
            "bearerTokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token",
        });
        assert_eq!(endpoint(&helm.render("other", enabled.clone()).await), expected);

        helm.write(&printed("ops", MetricsServer::new(":8443")));
        assert_eq!(
            endpoint(&helm.render("other", enabled).await)["tlsConfig"],
            json!({"insecureSkipVerify": true})
        );
        let (tls, token) =
            (json!({"serverName": "x"}), json!({"credentials": {"name": "token", "key": "token"}}));
        let readers = json!([{"kind": "ServiceAccount", "namespace": "monitoring", "name": "prometheus"}]);
        let peers = json!([{"podSelector": {}}]);
        let values = json!({
            "serviceMonitor": {"enabled": true, "tlsConfig": tls, "authorization": token},
            "metricsReaders": readers,
            "networkPolicy": {"metricsFrom": peers},
        });
        let yaml = helm.render("other", values).await;
        let expected = json!({"port": "metrics", "path": "/metrics", "scheme": "https", "tlsConfig": tls, "authorization": token});
        assert_eq!(endpoint(&yaml), expected);
        let binding = objects(&yaml).into_iter().find(|object| object["subjects"] == readers).unwrap();
        assert_eq!(binding["roleRef"]["name"], "other.shop:metrics-reader");
        assert_eq!(find(&yaml, "NetworkPolicy")["spec"]["ingress"][1]["from"], peers);
    }
}
