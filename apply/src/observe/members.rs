//! Finds the objects that have a set's label, in every kind and namespace where the set may have members. It reads a
//! cache where there is a complete one, and otherwise lists from the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{api::ListParams, core::GroupVersionKind};
use remuda_rest::ResourceType;

use super::{ObservedKind, covers};
use crate::{
    CachedObject, Error, HASH_LABEL, ObjectCache, Result,
    cache::SearchScope,
    format::{identity::versions_around, owner::SearchLocation},
    kind::{Kinded, resolve_any_version},
    server::{Listed, Server},
    set::{Child, PassMode, Set},
};

type Objects = Vec<Arc<dyn CachedObject>>;

/// One search for a set's members.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub server: Server<'a>,
    pub set: &'a Set<'a>,
    pub children: &'a [Child],
    /// Where to search besides the kinds that are desired or declared.
    pub locations: &'a BTreeSet<SearchLocation>,
    /// The hash labels of members that an earlier search missed. Other members may have the same label.
    pub missed: &'a [String],
}

/// Whether the caches alone show that the set has no member.
pub(crate) fn is_empty_in_caches(set: &Set<'_>, locations: &BTreeSet<SearchLocation>) -> bool {
    let none_on_owner = match set.owner.as_ref().filter(|owner| owner.uid.is_some()) {
        Some(owner) => owner.locations(&set.identity).is_empty(),
        None => !set.options.accepts_any_kind(),
    };
    let is_empty = |cache: &Arc<dyn ObjectCache>| {
        cache.is_complete()
            && cache.is_served()
            && covers(cache.namespaces(), set.options.lister_namespace.as_deref())
            && cached_members(set, &**cache, &[]).is_ok_and(|members| members.is_empty())
    };
    none_on_owner
        && locations.is_empty()
        && set.options.declared().all(|(_, rules)| rules.cache.as_ref().is_some_and(is_empty))
}

/// The other hash labels that members may have: under a former id, with the owner in one of `versions`, or `missed`.
fn other_hashes(
    set: &Set<'_>,
    missed: &[String],
    versions: impl FnOnce(&GroupVersionKind) -> Option<Vec<String>>,
) -> Vec<String> {
    let owner = set.owner.as_ref().map(|owner| owner.id.resource.gvk());
    let versions = owner.map(|gvk| versions(&gvk).unwrap_or_else(|| versions_around(&gvk)));
    let mut hashes = set.identity.other_hashes(&versions.unwrap_or_default());
    for missed in missed {
        if *missed != set.identity.hash && !hashes.contains(missed) {
            hashes.push(missed.clone());
        }
    }
    hashes
}

fn cached_members(set: &Set<'_>, cache: &dyn ObjectCache, missed: &[String]) -> Result<Objects> {
    let with = |hash: &str| cache.members(hash).map_err(|cause| Error::cache(cache.resource_type(), cause));
    let mut members = with(&set.identity.hash)?;
    for hash in other_hashes(set, missed, |owner| cache.other_owner_versions(owner)) {
        members.extend(with(&hash)?);
    }
    Ok(members)
}

/// The label selector by which the server finds the members.
pub(super) fn selector(set: &Set<'_>, missed: &[String]) -> String {
    match other_hashes(set, missed, |_| None) {
        others if others.is_empty() => format!("{HASH_LABEL}={}", set.identity.hash),
        others => format!("{HASH_LABEL} in ({},{})", set.identity.hash, others.join(",")),
    }
}

