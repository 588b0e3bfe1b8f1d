//! Finds the objects that have the set's label, in every kind and namespace where it may have members.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{api::ListParams, core::GroupVersionKind};
use remuda_rest::ResourceType;

use super::{Found, reaches};
use crate::{
    CachedObject, Error, HASH_LABEL, ObjectCache, Result,
    cache::SearchScope,
    format::{identity::versions_around, owner::Place},
    kind::{Kinded, resolve_any_version},
    server::{Listed, Server},
    set::{Child, Goal, Set},
};

/// One search for a set's members.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub server: Server<'a>,
    pub set: &'a Set<'a>,
    pub children: &'a [Child],
    /// Where to look besides the kinds that are desired or declared.
    pub places: &'a BTreeSet<Place>,
    /// The hashes of members that an earlier search missed. Others may be hidden in the same way.
    pub missed: &'a [String],
}

/// Whether the caches alone show that the set has no member.
pub(crate) fn is_plainly_empty(set: &Set<'_>, places: &BTreeSet<Place>) -> bool {
    let nothing_noted = match set.owner.as_ref().filter(|owner| owner.uid.is_some()) {
        Some(owner) => owner.places(&set.identity).is_empty(),
        None => !set.options.accepts_any_kind(),
    };
    let is_empty = |cache: &Arc<dyn ObjectCache>| {
        cache.is_complete()
            && cache.is_served()
            && reaches(cache.namespaces(), set.options.lister_namespace.as_deref())
            && cached_members(set, &**cache, &[]).is_ok_and(|members| members.is_empty())
    };
    nothing_noted
        && places.is_empty()
        && set.options.declared().all(|(_, rules)| rules.cache.as_ref().is_some_and(is_empty))
}

/// The hashes that members may have besides the set's own, if their owner is named in one of `versions`.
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

