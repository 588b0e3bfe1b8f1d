//! Makes a set of Kubernetes objects match a desired set.
//!
//! An [`Apply`] names a set, by an id, an owner or both. Each pass creates what is missing, patches what
//! differs and then deletes the members that are no longer desired. Fields that others set are left alone, and
//! a pass that finds nothing to do writes nothing. Children carry the labels and annotations of Go's wrangler,
//! so either can take over from the other.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::ConfigMap;
//! use remuda_apply::{Apply, ObjectSet};
//!
//! # async fn example(rest: remuda_rest::Rest, settings: ConfigMap) -> remuda_apply::Result<()> {
//! let apply = Apply::new(rest).with_set_id("shop").with_kind::<ConfigMap>();
//! let desired = ObjectSet::new().with(&settings);
//! print!("{}", apply.dry_run(&desired).await?);
//! apply.apply(&desired).await?;
//! # Ok(())
//! # }
//! ```

mod altered;
mod builder;
mod cache;
mod error;
mod fight;
mod hooks;
mod identity;
mod json;
mod kind;
mod load;
mod managers;
mod memory;
mod merge;
pub mod name;
mod object_set;
mod operations;
mod owner;
mod pass;
mod plan;
mod record;
mod refresh;
mod room;
mod schema;
mod secret;

pub use altered::ALTERED_ANNOTATION;
pub use builder::{Adoption, Apply};
pub use cache::{CacheFailure, CacheSource, CachedObject, ObjectCache};
pub use error::{Error, Result};
pub use hooks::{HookFailure, PatchRequest, Patched, Reconciled, Update};
pub use identity::{
    HASH_LABEL, ID_ANNOTATION, Membership, OWNER_GVK_ANNOTATION, OWNER_NAME_ANNOTATION,
    OWNER_NAMESPACE_ANNOTATION, PRUNE_LABEL,
};
pub use kind::{KindName, ParseKindError};
pub use load::LoadError;
pub use merge::{ListRule, list_rule};
pub use object_set::ObjectSet;
pub use owner::KINDS_ANNOTATION_PREFIX;
pub use plan::{Action, Change, FieldChange, ObjectId, Plan, Report, Warning};
pub use record::APPLIED_ANNOTATION;
