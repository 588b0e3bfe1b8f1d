//! API discovery: finds out which kinds the server serves, and caches that. It asks only about the API groups in use.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::Namespace,
    apimachinery::pkg::apis::meta::v1::{APIGroup, APIGroupList, APIResource, APIResourceList},
};
use kube::core::{ApiResource, GroupVersion, GroupVersionKind};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::{Error, ErrorKind, Key, ResourceType, Rest, Result, Verb, action::valid_path_segment};

const CLUSTER_ID_RETRY: Duration = Duration::from_secs(60);

/// What a connection has learnt about its cluster.
#[derive(Default)]
pub(crate) struct DiscoveryCache {
    /// The kinds of each group version asked about so far. A missing kind is asked for again, so new CRDs are found.
    kinds: Mutex<HashMap<GroupVersion, Arc<[DiscoveredKind]>>>,
    cluster_id: OnceLock<String>,
    cluster_id_refused: Mutex<Option<Instant>>,
}

#[derive(Clone)]
struct DiscoveredKind {
    resource: ResourceType,
    has_status: bool,
    is_watchable: bool,
}

impl Rest {
    /// Whether both clients were cloned from the same one, and so certainly reach the same cluster.
    pub fn shares_connection_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.discovery, &other.discovery)
    }

    /// Identifies the cluster by the UID of its Namespace `kube-system`. `None` if the caller may not read that.
    ///
    /// The server is asked once for each connection, and after a refusal at most once a minute.
    pub async fn cluster_id(&self) -> Result<Option<&str>> {
        let DiscoveryCache { cluster_id, cluster_id_refused, .. } = &*self.discovery;
        if cluster_id.get().is_none()
            && cluster_id_refused.lock().is_none_or(|at| at.elapsed() >= CLUSTER_ID_RETRY)
        {
            let resource = ResourceType::of::<Namespace>();
            let found = match self.get_opt(&resource, &Key::cluster("kube-system")).await {
                Err(error) if error.is_forbidden() || error.is_not_served() => None,
                other => other?,
            };
            let found = found.map(|raw| raw.decode::<Namespace>()).transpose();
            let found = found.map_err(|error| Error::request(Verb::Get, &resource, None, error.into()))?;
            match found.and_then(|namespace| namespace.metadata.uid) {
                Some(uid) => drop(cluster_id.set(uid)),
                None => *cluster_id_refused.lock() = Some(Instant::now()),
            }
        }
        Ok(cluster_id.get().map(String::as_str))
    }

    /// Finds a kind. Makes no request if it was found before; fails with [`Error::is_not_served`] if it is absent.
    pub async fn resolve(&self, gvk: &GroupVersionKind) -> Result<ResourceType> {
        let version = GroupVersion::gv(&gvk.group, &gvk.version);
        let found = self.find(&version, |api| api.kind == gvk.kind).await?;
        let found = found.map(|found| found.resource);
        found.ok_or_else(|| not_served(format_args!("{} {}", gvk.api_version(), gvk.kind)))
    }

    /// Whether a kind has a `status` subresource. It uses the same cache as [`Rest::resolve`].
    pub async fn has_status_subresource(&self, resource: &ResourceType) -> Result<bool> {
        let wanted = resource.api();
        let version = GroupVersion::gv(&wanted.group, &wanted.version);
        let found = self.find(&version, |api| api.kind == wanted.kind).await?;
        found.map(|found| found.has_status).ok_or_else(|| not_served(format_args!("{resource}")))
    }

    /// Finds a kind in the most preferred version of `group` that has it.
    pub async fn resolve_kind(&self, group: &str, kind: &str) -> Result<ResourceType> {
        self.find_in_group(group, kind, |api| api.kind == kind).await
    }

    /// Finds a resource by its lower-case plural, in the most preferred version of `group` that has it.
    pub async fn resolve_plural(&self, group: &str, plural: &str) -> Result<ResourceType> {
        self.find_in_group(group, plural, |api| api.plural == plural).await
    }

    /// Drops the cached kinds of the API version of `gvk`. Call it when a request finds that the kind is gone.
    pub fn forget(&self, gvk: &GroupVersionKind) {
        self.discovery.kinds.lock().remove(&GroupVersion::gv(&gvk.group, &gvk.version));
    }

    /// Every kind that can be watched, in its most preferred version. Also returns each group whose discovery failed,
    /// with the error.
    pub async fn watchable_kinds(&self) -> Result<(Vec<ResourceType>, Vec<(String, Error)>)> {
        let groups: APIGroupList = self.document("/apis").await?;
        let versions = groups.groups.iter().flat_map(versions_of);
        let mut kinds = Vec::<ResourceType>::new();
        let mut errors = Vec::new();
        for version in std::iter::once(GroupVersion::gv("", "v1")).chain(versions) {
            let served = self
                .resources(&version)
                .await
                .map_err(|error| errors.push((version.group.clone(), error)))
                .unwrap_or_default();
            for DiscoveredKind { resource, .. } in served.into_iter().filter(|served| served.is_watchable) {
                if !kinds.iter().any(|known| {
                    known.api().group == version.group && known.api().kind == resource.api().kind
                }) {
                    kinds.push(resource);
                }
            }
        }
        Ok((kinds, errors))
    }

    async fn find_in_group(
        &self,
        group: &str,
        name: &str,
        wanted: impl Fn(&ApiResource) -> bool,
    ) -> Result<ResourceType> {
        let missing = || not_served(format_args!("{name} in API group {group:?}"));
        let versions = match group {
            "" => vec![GroupVersion::gv("", "v1")],
            _ => match self.document::<APIGroup>(&format!("/apis/{}", segment(group)?)).await {
                Err(error) if error.is_not_served() => return Err(missing()),
                other => versions_of(&other?),
            },
        };
        for version in versions {
            if let Some(found) = self.find(&version, &wanted).await? {
                return Ok(found.resource);
            }
        }
        Err(missing())
    }

    async fn find(
        &self,
        version: &GroupVersion,
        wanted: impl Fn(&ApiResource) -> bool,
    ) -> Result<Option<DiscoveredKind>> {
        let pick = |kinds: &[DiscoveredKind]| kinds.iter().find(|kind| wanted(kind.resource.api())).cloned();
        let known = self.discovery.kinds.lock().get(version).cloned();
        if let Some(found) = known.as_deref().and_then(pick) {
            return Ok(Some(found));
        }
        let kinds: Arc<[_]> = self.resources(version).await?.into();
        if !kinds.is_empty() {
            self.discovery.kinds.lock().insert(version.clone(), kinds.clone());
        }
        Ok(pick(&kinds))
    }

    /// The resources of a group version, without subresources. Empty if it is not served.
    async fn resources(&self, version: &GroupVersion) -> Result<Vec<DiscoveredKind>> {
        let path = match &*version.group {
            "" => format!("/api/{}", segment(&version.version)?),
            group => format!("/apis/{}/{}", segment(group)?, segment(&version.version)?),
        };
        let listed = match self.document::<APIResourceList>(&path).await {
            Err(error) if error.is_not_served() => return Ok(Vec::new()),
            other => other?.resources,
        };
        let served = |found: &APIResource| DiscoveredKind {
            resource: resource_type(version, found),
            has_status: listed.iter().any(|other| other.name.strip_suffix("/status") == Some(&*found.name)),
            is_watchable: found.verbs.iter().any(|verb| verb == "watch"),
        };
        Ok(listed.iter().filter(|found| !found.name.contains('/')).map(served).collect())
    }

    async fn document<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let decoded = self
            .get_path(path)
            .await
            .and_then(|raw| raw.decode().map_err(|error| Error::new("", error.into())));
        decoded.map_err(|error| Error::new(format_args!("read discovery at {path}"), error.kind().clone()))
    }
}

/// The versions of a group, the preferred one first.
fn versions_of(group: &APIGroup) -> Vec<GroupVersion> {
    let preferred = group.preferred_version.as_ref();
    let others = group.versions.iter().filter(|version| Some(*version) != preferred);
    preferred
        .into_iter()
        .chain(others)
        .map(|version| GroupVersion::gv(&group.name, &version.version))
        .collect()
}

fn resource_type(version: &GroupVersion, resource: &APIResource) -> ResourceType {
    let gvk = version.clone().with_kind(&resource.kind);
    ResourceType::new(ApiResource::from_gvk_with_plural(&gvk, &resource.name), resource.namespaced)
}

fn segment(text: &str) -> Result<&str> {
    let invalid = || ErrorKind::Invalid("that is not a valid API group or version".to_owned());
    valid_path_segment(text).map_err(|_| Error::new(format_args!("look up {text:?}"), invalid()))
}

fn not_served(what: std::fmt::Arguments<'_>) -> Error {
    Error::new(format_args!("find {what}"), ErrorKind::NotServed)
}
