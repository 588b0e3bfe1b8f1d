//! Finds the live objects that carry a set's hash label, in every kind and namespace where there may be any. The search
//! reads a cache if that shows them all, and otherwise lists from the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{api::ListParams, core::GroupVersionKind};
use remuda_rest::ResourceType;

use super::{ObservedKind, includes_namespace};
use crate::{
    CachedObject, Error, HASH_LABEL, ObjectCache, Result,
    cache::SearchScope,
    format::{identity::guess_other_versions, owner::SearchLocation},
    kind::{Kinded, resolve_any_version},
    server::{ListedObject, Server},
    set::{Child, PassMode, Set},
};

type Objects = Vec<Arc<dyn CachedObject>>;

/// One search for a set's members.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub server: Server<'a>,
    pub set: &'a Set<'a>,
    pub children: &'a [Child],
    /// Further kinds and namespaces to search, from the owner's `kinds-<hash>` annotation or from earlier passes.
    pub locations: &'a BTreeSet<SearchLocation>,
    /// The hash labels of members that this pass's first search did not find, and that a write then ran into. Empty in
    /// the first search. The second search also selects these labels, to find other members that carry them.
    pub missed_hashes: &'a [String],
}

/// Whether the caches alone show that the set has no member.
pub(crate) fn is_empty_in_caches(set: &Set<'_>, locations: &BTreeSet<SearchLocation>) -> bool {
    // The owner's `kinds-<hash>` annotation lists the undeclared kinds and further namespaces that have members.
    let no_other_kind_to_search = match set.owner.as_ref().filter(|owner| owner.uid.is_some()) {
        Some(owner) => owner.locations(&set.identity).is_empty(),
        None => !set.options.accepts_any_kind(),
    };
    let is_empty = |cache: &Arc<dyn ObjectCache>| {
        cache.is_complete()
            && cache.is_served()
            && includes_namespace(cache.namespaces(), set.options.lister_namespace.as_deref())
            && cached_members(set, &**cache, &[]).is_ok_and(|members| members.is_empty())
    };
    no_other_kind_to_search
        && locations.is_empty()
        && set.options.declared().all(|(_, rules)| rules.cache.as_ref().is_some_and(is_empty))
}

/// The other values that the members' hash label may have. The hash covers the set's id and the owner's apiVersion,
/// kind, name and namespace. So it differs on members that were written under an id of `with_former_set_ids`, or while
/// the owner had another API version. `owner_versions` gives those versions, or `None` to have them guessed.
fn other_hashes(
    set: &Set<'_>,
    missed_hashes: &[String],
    owner_versions: impl FnOnce(&GroupVersionKind) -> Option<Vec<String>>,
) -> Vec<String> {
    let owner_gvk = set.owner.as_ref().map(|owner| owner.id.resource.gvk());
    let owner_versions =
        owner_gvk.map(|gvk| owner_versions(&gvk).unwrap_or_else(|| guess_other_versions(&gvk)));
    let mut hashes = set.identity.other_hashes(&owner_versions.unwrap_or_default());
    for hash in missed_hashes {
        if *hash != set.identity.hash && !hashes.contains(hash) {
            hashes.push(hash.clone());
        }
    }
    hashes
}

fn cached_members(set: &Set<'_>, cache: &dyn ObjectCache, missed_hashes: &[String]) -> Result<Objects> {
    let with_hash =
        |hash: &str| cache.members(hash).map_err(|cause| Error::cache(cache.resource_type(), cause));
    let mut members = with_hash(&set.identity.hash)?;
    for hash in other_hashes(set, missed_hashes, |owner| cache.other_owner_versions(owner)) {
        members.extend(with_hash(&hash)?);
    }
    Ok(members)
}

/// The label selector by which the server finds the members.
pub(super) fn selector(set: &Set<'_>, missed_hashes: &[String]) -> String {
    match other_hashes(set, missed_hashes, |_| None) {
        others if others.is_empty() => format!("{HASH_LABEL}={}", set.identity.hash),
        others => format!("{HASH_LABEL} in ({},{})", set.identity.hash, others.join(",")),
    }
}

