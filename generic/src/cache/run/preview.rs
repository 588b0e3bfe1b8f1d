//! What a handler can ask and tell when a preview calls it.

use std::fmt::Display;

use remuda_apply::{Action, Change};

use super::Run;

/// A change that a handler would make, or a warning about one.
pub enum PlannedChange {
    Child(Change),
    Warning(String),
    /// A write that does not go through apply, or a change outside the cluster.
    Other {
        action: Action,
        kind: String,
        name: String,
    },
}

/// Whether a preview has called this handler. The handler must then change nothing outside the cluster. Its writes through
/// the factory are dry runs.
///
/// It is false in a task that the handler spawns, unless that is wrapped in [`carry`](super::carry). Code outside a handler asks
/// [the factory](crate::SharedControllerFactory::is_preview).
pub fn is_preview() -> bool {
    Run::with(|run| run.observer.as_ref()?.planned_changes().map(drop)).flatten().is_some()
}

/// Shows in a [preview](is_preview) that the handler would change something outside the cluster, as in
/// `would_change(Action::Create, "DNS record", host)`. In an ordinary run it does nothing.
pub fn would_change(action: Action, kind: &str, name: impl Display) {
    add_planned(|| [PlannedChange::Other { action, kind: kind.to_owned(), name: name.to_string() }]);
}

pub(crate) fn add_planned<I: IntoIterator<Item = PlannedChange>>(changes: impl FnOnce() -> I) {
    Run::observe(|observer| {
        if let Some(planned) = observer.planned_changes() {
            let changes = changes();
            planned.lock().extend(changes);
        }
    });
}
