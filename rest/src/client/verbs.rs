//! The methods of [`Rest`] for each Kubernetes verb. They return the server's JSON, and the typed clients are built on
//! them.

use http::{HeaderValue, Request, header};
use kube::{
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, WatchParams},
    core::request::Error as BuildError,
};
use serde::Serialize;

use super::{Pending, Rest};
use crate::{
    BodyStream, ErrorKind, Key, RawObject, ResourceType, Result, Verb,
    action::{Action, valid_path_segment},
    is_built_in_group,
    observer::{Write, WriteKind},
    transport::LaterPage,
};

const METADATA_OR_JSON: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST_OR_JSON: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// How much of each object a list or watch carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Representation {
    /// The whole object.
    Whole,
    /// Only `metadata`. A server that cannot do that, such as some aggregated APIs, sends the whole object.
    Metadata,
}

impl Rest {
    /// Reads one object.
    pub async fn get(&self, resource: &ResourceType, key: &Key) -> Result<RawObject> {
        let (action, request) = Action::build(Verb::Get, resource, key.namespace(), Some(key), |to| {
            to.get(key.name(), &GetParams::default())
        })?;
        self.call(action, request).await
    }

    /// Reads one object, or `None` if the server says that it does not exist.
    pub async fn get_opt(&self, resource: &ResourceType, key: &Key) -> Result<Option<RawObject>> {
        match self.get(resource, key).await {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Reads one page of a list, in one namespace or all. Items of built-in kinds lack `apiVersion` and `kind`.
    pub async fn list(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
        params: &ListParams,
    ) -> Result<RawObject> {
        self.open_list(resource, namespace, params, Representation::Whole).await?.collect().await
    }

    /// Like [`Rest::list`], but streams the page as it arrives.
    pub async fn open_list(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
        params: &ListParams,
        representation: Representation,
    ) -> Result<BodyStream> {
        let (action, mut request) =
            Action::build(Verb::List, resource, namespace, None, |to| to.list(params))?;
        if params.continue_token.is_some() {
            request.extensions_mut().insert(LaterPage);
        }
        if representation == Representation::Metadata {
            request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_LIST_OR_JSON));
        }
        self.open(action, request, None).await
    }

