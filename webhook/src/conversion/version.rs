//! Calls the user's conversion function for one API version: decodes JSON into the Rust type, converts it, and encodes
//! the result.

use std::{fmt, panic::catch_unwind};

use kube::core::ApiResource;
use remuda_generic::{Kind, ResourceType};
use sha2::{Digest, Sha256};

use super::{body_of, partial};
use crate::json;

#[derive(Clone)]
pub(super) struct TypedVersion {
    pub resource: ResourceType,
    /// Converts an object of this version to the other version of its spoke.
    to_other: fn(String) -> Result<String, String>,
    /// Decodes an object of this version and encodes it again.
    reencode: fn(String) -> Option<String>,
}

impl TypedVersion {
    pub fn new<K: Kind, Other: Kind + TryFrom<K, Error: fmt::Display>>() -> Self {
        Self {
            resource: ResourceType::of::<K>(),
            to_other: |object| {
                let object = partial::decode::<K>(object).map_err(|error| error.to_string())?;
                let other = Other::try_from(object).map_err(|error| error.to_string())?;
                serde_json::to_string(&other).map_err(|error| error.to_string())
            },
            reencode: |object| serde_json::to_string(&partial::decode::<K>(object).ok()?).ok(),
        }
    }

    pub fn api(&self) -> &ApiResource {
        self.resource.api()
    }

    pub fn crd(&self) -> String {
        format!("{}.{}", self.api().plural, self.api().group)
    }

    /// Converts `body` with the user's function alone, without preserving or restoring fields.
    pub fn convert(&self, metadata: &str, body: &str) -> Result<String, String> {
        let object = self.object(metadata, body);
        let to_other = self.to_other;
        let converted = catch_unwind(move || to_other(object))
            .map_err(|_| "the conversion function panicked; see the webhook's standard error".to_owned())??;
        body_of(converted)
    }

    /// Drops null fields, unless that changes the decoded value, as it does in free-form JSON. A server-side apply
    /// leaves a null in place of a map or a list that it has emptied, and most Rust types refuse that.
    pub fn without_nulls(&self, body: String) -> String {
        let stripped = body.contains(":null").then(|| json::without_nulls(&body).ok()).flatten();
        let reencode = self.reencode;
        let typed = |body: &str| {
            let object = self.object("{}", body);
            let text = catch_unwind(move || reencode(object)).ok()??;
            // Digests are compared, so that the two results are not in memory at once.
            Some(Sha256::digest(json::canonical(&text).ok()?))
        };
        let means_the_same =
            |stripped: &String| typed(&body).is_none_or(|digest| typed(stripped) == Some(digest));
        stripped.filter(means_the_same).unwrap_or(body)
    }

    /// Assembles a whole object of this version.
    pub fn object(&self, metadata: &str, body: &str) -> String {
        let [api_version, kind] = [&self.api().api_version, &self.api().kind].map(|text| json::quoted(text));
        let head = [("apiVersion", &*api_version), ("kind", &*kind), ("metadata", metadata)];
        json::object(head.into_iter().chain(json::fields(body)))
    }
}
