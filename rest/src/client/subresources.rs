//! The methods of [`Rest`] that read or create a subresource, such as `scale`, `eviction` or `log`.

use http::Request;
use kube::{
    api::{LogParams, PostParams},
    core::{Request as Builder, request::Error as BuildError},
};

use super::Rest;
use crate::{
    BodyStream, Key, RawObject, ResourceType, Result, Verb,
    action::{Action, valid_path_segment},
    observer::WriteKind,
};

impl Rest {
    /// Reads a subresource of an object.
    pub async fn get_subresource(&self, resource: &ResourceType, key: &Key, name: &str) -> Result<RawObject> {
        let (action, request) =
            build(Verb::Get, resource, key, name, |to| to.get_subresource(name, key.name()))?;
        self.call(action, request).await
    }

    /// Posts `body` to a subresource of an object.
    pub async fn create_subresource(
        &self,
        resource: &ResourceType,
        key: &Key,
        name: &str,
        body: &RawObject,
        params: &PostParams,
    ) -> Result<RawObject> {
        let (action, request) = build(Verb::Create, resource, key, name, |to| {
            to.create_subresource(name, key.name(), params, body.as_bytes().to_vec())
        })?;
        let stores_nothing = params.dry_run || (resource.is_core("ServiceAccount") && name == "token");
        self.write(action, resource, request, WriteKind::Subresource(key), stores_nothing).await
    }

    /// Starts to read the log of one of a Pod's containers.
    pub async fn open_logs(&self, pods: &ResourceType, key: &Key, params: &LogParams) -> Result<BodyStream> {
        let (action, mut request) = build(Verb::Get, pods, key, "log", |to| to.logs(key.name(), params))?;
        // A compressor would hold back the lines of a log that is followed.
        request
            .headers_mut()
            .insert(http::header::ACCEPT_ENCODING, http::HeaderValue::from_static("identity"));
        self.open(action, request, None).await
    }
}

pub(super) fn build(
    verb: Verb,
    resource: &ResourceType,
    key: &Key,
    subresource: &str,
    request: impl FnOnce(Builder) -> Result<Request<Vec<u8>>, BuildError>,
) -> Result<(Action, Request<Vec<u8>>)> {
    let (action, request) = Action::build(verb, resource, key.namespace(), Some(key), |to| {
        valid_path_segment(subresource).and_then(|_| request(to))
    })?;
    Ok((Action { subresource: Some(subresource.to_owned()), ..action }, request))
}
