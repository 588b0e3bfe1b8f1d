//! Finds a kind by a name that kubectl would take.

use std::collections::BTreeSet;

use kube::core::ApiResource;

use super::ExplainedController;
use crate::explain::ExplainError;

/// Each kind once, as `deployments.apps`.
pub(super) fn labels<'a>(chains: impl Iterator<Item = &'a ExplainedController>) -> Vec<String> {
    chains.map(ExplainedController::label).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The label of the one kind that `asked` names. As for kubectl, a core kind goes before one of a group.
pub(super) fn resolve(asked: &str, chains: &[ExplainedController]) -> Result<String, ExplainError> {
    let lower = asked.to_ascii_lowercase();
    let mut candidates =
        labels(chains.iter().filter(|chain| names(&lower, chain.controller.informer.resource.api())));
    match candidates.iter().position(|label| !label.contains('.')) {
        Some(core) => Ok(candidates.swap_remove(core)),
        None if candidates.len() > 1 => {
            Err(ExplainError::AmbiguousResource { asked: asked.to_owned(), candidates })
        }
        None => candidates.pop().ok_or_else(|| ExplainError::UnknownResource {
            asked: asked.to_owned(),
            known: labels(chains.iter()),
        }),
    }
}

fn names(asked: &str, api: &ApiResource) -> bool {
    let (name, qualifier) = asked.split_once('.').unwrap_or((asked, ""));
    let (version, group) = qualifier.split_once('.').unwrap_or((qualifier, ""));
    (name == api.plural || name.eq_ignore_ascii_case(&api.kind))
        && (qualifier.is_empty() || qualifier == api.group || version == api.version && group == api.group)
}
