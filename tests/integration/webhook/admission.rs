//! Defaulting and validation.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::Deployment,
    autoscaling::v1::Scale,
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use kube::{CustomResourceExt, api::PostParams};
use remuda_generic::prelude::*;
use remuda_operator::{LeaderElection, Operator, Sharding};
use remuda_rest::ResourceType;
use remuda_testenv::RunningWebhooks;
use remuda_webhook::{Change, Operation, Refusal, Rule, Webhooks};
use serde_json::json;

use super::{Replica, Site, answer, by_url, env, fields, lax, widgets};
use crate::{
    controllers::{Journal, builder, config_map, deployment, from_json, merge, until, value_of},
    logs::Logs,
};

widgets!(defaulted, "defaulted.example.com");
widgets!(large, "large.example.com");
widgets!(checked, "checked.example.com");

async fn run(site: &Site, webhooks: Webhooks) -> RunningWebhooks {
    env().await.run_webhooks(&site.factory().await, webhooks, []).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_holds_only_the_edit_and_keeps_unknown_fields_on_their_items() {
    use defaulted::{Part, Widget};
    let site = Site::new().await;
    let webhooks = Webhooks::new(&site.name).defaults(async |change: &mut Change<Widget>| {
        tokio::task::yield_now().await;
        let spec = &mut change.object.spec;
        spec.size.get_or_insert(1);
        spec.note.take_if(|note| note == "drop");
        if spec.parts.len() == 2 {
            spec.parts.insert(0, Part { name: "first".into(), count: Some(1) });
        }
        Ok(())
    });
    let running =
        env().await.run_webhooks(&site.factory().await, webhooks, [lax(Widget::crd())]).await.unwrap();
    let widgets = site.untyped::<Widget>();

    let bare = json!({"metadata": {"generateName": "w-"}, "spec": {"color": "red", "x": {"y": 1}}, "z": 2});
    let created = widgets.create(bare).await.unwrap();
    assert_eq!(
        (&created["spec"], &created["z"]),
        (&json!({"color": "red", "size": 1, "x": {"y": 1}}), &json!(2))
    );

    let parts = json!([{"name": "a", "x": "a"}, {"name": "b", "x": "b"}]);
    let edit = json!({"spec": {"size": null, "note": "drop", "parts": parts}});
    let edited = widgets.edit(created["metadata"]["name"].as_str().unwrap(), edit).await.unwrap();
    let parts = json!([{"name": "first", "count": 1}, parts[0], parts[1]]);
    assert_eq!(edited["spec"], json!({"color": "red", "size": 1, "x": {"y": 1}, "parts": parts}));
    running.stop().await.unwrap();
}

/// Objects of this size are merged as text, and not as trees.
#[tokio::test(flavor = "multi_thread")]
async fn a_patch_of_a_large_object_keeps_unknown_fields_too() {
    use large::{Part, Widget};
    let site = Site::new().await;
    env().await.install_crds([lax(Widget::crd())]).await.unwrap();
    let rule = Rule::new().timeout(Duration::from_secs(30));
    let webhooks = Webhooks::new(&site.name).defaults_on(rule, async |change: &mut Change<Widget>| {
        let spec = &mut change.object.spec;
        spec.parts[5].count = Some(5);
        spec.parts.insert(0, Part { name: "first".to_owned(), count: Some(1) });
        (spec.size, spec.note) = (Some(1), None);
        Ok(())
    });
    let running = run(&site, webhooks).await;
    let mut parts: Vec<_> = (0..1500).map(|at| json!({"name": format!("<{at}>"), "x": at})).collect();
    let spec = json!({"color": "red", "note": "gone", "a/b": {"c": null}, "parts": parts});
    let stored =
        site.untyped::<Widget>().create(json!({"metadata": {"name": "w"}, "spec": spec})).await.unwrap();
    parts[5]["count"] = 5.into();
    parts.insert(0, json!({"name": "first", "count": 1}));
    assert!(stored["spec"] == json!({"color": "red", "size": 1, "a/b": {"c": null}, "parts": parts}));
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_sees_the_operation_the_old_object_the_user_and_a_dry_run_and_can_warn() {
    let site = Site::new().await;
    let seen = Journal::new();
    let journal = seen.clone();
    let rule =
        Rule::new().operations([Operation::Create, Operation::Update, Operation::Delete]).side_effects();
    let webhooks =
        Webhooks::new(&site.name).validate_on(site.here(rule), async move |change: Change<ConfigMap>| {
            let values = (change.old().map(value_of), value_of(&change.object));
            journal.push((change.operation, values, change.user.username.clone().unwrap(), change.dry_run));
            change.warn("mind\nthe gap");
            if change.operation == Operation::Delete { Err(Refusal::denied("it stays")) } else { Ok(()) }
        });
    let running = run(&site, webhooks).await;
    let user = env().await.admin("author").await.unwrap();
    let rest = remuda_rest::Rest::new(user.client().unwrap());
    let resource = ResourceType::of::<ConfigMap>();
    let key = Key::namespaced(&site.name, "a");

    let created =
        rest.create(&resource, &key, &config_map(&site.name, "a", "1"), &PostParams::default()).await;
    assert_eq!(created.unwrap().warnings(), ["mind the gap"]);
    let patch = merge(json!({"data": {"value": "2"}}));
    rest.patch(&resource, &key, None, &patch, &PatchParams::default().dry_run()).await.unwrap();
    let refusal = rest.delete(&resource, &key, &DeleteParams::default()).await.unwrap_err();
    assert!(refusal.is_forbidden() && refusal.to_string().contains("it stays"), "{refusal}");

    let entry = |operation, old: Option<&str>, new: &str, dry_run| {
        (operation, (old.map(str::to_owned), new.to_owned()), user.name().to_owned(), dry_run)
    };
    let expected = [
        entry(Operation::Create, None, "1", false),
        entry(Operation::Update, Some("1"), "2", true),
        entry(Operation::Delete, None, "1", false),
    ];
    assert_eq!(seen.all(), expected);
    running.stop().await.unwrap();
}

fn strict(name: &str) -> Webhooks {
    use checked::Widget;
    Webhooks::new(name)
        .defaults(async |change: &mut Change<Widget>| {
            change.object.spec.size.get_or_insert(1);
            Ok(())
        })
        .validate(async |change: Change<Widget>| {
            let spec = &change.object.spec;
            assert_ne!(spec.color, "panic");
            if spec.color == "denied" {
                return Err(Refusal::denied("not this one"));
            }
            let too_many = spec.parts.iter().enumerate().filter(|(_, part)| part.count > Some(5));
            let parts = too_many
                .map(|(at, _)| Err(Refusal::forbidden(format!("spec.parts[{at}].count"), "too many")));
            let color = if spec.color == "grey" {
                Err(Refusal::invalid("spec.color", "grey", "is dull"))
            } else {
                Ok(())
            };
            Refusal::all(
                [color, change.keep(|widget| &widget.spec.size, "spec.size")].into_iter().chain(parts),
            )
        })
}

#[tokio::test(flavor = "multi_thread")]
async fn refusals_name_fields_and_spare_what_was_already_invalid() {
    use checked::Widget;
    let site = Site::new().await;
    env().await.install_crds([lax(Widget::crd())]).await.unwrap();
    let widgets = site.untyped::<Widget>();
    let bad = json!({"color": "grey", "size": 2, "parts": [{"name": "a", "count": 6}]});
    let earlier = [
        ("invalid", bad.clone()),
        ("undefaulted", json!({"color": "red"})),
        ("undecodable", json!({"color": 7})),
        ("panic", json!({"color": "panic"})),
        ("denied", json!({"color": "denied"})),
    ];
    for (name, spec) in &earlier {
        let metadata = json!({"name": name, "finalizers": ["example.com/hold"]});
        widgets.create(json!({"metadata": metadata, "spec": spec})).await.unwrap();
    }
    let running = run(&site, strict(&site.name)).await;

    let refusal = widgets.create(json!({"metadata": {"name": "new"}, "spec": bad})).await.unwrap_err();
    assert_eq!(fields(&refusal), ["spec.color", "spec.parts[0].count"]);
    let message = "Widget.checked.example.com \"new\" is invalid: \
        [spec.color: Invalid value: \"grey\": is dull, spec.parts[0].count: Forbidden: too many]";
    assert!(refusal.message.ends_with(message), "{refusal:?}");
    let refusal =
        widgets.create(json!({"metadata": {"name": "new"}, "spec": {"color": 7}})).await.unwrap_err();
    assert_eq!(fields(&refusal), ["spec.color"]);

    widgets.edit("invalid", json!({"spec": {"note": "no worse"}})).await.unwrap();
    let worse = json!({"spec": {"size": 3, "parts": [{"name": "a", "count": 7}]}});
    assert_eq!(
        fields(&widgets.edit("invalid", worse).await.unwrap_err()),
        ["spec.size", "spec.parts[0].count"]
    );
    widgets.edit("undecodable", json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap();
    assert_eq!(widgets.edit("undecodable", json!({"spec": {"size": 9}})).await.unwrap_err().code, 422);
    assert_eq!(widgets.edit("denied", json!({"spec": {"note": "x"}})).await.unwrap_err().code, 403);

    for (name, _) in earlier {
        widgets.api.delete(name, &DeleteParams::default()).await.unwrap();
        widgets.edit(name, json!({"metadata": {"finalizers": null}})).await.unwrap();
        assert_eq!(widgets.get(name).await.unwrap_err().code, 404, "{name}");
    }
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn handlers_are_tested_with_no_server() {
    use checked::{Widget, WidgetSpec};
    let webhooks = strict("unit");
    let widget =
        |color: &str, size| Widget::new("w", WidgetSpec { color: color.into(), size, ..Default::default() });
    assert_eq!(webhooks.admit(Change::create(widget("red", None))).await.unwrap().object.spec.size, Some(1));
    let change = Change::update(widget("red", Some(1)), widget("grey", Some(2)));
    assert_eq!(webhooks.admit(change).await.unwrap_err().fields(), ["spec.color", "spec.size"]);
    webhooks.admit(Change::delete(widget("grey", None))).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_and_a_timeout_are_refusals_and_are_counted() {
    let site = Site::new().await;
    let operator_site = Site::new().await;
    let labelled = Selector::from_labels([("slow", "yes")]).unwrap();
    let webhooks =
        site.guard()
            .validate_on(site.here(Rule::new()), async |change: Change<ConfigMap>| {
                assert_ne!(value_of(&change.object), "panic");
                Ok(())
            })
            .validate_on(site.here(Rule::new().fail_open()), async |_: Change<ConfigMap>| {
                Err("it is down".into())
            })
            .validate_on(
                site.here(Rule::new().labels(labelled).timeout(Duration::from_secs(20))),
                async |_: Change<ConfigMap>| std::future::pending().await,
            );
    let replica = Replica::start(&site, by_url(webhooks, operator_site.certificates()).0).await;
    site.is_guarded().await;

    site.try_value("good").await.unwrap();
    let refusal = answer(site.try_value("panic").await).unwrap_err();
    assert!(
        refusal.code == 500
            && refusal.message.contains("denied the request: the webhook failed: it panicked")
    );
    let slow = json!({"metadata": {"name": "slow", "labels": {"slow": "yes"}}});
    let refusal = site.untyped::<ConfigMap>().create(slow).await.unwrap_err();
    assert!(refusal.message.contains("denied the request: the webhook failed: it timed out"), "{refusal:?}");

    let metrics = replica.get("/metrics").await;
    for series in [
        "requests_total{webhook=\"validate.v1.configmaps.core\",outcome=\"refused\"} 1",
        "requests_total{webhook=\"validate-2.v1.configmaps.core\",outcome=\"failed\"} 1",
        "request_duration_seconds_count{webhook=\"validate-4.v1.configmaps.core\",outcome=\"failed\"} 1",
    ] {
        assert!(metrics.contains(&format!("remuda_webhook_{series}")), "{metrics}");
    }
    replica.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_value_of_a_secret_and_no_key_is_in_a_refusal_or_a_log() {
    let site = Site::new().await;
    let logs = Logs::capture();
    let webhooks =
        Webhooks::new(&site.name).validate_on(site.here(Rule::new()), async |change: Change<Secret>| {
            let data = change.object.data.clone().unwrap();
            tracing::info!("checking {change:?}");
            match data.get("port") {
                Some(port) => Ok(serde_json::from_slice::<u16>(&port.0).map(drop)?),
                None => {
                    Err(Refusal::invalid("data[password]", str::from_utf8(&data["password"].0)?, "is weak"))
                }
            }
        });
    let running = run(&site, webhooks).await;
    let mut said = String::new();
    for (data, code) in [(json!({"port": "\"hunter2\""}), 500), (json!({"password": "hunter2"}), 422)] {
        let secret = json!({"metadata": {"name": "s"}, "stringData": data});
        let refusal = site.untyped::<Secret>().create(secret).await.unwrap_err();
        assert_eq!(refusal.code, code);
        said += &format!("{refusal:?}");
    }
    running.stop().await.unwrap();
    said += &logs.text();
    assert!(said.contains("data[password]: Invalid value: is weak") && said.contains("checking Change"));
    // The last is how the base64 of any PEM text starts.
    for secret in ["hunter2", "aHVudGVy", "PRIVATE KEY", "LS0tLS1CRUdJTiBQUkl"] {
        assert!(!said.contains(secret), "{secret}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn subresources_have_rules_of_their_own() {
    let site = Site::new().await;
    let status = site.here(Rule::subresource::<Deployment>("status"));
    let scale = site.here(Rule::subresource::<Deployment>("scale"));
    let webhooks = Webhooks::new(&site.name)
        .validate_on(status, async |_: Change<Deployment>| Err(Refusal::denied("no status")))
        .defaults_on(scale, async |change: &mut Change<Scale>| {
            let spec = change.object.spec.get_or_insert_default();
            spec.replicas = spec.replicas.min(Some(3));
            Ok(())
        });
    let running = run(&site, webhooks).await;
    let deployments = site.api::<Deployment>();
    deployments.create(&PostParams::default(), &deployment(&site.name, "web")).await.unwrap();
    let params = PatchParams::default();
    let scaled =
        deployments.patch_scale("web", &params, &merge(json!({"spec": {"replicas": 9}}))).await.unwrap();
    assert_eq!(scaled.spec.unwrap().replicas, Some(3));
    let written = deployments.patch_status("web", &params, &merge(json!({"status": {"replicas": 1}}))).await;
    assert_eq!(answer(written).unwrap_err().code, 403);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_does_not_lead_answers_and_the_namespace_of_the_leases_is_exempt() {
    let [site, home, leases] = [Site::new().await, Site::new().await, Site::new().await];
    let sockets = [super::socket(), super::socket()];
    let endpoint = home.service("second", sockets[1].1).await.0;
    let mut replicas = Vec::new();
    for ((listener, _), leads) in sockets.into_iter().zip([1, 0]) {
        let server = remuda_webhook::WebhookServer::new(site.guard(), endpoint.clone(), home.certificates());
        let operator = Operator::new(&site.factory().await)
            .sharding(Sharding::new(&leases.name, "lock").unwrap())
            .webhooks(server.listener(listener).timings(super::brisk()));
        let replica = Replica::spawn(operator).ready().await;
        until("a share", async || {
            let metrics = replica.get("/metrics").await;
            metrics.contains(&format!("leader_election_master_status{{name=\"lock\"}} {leads}"))
                && !metrics.contains("remuda_shard_share{name=\"lock\"} 0.0\n")
        })
        .await;
        replicas.push(replica);
    }
    site.is_guarded().await;
    let registered = site.validating().get(&site.name).await.unwrap();
    assert!(json!(registered.webhooks).to_string().contains(&leases.name));
    for replica in replicas {
        replica.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_standby_a_handler_waits_for_the_cache_that_it_reads_and_others_do_not() {
    let site = Site::new().await;
    let operator_site = Site::new().await;
    site.api().create(&PostParams::default(), &deployment(&site.name, "web")).await.unwrap();
    let held = json!({"metadata": {"name": "lock"}, "spec": {"holderIdentity": "rival", "leaseDurationSeconds": 900}});
    operator_site.api::<Lease>().create(&PostParams::default(), &from_json(held)).await.unwrap();
    let groups = ["", "coordination.k8s.io", "admissionregistration.k8s.io"];
    let rules = json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}]);
    let user = env().await.user("standby", None, from_json(rules)).await.unwrap();
    let factory = builder(&site.name).connect(user.config()).await.unwrap();

    let deployments = factory.controller::<Deployment>().cache();
    let reads = Journal::new();
    let journal = reads.clone();
    let rule = site.here(Rule::new().timeout(Duration::from_secs(30)));
    let webhooks = site.guard().validate_on(rule, async move |change: Change<ConfigMap>| {
        if value_of(&change.object) != "web" {
            return Ok(());
        }
        // It takes an error for an absence, which must not become the answer.
        let found = deployments.get(&change.object.namespace().unwrap(), "web").ok().flatten();
        journal.push(found.is_some());
        found.map(drop).ok_or_else(|| Refusal::invalid("data[value]", "web", "names no Deployment"))
    });
    let election = LeaderElection::new(&operator_site.name, "lock").unwrap();
    let server = by_url(webhooks, operator_site.certificates()).0;
    let replica =
        Replica::spawn(Operator::new(&factory).leader_election(election).webhooks(server)).ready().await;
    site.is_guarded().await;
    site.try_value("other").await.unwrap();

    let grant = async {
        until("the first read", async || !reads.all().is_empty()).await;
        user.grant(from_json(json!([{"apiGroups": ["apps"], "resources": ["*"], "verbs": ["*"]}])))
            .await
            .unwrap();
    };
    tokio::join!(site.try_value("web"), grant).0.unwrap();
    assert_eq!(reads.all(), [false, true]);
    replica.stop().await;
}
