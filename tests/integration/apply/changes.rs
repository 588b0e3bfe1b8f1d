//! A changed manifest gives what a fresh create of it would, apart from what others set.

use kube::api::{Patch, PatchParams};
use remuda_apply::{ALTERED_ANNOTATION, APPLIED_ANNOTATION, Adoption, Error};
use remuda_testenv::Match;
use serde_json::{Value, json};

use super::{Bench, config_map, crd, deployment, gvk, object, secret, set, with};

const POD: &str = "/spec/template/spec";

/// Applies `first`, has somebody else send `edit`, applies `second` as a new process, and returns the settled object.
async fn change(first: &Value, edit: Option<Value>, second: &Value) -> Value {
    let bench = Bench::new().await;
    bench.apply().apply(&set([first])).await.unwrap();
    if let Some(edit) = edit {
        bench.edit(first, edit).await;
    }
    let apply = bench.apply();
    bench.run(&apply, &set([second])).await;
    bench.assert_settled(&apply, &set([second])).await;
    bench.get(second).await
}

fn at<'a>(object: &'a Value, pointer: &str) -> &'a Value {
    object.pointer(pointer).unwrap_or(&Value::Null)
}

fn web(pod: Value) -> Value {
    with(&deployment(json!({})), json!({"spec": {"template": {"spec": pod}}}))
}

fn policy(spec: Value) -> Value {
    object("networking.k8s.io/v1", "NetworkPolicy", "n", json!({"spec": spec}))
}

