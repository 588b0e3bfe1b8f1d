//! Does the I/O for a Lease [`Machine`]: it reads the clocks, sends the requests, and reports the results back as events.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use kube::api::WatchParams;
use remuda_generic::{
    __private::{Buckets, Handover, announce, note_replicas},
    FieldSelector, Key, SharedControllerFactory,
};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep_until, timeout},
};

use super::{
    Status, Timings,
    client::LeaseClient,
    fields::holder,
    machine::{Action, Command, Event, FactoryState, Machine, Protocol, Readings, Request, Response},
};
use crate::Error;

const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);

/// Connects a machine to the handlers that run under its Lease.
pub(crate) trait Workload {
    /// Executes the command. If the command has an answer, returns a future for it.
    fn execute(&self, command: Command) -> Option<LocalBoxFuture<'_, Event>>;

    fn state(&self) -> FactoryState {
        FactoryState::default()
    }

    /// Notifies [`LeaseClient::changed`] of any further changes that the machine should look at soon.
    async fn watch(&self, _client: &LeaseClient) -> Infallible {
        pending().await
    }
}

pub(crate) struct Driver {
    pub factory: SharedControllerFactory,
    pub lease: Key,
    /// The holder that this replica writes into `lease`.
    pub identity: String,
    pub timings: Timings,
    pub status: watch::Sender<Status>,
}

impl Driver {
    /// Runs the machine until it exits. `stop` brings the value of [`Event::Stop`].
    pub async fn run(
        self,
        protocol: impl Protocol + 'static,
        workload: &impl Workload,
        stop: oneshot::Receiver<Option<Handover>>,
    ) -> Result<(), Error> {
        let client = LeaseClient::new(self.factory.rest(), self.lease.clone(), self.timings)?;
        let read = || Readings {
            now: Instant::now(),
            wall_clock: Timestamp::now(),
            jitter: fastrand::f64(),
            factory: workload.state(),
        };
        let mut machine =
            Machine::new(Box::new(protocol), self.lease.clone(), self.identity.clone(), self.timings, read());
        let named =
            WatchParams::default().fields(&FieldSelector::everything().named(self.lease.name()).to_string());
        let lease_watch =
            client.watch(named, |lease, is_deleted| is_deleted || holder(lease) != Some(&self.identity));
        let mut watches = pin!(futures::future::join(lease_watch, workload.watch(&client)));
        let mut stop = stop.fuse();
        let send = |request, event: fn(Response) -> Event| client.send(request).map(event).boxed_local();
        let mut in_flight = FuturesUnordered::new();
        let mut event = Event::Timer;
        loop {
            let mut actions = machine.step(event, read());
            if !self.publish(machine.status()) {
                actions = machine.step(Event::DeadlineMissed, read());
                self.publish(machine.status());
            }
            for action in actions {
                match action {
                    Action::Send(request) => in_flight.push(send(request, Event::Response)),
                    Action::SendHeartbeat(lease) => {
                        in_flight.push(send(Request::Write(lease), Event::HeartbeatResponse));
                    }
                    Action::NoteOwners(owners) => self.note_owners(owners),
                    Action::Factory(command) => in_flight.extend(workload.execute(command)),
                    Action::Exit(result) => return result.inspect_err(|_| self.factory.abort()),
                }
            }
            let wake_at = machine.wake_at();
            event = tokio::select! {
                biased;
                handover = &mut stop => {
                    in_flight.clear();
                    Event::Stop(handover.ok().flatten())
                }
                Some(answer) = in_flight.next() => answer,
                () = sleep_until(wake_at.unwrap_or_else(Instant::now).into()), if wake_at.is_some() => Event::Timer,
                () = client.changed.notified() => Event::Changed,
                (never, _) = &mut watches => match never {},
            };
        }
    }

    /// Returns false if the published deadline has passed, since the factory may then have cancelled handlers. The check
    /// is made under the lock that the factory reads with, because this thread may have stood still since the step.
    fn publish(&self, status: &Status) -> bool {
        if let Status::Standby(Some(error)) = status
            && !matches!(*self.status.borrow(), Status::Standby(Some(_)))
        {
            announce(format_args!("{error} (retrying)"));
        }
        self.status.send_if_modified(|published| {
            let is_in_time = !published.has_expired(Instant::now()) || matches!(status, Status::Lost(_));
            if is_in_time {
                *published = status.clone();
            }
            is_in_time
        })
    }

    fn note_owners(&self, owners: Vec<(String, Buckets)>) {
        let owns = |buckets: Buckets| move |key: &Key| buckets.contains(Buckets::of(key));
        note_replicas(&self.factory, || {
            owners.into_iter().map(|(name, buckets)| (name, owns(buckets))).collect()
        });
    }
}

/// Waits briefly for the first attempt at the Lease. Caches that start after it need not catch up with what it found.
pub(crate) async fn first_attempt(status: &mut watch::Receiver<Status>) {
    drop(
        timeout(FIRST_ATTEMPT_TIMEOUT, status.wait_for(|status| !matches!(status, Status::Undecided))).await,
    );
}

/// The host name and 16 random hex digits.
pub(crate) fn unique_identity() -> String {
    let suffix = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
    format!("{}_{suffix:016x}", gethostname::gethostname().to_string_lossy())
}
