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

/// The value of the annotation by which a person says that the object has no resource.
pub(crate) const NO_RESOURCE: &str = "none";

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
    /// When it was first sent. Only a person's advice uses it, since the clocks of two replicas may differ.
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
        #[serde(skip_serializing_if = "Option::is_none")]
        spec: Option<Value>,
    },
    Tag,
    Manual,
}

impl Attempt {
    pub fn without_spec(mut self) -> Self {
        if let SavedRecovery::Token { spec, .. } = &mut self.recovery {
            *spec = None;
        }
        self
    }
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

/// Saves the records of one handler.
pub(crate) struct Records {
    pub annotation: String,
    pub objects: ControllerOf<DynamicObject>,
}

impl Records {
    /// `empty` is the object's record with no id, which a person's `none` stands for.
    pub fn read(&self, meta: &ObjectMeta, empty: &Record) -> Result<Option<Record>, HandlerError> {
        if meta
            .annotations
            .as_ref()
            .and_then(|all| all.get(&self.annotation))
            .is_some_and(|it| it == NO_RESOURCE)
        {
            return Ok(Some(empty.clone()));
        }
        parse(&self.annotation, meta).transpose().map_err(|error| {
            let message = format!(
                "the annotation {} is damaged at column {}; remove it, and it is restored from the condition Bound",
                self.annotation,
                error.column()
            );
            HandlerError::terminal(message).with_reason("RecordDamaged")
        })
    }

    /// Returns the object's new resourceVersion. With `version`, it fails if the object has changed. Without, it fails
    /// only if the object has been deleted.
    pub async fn save(
        &self,
        key: &Key,
        record: &Record,
        version: Option<&str>,
    ) -> Result<String, ClientError> {
        let (guard, value) = version.map_or(("uid", &*record.uid), |version| ("resourceVersion", version));
        let patch = Patch::Merge(
            json!({"metadata": {guard: value, "annotations": {&self.annotation: record.text()}}}),
        );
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
