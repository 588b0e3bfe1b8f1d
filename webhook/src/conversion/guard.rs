//! The admission webhooks that a conversion adds for each API version. They see objects in the version that the client
//! sent.
//!
//! Fields that a version lacks are preserved in annotations. The mutating webhook keeps a client from dropping or
//! forging those. The validating webhooks refuse an object that cannot be converted, since every list in the other
//! version would then fail.

use std::{any::TypeId, collections::BTreeMap, sync::Arc};

use kube::api::{DynamicObject, PostParams};
use remuda_rest::{Error as ClientError, Rest};
use serde_json::value::RawValue;

use super::{Conversions, annotations_of, body_of, key_of, metadata_of, preserved, version::TypedVersion};
use crate::{
    Refusal, Rule,
    admission::{AdmissionHook, Handler, JsonPatch, Phase, RawChange, RuleSettings, Warnings},
    json,
};

/// Two `matchConditions`. The API server evaluates them itself, so an update of finalizers, labels or owners works
/// while no replica is up.
const TOUCHES_PRESERVED_FIELDS: &str = "(oldObject == null || object.metadata.?annotations != oldObject.metadata.?annotations) \
    && [object, oldObject].exists(one, one != null \
    && one.metadata.?annotations.orValue({}).exists(key, key.startsWith('remuda-webhook/')))";
const MAY_CHANGE_THE_SIZE: &str = "oldObject == null || object.metadata.generation != oldObject.metadata.generation \
    || object.metadata.?annotations != oldObject.metadata.?annotations || object.?status != oldObject.?status";

/// The metadata that a dry run leaves out, since the API server refuses it in a create or requires more permissions.
const NOT_IN_A_DRY_RUN: [&str; 4] = ["managedFields", "ownerReferences", "resourceVersion", "uid"];

/// The API server says this when an error in one field keeps it from evaluating the CEL rules of the others.
const RULES_SKIPPED: &str = "some validation rules were not checked";

/// The webhooks for every version. Without `rest` they can be registered, but not served.
pub(crate) fn hooks(conversions: &Conversions, rest: Option<&Rest>) -> Vec<Arc<AdmissionHook>> {
    let versions = conversions.0.iter().flat_map(|spoke| [&spoke.hub, &spoke.version]);
    let versions: BTreeMap<_, _> =
        versions.map(|version| ((version.crd(), &version.api().version), version)).collect();
    let mut hooks = Vec::new();
    for ((crd, name), own) in &versions {
        let others =
            versions.iter().filter(|((other_crd, other_name), _)| other_crd == crd && other_name != name);
        let guard = Arc::new(ConversionGuard {
            conversions: conversions.clone(),
            own: (*own).clone(),
            others: others.map(|(_, other)| (*other).clone()).collect(),
            rest: rest.cloned(),
        });
        hooks.push(guard.clone().hook(Phase::Mutating, None));
        hooks.push(guard.clone().hook(Phase::Validating, None));
        hooks.push(guard.hook(Phase::Validating, Some("status")));
    }
    hooks
}

/// Checks the writes that clients make through the version `own`.
struct ConversionGuard {
    conversions: Conversions,
    own: TypedVersion,
    others: Vec<TypedVersion>,
    rest: Option<Rest>,
}

impl ConversionGuard {
    fn hook(self: Arc<Self>, phase: Phase, subresource: Option<&str>) -> Arc<AdmissionHook> {
        let condition = if phase == Phase::Mutating { TOUCHES_PRESERVED_FIELDS } else { MAY_CHANGE_THE_SIZE };
        let settings = RuleSettings {
            subresource: subresource.map(str::to_owned),
            is_exact: true,
            condition: Some(condition),
            ..Rule::<DynamicObject>::dynamic(self.own.resource.clone()).settings
        };
        let name = format!("{}-conversion.{}", phase.verb(), settings.target());
        let handler: Handler = Box::new(move |request, warnings| {
            let guard = self.clone();
            Box::pin(async move { guard.admit(phase, &request, &warnings).await })
        });
        Arc::new(AdmissionHook { name, phase, settings, object_type: TypeId::of::<Self>(), handler })
    }

    async fn admit(
        &self,
        phase: Phase,
        request: &RawChange,
        warnings: &Warnings,
    ) -> Result<JsonPatch, Refusal> {
        let object = str::from_utf8(&request.object)?;
        let old = request.old.as_deref().map(str::from_utf8).transpose()?;
        let mut patch = JsonPatch::default();
        if phase == Phase::Validating {
            return self.check_conversions(object, old, warnings).map(|()| patch);
        }
        let annotations = match old {
            Some(old) => self.annotations(object, old),
            None => self.check_restored_fields(object).await?,
        };
        if json::sorted_fields(&annotations) != json::sorted_fields(annotations_of(object)) {
            if old.is_some() && json::fields(annotations_of(object)).any(|(key, _)| self.preserves(key)) {
                let warning = "the annotations remuda-webhook/*-via-* hold fields of another version, and cannot be changed through this one";
                warnings.lock().push(warning.to_owned());
            }
            patch.set("/metadata/annotations", Some(&annotations));
        }
        Ok(patch)
    }

