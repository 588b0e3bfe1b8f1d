//! Tells whether deleting a binding could take from the caller the right to create it again.

use k8s_openapi::api::{
    authentication::v1::{SelfSubjectReview, UserInfo},
    authorization::v1::SelfSubjectAccessReview,
    rbac::v1::{ClusterRole, Role},
};
use kube::api::PostParams;
use remuda_rest::{Key, ResourceType, Verb};
use serde_json::{Value, json};

use super::{Pass, child::Child, requests::decode};
use crate::{ObjectId, Result, kind::RBAC};

impl Pass<'_> {
    pub(super) async fn draws_rights_from(
        &self,
        child: &Child,
        live: &Value,
        desired: &Value,
    ) -> Result<bool> {
        let mut identity = self.review(ResourceType::of::<SelfSubjectReview>(), json!({})).await?;
        let caller: UserInfo =
            serde_json::from_value(identity["status"]["userInfo"].take()).unwrap_or_default();
        let namespace = child.id.key.namespace();
        let mut subjects = live["subjects"].as_array().into_iter().flatten();
        let groups = caller.groups.as_deref().unwrap_or_default();
        // This group's rights are built into the server.
        if groups.iter().any(|group| group == "system:masters")
            || !subjects.any(|subject| names(subject, &caller, namespace))
        {
            return Ok(false);
        }

        // The caller can do without a role that grants nothing about roles, if it may bind the new one as it is.
        let old_role = self.fetch(&role_of(live, namespace)).await;
        let grants_rbac = |rule: &Value| {
            rule["apiGroups"].as_array().into_iter().flatten().any(|group| group == RBAC || group == "*")
        };
        let harmless = |role: Value| !role["rules"].as_array().into_iter().flatten().any(grants_rbac);
        if !old_role.is_ok_and(|role| role.is_none_or(harmless)) {
            return Ok(true);
        }
        let new_role = role_of(desired, namespace);
        let bind = json!({"spec": {"resourceAttributes": {
            "verb": "bind", "group": RBAC, "resource": new_role.resource.api().plural,
            "name": new_role.key.name(), "namespace": namespace,
        }}});
        Ok(self.review(ResourceType::of::<SelfSubjectAccessReview>(), bind).await?["status"]["allowed"]
            != true)
    }

    /// Everybody may ask these questions, and nothing is stored.
    async fn review(&self, resource: ResourceType, question: Value) -> Result<Value> {
        let params = PostParams { dry_run: true, field_manager: None };
        let answer = self.apply.rest().create(&resource, &Key::cluster(""), &question, &params).await?;
        decode(&answer, Verb::Create, &resource)
    }
}

fn names(subject: &Value, caller: &UserInfo, home: Option<&str>) -> bool {
    let name = subject["name"].as_str().unwrap_or_default();
    match subject["kind"].as_str() {
        Some("Group") => caller.groups.iter().flatten().any(|group| group == name),
        Some("ServiceAccount") => {
            let namespace = subject["namespace"].as_str().or(home).unwrap_or_default();
            caller.username == Some(format!("system:serviceaccount:{namespace}:{name}"))
        }
        _ => caller.username.as_deref() == Some(name),
    }
}

fn role_of(binding: &Value, namespace: Option<&str>) -> ObjectId {
    let name = binding["roleRef"]["name"].as_str().unwrap_or_default();
    match binding["roleRef"]["kind"] == "Role" {
        true => ObjectId { resource: ResourceType::of::<Role>(), key: Key::new(namespace, name) },
        false => ObjectId { resource: ResourceType::of::<ClusterRole>(), key: Key::cluster(name) },
    }
}
