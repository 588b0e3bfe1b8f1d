//! Conversion.

use proptest::prelude::*;
use remuda_examples::website::{api, v1alpha1};
use remuda_operator::Operator;
use remuda_webhook::{Change, WebhookServer, Webhooks, check_round_trips};
use serde_json::json;

use super::{Replica, Site, brisk, env, lax, socket, widgets};
use crate::{controllers::until, support::eventually};

widgets!(converted, "converted.example.com");
widgets!(upgraded, "upgraded.example.com");

/// Text that does not compress to less than three quarters.
pub fn noise(length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    (0..length).map(|_| random.alphanumeric()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edit_through_the_old_version_loses_nothing() {
    use converted::{Widget, both_versions, old};
    let site = Site::new().await;
    let webhooks = Webhooks::new(&site.name).convert::<old::Widget, Widget>().defaults(
        async |change: &mut Change<Widget>| {
            change.object.spec.size.get_or_insert(1);
            Ok(())
        },
    );
    let running =
        env().await.run_webhooks(&site.factory().await, webhooks, [lax(both_versions())]).await.unwrap();
    let new = site.untyped::<Widget>();
    let old = site.untyped::<old::Widget>();

    let metadata =
        json!({"name": "w", "labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["a.b/c"]});
    let parts = json!([{"name": "a", "count": 1}, {"name": "b", "count": 2, "x": true}]);
    let spec = json!({"color": "red", "size": 2, "note": "kept", "x": {"y": [1]}, "parts": parts});
    new.create(json!({"metadata": metadata, "spec": spec, "status": {"x": 1}})).await.unwrap();
    assert_eq!(old.get("w").await.unwrap()["spec"], json!({"colour": "red", "size": 2, "parts": ["a", "b"]}));
    old.edit("w", json!({"spec": {"colour": "blue", "size": null, "parts": ["c", "b"]}})).await.unwrap();
    let stored = new.get("w").await.unwrap();
    let parts = json!([{"name": "c"}, parts[1]]);
    assert_eq!(
        stored["spec"],
        json!({"color": "blue", "size": 1, "note": "kept", "x": {"y": [1]}, "parts": parts})
    );
    assert_eq!(stored["status"], json!({"x": 1}));
    for field in ["labels", "annotations", "finalizers"] {
        assert_eq!(stored["metadata"][field], metadata[field]);
    }

    // The other way round, with a field that only the old version's schema has.
    let spec = json!({"colour": "red", "size": 2, "legacy": 1});
    old.create(json!({"metadata": {"name": "o"}, "spec": spec})).await.unwrap();
    new.edit("o", json!({"spec": {"size": 3}})).await.unwrap();
    assert_eq!(old.get("o").await.unwrap()["spec"], json!({"colour": "red", "size": 3, "legacy": 1}));

    // Each apply has the object converted without its required field.
    for round in ["red", "blue"] {
        new.apply("notes", "shared", json!({"color": "red", "note": round})).await.unwrap();
        old.apply("sizes", "shared", json!({"size": round.len()})).await.unwrap();
    }
    new.apply("third", "shared", json!({"x": {"a": 1, "b": 2}})).await.unwrap();
    new.apply("third", "shared", json!({"x": {"a": 1}})).await.unwrap();
    new.apply("notes", "shared", json!({"color": "green"})).await.unwrap();
    assert_eq!(new.get("shared").await.unwrap()["spec"], json!({"color": "green", "size": 4, "x": {"a": 1}}));

    let many: serde_json::Map<_, _> = (0..5000).map(|at| (format!("key-{at}"), json!(at))).collect();
    new.edit("shared", json!({"spec": {"many": many}})).await.unwrap();
    old.edit("shared", json!({"spec": {"size": 5}})).await.unwrap();
    assert!(new.get("shared").await.unwrap()["spec"]["many"] == json!(many));

    let long = "a long note ".repeat(50_000);
    new.edit("w", json!({"spec": {"note": long, "color": noise(300_000)}})).await.unwrap();
    old.edit("w", json!({"spec": {"size": 5}})).await.unwrap();
    assert!(new.get("w").await.unwrap()["spec"]["note"] == long);
    let refusal = new.edit("w", json!({"spec": {"note": noise(400_000)}})).await.unwrap_err();
    assert!(refusal.message.contains("256 KiB"), "{refusal:?}");
    old.edit("w", json!({"spec": {"size": 6}})).await.unwrap();
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_a_service_a_replica_is_ready_before_the_cache_that_needs_its_conversion() {
    use upgraded::{Widget, both_versions, old};
    let site = Site::new().await;
    env().await.install_crds([<old::Widget as kube::CustomResourceExt>::crd()]).await.unwrap();
    let stored = json!({"metadata": {"name": "w"}, "spec": {"colour": "red"}});
    site.untyped::<old::Widget>().create(stored).await.unwrap();

    let proxy = super::replicas::KubeProxy::start().await;
    let (listener, address) = socket();
    let (endpoint, _) = site.service("webhooks", proxy.address).await;
    let webhooks = Webhooks::new(&site.name).convert::<old::Widget, Widget>();
    let server =
        WebhookServer::new(webhooks, endpoint, site.certificates()).listener(listener).timings(brisk());
    let factory = site.factory().await;
    let cache = factory.controller::<Widget>().cache();
    let replica =
        Replica::spawn(Operator::new(&factory).crds([both_versions()]).webhooks(server)).ready().await;
    assert!(cache.get(&site.name, "w").is_err());

    proxy.add(address);
    let widget = eventually("the cache", async || cache.get(&site.name, "w").ok()?).await;
    assert_eq!(widget.spec.color, "red");
    until("the count", async || replica.get("/metrics").await.contains("webhook=\"convert\"")).await;
    replica.stop().await;
}

#[test]
fn a_damaged_annotation_does_not_make_an_object_unreadable() {
    use converted::{Widget, old};
    let webhooks = Webhooks::new("unit").convert::<old::Widget, Widget>();
    for text in ["", "{", "AAAA", r#"{"original":{"spec":{"note":7}},"returned":{"spec":{}}}"#] {
        let mut widget =
            old::Widget::new("w", old::WidgetSpec { colour: "red".into(), ..Default::default() });
        widget.metadata.annotations =
            Some([("remuda-webhook/v1-via-v1alpha1.00".into(), text.into())].into());
        let converted: Widget = webhooks.converted(&widget).unwrap();
        assert_eq!(
            (&*converted.spec.color, converted.spec.note, converted.metadata.annotations),
            ("red", None, None)
        );
    }
}

/// Objects of this size are merged as text, and not as trees.
#[test]
fn the_items_of_a_long_list_keep_their_hidden_fields_when_they_move() {
    use converted::{Part, Widget, WidgetSpec, old};
    let webhooks = Webhooks::new("unit").convert::<old::Widget, Widget>();
    let part = |at| Part { name: format!("<{at}>"), count: Some(at) };
    let note = Some("kept".to_owned());
    let widget =
        Widget::new("w", WidgetSpec { parts: (0..5000).map(part).collect(), note, ..Default::default() });
    let mut edited: old::Widget = webhooks.converted(&widget).unwrap();
    edited.spec.parts.remove(7);
    edited.spec.parts.swap(100, 200);
    edited.spec.parts.insert(0, "new".to_owned());

    let mut expected = widget.spec;
    expected.parts.remove(7);
    expected.parts.swap(100, 200);
    expected.parts.insert(0, Part { name: "new".to_owned(), count: None });
    assert!(json!(webhooks.converted::<Widget>(&edited).unwrap().spec) == json!(expected));
}

#[test]
fn the_property_test_passes_the_example_and_names_a_field_that_the_hub_drops() {
    let pages = || prop::collection::btree_map(".{0,4}", ".{0,4}", 0..3);
    let old = || {
        (".{0,4}", any::<Option<i32>>(), pages()).prop_map(|(image, size, pages)| {
            v1alpha1::Website::new("w", v1alpha1::WebsiteSpec { image, size, pages })
        })
    };
    let new = || {
        (any::<Option<i32>>(), pages(), any::<Option<String>>()).prop_map(|(replicas, pages, secret_name)| {
            api::Website::new("w", api::WebsiteSpec { replicas, pages, secret_name, ..Default::default() })
        })
    };
    check_round_trips(old(), new()).unwrap();
    let error = check_round_trips(new(), old()).unwrap_err().to_string();
    assert!(error.contains("it changes spec.secretName"), "{error}");
}
