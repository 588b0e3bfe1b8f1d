//! A user of a test environment, with its credentials and its RBAC permissions.

use std::path::Path;

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::json;

use crate::{
    Result,
    admin::{Admin, collection},
    credentials::Kubeconfig,
    error::Context,
    support::{debug_with, random_hex},
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// An identity on a [`TestEnv`](crate::TestEnv), with its own permissions and its own record of requests.
#[derive(Clone)]
pub struct User {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) kubeconfig: Kubeconfig,
    pub(crate) admin: Kubeconfig,
}

impl User {
    /// The name by which the server knows this user, for role bindings and impersonation.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The configuration of a client that acts as this user.
    pub fn config(&self) -> kube::Config {
        self.kubeconfig.config()
    }

    /// A new client that acts as this user, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.kubeconfig.client()
    }

    /// A kubeconfig file that acts as this user.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig.path
    }

    /// Adds permissions, and waits until they are in force. They apply in the user's namespace, or in the whole cluster
    /// if the user has no namespace.
    pub async fn grant(&self, rules: Vec<PolicyRule>) -> Result<()> {
        if rules.is_empty() {
            return Ok(());
        }
        let action = format!("grant permissions to {}", self.name);
        let admin = Admin::new(&self.admin)?;
        let name = format!("testenv-{}", random_hex::<8>()?);
        let kind = if self.namespace.is_some() { "Role" } else { "ClusterRole" };
        let path = collection(&format!("{RBAC}/v1"), self.namespace.as_deref(), &kind.to_lowercase());

        // A marker rule for a resource that does not exist. Once the marker is in force, so is the whole role.
        let mut rules: Vec<_> = rules.iter().map(|rule| json!(rule)).collect();
        rules.push(json!({ "apiGroups": ["testenv.invalid"], "resources": [name], "verbs": ["get"] }));
        let role = json!({ "metadata": { "name": name }, "rules": rules });
        let binding = json!({
            "metadata": { "name": name },
            "roleRef": { "apiGroup": RBAC, "kind": kind, "name": name },
            "subjects": [{ "apiGroup": RBAC, "kind": "User", "name": self.name }],
        });
        admin.post(&format!("{path}s"), &role).await.cannot(&action)?;
        admin.post(&format!("{path}bindings"), &binding).await.cannot(&action)?;

        let marker = json!({ "namespace": self.namespace, "group": "testenv.invalid", "resource": name, "verb": "get" });
        admin
            .await_allowed(&self.name, marker, &format!("the permissions of {} to be in force", self.name))
            .await
    }
}

debug_with!(User, name());
