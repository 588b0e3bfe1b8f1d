//! The errors that the operations of `Apply` can return, and the questions that a caller can ask about them.

use std::time::Duration;

use crate::{
    CacheFailure, KeepReason, Kept, KindName, Membership, ObjectId, Report, Unready,
    kind::{CRD, NAMESPACE, PV, PVC, is_built_in},
};

/// The error that a user's injector, patcher, reconciler or cache factory returns.
pub type HookFailure = Box<dyn std::error::Error + Send + Sync>;

/// The result of applying.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pass failed. No variant holds a Secret's value. Match on [`Error::failures`] to see each cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what the messages say")]
pub enum Error {
    /// The pass had several failures, or it failed and also has changes or waiting members to report.
    #[error("{}{}", summary(failures), unpruned(done.unpruned()))]
    Incomplete { failures: Vec<Error>, done: Report },
    /// A request failed.
    #[error(transparent)]
    Request(#[from] remuda_rest::Error),
    /// Reading a cache failed.
    #[error("cannot read the cache of {kind}: {cause}")]
    Cache {
        kind: KindName,
        #[source]
        cause: CacheFailure,
    },
    /// The set has neither an id nor an owner.
    #[error("cannot apply a set that has neither an id nor an owner; call with_set_id or with_owner")]
    Unnamed,
    /// A desired object is malformed.
    #[error("cannot apply {object}: {problem}")]
    InvalidObject { object: String, problem: String },
    /// A manifest's `depends-on` annotation names an object that is not in the set.
    #[error(
        "cannot apply {object}: it depends on {target}, which is not in the set; add that, or correct the annotation \
         config.kubernetes.io/depends-on"
    )]
    UnknownDependency { object: ObjectId, target: String },
    /// Each of these objects waits for the next, and the last for the first.
    #[error(
        "cannot order the set: {} wait for each other in a cycle; correct the annotation config.kubernetes.io/depends-on",
        summary(.0)
    )]
    DependencyCycle(Vec<ObjectId>),
    /// The kind is not declared, so apply could not find its objects to prune them later.
    #[error(
        "cannot apply {0}: the kind is not declared; add it with with_cache_types or with_kind, \
         or turn on dynamic lookup"
    )]
    UndeclaredKind(KindName),
    /// The object is cluster-scoped, and the set is restricted to namespaced kinds.
    #[error(
        "cannot apply {0}: it is cluster-scoped; set allow_cluster_scoped, or drop with_restrict_cluster_scoped"
    )]
    ClusterScoped(ObjectId),
    /// The object is outside the namespace to which the set is restricted.
    #[error(
        "cannot apply {object}: it is outside namespace {allowed}; set allow_cross_namespace, \
         or drop with_restrict_namespace"
    )]
    CrossNamespace { object: ObjectId, allowed: String },
    /// The pass would move a child out of the namespace `default`, where Go's wrangler put it.
    #[error(
        "cannot apply {0}: it names no namespace, and the set already has it in namespace default; to keep it \
         there, set the default namespace to \"default\" (default_namespace, or with_forced_default_namespace); \
         if you name another namespace, a new object is created there, and this one is deleted with its data"
    )]
    MemberInDefault(ObjectId),
    /// The object exists, and belongs to no set.
    #[error(
        "cannot apply {0}: it exists and is not a member of the set; to adopt it, use \
         with_adoption(Adoption::Unlabelled)"
    )]
    NotAdopted(ObjectId),
    /// The object belongs to another set.
    #[error(
        "cannot apply {object}: conflict with {}, to which it belongs; to take it, use \
         with_adoption(Adoption::Any)",
        .set.as_ref().map_or_else(|| "another set".to_owned(), ToString::to_string)
    )]
    OtherSet { object: ObjectId, set: Option<Box<Membership>> },
    /// The object was made for an owner of the same name in another cluster.
    #[error(
        "cannot apply {object}: it belongs to an owner in another cluster, the home {home:?}; give the object another name \
         or, only if this cluster is that one restored, name that home with with_former_homes"
    )]
    OtherHome { object: ObjectId, home: String },
    /// The change needs a CRD or a Namespace to be replaced, which would delete the objects in it.
    #[error("cannot replace {object}, which the change requires: {reason}")]
    NotEmpty { object: ObjectId, reason: Box<KeepReason> },
    /// The change needs a replacement, and the object may not be deleted.
    #[error("cannot replace {object}, which the change requires: {protection} forbids deleting it")]
    Protected { object: ObjectId, protection: &'static str },
    /// The server does not know these fields, and would drop them.
    #[error(
        "cannot apply {object}: unknown field {}; correct that, or let the server drop such fields with \
         with_unknown_fields_allowed",
        summary(&fields.iter().map(|field| format!("{field:?}")).collect::<Vec<_>>())
    )]
    UnknownFields { object: ObjectId, fields: Vec<String> },
    /// The change is to an immutable field: the server would create the desired object, but refuses the update.
    #[error("{refusal}; {}", remedy(object, refusal))]
    Immutable { object: ObjectId, refusal: remuda_rest::Error },
    /// A role binding needs to be replaced, and deleting it could take away the caller's own permissions.
    #[error(
        "cannot replace {0}, which the change requires: the caller's own rights come from it; add a binding under \
         another name first, or replace it as somebody else"
    )]
    OwnRights(ObjectId),
    /// The owner has been deleted since the caller read it.
    #[error("cannot apply for {0}: it has been deleted")]
    OwnerGone(ObjectId),
    /// The object's annotations name no owner.
    #[error("no owner is recorded")]
    #[doc(alias = "ErrOwnerNotFound")]
    NoOwner,
    /// Nothing is wrong, but the server is not ready for this object yet, or a reconciler said to wait.
    #[error("{object} is waiting for {awaited}")]
    Pending { object: ObjectId, awaited: &'static str },
    /// Another writer keeps undoing apply's change, so the next repair is delayed.
    #[error(
        "{} keeps changing {field} of {object}; stop it, or leave the field to it with with_ignored_field",
        .manager.as_ref().map_or_else(|| "another writer".to_owned(), |name| format!("manager {name:?}"))
    )]
    Fight { object: ObjectId, field: String, manager: Option<String>, wait: Duration },
    /// An injector, patcher, reconciler or cache factory failed.
    #[error("{hook} failed: {cause}")]
    Hook { hook: String, cause: HookFailure },
    /// The token given to `with_cancellation` was cancelled.
    #[error("the pass was cancelled")]
    Cancelled,
}

