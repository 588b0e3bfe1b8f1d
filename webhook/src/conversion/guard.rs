//! The admission webhooks that come with a conversion. Each version has its own, and gets objects as its clients send them.
//!
//! The mutating one keeps a client from dropping or forging the fields of other versions, which travel in annotations.
//! The validating ones refuse an object that another version could not show, since each list there would then fail.

use std::{any::TypeId, collections::BTreeMap, sync::Arc};

use kube::api::{DynamicObject, PostParams};
use remuda_rest::{Error as ClientError, Rest};
use serde_json::value::RawValue;

use super::{Conversions, annotations_of, body_of, key_of, metadata_of, remainder, version::Version};
use crate::{
    Refusal, Rule,
    admission::{Handler, Hook, Patch, Phase, Request, Settings, Warnings},
    json,
};

/// The API server evaluates these two, so an update of finalizers, labels or owners does not need a replica to be up.
const TOUCHES_OUR_ANNOTATIONS: &str = "(oldObject == null || object.metadata.?annotations != oldObject.metadata.?annotations) \
    && [object, oldObject].exists(one, one != null \
    && one.metadata.?annotations.orValue({}).exists(key, key.startsWith('remuda-webhook/')))";
const MAY_CHANGE_THE_SIZE: &str = "oldObject == null || object.metadata.generation != oldObject.metadata.generation \
    || object.metadata.?annotations != oldObject.metadata.?annotations || object.?status != oldObject.?status";

/// The metadata that a dry run leaves out, since the server refuses it in a create or asks for more rights.
const NOT_IN_A_DRY_RUN: [&str; 4] = ["managedFields", "ownerReferences", "resourceVersion", "uid"];

/// The API server says this when an error in one field keeps it from evaluating the CEL rules of the others.
const RULES_SKIPPED: &str = "some validation rules were not checked";

/// The hooks of every version. Without `rest` they can be registered, and not served.
pub(crate) fn hooks(conversions: &Conversions, rest: Option<&Rest>) -> Vec<Arc<Hook>> {
    let versions = conversions.0.iter().flat_map(|spoke| [&spoke.hub, &spoke.version]);
    let versions: BTreeMap<_, _> = versions.map(|one| ((one.crd(), &one.api().version), one)).collect();
    let mut hooks = Vec::new();
    for ((crd, name), own) in &versions {
        let others = versions.iter().filter(|((its_crd, its_name), _)| its_crd == crd && its_name != name);
        let guard = Arc::new(Guard {
            conversions: conversions.clone(),
            own: (*own).clone(),
            others: others.map(|(_, other)| (*other).clone()).collect(),
            rest: rest.cloned(),
        });
        hooks.push(guard.clone().hook(Phase::Default, None));
        hooks.push(guard.clone().hook(Phase::Validate, None));
        hooks.push(guard.hook(Phase::Validate, Some("status")));
    }
    hooks
}

/// Checks the writes through one version.
struct Guard {
    conversions: Conversions,
    own: Version,
    others: Vec<Version>,
    rest: Option<Rest>,
}

impl Guard {
    fn hook(self: Arc<Self>, phase: Phase, subresource: Option<&str>) -> Arc<Hook> {
        let settings = Settings {
            subresource: subresource.map(str::to_owned),
            is_exact: true,
            condition: Some(if phase == Phase::Default {
                TOUCHES_OUR_ANNOTATIONS
            } else {
                MAY_CHANGE_THE_SIZE
            }),
            ..Rule::<DynamicObject>::dynamic(self.own.resource.clone()).settings
        };
        let name = format!("{}-conversion.{}", phase.verb(), settings.target());
        let handler: Handler = Box::new(move |request, warnings| {
            let guard = self.clone();
            Box::pin(async move { guard.admit(phase, &request, &warnings).await })
        });
        Arc::new(Hook { name, phase, settings, object: TypeId::of::<Self>(), handler })
    }

    async fn admit(&self, phase: Phase, request: &Request, warnings: &Warnings) -> Result<Patch, Refusal> {
        let object = str::from_utf8(&request.object)?;
        let old = request.old.as_deref().map(str::from_utf8).transpose()?;
        let mut patch = Patch::default();
        if phase == Phase::Validate {
            return self.check_conversions(object, old, warnings).map(|()| patch);
        }
        let annotations = match old {
            Some(old) => self.annotations(object, old),
            None => self.check_create(object).await?,
        };
        if json::sorted_fields(&annotations) != json::sorted_fields(annotations_of(object)) {
            if old.is_some() && json::fields(annotations_of(object)).any(|(key, _)| self.is_ours(key)) {
                let warning = "the annotations remuda-webhook/*-via-* hold fields of another version, and stay as they are";
                warnings.lock().push(warning.to_owned());
            }
            patch.set("/metadata/annotations", Some(&annotations));
        }
        Ok(patch)
    }

