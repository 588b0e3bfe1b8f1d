//! Names what a request does, for errors and metrics, and builds the request after checking the parts of its URL.

use http::Request;
use kube::{
    Resource,
    api::DynamicObject,
    core::{Request as Builder, request::Error as BuildError},
};

use crate::{Error, ErrorKind, Key, ResourceType, Result, Verb, refusal::advice};

#[derive(Debug, Clone)]
pub(crate) struct Action {
    pub verb: Verb,
    /// `None` for discovery.
    pub resource: Option<ResourceType>,
    pub key: Option<Key>,
    /// Set if the verb alone would mislead, as `create` does for an eviction.
    pub subresource: Option<String>,
}

impl Action {
    /// `request` gets kube's builder for the collection in `namespace`.
    pub fn build(
        verb: Verb,
        resource: &ResourceType,
        namespace: Option<&str>,
        key: Option<&Key>,
        request: impl FnOnce(Builder) -> Result<Request<Vec<u8>>, BuildError>,
    ) -> Result<(Self, Request<Vec<u8>>)> {
        let action = Self { verb, resource: Some(resource.clone()), key: key.cloned(), subresource: None };
        match builder(verb, resource, namespace).and_then(request) {
            Ok(request) => Ok((action, request)),
            Err(BuildError::Validation(why)) => Err(action.fail(ErrorKind::Invalid(why))),
            Err(other) => Err(action.fail(ErrorKind::Invalid(other.to_string()))),
        }
    }

    /// Whether the body is a Secret or a TokenReview, which the answer must not quote.
    pub fn writes_a_secret(&self) -> bool {
        let is_secret = |resource: &ResourceType| {
            resource.is_core("Secret") || resource.api().group == "authentication.k8s.io"
        };
        self.verb.is_write() && self.resource.as_ref().is_some_and(is_secret)
    }

    pub fn fail(&self, kind: ErrorKind) -> Error {
        match (&self.resource, self.key.as_ref().zip(self.subresource.as_ref())) {
            (Some(resource), Some((key, name))) => {
                Error::new(format_args!("{} {resource}/{name} {key}", self.verb), kind)
                    .with_rbac_advice(advice::grant)
            }
            (Some(resource), None) => Error::request(self.verb, resource, self.key.as_ref(), kind),
            (None, _) => Error::new("ask the API server what it serves", kind),
        }
    }
}

fn builder(verb: Verb, resource: &ResourceType, namespace: Option<&str>) -> Result<Builder, BuildError> {
    let invalid = |why: &str| Err(BuildError::Validation(why.to_owned()));
    if namespace.is_none() && resource.is_namespaced() && !matches!(verb, Verb::List | Verb::Watch) {
        return invalid("the kind is namespaced, and no namespace was given");
    }
    if namespace.is_some() && !resource.is_namespaced() {
        return invalid("the kind is cluster-scoped, but a namespace was given");
    }
    let api = resource.api();
    let group = Some(&*api.group).filter(|group| !group.is_empty());
    for segment in [namespace, group, Some(&api.version), Some(&api.plural)].into_iter().flatten() {
        valid_path_segment(segment)?;
    }
    Ok(Builder::new(DynamicObject::url_path(api, namespace)))
}

/// Refuses text that would not be exactly one segment of a URL's path.
pub(crate) fn valid_path_segment(segment: &str) -> Result<&str, BuildError> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    if segment.starts_with(|c: char| c.is_ascii_alphanumeric()) && segment.bytes().all(plain) {
        return Ok(segment);
    }
    Err(BuildError::Validation(format!("{segment:?} is not a valid namespace, API or subresource name")))
}
