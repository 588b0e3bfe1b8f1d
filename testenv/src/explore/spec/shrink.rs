//! Confirms the failure of a chain of spec changes, and finds fewer changes that fail in the same way.

use super::{
    change::Change,
    trial::{ChainFailure, Selection, Trials},
};
use crate::explore::ExploreError;

/// `None` if the failure does not repeat. `whole` is the chain in which it was found.
pub(super) async fn shrink(
    trials: &Trials<'_, '_>,
    found: &ChainFailure,
    whole: &[Change],
) -> Result<Option<ChainFailure>, ExploreError> {
    let fails = async |changes: &[Change], selection| {
        let failures = trials.try_changes(changes, selection).await?.failures;
        Ok::<_, ExploreError>(failures.into_iter().find(|failure| failure.sort() == found.sort()))
    };
    let like = Selection::Like(found.point.as_ref());

    // Most bugs need only the last change, or the last changes of its field.
    let field = found.changes.last().map(Change::top_field);
    let of_field: Vec<_> =
        found.changes.iter().filter(|change| Some(change.top_field()) == field).cloned().collect();
    let mut guesses = vec![&of_field[of_field.len().saturating_sub(1)..], &of_field, &found.changes];
    guesses.dedup_by_key(|guess| guess.len());
    let mut shortest = None;
    for guess in guesses {
        shortest = fails(guess, like).await?;
        if shortest.is_some() {
            break;
        }
    }
    // The harm of a fault may show only after later changes.
    let Some(mut shortest) = shortest else {
        return fails(whole, Selection::Exactly(found.point.as_ref()))
            .await
            .map(|failure| failure.map(|failure| ChainFailure { changes: whole.to_vec(), ..failure }));
    };

    // The valid object has passed, so a single change cannot be left out.
    let mut index = 0;
    while index < shortest.changes.len() && shortest.changes.len() > 1 {
        let mut fewer = shortest.changes.clone();
        fewer.remove(index);
        match fails(&fewer, like).await? {
            Some(shorter) => shortest = shorter,
            None => index += 1,
        }
    }
    Ok(Some(shortest))
}
