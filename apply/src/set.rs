//! The inputs that all steps of one call of `apply` share: the [`Set`] that is being applied, and each desired object
//! as a [`Child`]. [`Set::desired`] builds the JSON that a child should have in the cluster. This module does no I/O.

use std::sync::{Arc, OnceLock};

use remuda_rest::ResourceType;
use serde_json::{Value, json};

use crate::{
    ALTERED_ANNOTATION, APPLIED_ANNOTATION, Error, INPUTS_ANNOTATION, KINDS_ANNOTATION_PREFIX, ObjectId,
    Result, STAGE_ANNOTATION,
    diff::{IDENTIFYING, SERVER_METADATA},
    format::{
        identity::{Identity, Ownership},
        owner::Owner,
        record, secret,
        stage::Stage,
    },
    json,
    kind::{CRD, GroupKind, JOB, JOB_TTL, SECRET, SERVICE, pod_template_path},
    memory::Memory,
    object_set::Entry,
    options::{KindRules, Options},
    other_tools::{chart_hooks::ChartHook, keep_marks},
};

/// Which operation of `Apply` a pass carries out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PassMode {
    Apply,
    DryRun,
    /// Only check readiness, and write nothing.
    Inspect,
    /// Add the objects, such as a backup Job, that must run while the owner is being deleted.
    Teardown,
    /// Delete, release or list the members of an owner that is being deleted or is gone.
    CleanUp,
}

/// The set that a pass works on: its options, its identity and its owner.
pub(crate) struct Set<'a> {
    pub options: &'a Options,
    /// The memory that all copies of one `Apply` share.
    pub shared: &'a Memory,
    pub identity: Identity,
    pub owner: Option<Arc<Owner>>,
    pub mode: PassMode,
}

/// A desired object whose kind and namespace have been resolved.
pub(crate) struct Child {
    pub id: ObjectId,
    pub entry: Entry,
    /// A hash of the child's kind and key, under which the set's memory knows it.
    pub memory_key: u64,
    /// The options ask for an ownerReference, and the child is able to have one.
    pub gets_owner_reference: bool,
    pub availability: Availability,
    /// The child is written once all children with a lower stage are ready.
    pub stage: u32,
    /// For a workload that other objects roll, the value of its `inputs` annotation. It is set once those are written.
    pub inputs: OnceLock<String>,
}

/// Whether the API server serves a child's kind yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Availability {
    Served,
    /// The kind is not served yet, but the set has its CRD.
    AfterCrd,
    /// The kind is not served yet, and an earlier stage may install it. Its plural and scope are guessed.
    AfterEarlierStage,
}

impl Child {
    pub fn kind(&self) -> GroupKind<'_> {
        self.id.kind()
    }

    pub fn is_crd_of(&self, child: &Child) -> bool {
        self.kind() == CRD && self.id.key.name() == crd_name(&child.id.resource)
    }

    /// The warning for a Job that asks for a TTL, which apply leaves out.
    pub fn ttl_warning(&self) -> Option<String> {
        let has_ttl = self.kind() == JOB && !self.entry.parse().ok()?["spec"][JOB_TTL].is_null();
        has_ttl.then(|| {
            format!("spec.{JOB_TTL} is left out, since the Job would run again once it is gone; it goes when it leaves the set")
        })
    }
}

impl<'a> Set<'a> {
    pub fn new(options: &'a Options, shared: &'a Memory, mode: PassMode) -> Result<Self> {
        let owner = options.owner.as_ref().map(|owner| (owner.id.resource.gvk(), &owner.id.key));
        if options.set_id.is_none() && owner.is_none() {
            return Err(Error::Unnamed);
        }
        // Owners that lack a name would all share one set, and prune each other's children.
        if let Some((gvk, _)) = owner.as_ref().filter(|(_, key)| key.name().is_empty()) {
            return Err(Error::invalid(format_args!("the set of a {}", gvk.kind), "the owner has no name"));
        }
        let id = options.set_id.as_deref().unwrap_or_default();
        let mut identity = Identity::new(id, owner.as_ref().map(|(gvk, key)| (gvk, *key)));
        identity.former_ids = options.rules.former_ids.clone();
        Ok(Self { options, shared, identity, owner: options.owner.clone(), mode })
    }

    pub fn is_dry_run(&self) -> bool {
        self.mode == PassMode::DryRun
    }

    pub fn checks_last_stage(&self) -> bool {
        self.options.checks_last_stage || self.mode == PassMode::Teardown
    }

    pub fn deletes_in_order(&self) -> bool {
        self.options.ordered_deletion && self.mode == PassMode::CleanUp
    }

    /// The namespace for a child that names none.
    pub fn default_namespace(&self) -> &str {
        let referent = self.owner.as_ref().filter(|_| self.options.reference.is_some());
        (self.options.forced_namespace.as_deref())
            .or(referent.and_then(|owner| owner.id.key.namespace()))
            .or(self.options.default_namespace.as_deref())
            .unwrap_or("default")
    }