    /// Whether the annotation `key` preserves fields of another version.
    fn preserves(&self, key: &str) -> bool {
        self.others.iter().any(|other| preserved::is_for(&other.api().version, key))
    }

    /// The annotations of `object`, but with the preserved fields of `source`.
    fn annotations(&self, object: &str, source: &str) -> String {
        let from_client = json::fields(annotations_of(object)).filter(|(key, _)| !self.preserves(key));
        json::object(
            from_client.chain(json::fields(annotations_of(source)).filter(|(key, _)| self.preserves(key))),
        )
    }

    fn with_annotations_of(&self, object: &str, source: &str) -> Result<String, Refusal> {
        let metadata = metadata_of(object, &self.annotations(object, source), &[]);
        Ok(self.own.object(&metadata, &body_of(object)?))
    }

    /// Refuses an object that cannot be converted to every other version. If the old object could not be converted
    /// either, this only warns, so that the object can be repaired in steps.
    fn check_conversions(&self, object: &str, old: Option<&str>, warnings: &Warnings) -> Result<(), Refusal> {
        for other in &self.others {
            let failure = |object| self.conversions.convert(object, &other.api().api_version).err();
            let Some(error) = failure(object) else { continue };
            let why = format!("this object would make every list in {} fail: {error}", other.api().version);
            if old.and_then(failure).is_none() {
                return Err(Refusal::forbidden(".", why));
            }
            warnings.lock().push(why.replace(char::is_control, " "));
        }
        Ok(())
    }

    /// Returns the annotations to store for a new object. One that is restored from a backup brings preserved fields,
    /// so a dry run in each other version checks that its schema accepts them.
    async fn check_restored_fields(&self, sent: &str) -> Result<String, Refusal> {
        let mut object = sent.to_owned();
        for other in &self.others {
            let api = other.api();
            if json::fields(annotations_of(&object)).all(|(key, _)| !preserved::is_for(&api.version, key)) {
                continue;
            }
            // The validating webhook refuses what cannot be converted.
            let Ok(converted) = self.conversions.convert(&object, &api.api_version) else { continue };
            let (status, mut faults) = self.dry_run(other, &converted).await?;
            if !faults.is_empty() {
                // Only faults in preserved fields count. The client's own version validates the visible fields.
                let plain =
                    self.conversions.convert(&self.with_annotations_of(&object, "{}")?, &api.api_version)?;
                let (_, visible) = self.dry_run(other, &plain).await?;
                faults.retain(|fault| !visible.contains(fault) || fault.1.contains(RULES_SKIPPED));
            }
            Refusal::all(faults.into_iter().map(|(field, why)| {
                Err(Refusal::forbidden(
                    field,
                    format_args!("{} refuses what the annotations hold: {why}", api.version),
                ))
            }))?;
            // If the API server drops the status of a new object, the annotations must not smuggle one in.
            let brought = json::without_nulls(json::get(&converted, "status"))?;
            let dropped: &[&str] = if json::join(&status, &brought) == status { &[] } else { &["status"] };
            // Converting back rebuilds the annotations, so that they hold only what was checked.
            let back =
                self.conversions.convert(&json::without(&converted, dropped), &self.own.api().api_version)?;
            object = self.with_annotations_of(&object, &back)?;
        }
        Ok(self.annotations(sent, &object))
    }

    /// Tries a create in `version`. Returns the status that would be stored, and each refused field with the reason.
    async fn dry_run(
        &self,
        version: &TypedVersion,
        object: &str,
    ) -> Result<(String, Vec<(String, String)>), Refusal> {
        let rest = self.rest.as_ref().ok_or_else(|| Refusal::internal("the webhook has no API client"))?;
        // With preserved fields in its annotations, the dry run would trigger another dry run.
        let preserves = |key| self.preserves(key) || preserved::is_for(&self.own.api().version, key);
        let annotations =
            json::object(json::fields(annotations_of(object)).filter(|(key, _)| !preserves(key)));
        let metadata = metadata_of(object, &annotations, &NOT_IN_A_DRY_RUN);
        let trial = RawValue::from_string(version.object(&metadata, &body_of(object)?))?;
        let params = PostParams { dry_run: true, field_manager: None };
        match rest.create(&version.resource, &key_of(object), &trial, &params).await {
            Ok(stored) => {
                let status = json::get(stored.decode::<&RawValue>()?.get(), "status");
                Ok((json::without_nulls(status)?, Vec::new()))
            }
            // The API server validates before it checks that the name is free. A version that is not served has no
            // clients.
            Err(error) if error.is_already_exists() || error.is_not_served() => Ok(Default::default()),
            Err(error) if error.is_invalid() || error.is_denied_by_webhook() => {
                Ok((String::new(), faults(&error)))
            }
            Err(error) => {
                Err(Refusal::internal(format_args!("cannot check the fields in the annotations: {error}")))
            }
        }
    }
}

fn faults(error: &ClientError) -> Vec<(String, String)> {
    let causes =
        error.status().into_iter().flat_map(|status| &status.details).flat_map(|details| &details.causes);
    let faults: Vec<_> = causes.map(|cause| (cause.field.clone(), cause.message.clone())).collect();
    if faults.is_empty() { vec![(".".to_owned(), error.to_string())] } else { faults }
}
