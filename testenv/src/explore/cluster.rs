//! [`Cluster`], the handle through which a scenario acts. It signals the start and the end of each step to the run that
//! drives the scenario, and waits until that run lets it continue.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::{
    api::{DeleteParams, GetParams, PostParams},
    core::Request,
};
use remuda_generic::{Kind, ResourceType};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::{Outcome, interceptor::Interceptor, journal::Journal};
use crate::{admin::has_code, support::debug_with};

/// A message from the scenario to its run. The run resumes the scenario through the sender.
pub(super) enum Signal {
    Begin(String, oneshot::Sender<()>),
    End(oneshot::Sender<()>),
    Finished(Outcome),
}

/// One run's part of the cluster.
///
/// Each [`create`](Self::create), [`update`](Self::update) and [`delete`](Self::delete) is a step, which returns once
/// the operator has nothing more to do. [`step`](Self::step) turns any other action into a step.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    pub(super) journal: Arc<Journal>,
    folder: PathBuf,
    signals: mpsc::UnboundedSender<Signal>,
    /// Held during a step, so that a nested step is only a part of the outer one.
    turn: Arc<Semaphore>,
}

impl Cluster {
    pub(super) fn new(
        interceptor: &Arc<Interceptor>,
        folder: PathBuf,
        signals: mpsc::UnboundedSender<Signal>,
    ) -> Self {
        let (client, journal) = (interceptor.client(), interceptor.journal.clone());
        Self { client, journal, folder, signals, turn: Arc::new(Semaphore::new(1)) }
    }

    /// A copy for code that runs outside the scenario, whose calls therefore do not count as steps.
    pub(super) fn without_steps(&self) -> Self {
        Self { turn: Arc::new(Semaphore::new(0)), ..self.clone() }
    }

    /// The run's own namespace, which is the default of its clients and its kubeconfig.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// A folder that is empty when the run begins, and survives the operator's crashes.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// An admin client that gets no faults. The objects that it writes are compared, and are undone after the run.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// Does `action` as one step. The action should not wait for the operator, which may be down.
    pub async fn step<T>(&self, name: &str, action: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let Ok(_turn) = self.turn.try_acquire() else { return action.await };
        self.signal(|done| Signal::Begin(name.to_owned(), done)).await?;
        let outcome = action.await;
        // A scenario may continue after a step's error. If it does not, the run ends without waiting to settle.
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

    /// Reads an object, changes it and saves it. After a conflict it starts over.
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

    /// Reads an object from the server. This is not a step.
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

debug_with!(Cluster, namespace());
