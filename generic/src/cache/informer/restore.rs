//! Detects that the API server's etcd was restored from a backup, which makes a cache wrong.
//!
//! A restored server reuses resourceVersions. It accepts a watch from any of them, without saying that they now mean
//! something else. Three signs reveal a restore, and each takes a few reads of at most one object:
//!
//! - The server's resourceVersion is lower than the cache's.
//! - The server does not know the last change that the cache saw or made. If it has lost any change, it has lost the
//!   last.
//! - At the cache's resourceVersion, the server has a different number of objects.

use kube::{
    api::{ListParams, VersionMatch},
    core::ListMeta,
};
use remuda_rest::{__private::EventType, Result};

use super::SharedInformer;
use crate::{
    cache::{ChangeKind, KnownChange, Partition, version_number},
    support::{Head, Query},
};

/// The last changes that a reflector has seen or made, which a restored server would not know.
#[derive(Default)]
pub(super) struct RestoreCheck {
    last_change: Option<KnownChange>,
    /// Our last write before the server became unreachable. A write after its return says nothing about a restore.
    pub write_before_outage: Option<KnownChange>,
}

/// What the server has under a change's key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    /// No object with that UID.
    Nothing,
    Version(u64),
    /// The version that the store has, with other content.
    Contradiction,
}

impl RestoreCheck {
    pub fn note_listed(&mut self, head: &Head<'_>) {
        let newest = match &self.last_change {
            Some(KnownChange { kind: ChangeKind::Saved(version), .. }) => Some(*version),
            _ => None,
        };
        if version_number(head.version()) > newest {
            self.last_change = KnownChange::of(head, ChangeKind::Saved);
        }
    }

    pub fn note_event(&mut self, kind: EventType, head: &Head<'_>) {
        self.write_before_outage = None;
        let change = match kind {
            EventType::Added | EventType::Modified => ChangeKind::Saved,
            EventType::Deleted => ChangeKind::Departed,
            EventType::Bookmark | EventType::Error => return,
        };
        self.last_change = KnownChange::of(head, change);
    }

    /// `ours` is the resourceVersion that the reflector has reached, and `count` the number of objects there.
    pub async fn was_restored(
        &self,
        informer: &SharedInformer,
        partition: &Partition,
        ours: u64,
        count: i64,
    ) -> Result<bool> {
        let is_unfiltered = !informer.settings.is_filtered();
        let query = informer.settings.query(partition.namespace()).cheapest();
        let own_write = self
            .write_before_outage
            .clone()
            .or_else(|| informer.store.versions().unconfirmed_write(partition));
        // Looking up a change also returns the server's version, so this request is needed only if there is no change.
        if self.last_change.is_none() && own_write.is_none() {
            let page = query.page(informer.rest(), ListParams::default().limit(1), |_, _| {}).await?;
            if is_behind(&page, ours) {
                return Ok(true);
            }
        }
        for change in self.last_change.iter().chain(&own_write) {
            if !is_known(informer, change, ours).await? {
                return Ok(true);
            }
        }
        // The server reports the number of remaining items only for a list without selectors.
        Ok(is_unfiltered && count_at(informer, &query, ours).await?.is_some_and(|found| found != count))
    }
}

fn is_behind(page: &ListMeta, version: u64) -> bool {
    page.resource_version.as_deref().and_then(version_number).is_some_and(|theirs| theirs < version)
}

/// Whether the server has come as far as `ours`, and knows of the change.
async fn is_known(informer: &SharedInformer, change: &KnownChange, ours: u64) -> Result<bool> {
    let query =
        Query { representation: informer.representation, ..Query::of(&informer.resource, &change.key) };
    let find = |head: &Head<'_>, json: &[u8], found: &mut Found| {
        if head.uid() == &*change.uid && head.key() == change.key {
            *found = match informer.store.contradicts(head, json) {
                true => Found::Contradiction,
                false => version_number(head.version()).map_or(Found::Contradiction, Found::Version),
            };
        }
    };
    let found_at = async |version| {
        let mut found = Found::Nothing;
        let page = page_at(informer, &query, version, |head, json| find(head, json, &mut found)).await?;
        Result::Ok(page.map(|_| found))
    };
    let mut now = Found::Nothing;
    let page =
        query.page(informer.rest(), ListParams::default().limit(1), |head, json| find(head, json, &mut now));
    let page = page.await?;
    if is_behind(&page, ours) {
        return Ok(false);
    }

    let version = match change.kind {
        ChangeKind::Deleted => return Ok(now == Found::Nothing),
        ChangeKind::Saved(version) | ChangeKind::Departed(version) => version,
    };
    let is_older = |found| matches!(found, Found::Version(found) if found < version);
    if now == Found::Version(version) {
        return Ok(true);
    }
    if now == Found::Contradiction || is_older(now) || is_behind(&page, version) {
        return Ok(false);
    }
    // The object has changed since, so only a list at the old version can tell. If that version was compacted, a
    // deletion is trusted, because it may stay the last change for ever. A saved object rarely changes again at just
    // that moment.
    if matches!(change.kind, ChangeKind::Saved(_)) {
        return Ok(found_at(version).await? == Some(Found::Version(version)));
    }
    match found_at(version.saturating_sub(1)).await? {
        None => Ok(true),
        Some(before) => Ok(is_older(before) && !found_at(version).await?.is_some_and(is_older)),
    }
}

/// How many objects there were at `version`, if the server can tell.
async fn count_at(informer: &SharedInformer, query: &Query, version: u64) -> Result<Option<i64>> {
    let mut listed = 0;
    let Some(page) = page_at(informer, query, version, |_, _| listed += 1).await? else { return Ok(None) };
    let is_whole = page.continue_.is_none_or(|token| token.is_empty());
    Ok(if is_whole { Some(listed) } else { page.remaining_item_count.map(|remaining| listed + remaining) })
}

/// Lists one object as of `version`. `None` if that is compacted away, or the server keeps no past.
async fn page_at(
    informer: &SharedInformer,
    query: &Query,
    version: u64,
    item: impl FnMut(&Head<'_>, &[u8]),
) -> Result<Option<ListMeta>> {
    let params = ListParams::default().limit(1).at(&version.to_string()).matching(VersionMatch::Exact);
    match query.page(informer.rest(), params, item).await {
        Ok(page) => Ok(Some(page)
            .filter(|page| page.resource_version.as_deref().and_then(version_number) == Some(version))),
        Err(error) if error.status().is_some_and(|status| matches!(status.code, 400 | 410 | 422 | 501)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
