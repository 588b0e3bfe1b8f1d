//! The keys of the labels and annotations ("marks") that apply stores on objects, and how the last-applied record
//! truncates long strings. Go's wrangler reads and writes all the keys but the last five.

use std::borrow::Cow;

/// The prefix of every key below.
pub(crate) const MARK_PREFIX: &str = "objectset.rio.cattle.io/";
/// The label by which the members of a set are found. Its value is a hash of the set's id and owner.
#[doc(alias = "LabelHash")]
pub const HASH_LABEL: &str = "objectset.rio.cattle.io/hash";
/// The label or annotation that, with the value `false`, keeps apply from deleting an object.
#[doc(alias = "LabelPrune")]
pub const PRUNE_LABEL: &str = "objectset.rio.cattle.io/prune";
/// The annotation that holds the set's id.
#[doc(alias = "LabelID")]
pub const ID_ANNOTATION: &str = "objectset.rio.cattle.io/id";
/// The annotation that holds the owner's kind, such as `apps/v1, Kind=Deployment`.
#[doc(alias = "LabelGVK")]
pub const OWNER_GVK_ANNOTATION: &str = "objectset.rio.cattle.io/owner-gvk";
/// The annotation that holds the owner's name.
#[doc(alias = "LabelName")]
pub const OWNER_NAME_ANNOTATION: &str = "objectset.rio.cattle.io/owner-name";
/// The annotation that holds the owner's namespace.
#[doc(alias = "LabelNamespace")]
pub const OWNER_NAMESPACE_ANNOTATION: &str = "objectset.rio.cattle.io/owner-namespace";
/// The annotation that records the last desired object, so that apply can remove a field that is no longer desired.
#[doc(alias = "LabelApplied")]
pub const APPLIED_ANNOTATION: &str = "objectset.rio.cattle.io/applied";
/// The annotation on a child whose stored form differs from what was sent, as after a mutating webhook.
///
/// It maps each such field to digests of the desired and the stored value, and never covers a Secret's values. Remove
/// the annotation to make apply send those fields again.
pub const ALTERED_ANNOTATION: &str = "objectset.rio.cattle.io/altered";
/// The prefix of the owner's annotation that lists further kinds and namespaces to search. The set's hash follows it.
pub const KINDS_ANNOTATION_PREFIX: &str = "objectset.rio.cattle.io/kinds-";
/// The annotation that holds a member's stage, such as `2` or `teardown-0`. Members are deleted in reverse stage order.
pub const STAGE_ANNOTATION: &str = "objectset.rio.cattle.io/stage";
/// The annotation on a child whose owner is in another cluster, the child's *home*. It holds the UID of that cluster's
/// Namespace `kube-system`, or the owner's UID if apply may not read that Namespace. It keeps a same-named owner in a
/// third cluster from changing or pruning the child.
pub const HOME_ANNOTATION: &str = "objectset.rio.cattle.io/home";
/// The annotation in the pod template of a workload that is [rolled by](crate::ObjectSet::rolled_by) other objects. It
/// holds a digest of each ConfigMap's data, and of each Secret's UID and resourceVersion.
pub const INPUTS_ANNOTATION: &str = "objectset.rio.cattle.io/inputs";

const LONGEST_RECORDED: usize = 64;

/// Truncates a string for the record. As in Go, each byte of a split character becomes a replacement character.
pub(crate) fn truncate(text: &str) -> Cow<'_, str> {
    if text.len() <= LONGEST_RECORDED {
        return text.into();
    }
    let whole = text.floor_char_boundary(LONGEST_RECORDED);
    (text[..whole].to_owned() + &"\u{fffd}".repeat(LONGEST_RECORDED - whole)).into()
}

/// Whether `recorded` is `text`, either whole or truncated.
pub(crate) fn is_recorded_as(recorded: &str, text: &str) -> bool {
    recorded == text || recorded == truncate(text)
}
