//! [`ReadyRule`]: a user's own readiness check, which replaces the built-in rules for a kind or an object.

use std::{fmt, sync::Arc};

use kube::{Resource, core::GroupVersionKind};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Readiness, status};
use crate::kind;

type Evaluate = dyn Fn(&GroupVersionKind, &Value) -> Readiness + Send + Sync;

/// Says when an object is ready, in place of [`Readiness::of`].
///
/// The rule is not called for an object that is being deleted, or whose `status.observedGeneration` is behind. Such an
/// object is in progress.
///
/// ```
/// use k8s_openapi::api::apps::v1::Deployment;
/// use remuda_apply::{Readiness, ReadyRule};
///
/// let one_is_enough = ReadyRule::new(|web: &Deployment| {
///     match web.status.as_ref().and_then(|status| status.available_replicas) {
///         Some(1..) => Readiness::Ready,
///         _ => Readiness::InProgress("no replica is available".into()),
///     }
/// });
/// ```
#[derive(Clone)]
pub struct ReadyRule {
    kind: Option<GroupVersionKind>,
    evaluate: Arc<Evaluate>,
    checks_generation: bool,
}

impl ReadyRule {
    /// Calls `rule` with the object, as a typed kind or a `DynamicObject`. An object that does not decode has failed.
    ///
    /// The rule's reasons go into conditions and logs, so they should hold no timestamp and nothing secret.
    pub fn new<K: Resource<DynamicType: 'static> + DeserializeOwned>(
        rule: impl Fn(&K) -> Readiness + Send + Sync + 'static,
    ) -> Self {
        let evaluate = move |gvk: &GroupVersionKind, object: &Value| {
            // Items of lists come without their kind.
            let mut typed = object.clone();
            kind::set_type(&mut typed, gvk);
            match remuda_rest::decode_object::<K>(typed.to_string().as_bytes()) {
                Ok(object) => rule(&object),
                Err(error) => Readiness::Failed(format!("its rule cannot read it: {error}")),
            }
        };
        Self { kind: kind::of_type::<K>(), evaluate: Arc::new(evaluate), checks_generation: true }
    }

    /// An object is ready once it exists, whatever its status says.
    pub fn exists() -> Self {
        Self { kind: None, evaluate: Arc::new(|_, _| Readiness::Ready), checks_generation: false }
    }

    /// Calls the rule even if `status.observedGeneration` is behind, for a controller that does not update that field.
    #[must_use]
    pub fn for_any_generation(self) -> Self {
        Self { checks_generation: false, ..self }
    }

    /// Evaluates the rule for a typed object, as in a unit test of the rule.
    pub fn readiness_of<K: Resource<DynamicType = ()> + Serialize>(&self, object: &K) -> Readiness {
        let gvk = GroupVersionKind::gvk(&K::group(&()), &K::version(&()), &K::kind(&()));
        match serde_json::to_value(object) {
            Ok(object) => self.evaluate(&gvk, &object),
            Err(_) => Readiness::Failed("it cannot be written as JSON".to_owned()),
        }
    }

    /// The kind that the rule reads, if it is a typed one.
    pub fn kind(&self) -> Option<&GroupVersionKind> {
        self.kind.as_ref()
    }

    pub(crate) fn evaluate(&self, gvk: &GroupVersionKind, object: &Value) -> Readiness {
        status::terminating(object)
            .or_else(|| status::outdated(object).filter(|_| self.checks_generation))
            .unwrap_or_else(|| (self.evaluate)(gvk, object))
    }
}

impl fmt::Debug for ReadyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadyRule").field("kind", &self.kind).finish_non_exhaustive()
    }
}
