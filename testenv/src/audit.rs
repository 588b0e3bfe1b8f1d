//! Reads the API server's audit log.
//!
//! The server writes a request's entry before it ends the response, so a finished request is always there.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom},
    path::Path,
};

use serde::Deserialize;
use serde_json::json;

/// The log's name, inside the sandbox.
pub(crate) const LOG: &str = "audit.log";

const DECISION: &str = "authorization.k8s.io/decision";

/// A request as the API server recorded it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditedRequest {
    /// RBAC's verb: `get`, `list`, `watch`, `create`, `update`, `patch`, `delete` or `deletecollection`.
    pub verb: String,
    /// The API group. Empty for the core group.
    pub group: String,
    /// The plural name, such as `configmaps`. Empty for a path that names no resource, such as discovery.
    pub resource: String,
    /// Such as `status`.
    pub subresource: Option<String>,
    /// The namespace, unless the request was for the whole cluster.
    pub namespace: Option<String>,
    /// The object's name, unless the request was for a collection.
    pub name: Option<String>,
    /// The path and the query.
    pub uri: String,
    /// The answer's HTTP status.
    pub code: u16,
    /// Whether it was refused for want of a permission, and not by a quota, a policy or a webhook.
    pub lacked_permission: bool,
}

impl AuditedRequest {
    /// Whether the request asked for a change, whatever came of it. The create of a token or access review does not.
    pub fn is_write(&self) -> bool {
        matches!(self.verb.as_str(), "create" | "update" | "patch" | "delete" | "deletecollection")
            && !is_review_group(&self.group)
    }
}

/// Whether the API group is one of reviews, which are created to ask a question and are never stored.
pub(crate) fn is_review_group(group: &str) -> bool {
    matches!(group, "authentication.k8s.io" | "authorization.k8s.io")
}

/// Records metadata, and never bodies, for everyone but `unrecorded`.
pub(crate) fn policy(unrecorded: &[&str]) -> String {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{ "level": "None", "users": unrecorded }, { "level": "Metadata" }],
    })
    .to_string()
}

/// What has been read of the log so far.
#[derive(Default)]
pub(crate) struct AuditLog {
    offset: u64,
    by_user: HashMap<String, Vec<AuditedRequest>>,
    /// Watches are logged when they start and again when they end.
    open_watches: HashSet<String>,
}

impl AuditLog {
    pub(crate) fn requests_by(&mut self, log: &Path, user: &str) -> io::Result<Vec<AuditedRequest>> {
        let mut reader = BufReader::new(File::open(log)?);
        reader.seek(SeekFrom::Start(self.offset))?;
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.offset += line.len() as u64;
            self.record(serde_json::from_slice(&line)?);
            line.clear();
        }
        Ok(self.by_user.get(user).cloned().unwrap_or_default())
    }

    fn record(&mut self, event: Event) {
        if event.stage == "ResponseStarted" {
            self.open_watches.insert(event.id);
        } else if self.open_watches.remove(&event.id) {
            return;
        }
        let is_forbidden = event.annotations.get(DECISION).is_some_and(|decision| decision == "forbid");
        let lacked_permission = is_forbidden || event.response_status.lacks_further_permission();
        let Target { api_group: group, resource, subresource, namespace, name } = event.object_ref;
        let (verb, uri, code) = (event.verb, event.uri, event.response_status.code);
        let request = AuditedRequest {
            verb,
            group,
            resource,
            subresource,
            namespace,
            name,
            uri,
            code,
            lacked_permission,
        };
        self.by_user.entry(event.user.username).or_default().push(request);
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    #[serde(rename = "auditID")]
    id: String,
    #[serde(rename = "requestURI")]
    uri: String,
    stage: String,
    verb: String,
    user: Sender,
    object_ref: Target,
    response_status: Answer,
    annotations: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sender {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Target {
    api_group: String,
    resource: String,
    subresource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    code: u16,
    message: String,
}

impl Answer {
    /// The server asks for more once it has read the body: to create by an update, to grant a role, or to set an owner.
    fn lacks_further_permission(&self) -> bool {
        let causes = ["User \"", "user \"", "cannot set blockOwnerDeletion", "cannot set an ownerRef"];
        let cause = self.message.split_once(" is forbidden: ").filter(|_| self.code == 403);
        cause.is_some_and(|(_, cause)| causes.iter().any(|start| cause.starts_with(start)))
    }
}
