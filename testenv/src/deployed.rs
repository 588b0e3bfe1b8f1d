//! Applies an operator's manifests, and compares its roles with the requests in the audit log.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use k8s_openapi::api::rbac::v1::PolicyRule;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    AuditedRequest, Result, TestEnv, User,
    admin::{Admin, has_code, segment, text},
    audit::AuditLog,
    error::Context,
    wait::{DEADLINE, Pause, within},
};

const ACTION: &str = "deploy the manifests";
/// The server checks these while it handles a request with another verb, so the log does not show their use.
const UNSEEN_VERBS: [&str; 4] = ["bind", "escalate", "impersonate", "use"];

/// An operator's ServiceAccount with the roles of its manifests, from [`TestEnv::deploy`].
pub struct Deployed {
    user: User,
    grants: Vec<Grant>,
    audit: Arc<Mutex<AuditLog>>,
    log: PathBuf,
    /// How many requests the account had made before.
    earlier: usize,
}

/// One verb of a rule. It displays as `patch deployments.apps`, with its name and namespace if it has them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// RBAC's verb.
    pub verb: String,
    /// The API group. Empty for the core group.
    pub group: String,
    /// The plural name with any subresource, such as `pods/log`.
    pub resource: String,
    /// The one object that it is for.
    pub name: Option<String>,
    /// The namespace of its Role. `None` for a ClusterRole.
    pub namespace: Option<String>,
}

/// How an operator's roles fit what it has done.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoleReview {
    /// The requests that lacked a permission, oldest first.
    pub refused: Vec<AuditedRequest>,
    /// What is granted, and no request has used.
    pub unused: Vec<Grant>,
}

impl TestEnv {
    /// Applies an operator's printed manifests, and waits until their CRDs are served and their roles are in force.
    ///
    /// Namespaces that they lack are created. No pod runs: start the operator yourself, as the result's user.
    pub async fn deploy(&self, manifests: impl fmt::Display) -> Result<Deployed> {
        let yaml = manifests.to_string();
        let objects = serde_saphyr::from_multiple::<Value>(&yaml).map_err(|error| error.to_string());
        let objects = objects.cannot("read the manifests")?;
        let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
        let [account] = of_kind("ServiceAccount").collect::<Vec<_>>()[..] else {
            return Err("they must have exactly one ServiceAccount").cannot(ACTION);
        };

        let admin = self.requests()?;
        for object in &objects {
            match text(&object["kind"]) {
                "CustomResourceDefinition" => {
                    self.install_crds([serde_json::from_value(object.clone()).cannot(ACTION)?]).await?;
                }
                _ => apply(&admin, object).await?,
            }
        }
        let metadata = &account["metadata"];
        let user = self.service_account(text(&metadata["namespace"]), text(&metadata["name"])).await?;
        let mut grants = Vec::new();
        for role in of_kind("ClusterRole").chain(of_kind("Role")) {
            grants.extend(grants_of(role)?);
        }
        await_force(&admin, &user, &grants).await?;
        let earlier = self.requests_by(&user).await?.len();
        let (audit, log) = self.audit();
        Ok(Deployed { user, grants, audit, log, earlier })
    }
}

/// Each kind that an operator prints has a regular plural.
async fn apply(admin: &Admin, object: &Value) -> Result<()> {
    let version = text(&object["apiVersion"]);
    let kind = text(&object["kind"]);
    let name = text(&object["metadata"]["name"]);
    let mut path = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
    if let Some(namespace) = object["metadata"]["namespace"].as_str() {
        match admin.post("/api/v1/namespaces", &json!({"metadata": {"name": namespace}})).await {
            Err(error) if !has_code(&error, 409) => return Err(error).cannot(ACTION),
            _ => path += &format!("/namespaces/{}", segment(namespace)),
        }
    }
    path += &format!("/{}s/{}", segment(&kind.to_lowercase()), segment(name));
    admin.apply(&path, object).await.map(drop).cannot(format!("apply the {kind} {name}"))
}

fn grants_of(role: &Value) -> Result<Vec<Grant>> {
    let rules: Option<Vec<PolicyRule>> = serde_json::from_value(role["rules"].clone()).cannot(ACTION)?;
    let namespace = role["metadata"]["namespace"].as_str().map(str::to_owned);
    let mut grants = Vec::new();
    for rule in rules.into_iter().flatten() {
        let mut names: Vec<_> = rule.resource_names.into_iter().flatten().map(Some).collect();
        if names.is_empty() {
            names.push(None);
        }
        for group in rule.api_groups.iter().flatten() {
            for resource in rule.resources.iter().flatten() {
                for name in &names {
                    grants.extend(rule.verbs.iter().map(|verb| Grant {
                        verb: verb.clone(),
                        group: group.clone(),
                        resource: resource.clone(),
                        name: name.clone(),
                        namespace: namespace.clone(),
                    }));
                }
            }
        }
    }
    Ok(grants)
}

/// Asks about each grant, since a role that was there before may be in force with its old rules.
async fn await_force(admin: &Admin, user: &User, grants: &[Grant]) -> Result<()> {
    for grant in grants {
        let (resource, subresource) = grant.resource.split_once('/').unwrap_or((&grant.resource, ""));
        let review = json!({"spec": {"user": user.name(), "resourceAttributes": {
            "verb": grant.verb,
            "group": grant.group,
            "resource": resource,
            "subresource": subresource,
            "name": grant.name,
            "namespace": grant.namespace,
        }}});
        let is_allowed = async {
            let mut pause = Pause::default();
            let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            while admin.post(reviews, &review).await.cannot(ACTION)?["status"]["allowed"] != true {
                pause.wait().await;
            }
            Ok::<_, crate::Error>(())
        };
        within(DEADLINE, &format!("{} to be allowed to {grant}", user.name()), is_allowed).await??;
    }
    Ok(())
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
    /// What the log cannot show is never called unused: the `finalizers` subresource, `bind`, `escalate`, `impersonate`
    /// and `use`.
    pub fn review(&self) -> Result<RoleReview> {
        let requests =
            self.audit.lock().requests_by(&self.log, self.user.name()).cannot("read the audit log")?;
        let (refused, allowed): (Vec<_>, Vec<_>) =
            requests.into_iter().skip(self.earlier).partition(|request| request.lacked_permission);
        let is_unused = |grant: &&Grant| grant.can_be_seen() && !allowed.iter().any(|one| grant.allows(one));
        Ok(RoleReview { refused, unused: self.grants.iter().filter(is_unused).cloned().collect() })
    }
}

fn resource_of(request: &AuditedRequest) -> String {
    match &request.subresource {
        Some(subresource) => format!("{}/{subresource}", request.resource),
        None => request.resource.clone(),
    }
}

impl Grant {
    fn can_be_seen(&self) -> bool {
        !self.resource.ends_with("/finalizers") && !UNSEEN_VERBS.contains(&&*self.verb)
    }

    fn allows(&self, request: &AuditedRequest) -> bool {
        let fits = |granted: &str, asked: &str| granted == asked || granted == "*";
        // An update or an apply that creates the object needs both verbs.
        (fits(&self.verb, &request.verb) || self.verb == "create" && request.code == 201)
            && fits(&self.group, &request.group)
            && fits(&self.resource, &resource_of(request))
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

impl fmt::Debug for Deployed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deployed").field("user", &self.user).finish_non_exhaustive()
    }
}
