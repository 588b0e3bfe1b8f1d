//! Stands in for the kubelet: sets the status of Pods as a test asks. No container runs.
//!
//! Each write is conditional on the resource version that was read, so a Pod that has finished is never revived.

mod status;

use std::{fmt, time::Duration};

use serde_json::{Value, json};
pub use status::PodState;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    admin::{Admin, collection, has_code, items, meta, percent_encode},
    credentials::Kubeconfig,
    error::Context,
    wait::{DEADLINE, within},
};

/// How long a [`PodRule`] waits after a failed request, such as while the server restarts.
const RETRY: Duration = Duration::from_millis(250);

/// A selection of Pods, including future ones, from [`TestEnv::pods`](crate::TestEnv::pods).
#[derive(Clone)]
#[must_use]
pub struct Pods {
    admin: Kubeconfig,
    namespace: Option<String>,
    selectors: Vec<String>,
    name: Option<String>,
}

/// A background task that keeps Pods in a state. It ends when it is dropped, or with the runtime that made it.
#[derive(Debug)]
#[must_use = "the rule ends when it is dropped"]
pub struct PodRule {
    _task: AbortOnDropHandle<()>,
}

/// The result of listing the Pods once and updating them.
struct Sweep {
    changed: Vec<String>,
    /// Another client changed or deleted a Pod first, so the Pods must be listed again.
    conflicted: bool,
    /// The resource version of the list.
    version: String,
}

impl Pods {
    pub(crate) fn new(admin: Kubeconfig, namespace: Option<&str>) -> Self {
        Self { admin, namespace: namespace.map(String::from), selectors: Vec::new(), name: None }
    }

    /// Narrows the selection to the Pods that match a label selector, such as `app=web` or `job-name!=migrate`.
    pub fn labelled(&self, selector: &str) -> Self {
        let mut narrowed = self.clone();
        narrowed.selectors.push(selector.to_owned());
        narrowed
    }

    /// Narrows the selection to the Pod with this name.
    pub fn named(&self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self.clone() }
    }

    /// Waits up to 30 seconds for a Pod that has not finished and is not in `state`. Then puts all such Pods into
    /// `state`, and returns their names.
    pub async fn make(&self, state: PodState) -> Result<Vec<String>> {
        let admin = Admin::new(&self.admin)?;
        within(DEADLINE, &format!("one of {self} to make {state:?}"), async {
            let mut changed = Vec::new();
            loop {
                let sweep = self.sweep(&admin, Some(state)).await?;
                changed.extend(sweep.changed);
                match (sweep.conflicted, changed.is_empty()) {
                    (true, _) => {}
                    (false, true) => self.await_change(&admin, &sweep.version).await?,
                    (false, false) => return Ok(changed),
                }
            }
        })
        .await?
    }

    /// Keeps putting each Pod that has not finished into `state`. No two rules should cover the same Pod.
    pub async fn keep(&self, state: PodState) -> Result<PodRule> {
        self.start_rule(Some(state)).await
    }

    /// Keeps the Pods healthy: a Pod whose `restartPolicy` is `Always` becomes ready, and any other, such as a Job's,
    /// succeeds.
    pub async fn keep_healthy(&self) -> Result<PodRule> {
        self.start_rule(None).await
    }

    /// With no `state`, each Pod gets [its healthy state](PodState::healthy).
    async fn start_rule(&self, state: Option<PodState>) -> Result<PodRule> {
        let admin = Admin::new(&self.admin)?;
        // The first sweep happens here, so that the caller gets the error for a bad selector.
        self.sweep(&admin, state).await?;
        let pods = self.clone();
        let task = tokio::spawn(async move {
            loop {
                let outcome = match pods.sweep(&admin, state).await {
                    Ok(sweep) if sweep.conflicted => Ok(()),
                    Ok(sweep) => pods.await_change(&admin, &sweep.version).await,
                    Err(error) => Err(error),
                };
                if let Err(error) = outcome {
                    tracing::warn!("{error} (retrying)");
                    tokio::time::sleep(RETRY).await;
                }
            }
        });
        Ok(PodRule { _task: AbortOnDropHandle::new(task) })
    }

    async fn sweep(&self, admin: &Admin, state: Option<PodState>) -> Result<Sweep> {
        let list = admin.get(&self.path()).await.cannot(format!("list {self}"))?;
        let version = meta(&list, "resourceVersion").to_owned();
        let mut sweep = Sweep { changed: Vec::new(), conflicted: false, version };
        for pod in items(&list["items"]) {
            let name = meta(pod, "name");
            if self.name.as_ref().is_some_and(|wanted| wanted != name) {
                continue;
            }
            match update(admin, pod, state.unwrap_or_else(|| PodState::healthy(pod))).await {
                Ok(is_changed) => sweep.changed.extend(is_changed.then(|| name.to_owned())),
                Err(error) if has_code(&error, 404) || has_code(&error, 409) => sweep.conflicted = true,
                Err(error) => return Err(error).cannot(format!("change the Pod {name}")),
            }
        }
        Ok(sweep)
    }

    async fn await_change(&self, admin: &Admin, version: &str) -> Result<()> {
        let path = format!("{}&resourceVersion={}", self.path(), percent_encode(version));
        admin.await_event(&path).await.cannot(format!("watch {self}"))
    }

    fn path(&self) -> String {
        let pods = collection("v1", self.namespace.as_deref(), "pods");
        format!("{pods}?labelSelector={}", percent_encode(&self.selectors.join(",")))
    }
}

/// Puts the Pod into `state`, and returns whether that changed it. A terminating Pod is deleted for good instead.
async fn update(admin: &Admin, pod: &Value, state: PodState) -> kube::Result<bool> {
    let path = format!(
        "{}/{}",
        collection("v1", Some(meta(pod, "namespace")), "pods"),
        percent_encode(meta(pod, "name"))
    );
    if pod["metadata"]["deletionTimestamp"].is_null() {
        let needs_update = PodState::of(pod).is_none_or(|present| !present.is_final() && present != state);
        if needs_update {
            admin.put(&format!("{path}/status"), &state.given_to(pod)).await?;
        }
        return Ok(needs_update);
    }
    // The server gives a grace period only to a Pod that names a Node, and then waits for that Node's kubelet.
    if pod["metadata"]["deletionGracePeriodSeconds"] != 0 {
        let options = json!({ "gracePeriodSeconds": 0, "preconditions": { "uid": meta(pod, "uid") } });
        admin.delete(&path, &options).await?;
    }
    Ok(false)
}

impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the Pods")?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))?;
        self.name.iter().try_for_each(|name| write!(f, " named {name}"))?;
        self.selectors.iter().try_for_each(|selector| write!(f, " with {selector}"))
    }
}

impl fmt::Debug for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pods").field(&self.to_string()).finish()
    }
}
