use std::{fmt, path::Path};

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::json;

use crate::{
    Result,
    admin::{Admin, segment},
    credentials::{Access, random_hex},
    error::Context,
    wait::{DEADLINE, Pause, within},
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// An identity on a [`TestEnv`](crate::TestEnv), with its own permissions and its own record of requests.
#[derive(Clone)]
pub struct User {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) access: Access,
    pub(crate) admin: Access,
}

impl User {
    /// The name by which the server knows this user, for role bindings and impersonation.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The configuration of a client that acts as this user.
    pub fn config(&self) -> kube::Config {
        self.access.config()
    }

    /// A new client that acts as this user, tied to the current runtime.
    pub fn client(&self) -> Result<kube::Client> {
        self.access.client()
    }

    /// A kubeconfig file that acts as this user.
    pub fn kubeconfig(&self) -> &Path {
        self.access.kubeconfig()
    }

    /// Adds permissions, and waits until they are in force. They hold in the user's namespace, or everywhere
    /// if the user has none.
    pub async fn grant(&self, rules: Vec<PolicyRule>) -> Result<()> {
        if rules.is_empty() {
            return Ok(());
        }
        let action = format!("grant permissions to {}", self.name);
        let admin = Admin::new(&self.admin)?;
        let name = format!("testenv-{}", random_hex::<8>()?);
        let (kind, path) = match &self.namespace {
            Some(namespace) => ("Role", format!("/apis/{RBAC}/v1/namespaces/{}/role", segment(namespace))),
            None => ("ClusterRole", format!("/apis/{RBAC}/v1/clusterrole")),
        };

        // One rule more, for a resource that does not exist: once it is in force, the whole role is.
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
        let review = json!({ "spec": { "user": self.name, "resourceAttributes": marker } });
        within(DEADLINE, &format!("the permissions of {} to be in force", self.name), async {
            let mut pause = Pause::default();
            let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            while admin.post(reviews, &review).await.cannot(&action)?["status"]["allowed"] != true {
                pause.wait().await;
            }
            Ok(())
        })
        .await?
    }
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("User").field("name", &self.name).finish_non_exhaustive()
    }
}
