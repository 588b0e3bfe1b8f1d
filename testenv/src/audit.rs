//! Reads the API server's audit log, to tell a test which requests a user has made.
//!
//! The server writes a request's entry before it ends the response, so a finished request is always in the log.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
};

use serde::Deserialize;
use serde_json::json;

use crate::{Result, error::Context};

/// The log's file name, inside the environment's folder.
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
    /// The response's HTTP status.
    pub code: u16,
    /// Whether the request was refused because the user lacked a permission, and not by a quota, a policy or a webhook.
    pub lacked_permission: bool,
}

impl AuditedRequest {
    /// Whether the request asked for a change, whether or not it succeeded. Creating a token review or an access review
    /// does not count.
    pub fn is_write(&self) -> bool {
        matches!(self.verb.as_str(), "create" | "update" | "patch" | "delete" | "deletecollection")
            && !is_review_group(&self.group)
    }
}

/// Whether the API group holds reviews, which are created to ask a question and are never stored.
pub(crate) fn is_review_group(group: &str) -> bool {
    matches!(group, "authentication.k8s.io" | "authorization.k8s.io")
}

/// An audit policy that records metadata, and never bodies, for every user except those in `unrecorded`.
pub(crate) fn policy(unrecorded: &[&str]) -> String {
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [{ "level": "None", "users": unrecorded }, { "level": "Metadata" }],
    })
    .to_string()
}

/// The requests that have been read from the log so far.
#[derive(Default)]
pub(crate) struct AuditLog {
    path: PathBuf,
    offset: u64,
    by_user: HashMap<String, Vec<AuditedRequest>>,
    /// The audit IDs of running watches. A watch is logged when it starts and again when it ends, but counts once.
    open_watches: HashSet<String>,
}

impl AuditLog {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub(crate) fn requests_by(&mut self, user: &str) -> Result<Vec<AuditedRequest>> {
        self.read_new_lines().cannot("read the audit log")?;
        Ok(self.by_user.get(user).cloned().unwrap_or_default())
    }

    fn read_new_lines(&mut self) -> io::Result<()> {
        let mut reader = BufReader::new(File::open(&self.path)?);
        reader.seek(SeekFrom::Start(self.offset))?;
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            self.offset += line.len() as u64;
            self.record(serde_json::from_slice(&line)?);
            line.clear();
        }
        Ok(())
    }

    fn record(&mut self, event: AuditEvent) {
        if event.stage == "ResponseStarted" {
            self.open_watches.insert(event.id);
        } else if self.open_watches.remove(&event.id) {
            return;
        }
        let is_forbidden = event.annotations.get(DECISION).is_some_and(|decision| decision == "forbid");
        let lacked_permission = is_forbidden || event.response_status.lacks_secondary_permission();
        let ObjectRef { api_group: group, resource, subresource, namespace, name } = event.object_ref;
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
struct AuditEvent {
    #[serde(rename = "auditID")]
    id: String,
    #[serde(rename = "requestURI")]
    uri: String,
    stage: String,
    verb: String,
    user: UserInfo,
    object_ref: ObjectRef,
    response_status: ResponseStatus,
    annotations: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserInfo {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectRef {
    api_group: String,
    resource: String,
    subresource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseStatus {
    code: u16,
    message: String,
}

impl ResponseStatus {
    /// Some permissions are checked only after the body is read, so the log's authorization decision does not show them:
    /// those to create an object by an update, to grant a role, and to set an owner.
    fn lacks_secondary_permission(&self) -> bool {
        let causes = ["User \"", "user \"", "cannot set blockOwnerDeletion", "cannot set an ownerRef"];
        let cause = self.message.split_once(" is forbidden: ").filter(|_| self.code == 403);
        cause.is_some_and(|(_, cause)| causes.iter().any(|start| cause.starts_with(start)))
    }
}
