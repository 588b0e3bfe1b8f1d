//! The name under which a handler for one cluster stores its finalizer and its set. It must never change.
//!
//! It is `<handler>-<cluster>.<set digest>.<cluster digest>.<handler digest>`, where the first part is cut and only
//! for people. So a finalizer tells its cluster even when neither the cluster nor the handler is known any more.

use remuda_apply::name::hex;

/// With the digests and a word up to `teardown-`, this stays within the 63 characters of a finalizer's name.
const READABLE: usize = 25;

pub(super) fn set_digest(set: &str) -> String {
    hex(set, 8)
}

pub(super) fn cluster_digest(cluster: &str) -> String {
    hex(cluster, 12)
}

pub(super) fn stored_name(set: &str, cluster: &str, handler: &str) -> String {
    let readable: String = format!("{handler}-{cluster}")
        .chars()
        .skip_while(|letter| !letter.is_ascii_alphanumeric())
        .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' })
        .take(READABLE)
        .collect();
    format!("{readable}.{}.{}.{}", set_digest(set), cluster_digest(cluster), hex(handler, 6))
}

/// The digest of the cluster that a generating or remove handler's finalizer is for, if that is one of the set's.
pub(super) fn cluster_of<'a>(finalizer: &'a str, set_digest: &str) -> Option<&'a str> {
    let prefixes = ["objectset.rio.cattle.io/", "wrangler.cattle.io/"];
    let name = prefixes.iter().find_map(|prefix| finalizer.strip_prefix(prefix))?;
    match name.split('.').collect::<Vec<_>>()[..] {
        [_, set, cluster, _] if set == set_digest => Some(cluster),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{handlers::finalizers_for, support::is_qualified_name};

    #[test]
    fn any_handler_and_cluster_give_a_finalizer_that_tells_the_cluster() {
        assert_eq!(stored_name("a", "b", "c"), "c-b.0cc175b9.92eb5ffee6ae.4a8a08");
        for handler in ["", "é/ .", &"h".repeat(300)] {
            for cluster in ["0", "eu.edge-1", &"c".repeat(253)] {
                let name = stored_name("a", cluster, handler);
                for finalizer in finalizers_for(&name) {
                    assert!(is_qualified_name(&finalizer) && is_qualified_name(&name), "{name}");
                    assert_eq!(cluster_of(&finalizer, &set_digest("a")), Some(&*cluster_digest(cluster)));
                    assert_eq!(cluster_of(&finalizer, &set_digest("b")), None);
                }
            }
        }
    }
}
