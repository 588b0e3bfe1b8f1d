//! Runs a parent when one of its cached children changes.

use std::sync::Arc;

use remuda_apply::{Apply, HASH_LABEL, Membership};
use remuda_rest::ResourceType;

use crate::{ControllerMeta, Kind, Registration, cache::informer_of};

/// The children that are there at start-up count too, which finds those whose parent went during downtime.
pub(super) fn follow<K: Kind>(
    parents: &Arc<impl ControllerMeta<K> + ?Sized + 'static>,
    apply: &Apply,
    set_id: &str,
) -> Registration {
    let registrations = apply.caches().filter_map(informer_of).map(|informer| {
        let (parents, set_id, kind) = (parents.clone(), set_id.to_owned(), ResourceType::of::<K>().gvk());
        let listen = move || {
            informer.listen_at_work(move |change| {
                let mut last_set = None;
                for child in change.sides() {
                    let set = child.tag(HASH_LABEL).next();
                    if set.is_none() || std::mem::replace(&mut last_set, set) == set {
                        continue;
                    }
                    let owner = child
                        .with_json(Membership::of_json)
                        .filter(|member| member.set_id == set_id)
                        .and_then(|member| member.owner);
                    owner
                        .filter(|(gvk, _)| *gvk == kind)
                        .into_iter()
                        .for_each(|(_, key)| parents.enqueue_key(key));
                }
            })
        };
        Registration::staged(listen)
    });
    registrations.fold(Registration::default(), Registration::and)
}
