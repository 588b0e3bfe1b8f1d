//! The condition struct of Go's wrangler library, for CRDs that a Go operator has written before.

use serde::{Deserialize, Serialize};

/// A condition as Go's wrangler stores it.
// Times and the status are text because Go lets a controller store any text in them. The doc comments of this struct
// become descriptions in users' CRDs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct GenericCondition {
    /// The condition's name.
    #[serde(rename = "type")]
    pub type_: String,
    /// True, False or Unknown.
    pub status: String,
    /// When the condition was last updated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<String>,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<String>,
    /// Why it has this status, for programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why it has this status, for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

crate::condition_shape!(GenericCondition {
    type_,
    status,
    reason,
    message,
    last_transition_time,
    last_update_time
});
