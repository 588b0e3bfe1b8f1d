//! [`Change`], the typed admission request that a defaulter or a validator receives.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use k8s_openapi::api::authentication::v1::UserInfo;
use parking_lot::Mutex;
use remuda_rest::decode_object;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::refusal::Refusal;

/// The operation of an admission request. The API server reports a patch or an apply as a create or an update.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[allow(missing_docs)]
pub enum Operation {
    Create,
    Update,
    Delete,
    Connect,
}

/// A [`Change`] whose objects are still JSON. They are slices of the `AdmissionReview`'s body, and not copies.
#[derive(Clone)]
pub(crate) struct RawChange {
    pub operation: Operation,
    pub object: Bytes,
    pub old: Option<Bytes>,
    pub user: Bytes,
    pub dry_run: bool,
}

/// Collects the warnings of one handler call.
pub(crate) type Warnings = Arc<Mutex<Vec<String>>>;

/// A write that waits to be admitted. `Debug` shows neither object.
pub struct Change<K> {
    /// The object as it would be stored, or the object that is being deleted. With `generateName`, a defaulter sees no
    /// name.
    pub object: K,
    /// What the client is doing to the object.
    pub operation: Operation,
    /// The user who made the request.
    pub user: UserInfo,
    /// Whether nothing will be stored. The handler must then have no side effects either.
    pub dry_run: bool,
    old_json: Option<Bytes>,
    old: OnceLock<Option<K>>,
    warnings: Warnings,
}

impl<K: DeserializeOwned> Change<K> {
    /// The creation of `object`, for a test.
    pub fn create(object: K) -> Self {
        Self {
            object,
            operation: Operation::Create,
            user: UserInfo::default(),
            dry_run: false,
            old_json: None,
            old: OnceLock::new(),
            warnings: Warnings::default(),
        }
    }

    /// An update from `old` to `object`, for a test.
    pub fn update(old: K, object: K) -> Self {
        Self { operation: Operation::Update, old: Some(old).into(), ..Self::create(object) }
    }

    /// The deletion of `object`, for a test.
    pub fn delete(object: K) -> Self {
        Self { operation: Operation::Delete, ..Self::create(object) }
    }

    /// The object before an update. It is also `None` if the old object does not decode as `K`, so that such an object
    /// can be repaired.
    pub fn old(&self) -> Option<&K> {
        self.old.get_or_init(|| decode_object(self.old_json.as_ref()?).ok()).as_ref()
    }

    /// Makes a field immutable: refuses an update that changes what `read` returns. `field` is the path for the error.
    pub fn keep<T: PartialEq + ?Sized>(&self, read: impl Fn(&K) -> &T, field: &str) -> Result<(), Refusal> {
        match self.old() {
            Some(old) if read(old) != read(&self.object) => Err(Refusal::immutable(field)),
            _ => Ok(()),
        }
    }

    /// Sends the client a warning, whether or not the write is admitted.
    pub fn warn(&self, message: impl fmt::Display) {
        // The API server passes a warning on in an HTTP header, which cannot hold control characters.
        let line = message.to_string().replace(char::is_control, " ");
        self.warnings.lock().push(line);
    }

    pub(crate) fn decode(request: &RawChange, warnings: Warnings) -> Result<Self, Refusal> {
        Ok(Self {
            object: decode_object(&request.object).map_err(Refusal::undecodable)?,
            operation: request.operation,
            user: decode_object(&request.user).map_err(Refusal::internal)?,
            dry_run: request.dry_run,
            old_json: request.old.clone(),
            old: OnceLock::new(),
            warnings,
        })
    }
}

impl<K: Serialize + DeserializeOwned> Change<K> {
    pub(crate) fn encode(&self) -> Result<RawChange, Refusal> {
        Ok(RawChange {
            operation: self.operation,
            object: encode(&self.object)?,
            old: self.old().map(encode).transpose()?,
            user: encode(&self.user)?,
            dry_run: self.dry_run,
        })
    }
}

pub(super) fn encode(value: &impl Serialize) -> Result<Bytes, Refusal> {
    let mut json = Vec::with_capacity(2048);
    serde_json::to_writer(&mut json, value)?;
    Ok(json.into())
}

impl<K> fmt::Debug for Change<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change")
            .field("operation", &self.operation)
            .field("user", &self.user.username)
            .field("dry_run", &self.dry_run)
            .finish_non_exhaustive()
    }
}