impl Search<'_> {
    /// Searches each kind that is desired, declared or in `locations`. Also returns the error of each kind that fails.
    pub async fn run(self) -> (Vec<ObservedKind>, Vec<Error>) {
        let kinds_of_locations: Vec<_> = self.locations.iter().map(SearchLocation::gvk).collect();
        let desired = self.children.iter().map(|child| (&child.entry.gvk, Some(child)));
        let others = self.set.options.declared().map(|(gvk, _)| gvk).chain(&kinds_of_locations);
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
                // Discovery was out of date, and the kind's cached entry has been dropped. Another version may be
                // served.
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
        // The cache says that the kind is not served, but it may have just appeared, or be served in another version.
        // Ask the server only if a child has the kind, or if the owner is being deleted, so that no later pass follows.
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
        // For a kind that was given no cache, the user's factory must supply one, whereas the lender may decline.
        if let (None, Some(factory)) = (&cache, &options.rules.cache_factory) {
            cache = Some(factory.cache_for(&resource).await?);
        }
        if let (None, Some(lender)) = (&cache, &options.rules.cache_lender) {
            // An ordered deletion waits for members to be gone, so it needs the cache's delete events.
            cache = lender.lend(&resource, is_desired || self.set.deletes_in_order()).await;
        }
        // A cache's namespaces may change, so use a view of it that is fixed for this search.
        let mut cache = cache.map(|cache| cache.clone().view(&|| self.search_scope(gvk)).unwrap_or(cache));

        let lister_namespace = options.lister_namespace.as_deref().filter(|_| resource.is_namespaced());
        let watched_namespaces =
            cache.as_ref().and_then(|cache| cache.namespaces()).filter(|_| resource.is_namespaced());
        let mut always_searched =
            lister_namespace.map(|only| vec![only.to_owned()]).or(watched_namespaces.map(<[_]>::to_vec));
        let shows_all_members = match &cache {
            Some(cache) => cache.is_complete() || Box::pin(self.cache_shows_all_members(&**cache)).await?,
            None => false,
        };
        let incomplete_cache = cache.take_if(|_| !shows_all_members);
        let mut labelled = match (&cache, &always_searched) {
            (Some(cache), _) => cached_members(self.set, &**cache, self.missed_hashes)?,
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
            let mut namespaces =
                if lister_namespace.is_none() { self.namespaces_in_use(gvk) } else { BTreeSet::new() };
            namespaces.extend(always_searched.iter().map(String::as_str));
            for namespace in namespaces {
                if cache.as_ref().is_none_or(|cache| !includes_namespace(cache.namespaces(), Some(namespace)))
                {
                    labelled.extend(self.list(&resource, Some(namespace)).await?);
                }
            }
        }
        if let Some(incomplete_cache) = incomplete_cache.filter(|_| lister_namespace.is_none()) {
            self.trust_cache_again_if_complete(&*incomplete_cache, &labelled).await;
        }
        labelled.retain(|object| lister_namespace.is_none() || object.key().namespace() == lister_namespace);
        let labelled = labelled.into_iter().map(|object| (object.key().clone(), object)).collect();
        Ok(Some(ObservedKind { resource, labelled, cache, always_searched }))
    }

    async fn list(self, resource: &ResourceType, namespace: Option<&str>) -> Result<Objects> {
        let selection = ListParams::default().labels(&selector(self.set, self.missed_hashes));
        let items = Box::pin(self.server.list(resource, namespace, selection)).await?;
        items.into_iter().map(|json| Ok(Arc::new(ListedObject::new(resource, json)?) as _)).collect()
    }

    /// The namespaces that have a child of the kind, or that `locations` lists for it.
    fn namespaces_in_use(&self, gvk: &GroupVersionKind) -> BTreeSet<&str> {
        let desired = self.children.iter().filter(|child| child.kind() == gvk.group_kind());
        let locations = self.locations.iter().filter(|location| location.group_kind() == gvk.group_kind());
        let desired = desired.filter_map(|child| child.id.key.namespace());
        desired.chain(locations.filter_map(|location| location.namespace.as_deref())).collect()
    }

    fn search_scope(&self, gvk: &GroupVersionKind) -> SearchScope {
        let options = self.set.options;
        let sole_namespace = options.lister_namespace.as_deref().or(options.only_namespace.as_deref());
        let namespaces = self.namespaces_in_use(gvk).into_iter().chain(sole_namespace);
        SearchScope {
            namespaces: namespaces.map(str::to_owned).collect(),
            is_confined: sole_namespace.is_some(),
            is_final: self.set.mode == PassMode::CleanUp,
        }
    }

    /// The namespaces to search if listing all namespaces is forbidden. `None` if members could then be missed.
    fn fallback_namespaces(&self, gvk: &GroupVersionKind) -> Option<Vec<String>> {
        let options = self.set.options;
        let fallback_namespace = options.only_namespace.as_deref().or(options.default_namespace.as_deref());
        let is_only_one = fallback_namespace.is_some()
            && self.namespaces_in_use(gvk).iter().all(|used| Some(*used) == fallback_namespace);
        let owner_namespace = self.set.owner.as_ref().and_then(|owner| owner.id.key.namespace());
        // With an owner no member is missed, because its `kinds-<hash>` annotation lists each further namespace.
        (self.set.owner.is_some() || is_only_one)
            .then(|| fallback_namespace.or(owner_namespace).into_iter().map(str::to_owned).collect())
    }
}
