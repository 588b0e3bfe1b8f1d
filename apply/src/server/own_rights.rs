//! Checks whether apply's own permissions come from a role binding. Replacing such a binding means deleting it first,
//! after which apply might not be allowed to create the new one.

use k8s_openapi::api::{
    authentication::v1::{SelfSubjectReview, UserInfo},
    authorization::v1::SelfSubjectAccessReview,
    rbac::v1::{ClusterRole, Role},
};
use kube::api::PostParams;
use remuda_rest::{Key, ResourceType, Verb};
use serde_json::{Value, json};

use super::{Server, decode};
use crate::{ObjectId, Result, json, kind::RBAC};

impl Server<'_> {
    pub async fn caller_depends_on(self, binding: &ObjectId, live: &Value) -> Result<bool> {
        let mut identity = self.review(ResourceType::of::<SelfSubjectReview>(), json!({})).await?;
        let caller: UserInfo =
            serde_json::from_value(identity["status"]["userInfo"].take()).unwrap_or_default();
        let namespace = binding.key.namespace();
        let mut subjects = json::items(&live["subjects"]).iter();
        let groups = caller.groups.as_deref().unwrap_or_default();
        // The permissions of this group are built into the server, and come from no binding.
        if groups.iter().any(|group| group == "system:masters")
            || !subjects.any(|subject| names(subject, &caller, namespace))
        {
            return Ok(false);
        }

        // If the role grants nothing about RBAC and the caller may still do everything, another binding allows that.
        let old_role = self.fetch(&role_of(live, namespace)).await;
        let grants_rbac =
            |rule: &Value| [RBAC, "*"].iter().any(|group| json::has_item(&rule["apiGroups"], group));
        let harmless = |role: Value| !json::items(&role["rules"]).iter().any(grants_rbac);
        if !old_role.is_ok_and(|role| role.is_none_or(harmless)) {
            return Ok(true);
        }
        let everything = json!({"verb": "*", "group": "*", "resource": "*", "namespace": namespace});
        let question = json!({"spec": {"resourceAttributes": everything}});
        Ok(self.review(ResourceType::of::<SelfSubjectAccessReview>(), question).await?["status"]["allowed"]
            != true)
    }

    /// Sends a self-review, which every user may create and which stores nothing.
    async fn review(self, resource: ResourceType, question: Value) -> Result<Value> {
        let params = PostParams { dry_run: true, field_manager: None };
        let answer = self.rest.create(&resource, &Key::cluster(""), &question, &params).await?;
        decode(&answer, Verb::Create, &resource)
    }
}

fn names(subject: &Value, caller: &UserInfo, default_namespace: Option<&str>) -> bool {
    let name = json::text(&subject["name"]);
    match subject["kind"].as_str() {
        Some("Group") => caller.groups.iter().flatten().any(|group| group == name),
        Some("ServiceAccount") => {
            let namespace = subject["namespace"].as_str().or(default_namespace).unwrap_or_default();
            caller.username == Some(format!("system:serviceaccount:{namespace}:{name}"))
        }
        _ => caller.username.as_deref() == Some(name),
    }
}

fn role_of(binding: &Value, namespace: Option<&str>) -> ObjectId {
    let name = json::text(&binding["roleRef"]["name"]);
    match binding["roleRef"]["kind"] == "Role" {
        true => ObjectId { resource: ResourceType::of::<Role>(), key: Key::new(namespace, name) },
        false => ObjectId { resource: ResourceType::of::<ClusterRole>(), key: Key::cluster(name) },
    }
}
