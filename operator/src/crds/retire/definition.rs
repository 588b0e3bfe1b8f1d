//! Reads the CRD whose version is being retired, checks that its storage version stays the same, and trims
//! `storedVersions`.
//!
//! The CRD's resourceVersion and generation also change with its `caBundle`, so a change of either does not prove that
//! the storage version changed. If they leave a doubt, a watch replays the CRD's history.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    api::{ListParams, Patch, PatchParams, WatchParams},
    core::{ApiResource, GroupVersionKind, ObjectList},
};
use remuda_generic::FieldSelector;
use remuda_rest::{
    __private::{EventType, WatchEvents},
    Error as ClientError, ErrorKind, Key, Representation, ResourceType, Rest,
};
use serde::de::IgnoredAny;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use super::progress::RetireError;

/// A watch replays past events at once, so this timeout is ample.
const REPLAY_SECONDS: u32 = 20;
/// After this many conflicts in a row, the other writer is not going to stop.
const MOST_TRIMS: usize = 10;

/// The CRD as it was last read. Its storage version has been the same since the first read.
pub(super) struct LiveCrd<'a> {
    rest: &'a Rest,
    name: &'a str,
    crd: CustomResourceDefinition,
    /// The resourceVersion of the list that returned the CRD. The CRD's own may be too old to watch from.
    listed_at: String,
}

impl<'a> LiveCrd<'a> {
    pub async fn read(rest: &'a Rest, name: &'a str) -> Result<Self, RetireError> {
        let list = rest.list(&crds(), None, &ListParams::default().fields(&name_selector(name))).await?;
        let mut list: ObjectList<CustomResourceDefinition> =
            list.decode().map_err(|error| ClientError::new("read the CRD", error.into()))?;
        let crd = list.items.pop().ok_or(RetireError::Absent)?;
        Ok(Self { rest, name, crd, listed_at: list.metadata.resource_version.unwrap_or_default() })
    }

    pub fn storage(&self) -> &str {
        storage_of(&self.crd)
    }

    pub fn has(&self, version: &str) -> bool {
        self.crd.spec.versions.iter().any(|known| known.name == version)
    }

    pub fn may_have_stored(&self, version: &str) -> bool {
        self.stored_versions().any(|stored| stored == version)
    }

    fn stored_versions(&self) -> impl Iterator<Item = &String> {
        self.crd.status.iter().flat_map(|status| &status.stored_versions).flatten()
    }

    /// The kind in a served version other than `retired`. The storage version is best, since it needs only one
    /// conversion.
    pub fn resource(&self, retired: &str) -> Result<ResourceType, RetireError> {
        let spec = &self.crd.spec;
        let usable = spec.versions.iter().filter(|version| version.served && version.name != retired);
        let version = usable.max_by_key(|version| version.storage).ok_or(RetireError::NothingServed)?;
        let gvk = GroupVersionKind::gvk(&spec.group, &version.name, &spec.names.kind);
        let api = ApiResource::from_gvk_with_plural(&gvk, &spec.names.plural);
        Ok(ResourceType::new(api, spec.scope == "Namespaced"))
    }

    /// Fails if the discovery document of the API server that answers shows another storage version.
    pub async fn check_server(&self, resource: &ResourceType) -> Result<(), RetireError> {
        let api = resource.api();
        let failed = |kind| ClientError::new(format_args!("read discovery of {}", api.api_version), kind);
        let limit = self.rest.timeout();
        let served = timeout(limit, self.rest.client().list_api_group_resources(&api.api_version))
            .await
            .map_err(|_| failed(ErrorKind::TimedOut(limit)))?
            .map_err(|error| failed(ErrorKind::Connection(remuda_rest::describe_chain(&error))))?;
        // This is how the API server computes `storageVersionHash`.
        let digest = Sha256::digest(format!("{}/{}/{}", api.group, self.storage(), api.kind));
        let expected = BASE64_STANDARD.encode(&digest[..8]);
        let listed = served.resources.into_iter().find(|listed| listed.name == api.plural);
        match listed.is_some_and(|listed| listed.storage_version_hash.is_none_or(|hash| hash == expected)) {
            true => Ok(()),
            false => Err(RetireError::ServerBehind(self.storage().to_owned())),
        }
    }

    /// Reads the CRD again. Fails unless it has had the same storage version at every moment since the last read.
    pub async fn refresh(&mut self) -> Result<(), RetireError> {
        let now = Self::read(self.rest, self.name).await?;
        let generation = generation_of(&now.crd);
        // To leave the storage version and come back takes two changes of the spec.
        let needs_replay = generation > generation_of(&self.crd) + 1;
        if !self.has_same_storage(&now.crd) || needs_replay && !self.stayed_until(generation).await? {
            return Err(RetireError::StorageChanged);
        }
        *self = now;
        Ok(())
    }

    fn has_same_storage(&self, other: &CustomResourceDefinition) -> bool {
        other.metadata.uid == self.crd.metadata.uid
            && generation_of(other) >= generation_of(&self.crd)
            && storage_of(other) == self.storage()
    }

    /// Whether the CRD's history shows the same storage version in each generation up to `generation`.
    async fn stayed_until(&self, generation: i64) -> Result<bool, ClientError> {
        let params = WatchParams::default().fields(&name_selector(self.name)).timeout(REPLAY_SECONDS);
        let mut body =
            self.rest.open_watch(&crds(), None, &params, &self.listed_at, Representation::Whole).await?;
        body.allow(Duration::from_secs(REPLAY_SECONDS.into()) + self.rest.timeout());
        let mut events = WatchEvents::new(body);
        loop {
            let event = match events.next::<IgnoredAny>().await {
                Ok(Some(event)) => event,
                Err(error) if error.status().is_none() => return Err(error),
                // The watch has ended, or the server no longer has that history.
                _ => return Ok(false),
            };
            match (event.r#type, remuda_rest::decode_object(event.json)) {
                (EventType::Bookmark, _) => {}
                (EventType::Modified, Ok(crd)) if self.has_same_storage(&crd) => {
                    if generation_of(&crd) >= generation {
                        return Ok(true);
                    }
                }
                _ => return Ok(false),
            }
        }
    }

    /// Removes `version` from `storedVersions`. The server does not verify that, so the write is conditional on the
    /// resourceVersion of a CRD whose history was checked.
    pub async fn trim(&mut self, version: &str) -> Result<(), RetireError> {
        let key = Key::cluster(self.name);
        let mut attempts = 1;
        loop {
            self.refresh().await?;
            let others: Vec<_> = self.stored_versions().filter(|stored| *stored != version).collect();
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": self.crd.metadata.resource_version},
                "status": {"storedVersions": others},
            }));
            match self.rest.patch(&crds(), &key, Some("status"), &patch, &PatchParams::default()).await {
                Err(error) if error.is_conflict() && attempts < MOST_TRIMS => attempts += 1,
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }
}

fn crds() -> ResourceType {
    ResourceType::of::<CustomResourceDefinition>()
}

fn name_selector(name: &str) -> String {
    FieldSelector::default().named(name).to_string()
}

fn storage_of(crd: &CustomResourceDefinition) -> &str {
    crd.spec.versions.iter().find(|version| version.storage).map_or("", |version| &version.name)
}

fn generation_of(crd: &CustomResourceDefinition) -> i64 {
    crd.metadata.generation.unwrap_or_default()
}
