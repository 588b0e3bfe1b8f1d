//! The requests of a [`TypedController`], which are behind both the namespaced and the cluster-scoped client traits.
//!
//! They read the kind's cache if it is running, but never start it.

use async_trait::async_trait;
use futures::{StreamExt, stream};
use kube::{
    api::{DeleteParams, ListParams, ObjectList, PatchParams, PostParams, WatchEvent},
    core::{ListMeta, TypeMeta},
};
use remuda_rest::__private::{EventType, without_managed_fields};
use remuda_rest::{
    DecodeError, ErrorKind, Key, RawObject, Representation, ResourceType, Result, Verb, decode_object,
};
use serde::de::DeserializeOwned;

use super::TypedController;
use crate::{
    ClientError, CreateClient, FieldSelector, ListOptions, Object, Patch, Selector, StatusClient,
    UpdateClient, WatchOptions, WatchStream,
    cache::{KindSettings, version_number},
    support::{Document, Head, Query},
};

#[async_trait]
impl<K: Object> CreateClient<K> for TypedController<K> {
    async fn create(&self, object: &K) -> Result<K> {
        let key = self.key_of(object);
        let typed = self.typed(Document::of(object));
        let body = typed.map_err(|error| undecodable(Verb::Create, self.resource(), &key, error))?;
        let answer = self.rest.create(self.resource(), &key, &body, &self.post_params()).await?;
        self.decode(Verb::Create, &key, &answer)
    }
}

#[async_trait]
impl<K: Object> UpdateClient<K> for TypedController<K> {
    async fn update(&self, object: &K) -> Result<K> {
        self.replace(object, None).await
    }
}

#[async_trait]
impl<K: Object> StatusClient<K> for TypedController<K> {
    async fn update_status(&self, object: &K) -> Result<K> {
        self.replace(object, Some("status")).await
    }
}

impl<K: Object> TypedController<K> {
    fn settings(&self) -> &KindSettings {
        &self.shared.informer.settings
    }

    pub fn resource(&self) -> &ResourceType {
        &self.shared.informer.resource
    }

    /// The server ignores a namespace in an object of a cluster-scoped kind, and so do we.
    fn key_of(&self, object: &K) -> Key {
        let key = Key::of(object);
        if self.resource().is_namespaced() { key } else { Key::cluster(key.name()) }
    }

    pub fn post_params(&self) -> PostParams {
        PostParams { dry_run: self.options.dry_run, field_manager: self.options.field_manager.clone() }
    }

    fn delete_params(&self, params: &DeleteParams) -> DeleteParams {
        DeleteParams { dry_run: params.dry_run || self.options.dry_run, ..params.clone() }
    }

    fn decode<T: DeserializeOwned>(&self, verb: Verb, key: &Key, answer: &RawObject) -> Result<T> {
        decode_object(answer.as_bytes()).map_err(|error| undecodable(verb, self.resource(), key, error))
    }

    fn query(&self, namespace: Option<&str>, labels: &Selector, fields: &FieldSelector) -> Query {
        Query { labels: labels.clone(), fields: fields.clone(), ..self.settings().query(namespace) }
    }

    pub async fn get_by_key(&self, key: &Key) -> Result<K> {
        self.decode(Verb::Get, key, &self.rest.get(self.resource(), key).await?)
    }

    /// Dynamic and metadata-only objects may lack their kind, or name another.
    fn typed(&self, body: Result<Document, DecodeError>) -> Result<Document, DecodeError> {
        let mut body = body?;
        if K::metadata_api() || !body.has_kind() {
            body.set_kind(self.resource().api())?;
        }
        Ok(body)
    }

    pub async fn replace(&self, object: &K, subresource: Option<&str>) -> Result<K> {
        let key = self.key_of(object);
        // The server treats both of these as no resourceVersion at all.
        let version =
            object.meta().resource_version.as_deref().filter(|version| !matches!(*version, "" | "0"));
        let mut stored = self.stored(&key, version).await?;
        // The server keeps its `managedFields` if an update has none.
        if object.meta().managed_fields.is_none() {
            stored = stored.map(|stored| without_managed_fields(stored.as_bytes()).into_owned().into());
        }
        let body = match stored {
            // A metadata-only update sends back the whole stored object. Without a resourceVersion, that could undo
            // somebody else's change.
            Some(stored) if K::metadata_api() && version.is_none() => {
                let mut guarded = object.clone();
                guarded.meta_mut().resource_version =
                    Head::parse(stored.as_bytes()).ok().map(|head| head.version().to_owned());
                Document::over(stored.as_bytes(), &guarded)
            }
            Some(stored) => Document::over(stored.as_bytes(), object),
            None => Document::of(object),
        };
        let body =
            self.typed(body).map_err(|error| undecodable(Verb::Update, self.resource(), &key, error))?;
        let answer = self.rest.update(self.resource(), &key, subresource, &body, &self.post_params()).await?;
        self.decode(Verb::Update, &key, &answer)
    }

