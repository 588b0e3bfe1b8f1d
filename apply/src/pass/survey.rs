//! Finds the objects that have the set's label, in every kind and namespace where it may have members.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::core::GroupVersionKind;
use remuda_rest::{Key, ResourceType};

use super::{Pass, child::Child, requests::parse};
use crate::{
    CachedObject, Error, HASH_LABEL, ObjectCache, ObjectId, Result,
    identity::{Standing, versions_around},
    kind::{GroupKind, Kinded, resolve_any_version},
    owner::Place,
    record,
};

/// What was found of one kind.
pub(super) struct Found {
    pub resource: ResourceType,
    pub labelled: BTreeMap<Key, Arc<dyn CachedObject>>,
    /// Present if it shows every object in its namespaces.
    cache: Option<Arc<dyn ObjectCache>>,
    /// The namespaces that every pass searches, whatever it desires; `None` for all.
    usual: Option<Vec<String>>,
}

impl Kinded for Found {
    fn group_kind(&self) -> GroupKind<'_> {
        self.resource.group_kind()
    }
}

impl Found {
    /// The object, if it is known to exist. Without a cache, only labelled ones are.
    pub fn get(&self, key: &Key) -> Result<Option<Arc<dyn CachedObject>>> {
        match (self.labelled.get(key), &self.cache) {
            (None, Some(cache)) if reaches(cache.namespaces(), key.namespace()) => {
                cache.get(key).map_err(|cause| Error::cache(&self.resource, cause))
            }
            (found, _) => Ok(found.cloned()),
        }
    }

    pub fn is_cached(&self, key: &Key) -> bool {
        self.cache.as_ref().is_some_and(|cache| reaches(cache.namespaces(), key.namespace()))
    }

    pub fn id(&self, key: &Key) -> ObjectId {
        ObjectId { resource: self.resource.clone(), key: key.clone() }
    }
}

fn reaches(namespaces: Option<&[String]>, namespace: Option<&str>) -> bool {
    namespaces
        .zip(namespace)
        .is_none_or(|(namespaces, namespace)| namespaces.iter().any(|known| known == namespace))
}