fn cached_members(
    set: &Set<'_>,
    cache: &dyn ObjectCache,
    missed: &[String],
) -> Result<Vec<Arc<dyn CachedObject>>> {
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
    /// Searches each kind that is desired, declared or noted. One that fails is left out, and its error returned.
    pub async fn run(self) -> (Vec<Found>, Vec<Error>) {
        let mut kinds = Vec::<(GroupVersionKind, Option<&Child>)>::new();
        for child in self.children {
            if kinds.iter().all(|(known, _)| known.group_kind() != child.kind()) {
                kinds.push((child.entry.gvk.clone(), Some(child)));
            }
        }
        let declared = self.set.options.declared().map(|(gvk, _)| gvk.clone());
        for gvk in declared.chain(self.places.iter().map(Place::gvk)) {
            if kinds.iter().all(|(known, _)| known.group_kind() != gvk.group_kind()) {
                kinds.push((gvk, None));
            }
        }

        let mut found = Vec::new();
        let mut failures = Vec::new();
        for (gvk, child) in kinds {
            let mut result = self.kind(&gvk, child.is_some()).await;
            if result.as_ref().is_err_and(Error::is_not_served) {
                // Discovery was out of date, and has been forgotten. Another version may be served.
                result = Box::pin(self.kind(&gvk, child.is_some())).await;
            }
            match result {
                Ok(kind) => found.extend(kind),
                // A kind that does not exist has no members.
                Err(error) if error.is_not_served() => found.extend(child.map(|child| Found {
                    resource: child.id.resource.clone(),
                    labelled: BTreeMap::new(),
                    cache: None,
                    usual: None,
                })),
                Err(error) => failures.push(error),
            }
        }
        (found, failures)
    }

    async fn kind(self, gvk: &GroupVersionKind, is_desired: bool) -> Result<Option<Found>> {
        let options = self.set.options;
        let mut cache = options.rules_for(gvk.group_kind()).cache.clone();
        // The kind may have appeared just now, or be served in another version. The server is asked if it matters.
        if cache.take_if(|cache| !cache.is_served()).is_some()
            && !is_desired
            && self.set.goal != Goal::CleanUp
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
            // An ordered deletion waits for members to go, so their cache must stay to tell of that.
            cache = lender.lend(&resource, is_desired || self.set.deletes_in_order()).await;
        }
        let mut cache = cache.map(|cache| cache.clone().view(&|| self.reach(gvk)).unwrap_or(cache));

        let lister = options.lister_namespace.as_deref().filter(|_| resource.is_namespaced());
        let watched =
            cache.as_ref().and_then(|cache| cache.namespaces()).filter(|_| resource.is_namespaced());
        let mut usual = lister.map(|only| vec![only.to_owned()]).or(watched.map(<[_]>::to_vec));
        let covered = match &cache {
            Some(cache) => cache.is_complete() || Box::pin(self.is_covered(&**cache)).await?,
            None => false,
        };
        let doubted = cache.take_if(|_| !covered);
        let mut labelled = match (&cache, &usual) {
            (Some(cache), _) => cached_members(self.set, &**cache, self.missed)?,
            (None, Some(_)) => Vec::new(),
            (None, None) => match self.list(&resource, None).await {
                Err(Error::Request(error)) if error.is_forbidden() && resource.is_namespaced() => {
                    usual = Some(self.home_namespaces(gvk).ok_or(error)?);
                    Vec::new()
                }
                other => other?,
            },
        };
        if let Some(usual) = &usual {
            let mut namespaces = if lister.is_none() { self.namespaces_in_use(gvk) } else { BTreeSet::new() };
            namespaces.extend(usual.iter().map(String::as_str));
            for namespace in namespaces {
                if cache.as_ref().is_none_or(|cache| !reaches(cache.namespaces(), Some(namespace))) {
                    labelled.extend(self.list(&resource, Some(namespace)).await?);
                }
            }
        }
        if let Some(doubted) = doubted.filter(|_| lister.is_none()) {
            self.review_coverage(&*doubted, &labelled).await;
        }
        labelled.retain(|object| lister.is_none() || object.key().namespace() == lister);
        let labelled = labelled.into_iter().map(|object| (object.key().clone(), object)).collect();
        Ok(Some(Found { resource, labelled, cache, usual }))
    }

    async fn list(
        self,
        resource: &ResourceType,
        namespace: Option<&str>,
    ) -> Result<Vec<Arc<dyn CachedObject>>> {
        let selection = ListParams::default().labels(&selector(self.set, self.missed));
        let items = Box::pin(self.server.list(resource, namespace, selection)).await?;
        items.into_iter().map(|json| Ok(Arc::new(Listed::new(resource, json)?) as _)).collect()
    }

    /// The namespaces in which the kind is desired or noted.
    fn namespaces_in_use(&self, gvk: &GroupVersionKind) -> BTreeSet<&str> {
        let desired = self.children.iter().filter(|child| child.kind() == gvk.group_kind());
        let noted = self.places.iter().filter(|place| place.group_kind() == gvk.group_kind());
        let desired = desired.filter_map(|child| child.id.key.namespace());
        desired.chain(noted.filter_map(|place| place.namespace.as_deref())).collect()
    }

    fn reach(&self, gvk: &GroupVersionKind) -> SearchScope {
        let options = self.set.options;
        let confines = options.lister_namespace.as_deref().or(options.only_namespace.as_deref());
        SearchScope {
            namespaces: self.namespaces_in_use(gvk).into_iter().chain(confines).map(str::to_owned).collect(),
            is_confined: confines.is_some(),
            is_last_look: self.set.goal == Goal::CleanUp,
        }
    }

    /// Where to search when listing all namespaces is denied. `None` if members could then be missed.
    fn home_namespaces(&self, gvk: &GroupVersionKind) -> Option<Vec<String>> {
        let options = self.set.options;
        let home = options.only_namespace.as_deref().or(options.default_namespace.as_deref());
        let all_at_home =
            home.is_some() && self.namespaces_in_use(gvk).iter().all(|used| Some(*used) == home);
        let owners = self.set.owner.as_ref().and_then(|owner| owner.id.key.namespace());
        // An owner gets a note of each further namespace.
        (self.set.owner.is_some() || all_at_home)
            .then(|| home.or(owners).into_iter().map(str::to_owned).collect())
    }
}