    /// The stored JSON of this version of the object. `None` if that version is past, so that the server will refuse.
    async fn stored(&self, key: &Key, version: Option<&str>) -> Result<Option<RawObject>> {
        let informer = &self.shared.informer;
        let cached = informer.store.get(key).filter(|_| informer.representation == Representation::Whole);
        if let Some((cached, version)) = cached.zip(version) {
            if cached.version() == version {
                return Ok(Some(cached.with_json(<[u8]>::to_vec).into()));
            }
            let superseded =
                version_number(version).is_some_and(|ours| version_number(cached.version()) > Some(ours));
            // A cache that is not watching may be ahead of a server that was restored.
            if superseded && informer.readiness().is_ok() {
                return Ok(None);
            }
        }
        let live = self.rest.get(self.resource(), key).await?;
        let current = Head::parse(live.as_bytes())
            .is_ok_and(|head| version.is_none_or(|version| version == head.version()));
        Ok(current.then_some(live))
    }

    pub async fn patch_by_key<T: DeserializeOwned>(
        &self,
        key: &Key,
        subresource: Option<&str>,
        patch: &Patch,
        params: &PatchParams,
    ) -> Result<T> {
        let mut params = params.clone();
        params.dry_run |= self.options.dry_run;
        params.field_manager = params.field_manager.or_else(|| self.options.field_manager.clone());
        let answer = self.rest.patch(self.resource(), key, subresource, patch, &params).await?;
        self.decode(Verb::Patch, key, &answer)
    }

    pub async fn delete_by_key(&self, key: &Key, params: &DeleteParams) -> Result<()> {
        self.rest.delete(self.resource(), key, &self.delete_params(params)).await.map(drop)
    }

    pub async fn delete_in(
        &self,
        namespace: Option<&str>,
        selection: &ListOptions,
        params: &DeleteParams,
    ) -> Result<()> {
        let (selection, params) = (list_params(selection), self.delete_params(params));
        self.rest.delete_collection(self.resource(), namespace, &selection, &params).await.map(drop)
    }

    pub async fn list_in(&self, namespace: Option<&str>, options: &ListOptions) -> Result<ObjectList<K>> {
        let query = self.query(namespace, &options.labels, &options.fields);
        let add = |items: &mut Vec<Result<K>>, head: &Head<'_>, json: &[u8]| {
            items.push(
                decode_object(json)
                    .map_err(|error| undecodable(Verb::List, self.resource(), &head.key(), error)),
            );
        };
        let (items, metadata) = if options.limit.is_some() || options.continue_token.is_some() {
            let mut items = Vec::new();
            let page = query.page(&self.rest, list_params(options), |head, json| add(&mut items, head, json));
            let metadata = page.await?;
            (items, metadata)
        } else {
            let (items, version) = query.pages(&self.rest, self.settings().page_size, Vec::new, add).await?;
            (items, ListMeta { resource_version: Some(version), ..ListMeta::default() })
        };
        let api = self.resource().api();
        let types = TypeMeta { api_version: api.api_version.clone(), kind: format!("{}List", api.kind) };
        Ok(ObjectList { types, metadata, items: items.into_iter().collect::<Result<_>>()? })
    }

    pub async fn watch_in(&self, namespace: Option<&str>, options: &WatchOptions) -> Result<WatchStream<K>> {
        let lifetime = options.timeout.unwrap_or(self.shared.informer.context.options.timeouts.brief_watch());
        let query = self.query(namespace, &options.labels, &options.fields);
        // With an older etcd, the server refuses a watch that has no resourceVersion. A list works on every server.
        let (present, version) = match &options.resource_version {
            Some(version) => (Vec::new(), version.clone()),
            None => {
                let add = |present: &mut Vec<_>, head: &Head<'_>, json: &[u8]| {
                    present.push(decode_event(self.resource(), EventType::Added, head, json))
                };
                query.pages(&self.rest, self.settings().page_size, Vec::new, add).await?
            }
        };
        let watch = query.watch(&self.rest, &version, lifetime).await?;
        let events = stream::unfold(Some((watch, self.resource().clone())), async |state| {
            let (mut watch, resource) = state?;
            match watch.next(|kind, head, json| decode_event(&resource, kind, head, json)).await {
                Ok(event) => Some((event?, Some((watch, resource)))),
                Err(error) => Some((Err(error), None)),
            }
        });
        Ok(stream::iter(present).chain(events).boxed())
    }
}

fn decode_event<K: Object>(
    resource: &ResourceType,
    kind: EventType,
    head: &Head<'_>,
    json: &[u8],
) -> Result<WatchEvent<K>> {
    let event = match kind {
        EventType::Added => decode_object(json).map(WatchEvent::Added),
        EventType::Modified => decode_object(json).map(WatchEvent::Modified),
        EventType::Deleted => decode_object(json).map(WatchEvent::Deleted),
        EventType::Bookmark | EventType::Error => decode_object(json).map(WatchEvent::Bookmark),
    };
    event.map_err(|error| undecodable(Verb::Watch, resource, &head.key(), error))
}

fn list_params(options: &ListOptions) -> ListParams {
    ListParams {
        label_selector: options.labels.to_query(),
        field_selector: options.fields.to_query(),
        limit: options.limit,
        continue_token: options.continue_token.clone(),
        ..ListParams::default()
    }
}

fn undecodable(verb: Verb, resource: &ResourceType, key: &Key, error: DecodeError) -> ClientError {
    ClientError::request(verb, resource, Some(key), ErrorKind::Decode(error))
}
