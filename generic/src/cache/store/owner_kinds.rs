//! The kinds of owner that the stored children of sets name, with their API versions.
//!
//! A child's label is a hash that covers its owner's version. So apply needs to know which versions occur, to find the
//! children that were made under another.

use std::collections::BTreeSet;

use kube::core::GroupVersionKind;
use parking_lot::RwLock;
use remuda_apply::HASH_LABEL;
use remuda_rest::__private::only_annotations;

use crate::support::Head;

/// The annotation as it stands in the server's JSON, up to its value.
const ANNOTATION: &str = "\"objectset.rio.cattle.io/owner-gvk\":\"";
/// With more than this many, none is known. A cluster has far fewer kinds.
const MOST: usize = 4096;
const LONGEST: usize = 512;

/// It only grows. A version that no longer occurs costs a lookup that finds nothing.
#[derive(Default)]
pub(crate) struct OwnerKinds(RwLock<BTreeSet<Box<str>>>);

impl OwnerKinds {
    /// Call before the object becomes visible.
    pub(super) fn note(&self, head: &Head<'_>, json: &[u8]) {
        if head.labels().all(|(key, _)| key != HASH_LABEL) {
            return;
        }
        for rest in str::from_utf8(&only_annotations(json)).unwrap_or_default().split(ANNOTATION).skip(1) {
            let Some((kind, _)) = rest.split_once('"').filter(|(kind, _)| kind.len() <= LONGEST) else {
                continue;
            };
            let known = self.0.read();
            let is_new = !known.contains(kind) && known.len() < MOST;
            drop(known);
            if is_new {
                self.0.write().insert(kind.into());
            }
        }
    }

    pub fn other_versions(&self, owner: &GroupVersionKind) -> Option<Vec<String>> {
        let known = self.0.read();
        let versions = known.iter().filter_map(|text| {
            let rest = text.strip_prefix(&*owner.group)?.strip_prefix('/')?;
            rest.strip_suffix(&*owner.kind)?
                .strip_suffix(", Kind=")
                .filter(|version| *version != owner.version)
        });
        (known.len() < MOST).then(|| versions.map(str::to_owned).collect())
    }
}
