//! A user's own rule, in place of the built-in one.

use std::{fmt, sync::Arc};

use kube::{Resource, core::GroupVersionKind};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{status, verdict::Readiness};
use crate::{json, kind};

type Judge = dyn Fn(&GroupVersionKind, &Value) -> Readiness + Send + Sync;

/// Says when an object is ready, in place of [`Readiness::of`].
///
/// The rule is not asked about an object that is being deleted, nor about one whose `status.observedGeneration` is
/// behind. Those are in progress.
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
    judge: Arc<Judge>,
    checks_generation: bool,
}

impl ReadyRule {
    /// Has `rule` judge the object, as a typed kind or a `DynamicObject`. One that does not decode has failed.
    ///
    /// Its reasons go into conditions and logs, so they should hold no time and nothing secret.
    pub fn new<K: Resource<DynamicType: 'static> + DeserializeOwned>(
        rule: impl Fn(&K) -> Readiness + Send + Sync + 'static,
    ) -> Self {
        let judge = move |gvk: &GroupVersionKind, object: &Value| match remuda_rest::decode_object::<K>(
            with_type(object, gvk).as_bytes(),
        ) {
            Ok(object) => rule(&object),
            Err(error) => Readiness::Failed(format!("its rule cannot read it: {error}")),
        };
        Self { kind: kind::of_type::<K>(), judge: Arc::new(judge), checks_generation: true }
    }

    /// An object is ready once it exists, whatever its status says.
    pub fn exists() -> Self {
        Self { kind: None, judge: Arc::new(|_, _| Readiness::Ready), checks_generation: false }
    }

    /// Asks the rule also when `status.observedGeneration` is behind, for a controller that does not keep it up.
    #[must_use]
    pub fn for_any_generation(self) -> Self {
        Self { checks_generation: false, ..self }
    }

    /// What the rule makes of a typed object, as in a test of the rule.
    pub fn readiness_of<K: Resource<DynamicType = ()> + Serialize>(&self, object: &K) -> Readiness {
        let gvk = GroupVersionKind::gvk(&K::group(&()), &K::version(&()), &K::kind(&()));
        match serde_json::to_value(object) {
            Ok(object) => self.judge(&gvk, &object),
            Err(_) => Readiness::Failed("it cannot be written as JSON".to_owned()),
        }
    }

    /// The kind that the rule reads, if it is a typed one.
    pub fn kind(&self) -> Option<&GroupVersionKind> {
        self.kind.as_ref()
    }

    pub(crate) fn judge(&self, gvk: &GroupVersionKind, object: &Value) -> Readiness {
        status::terminating(object)
            .or_else(|| status::outdated(object).filter(|_| self.checks_generation))
            .unwrap_or_else(|| (self.judge)(gvk, object))
    }
}

/// Items of lists come without their kind.
fn with_type(object: &Value, gvk: &GroupVersionKind) -> String {
    let mut typed = object.clone();
    json::edit(&mut typed, &[], |fields| {
        fields.insert("apiVersion".into(), gvk.api_version().into());
        fields.insert("kind".into(), (&*gvk.kind).into());
    });
    typed.to_string()
}

impl fmt::Debug for ReadyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadyRule").field("kind", &self.kind).finish_non_exhaustive()
    }
}
