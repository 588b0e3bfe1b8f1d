//! The admission webhooks that come with a conversion, for the fields that a client's version lacks.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::Status;
use remuda_generic::prelude::*;
use remuda_webhook::{Change, Webhooks};
use serde_json::{Value, json};

use super::{Site, Untyped, answer, conversion::noise, env, fields, lax, widgets};
use crate::controllers::{from_json, merge, until};

widgets!(hidden, "hidden.example.com");
widgets!(stored_old, "stored-old.example.com");
widgets!(oversized, "oversized.example.com");

const FORGED: &str = "remuda-webhook/v1-via-v1alpha1.00";

/// Only `v1` has a status and a note, which its schema and a CEL rule restrict.
fn strict(crd: CustomResourceDefinition, storage: &str) -> CustomResourceDefinition {
    let mut crd = lax(crd);
    let rule = json!({"rule": "self != 'forged'", "message": "is forged"});
    let note = json!({"type": "string", "maxLength": 8, "x-kubernetes-validations": [rule]});
    let open = |properties: Value| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
    for version in &mut crd.spec.versions {
        version.storage = version.name == storage;
        version.subresources = from_json(json!({"status": {}}));
        if version.name == "v1" {
            let spec = open(json!({"note": note, "color": {"type": "string", "pattern": "^[a-z]*$"}}));
            version.schema = from_json(json!({"openAPIV3Schema": open(json!({"spec": spec}))}));
        }
    }
    crd
}

fn forged(original: Value) -> Value {
    json!({FORGED: json!({"original": original, "returned": {}}).to_string()})
}

async fn replace(objects: &Untyped, object: Value) -> Result<Value, Status> {
    let name = object["metadata"]["name"].as_str().unwrap().to_owned();
    answer(objects.api.replace(&name, &Default::default(), &from_json(object)).await)
}

async fn edit_status(objects: &Untyped, name: &str, patch: Value) -> Result<Value, Status> {
    answer(objects.api.patch_status(name, &PatchParams::default(), &merge(patch)).await)
}

/// An object as a backup tool restores it.
fn restored(mut backup: Value, name: &str) -> Value {
    backup["metadata"] = json!({"name": name, "annotations": backup["metadata"]["annotations"]});
    backup
}

