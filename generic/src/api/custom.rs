//! What the code that `remuda-gen` writes is built on.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use remuda_condition::{TimeField, Timestamp};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// A time in a custom resource, as RFC 3339 text.
///
/// It keeps the text as it is, because k8s-openapi's `Time` would drop a fraction of a second, which some CRDs need.
///
/// ```
/// use remuda_generic::custom::DateTime;
///
/// let expires = DateTime("2030-01-01T01:00:00+01:00".into());
/// assert_eq!(expires.timestamp(), "2030-01-01T00:00:00Z".parse().ok());
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct DateTime(pub String);

impl DateTime {
    /// The time, or `None` if the text is not one.
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.0.to_time()
    }
}

impl From<Timestamp> for DateTime {
    fn from(time: Timestamp) -> Self {
        Self(time.to_string())
    }
}

impl From<Time> for DateTime {
    fn from(time: Time) -> Self {
        time.0.into()
    }
}

impl fmt::Display for DateTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl TimeField for DateTime {
    fn to_time(&self) -> Option<Timestamp> {
        self.timestamp()
    }

    fn from_time(time: Timestamp) -> Self {
        time.into()
    }
}

/// For `deserialize_with`: decodes a `null` as `Some`, so that it stays distinct from a field that is absent.
pub fn keep_null<'de, T: Deserialize<'de>, D: Deserializer<'de>>(json: D) -> Result<Option<T>, D::Error> {
    T::deserialize(json).map(Some)
}

/// For `deserialize_with`: the unnamed fields of an object, without the two that [`custom_resource!`](crate::custom_resource)
/// writes.
pub fn without_type_meta<'de, D: Deserializer<'de>>(json: D) -> Result<BTreeMap<String, Value>, D::Error> {
    let mut fields = BTreeMap::<String, Value>::deserialize(json)?;
    fields.retain(|name, _| name != "apiVersion" && name != "kind");
    Ok(fields)
}

/// Makes a struct a Kubernetes kind. The struct has a field `metadata`, and derives serde's traits with
/// `#[serde(remote = "Self")]`, so that this macro can add `apiVersion` and `kind` to its JSON.
///
/// For a CRD of your own, use kube's `#[derive(CustomResource)]` instead, which also makes the CRD.
#[macro_export]
macro_rules! custom_resource {
    ($name:ident { group: $group:literal, version: $version:literal, kind: $kind:literal, plural: $plural:literal, scope: $scope:ty, }) => {
        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = concat!($group, "/", $version);
            const GROUP: &'static str = $group;
            const VERSION: &'static str = $version;
            const KIND: &'static str = $kind;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = $crate::kube::api::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
                Self::deserialize(json)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
                #[derive(serde::Serialize)]
                #[serde(rename_all = "camelCase")]
                struct WithTypeMeta<'a> {
                    api_version: &'a str,
                    kind: &'a str,
                    #[serde(flatten, serialize_with = "fields")]
                    object: &'a $name,
                }
                fn fields<S: serde::Serializer>(object: &&$name, json: S) -> Result<S::Ok, S::Error> {
                    $name::serialize(object, json)
                }
                let api_version = <Self as k8s_openapi::Resource>::API_VERSION;
                serde::Serialize::serialize(&WithTypeMeta { api_version, kind: $kind, object: self }, json)
            }
        }
    };
}

/// Declares an enum of strings that also holds a value which a newer CRD has added, and writes it back unchanged.
///
/// ```
/// remuda_generic::string_enum!(Algorithm {
///     Rsa = "RSA",
///     Ecdsa = "ECDSA",
/// });
///
/// assert_eq!(Algorithm::from("RSA"), Algorithm::Rsa);
/// assert_eq!(Algorithm::from("ML-DSA").as_str(), "ML-DSA");
/// ```
#[macro_export]
macro_rules! string_enum {
    ($name:ident { $($variant:ident = $text:literal,)+ }) => {
        /// One of the values that the CRD lists, or any other. The default is the empty string.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum $name {
            $($variant,)+
            /// A value that the CRD did not list when this code was generated.
            Unrecognized(String),
        }

        impl $name {
            /// The value as it is stored.
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $text,)+
                    Self::Unrecognized(text) => text,
                }
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                match text {
                    $($text => Self::$variant,)+
                    other => Self::Unrecognized(other.to_owned()),
                }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                "".into()
            }
        }

        impl ::core::fmt::Display for $name {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl $crate::condition::TextField for $name {
            fn as_text(&self) -> &str {
                self.as_str()
            }

            fn from_text(text: &str) -> Self {
                text.into()
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(json).map(|text| text.as_str().into())
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
                json.serialize_str(self.as_str())
            }
        }
    };
}
