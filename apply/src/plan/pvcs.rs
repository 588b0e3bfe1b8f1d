//! Decides whether later stages should wait for an unbound PersistentVolumeClaim (PVC). A `WaitForFirstConsumer`
//! StorageClass binds a PVC only once a Pod mounts it, so waiting could block for ever.

use serde_json::Value;

use crate::{ObjectId, json, set::Child};

/// Which children of the set mount a PVC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PvcUse {
    Never,
    /// Only children that run no Pod now: a CronJob, a suspended Job, or a workload with no replicas.
    Eventually,
    /// A child in the PVC's stage or an earlier one.
    Now,
    /// A child in a later stage, which therefore must not wait for the PVC.
    ByALaterStage,
}

impl PvcUse {
    pub fn of(pvc: &Child, children: &[Child]) -> Self {
        let neighbours = children.iter().filter(|other| other.id.key.namespace() == pvc.id.key.namespace());
        let uses = neighbours.filter_map(|other| {
            let object = other.entry.parse().ok().filter(|object| mounts(&other.id, object, &pvc.id))?;
            Some(match (is_idle(&other.id, &object), other.stage > pvc.stage) {
                (true, _) => Self::Eventually,
                (false, false) => Self::Now,
                (false, true) => Self::ByALaterStage,
            })
        });
        uses.max().unwrap_or(Self::Never)
    }

    /// Whether the PVC's StorageClass decides if the PVC is waited for.
    pub fn depends_on_class(self) -> bool {
        self < Self::Now
    }

    /// Whether the unbound PVC counts as ready. `binds_late` is `None` if its StorageClass could not be read.
    pub fn counts_as_ready(self, binds_late: Option<bool>) -> bool {
        self.depends_on_class() && binds_late.unwrap_or(self == Self::Eventually)
    }
}

fn is_idle(id: &ObjectId, object: &Value) -> bool {
    matches!(id.kind(), ("batch", "CronJob") | ("", "PodTemplate"))
        || object["spec"]["suspend"] == true
        || object["spec"]["replicas"] == 0
}

/// Whether `object` refers to `pvc`. Pods use `claimName`, and custom resources such fields as `existingClaim`.
pub(crate) fn mounts(id: &ObjectId, object: &Value, pvc: &ObjectId) -> bool {
    let names_it =
        |field: &str, value: &Value| value == pvc.key.name() && field.to_ascii_lowercase().contains("claim");
    id.key.namespace() == pvc.key.namespace() && json::any_field(object, &names_it)
}
