//! Parses an intercepted request to the API server: which resource and object it is for, and whether it is a watch or a
//! write. No I/O.

use http::{Method, Uri};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::{
    admin::{meta, percent_encode},
    audit::is_review_group,
};

/// Identifies an object in any API version. The namespace is empty for a cluster-scoped object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ObjectId {
    /// As kubectl names it: `deployments.apps`.
    pub resource: String,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub(super) struct RequestTarget {
    /// The name is empty for a collection.
    pub id: ObjectId,
    /// The path of the collection.
    pub collection: String,
    pub subresource: Option<String>,
    query: String,
}

impl RequestTarget {
    /// `None` for a path that names no resource, such as discovery.
    pub fn of(uri: &Uri) -> Option<Self> {
        let segments: Vec<_> = uri.path().trim_matches('/').split('/').collect();
        let (group, rest) = match &segments[..] {
            ["api", _, rest @ ..] => (None, rest),
            ["apis", group, _, rest @ ..] => (Some(group), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] => ("", rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            _ => ("", rest),
        };
        let (plural, rest) = rest.split_first()?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let resource = group.map_or_else(|| (*plural).to_owned(), |group| format!("{plural}.{group}"));
        Some(Self {
            id: ObjectId {
                resource,
                namespace: decoded(namespace),
                name: decoded(rest.first().unwrap_or(&"")),
            },
            collection: format!("/{}", segments[..segments.len() - rest.len()].join("/")),
            subresource: rest.get(1).map(|name| (*name).to_owned()),
            query: uri.query().unwrap_or_default().to_owned(),
        })
    }

    /// A query parameter as it was sent, and so percent-encoded.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn is_watch(&self) -> bool {
        matches!(self.parameter("watch"), Some("true" | "True" | "1"))
    }

    pub fn is_lease(&self) -> bool {
        self.id.resource == "leases.coordination.k8s.io"
    }

    pub fn is_event(&self) -> bool {
        matches!(self.id.resource.as_str(), "events" | "events.events.k8s.io")
    }

    /// Whether `TestEnv::explore` leaves the request out of its faults and comparisons. Events and Leases differ from run to
    /// run, and a token or access review stores nothing.
    pub fn is_ignored(&self) -> bool {
        self.is_lease()
            || self.is_event()
            || self.id.resource.split_once('.').is_some_and(|(_, group)| is_review_group(group))
    }

    /// The verb, if the request asks for a change.
    pub fn write_verb(&self, method: &Method, body: &[u8]) -> Option<&'static str> {
        let is_dry_run =
            || serde_json::from_slice::<Value>(body).is_ok_and(|options| options["dryRun"][0] == "All");
        match *method {
            _ if self.parameter("dryRun").is_some() => None,
            Method::POST => Some("create"),
            Method::PUT => Some("update"),
            Method::PATCH => Some("patch"),
            Method::DELETE if is_dry_run() => None,
            Method::DELETE if self.id.name.is_empty() => Some("deletecollection"),
            Method::DELETE => Some("delete"),
            _ => None,
        }
    }

    /// The verb, if the request is a get or a list.
    pub fn read_verb(&self, method: &Method) -> Option<&'static str> {
        (method == Method::GET && !self.is_watch()).then_some(if self.id.name.is_empty() {
            "list"
        } else {
            "get"
        })
    }

    /// The path and query of a list request that selects the same objects as this request.
    pub fn list_path(&self) -> String {
        let selector = |name| self.parameter(name).unwrap_or_default();
        let fields = match self.id.name.as_str() {
            "" => selector("fieldSelector").to_owned(),
            name => percent_encode(&format!("metadata.name={name}")),
        };
        match (selector("labelSelector"), fields.as_str()) {
            ("", "") => self.collection.clone(),
            (labels, fields) => format!("{}?labelSelector={labels}&fieldSelector={fields}", self.collection),
        }
    }

    /// The URI of the same request for one namespace, if this request is for a collection in all namespaces.
    pub fn narrowed_to(&self, namespace: &str) -> Option<Uri> {
        let is_wide = self.id.namespace.is_empty() && self.id.name.is_empty();
        let (group, plural) = self.collection.rsplit_once('/').filter(|_| is_wide)?;
        format!("{group}/namespaces/{namespace}/{plural}?{}", self.query).parse().ok()
    }
}

/// The object's name in the body of a create. A name that the server will generate ends in `*`.
pub(super) fn name_in(body: &[u8]) -> String {
    let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
    // In protobuf an envelope's field 2 is the object, whose field 1 is the metadata.
    let metadata = body.strip_prefix(b"k8s\0").and_then(|envelope| field(field(envelope, 2)?, 1));
    let read = |name: &str, number| match metadata {
        Some(metadata) => String::from_utf8_lossy(field(metadata, number).unwrap_or_default()).into_owned(),
        None => meta(&json, name).to_owned(),
    };
    Some(read("name", 1)).filter(|name| !name.is_empty()).unwrap_or_else(|| read("generateName", 2) + "*")
}

/// Finds a field among the length-delimited fields at the start of a protobuf message.
fn field(mut message: &[u8], number: u8) -> Option<&[u8]> {
    loop {
        let (tag, rest) = message.split_first().filter(|(tag, _)| *tag & 0x87 == 2)?;
        let digits = rest.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
        let length =
            rest[..digits].iter().rev().fold(0, |length, byte| length << 7 | usize::from(byte & 0x7f));
        let (value, rest) = rest[digits..].split_at_checked(length)?;
        if tag >> 3 == number {
            return Some(value);
        }
        message = rest;
    }
}
