//! One method for each request. They deal in the server's JSON; the typed clients are built on them.

use http::{HeaderValue, Request, header};
use kube::{
    Resource,
    api::{DeleteParams, DynamicObject, GetParams, ListParams, Patch, PatchParams, PostParams, WatchParams},
    core::{Request as Builder, request::Error as BuildError},
};
use serde::Serialize;

use crate::{
    BodyStream, Error, ErrorKind, Key, RawObject, ResourceType, Rest, Result, Verb,
    connection::Bulky,
    observer::{Write, WriteKind},
    transport::{Action, Pending},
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
    /// Only `metadata`. A server that cannot do that, as some aggregated APIs, sends the whole object.
    Metadata,
}

impl Rest {
    /// Reads one object.
    pub async fn get(&self, resource: &ResourceType, key: &Key) -> Result<RawObject> {
        let action = Action::on(Verb::Get, resource, Some(key));
        let request =
            build(&action, resource, Place::Of(key), |to| to.get(key.name(), &GetParams::default()))?;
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
        let action = Action::on(Verb::List, resource, None);
        let request = list_request(&action, resource, namespace, params)?;
        self.call(action, request).await
    }

    /// Like [`Rest::list`], but hands the page over as it arrives.
    pub async fn open_list(
        &self,
        resource: &ResourceType,
        namespace: Option<&str>,
        params: &ListParams,
        representation: Representation,
    ) -> Result<BodyStream> {
        let action = Action::on(Verb::List, resource, None);
        let mut request = list_request(&action, resource, namespace, params)?;
        if representation == Representation::Metadata {
            request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_LIST_OR_JSON));
        }
        self.open(action, request, None).await
    }

    /// Starts a watch after `version`. Give the stream its lifetime with [`BodyStream::allow`].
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
        let action = Action::on(Verb::Watch, resource, None);
        let watch = |params: &WatchParams| -> Result<_> {
            let mut request =
                build(&action, resource, Place::Within(namespace), |to| to.watch(params, version))?;
            if representation == Representation::Metadata {
                request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_OR_JSON));
            }
            // kube's decompression stops after the first event of a compressed watch.
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            Ok(request)
        };
        let request = watch(params)?;
        let trial = watch(&params.clone().timeout(1))?;
        self.open(action, request, Some(trial)).await
    }

    /// Creates `object` in the namespace of `key`. The name in `key` only serves errors, and may be empty.
    pub async fn create(
        &self,
        resource: &ResourceType,
        key: &Key,
        object: &(impl Serialize + Sync),
        params: &PostParams,
    ) -> Result<RawObject> {
        let action = Action::on(Verb::Create, resource, Some(key));
        let request = build(&action, resource, Place::Of(key), |to| to.create(params, encode(object)?))?;
        self.write(action, resource, request, WriteKind::Object, params.dry_run).await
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
        let action = Action::on(Verb::Update, resource, Some(key));
        let request = build(&action, resource, Place::Of(key), |to| match subresource {
            None => to.replace(key.name(), params, encode(object)?),
            Some(name) => to.replace_subresource(checked(name)?, key.name(), params, encode(object)?),
        })?;
        self.write(action, resource, request, written(key, subresource), params.dry_run).await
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
        let action = Action::on(Verb::Patch, resource, Some(key));
        let request = build(&action, resource, Place::Of(key), |to| match subresource {
            None => to.patch(key.name(), params, patch),
            Some(name) => to.patch_subresource(checked(name)?, key.name(), params, patch),
        })?;
        let request = if matches!(patch, Patch::Apply(_)) { request.map(safe_as_yaml) } else { request };
        self.write(action, resource, request, written(key, subresource), params.dry_run).await
    }

    /// Deletes an object. The answer is the object or a `Status`.
    pub async fn delete(
        &self,
        resource: &ResourceType,
        key: &Key,
        params: &DeleteParams,
    ) -> Result<RawObject> {
        let action = Action::on(Verb::Delete, resource, Some(key));
        let request = build(&action, resource, Place::Of(key), |to| to.delete(key.name(), params))?;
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
        let action = Action::on(Verb::DeleteCollection, resource, None);
        let place = Key::new(namespace, "");
        let request =
            build(&action, resource, Place::Of(&place), |to| to.delete_collection(params, selection))?;
        self.write(action, resource, request, WriteKind::DeleteCollection, params.dry_run).await
    }

    fn write<'a>(
        &'a self,
        action: Action,
        resource: &'a ResourceType,
        mut request: Request<Vec<u8>>,
        kind: WriteKind<'a>,
        dry_run: bool,
    ) -> Pending<'a, RawObject> {
        Box::pin(async move {
            // kube has this parameter only for patches. Its URLs always have a query, if only an empty one.
            let has_fields = matches!(action.verb, Verb::Create | Verb::Update | Verb::Patch);
            if let Some(validation) = self.validation.as_ref().filter(|_| has_fields) {
                let uri = format!("{}&fieldValidation={}", request.uri(), validation.as_str()).parse();
                *request.uri_mut() =
                    uri.map_err(|error| action.fail(ErrorKind::Invalid(format!("{error}"))))?;
            }
            let observer = self.writes.as_ref().filter(|_| !dry_run);
            let _in_flight =
                observer.and_then(|observer| observer.writing(resource, action.key.as_ref(), kind));
            let answer = self.call(action, request).await?;
            if let Some(observer) = observer {
                observer.wrote(Write { resource, kind, answer: &answer }).await;
            }
            Ok(answer)
        })
    }

    pub(crate) async fn get_path(&self, path: &str) -> Result<RawObject> {
        let action = Action { verb: Verb::Get, resource: None, key: None };
        let request = Request::get(path).body(Vec::new());
        let request = request.map_err(|error| action.fail(ErrorKind::Invalid(error.to_string())))?;
        self.call(action, request).await
    }
}

