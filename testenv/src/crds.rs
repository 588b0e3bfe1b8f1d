//! Installs a CustomResourceDefinition, and waits until the API server serves its kind.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;

use crate::{
    Result,
    admin::{Admin, has_code, items, percent_encode, text},
    error::Context,
    wait::{Backoff, DEADLINE, within},
};

/// For five seconds after a CRD is established, the API server delays each create by two seconds, so that other API
/// servers can catch up. Tests should not wait, so the time of the `Established` condition is set back to this date.
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// Applies a CRD and waits until it is served. Returns whether the CRD is new.
pub(crate) async fn install(admin: &Admin, crd: &CustomResourceDefinition) -> Result<bool> {
    let name = crd.metadata.name.as_deref().ok_or("it has no name").cannot("install a CRD")?;
    let action = format!("install the CRD {name}");
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}", percent_encode(name));
    let mut desired = serde_json::to_value(crd).cannot(&action)?;
    desired["status"] = Value::Null;

    within(DEADLINE, &format!("the CRD {name} to be served"), async {
        let (mut new, mut backoff) = (false, Backoff::default());
        loop {
            // Applied on each attempt, because an earlier CRD of this name may still be terminating.
            let mut live = admin.apply(&path, &desired).await.cannot(&action)?;
            if let Some(names) = condition(&mut live, "NamesAccepted", "False") {
                return Err(text(&names["message"])).cannot(&action);
            }
            let terminating = !live["metadata"]["deletionTimestamp"].is_null();
            match condition(&mut live, "Established", "True").filter(|_| !terminating) {
                Some(established) if established["lastTransitionTime"] != LONG_AGO => {
                    new = true;
                    established["lastTransitionTime"] = LONG_AGO.into();
                    match admin.put(&format!("{path}/status"), &live).await {
                        Err(error) if !has_code(&error, 409) => return Err(error).cannot(&action),
                        _ => {}
                    }
                }
                Some(_) if is_served(admin, &desired["spec"]).await => return Ok(new),
                _ => {}
            }
            backoff.wait().await;
        }
    })
    .await?
}

fn condition<'a>(crd: &'a mut Value, type_: &str, status: &str) -> Option<&'a mut Value> {
    let conditions = crd.pointer_mut("/status/conditions")?.as_array_mut()?;
    conditions.iter_mut().find(|condition| condition["type"] == type_ && condition["status"] == status)
}

/// Whether every served version is in discovery and can be listed.
async fn is_served(admin: &Admin, spec: &Value) -> bool {
    let plural = text(&spec["names"]["plural"]);
    for version in items(&spec["versions"]).filter(|version| version["served"] == true) {
        let path = format!("/apis/{}/{}", text(&spec["group"]), text(&version["name"]));
        let Ok(discovery) = admin.get(&path).await else { return false };
        let listed = items(&discovery["resources"]).any(|kind| kind["name"] == plural);
        if !listed || admin.get(&format!("{path}/{plural}?limit=1")).await.is_err() {
            return false;
        }
    }
    true
}