    /// The stage to store in the child's annotation.
    pub fn stage_of(&self, child: &Child) -> Stage {
        Stage { is_teardown: self.mode == PassMode::Teardown, number: child.stage }
    }

    pub fn rules_for(&self, child: &Child) -> &'a KindRules {
        self.options.rules_for(child.kind())
    }

    pub fn ownership(&self, id: &ObjectId, live: &Value) -> Ownership {
        self.identity.ownership(id, live, record::read(live).as_ref())
    }

    pub fn has_member(&self, id: &ObjectId, live: &Value) -> bool {
        self.ownership(id, live) == Ownership::Member
    }

    /// The object that the child should be in the cluster, without the last-applied record.
    pub fn desired(&self, child: &Child, live: Option<&Value>) -> Result<Value> {
        let mut object = child.entry.parse()?;
        if let Some((inputs, path)) = child.inputs.get().zip(pod_template_path(&object)) {
            json::set(
                &mut object,
                &[path, &["metadata", "annotations"]].concat(),
                INPUTS_ANNOTATION,
                &**inputs,
            );
        }
        if child.entry.options.is_created_once && live.is_some() {
            keep_only_identity(&mut object);
        }
        // The object may be a copy of a live one.
        json::edit(&mut object, &["metadata"], |meta| {
            meta.retain(|field, _| !SERVER_METADATA.contains(&&**field));
            match child.id.key.namespace() {
                Some(namespace) if meta.get("namespace").is_some_and(|named| named == namespace) => None,
                Some(namespace) => meta.insert("namespace".into(), namespace.into()),
                None => meta.remove("namespace"),
            }
        });
        json::edit(&mut object, &["metadata", "annotations"], |annotations| {
            annotations.retain(|key, _| {
                ![APPLIED_ANNOTATION, ALTERED_ANNOTATION, STAGE_ANNOTATION].contains(&&**key)
                    && !key.starts_with(KINDS_ANNOTATION_PREFIX)
            });
            if let Some(stage) = self.stage_of(child).text() {
                annotations.insert(STAGE_ANNOTATION.into(), stage.into());
            }
        });
        match child.kind() {
            SECRET => {
                secret::fold(&mut object).map_err(|problem| Error::invalid(&child.id, problem))?;
                live.into_iter().for_each(|live| keep_generated_values(&mut object, live));
            }
            SERVICE => drop_unassigned(&mut object),
            // A finished Job is the only evidence that it has run. If its TTL removed it, the next pass would run it
            // again.
            JOB if !object["spec"][JOB_TTL].is_null() => {
                drop(json::edit(&mut object, &["spec"], |spec| spec.remove(JOB_TTL)))
            }
            _ => {}
        }
        self.identity.mark_as_member(&mut object);
        // With an owner reference, the garbage collector would delete an object that a keep mark protects.
        if child.gets_owner_reference
            && keep_marks::find(&object).or_else(|| keep_marks::find(live?)).is_none()
        {
            self.add_reference(&mut object);
        }
        Ok(object)
    }

    fn add_reference(&self, object: &mut Value) {
        let (Some(owner), Some(flags)) = (&self.owner, self.options.reference) else { return };
        let api = owner.id.resource.api();
        let mut references = json::owner_references(object).to_vec();
        if references.iter().all(|reference| reference["uid"].as_str() != owner.uid.as_deref()) {
            references.push(json!({
                "apiVersion": api.api_version, "kind": api.kind, "name": owner.id.key.name(), "uid": owner.uid,
                "controller": flags.controller, "blockOwnerDeletion": flags.block,
            }));
            json::set(object, &["metadata"], "ownerReferences", references);
        }
    }
}

/// The name that the kind's CRD has, if the kind is a custom one.
pub(crate) fn crd_name(resource: &ResourceType) -> String {
    format!("{}.{}", resource.api().plural, resource.api().group)
}

/// Reduces a child that is created once to what apply maintains after the create: which object it is, and who owns it.
fn keep_only_identity(object: &mut Value) {
    json::edit(object, &[], |fields| fields.retain(|name, _| IDENTIFYING.contains(&&**name)));
    json::edit(object, &["metadata"], |meta| {
        meta.retain(|name, _| name == "name" || name == "ownerReferences")
    });
}

/// Keeps the live values of a Secret that is an install-only hook. Charts generate a password that way, and every
/// render has a different one.
fn keep_generated_values(secret: &mut Value, live: &Value) {
    if ChartHook::of(secret).is_some_and(|hook| hook.is_only_for_install()) {
        for (key, value) in secret.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
            live["data"].get(key).into_iter().for_each(|stored| value.clone_from(stored));
        }
    }
}

/// Removes the zeros by which a Service asks the server to choose an address or a port.
fn drop_unassigned(service: &mut Value) {
    let Some(Value::Object(spec)) = service.get_mut("spec") else { return };
    spec.retain(|field, value| field != "clusterIP" || *value != "");
    let ports = spec.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
    for port in ports.filter_map(Value::as_object_mut) {
        port.retain(|field, value| !matches!(&**field, "targetPort" | "nodePort") || *value != 0);
    }
}
