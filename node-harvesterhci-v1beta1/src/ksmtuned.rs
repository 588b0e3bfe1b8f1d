#![allow(clippy::duplicated_attributes, reason = "two columns have one type")]

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a node merges equal memory pages.
#[derive(CustomResource, Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "node.harvesterhci.io", version = "v1beta1", kind = "Ksmtuned", plural = "ksmtuneds")]
#[kube(shortname = "ksmtd", status = "KsmtunedStatus", derive = "Default", derive = "PartialEq")]
#[kube(doc = "The settings of kernel samepage merging (KSM) on the node of the same name.")]
#[kube(printcolumn(name = "Run", type_ = "string", json_path = ".spec.run"))]
#[kube(printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"))]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct KsmtunedSpec {
    /// Whether pages are merged.
    #[schemars(extend("default" = KsmdRun::default()))]
    pub run: KsmdRun,
    /// Where the parameters come from.
    #[schemars(extend("default" = KsmtunedMode::default()))]
    pub mode: KsmtunedMode,
    /// Merging starts when less than this percentage of the memory is free.
    #[schemars(range(min = 0, max = 100), extend("default" = KsmtunedSpec::default().thres_coef))]
    pub thres_coef: i64,
    /// 1 to merge pages of different NUMA nodes, or 0.
    #[schemars(range(max = 1))]
    pub merge_across_nodes: i64,
    /// The parameters of the customized mode.
    pub ksmtuned_parameters: KsmtunedParameters,
}

impl Default for KsmtunedSpec {
    fn default() -> Self {
        Self {
            run: KsmdRun::default(),
            mode: KsmtunedMode::default(),
            thres_coef: 20,
            merge_across_nodes: 0,
            ksmtuned_parameters: KsmtunedParameters::default(),
        }
    }
}

/// What the merging daemon should do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KsmdRun {
    /// Merge no more, and keep what is merged.
    #[default]
    Stop,
    /// Merge when memory is short.
    Run,
    /// Merge no more, and split what is merged.
    Prune,
}

/// A set of parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KsmtunedMode {
    /// Harvester's gentle preset.
    #[default]
    Standard,
    /// Harvester's eager preset.
    High,
    /// The spec's own parameters.
    Customized,
}

/// How fast memory is scanned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct KsmtunedParameters {
    /// The pause between batches, in milliseconds, before it is scaled to the node's memory.
    pub sleep_msec: i64,
    /// The pages by which a batch grows while memory is short.
    pub boost: i64,
    /// The pages by which a batch shrinks while it is not.
    pub decay: i64,
    /// The pages of the smallest batch.
    pub min_pages: i64,
    /// The pages of the largest batch.
    pub max_pages: i64,
}

/// The daemon's state, and the kernel's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(!default)]
pub struct KsmtunedStatus {
    /// What the daemon is doing.
    #[schemars(extend("default" = KsmdPhase::default()))]
    pub ksmd_phase: KsmdPhase,
    /// Merged pages in use.
    pub shared: i64,
    /// Pages that merging has saved.
    pub sharing: i64,
    /// Scanned pages that have no twin.
    pub unshared: i64,
    /// Pages that are written too often to merge.
    pub volatile: i64,
    /// Completed passes over the mergeable memory.
    pub full_scans: i64,
    /// Merged pages that have as many users as the kernel allows.
    pub stable_node_chains: i64,
    /// Further copies kept of those pages.
    pub stable_node_dups: i64,
}

/// What the merging daemon is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KsmdPhase {
    /// It does not merge.
    #[default]
    Stopped,
    /// It merges.
    Running,
    /// It has split all merged pages.
    Pruned,
}
