use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use remuda_generic::{ResourceType, prelude::*};
use remuda_rest::DeniedBy;
use remuda_webhook::{Change, Refusal, Rule, Webhooks};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    controllers::{factory, from_json, merge, namespace, start},
    logs::Logs,
    support::env,
    toys::{self, READY, Widget, resize, setup, status_where, widget},
};

const MARKER: &str = "hunter2hunter2hunter2";

/// A Secret as a type that expects numbers in it.
#[derive(kube::Resource, Debug, Clone, Serialize, Deserialize)]
#[resource(inherit = Secret)]
struct Numbers {
    metadata: ObjectMeta,
    data: std::collections::BTreeMap<String, u8>,
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_s_value_reaches_no_log_error_condition_or_debug_output() {
    let (logs, (ns, factory, outsider)) = (Logs::capture(), setup().await);
    let (secrets, numbers, params) =
        (factory.controller::<Secret>(), factory.controller::<Numbers>(), PatchParams::default());
    numbers.on_change("never", async |_, _| Ok(None));
    let mut events = secrets.informer().events();
    let generate = async |widget: Arc<Widget>, status| {
        let (type_, key) = if widget.spec.size == 1 {
            ("Opaque", "key")
        } else {
            ("kubernetes.io/dockerconfigjson", ".dockerconfigjson")
        };
        let secret: Secret =
            from_json(json!({"metadata": {"name": "s"}, "type": type_, "stringData": {key: MARKER}}));
        assert_ne!(widget.spec.size, 3, "on purpose, with {MARKER}");
        Ok((ObjectSet::new().with(&secret), status))
    };
    let apply = factory.apply().with_cache_types(&secrets);
    toys::register_widget_generating_handler(
        &factory.controller::<Widget>(),
        apply,
        READY,
        "secret",
        generate,
        Default::default(),
    );
    let _running = start(&factory).await;

    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    status_where(&outsider, &ns, "a", |status| READY.is_true(status)).await;
    let live = secrets.get(&ns, "s").await.unwrap();
    let mut said = vec![format!("{:?} {:?} {factory:?} {events:?}", live.metadata, events.next().await)];
    for (size, message) in [(2, "dockerconfigjson"), (3, "panicked")] {
        resize(&outsider, &ns, "a", size).await;
        said.push(format!(
            "{:?}",
            status_where(&outsider, &ns, "a", |status| status.conditions[0].message.contains(message)).await
        ));
    }

    let mut stale = live.clone();
    stale.metadata.resource_version = Some("1".into());
    let untyped = factory.dynamic_controller(&ResourceType::of::<Secret>());
    let malformed: DynamicObject =
        from_json(json!({"metadata": {"namespace": ns, "name": "t"}, "data": MARKER}));
    let failed_test = Patch::Json(from_json(json!([{"op": "test", "path": "/data/key", "value": MARKER}])));
    let errors = [
        secrets.update(&stale).await.unwrap_err(),
        secrets.patch(&ns, "s", &merge(json!({"data": {"key": 5}})), &params).await.unwrap_err(),
        secrets
            .patch(&ns, "s", &merge(json!({"stringData": {"bad key": MARKER}})), &params)
            .await
            .unwrap_err(),
        secrets.patch(&ns, "s", &failed_test, &params).await.unwrap_err(),
        untyped.create(&malformed).await.unwrap_err(),
        numbers.get(&ns, "s").await.unwrap_err(),
        numbers.list(Some(&ns), &ListOptions::default()).await.unwrap_err(),
    ];
    assert!(
        errors[0].is_conflict() && errors[2].is_invalid() && errors[2].to_string().contains("data[bad key]"),
        "{errors:?}"
    );
    said.extend(errors.iter().map(|error| format!("{error} {error:?}")));
    said.push(format!("{0} {0:?}", numbers.cache().get(&ns, "s").unwrap_err()));
    logs.has(&["WARN", "setting an object aside", "data.key"]).await;
    said.push(logs.text());

    let bytes = format!("{:?}", &MARKER.as_bytes()[..7]);
    for form in [&MARKER[..7], &STANDARD.encode(MARKER)[..12], bytes.trim_matches(['[', ']'])] {
        assert_eq!(said.iter().flat_map(|text| text.lines()).find(|line| line.contains(form)), None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_relays_a_denial_by_rbac_or_a_quota_cannot_quote_a_secret() {
    let ns = namespace().await;
    let here = Selector::from_labels([("kubernetes.io/metadata.name", &ns)]).unwrap();
    let relay = async |change: Change<Secret>| {
        let cause = match &*change.object.name_any() {
            "rbac" => r#"User "checker" cannot get resource "secrets" in API group "" at the cluster scope"#,
            _ => "exceeded quota: q",
        };
        Err(Refusal::denied(format!(r#"secrets "other" is forbidden: {cause}, while checking {MARKER}"#)))
    };
    let webhooks = Webhooks::new(&ns).validate_on(Rule::new().namespace_labels(here), relay);
    let factory = factory(&ns).await;
    let running = env().await.run_webhooks(&factory, webhooks, []).await.unwrap();
    for name in ["rbac", "quota"] {
        let secret = json!({"metadata": {"namespace": ns, "name": name}, "stringData": {"key": MARKER}});
        let error = factory.controller::<Secret>().create(&from_json(secret)).await.unwrap_err();
        let said = format!("{error} {error:?}");
        assert!(error.is_forbidden() && !said.contains(MARKER) && !said.contains("grant"), "{said}");
        assert_eq!(error.status().and_then(DeniedBy::of), Some(DeniedBy::Webhook));
    }
    running.stop().await.unwrap();
}
