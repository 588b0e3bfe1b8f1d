//! The webhooks' certificates and registration, and the annotations of a conversion.

use std::{net::TcpListener, time::Duration};

use remuda_apply::APPLIED_ANNOTATION;
use remuda_examples::website;
use remuda_generic::{When, prelude::*};
use remuda_operator::Operator;
use remuda_testenv::Method;
use remuda_webhook::{Certificates, Endpoint, Timings, WebhookServer};
use serde_json::{Value, json};

use super::{Restored, second_server};
use crate::{
    apply::{
        object, with,
        wrangler::{items, remove},
    },
    controllers::{Journal, until},
    operator::Operating,
};

/// The Service and the Secret both have this name.
const KEY: &str = "webhooks/website";

/// Starts the webhooks of `website`, and waits until they have registered with this port of the Service.
async fn serve(restored: &Restored, listener: TcpListener, port: u16) -> Operating {
    let factory = restored.bench.factory(KindOptions::new()).await;
    let events = Journal::<&str>::new();
    let journal = events.clone();
    factory.spawn("started", When::Leading, async move |_| {
        journal.push("started");
        Ok(())
    });
    let endpoint = Endpoint::service(&format!("{KEY}:{port}")).unwrap();
    let server = WebhookServer::new(website::webhooks(), endpoint, Certificates::secret(KEY).unwrap())
        .listener(listener)
        .timings(Timings { linger: Duration::ZERO, ..Timings::default() });
    let operating = Operating::spawn(Operator::new(&factory).webhooks(server));
    events.has("started").await;
    operating
}

/// Each `caBundle` of a CRD or a webhook configuration.
fn bundles(object: &Value) -> Vec<&Value> {
    let webhooks = items(&object["webhooks"]).iter().chain(object.pointer("/spec/conversion/webhook"));
    webhooks.map(|webhook| &webhook["clientConfig"]["caBundle"]).collect()
}

/// The recorded release registered no admission webhooks for its conversion. They change the revision and apply's record.
fn without_conversion_guards(mut object: Value) -> Value {
    if let Some(Value::Array(webhooks)) = object.get_mut("webhooks") {
        webhooks.retain(|webhook| !webhook["name"].as_str().unwrap().contains("-conversion."));
    }
    remove(&mut object, "/metadata/annotations", &["remuda-webhook/revision", APPLIED_ANNOTATION]);
    object
}

#[tokio::test(flavor = "multi_thread")]
async fn the_recorded_certificate_is_served_and_the_fields_in_conversion_annotations_come_back() {
    let restored = Restored::new(second_server().await, "webhooks", None).await;
    let bench = &restored.bench;
    let listen = || TcpListener::bind("127.0.0.1:0").unwrap();
    // The Service does not exist yet, so the API server calls nobody.
    serve(&restored, listen(), 443).await.stop().await.unwrap();
    restored.assert_kept(restored.of_kind("Secret")).await;
    for registered in restored.objects.iter().filter(|object| !bundles(object).is_empty()) {
        let both = restored.live_and_expected(registered).await;
        let [live, expected] = both.map(without_conversion_guards);
        assert_eq!(live, expected);
    }

    // The API server reaches the test only at the port that it listens on, so the registration must change.
    let to_loopback = json!({"spec": {"type": "ExternalName", "externalName": "localhost"}});
    let listener = listen();
    let port = listener.local_addr().unwrap().port();
    let operating = serve(&restored, listener, port).await;
    for registered in restored.objects.iter().filter(|object| !bundles(object).is_empty()) {
        let live = bench.get(registered).await;
        assert_eq!(live["metadata"]["uid"], registered["metadata"]["uid"]);
        assert_eq!(bundles(&live), vec![bundles(registered)[0]; bundles(&live).len()]);
        assert_eq!(bundles(&without_conversion_guards(live)), bundles(registered));
    }
    bench.create(&object("v1", "Service", "website", to_loopback)).await;

    // The create passes only if the recorded CA has signed the certificate that is served.
    let mut old = restored.recorded["converted"].clone();
    remove(&mut old, "/metadata", &["uid", "resourceVersion"]);
    let (resource, key) = bench.locate(&old).await;
    until("the API server to reach the webhooks", async || {
        bench.admin.create(&resource, &key, &old, &Default::default()).await.is_ok()
            || bench.exists(&old).await
    })
    .await;
    let new = bench.get(&with(&old, json!({"apiVersion": "example.com/v1"}))).await;
    assert_eq!(new["spec"], restored.recorded["spec"]);
    assert_eq!(new["metadata"].get("annotations"), None);
    assert_eq!(bench.get(&old).await["spec"], old["spec"]);

    operating.stop().await.unwrap();
    restored.assert_kept(restored.of_kind("Secret")).await;
    assert_eq!(restored.sent(Method::DELETE), Vec::<String>::new());
}
