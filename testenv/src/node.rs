//! A Node with no machine behind it, so that DaemonSets have somewhere to put a Pod.

use serde_json::json;

use crate::{
    Result,
    admin::{Admin, segment},
    error::Context,
};

pub(crate) async fn add(admin: &Admin, name: &str) -> Result<()> {
    let action = format!("add the Node {name}");
    let ready = json!({ "type": "Ready", "status": "True" });
    let node = json!({
        "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name, "kubernetes.io/os": "linux" } },
        "status": { "conditions": [ready] },
    });
    let mut node = admin.post("/api/v1/nodes", &node).await.cannot(&action)?;
    // Admission taints each new Node as not ready, and no controller here takes that off.
    node["spec"]["taints"] = json!([]);
    admin.put(&format!("/api/v1/nodes/{}", segment(name)), &node).await.cannot(&action).map(drop)
}
