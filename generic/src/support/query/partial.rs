//! Cuts an object down to its metadata, where the server has not.

use remuda_rest::{DecodeError, Representation};
use serde_json::value::RawValue;

use crate::support::{Head, MetadataOf};

const KIND: &str = "PartialObjectMetadata";

/// The object as the server would give it to a request for metadata.
pub(crate) fn metadata_only(json: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let MetadataOf::<Option<&RawValue>> { metadata } = remuda_rest::decode(json)?;
    let metadata = metadata.map_or("{}", RawValue::get);
    Ok(format!(r#"{{"kind":"{KIND}","apiVersion":"meta.k8s.io/v1","metadata":{metadata}}}"#).into_bytes())
}

/// The metadata of an object that came whole although no more was `wanted`.
pub(super) fn trimmed(
    wanted: Representation,
    head: &Head<'_>,
    json: &[u8],
) -> Result<Option<Vec<u8>>, DecodeError> {
    let is_too_much =
        wanted == Representation::Metadata && head.kind.as_ref().is_none_or(|kind| kind.0 != KIND);
    is_too_much.then(|| metadata_only(json)).transpose()
}
