//! Connects a shard's state machine to the controller factory: executes its commands, and tells it of changes.

use std::{
    collections::HashMap,
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::OnceLock,
};

use futures::{
    FutureExt,
    future::{LocalBoxFuture, ready},
};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::WatchParams};
use remuda_generic::{
    __private::{Leadership, ShardControl},
    NotReady, SharedControllerFactory,
};
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{member::ShardMember, outbox};
use crate::lease::{
    client::LeaseClient,
    driver::Workload,
    fields::holder,
    machine::{Command, Event, FactoryState},
};

pub(super) struct ShardWorkload {
    factory: SharedControllerFactory,
    control: ShardControl,
    /// The program's own runtime, which drives the factory's connections.
    runtime: Handle,
    selector: String,
    own_lease: String,
    pub shutting_down: CancellationToken,
    /// Is set if the caches could not catch up, which shuts this replica down.
    pub stale: OnceLock<NotReady>,
}

impl ShardWorkload {
    pub fn new(factory: SharedControllerFactory, control: ShardControl, member: &ShardMember) -> Self {
        Self {
            factory,
            control,
            runtime: Handle::current(),
            selector: member.selector(),
            own_lease: member.lease_name.clone(),
            shutting_down: CancellationToken::new(),
            stale: OnceLock::new(),
        }
    }
}

impl Workload for ShardWorkload {
    fn execute(&self, command: Command) -> Option<LocalBoxFuture<'_, Event>> {
        match command {
            Command::Open(buckets) => self.control.open(buckets),
            Command::Lead => self.control.lead(),
            Command::Enqueue(enqueues) => self.control.receive(enqueues),
            Command::Close(buckets) => {
                self.control.close(&buckets);
                return Some(ready(Event::Closed(self.control.busy())).boxed());
            }
            Command::TakeEnqueues(bytes) => {
                let enqueues = outbox::take(bytes, || self.control.next_forwarded());
                return Some(ready(Event::Enqueues(enqueues)).boxed());
            }
            Command::ReadHandover => return Some(self.factory.handover().map(Event::Handover).boxed()),
            Command::CatchUp(handover) => {
                let factory = self.factory.clone();
                let task = self.runtime.spawn(async move { factory.take_over(&handover).await });
                return Some(Box::pin(AbortOnDropHandle::new(task).map(|joined| {
                    if let Ok(Err(stale)) = &joined {
                        self.stale.get_or_init(|| stale.clone());
                        self.shutting_down.cancel();
                    }
                    Event::CaughtUp(matches!(joined, Ok(Ok(()))))
                })));
            }
        }
        None
    }

    fn state(&self) -> FactoryState {
        FactoryState {
            have_caches_started: self.control.has_caches(),
            are_caches_filled: self.control.is_ready(),
            is_shutting_down: self.shutting_down.is_cancelled(),
        }
    }

    async fn watch(&self, client: &LeaseClient) -> Infallible {
        // A Lease matters when a peer joins, leaves or changes its claims, or when somebody takes this member's own Lease.
        // A mere renewal does not.
        let (hasher, mut digests) = (RandomState::new(), HashMap::new());
        let matters = |lease: &Lease, is_deleted: bool| {
            let name = lease.name_any();
            if is_deleted {
                digests.remove(&name);
                return true;
            }
            let digest =
                hasher.hash_one((holder(lease), (name != self.own_lease).then(|| lease.annotations())));
            digests.insert(name, digest) != Some(digest)
        };
        let factory_changes = async {
            loop {
                tokio::select! {
                    () = self.control.drained() => {}
                    () = self.control.ready(), if !self.control.is_ready() => {}
                    () = self.shutting_down.cancelled(), if !self.shutting_down.is_cancelled() => {}
                }
                client.changed.notify_one();
            }
        };
        tokio::select! {
            never = client.watch(WatchParams::default().labels(&self.selector), matters) => never,
            never = factory_changes => never,
        }
    }
}
