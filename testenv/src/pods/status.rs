//! The states that a test can give a Pod, and the status that a kubelet would report for each. No I/O.

use serde_json::{Value, json};

use crate::admin::{has_condition, items, text};

/// Controllers count `minReadySeconds` and a Job's backoff from the times in a Pod's status. With this time, both have
/// already elapsed.
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

/// No Pod with this image becomes healthy. The explorer uses it to get a rollout that never finishes.
pub(crate) const MISSING_IMAGE: &str = "remuda-testenv.invalid/missing";

/// Whether a Pod or a workload has a container with the [`MISSING_IMAGE`].
pub(crate) fn has_missing_image(object: &Value) -> bool {
    let pods = [&object["spec"], &object["spec"]["template"]["spec"]];
    let mut containers =
        pods.into_iter().flat_map(|pod| items(&pod["containers"]).chain(items(&pod["initContainers"])));
    containers.any(|container| text(&container["image"]).contains(MISSING_IMAGE))
}

/// A state that a test can put a Pod into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PodState {
    /// The Pod runs, and passes its readiness probes.
    Ready,
    /// The Pod runs, and fails its readiness probes.
    Unready,
    /// The Pod's containers exited with 0. This state is final.
    Succeeded,
    /// The Pod's containers exited with 1. This state is final.
    Failed,
}

impl PodState {
    /// The Pod's present state. `None` while it is pending.
    pub(super) fn of(pod: &Value) -> Option<Self> {
        match text(&pod["status"]["phase"]) {
            "Succeeded" => Some(Self::Succeeded),
            "Failed" => Some(Self::Failed),
            "Running" if has_condition(pod, "Ready") => Some(Self::Ready),
            "Running" => Some(Self::Unready),
            _ => None,
        }
    }

    /// The state that the Pod reaches when nothing goes wrong.
    pub(super) fn healthy(pod: &Value) -> Self {
        match pod["spec"]["restartPolicy"] == "Always" {
            _ if has_missing_image(pod) => Self::Unready,
            true => Self::Ready,
            false => Self::Succeeded,
        }
    }

    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }

    /// A copy of the Pod whose status shows this state.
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
        let containers: Vec<_> = items(&pod["spec"]["containers"]).map(container).collect();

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