/// What [`Error::Pending`] awaits while the object to be replaced is still terminating.
pub(crate) const OLD_OBJECT: &str = "the deletion of the old object";
const PENDING_RETRY: Duration = Duration::from_secs(2);

/// Joins the first few items. The text ends up in conditions and logs, so its length must be bounded.
fn summary(items: &[impl ToString]) -> String {
    const MOST_SHOWN: usize = 10;
    let mut parts: Vec<_> = items.iter().take(MOST_SHOWN).map(ToString::to_string).collect();
    if items.len() > MOST_SHOWN {
        parts.push(format!("and {} more", items.len() - MOST_SHOWN));
    }
    parts.join(", ")
}

/// The safe advice about an immutable field. A custom resource may stand for data, such as a database.
fn remedy(object: &ObjectId, refusal: &remuda_rest::Error) -> &'static str {
    match object.kind() {
        CRD if refusal.to_string().contains("storedVersions") => {
            "keep that version in the CRD until its stored objects are migrated, as retire_version does"
        }
        CRD => {
            "desire the value that it has, or add a CRD under another name and copy the objects to it before you remove this one"
        }
        PVC | PV => {
            "desire the value that it has, or add an object under another name and copy the data to it before you remove this one"
        }
        kind if !is_built_in(kind.0) || matches!(kind, NAMESPACE | ("", "Node")) => {
            "desire the value that it has, or add an object under another name and move any data to it before you remove this one"
        }
        _ => "to have it deleted and created again, use with_replace_gvk",
    }
}

