//! The memory that a review takes, as the peak of a process that answers one.

use std::{fs, net::SocketAddr};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use remuda_testenv::TestEnv;
use serde_json::{Value, json};

use super::{connect, exchange, limits::post, socket};
use crate::{program::Program, support::eventually};

/// For what does not depend on the review, such as buffers and the stacks of threads.
const ALLOWANCE: usize = 6 << 20;

/// A Website whose spec has a field that its type lacks. [`fill`] puts small maps into it.
fn website(replicas: Option<i32>) -> Value {
    let spec = json!({"image": "i", "replicas": replicas, "x": "MAPS"});
    json!({"apiVersion": "example.com/v1", "kind": "Website", "metadata": {"name": "w"}, "spec": spec})
}

fn conversion(objects: Vec<Value>) -> Value {
    json!({"request": {"uid": "u", "desiredAPIVersion": "example.com/v1alpha1", "objects": objects}})
}

/// The text of `review`, with about `size` bytes of small maps for its `MAPS`, or of short fields for its `FIELDS`.
fn fill(review: &Value, size: usize) -> String {
    let (text, map) = (review.to_string(), r#"{"a":1},"#);
    let maps = format!("[{}{{}}]", map.repeat(size / map.len() / text.matches("MAPS").count().max(1)));
    let fields: String = (0..size / 10).map(|at| format!(r#""{at:05x}":1,"#)).collect();
    text.replace(r#"\"MAPS\""#, &maps.replace('"', r#"\""#))
        .replace(r#""MAPS""#, &maps)
        .replace(r#""FIELDS""#, &format!(r#"{{{fields}"":1}}"#))
}

fn bytes(program: &Program, figure: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", program.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(figure)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}

#[tokio::test(flavor = "multi_thread")]
async fn a_review_of_small_maps_takes_at_most_ten_times_its_size() {
    // The example's webhooks have a fixed name, so they get a server of their own.
    let env = TestEnv::start().await.unwrap();
    let secrets = Api::<Secret>::namespaced(env.client().unwrap(), "default");
    let (_unused, registered) = socket();
    let args = format!(
        "website --install-crd --webhook-listen 127.0.0.1:0 --webhook-secret default/w --webhook-url https://{registered}"
    );

    let mut managed = website(Some(1));
    managed["metadata"]["managedFields"] = json!([{"fieldsV1": {"f:spec": managed["spec"]["x"].take()}}]);
    let mut partial = website(Some(1));
    partial["spec"].as_object_mut().unwrap().remove("image");
    let mut wide = website(Some(1));
    wide["spec"]["x"] = "FIELDS".into();
    let remainder = json!({"original": {"spec": {"x": "MAPS"}}, "returned": {"spec": {}}}).to_string();
    let metadata = json!({"annotations": {"remuda-webhook/v1-via-v1alpha1.00": remainder}});
    let old = json!({"apiVersion": "example.com/v1alpha1", "kind": "Website", "metadata": metadata, "spec": {"image": "i"}});
    let mut way_back = conversion(vec![old]);
    way_back["request"]["desiredAPIVersion"] = "example.com/v1".into();
    let mut edited = website(None);
    edited["spec"]["image"] = "j".into();
    let update =
        json!({"request": {"uid": "u", "operation": "UPDATE", "object": edited, "oldObject": website(None)}});
    let mut excesses = Vec::new();
    for (what, path, review, size, expected) in [
        ("one object", "/convert", conversion(vec![website(Some(1))]), 1 << 20, "Success"),
        ("one object", "/convert", conversion(vec![website(Some(1))]), 8 << 20, "Success"),
        ("one wide map", "/convert", conversion(vec![wide]), 1 << 20, "256 KiB"),
        ("the way back", "/convert", way_back, 1 << 20, r#""x":["#),
        ("managedFields", "/convert", conversion(vec![managed; 16]), 1 << 20, "Success"),
        ("a partial object", "/convert", conversion(vec![partial]), 1 << 20, "Success"),
        ("a default", "/default.v1.websites.example.com", update, 1 << 19, "JSONPatch"),
    ] {
        let program = Program::start(env.kubeconfig(), &args.split(' ').collect::<Vec<_>>());
        let address: SocketAddr = eventually("the listener", async || {
            let lines = program.stderr.all();
            lines.iter().find_map(|line| line.split_once("serving webhooks on ")?.1.parse().ok())
        })
        .await;
        let ca = secrets.get("w").await.unwrap().data.unwrap().remove("ca.crt").unwrap().0;
        let send = async |size| {
            let stream = connect(address, "127.0.0.1", &ca).await.unwrap();
            let answer = exchange(stream, &post(path, "1.0", &fill(&review, size))).await;
            assert!(answer.contains(if size == 0 { "200 OK" } else { expected }), "{what}: {answer:.500}");
        };
        send(0).await;
        // The program's code is left out, since the start may still be loading it.
        let before = bytes(&program, "RssAnon:");
        send(size).await;
        let growth = bytes(&program, "VmHWM:").saturating_sub(bytes(&program, "RssFile:") + before);
        let figure = format!("{what}: {} KiB for a review of {} KiB", growth >> 10, size >> 10);
        println!("{figure}");
        excesses.extend((growth > size * 10 + ALLOWANCE).then_some(figure));
    }
    assert_eq!(excesses, [""; 0]);
}
