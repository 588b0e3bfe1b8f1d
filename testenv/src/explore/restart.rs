//! Checks that a converged operator which restarts rewrites no child. Unlike a comparison with the clean runs, this compares
//! one run with itself, so it also covers times and random values.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep_until;

use super::{
    Check,
    check::ALL_KINDS,
    explorer::Explorer,
    failure::RunError,
    fields::covers,
    objects::RunSnapshot,
    request::ObjectId,
    state::TIME,
    supervisor::{Supervisor, Timers},
};
use crate::admin::meta;

const MOST_PATHS: usize = 3;

pub(super) async fn check(operator: &mut Supervisor<'_, '_>, before: &RunSnapshot) -> Result<(), RunError> {
    let (explorer, skipped) = (operator.explorer, &operator.options.skipped);
    if skipped.has(Check::Restart, ALL_KINDS) {
        return Ok(());
    }
    operator.kill().await?;
    // A time in whole seconds that is written again at once would not change.
    let state = explorer.normalizer(before).state();
    let mut fields = state.objects.values().flatten().flatten();
    if fields.any(|(path, field)| field.text.contains(TIME) && !covers("status", path)) {
        sleep_until(operator.journal.changed_at() + Duration::from_secs(1)).await;
    }
    operator.start().await?;
    let judge = async |operator: &Supervisor<'_, '_>, after: &RunSnapshot| {
        let (mut kinds, mut lines) = (Vec::new(), Vec::new());
        let children = after.written.iter().filter(|(_, it)| it.child.is_some() || it.is_outside);
        for (id, written) in children.filter(|(_, it)| !skipped.has(Check::Restart, &it.kind)) {
            if let Some(change) = change_of(explorer, id, before, after) {
                lines.push(format!("{}: {change}", explorer.names.label(&after.namespace, id)));
                kinds.push(&*written.kind);
            }
        }
        match lines.is_empty() {
            true => Ok(()),
            false => Err(operator
                .failed("a restart changes something", lines)
                .or_advise(Some(Check::Restart.advice(kinds)))),
        }
    };
    operator.settle_until(false, Timers::Near, judge).await.map(drop)
}

/// Names fields only, because a value that varies may be a secret.
fn change_of(
    explorer: &Explorer<'_, '_>,
    id: &ObjectId,
    before: &RunSnapshot,
    after: &RunSnapshot,
) -> Option<String> {
    let (normalizer, written) = (explorer.normalizer(after), &after.written[id]);
    if normalizer.ignores(&written.kind, "") {
        return None;
    }
    let earlier = before.written.get(id);
    let (old, new) = match (before.live.get(id), after.live.get(id)) {
        (None, None) if earlier.map_or(0, |it| it.creates) == written.creates => return None,
        (None, _) => return Some("it was created".to_owned()),
        (_, None) => return Some("it was deleted".to_owned()),
        (Some(old), Some(new)) if meta(old, "uid") != meta(new, "uid") => {
            return Some("it was replaced".to_owned());
        }
        (Some(old), Some(new)) => (old, new),
    };
    // Each version that the operator has saved counts, since a change that it takes back still rolls the Pods.
    let saved =
        written.versions.iter().skip(earlier.map_or(0, |it| it.versions.len())).map(|version| &**version);
    let old = normalizer.raw_fields(id, old);
    let mut paths = BTreeSet::new();
    for version in saved.chain([new]).map(|version| normalizer.raw_fields(id, version)) {
        paths.extend(
            old.keys().chain(version.keys()).filter(|path| old.get(*path) != version.get(*path)).cloned(),
        );
    }
    paths.retain(|path| !covers("status", path));
    // The applied record changes along with any field, also with one that the user ignores.
    paths.retain(|path| !path.ends_with(remuda_generic::apply::APPLIED_ANNOTATION));
    let more = if paths.len() > MOST_PATHS { " and more" } else { "" };
    let paths: Vec<_> = paths.into_iter().take(MOST_PATHS).collect();
    (!paths.is_empty()).then(|| format!("{}{more} changed", paths.join(", ")))
}
