//! The finalizers with which a generating handler holds a parent.
//!
//! None can be added once a deletion has begun. So a parent with a teardown has two beforehand, and the removal of the
//! first is the lasting note that the teardown is over.

use remuda_apply::name;

use crate::{HandlerName, Object, handlers::Finalizer, support::is_qualified_name};

const CLEANUP: &str = "objectset.rio.cattle.io/cleanup";
const TEARDOWN: &str = "objectset.rio.cattle.io/teardown";
const ORDERED: &str = "objectset.rio.cattle.io/ordered";

pub(super) struct Finalizers {
    /// Some child is out of the garbage collector's reach.
    pub cleanup: Finalizer,
    /// The teardown has yet to run.
    pub teardown: Finalizer,
    /// The children have yet to go, in reverse stage order.
    pub ordered: Finalizer,
}

impl Finalizers {
    pub fn new(name: &HandlerName) -> Self {
        let finalizer = |prefix| Finalizer::new(name, |handler| spell(prefix, handler));
        Self { cleanup: finalizer(CLEANUP), teardown: finalizer(TEARDOWN), ordered: finalizer(ORDERED) }
    }

    pub fn all(&self) -> [&Finalizer; 3] {
        [&self.cleanup, &self.teardown, &self.ordered]
    }

    /// Whether the parent's children are to go in order.
    pub fn keep_order(&self, parent: &impl Object) -> bool {
        self.teardown.holds(parent) || self.ordered.holds(parent)
    }
}

pub(crate) fn finalizers_for(handler: &str) -> [String; 3] {
    [CLEANUP, TEARDOWN, ORDERED].map(|prefix| spell(prefix, handler))
}

/// Stored on parents, so it must never change. A name that a finalizer cannot hold is replaced by its digest.
fn spell(prefix: &str, handler: &str) -> String {
    let readable = format!("{prefix}-{handler}");
    if is_qualified_name(&readable) { readable } else { format!("{prefix}.{}", name::hex(handler, 32)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_gives_a_valid_and_stable_finalizer() {
        let stored =
            ["cleanup", "teardown", "ordered"].map(|word| format!("objectset.rio.cattle.io/{word}-summary"));
        assert_eq!(finalizers_for("summary"), stored);
        assert_eq!(finalizers_for("")[0], "objectset.rio.cattle.io/cleanup.d41d8cd98f00b204e9800998ecf8427e");
        assert!(
            ["a b", "a/b", &"a".repeat(60)]
                .into_iter()
                .flat_map(finalizers_for)
                .all(|name| is_qualified_name(&name))
        );
    }
}