impl Pass<'_> {
    /// Whether the caches alone show that the set has no member.
    pub(super) fn is_plainly_empty(&self) -> bool {
        let nothing_noted = match self.owner.as_ref().filter(|owner| owner.uid.is_some()) {
            Some(owner) => owner.places(&self.set).is_empty(),
            None => !self.apply.accepts_any_kind(),
        };
        let mut declared =
            self.apply.rules.kinds.iter().map(|(_, rules)| rules).filter(|rules| rules.declared);
        nothing_noted
            && self.memory.places.is_empty()
            && declared.all(|rules| {
                rules.cache.as_ref().is_some_and(|cache| {
                    cache.is_complete()
                        && cache.is_served()
                        && reaches(cache.namespaces(), self.apply.lister_namespace.as_deref())
                        && self.cached_members(&**cache).is_ok_and(|members| members.is_empty())
                })
            })
    }

    /// The hashes that members may have besides the set's own, if their owner is named in one of `versions`.
    fn other_hashes(&self, versions: impl FnOnce(&GroupVersionKind) -> Option<Vec<String>>) -> Vec<String> {
        let owner = self.owner.as_ref().map(|owner| owner.id.resource.gvk());
        let versions = owner.map(|gvk| versions(&gvk).unwrap_or_else(|| versions_around(&gvk)));
        let mut hashes = self.set.other_hashes(&versions.unwrap_or_default());
        for missed in &self.missed_hashes {
            if *missed != self.set.hash && !hashes.contains(missed) {
                hashes.push(missed.clone());
            }
        }
        hashes
    }

    fn cached_members(&self, cache: &dyn ObjectCache) -> Result<Vec<Arc<dyn CachedObject>>> {
        let with =
            |hash: &str| cache.members(hash).map_err(|cause| Error::cache(cache.resource_type(), cause));
        let mut members = with(&self.set.hash)?;
        for hash in self.other_hashes(|owner| cache.other_owner_versions(owner)) {
            members.extend(with(&hash)?);
        }
        Ok(members)
    }

    /// The label selector by which the server finds the members.
    pub(super) fn selector(&self) -> String {
        match self.other_hashes(|_| None) {
            others if others.is_empty() => format!("{HASH_LABEL}={}", self.set.hash),
            others => format!("{HASH_LABEL} in ({},{})", self.set.hash, others.join(",")),
        }
    }

    /// Searches each kind that is desired, declared or noted. One that fails is left out, and reported.
    pub(super) async fn survey(&mut self, children: &[Child]) -> Result<Vec<Found>> {
        // An owner that is gone had a finalizer for those of its children that could outlive it.
        let can_keep_notes = self.owner.as_ref().is_some_and(|owner| owner.uid.is_some() || self.cleans_up);
        if self.apply.accepts_any_kind() && !can_keep_notes && !self.memory.swept {
            let apply = self.apply;
            let is_known = |kind: &ResourceType| {
                apply.rules_for(kind.group_kind()).declared
                    || children.iter().any(|child| child.kind() == kind.group_kind())
            };
            Box::pin(self.sweep(is_known)).await?;
        }
        let noted = self.owner.as_ref().map(|owner| owner.places(&self.set)).unwrap_or_default();
        self.memory.places.extend(noted.iter().cloned());
        let earlier_failures = self.failures.len();
        let kinds = self.search_all(children).await;

        let mut needed = BTreeSet::new();
        for kind in &kinds {
            let has_cache = self.apply.rules_for(kind.group_kind()).cache.is_some();
            for child in children.iter().filter(|child| child.kind() == kind.group_kind()) {
                let namespace = child.id.key.namespace();
                if self.apply.lister_namespace.is_none() && !reaches(kind.usual.as_deref(), namespace) {
                    needed.insert(Place::new(kind.resource.gvk(), namespace));
                } else if !has_cache && self.apply.accepts_any_kind() {
                    needed.insert(Place::new(kind.resource.gvk(), None));
                }
            }
        }
        if needed.is_subset(&noted) {
            return Ok(kinds);
        }
        self.memory.places.extend(needed.iter().cloned());
        let known = self.memory.places.len();
        self.note_on_owner(needed).await?;
        if self.memory.places.len() == known {
            return Ok(kinds);
        }
        // Our copy of the owner was old, and the server's names more places.
        self.failures.truncate(earlier_failures);
        Ok(self.search_all(children).await)
    }

    async fn search_all(&mut self, children: &[Child]) -> Vec<Found> {
        let mut kinds = Vec::<(GroupVersionKind, Option<&Child>)>::new();
        let desired = children.iter().map(|child| (child.entry.gvk.clone(), Some(child)));
        let declared = self.apply.rules.kinds.iter().filter(|(_, rules)| rules.declared);
        let others = declared.map(|(gvk, _)| gvk.clone()).chain(self.memory.places.iter().map(Place::gvk));
        for (gvk, child) in desired.chain(others.map(|gvk| (gvk, None))) {
            if kinds.iter().all(|(known, _)| known.group_kind() != gvk.group_kind()) {
                kinds.push((gvk, child));
            }
        }

        let mut found = Vec::new();
        for (gvk, child) in kinds {
            let of_kind = children.iter().filter(|child| child.kind() == gvk.group_kind());
            let noted = self.memory.places.iter().filter(|place| place.group_kind() == gvk.group_kind());
            let namespaces = (of_kind.filter_map(|child| child.id.key.namespace()))
                .chain(noted.filter_map(|place| place.namespace.as_deref()))
                .collect();
            let unserved = |result: &Result<_>| {
                result
                    .as_ref()
                    .is_err_and(|error| error.request().is_some_and(remuda_rest::Error::is_not_served))
            };
            let mut result = self.search(&gvk, &namespaces, children).await;
            if unserved(&result) {
                // Discovery was out of date, and has been forgotten. Another version may be served.
                result = self.search(&gvk, &namespaces, children).await;
            }
            match (unserved(&result), child) {
                // A kind that does not exist has no members.
                (true, None) => {}
                (true, Some(child)) => {
                    let resource = child.id.resource.clone();
                    found.push(Found { resource, labelled: BTreeMap::new(), cache: None, usual: None });
                }
                (false, _) => found.extend(result.map_err(|error| self.failures.push(error)).ok().flatten()),
            }
        }
        found
    }

    async fn search(
        &self,
        gvk: &GroupVersionKind,
        namespaces: &BTreeSet<&str>,
        children: &[Child],
    ) -> Result<Option<Found>> {
        let mut cache = self.apply.rules_for(gvk.group_kind()).cache.clone();
        // The kind may have appeared just now, or be served in another version. The server is asked if it matters.
        if cache.take_if(|cache| !cache.is_served()).is_some()
            && !self.cleans_up
            && children.iter().all(|child| child.kind() != gvk.group_kind())
        {
            return Ok(None);
        }
        let resource = match &cache {
            Some(cache) => cache.resource_type().clone(),
            None => resolve_any_version(self.apply.rest(), gvk).await?,
        };
        if !resource.is_namespaced() && self.apply.only_namespaced {
            return Ok(None);
        }
        if let (None, Some(factory)) = (&cache, &self.apply.rules.cache_factory) {
            cache = Some(factory.cache_for(&resource).await?);
        }

        let lister = self.apply.lister_namespace.as_deref().filter(|_| resource.is_namespaced());
        let watched =
            cache.as_ref().and_then(|cache| cache.namespaces()).filter(|_| resource.is_namespaced());
        let mut usual = lister.map(|only| vec![only.to_owned()]).or(watched.map(<[_]>::to_vec));
        let covered = match &cache {
            Some(cache) => cache.is_complete() || Box::pin(self.is_covered(&**cache, children)).await?,
            None => false,
        };
        let doubted = cache.take_if(|_| !covered);
        let mut labelled = match (&cache, &usual) {
            (Some(cache), _) => self.cached_members(&**cache)?,
            (None, Some(_)) => Vec::new(),
            (None, None) => match self.list(&resource, None).await {
                Err(Error::Request(error)) if error.is_forbidden() && resource.is_namespaced() => {
                    usual = Some(self.home_namespaces(namespaces, error)?);
                    Vec::new()
                }
                other => other?,
            },
        };
        if let Some(usual) = &usual {
            let further = namespaces.iter().copied().filter(|_| lister.is_none());
            for namespace in usual.iter().map(String::as_str).chain(further).collect::<BTreeSet<_>>() {
                if cache.as_ref().is_none_or(|cache| !reaches(cache.namespaces(), Some(namespace))) {
                    labelled.extend(self.list(&resource, Some(namespace)).await?);
                }
            }
        }
        if let Some(doubted) = doubted.filter(|cache| cache.label_selector().is_some() && lister.is_none()) {
            let members: Vec<_> = labelled.iter().filter_map(|member| member.json().ok()).collect();
            self.review_coverage(&*doubted, children, &members).await;
        }
        let labelled = (labelled.into_iter().map(|object| (object.key().clone(), object)))
            .filter(|(key, _)| lister.is_none() || key.namespace() == lister)
            .collect();
        Ok(Some(Found { resource, labelled, cache, usual }))
    }

    /// Where to search when listing all namespaces is `denied`. That is an error if members could be missed.
    fn home_namespaces(&self, desired: &BTreeSet<&str>, denied: remuda_rest::Error) -> Result<Vec<String>> {
        let apply = self.apply;
        let home = apply.only_namespace.as_deref().or(apply.default_namespace.as_deref());
        let all_at_home = home.is_some() && desired.iter().all(|namespace| Some(*namespace) == home);
        // An owner gets a note of each further namespace.
        if self.owner.is_none() && !all_at_home {
            return Err(denied.into());
        }
        let owners = self.owner.as_ref().and_then(|owner| owner.id.key.namespace());
        Ok(home.or(owners).into_iter().map(str::to_owned).collect())
    }

    /// Go's generating handlers put a child that names no namespace in `default`. Moving it would lose its data.
    pub(super) fn refuse_moves_from_default(&self, children: &[Child], kinds: &[Found]) -> Result<()> {
        for child in children.iter().filter(|child| child.entry.key.namespace() != child.id.key.namespace()) {
            let Some(kind) = kinds.iter().find(|kind| kind.group_kind() == child.kind()) else { continue };
            let key = Key::namespaced("default", child.id.key.name());
            let Some(object) = kind.labelled.get(&key).filter(|_| key != child.id.key) else { continue };
            if children.iter().any(|other| other.kind() == child.kind() && other.id.key == key) {
                continue;
            }
            let live = parse(&kind.resource, &**object)?;
            if self.set.standing(&kind.id(&key), &live, record::read(&live).as_ref()) == Standing::Member {
                return Err(Error::MemberInDefault(child.id.clone()));
            }
        }
        Ok(())
    }
}
