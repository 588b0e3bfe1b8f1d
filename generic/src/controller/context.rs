//! What all the controllers of one factory share, and the two traits through which features plug into them.

use kube::ResourceExt;
use parking_lot::Mutex;
use remuda_rest::{Key, ResourceType};
use std::{
    any::Any,
    ops::Deref,
    sync::{Arc, OnceLock, Weak, atomic::AtomicUsize},
};

use tokio_util::sync::CancellationToken;

use super::{KeyState, SharedController};
use crate::{
    Object, Registration,
    cache::{CacheContext, Cause, Change, RunObserver},
    support::{StartGate, Tasks, YieldQueue},
};

/// Decides which keys this process may run. Without a gate, it runs them all.
pub(crate) trait KeyGate: Send + Sync {
    fn owns(&self, key: &Key) -> bool;

    /// Called just before a run. The gate counts the key as running until the result is dropped. With `None`, the gate has
    /// taken the key over, and it does not run.
    fn admit(&self, controller: &SharedController, key: &Key) -> Option<Box<dyn Send + '_>>;

    /// Takes over a wake of a key that this process does not own. False if the controller must handle the wake.
    fn diverts_wake(&self, controller: &SharedController, key: &Key, cause: &Cause) -> bool;

    /// The same for a change of the key's object.
    fn diverts_change(&self, controller: &SharedController, change: &Change) -> bool;

    /// Sends an `enqueue` to the key's owner. `None` stands for every key.
    fn forward_enqueue(&self, controller: &SharedController, key: Option<&Key>);
}

/// Records why keys run. `controller` is [`SharedController::number`]. Both calls come under the controller's lock.
pub(crate) trait KeyObserver: Any + Send + Sync {
    /// Records a reason why the key was queued. The controller calls this for each cause that [`KeyState`] does not keep.
    fn note_cause(&self, controller: u64, key: &Key, cause: &Cause, is_own_write: bool);

    fn run_started(
        self: Arc<Self>,
        controller: u64,
        key: &Key,
        state: &KeyState,
        attempt: u32,
    ) -> Arc<dyn RunObserver>;
}

/// What the controllers of one factory share. It dereferences to the [`CacheContext`] that their informers share.
///
/// The context holds no controller strongly, so each controller can hold the context.
pub(crate) struct ControllerContext {
    pub cache: Arc<CacheContext>,
    /// The tasks that run only while this process runs handlers.
    pub workers: Tasks,
    /// How many calls of `run::in_background` have not ended.
    pub background_runs: AtomicUsize,
    /// The user's tasks that run from the factory's `start`. They are drained together with the workers.
    pub background: Tasks,
    /// Opens when the leader's tasks may start. Without a [`KeyGate`], that is when the workers start.
    pub leading: StartGate,
    /// Tells workers to take no new key.
    pub draining: CancellationToken,
    pub turns: Arc<YieldQueue>,
    pub remove_finalizers: Arc<RemoveFinalizers>,
    pub gate: OnceLock<Arc<dyn KeyGate>>,
    pub observer: OnceLock<Arc<dyn KeyObserver>>,
    /// The controllers that the factory runs but does not own: secondary ones, and the watches of uncached children.
    unowned: Mutex<Vec<Weak<SharedController>>>,
}

impl ControllerContext {
    pub fn new(cache: CacheContext) -> Self {
        Self {
            cache: Arc::new(cache),
            workers: Tasks::default(),
            background_runs: AtomicUsize::new(0),
            background: Tasks::default(),
            leading: StartGate::default(),
            draining: CancellationToken::new(),
            turns: Arc::default(),
            remove_finalizers: Arc::default(),
            gate: OnceLock::new(),
            observer: OnceLock::new(),
            unowned: Mutex::default(),
        }
    }

    pub fn add_unowned(&self, controller: &Arc<SharedController>) {
        let mut all = self.unowned.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(controller));
    }

    pub fn unowned(&self) -> impl Iterator<Item = Arc<SharedController>> + use<> {
        let all = self.unowned.lock().clone();
        all.into_iter()
            .filter_map(|controller| controller.upgrade())
            .filter(|controller| !controller.informer.is_stopped())
    }
}

impl Deref for ControllerContext {
    type Target = CacheContext;

    fn deref(&self) -> &CacheContext {
        &self.cache
    }
}

/// The finalizer names of the remove handlers. A generating handler keeps a parent's children until these are gone from the
/// parent, because the remove handlers may need the children.
#[derive(Default)]
pub(crate) struct RemoveFinalizers(Mutex<Vec<(ResourceType, Arc<[String]>)>>);

impl RemoveFinalizers {
    /// Whether the object still has the finalizer of a remove handler for any version of its kind.
    pub fn hold(&self, resource: &ResourceType, object: &impl Object) -> bool {
        let api = resource.api();
        let all = self.0.lock();
        let mut of_kind =
            all.iter().filter(|(kind, _)| kind.api().group == api.group && kind.api().kind == api.kind);
        of_kind.any(|(_, names)| object.finalizers().iter().any(|name| names.contains(name)))
    }

    /// Adds one handler's finalizer, under all of its names.
    pub fn add(self: &Arc<Self>, resource: ResourceType, names: Vec<String>) -> Registration {
        let names: Arc<[String]> = names.into();
        self.0.lock().push((resource, names.clone()));
        let all = self.clone();
        Registration::new(move || all.0.lock().retain(|(_, other)| !Arc::ptr_eq(other, &names)))
    }
}