    fn is_ours(&self, key: &str) -> bool {
        self.others.iter().any(|other| remainder::is_of(&other.api().version, key))
    }

    /// The annotations of `object`, with those of `source` for the fields of other versions.
    fn annotations(&self, object: &str, source: &str) -> String {
        let clients = json::fields(annotations_of(object)).filter(|(key, _)| !self.is_ours(key));
        json::object(clients.chain(json::fields(annotations_of(source)).filter(|(key, _)| self.is_ours(key))))
    }

    fn with_annotations_of(&self, object: &str, source: &str) -> Result<String, Refusal> {
        let metadata = metadata_of(object, &self.annotations(object, source), &[]);
        Ok(self.own.object(&metadata, &body_of(object).map_err(Refusal::broken)?))
    }

    /// An object that was broken already may be written, so that it can be repaired in steps.
    fn check_conversions(&self, object: &str, old: Option<&str>, warnings: &Warnings) -> Result<(), Refusal> {
        for other in &self.others {
            let failure = |object| self.conversions.convert(object, &other.api().api_version).err();
            let Some(error) = failure(object) else { continue };
            let why = format!("no list in {} can be read with this object: {error}", other.api().version);
            if old.and_then(failure).is_none() {
                return Err(Refusal::forbidden(".", why));
            }
            warnings.lock().push(why.replace(char::is_control, " "));
        }
        Ok(())
    }

    /// A restore from a backup brings fields of other versions, so the API server is asked whether each of those versions
    /// accepts them. Gives the annotations to store.
    async fn check_create(&self, sent: &str) -> Result<String, Refusal> {
        let mut object = sent.to_owned();
        for other in &self.others {
            let api = other.api();
            if json::fields(annotations_of(&object)).all(|(key, _)| !remainder::is_of(&api.version, key)) {
                continue;
            }
            // The validating webhook refuses what cannot be converted.
            let Ok(converted) = self.conversions.convert(&object, &api.api_version) else { continue };
            let (status, mut faults) = self.dry_run(other, &converted).await?;
            if !faults.is_empty() {
                // The fields that the client can see are for the client's own version to judge.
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
            // Where the server drops the status of a new object, the annotations must not bring one in.
            let brought = json::without_nulls(json::get(&converted, "status")).map_err(Refusal::broken)?;
            let dropped: &[&str] = if json::join(&status, &brought) == status { &[] } else { &["status"] };
            // The annotations are made afresh, so that they hold nothing but what was checked.
            let back =
                self.conversions.convert(&json::without(&converted, dropped), &self.own.api().api_version)?;
            object = self.with_annotations_of(&object, &back)?;
        }
        Ok(self.annotations(sent, &object))
    }

    /// The status that a create in `version` would store, and each field that it refuses with the reason.
    async fn dry_run(
        &self,
        version: &Version,
        object: &str,
    ) -> Result<(String, Vec<(String, String)>), Refusal> {
        let rest = self.rest.as_ref().ok_or_else(|| Refusal::broken("it has no client"))?;
        // With our annotations, the dry run would cause another.
        let is_ours = |key| self.is_ours(key) || remainder::is_of(&self.own.api().version, key);
        let annotations = json::object(json::fields(annotations_of(object)).filter(|(key, _)| !is_ours(key)));
        let metadata = metadata_of(object, &annotations, &NOT_IN_A_DRY_RUN);
        let trial =
            RawValue::from_string(version.object(&metadata, &body_of(object).map_err(Refusal::broken)?))?;
        let params = PostParams { dry_run: true, field_manager: None };
        match rest.create(&version.resource, &key_of(object), &trial, &params).await {
            Ok(stored) => {
                let status =
                    json::get(stored.decode::<&RawValue>().map_err(Refusal::broken)?.get(), "status");
                Ok((json::without_nulls(status).map_err(Refusal::broken)?, Vec::new()))
            }
            // The server validates before it looks for the name. A version that is not served has no clients.
            Err(error) if error.is_already_exists() || error.is_not_served() => Ok(Default::default()),
            Err(error) if error.is_invalid() || error.is_denied_by_webhook() => {
                Ok((String::new(), faults(&error)))
            }
            Err(error) => {
                Err(Refusal::broken(format_args!("it cannot check the fields in the annotations: {error}")))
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
