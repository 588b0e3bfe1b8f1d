//! The *record*: the annotation in which an object keeps its resource's id, or the mark of a create whose id is not known
//! yet. An annotation survives a backup and a restore, which a status does not.
//!
//! Later versions must be able to read every record that was ever stored.

use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ObjectMeta, PatchParams};
use remuda_generic::{ClientError, ControllerOf, HandlerError, Key, Patch};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Id, Token};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The key of the object that wrote the record. A copy of the object has another.
    pub object: String,
    /// That object's UID. A restored object has another.
    pub uid: String,
    /// The UID of the Namespace `kube-system` in that object's cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Id>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<Attempt>,
}

/// A create that may have been sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub token: Token,
    /// When it was last sent. Only a person's advice uses it, since the clocks of two replicas may differ.
    pub sent: Timestamp,
    /// How often it has been sent.
    pub sends: u32,
    pub recovery: SavedRecovery,
}

/// The `Recovery` that held when a create was first sent. The spec may have changed since.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum SavedRecovery {
    Name(Id),
    /// A provider refuses a known token with other parameters, so a repeat uses the first `spec`.
    Token {
        expires: Timestamp,
        spec: Option<Value>,
    },
    Tag,
    Manual,
}

impl Record {
    /// The same object's record with this id, and with no attempt.
    pub fn with_id(&self, id: Option<Id>) -> Self {
        Self { id, attempt: None, ..self.clone() }
    }

    /// The id of the resource that the object has, or may be about to have.
    pub fn claimed_id(&self) -> Option<&Id> {
        match &self.attempt {
            Some(Attempt { recovery: SavedRecovery::Name(id), .. }) => Some(id),
            _ => self.id.as_ref(),
        }
    }

    fn text(&self) -> String {
        // A record has only string keys, so serializing it cannot fail.
        serde_json::to_string(self).unwrap_or_default()
    }
}

pub(crate) fn parse(annotation: &str, meta: &ObjectMeta) -> Option<serde_json::Result<Record>> {
    Some(serde_json::from_str(meta.annotations.as_ref()?.get(annotation)?))
}

/// What must still hold for a record to be saved.
pub(crate) enum Guard<'a> {
    /// The object has this resourceVersion.
    Version(&'a str),
    /// The object has this record.
    Record(&'a Record),
    /// The object is the same one. No edit of it gets in the way.
    Uid,
}

/// Saves the records of one handler.
pub(crate) struct Records {
    pub annotation: String,
    pub objects: ControllerOf<DynamicObject>,
}

impl Records {
    pub fn read(&self, meta: &ObjectMeta) -> Result<Option<Record>, HandlerError> {
        parse(&self.annotation, meta).transpose().map_err(|error| {
            let message = format!(
                "the annotation {} is damaged at column {}; put back its earlier value, as from a backup",
                self.annotation,
                error.column()
            );
            HandlerError::terminal(message).with_reason("RecordDamaged")
        })
    }

    /// Returns the object's new resourceVersion.
    pub async fn save(&self, key: &Key, record: &Record, guard: Guard<'_>) -> Result<String, ClientError> {
        let merge = |field: &str, value: &str| {
            Patch::Merge(
                json!({"metadata": {field: value, "annotations": {&self.annotation: record.text()}}}),
            )
        };
        let patch = match guard {
            Guard::Version(version) => merge("resourceVersion", version),
            Guard::Uid => merge("uid", &record.uid),
            Guard::Record(old) => {
                let path = format!("/metadata/annotations/{}", self.annotation.replace('/', "~1"));
                let operations = json!([
                    {"op": "test", "path": path, "value": old.text()},
                    {"op": "replace", "path": path, "value": record.text()},
                ]);
                // A handler's name is validated, so the path is too.
                Patch::Json(serde_json::from_value(operations).unwrap_or_default())
            }
        };
        let namespace = key.namespace().unwrap_or_default();
        let saved = self.objects.patch(namespace, key.name(), &patch, &PatchParams::default()).await?;
        Ok(saved.metadata.resource_version.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_stays_the_same() {
        let attempt = |recovery| {
            format!(
                r#""attempt":{{"token":"t","sent":"2030-01-01T00:00:00Z","sends":1,"recovery":{recovery}}}"#
            )
        };
        let token = r#"{"token":{"expires":"2030-01-02T00:00:00Z","spec":{"size":1}}}"#;
        let attempts = [r#"{"name":"db"}"#, token, r#""tag""#, r#""manual""#].map(attempt);
        for rest in attempts.into_iter().chain([r#""id":"db-1""#.to_owned()]) {
            let text = format!(r#"{{"object":"shop/db","uid":"u","home":"h",{rest}}}"#);
            assert_eq!(serde_json::from_str::<Record>(&text).unwrap().text(), text);
        }
    }
}
