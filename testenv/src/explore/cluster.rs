//! What a scenario acts on. It tells its run where each step begins and ends, and goes on when the run says so.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::{
    api::{DeleteParams, GetParams, PostParams},
    core::Request,
};
use remuda_generic::{Kind, ResourceType};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::Outcome;
use crate::admin::has_code;

pub(super) enum Signal {
    Begin(String, oneshot::Sender<()>),
    End(oneshot::Sender<()>),
    Finished(Outcome),
}

/// One run's part of the cluster.
///
/// Each [`create`](Self::create), [`update`](Self::update) and [`delete`](Self::delete) is a step, which returns once
/// nothing more happens. [`step`](Self::step) makes one of anything else.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    folder: PathBuf,
    signals: mpsc::UnboundedSender<Signal>,
    /// Held during a step, so that a step within it is just a part of it.
    turn: Arc<Semaphore>,
}

impl Cluster {
    pub(super) fn new(client: kube::Client, folder: PathBuf, signals: mpsc::UnboundedSender<Signal>) -> Self {
        Self { client, folder, signals, turn: Arc::new(Semaphore::new(1)) }
    }

    /// The same, for code that runs outside the scenario and so takes no steps.
    pub(super) fn without_steps(&self) -> Self {
        Self { turn: Arc::new(Semaphore::new(0)), ..self.clone() }
    }

    /// The run's own namespace, which is the default of its clients and its kubeconfig.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// A folder that is empty when the run begins, and outlasts the operator's crashes.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A client that may do anything and meets no fault. What it writes is compared, and undone after the run.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Does `action` as one step. It should not wait for the operator, which may be down.
    pub async fn step<T>(&self, name: &str, action: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let Ok(_turn) = self.turn.try_acquire() else { return action.await };
        self.signal(|done| Signal::Begin(name.to_owned(), done)).await?;
        let outcome = action.await;
        // A scenario may go on after a step's error. If it does not, the run ends without settling.
        if outcome.is_ok() {
            self.signal(Signal::End).await?;
        }
        outcome
    }

    async fn signal(&self, signal: impl FnOnce(oneshot::Sender<()>) -> Signal) -> Outcome {
        let (done, resumed) = oneshot::channel();
        self.signals.send(signal(done)).map_err(|_| "the run has ended")?;
        Ok(resumed.await.map_err(|_| "the run has ended")?)
    }

    /// Creates an object, in the run's namespace unless it names another.
    pub async fn create<K: Kind>(&self, object: &K) -> Outcome {
        let meta = object.meta();
        let name = meta.name.as_ref().or(meta.generate_name.as_ref()).map_or("", String::as_str);
        let request = self.requests::<K>(meta.namespace.as_deref());
        let request = request.create(&PostParams::default(), serde_json::to_vec(object)?)?;
        self.step(&format!("create {} {name}", K::kind(&())), self.send(request)).await
    }

    /// Reads an object, changes it and saves it. After a conflict it does so again.
    pub async fn update<K: Kind>(&self, name: &str, change: impl Fn(&mut K)) -> Outcome {
        let kind = K::kind(&());
        let update = async {
            loop {
                let mut object =
                    self.get::<K>(name).await?.ok_or_else(|| format!("there is no {kind} {name}"))?;
                change(&mut object);
                let body = serde_json::to_vec(&object)?;
                let request = self.requests::<K>(None).replace(name, &PostParams::default(), body)?;
                match self.client.request_text(request).await {
                    Err(error) if has_code(&error, 409) => {}
                    saved => return Outcome::Ok(saved.map(drop)?),
                }
            }
        };
        self.step(&format!("update {kind} {name}"), update).await
    }

    /// Deletes an object, and its dependents in the background.
    pub async fn delete<K: Kind>(&self, name: &str) -> Outcome {
        let request = self.requests::<K>(None).delete(name, &DeleteParams::background())?;
        self.step(&format!("delete {} {name}", K::kind(&())), self.send(request)).await
    }

    /// Reads an object from the server. This is no step.
    pub async fn get<K: Kind>(&self, name: &str) -> Outcome<Option<K>> {
        match self.client.request_text(self.requests::<K>(None).get(name, &GetParams::default())?).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            found => Ok(Some(remuda_generic::rest::decode(found?.as_bytes())?)),
        }
    }

    async fn send(&self, request: http::Request<Vec<u8>>) -> Outcome {
        Ok(self.client.request_text(request).await.map(drop)?)
    }

    fn requests<K: Kind>(&self, namespace: Option<&str>) -> Request {
        let namespace =
            ResourceType::of::<K>().is_namespaced().then(|| namespace.unwrap_or(self.namespace()));
        Request::new(K::url_path(&(), namespace))
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("namespace", &self.namespace()).finish_non_exhaustive()
    }
}
