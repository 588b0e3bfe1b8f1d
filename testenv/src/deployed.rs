//! Applies an operator's manifests, and compares the roles in them with the requests that the operator then makes.

use std::{fmt, path::Path, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    AuditedRequest, Result, TestEnv, User,
    admin::{Admin, collection, has_code, items, meta, object_path, text},
    audit::AuditLog,
    error::Context,
    support::debug_with,
};

const ACTION: &str = "deploy the manifests";
/// The server checks these verbs while it handles a request with another verb, so the audit log does not show their
/// use.
const UNSEEN_VERBS: [&str; 4] = ["bind", "escalate", "impersonate", "use"];

/// An operator's ServiceAccount with the roles of its manifests, from [`TestEnv::deploy`].
pub struct Deployed {
    user: User,
    grants: Vec<Grant>,
    audit: Arc<Mutex<AuditLog>>,
    /// How many requests the ServiceAccount had made before it was deployed.
    earlier_requests: usize,
}

/// One verb of an RBAC rule. It displays as `patch deployments.apps`, followed by any name and namespace.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// RBAC's verb.
    pub verb: String,
    /// The API group. Empty for the core group.
    pub group: String,
    /// The plural name with any subresource, such as `pods/log`.
    pub resource: String,
    /// The name of the object, if the rule is limited to named objects.
    pub name: Option<String>,
    /// The namespace of its RoleBinding. `None` for a ClusterRoleBinding.
    pub namespace: Option<String>,
}

/// How well an operator's roles match the requests that it has made.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoleReview {
    /// The requests that lacked a permission, oldest first.
    pub refused: Vec<AuditedRequest>,
    /// The permissions that no request has used.
    pub unused: Vec<Grant>,
}

impl TestEnv {
    /// Applies an operator's printed manifests, and waits until their CRDs are served and their roles are in force.
    ///
    /// Missing namespaces are created. No Pod runs, so start the operator yourself, as [`Deployed::user`].
    pub async fn deploy(&self, manifests: impl fmt::Display) -> Result<Deployed> {
        let yaml = manifests.to_string();
        let objects = serde_saphyr::from_multiple::<Value>(&yaml).map_err(|error| error.to_string());
        let objects = objects.cannot("read the manifests")?;
        let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
        let [account] = of_kind("ServiceAccount").collect::<Vec<_>>()[..] else {
            return Err("they must have exactly one ServiceAccount").cannot(ACTION);
        };

        let admin = self.admin_client()?;
        for object in &objects {
            match text(&object["kind"]) {
                "CustomResourceDefinition" => {
                    self.install_crds([serde_json::from_value(object.clone()).cannot(ACTION)?]).await?;
                }
                _ => apply(&admin, object).await?,
            }
        }
        let user = self.service_account(meta(account, "namespace"), meta(account, "name")).await?;
        // The other roles are for other accounts, such as those of the users of the operator's kinds.
        let bindings = of_kind("ClusterRoleBinding").chain(of_kind("RoleBinding"));
        let bindings = bindings.filter(|binding| {
            items(&binding["subjects"]).any(|one| refers_to(one, account, &binding["metadata"]["namespace"]))
        });
        let grants: Vec<_> = bindings
            .flat_map(|binding| {
                let namespace = &binding["metadata"]["namespace"];
                let role = objects.iter().find(|role| refers_to(&binding["roleRef"], role, namespace));
                role.map(|role| grants_of(role, namespace.as_str())).unwrap_or_default()
            })
            .collect();
        // Each grant is checked, because an earlier role of the same name may still be in force with its old rules.
        for grant in &grants {
            let what = format!("{} to be allowed to {grant}", user.name());
            admin.await_allowed(user.name(), grant.attributes(), &what).await?;
        }
        let earlier_requests = self.requests_by(&user).await?.len();
        Ok(Deployed { user, grants, audit: self.audit.clone(), earlier_requests })
    }
}

/// Whether a binding's subject or `roleRef` names `object`. A reference without a namespace is to `namespace`.
fn refers_to(reference: &Value, object: &Value, namespace: &Value) -> bool {
    let found = &object["metadata"]["namespace"];
    reference["kind"] == object["kind"]
        && reference["name"] == object["metadata"]["name"]
        && (found.is_null() || found == reference.get("namespace").unwrap_or(namespace))
}