fn unpruned(members: &[ObjectId]) -> String {
    match members {
        [] => String::new(),
        _ => format!("; until that is resolved, these are not pruned: {}", summary(members)),
    }
}

impl Error {
    /// The individual failures. An error that is not [`Error::Incomplete`] is its own only failure.
    pub fn failures(&self) -> &[Error] {
        match self {
            Self::Incomplete { failures, .. } => failures,
            single => std::slice::from_ref(single),
        }
    }

    /// What the pass changed although it failed.
    pub fn changes(&self) -> &[crate::Change] {
        self.report().map_or(&[], Report::changes)
    }

    /// The warnings about those changes.
    pub fn warnings(&self) -> &[crate::Warning] {
        self.report().map_or(&[], Report::warnings)
    }

    /// The members that are no longer desired, and are not deleted until a pass succeeds.
    pub fn unpruned(&self) -> &[ObjectId] {
        self.report().map_or(&[], Report::unpruned)
    }

    /// The members that are no longer desired, and that are [kept and need attention](KeepReason::needs_attention).
    pub fn kept(&self) -> &[Kept] {
        self.report().map_or(&[], Report::kept)
    }

    /// The objects that were written and are not ready.
    pub fn unready(&self) -> &[Unready] {
        self.report().map_or(&[], Report::unready)
    }

    /// The objects of the stages that were not reached.
    pub fn held(&self) -> &[ObjectId] {
        self.report().map_or(&[], Report::held)
    }

    /// Whether a create failed because its namespace is being deleted, or every failure is a missing namespace.
    pub fn is_namespace_gone(&self) -> bool {
        let lacks_namespace = |error: &remuda_rest::Error| {
            let details = error.status().and_then(|status| status.details.as_ref());
            error.is_not_found() && details.is_some_and(|details| details.kind == "namespaces")
        };
        let mut requests = self.failures().iter().map(Self::request);
        requests.clone().flatten().any(remuda_rest::Error::is_namespace_terminating)
            || requests.all(|request| request.is_some_and(lacks_namespace))
    }

    /// Whether every failure is a 409 or a stale read, so that the caller should retry without reporting an error.
    pub fn is_conflict(&self) -> bool {
        self.failures().iter().all(|failure| match failure {
            Self::Request(error) => error.is_conflict() || error.is_already_exists(),
            other => matches!(other, Self::OwnerGone(_)),
        })
    }

    /// Whether every failure is [`Error::Pending`].
    pub fn is_pending(&self) -> bool {
        self.failures().iter().all(|failure| matches!(failure, Self::Pending { .. }))
    }

    /// When to try again, if every failure is [`Error::Pending`] or [`Error::Fight`].
    pub fn retry_after(&self) -> Option<Duration> {
        let waits = self.failures().iter().map(|failure| match failure {
            Self::Pending { .. } => Some(PENDING_RETRY),
            Self::Fight { wait, .. } => Some(*wait),
            _ => None,
        });
        waits.min().flatten()
    }

    fn report(&self) -> Option<&Report> {
        match self {
            Self::Incomplete { done, .. } => Some(done),
            _ => None,
        }
    }

    pub(crate) fn invalid(object: impl ToString, problem: impl ToString) -> Self {
        Self::InvalidObject { object: object.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn cache(resource: &remuda_rest::ResourceType, cause: CacheFailure) -> Self {
        Self::Cache { kind: KindName(resource.gvk()), cause }
    }

    pub(crate) fn is_not_served(&self) -> bool {
        self.request().is_some_and(remuda_rest::Error::is_not_served)
    }

    pub(crate) fn request(&self) -> Option<&remuda_rest::Error> {
        match self {
            Self::Request(error) => Some(error),
            _ => None,
        }
    }
}
