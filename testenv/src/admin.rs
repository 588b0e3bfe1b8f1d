//! The admin client with which the environment itself calls its API server, and helpers to read the answers.
//!
//! Requests are plain JSON, because the typed structs differ between the Kubernetes versions that users compile for.

use futures::StreamExt;
use http::{Method, Request, header::CONTENT_TYPE};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{
    Result,
    credentials::Kubeconfig,
    error::Context,
    wait::{Backoff, DEADLINE, within},
};

/// A `kube::Client` dies with the runtime that made it, so the environment makes a new `Admin` for each operation.
#[derive(Clone)]
pub(crate) struct Admin(pub(crate) kube::Client);

impl Admin {
    pub(crate) fn new(access: &Kubeconfig) -> Result<Self> {
        let mut config = access.config();
        config.read_timeout = Some(DEADLINE * 2);
        crate::credentials::client(config).map(Self)
    }

    pub(crate) async fn get(&self, path: &str) -> kube::Result<Value> {
        self.send(Method::GET, path, "application/json", Vec::new()).await
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> kube::Result<Value> {
        self.send(Method::POST, path, "application/json", body.to_string().into()).await
    }

    pub(crate) async fn put(&self, path: &str, body: &Value) -> kube::Result<Value> {
        self.send(Method::PUT, path, "application/json", body.to_string().into()).await
    }

    pub(crate) async fn apply(&self, path: &str, body: &Value) -> kube::Result<Value> {
        let path = format!("{path}?fieldManager=remuda-testenv&force=true");
        // The server reads the body as YAML, which refuses these characters or takes them for line breaks.
        let escape = |letter: char| match letter {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(letter)),
            _ => letter.to_string(),
        };
        let body: String = body.to_string().chars().map(escape).collect();
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", body.into()).await
    }

    pub(crate) async fn delete(&self, path: &str, options: &Value) -> kube::Result<Value> {
        self.send(Method::DELETE, path, "application/json", options.to_string().into()).await
    }

    /// Polls until RBAC allows `user` a request with these `resourceAttributes`. `what` names the wait in errors.
    pub(crate) async fn await_allowed(&self, user: &str, attributes: Value, what: &str) -> Result<()> {
        const REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let review = json!({ "spec": { "user": user, "resourceAttributes": attributes } });
        let (action, mut backoff) = (format!("wait for {what}"), Backoff::default());
        let poll = async {
            while self.post(REVIEWS, &review).await.cannot(&action)?["status"]["allowed"] != true {
                backoff.wait().await;
            }
            Ok(())
        };
        within(DEADLINE, what, poll).await?
    }

    /// Watches a collection until its first event, or for 30 seconds. `path` must already have a query.
    pub(crate) async fn await_event(&self, path: &str) -> kube::Result<()> {
        let path = format!("{path}&watch=true&timeoutSeconds={}", DEADLINE.as_secs());
        let request = Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?;
        let events = self.0.request_events::<Value>(request).await?;
        std::pin::pin!(events).next().await.transpose().map(drop)
    }

    async fn send(&self, method: Method, path: &str, media: &str, body: Vec<u8>) -> kube::Result<Value> {
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, media).body(body);
        self.0.request(request.map_err(kube::Error::HttpError)?).await
    }
}

/// The path of a collection, in one namespace or else in the whole cluster.
pub(crate) fn collection(api_version: &str, namespace: Option<&str>, plural: &str) -> String {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let namespace = namespace.map(|name| format!("/namespaces/{}", percent_encode(name))).unwrap_or_default();
    format!("/{root}/{api_version}{namespace}/{plural}")
}

/// The path of the object with this name in a collection.
pub(crate) fn object_path(collection: &str, name: &str) -> String {
    format!("{collection}/{}", percent_encode(name))
}

/// Percent-encodes `text`, so that it is one segment of a path or one value of a query.
pub(crate) fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The string in a JSON value, or else the empty string.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A string in an object's metadata, such as its `name`, or else the empty string.
pub(crate) fn meta<'a>(object: &'a Value, field: &str) -> &'a str {
    text(&object["metadata"][field])
}

/// The items of a JSON array. Any other value has none.
pub(crate) fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// Whether one of the object's conditions has this type and the status `True`.
pub(crate) fn has_condition(object: &Value, type_: &str) -> bool {
    items(&object["status"]["conditions"]).any(|found| found["type"] == type_ && found["status"] == "True")
}

pub(crate) fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}
