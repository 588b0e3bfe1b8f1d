//! The kinds EtcdUser and EtcdRole.

#![allow(clippy::duplicated_attributes, reason = "each printed column has a type")]

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use remuda_generic::condition::has_conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A user of etcd. Its name and password are in the Secret `<name>-etcd`.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "EtcdUser", namespaced, status = "EtcdStatus")]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].status"
))]
#[kube(printcolumn(
    name = "Synced",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Synced\")].reason"
))]
pub struct EtcdUserSpec {
    /// The EtcdRoles in this namespace that the user has.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub roles: BTreeSet<String>,
    /// Whether the user stays in etcd when this object is deleted.
    #[serde(default)]
    pub retain: bool,
}

/// A role of etcd, which gives access to the keys under one prefix.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "EtcdRole", namespaced, status = "EtcdStatus")]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].status"
))]
#[kube(printcolumn(
    name = "Synced",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Synced\")].reason"
))]
pub struct EtcdRoleSpec {
    /// The keys start with a slash, this namespace, another slash, and then this.
    pub prefix: String,
    /// What the role may do with those keys.
    pub access: Access,
}

/// What a role may do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs)]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

/// What the operator last saw.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct EtcdStatus {
    /// Ready, Synced and Bound.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

has_conditions!(EtcdStatus { conditions: Condition });
