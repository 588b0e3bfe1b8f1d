//! The requests that the environment itself sends to its API server.
//!
//! They are plain JSON, because the typed structs differ between the Kubernetes versions that users compile for.

use futures::StreamExt;
use http::{Method, Request, header::CONTENT_TYPE};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::{Result, credentials::Access, wait::DEADLINE};

/// A short-lived client: a `kube::Client` dies with the runtime that made it, so none is kept.
pub(crate) struct Admin(kube::Client);

impl Admin {
    pub(crate) fn new(access: &Access) -> Result<Self> {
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
        // The server reads this as YAML, which takes these for line breaks, or refuses them.
        let escape = |letter: char| match letter {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(letter)),
            _ => letter.to_string(),
        };
        let body: String = body.to_string().chars().map(escape).collect();
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", body.into()).await
    }

    /// Deletes an object with no grace period.
    pub(crate) async fn delete_now(&self, path: &str, uid: &str) -> kube::Result<Value> {
        let options = json!({ "gracePeriodSeconds": 0, "preconditions": { "uid": uid } });
        self.send(Method::DELETE, path, "application/json", options.to_string().into()).await
    }

    /// Watches a collection, whose `path` has a query, until the first event or for 30 seconds.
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

/// Makes text one segment of a path.
pub(crate) fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// The string in a JSON value, or the empty one.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}