fn service(spec: Value) -> Value {
    object("v1", "Service", "s", json!({"spec": with(&json!({"ports": [{"port": 80}]}), spec)}))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_identity_does_not_live_on_in_its_mirror() {
    for field in ["serviceAccountName", "serviceAccount"] {
        let live = change(&web(json!({field: "admin"})), None, &web(json!({}))).await;
        assert!(!at(&live, POD).to_string().contains("admin"), "{field}");
        let live = change(&web(json!({field: "admin"})), None, &web(json!({field: "guest"}))).await;
        assert_eq!(at(&live, POD)["serviceAccountName"], "guest");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_that_gains_egress_rules_enforces_them_even_if_it_was_adopted() {
    let bench = Bench::new().await;
    bench.create(&policy(json!({}))).await;
    let apply = bench.apply().with_adoption(Adoption::Unlabelled);
    for (spec, types) in [
        (json!({}), json!(["Ingress"])),
        (json!({"egress": [{}]}), json!(["Ingress", "Egress"])),
        (json!({}), json!(["Ingress"])),
    ] {
        bench.run(&apply, &set([&policy(spec)])).await;
        assert_eq!(bench.get(&policy(json!({}))).await["spec"]["policyTypes"], types);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_strategy_that_was_unset_can_become_on_delete() {
    for kind in ["StatefulSet", "DaemonSet"] {
        let first = with(&deployment(json!({})), json!({"kind": kind}));
        let second = with(&first, json!({"spec": {"updateStrategy": {"type": "OnDelete"}}}));
        assert_eq!(
            change(&first, None, &second).await["spec"]["updateStrategy"],
            json!({"type": "OnDelete"})
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_rolling_update_that_is_desired_keeps_its_defaults() {
    let strategy = json!({"kind": "StatefulSet", "spec": {"updateStrategy": {"rollingUpdate": {}}}});
    let first = with(&deployment(json!({})), strategy);
    let second = with(&first, json!({"spec": {"updateStrategy": {"type": "RollingUpdate"}}}));
    let live = change(&first, None, &second).await;
    assert_eq!(live["spec"]["updateStrategy"]["rollingUpdate"]["partition"], 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_that_is_no_longer_headless_gets_an_address() {
    for second in [json!({}), json!({"clusterIP": ""}), json!({"type": "NodePort"})] {
        let live = change(&service(json!({"clusterIP": "None"})), None, &service(second)).await;
        assert!(live["spec"]["clusterIP"].as_str().unwrap().parse::<std::net::IpAddr>().is_ok());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stale_default_is_refreshed_only_when_the_template_changes_anyway() {
    let bench = Bench::new().await;
    let (apply, plain) = (bench.apply().with_field_manager("old-name"), deployment(json!({})));
    apply.apply(&set([&plain])).await.unwrap();
    // What a merge that refreshes nothing leaves behind, credited to the applier.
    let stale =
        json!({"serviceAccountName": "admin", "containers": [{"name": "app", "imagePullPolicy": "Always"}]});
    let (resource, key) = bench.locate(&plain).await;
    let params = PatchParams { field_manager: Some("old-name".into()), ..PatchParams::default() };
    let patch = Patch::Strategic(json!({"spec": {"template": {"spec": stale}}}));
    bench.admin.patch(&resource, &key, None, &patch, &params).await.unwrap();
    let template = async || bench.get(&plain).await["spec"]["template"].take();
    let before = template().await;

    let scaled = with(&plain, json!({"spec": {"replicas": 3}}));
    let spelt = with(&scaled, web(json!({"dnsPolicy": "ClusterFirst"})));
    for desired in [&scaled, &spelt, &scaled] {
        bench.run(&bench.apply(), &set([desired])).await;
        assert_eq!(template().await, before);
    }
    bench.run(&bench.apply(), &set([&deployment(json!({"args": ["x"]}))])).await;
    let pod = template().await["spec"].take();
    assert_eq!(
        json!([pod["serviceAccountName"], pod["containers"][0]["imagePullPolicy"]]),
        json!([null, "IfNotPresent"])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn what_another_writer_chose_is_not_refreshed() {
    let theirs =
        with(&web(json!({"serviceAccountName": "theirs"})), deployment(json!({"imagePullPolicy": "Never"})));
    let live =
        change(&deployment(json!({})), Some(theirs), &deployment(json!({"image": "app:latest"}))).await;
    assert_eq!(at(&live, POD)["containers"][0]["imagePullPolicy"], "Never");
    assert_eq!(at(&live, POD)["serviceAccountName"], "theirs");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_custom_resource_loses_the_defaults_of_its_old_spec_and_keeps_what_this_program_set() {
    let bench = Bench::new().await;
    let group = format!("{}.example.com", bench.namespace);
    let text = json!({"type": "string"});
    let fields = json!({
        "store": {"type": "object", "default": {"memory": "1Gi"}, "properties": {"memory": text, "claim": text}},
        "tls": {"type": "object", "properties": {"port": {"type": "integer", "default": 443}}},
        "mode": {"type": "string", "default": "auto"}, "note": text,
    });
    let crd = crd(&group, json!({"type": "object", "properties": fields}));
    let gadget = |spec: Value| object(&format!("{group}/v1"), "Gadget", "g", json!({"spec": spec}));
    let apply = bench.apply().with_field_manager("rival");
    apply.apply(&set([&crd, &gadget(json!({"tls": {}}))])).await.unwrap();
    bench.edit(&gadget(json!({})), json!({"spec": {"mode": "manual", "note": "same manager"}})).await;

    let second = gadget(json!({"store": {"claim": "c"}}));
    bench.run(&apply, &set([&crd, &second])).await;
    let expected = json!({"store": {"claim": "c"}, "mode": "manual", "note": "same manager"});
    assert_eq!(bench.get(&second).await["spec"], expected);
    bench.assert_settled(&apply, &set([&crd, &second])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_desired_member_of_a_one_of_displaces_one_that_was_put_there_by_hand() {
    let container = deployment;
    let env = |source: Value| container(json!({"env": [with(&json!({"name": "A"}), source)]}));
    let from = |source: &str| env(json!({"valueFrom": {source: {"name": "n", "key": "k"}}}));
    let profile = |profile: Value| container(json!({"securityContext": {"seccompProfile": profile}}));
    let budget = |spec: Value| object("policy/v1", "PodDisruptionBudget", "b", json!({"spec": spec}));
    let ingress = |port: Value| {
        let spec = json!({"defaultBackend": {"service": {"name": "s", "port": port}}});
        object("networking.k8s.io/v1", "Ingress", "i", json!({"spec": spec}))
    };
    let (exec, tcp) = (json!({"exec": {"command": ["x"]}}), json!({"tcpSocket": {"port": 1}}));
    let cases = [
        (env(json!({"value": ""})), from("secretKeyRef"), "secretKeyRef"),
        (from("configMapKeyRef"), from("secretKeyRef"), "secretKeyRef"),
        (container(json!({"livenessProbe": exec})), container(json!({"livenessProbe": tcp})), "tcpSocket"),
        (
            container(json!({"lifecycle": {"preStop": exec}})),
            container(json!({"lifecycle": {"preStop": {"sleep": {"seconds": 1}}}})),
            "sleep",
        ),
        (
            profile(json!({"type": "RuntimeDefault"})),
            profile(json!({"type": "Localhost", "localhostProfile": "p"})),
            "localhostProfile",
        ),
        (
            budget(json!({"minAvailable": 1})),
            json!({"spec": {"minAvailable": null, "maxUnavailable": 1}}),
            "maxUnavailable",
        ),
        (
            ingress(json!({"number": 80})),
            json!({"spec": {"defaultBackend": {"service": {"port": {"number": null, "name": "http"}}}}}),
            "http",
        ),
        (
            service(json!({"type": "ClusterIP"})),
            json!({"spec": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"]}}),
            "loadBalancerSourceRanges",
        ),
        (config_map("c"), json!({"data": null, "binaryData": {"a": "MQ=="}}), "MQ=="),
    ];
    for (desired, by_hand, rival) in cases {
        let live = change(&desired, Some(by_hand), &desired).await;
        let left = json!([live["spec"], live["binaryData"]]).to_string();
        assert!(!left.contains(rival), "{left}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blank_gives_way_only_where_something_fills_it_in() {
    let bench = Bench::new().await;
    let hooks = |bundle: &str| {
        let hook = json!({
            "name": "a.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"url": "https://127.0.0.1:1", "caBundle": bundle},
        });
        let api = "admissionregistration.k8s.io/v1";
        object(api, "ValidatingWebhookConfiguration", &bench.namespace, json!({"webhooks": [hook]}))
    };
    for blank in ["", "Cg=="] {
        bench.apply().apply(&set([&hooks(blank)])).await.unwrap();
        bench.edit(&hooks(blank), hooks("aW5qZWN0ZWQ=")).await;
        bench.assert_settled(&bench.apply(), &set([&hooks(blank)])).await;
    }
    bench.apply().apply(&set([])).await.unwrap();

    let mut unscaled = deployment(json!({}));
    unscaled["spec"]["replicas"] = Value::Null;
    assert_eq!(
        change(&unscaled, Some(json!({"spec": {"replicas": 7}})), &unscaled).await["spec"]["replicas"],
        7
    );

    let rule = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]);
    let role = object("rbac.authorization.k8s.io/v1", "Role", "r", json!({"rules": []}));
    assert_eq!(change(&role, Some(json!({"rules": rule})), &role).await["rules"], Value::Null);

    let plain = super::cluster_role(&bench.namespace);
    let selector = json!({"clusterRoleSelectors": [{"matchLabels": {"a": "b"}}]});
    let aggregated = with(&plain, json!({"aggregationRule": selector}));
    assert_eq!(change(&aggregated, Some(json!({"rules": rule})), &plain).await["rules"], Value::Null);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_field_stays_only_if_another_writer_has_taken_it_over() {
    let scaled = |replicas: u8| with(&deployment(json!({})), json!({"spec": {"replicas": replicas}}));
    assert_eq!(change(&scaled(2), None, &deployment(json!({}))).await["spec"]["replicas"], 1);

    let bench = Bench::new().await;
    bench.apply().apply(&set([&scaled(2)])).await.unwrap();
    let (resource, key) = bench.locate(&scaled(2)).await;
    for replicas in [7, 2] {
        let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
        bench.admin.patch(&resource, &key, Some("scale"), &patch, &PatchParams::default()).await.unwrap();
    }
    bench.run(&bench.apply(), &set([&deployment(json!({}))])).await;
    assert_eq!(bench.get(&scaled(2)).await["spec"]["replicas"], 2);

    let subjects = |names: &[&str]| json!({"subjects": names.iter().map(|name| json!({"kind": "User", "name": name})).collect::<Value>()});
    let role = json!({"roleRef": {"kind": "Role", "name": "r"}});
    let unbound = object("rbac.authorization.k8s.io/v1", "RoleBinding", "b", role);
    let live =
        change(&with(&unbound, subjects(&["ours"])), Some(subjects(&["ours", "theirs"])), &unbound).await;
    assert_eq!(live["subjects"], Value::Null, "a list that we drop takes our entries along");

    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}});
    let live = change(&service(json!({"type": "LoadBalancer"})), Some(ranges), &service(json!({}))).await;
    assert_eq!(live["spec"]["type"], "ClusterIP");

    for plain in [config_map("c"), secret("s")] {
        let first = with(&plain, json!({"data": {"ours": "MQ==", "theirs": "MQ=="}}));
        let live = change(&first, Some(json!({"data": {"theirs": "Mg=="}})), &plain).await;
        assert_eq!(json!([live["data"]["ours"], live["data"]["theirs"]]), json!([null, "Mg=="]));

        let bench = Bench::new().await;
        bench.create(&first).await;
        let apply = bench.apply().with_adoption(Adoption::Unlabelled);
        for desired in [&first, &plain] {
            apply.apply(&set([desired])).await.unwrap();
        }
        assert_eq!(bench.get(&plain).await["data"].as_object().unwrap().len(), 1, "an adopted value is ours");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_field_fails_its_object_by_name_unless_that_is_allowed() {
    let bench = Bench::new().await;
    let misspelt = [
        (
            deployment(json!({})),
            web(json!({"securitycontext": {"runAsNonRoot": true}})),
            "spec.template.spec.securitycontext",
        ),
        (secret("s"), with(&secret("s"), json!({"stringdata": {"k": "hunter2"}})), "stringdata"),
    ];
    for (right, wrong, field) in misspelt {
        let apply = bench.apply().with_set_id(field);
        for exists in [false, true] {
            let error = bench.refused(&apply, &set([&wrong])).await;
            assert!(matches!(&error, Error::UnknownFields { fields, .. } if *fields == [field]), "{error}");
            assert!(!format!("{error} {error:?}").contains("hunter2"));
            assert_eq!(bench.exists(&right).await, exists);
            apply.apply(&set([&right])).await.unwrap();
        }
        let lenient = apply.with_unknown_fields_allowed();
        let report = lenient.apply(&set([&wrong])).await.unwrap();
        assert!(report.warnings()[0].text.contains(field), "{report:?}");
        let patches = bench.proxy.count(Match::writes());
        lenient.apply(&set([&wrong])).await.unwrap();
        assert_eq!(bench.proxy.count(Match::writes()), patches);
    }
    let mut unset = config_map("c");
    unset["later"] = Value::Null;
    bench.run(&bench.apply(), &set([&unset])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_servers_warnings_are_reported_and_logged_once() {
    let (logs, bench) = (crate::logs::Logs::capture(), Bench::new().await);
    let deprecated = |name: &str| {
        with(
            &web(json!({"nodeSelector": {"beta.kubernetes.io/os": "linux"}})),
            json!({"metadata": {"name": name}}),
        )
    };
    let (apply, desired) = (bench.apply(), set(&["a", "b"].map(deprecated)));
    let plan = apply.dry_run(&desired).await.unwrap();
    let report = apply.apply(&desired).await.unwrap();
    assert_eq!((plan.warnings(), report.warnings().len()), (report.warnings(), 2));
    assert!(report.warnings()[1].to_string().contains("/b: spec.template.spec.nodeSelector"));
    assert_eq!(logs.lines(&["WARN", "beta.kubernetes.io/os"]).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_field_is_stored_once_its_crd_has_it() {
    let bench = Bench::new().await;
    let group = format!("{}.example.com", bench.namespace);
    let definition = |fields: usize| {
        let fields: Value = (0..=fields).map(|n| (format!("f{n}"), json!({"type": "boolean"}))).collect();
        let item = json!({"type": "object", "properties": fields});
        crd(&group, json!({"type": "object", "properties": {"items": {"type": "array", "items": item}}}))
    };
    let gadget = |fields: usize| {
        let item: Value = (0..=fields).map(|n| (format!("f{n}"), false)).collect();
        object(&format!("{group}/v1"), "Gadget", "g", json!({"spec": {"items": [item]}}))
    };
    let apply = bench.apply();
    for fields in 0..10 {
        bench.run(&apply, &set([&definition(fields), &gadget(fields)])).await;
        assert_eq!(bench.get(&gadget(0)).await["spec"], gadget(fields)["spec"]);
    }
    let error = bench.refused(&apply, &set([&definition(10), &gadget(11)])).await;
    assert!(
        error.to_string().contains("\"spec.items[0].f11\"") && !error.to_string().contains("f10"),
        "{error}"
    );

    let lenient = apply.with_unknown_fields_allowed().with_gvk(gvk(&gadget(0)));
    lenient.apply(&set([&definition(10), &gadget(11)])).await.unwrap();
    let marks = async || bench.get(&gadget(0)).await["metadata"]["annotations"].take();
    assert!(marks().await[ALTERED_ANNOTATION].is_string() && marks().await[APPLIED_ANNOTATION].is_string());
    lenient.apply(&set([&definition(11), &gadget(11)])).await.unwrap();
    assert_eq!(bench.get(&gadget(0)).await["spec"], gadget(11)["spec"]);
    assert_eq!(marks().await[ALTERED_ANNOTATION], Value::Null);
}
