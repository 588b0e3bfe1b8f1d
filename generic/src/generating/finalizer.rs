//! The finalizer that holds a parent while it has children that the garbage collector cannot reach.

use remuda_apply::name;

use crate::selector::is_qualified_name;

const PREFIX: &str = "objectset.rio.cattle.io/cleanup";

/// Stored on parents, so it must never change. A name that a finalizer cannot hold is replaced by its digest.
pub(crate) fn finalizer_for(handler: &str) -> String {
    let readable = format!("{PREFIX}-{handler}");
    if is_qualified_name(&readable) { readable } else { format!("{PREFIX}.{}", name::hex(handler, 32)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gives_a_valid_and_stable_finalizer() {
        assert_eq!(finalizer_for("summary"), "objectset.rio.cattle.io/cleanup-summary");
        assert_eq!(finalizer_for(""), "objectset.rio.cattle.io/cleanup.d41d8cd98f00b204e9800998ecf8427e");
        assert!(["a b", "a/b", &"a".repeat(60)].iter().all(|name| is_qualified_name(&finalizer_for(name))));
    }
}
