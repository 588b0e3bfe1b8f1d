//! What a kubelet would report of a Pod. No I/O.

use serde_json::{Value, json};

use crate::admin::text;

/// Controllers count `minReadySeconds` and a Job's backoff from the times in a Pod's status. From this one, both are over.
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// What a test can make of a Pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodState {
    /// It runs, and passes its readiness probes.
    Ready,
    /// It runs, and fails its readiness probes.
    Unready,
    /// Its containers exited with 0. This is final.
    Succeeded,
    /// Its containers exited with 1. This is final.
    Failed,
}

impl PodState {
    /// The state that the Pod was last given.
    pub(super) fn of(pod: &Value) -> Option<Self> {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        match text(&pod["status"]["phase"]) {
            "Succeeded" => Some(Self::Succeeded),
            "Failed" => Some(Self::Failed),
            "Running" if conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") => {
                Some(Self::Ready)
            }
            "Running" => Some(Self::Unready),
            _ => None,
        }
    }

    /// What becomes of the Pod when all goes well.
    pub(super) fn healthy(pod: &Value) -> Self {
        if pod["spec"]["restartPolicy"] == "Always" { Self::Ready } else { Self::Succeeded }
    }

    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }

    /// The Pod with this state as its status.
    pub(super) fn given_to(self, pod: &Value) -> Value {
        let ended = |code: i32, reason: &str| json!({ "terminated": { "exitCode": code, "reason": reason, "startedAt": LONG_AGO, "finishedAt": LONG_AGO } });
        let (phase, state) = match self {
            Self::Ready | Self::Unready => ("Running", json!({ "running": { "startedAt": LONG_AGO } })),
            Self::Succeeded => ("Succeeded", ended(0, "Completed")),
            Self::Failed => ("Failed", ended(1, "Error")),
        };
        let is_ready = self == Self::Ready;
        let condition = |name: &str, holds: bool| json!({ "type": name, "status": if holds { "True" } else { "False" }, "lastTransitionTime": LONG_AGO });
        let container = |container: &Value| {
            json!({
                "name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0,
                "ready": is_ready, "started": !self.is_final(), "state": state,
            })
        };
        let containers: Vec<_> =
            pod["spec"]["containers"].as_array().into_iter().flatten().map(container).collect();

        let mut changed = pod.clone();
        let status = &mut changed["status"];
        status["phase"] = phase.into();
        status["startTime"] = LONG_AGO.into();
        status["containerStatuses"] = containers.into();
        status["conditions"] = json!([
            condition("Initialized", true),
            condition("ContainersReady", is_ready),
            condition("Ready", is_ready),
        ]);
        changed
    }
}