    /// Starts a watch from the resourceVersion `version`. Set how long it may last with [`BodyStream::allow`].
    ///
    /// Behind a proxy that holds the headers until the first event, it returns after about 3 s.
    pub async fn open_watch(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
        params: &WatchParams,
        version: &str,
        representation: Representation,
    ) -> Result<BodyStream> {
        let watch = |params: &WatchParams| -> Result<_> {
            let (action, mut request) =
                Action::build(Verb::Watch, resource, namespace, None, |to| to.watch(params, version))?;
            if representation == Representation::Metadata {
                request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_OR_JSON));
            }
            // kube's decompression stops after the first event of a compressed watch.
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            Ok((action, request))
        };
        let (action, request) = watch(params)?;
        let (_, probe) = watch(&params.clone().timeout(1))?;
        self.open(action, request, Some(probe)).await
    }

    /// Creates `object` in the namespace of `key`. The name in `key` is only used in errors, and may be empty.
    pub async fn create(
        &self,
        resource: &ResourceType,
        key: &Key,
        object: &(impl Serialize + Sync),
        params: &PostParams,
    ) -> Result<RawObject> {
        let (action, request) = Action::build(Verb::Create, resource, key.namespace(), Some(key), |to| {
            to.create(params, encode(object)?)
        })?;
        let is_review = matches!(&*resource.api().group, "authentication.k8s.io" | "authorization.k8s.io");
        self.write(action, resource, request, WriteKind::Object, params.dry_run || is_review).await
    }

    /// Replaces an object, or one of its subresources.
    pub async fn update(
        &self,
        resource: &ResourceType,
        key: &Key,
        subresource: Option<&str>,
        object: &(impl Serialize + Sync),
        params: &PostParams,
    ) -> Result<RawObject> {
        let (action, request) =
            Action::build(Verb::Update, resource, key.namespace(), Some(key), |to| match subresource {
                None => to.replace(key.name(), params, encode(object)?),
                Some(name) => {
                    to.replace_subresource(valid_path_segment(name)?, key.name(), params, encode(object)?)
                }
            })?;
        self.write(action, resource, request, write_kind(resource, key, subresource), params.dry_run).await
    }

    /// Patches an object, or one of its subresources.
    pub async fn patch(
        &self,
        resource: &ResourceType,
        key: &Key,
        subresource: Option<&str>,
        patch: &Patch<impl Serialize + Sync>,
        params: &PatchParams,
    ) -> Result<RawObject> {
        let (action, request) =
            Action::build(Verb::Patch, resource, key.namespace(), Some(key), |to| match subresource {
                None => to.patch(key.name(), params, patch),
                Some(name) => to.patch_subresource(valid_path_segment(name)?, key.name(), params, patch),
            })?;
        let request = if matches!(patch, Patch::Apply(_)) { request.map(safe_as_yaml) } else { request };
        self.write(action, resource, request, write_kind(resource, key, subresource), params.dry_run).await
    }

    /// Deletes an object. The response is the object or a `Status`.
    pub async fn delete(
        &self,
        resource: &ResourceType,
        key: &Key,
        params: &DeleteParams,
    ) -> Result<RawObject> {
        let (action, request) = Action::build(Verb::Delete, resource, key.namespace(), Some(key), |to| {
            to.delete(key.name(), params)
        })?;
        self.write(action, resource, request, WriteKind::Delete(key), params.dry_run).await
    }

    /// Deletes the objects that `selection` selects in one namespace, or of a cluster-scoped kind.
    pub async fn delete_collection(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
        selection: &ListParams,
        params: &DeleteParams,
    ) -> Result<RawObject> {
        let namespace = namespace.filter(|namespace| !namespace.is_empty());
        let (action, request) = Action::build(Verb::DeleteCollection, resource, namespace, None, |to| {
            to.delete_collection(params, selection)
        })?;
        self.write(action, resource, request, WriteKind::DeleteCollection, params.dry_run).await
    }

    /// Sends a write, and tells the write observer before and after, unless the server stores nothing, as in a dry run.
    pub(super) fn write<'a>(
        &'a self,
        action: Action,
        resource: &'a ResourceType,
        mut request: Request<Vec<u8>>,
        kind: WriteKind<'a>,
        stores_nothing: bool,
    ) -> Pending<'a, RawObject> {
        Box::pin(async move {
            // kube has this parameter only for patches. Its URLs always have a query, if only an empty one.
            let has_fields = matches!(action.verb, Verb::Create | Verb::Update | Verb::Patch);
            if let Some(validation) = self.validation.as_ref().filter(|_| has_fields) {
                let uri = format!("{}&fieldValidation={}", request.uri(), validation.as_str()).parse();
                *request.uri_mut() =
                    uri.map_err(|error| action.fail(ErrorKind::Invalid(format!("{error}"))))?;
            }
            let observer = self.writes.as_ref().filter(|_| !stores_nothing && !self.connection.is_dry_run());
            let _in_flight =
                observer.and_then(|observer| observer.writing(resource, action.key.as_ref(), kind));
            let response = self.call(action, request).await?;
            if let Some(observer) = observer {
                observer.wrote(Write { resource, kind, answer: &response }).await;
            }
            Ok(response)
        })
    }

    pub(super) async fn get_path(&self, path: &str) -> Result<RawObject> {
        let action = Action { verb: Verb::Get, resource: None, key: None, subresource: None };
        let request = Request::get(path).body(Vec::new());
        let request = request.map_err(|error| action.fail(ErrorKind::Invalid(error.to_string())))?;
        self.call(action, request).await
    }
}

/// The server parses an apply patch as YAML, which refuses some characters or reads them as line breaks. This escapes
/// those.
fn safe_as_yaml(json: Vec<u8>) -> Vec<u8> {
    let mut safe = String::with_capacity(json.len());
    for letter in String::from_utf8_lossy(&json).chars() {
        match letter {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => {
                safe += &format!("\\u{:04x}", u32::from(letter));
            }
            _ => safe.push(letter),
        }
    }
    safe.into()
}

fn encode(object: &impl Serialize) -> Result<Vec<u8>, BuildError> {
    serde_json::to_vec(object).map_err(BuildError::SerializeBody)
}

fn write_kind<'a>(resource: &ResourceType, key: &'a Key, subresource: Option<&str>) -> WriteKind<'a> {
    match subresource {
        None => WriteKind::Object,
        Some("status") => WriteKind::Status,
        Some("approval" | "resize") if is_built_in_group(&resource.api().group) => WriteKind::Object,
        Some(_) => WriteKind::Subresource(key),
    }
}
