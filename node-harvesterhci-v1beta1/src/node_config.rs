use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use remuda_generic::condition::{Cond, condition_shape, has_conditions};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The settings that a node should have.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "node.harvesterhci.io", version = "v1beta1", kind = "NodeConfig", namespaced)]
#[kube(shortname = "nconf", status = "NodeConfigStatus", derive = "Default", derive = "PartialEq")]
#[kube(doc = "The time and storage settings of the node of the same name.")]
#[serde(rename_all = "camelCase")]
pub struct NodeConfigSpec {
    /// Where the node gets the time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "NtpConfig")]
    pub ntp_configs: Option<NtpConfig>,
    /// What the node provides for Longhorn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "LonghornConfig")]
    pub longhorn_config: Option<LonghornConfig>,
}

/// Where a node gets the time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
#[doc(alias = "NTPConfig")]
pub struct NtpConfig {
    /// Host names or addresses, with spaces between them.
    pub ntp_servers: String,
}

/// What a node provides for Longhorn.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LonghornConfig {
    /// Prepares the node for version 2 of the data engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "bool")]
    pub enable_v2_data_engine: Option<bool>,
    /// The huge pages that are set aside for that engine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i64")]
    pub hugepages_to_allocate: Option<i64>,
}

/// What the node reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfigStatus {
    /// The state of the time settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Vec<ConfigStatus>")]
    pub ntp_conditions: Option<Vec<ConfigStatus>>,
}

has_conditions!(NodeConfigStatus { ntp_conditions: ConfigStatus });

impl NodeConfigStatus {
    /// The settings are in place.
    pub const APPLIED: Cond = Cond::new("Applied");
}

/// One condition of a node's settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigStatus {
    /// The condition's name.
    #[serde(rename = "type")]
    pub type_: String,
    /// True, False or Unknown, though any text can be stored.
    pub status: String,
    /// When the node last looked.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "Option<String>", extend("format" = "date-time"))]
    pub last_probe_time: Option<Time>,
    /// When the status last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(default, with = "Option<String>", extend("format" = "date-time"))]
    pub last_transition_time: Option<Time>,
    /// Why it has this status, for programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub reason: Option<String>,
    /// Why it has this status, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub message: Option<String>,
}

condition_shape!(ConfigStatus { type_, status, reason, message, last_transition_time });