async fn neither_drops_nor_forges(old: Untyped, new: Untyped) {
    let spec = json!({"color": "red", "size": 1, "note": "kept", "parts": [{"name": "a", "count": 1}]});
    new.create(json!({"metadata": {"name": "w", "finalizers": ["a.b/c"]}, "spec": spec})).await.unwrap();
    edit_status(&new, "w", json!({"status": {"phase": "Ready"}})).await.unwrap();
    let is_whole = async |what: &str| {
        let stored = new.get("w").await.unwrap();
        assert_eq!((&stored["spec"], &stored["status"]), (&spec, &json!({"phase": "Ready"})), "{what}");
    };
    let bare = async || {
        let mut object = old.get("w").await.unwrap();
        object["metadata"]["annotations"] = json!({"own": "yes"});
        object
    };

    let replaced = replace(&old, bare().await).await.unwrap();
    assert_eq!(replaced["metadata"]["annotations"]["own"], "yes");
    is_whole("a replace").await;
    old.edit("w", json!({"metadata": {"annotations": null}})).await.unwrap();
    is_whole("a patch that removes the annotations").await;
    let forgery = json!({"metadata": {"name": "w", "annotations": forged(json!({"spec": {"x": "forged"}}))}});
    old.edit("w", forgery.clone()).await.unwrap();
    is_whole("a patch").await;
    let apply = Patch::Apply(old.typed(forgery.clone()));
    old.api.patch("w", &PatchParams::apply("forger").force(), &apply).await.unwrap();
    is_whole("an apply").await;
    edit_status(&old, "w", forgery).await.unwrap();
    is_whole("a patch of the status").await;
    let mut released = bare().await;
    released["metadata"]["finalizers"] = json!([]);
    assert_eq!(replace(&old, released).await.unwrap()["metadata"].get("finalizers"), None);
    is_whole("the removal of a finalizer").await;

    let backup = old.get("w").await.unwrap();
    old.create(restored(backup.clone(), "copy")).await.unwrap();
    let copy = new.get("copy").await.unwrap();
    assert_eq!((&copy["spec"], copy.get("status")), (&spec, None));
    assert_eq!(old.create(restored(backup.clone(), "copy")).await.unwrap_err().code, 409);
    // The old version takes this colour, so a backup may have it.
    let mut shouting = restored(backup, "shouting");
    shouting["spec"]["colour"] = "RED".into();
    old.create(shouting).await.unwrap();
    assert_eq!(new.get("shouting").await.unwrap()["spec"]["note"], "kept");
    for note in ["forged", "much too long"] {
        let metadata = json!({"generateName": "f-", "annotations": forged(json!({"spec": {"note": note}}))});
        let refusal = old.create(json!({"metadata": metadata, "spec": {"colour": "red"}})).await.unwrap_err();
        assert!(fields(&refusal).contains(&"spec.note"), "{refusal:?}");
    }

    // The hub's clients cannot see a field that only the old version has.
    old.create(json!({"metadata": {"name": "o"}, "spec": {"colour": "red", "legacy": 1}})).await.unwrap();
    new.edit("o", json!({"metadata": {"annotations": null}, "spec": {"color": "blue"}})).await.unwrap();
    let spec = &old.get("o").await.unwrap()["spec"];
    assert_eq!((&spec["colour"], &spec["legacy"]), (&json!("blue"), &json!(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_can_neither_drop_nor_forge_a_field_that_it_cannot_see() {
    use hidden::{Widget, both_versions, old};
    let site = Site::new().await;
    // A defaulter must see the note that a client has left out, or it would replace it.
    let webhooks = Webhooks::new(&site.name).convert::<old::Widget, Widget>().defaults(
        async |change: &mut Change<Widget>| {
            change.object.spec.note.get_or_insert("default".to_owned());
            Ok(())
        },
    );
    let crd = strict(both_versions(), "v1");
    let running = env().await.run_webhooks(&site.factory().await, webhooks, [crd]).await.unwrap();
    neither_drops_nor_forges(site.untyped::<old::Widget>(), site.untyped::<Widget>()).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn hidden_fields_are_as_safe_while_the_old_version_is_the_stored_one() {
    use stored_old::{Widget, both_versions, old};
    let site = Site::new().await;
    let webhooks = Webhooks::new(&site.name).convert::<old::Widget, Widget>();
    let crd = strict(both_versions(), "v1alpha1");
    let running = env().await.run_webhooks(&site.factory().await, webhooks, [crd]).await.unwrap();
    neither_drops_nor_forges(site.untyped::<old::Widget>(), site.untyped::<Widget>()).await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_another_version_cannot_show_is_refused_and_an_existing_one_can_be_repaired() {
    use oversized::{Widget, both_versions, old};
    let site = Site::new().await;
    let mut crd = lax(both_versions());
    crd.spec.versions.iter_mut().for_each(|version| version.subresources = from_json(json!({"status": {}})));
    let mut earlier = crd.clone();
    earlier.spec.versions.retain(|version| version.name == "v1");
    env().await.install_crds([earlier]).await.unwrap();
    let (old, new) = (site.untyped::<old::Widget>(), site.untyped::<Widget>());
    let widget = |name: &str, note: usize| json!({"metadata": {"name": name, "finalizers": ["a.b/c"]}, "spec": {"color": "red", "note": noise(note)}});
    for name in ["repaired", "deleted"] {
        new.create(widget(name, 500_000)).await.unwrap();
    }
    let webhooks = Webhooks::new(&site.name).convert::<old::Widget, Widget>();
    let running = env().await.run_webhooks(&site.factory().await, webhooks, [crd]).await.unwrap();

    new.create(widget("fits", 200_000)).await.unwrap();
    let refusals = [
        new.create(widget("large", 400_000)).await,
        new.edit("fits", widget("fits", 400_000)).await,
        new.edit("fits", json!({"metadata": {"annotations": {"own": noise(200_000)}}})).await,
        edit_status(&new, "fits", json!({"status": {"log": noise(200_000)}})).await,
        old.create(json!({"metadata": {"name": "o"}, "spec": {"colour": "red", "x": noise(400_000)}})).await,
    ];
    for refusal in refusals.map(|result| result.map(drop).unwrap_err()) {
        assert!(refusal.code == 422 && refusal.message.contains("256 KiB"), "{refusal:?}");
    }
    let unfit = new.edit("fits", json!({"spec": {"size": "large"}})).await.map(drop).unwrap_err();
    assert!(unfit.code == 422 && unfit.message.contains("spec.size"), "{unfit:?}");

    for note in [400_000, 10] {
        new.edit("repaired", widget("repaired", note)).await.unwrap();
    }
    let release = json!({"metadata": {"finalizers": null}});
    new.api.delete("deleted", &DeleteParams::default()).await.unwrap();
    new.edit("deleted", release.clone()).await.unwrap();
    let listed = async || old.api.list(&Default::default()).await.is_ok_and(|list| list.items.len() == 2);
    until("a list in the old version", listed).await;

    // The webhooks stay registered, as after a crash.
    drop(running);
    until("the webhooks to be down", async || {
        new.edit("repaired", json!({"spec": {"size": fastrand::i32(..)}})).await.is_err()
    })
    .await;
    assert_eq!(new.edit("repaired", release).await.unwrap()["metadata"].get("finalizers"), None);
}