impl Search<'_> {
    /// Searches each kind that is desired, declared or in `locations`. A kind that fails yields an error instead.
    pub async fn run(self) -> (Vec<ObservedKind>, Vec<Error>) {
        let listed: Vec<_> = self.locations.iter().map(SearchLocation::gvk).collect();
        let desired = self.children.iter().map(|child| (&child.entry.gvk, Some(child)));
        let others = self.set.options.declared().map(|(gvk, _)| gvk).chain(&listed);
        let mut kinds = Vec::<(&GroupVersionKind, Option<&Child>)>::new();
        for (gvk, child) in desired.chain(others.map(|gvk| (gvk, None))) {
            if kinds.iter().all(|(known, _)| known.group_kind() != gvk.group_kind()) {
                kinds.push((gvk, child));
            }
        }
        let mut found = Vec::new();
        let mut failures = Vec::new();
        for (gvk, child) in kinds {
            let mut result = self.search_kind(gvk, child.is_some()).await;
            if result.as_ref().is_err_and(Error::is_not_served) {
                // Discovery was out of date, and its entry has been dropped. Another version may be served.
                result = Box::pin(self.search_kind(gvk, child.is_some())).await;
            }
            match result {
                Ok(kind) => found.extend(kind),
                // A kind that does not exist has no members.
                Err(error) if error.is_not_served() => found.extend(child.map(|child| ObservedKind {
                    resource: child.id.resource.clone(),
                    labelled: BTreeMap::new(),
                    cache: None,
                    always_searched: None,
                })),
                Err(error) => failures.push(error),
            }
        }
        (found, failures)
    }

    async fn search_kind(self, gvk: &GroupVersionKind, is_desired: bool) -> Result<Option<ObservedKind>> {
        let options = self.set.options;
        let mut cache = options.rules_for(gvk.group_kind()).cache.clone();
        // The kind may have just appeared, or be served in another version. Ask the server only if that matters.
        if cache.take_if(|cache| !cache.is_served()).is_some()
            && !is_desired
            && self.set.mode != PassMode::CleanUp
        {
            return Ok(None);
        }
        let resource = match &cache {
            Some(cache) => cache.resource_type().clone(),
            None => Box::pin(resolve_any_version(self.server.rest, gvk)).await?,
        };
        if !resource.is_namespaced() && options.only_namespaced {
            return Ok(None);
        }
        if let (None, Some(factory)) = (&cache, &options.rules.cache_factory) {
            cache = Some(factory.cache_for(&resource).await?);
        }
        if let (None, Some(lender)) = (&cache, &options.rules.cache_lender) {
            // An ordered deletion waits for members to be gone, so it needs the cache's delete events.
            cache = lender.lend(&resource, is_desired || self.set.deletes_in_order()).await;
        }
        let mut cache = cache.map(|cache| cache.clone().view(&|| self.search_scope(gvk)).unwrap_or(cache));

        let lister = options.lister_namespace.as_deref().filter(|_| resource.is_namespaced());
        let watched =
            cache.as_ref().and_then(|cache| cache.namespaces()).filter(|_| resource.is_namespaced());
        let mut always_searched = lister.map(|only| vec![only.to_owned()]).or(watched.map(<[_]>::to_vec));
        let covered = match &cache {
            Some(cache) => cache.is_complete() || Box::pin(self.is_covered(&**cache)).await?,
            None => false,
        };
        let incomplete = cache.take_if(|_| !covered);
        let mut labelled = match (&cache, &always_searched) {
            (Some(cache), _) => cached_members(self.set, &**cache, self.missed)?,
            (None, Some(_)) => Vec::new(),
            (None, None) => match self.list(&resource, None).await {
                Err(Error::Request(error)) if error.is_forbidden() && resource.is_namespaced() => {
                    always_searched = Some(self.fallback_namespaces(gvk).ok_or(error)?);
                    Vec::new()
                }
                other => other?,
            },
        };
        if let Some(always_searched) = &always_searched {
            let mut namespaces = if lister.is_none() { self.namespaces_in_use(gvk) } else { BTreeSet::new() };
            namespaces.extend(always_searched.iter().map(String::as_str));
            for namespace in namespaces {
                if cache.as_ref().is_none_or(|cache| !covers(cache.namespaces(), Some(namespace))) {
                    labelled.extend(self.list(&resource, Some(namespace)).await?);
                }
            }
        }
        if let Some(incomplete) = incomplete.filter(|_| lister.is_none()) {
            self.review_coverage(&*incomplete, &labelled).await;
        }
        labelled.retain(|object| lister.is_none() || object.key().namespace() == lister);
        let labelled = labelled.into_iter().map(|object| (object.key().clone(), object)).collect();
        Ok(Some(ObservedKind { resource, labelled, cache, always_searched }))
    }

    async fn list(self, resource: &ResourceType, namespace: Option<&str>) -> Result<Objects> {
        let selection = ListParams::default().labels(&selector(self.set, self.missed));
        let items = Box::pin(self.server.list(resource, namespace, selection)).await?;
        items.into_iter().map(|json| Ok(Arc::new(Listed::new(resource, json)?) as _)).collect()
    }

    /// The namespaces that have a child of the kind, or that `locations` lists for it.
    fn namespaces_in_use(&self, gvk: &GroupVersionKind) -> BTreeSet<&str> {
        let desired = self.children.iter().filter(|child| child.kind() == gvk.group_kind());
        let on_owner = self.locations.iter().filter(|location| location.group_kind() == gvk.group_kind());
        let desired = desired.filter_map(|child| child.id.key.namespace());
        desired.chain(on_owner.filter_map(|location| location.namespace.as_deref())).collect()
    }

    fn search_scope(&self, gvk: &GroupVersionKind) -> SearchScope {
        let options = self.set.options;
        let confines = options.lister_namespace.as_deref().or(options.only_namespace.as_deref());
        SearchScope {
            namespaces: self.namespaces_in_use(gvk).into_iter().chain(confines).map(str::to_owned).collect(),
            is_confined: confines.is_some(),
            is_last_look: self.set.mode == PassMode::CleanUp,
        }
    }

    /// The namespaces to search if listing all namespaces is forbidden. `None` if members could then be missed.
    fn fallback_namespaces(&self, gvk: &GroupVersionKind) -> Option<Vec<String>> {
        let options = self.set.options;
        let fallback = options.only_namespace.as_deref().or(options.default_namespace.as_deref());
        let is_only_one =
            fallback.is_some() && self.namespaces_in_use(gvk).iter().all(|used| Some(*used) == fallback);
        let owners = self.set.owner.as_ref().and_then(|owner| owner.id.key.namespace());
        // With an owner nothing is missed, because its annotation lists each further namespace.
        (self.set.owner.is_some() || is_only_one)
            .then(|| fallback.or(owners).into_iter().map(str::to_owned).collect())
    }
}