enum Place<'a> {
    /// Where this object is.
    Of(&'a Key),
    /// One namespace, or all.
    Within(Option<&'a str>),
}

/// The server reads an apply patch as YAML, which takes some characters of a JSON string for line breaks, or refuses them.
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

fn list_request(
    action: &Action,
    resource: &ResourceType,
    namespace: Option<&str>,
    params: &ListParams,
) -> Result<Request<Vec<u8>>> {
    let mut request = build(action, resource, Place::Within(namespace), |to| to.list(params))?;
    // A list that has a second page is long.
    if params.continue_token.is_some() {
        request.extensions_mut().insert(Bulky);
    }
    Ok(request)
}

fn build(
    action: &Action,
    resource: &ResourceType,
    place: Place<'_>,
    request: impl FnOnce(Builder) -> Result<Request<Vec<u8>>, BuildError>,
) -> Result<Request<Vec<u8>>> {
    builder(resource, place).and_then(request).map_err(|error| unbuildable(action, error))
}

fn builder(resource: &ResourceType, place: Place<'_>) -> Result<Builder, BuildError> {
    let invalid = |why: &str| Err(BuildError::Validation(why.to_owned()));
    let namespace = match place {
        Place::Of(key) if resource.is_namespaced() && key.namespace().is_none() => {
            return invalid("the kind is namespaced, and no namespace was given");
        }
        Place::Of(key) => key.namespace(),
        Place::Within(namespace) => namespace,
    };
    if namespace.is_some() && !resource.is_namespaced() {
        return invalid("the kind is cluster-scoped, but a namespace was given");
    }
    let api = resource.api();
    let group = Some(&*api.group).filter(|group| !group.is_empty());
    for segment in [namespace, group, Some(&api.version), Some(&api.plural)].into_iter().flatten() {
        checked(segment)?;
    }
    Ok(Builder::new(DynamicObject::url_path(api, namespace)))
}

fn unbuildable(action: &Action, error: BuildError) -> Error {
    action.fail(ErrorKind::Invalid(match error {
        BuildError::Validation(why) => why,
        other => other.to_string(),
    }))
}

/// Refuses text that would be more, or less, than one segment of a URL path.
pub(crate) fn checked(segment: &str) -> Result<&str, BuildError> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    if segment.starts_with(|c: char| c.is_ascii_alphanumeric()) && segment.bytes().all(plain) {
        return Ok(segment);
    }
    Err(BuildError::Validation(format!("{segment:?} is not a valid namespace, API or subresource name")))
}

fn encode(object: &impl Serialize) -> Result<Vec<u8>, BuildError> {
    serde_json::to_vec(object).map_err(BuildError::SerializeBody)
}

fn written<'a>(key: &'a Key, subresource: Option<&str>) -> WriteKind<'a> {
    match subresource {
        None => WriteKind::Object,
        Some("status") => WriteKind::Status,
        Some(_) => WriteKind::Subresource(key),
    }
}
