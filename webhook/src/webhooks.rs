//! [`Webhooks`], the builder in which a program lists its defaulters, validators and conversions.

use std::{any::TypeId, fmt, sync::Arc, time::Duration};

use remuda_generic::Kind;
use remuda_rest::{Rest, decode_object};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    Change, Error, Refusal, Rule,
    admission::{AdmissionHook, Defaulter, Handler, Phase, RuleSettings, defaulter, validator},
    conversion::{Conversions, Spoke, guard},
};

/// The handlers and conversions of one operator. A [`WebhookServer`](crate::WebhookServer) runs them.
///
/// A handler is cloned for each call, and may be called more than once for a request: again once a cache that it read
/// is filled, and as a dry run on the old object after it has refused an update.
#[derive(Clone)]
#[must_use]
pub struct Webhooks {
    pub(crate) name: String,
    pub(crate) hooks: Vec<Arc<AdmissionHook>>,
    pub(crate) conversions: Conversions,
}

/// An object that [`Webhooks::admit`] admitted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Admitted<K> {
    /// The object with its defaults.
    pub object: K,
    /// The warnings that the client would get.
    pub warnings: Vec<String>,
}

impl Webhooks {
    /// `name` names the webhook configurations, so it must be unique in the cluster, and stay the same in each release.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), hooks: Vec::new(), conversions: Conversions::default() }
    }

    /// The name of the webhook configurations.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lets `defaults` edit [`Change::object`] in each create and update of `K`. Fields that `K` lacks are kept.
    #[doc(alias = "mutate", alias = "WithDefaulter")]
    pub fn defaults<K, F>(self, defaults: F) -> Self
    where
        K: Kind,
        F: AsyncFnOnce(&mut Change<K>) -> Result<(), Refusal>,
        F: for<'a> Defaulter<&'a mut Change<K>> + Clone + Send + Sync + 'static,
    {
        self.defaults_on(Rule::<K>::new(), defaults)
    }

    /// Like [`defaults`](Self::defaults), for the requests that `rule` matches.
    pub fn defaults_on<K, F>(self, rule: Rule<K>, defaults: F) -> Self
    where
        K: Serialize + DeserializeOwned + Send + 'static,
        F: AsyncFnOnce(&mut Change<K>) -> Result<(), Refusal>,
        F: for<'a> Defaulter<&'a mut Change<K>> + Clone + Send + Sync + 'static,
    {
        self.add(Phase::Mutating, rule.settings, TypeId::of::<K>(), defaulter::<K, F>(defaults))
    }

    /// Lets `validate` refuse a create or update of `K`, after all defaulting.
    ///
    /// An update is not refused for a field that it leaves unchanged, if `validate` reports the same fault for the old
    /// object.
    #[doc(alias = "WithValidator")]
    pub fn validate<K, F, Fut>(self, validate: F) -> Self
    where
        K: Kind,
        F: FnOnce(Change<K>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        self.validate_on(Rule::new(), validate)
    }

    /// Like [`validate`](Self::validate), for the requests that `rule` matches.
    pub fn validate_on<K, F, Fut>(self, rule: Rule<K>, validate: F) -> Self
    where
        K: DeserializeOwned + Send + 'static,
        F: FnOnce(Change<K>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        self.add(Phase::Validating, rule.settings, TypeId::of::<K>(), validator(validate))
    }

    /// Converts between a version and the kind's one hub version, by their `From` or `TryFrom`.
    ///
    /// Those functions need not copy the metadata, and cannot change it. Fields that they drop are kept in annotations
    /// for the way back. This also registers admission webhooks, which protect those annotations and refuse an object
    /// that cannot be converted.
    pub fn convert<Version, Hub>(mut self) -> Self
    where
        Version: Kind + TryFrom<Hub, Error: fmt::Display>,
        Hub: Kind + TryFrom<Version, Error: fmt::Display>,
    {
        self.conversions.add(Spoke::new::<Version, Hub>());
        self
    }

    /// Runs the defaulters and then the validators of `K` as the API server would, but with no server. For unit tests.
    ///
    /// It skips the handlers for subresources, and ignores selectors.
    pub async fn admit<K: Serialize + DeserializeOwned + 'static>(
        &self,
        change: Change<K>,
    ) -> Result<Admitted<K>, Refusal> {
        let mut request = change.encode()?;
        let mut warnings = Vec::new();
        for hook in self.of(Phase::Mutating).chain(self.of(Phase::Validating)) {
            let matches =
                hook.settings.subresource.is_none() && hook.settings.operations.contains(&request.operation);
            if matches && hook.object_type == TypeId::of::<K>() {
                let decision = hook.decide(&request, Duration::MAX).await;
                let patch = decision.result?;
                if !patch.is_empty() {
                    let mut object: Value = serde_json::from_slice(&request.object)?;
                    json_patch::patch(&mut object, &serde_json::from_str::<json_patch::Patch>(&patch.0)?)?;
                    request.object = serde_json::to_vec(&object)?.into();
                }
                warnings.extend(decision.warnings);
            }
        }
        Ok(Admitted { object: decode_object(&request.object).map_err(Refusal::undecodable)?, warnings })
    }

    /// Converts `object` as the webhook would, but with no server. For unit tests.
    pub fn converted<To: Kind>(&self, object: &impl Kind) -> Result<To, Error> {
        let failed = |error: serde_json::Error| Error::Conversion(error.to_string());
        let converted = self
            .conversions
            .convert(&serde_json::to_string(object).map_err(failed)?, &To::api_version(&()))?;
        serde_json::from_str(&converted).map_err(failed)
    }

    /// The admission webhooks, in the order of their calls. Those of the conversions come first, so that a defaulter sees
    /// the fields that a client of another version has left out. `rest` is needed only to serve them.
    pub(crate) fn all_hooks(&self, rest: Option<&Rest>) -> Vec<Arc<AdmissionHook>> {
        [guard::hooks(&self.conversions, rest), self.hooks.clone()].concat()
    }

    fn of(&self, phase: Phase) -> impl Iterator<Item = &Arc<AdmissionHook>> {
        self.hooks.iter().filter(move |hook| hook.phase == phase)
    }

    /// Adds a handler. Its name depends only on the other handlers of the same resource, so that releases agree on it.
    fn add(mut self, phase: Phase, settings: RuleSettings, object_type: TypeId, handler: Handler) -> Self {
        let (verb, resource) = (phase.verb(), settings.target());
        let name = match self.of(phase).filter(|hook| hook.settings.target() == resource).count() {
            0 => format!("{verb}.{resource}"),
            earlier => format!("{verb}-{}.{resource}", earlier + 1),
        };
        self.hooks.push(Arc::new(AdmissionHook { name, phase, settings, object_type, handler }));
        self
    }
}

impl fmt::Debug for Webhooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Webhooks")
            .field("name", &self.name)
            .field("admission", &self.hooks.iter().map(|hook| &hook.name).collect::<Vec<_>>())
            .field("conversion", &self.conversions.crds())
            .finish()
    }
}
