use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a node should use huge pages.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "node.harvesterhci.io", version = "v1beta1", kind = "Hugepage", shortname = "hugetlb")]
#[kube(status = "HugepageStatus", derive = "Default", derive = "PartialEq")]
#[kube(doc = "The huge page settings of the node of the same name.")]
pub struct HugepageSpec {
    /// The wanted settings of transparent huge pages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "ThpConfig")]
    pub transparent: Option<ThpConfig>,
}

/// What the node's kernel reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HugepageStatus {
    /// The settings that are in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "ThpConfig")]
    pub transparent: Option<ThpConfig>,
    /// The use of huge pages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Meminfo")]
    pub meminfo: Option<Meminfo>,
}

/// The settings of transparent huge pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[doc(alias = "THPConfig")]
pub struct ThpConfig {
    /// Where anonymous memory gets them.
    pub enabled: ThpEnabled,
    /// Where shared memory gets them.
    pub shmem_enabled: ThpShmemEnabled,
    /// What happens when none is free.
    pub defrag: ThpDefrag,
}

/// Where anonymous memory gets huge pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ThpEnabled {
    /// Everywhere.
    #[default]
    Always,
    /// Where the program asks for them.
    Madvise,
    /// Nowhere.
    Never,
}

/// Where shared memory gets huge pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ThpShmemEnabled {
    /// Everywhere.
    Always,
    /// Where a whole one fits in the file.
    WithinSize,
    /// Where the program asks for them.
    Advise,
    /// Nowhere, unless a mount says so.
    #[default]
    Never,
    /// Nowhere, whatever a mount says.
    Deny,
    /// Everywhere, whatever a mount says.
    Force,
}

/// What the kernel does when no huge page is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ThpDefrag {
    /// Compacts memory while the program waits.
    Always,
    /// Compacts memory in the background.
    #[default]
    Defer,
    /// Lets a program that asked for them wait, and otherwise compacts in the background.
    #[serde(rename = "defer+madvise")]
    DeferMadvise,
    /// Compacts only for a program that asked for them.
    Madvise,
    /// Does not compact.
    Never,
}

/// The kernel's figures on huge pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Meminfo {
    /// Anonymous memory in transparent huge pages.
    pub anon_huge_pages: i64,
    /// Shared memory in transparent huge pages.
    pub shmem_huge_pages: i64,
    /// Pages in the pool.
    pub huge_pages_total: i64,
    /// Those that are not in use.
    pub huge_pages_free: i64,
    /// Those that are promised, and not yet in use.
    pub huge_pages_rsvd: i64,
    /// Those beyond the pool's configured size.
    pub huge_pages_surp: i64,
    /// The size of one.
    pub hugepage_size: i64,
}
