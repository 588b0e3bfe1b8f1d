//! The little that is read from each object as it arrives.

use std::{borrow::Cow, collections::BTreeMap};

use remuda_rest::{DecodeError, Key};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

/// A namespace, or the empty string, and a name. Unlike a [`Key`], it takes no allocation to make.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name<'a>(pub &'a str, pub &'a str);

impl<'a> From<&'a Key> for Name<'a> {
    fn from(key: &'a Key) -> Self {
        Self(key.namespace().unwrap_or_default(), key.name())
    }
}

/// A string that is borrowed from the JSON unless it holds an escape.
#[derive(Deserialize, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize)]
pub(crate) struct Head<'a> {
    #[serde(borrow)]
    pub kind: Option<Text<'a>>,
    #[serde(borrow, default)]
    pub metadata: Meta<'a>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub(crate) struct Meta<'a> {
    pub name: Text<'a>,
    pub namespace: Text<'a>,
    pub uid: Text<'a>,
    pub resource_version: Text<'a>,
    pub generation: Option<i64>,
    pub labels: Option<BTreeMap<Text<'a>, Text<'a>>>,
    pub owner_references: Option<Vec<Owner<'a>>>,
    pub finalizers: Option<Vec<Text<'a>>>,
    pub deletion_timestamp: Option<IgnoredAny>,
    pub deletion_grace_period_seconds: Option<i64>,
}

#[derive(Deserialize)]
pub(crate) struct Owner<'a> {
    #[serde(borrow, default)]
    pub uid: Text<'a>,
}

/// The `metadata` of an object or a list, as `M`, and nothing else of it.
#[derive(Deserialize)]
pub(crate) struct MetadataOf<M> {
    pub metadata: M,
}

impl<'a> Head<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self, DecodeError> {
        remuda_rest::decode(json)
    }

    pub fn key(&self) -> Key {
        Key::namespaced(&self.metadata.namespace.0, &self.metadata.name.0)
    }

    pub fn name(&self) -> Name<'_> {
        Name(&self.metadata.namespace.0, &self.metadata.name.0)
    }

    pub fn uid(&self) -> &str {
        &self.metadata.uid.0
    }

    pub fn version(&self) -> &str {
        &self.metadata.resource_version.0
    }

    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.metadata.labels.iter().flatten().map(|(key, value)| (&*key.0, &*value.0))
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.metadata.finalizers.iter().flatten().map(|finalizer| &*finalizer.0)
    }

    /// The object's JSON with its `kind` and `apiVersion`, which the items of a built-in list lack.
    pub fn complete<'j>(&self, json: &'j [u8], api: &kube::core::ApiResource) -> Cow<'j, [u8]> {
        match json.trim_ascii().strip_prefix(b"{").filter(|_| self.kind.is_none()) {
            None => Cow::Borrowed(json.trim_ascii()),
            Some(rest) => {
                let kind = Value::from(&*api.kind);
                let version = Value::from(&*api.api_version);
                Cow::Owned([format!(r#"{{"kind":{kind},"apiVersion":{version},"#).as_bytes(), rest].concat())
            }
        }
    }
}