/// Applies one object, after its namespace.
async fn apply(admin: &Admin, object: &Value) -> Result<()> {
    let (kind, name) = (text(&object["kind"]), meta(object, "name"));
    let namespace = object["metadata"]["namespace"].as_str();
    if let Some(namespace) = namespace
        && let Err(error) = admin.post("/api/v1/namespaces", &json!({"metadata": {"name": namespace}})).await
        && !has_code(&error, 409)
    {
        return Err(error).cannot(ACTION);
    }
    let (version, action) = (text(&object["apiVersion"]), format!("apply the {kind} {name}"));
    let served = admin.get(collection(version, None, "").trim_end_matches('/')).await.cannot(&*action)?;
    let resource =
        items(&served["resources"]).find(|one| one["kind"] == kind && !text(&one["name"]).contains('/'));
    let plural = text(&resource.ok_or("the server does not serve its kind").cannot(&*action)?["name"]);
    admin
        .apply(&object_path(&collection(version, namespace, plural), name), object)
        .await
        .map(drop)
        .cannot(action)
}

fn grants_of(role: &Value, namespace: Option<&str>) -> Vec<Grant> {
    let mut grants = Vec::new();
    for rule in items(&role["rules"]) {
        let mut names: Vec<_> = items(&rule["resourceNames"]).map(Value::as_str).collect();
        if names.is_empty() {
            names.push(None);
        }
        for group in items(&rule["apiGroups"]) {
            for resource in items(&rule["resources"]) {
                for name in &names {
                    grants.extend(items(&rule["verbs"]).map(|verb| Grant {
                        verb: text(verb).to_owned(),
                        group: text(group).to_owned(),
                        resource: text(resource).to_owned(),
                        name: name.map(str::to_owned),
                        namespace: namespace.map(str::to_owned),
                    }));
                }
            }
        }
    }
    grants
}

impl Deployed {
    /// The ServiceAccount.
    pub fn user(&self) -> &User {
        &self.user
    }

    /// The configuration of a client that acts as the ServiceAccount.
    pub fn config(&self) -> kube::Config {
        self.user.config()
    }

    /// A kubeconfig file that acts as the ServiceAccount.
    pub fn kubeconfig(&self) -> &Path {
        self.user.kubeconfig()
    }

    /// Compares the roles with the requests that the ServiceAccount has made since it was deployed.
    ///
    /// Permissions whose use the audit log cannot show are never reported as unused: the `finalizers` subresource,
    /// `bind`, `escalate`, `impersonate` and `use`.
    pub fn review(&self) -> Result<RoleReview> {
        let requests = self.audit.lock().requests_by(self.user.name())?;
        let (refused, allowed): (Vec<_>, Vec<_>) =
            requests.into_iter().skip(self.earlier_requests).partition(|request| request.lacked_permission);
        let is_unused = |grant: &&Grant| grant.is_audited() && !allowed.iter().any(|one| grant.allows(one));
        Ok(RoleReview { refused, unused: self.grants.iter().filter(is_unused).cloned().collect() })
    }
}

impl Grant {
    /// The `resourceAttributes` of an access review that asks for this permission.
    fn attributes(&self) -> Value {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        json!({
            "verb": self.verb, "group": self.group, "resource": resource, "subresource": subresource,
            "name": self.name, "namespace": self.namespace,
        })
    }

    fn is_audited(&self) -> bool {
        !self.resource.ends_with("/finalizers") && !UNSEEN_VERBS.contains(&&*self.verb)
    }

    fn allows(&self, request: &AuditedRequest) -> bool {
        let fits = |granted: &str, asked: &str| granted == asked || granted == "*";
        let subresource = request.subresource.as_ref().map(|name| format!("/{name}")).unwrap_or_default();
        // An update or an apply that creates the object needs the verb `create` too.
        (fits(&self.verb, &request.verb) || self.verb == "create" && request.code == 201)
            && fits(&self.group, &request.group)
            && fits(&self.resource, &format!("{}{subresource}", request.resource))
            && (self.name.is_none() || self.name == request.name)
            && (self.namespace.is_none() || self.namespace == request.namespace)
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (plural, subresource) =
            self.resource.split_at(self.resource.find('/').unwrap_or(self.resource.len()));
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(f, "{} {plural}{dot}{}{subresource}", self.verb, self.group)?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

impl fmt::Display for RoleReview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut refused: Vec<_> =
            self.refused.iter().map(|one| format!("{} {}", one.verb, one.uri)).collect();
        refused.sort();
        refused.dedup();
        refused.iter().try_for_each(|request| writeln!(f, "refused: {request}"))?;
        self.unused.iter().try_for_each(|grant| writeln!(f, "unused: {grant}"))
    }
}

debug_with!(Deployed, user());
