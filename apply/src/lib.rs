//! Makes a set of Kubernetes objects match a desired set.
//!
//! Apply creates what is missing, patches what differs and then deletes (*prunes*) what is no longer desired. It does
//! not change fields that other writers set, and writes nothing if nothing differs. It uses the labels and annotations
//! of Go's wrangler, so either library can take over from the other. The crate uses these words:
//!
//! - A *set* is the objects that one [`Apply`] manages together. It is named by an id, an *owner* object or both.
//! - The *desired* objects are those that you pass in, as an [`ObjectSet`]. Each is a *child* of the set.
//! - A *member* is a live object that carries the set's [`HASH_LABEL`] and annotations, whether or not it is desired.
//! - A *declared* kind is one named to the `Apply`, as by [`Apply::with_kind`]. It is pruned even if no child has it.
//! - A *pass* is one call of [`Apply::apply`], or of another operation such as [`Apply::dry_run`].
//! - The *record* is a member's [`APPLIED_ANNOTATION`], which holds the object as it was last desired.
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

mod builder;
mod cache;
mod child_options;
mod dependency;
mod diff;
mod error;
mod execute;
mod format;
mod json;
mod kind;
mod load;
mod marks;
mod memory;
#[cfg(feature = "mock")]
pub mod mock;
pub mod name;
mod object_set;
mod observe;
mod one_child;
mod options;
mod other_tools;
mod pass;
mod plan;
mod quantity;
mod readiness;
mod report;
mod server;
mod set;

pub use builder::Apply;
pub use cache::{CacheFailure, CacheSource, CachedObject, ObjectCache};
pub use dependency::DEPENDS_ON_ANNOTATION;
pub use diff::{ListRule, list_rule};
pub use error::{Error, HookFailure, Result};
pub use format::identity::Membership;
pub use kind::{KindName, ParseKindError, gvk_of};
pub use load::LoadError;
pub use marks::{
    ALTERED_ANNOTATION, APPLIED_ANNOTATION, HASH_LABEL, HOME_ANNOTATION, ID_ANNOTATION, INPUTS_ANNOTATION,
    KINDS_ANNOTATION_PREFIX, OWNER_GVK_ANNOTATION, OWNER_NAME_ANNOTATION, OWNER_NAMESPACE_ANNOTATION,
    PRUNE_LABEL, STAGE_ANNOTATION,
};
pub use object_set::ObjectSet;
pub use options::{Adoption, PatchRequest, Patched, Reconciled, Update};
pub use quantity::{Amount, InvalidQuantity};
pub use readiness::{READY_WHEN_ANNOTATION, Readiness, ReadyRule};
pub use report::{
    Action, Change, FieldChange, KeepReason, Kept, ObjectId, Plan, Reason, Report, Unready, Warning,
};

/// For Remuda's other crates only. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        builder::{
            ExtraRead, KindRequirements, Requirements, cache_provider, requirements, with_cache_lender,
            with_cache_provider, with_partial_plans,
        },
        cache::{CacheLender, CacheProvider, SearchScope},
        format::record::is_only_identity,
        load::read_manifest,
        other_tools::keep_marks::find as keep_mark,
    };
}
