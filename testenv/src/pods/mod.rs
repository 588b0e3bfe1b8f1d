//! Stands in for the kubelet: sets the status of Pods as a test asks, and sends requests for their logs and commands to
//! the test. No container runs.
//!
//! Each write is conditional on the resource version that was read, so a Pod that has finished is never revived.

mod status;

use std::{fmt, sync::Arc};

use serde_json::{Value, json};
pub use status::PodState;
#[cfg(feature = "explore")]
pub(crate) use status::{MISSING_IMAGE, has_missing_image};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    admin::{Admin, collection, items, meta, object_path, percent_encode},
    credentials::Kubeconfig,
    error::Context,
    kubelet::{Answer, ContainerRequest, ExecAnswer, Kubelet, Responder, ResponderGuard},
    rule::{is_outdated, repeat},
    support::debug_with,
    wait::{DEADLINE, within},
};

/// The Node to which a Pod is bound if it has none and needs a kubelet.
const NODE: &str = "remuda-testenv";

/// A selection of Pods, including future ones, from [`TestEnv::pods`](crate::TestEnv::pods).
#[derive(Clone)]
#[must_use]
pub struct Pods {
    admin: Kubeconfig,
    kubelet: Arc<OnceCell<Kubelet>>,
    namespace: Option<String>,
    selectors: Vec<String>,
    name: Option<String>,
}

/// A background task that keeps Pods in a state, or answers for them. It ends when it is dropped, or with the runtime that made it.
#[must_use = "the rule ends when it is dropped"]
pub struct PodRule {
    _task: AbortOnDropHandle<()>,
    _responder: Option<ResponderGuard>,
}

debug_with!(PodRule, _task);

/// What is done to each selected Pod.
#[derive(Clone, Copy)]
enum Treatment {
    State(PodState),
    /// The Pod gets [its healthy state](PodState::healthy).
    Healthy,
    /// The Pod's Node is one that the kubelet serves.
    Served,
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
    pub(crate) fn new(admin: Kubeconfig, kubelet: Arc<OnceCell<Kubelet>>, namespace: Option<&str>) -> Self {
        Self { admin, kubelet, namespace: namespace.map(String::from), selectors: Vec::new(), name: None }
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
                let sweep = self.sweep(&admin, Treatment::State(state)).await?;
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
        self.start_rule(Treatment::State(state), None).await
    }

    /// Keeps the Pods healthy: a Pod whose `restartPolicy` is `Always` becomes ready, and any other, such as a Job's,
    /// succeeds.
    pub async fn keep_healthy(&self) -> Result<PodRule> {
        self.start_rule(Treatment::Healthy, None).await
    }

    /// Answers each request for the log of one of these Pods with what `log` returns, until the rule is dropped. The
    /// answer heeds `tailLines`, and ends at once even if the client follows the log.
    ///
    /// The rule binds each Pod that has no Node. If several rules cover a Pod, the newest answers.
    pub async fn answer_logs(
        &self,
        log: impl Fn(&ContainerRequest) -> String + Send + Sync + 'static,
    ) -> Result<PodRule> {
        self.answer(Answer::Logs(Box::new(log))).await
    }

    /// Like [`answer_logs`](Self::answer_logs), for each command that a client runs in one of these Pods.
    pub async fn answer_exec(
        &self,
        run: impl Fn(&ContainerRequest) -> ExecAnswer + Send + Sync + 'static,
    ) -> Result<PodRule> {
        self.answer(Answer::Exec(Box::new(run))).await
    }

    async fn answer(&self, answer: Answer) -> Result<PodRule> {
        let kubelet = self.kubelet.get_or_try_init(async || Kubelet::start(self.admin.clone())).await?;
        let responder = kubelet.add(Responder { list: self.path(), name: self.name.clone(), answer });
        self.start_rule(Treatment::Served, Some(responder)).await
    }

    async fn start_rule(&self, treatment: Treatment, responder: Option<ResponderGuard>) -> Result<PodRule> {
        let (pods, admin) = (self.clone(), Admin::new(&self.admin)?);
        // The first sweep happens here, so that the caller gets the error for a bad selector.
        while self.sweep(&admin, treatment).await?.conflicted {}
        let task = repeat(move || {
            let (pods, admin) = (pods.clone(), admin.clone());
            async move {
                match pods.sweep(&admin, treatment).await? {
                    Sweep { conflicted: true, .. } => Ok(()),
                    Sweep { version, .. } => pods.await_change(&admin, &version).await,
                }
            }
        });
        Ok(PodRule { _task: task, _responder: responder })
    }

    async fn sweep(&self, admin: &Admin, treatment: Treatment) -> Result<Sweep> {
        let list = admin.get(&self.path()).await.cannot(format!("list {self}"))?;
        let version = meta(&list, "resourceVersion").to_owned();
        let mut sweep = Sweep { changed: Vec::new(), conflicted: false, version };
        for pod in items(&list["items"]) {
            let name = meta(pod, "name");
            if self.name.as_ref().is_some_and(|wanted| wanted != name) {
                continue;
            }
            match self.treat(admin, pod, treatment).await {
                Ok(is_changed) => sweep.changed.extend(is_changed.then(|| name.to_owned())),
                Err(error) if is_outdated(&error) => sweep.conflicted = true,
                Err(error) => return Err(error).cannot(format!("change the Pod {name}")),
            }
        }
        Ok(sweep)
    }

    /// Returns whether the Pod's state has changed. A terminating Pod is deleted for good instead.
    async fn treat(&self, admin: &Admin, pod: &Value, treatment: Treatment) -> kube::Result<bool> {
        let path = object_path(&collection("v1", Some(meta(pod, "namespace")), "pods"), meta(pod, "name"));
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            // The server gives a grace period only to a Pod that names a Node, and then waits for that Node's kubelet.
            if pod["metadata"]["deletionGracePeriodSeconds"] != 0 {
                let options =
                    json!({ "gracePeriodSeconds": 0, "preconditions": { "uid": meta(pod, "uid") } });
                admin.delete(&path, &options).await?;
            }
            return Ok(false);
        }
        let state = match treatment {
            Treatment::State(state) => state,
            Treatment::Healthy => PodState::healthy(pod),
            Treatment::Served => return self.serve(admin, &path, pod).await.map(|()| false),
        };
        let needs_update = PodState::of(pod).is_none_or(|present| !present.is_final() && present != state);
        if needs_update {
            admin.put(&format!("{path}/status"), &state.given_to(pod)).await?;
        }
        Ok(needs_update)
    }

    async fn serve(&self, admin: &Admin, path: &str, pod: &Value) -> kube::Result<()> {
        let node = pod["spec"]["nodeName"].as_str();
        if let Some(kubelet) = self.kubelet.get() {
            kubelet.serve_node(admin, node.unwrap_or(NODE)).await?;
        }
        if node.is_none() && pod["spec"]["schedulingGates"].is_null() {
            let binding = json!({ "metadata": { "name": meta(pod, "name") }, "target": { "name": NODE } });
            admin.post(&format!("{path}/binding"), &binding).await?;
        }
        Ok(())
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
