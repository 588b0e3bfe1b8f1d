//! Names of Kubernetes kinds, and the facts about particular kinds that several parts of apply need.

use std::{any::Any, fmt, str::FromStr};

use kube::{
    Resource,
    core::{ApiResource, GroupVersionKind},
};
use remuda_rest::{ResourceType, Rest};
use serde_json::Value;

use crate::json;

/// A kind as kubectl spells it in full: `Deployment.v1.apps`, and `ConfigMap.v1.` for the core group.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct KindName(pub GroupVersionKind);

/// The error for text that does not parse as a [`KindName`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a kind; write Kind.version.group, such as Deployment.v1.apps or ConfigMap.v1.")]
pub struct ParseKindError(String);

impl fmt::Display for KindName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0.kind, self.0.version, self.0.group)
    }
}

impl FromStr for KindName {
    type Err = ParseKindError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.splitn(3, '.').collect::<Vec<_>>()[..] {
            [kind, version, group] if !kind.is_empty() && !version.is_empty() => {
                Ok(Self(GroupVersionKind::gvk(group, version, kind)))
            }
            _ => Err(ParseKindError(text.to_owned())),
        }
    }
}

/// The kind of a Rust type, for any option that takes a kind.
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # use remuda_apply::{Apply, gvk_of};
/// # fn leave_replicas(apply: Apply) -> Apply {
/// apply.with_ignored_field(gvk_of::<Deployment>(), ["spec", "replicas"])
/// # }
/// ```
pub fn gvk_of<K: Resource<DynamicType = ()>>() -> GroupVersionKind {
    GroupVersionKind::gvk(&K::group(&()), &K::version(&()), &K::kind(&()))
}

/// An API group and a kind, without a version.
pub(crate) type GroupKind<'a> = (&'a str, &'a str);

pub(crate) const ADMISSION: &str = "admissionregistration.k8s.io";
pub(crate) const RBAC: &str = "rbac.authorization.k8s.io";
pub(crate) const CRD: GroupKind<'static> = ("apiextensions.k8s.io", "CustomResourceDefinition");
pub(crate) const PVC: GroupKind<'static> = ("", "PersistentVolumeClaim");
pub(crate) const CONFIG_MAP: GroupKind<'static> = ("", "ConfigMap");
pub(crate) const JOB: GroupKind<'static> = ("batch", "Job");
pub(crate) const NAMESPACE: GroupKind<'static> = ("", "Namespace");
pub(crate) const POD: GroupKind<'static> = ("", "Pod");
pub(crate) const SECRET: GroupKind<'static> = ("", "Secret");
pub(crate) const SERVICE: GroupKind<'static> = ("", "Service");
pub(crate) const SERVICE_ACCOUNT: GroupKind<'static> = ("", "ServiceAccount");
pub(crate) const STATEFUL_SET: GroupKind<'static> = ("apps", "StatefulSet");
pub(crate) const PV: GroupKind<'static> = ("", "PersistentVolume");

/// The field of a Job's spec that has the cluster delete the finished Job.
pub(crate) const JOB_TTL: &str = "ttlSecondsAfterFinished";

/// Whether the API server itself serves the group. It then stores objects through Go structs, which drop empty values
/// and rewrite quantities.
pub(crate) use remuda_rest::is_built_in_group as is_built_in;

/// Namespaces and CRDs contain other objects, so they are written first and deleted last.
pub(crate) fn contains_objects(kind: GroupKind<'_>) -> bool {
    kind == NAMESPACE || kind == CRD
}

/// Whether the kind keeps Pods running, from the template in `spec.template`.
pub(crate) fn is_workload(kind: GroupKind<'_>) -> bool {
    kind == ("", "ReplicationController")
        || matches!(kind, ("apps", "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet"))
}

/// The path to the pod template of `object`, if it has one where the built-in workloads do.
pub(crate) fn pod_template_path(object: &Value) -> Option<&'static [&'static str]> {
    let paths: [&[&str]; 2] = [&["spec", "template"], &["spec", "jobTemplate", "spec", "template"]];
    paths.into_iter().find(|path| path.iter().fold(object, |value, name| &value[name]).is_object())
}

/// Whether the kind is a webhook configuration, a policy binding or an APIService. Such an object can block every write
/// until its backend exists, including the writes that would create the backend.
pub(crate) fn intercepts_requests(kind: GroupKind<'_>) -> bool {
    kind == ("apiregistration.k8s.io", "APIService")
        || matches!(kind, (ADMISSION, "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration"))
        || matches!(kind, (ADMISSION, "MutatingAdmissionPolicyBinding" | "ValidatingAdmissionPolicyBinding"))
}

/// The sort key for the writes of one stage: Namespaces and CRDs first, webhooks and the like last.
pub(crate) fn write_rank(kind: GroupKind<'_>) -> impl Ord + Copy + use<> {
    (!contains_objects(kind), intercepts_requests(kind))
}

pub(crate) trait Kinded {
    fn group_kind(&self) -> GroupKind<'_>;
}

impl Kinded for GroupVersionKind {
    fn group_kind(&self) -> GroupKind<'_> {
        (&self.group, &self.kind)
    }
}

impl Kinded for ResourceType {
    fn group_kind(&self) -> GroupKind<'_> {
        (&self.api().group, &self.api().kind)
    }
}

/// The kind of `K`. `None` for a dynamic type such as `DynamicObject`.
pub(crate) fn of_type<K: Resource<DynamicType: 'static>>() -> Option<GroupVersionKind> {
    let typed = (&() as &dyn Any).downcast_ref::<K::DynamicType>()?;
    Some(GroupVersionKind::gvk(&K::group(typed), &K::version(typed), &K::kind(typed)))
}

/// The kind that a CRD defines, in the given version.
pub(crate) fn of_crd(crd: &Value, version: &str) -> Option<ResourceType> {
    let spec = &crd["spec"];
    let gvk = GroupVersionKind::gvk(spec["group"].as_str()?, version, spec["names"]["kind"].as_str()?);
    let api = ApiResource::from_gvk_with_plural(&gvk, spec["names"]["plural"].as_str()?);
    Some(ResourceType::new(api, spec["scope"] == "Namespaced"))
}

/// The kind in the `apiVersion` and `kind` of an object or an owner reference.
pub(crate) fn of_json(value: &Value) -> GroupKind<'_> {
    (split_api_version(json::text(&value["apiVersion"])).0, json::text(&value["kind"]))
}

pub(crate) fn set_type(object: &mut Value, gvk: &GroupVersionKind) {
    json::set(object, &[], "apiVersion", gvk.api_version());
    json::set(object, &[], "kind", &*gvk.kind);
}

/// Splits an `apiVersion` into group and version.
pub(crate) fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

/// Looks a kind up in discovery, in the given version or, if that is no longer served, in another.
pub(crate) async fn resolve_any_version(
    rest: &Rest,
    gvk: &GroupVersionKind,
) -> remuda_rest::Result<ResourceType> {
    match rest.resolve(gvk).await {
        Err(error) if error.is_not_served() => rest.resolve_kind(&gvk.group, &gvk.kind).await,
        other => other,
    }
}
