//! Plays the kubelet's part toward Pods, as a test says. No container runs.
//!
//! Each write holds only for the version of the Pod that was read, so a Pod that has ended is never brought back.

mod status;

use std::{fmt, time::Duration};

use serde_json::Value;
pub use status::PodState;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    admin::{Admin, has_code, segment, text},
    credentials::Access,
    error::Context,
    wait::{DEADLINE, within},
};

/// How long a standing rule waits after a failure, as while the server restarts.
const RETRY: Duration = Duration::from_millis(250);

/// Some Pods, present and future, from [`TestEnv::pods`](crate::TestEnv::pods).
#[derive(Clone)]
#[must_use]
pub struct Pods {
    access: Access,
    namespace: Option<String>,
    selectors: Vec<String>,
    name: Option<String>,
}

/// A standing rule for Pods. It ends when it is dropped, or with the runtime that made it.
#[derive(Debug)]
#[must_use = "the rule ends when it is dropped"]
pub struct PodRule {
    _task: AbortOnDropHandle<()>,
}

/// One look at the Pods.
struct Sweep {
    changed: Vec<String>,
    /// Somebody else wrote a Pod first, so it has to be read again.
    conflicted: bool,
    version: String,
}

impl Pods {
    pub(crate) fn new(access: Access, namespace: Option<&str>) -> Self {
        Self { access, namespace: namespace.map(String::from), selectors: Vec::new(), name: None }
    }

    /// Only those that also match a label selector, such as `app=web` or `job-name!=migrate`.
    pub fn labelled(&self, selector: &str) -> Self {
        let mut narrowed = self.clone();
        narrowed.selectors.push(selector.to_owned());
        narrowed
    }

    /// Only the one with this name.
    pub fn named(&self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self.clone() }
    }

    /// Waits up to 30 seconds for a Pod that has not ended and is not in `state`, and puts all that are so by then
    /// into it. Returns their names.
    pub async fn make(&self, state: PodState) -> Result<Vec<String>> {
        let admin = Admin::new(&self.access)?;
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

    /// From now on, puts each Pod that has not ended into `state`. No two rules should cover one Pod.
    pub async fn keep(&self, state: PodState) -> Result<PodRule> {
        self.stand(Some(state)).await
    }

    /// From now on, all goes well: a Pod whose `restartPolicy` is `Always` becomes ready, and any other, such as a Job's,
    /// succeeds.
    pub async fn keep_healthy(&self) -> Result<PodRule> {
        self.stand(None).await
    }

    /// With no `state`, each Pod gets its healthy one.
    async fn stand(&self, state: Option<PodState>) -> Result<PodRule> {
        let admin = Admin::new(&self.access)?;
        // So that a bad selector is the caller's error.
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
        let version = text(&list["metadata"]["resourceVersion"]).to_owned();
        let mut sweep = Sweep { changed: Vec::new(), conflicted: false, version };
        for pod in list["items"].as_array().into_iter().flatten() {
            let name = text(&pod["metadata"]["name"]);
            if self.name.as_ref().is_some_and(|wanted| wanted != name) {
                continue;
            }
            match tend(admin, pod, state.unwrap_or_else(|| PodState::healthy(pod))).await {
                Ok(is_changed) => sweep.changed.extend(is_changed.then(|| name.to_owned())),
                Err(error) if has_code(&error, 404) || has_code(&error, 409) => sweep.conflicted = true,
                Err(error) => return Err(error).cannot(format!("change the Pod {name}")),
            }
        }
        Ok(sweep)
    }

    async fn await_change(&self, admin: &Admin, version: &str) -> Result<()> {
        let path = format!("{}&resourceVersion={}", self.path(), segment(version));
        admin.await_event(&path).await.cannot(format!("watch {self}"))
    }

    fn path(&self) -> String {
        let place = self.namespace.as_ref().map(|name| format!("/namespaces/{}", segment(name)));
        format!(
            "/api/v1{}/pods?labelSelector={}",
            place.unwrap_or_default(),
            segment(&self.selectors.join(","))
        )
    }
}

/// Puts the Pod into `state`, and tells whether that changed it. One that is being deleted is let go instead.
async fn tend(admin: &Admin, pod: &Value, state: PodState) -> kube::Result<bool> {
    let meta = &pod["metadata"];
    let namespace = segment(text(&meta["namespace"]));
    let path = format!("/api/v1/namespaces/{namespace}/pods/{}", segment(text(&meta["name"])));
    let present = PodState::of(pod);
    let has_ended = present.is_some_and(PodState::is_final);
    if meta["deletionTimestamp"].is_null() {
        let is_due = !has_ended && present != Some(state);
        if is_due {
            admin.put(&format!("{path}/status"), &state.given_to(pod)).await?;
        }
        return Ok(is_due);
    }
    // The server gives a grace period only to a Pod that names a Node, and then waits for that Node's word.
    if meta["deletionGracePeriodSeconds"] != 0 {
        admin.delete_now(&path, text(&meta["uid"])).await?;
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
