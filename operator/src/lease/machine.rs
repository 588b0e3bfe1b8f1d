//! The state machine that holds a Lease: [`Machine::step`] takes an event and the time, and returns actions.
//!
//! This file has the rules that leader election and sharding share: the renew deadline, and the release at shutdown. Each of
//! the two adds its own rules as a [`Protocol`]. Nothing here reads a clock, sends a request, locks or draws a random number.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use remuda_generic::{
    __private::{Buckets, ForwardedEnqueue, Handover},
    ClientError, Key,
};

use super::{Status, Timings};
use crate::{Error, Loss};

/// The pause after another replica has written the Lease first, so that a server that keeps refusing is not flooded.
pub(crate) const RACE_PAUSE: Duration = Duration::from_millis(200);
/// The least time allowed for the release. After the default drain, it still fits a pod's grace period of 30 s.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(4);
const RELEASE_RETRY_PAUSE: Duration = Duration::from_millis(5);

/// What the driver reads for the machine just before each step.
#[derive(Clone, Copy)]
pub(crate) struct Readings {
    pub now: Instant,
    /// Is written into Leases, and decides nothing.
    pub wall_clock: Timestamp,
    /// A random number from 0 to 1.
    pub jitter: f64,
    pub factory: FactoryState,
}

/// How far the factory has come in its life. Only sharding asks.
#[derive(Clone, Copy, Default)]
pub(crate) struct FactoryState {
    pub have_caches_started: bool,
    pub are_caches_filled: bool,
    pub is_shutting_down: bool,
}

/// The Leases that a request returned: none or one, unless it was a list.
pub(crate) type Response = Result<Vec<Lease>, ClientError>;

pub(crate) enum Event {
    /// The time from [`Machine::wake_at`] has come.
    Timer,
    /// A Lease or the [`FactoryState`] has changed, or a closed bucket has drained. This only lets the machine react sooner.
    Changed,
    Response(Response),
    HeartbeatResponse(Response),
    /// The buckets in which a handler is still running.
    Closed(Buckets),
    Handover(Handover),
    /// Whether the caches caught up.
    CaughtUp(bool),
    /// Each enqueue as JSON.
    Enqueues(Vec<String>),
    /// The published deadline passed before the driver could publish a later one.
    DeadlineMissed,
    /// The factory has stopped, and no earlier action will be answered. Without a handover, a handler was cancelled. Its
    /// request may still be on its way, so the Lease must expire rather than be released.
    Stop(Option<Handover>),
}

pub(crate) enum Action {
    /// Is answered by [`Event::Response`]. At most one is in flight.
    Send(Request),
    /// A write that may be in flight beside a request. It is answered by [`Event::HeartbeatResponse`].
    SendHeartbeat(Box<Lease>),
    /// Tells `/explain` which other replica owns which buckets.
    NoteOwners(Vec<(String, Buckets)>),
    Factory(Command),
    /// The last action. After an error, the driver cancels all handlers.
    Exit(Result<(), Error>),
}

/// A consistent read, or a write that the server refuses if the Lease has changed since it was read.
pub(crate) enum Request {
    /// Gets the Lease that the operator's settings name.
    Get,
    /// Lists the Leases that match a label selector.
    List(String),
    Write(Box<Lease>),
    Delete(Box<Lease>),
}

/// What a machine asks of the controller factory. An election uses only `CatchUp`, and awaits no answer.
pub(crate) enum Command {
    /// Waits until the caches show the earlier owners' writes. Is answered by [`Event::CaughtUp`].
    CatchUp(Handover),
    /// Lets the keys of these buckets start.
    Open(Buckets),
    /// Starts no further key of these buckets. Is answered by [`Event::Closed`].
    Close(Buckets),
    /// Starts the tasks that only the leader runs.
    Lead,
    /// Asks how far the caches have come. Is answered by [`Event::Handover`].
    ReadHandover,
    /// Takes about this many bytes of the enqueues that wait for other replicas. Is answered by [`Event::Enqueues`].
    TakeEnqueues(usize),
    /// Runs the keys that other replicas have enqueued.
    Enqueue(Vec<ForwardedEnqueue>),
}

/// The rules by which a replica acquires and renews its Leases.
pub(crate) trait Protocol {
    fn step(&mut self, event: Event, cx: &mut Context);

    /// When the protocol next needs a step, if no event comes before.
    fn wake_at(&self, cx: &Context) -> Option<Instant>;

    /// Stops renewing, and sends the read whose result goes to [`release`](Self::release).
    fn read_for_release(&mut self, cx: &mut Context);

    /// The next Lease to write in order to release, if any. The release is complete once the Lease of the settings is written.
    fn release(&mut self, leases: Vec<Lease>, handover: &Handover, cx: &mut Context) -> Option<Lease>;

    /// The Lease that the error names after a loss.
    fn lost_lease(&self, cx: &Context) -> Key {
        cx.lease.clone()
    }
}

/// The part of a machine's state that a [`Protocol`] shares with it.
pub(crate) struct Context {
    /// The Lease that the operator's settings name.
    pub lease: Key,
    /// The holder that this replica writes into that Lease.
    pub identity: String,
    pub timings: Timings,
    pub readings: Readings,
    pub status: Status,
    /// Whether a write was ever sent. A write that got no answer may still have succeeded.
    pub has_written: bool,
    /// Why attempts have failed since the last success.
    last_error: Option<ClientError>,
    pub actions: Vec<Action>,
}

impl Context {
    pub fn now(&self) -> Instant {
        self.readings.now
    }

    pub fn is_active(&self) -> bool {
        self.status.deadline().is_some()
    }

    pub fn send(&mut self, request: Request) {
        self.actions.push(Action::Send(request));
    }

    pub fn write(&mut self, lease: Lease) {
        self.has_written = true;
        self.send(Request::Write(Box::new(lease)));
    }

    pub fn command(&mut self, command: Command) {
        self.actions.push(Action::Factory(command));
    }

    /// Records how an attempt to acquire or renew has ended.
    pub fn note_attempt(&mut self, error: Option<ClientError>) {
        if !self.is_active() {
            self.status = Status::Standby(error.clone());
        } else if let Some(error) = &error {
            tracing::warn!("{error} (retrying until the renew deadline)");
        }
        self.last_error = error;
    }
}

pub(crate) struct Machine {
    protocol: Box<dyn Protocol>,
    cx: Context,
    /// `Some` after [`Event::Stop`].
    release: Option<Release>,
}

struct Release {
    handover: Handover,
    deadline: Instant,
    state: ReleaseState,
}

#[derive(Clone, Copy)]
enum ReleaseState {
    Paused { until: Instant },
    Reading,
    Writing { is_last: bool },
}

impl Machine {
    pub fn new(
        protocol: Box<dyn Protocol>,
        lease: Key,
        identity: String,
        timings: Timings,
        readings: Readings,
    ) -> Self {
        let (status, actions) = (Status::Undecided, Vec::new());
        let cx = Context {
            lease,
            identity,
            timings,
            readings,
            status,
            has_written: false,
            last_error: None,
            actions,
        };
        Self { protocol, cx, release: None }
    }

    pub fn status(&self) -> &Status {
        &self.cx.status
    }

    /// When the machine needs [`Event::Timer`], if no other event comes before.
    pub fn wake_at(&self) -> Option<Instant> {
        match self.release {
            Some(Release { state: ReleaseState::Paused { until }, .. }) => Some(until),
            Some(Release { deadline, .. }) => Some(deadline),
            None => self.protocol.wake_at(&self.cx).into_iter().chain(self.cx.status.deadline()).min(),
        }
    }

    pub fn step(&mut self, event: Event, readings: Readings) -> Vec<Action> {
        let cx = &mut self.cx;
        cx.readings = readings;
        match event {
            // A renewal that is confirmed after the deadline is too late, since the factory may have cancelled handlers.
            _ if cx.status.has_expired(readings.now) || matches!(event, Event::DeadlineMissed) => {
                let (deadline, last_error) = (cx.timings.renew_deadline, cx.last_error.take());
                cx.status = Status::Lost(Loss::NotRenewed { deadline, last_error });
            }
            Event::Stop(handover) => self.stop(handover),
            _ if self.release.is_some() => self.continue_release(event),
            _ => self.protocol.step(event, cx),
        }
        let actions = std::mem::take(&mut self.cx.actions);
        let Status::Lost(loss) = &self.cx.status else { return actions };
        let lease = self.protocol.lost_lease(&self.cx);
        vec![Action::Exit(Err(Error::LeadershipLost { lease, loss: loss.clone() }))]
    }

    fn stop(&mut self, handover: Option<Handover>) {
        self.cx.status = Status::Standby(None);
        match handover {
            _ if !self.cx.has_written => self.cx.actions.push(Action::Exit(Ok(()))),
            None => self.leave_to_expire("a handler may have been cut short"),
            Some(handover) => {
                let deadline = self.cx.now() + self.release_timeout();
                self.release = Some(Release { handover, deadline, state: ReleaseState::Reading });
                self.protocol.read_for_release(&mut self.cx);
            }
        }
    }

    fn continue_release(&mut self, event: Event) {
        let Self { protocol, cx, release: Some(release) } = self else { return };
        match (event, release.state) {
            // A renewal that was in flight at the shutdown has landed, or another shard has written the group's Lease.
            (Event::Response(Err(error)), _) if error.is_conflict() => {
                release.state = ReleaseState::Paused { until: cx.now() + RELEASE_RETRY_PAUSE };
            }
            (Event::Response(Err(error)), _) => self.leave_to_expire(&error.to_string()),
            (Event::Response(Ok(leases)), ReleaseState::Reading) => {
                match protocol.release(leases, &release.handover, cx) {
                    Some(lease) => {
                        release.state =
                            ReleaseState::Writing { is_last: lease.name_any() == cx.lease.name() };
                        cx.write(lease);
                    }
                    None => cx.actions.push(Action::Exit(Ok(()))),
                }
            }
            (Event::Response(_), ReleaseState::Writing { is_last: true }) => {
                tracing::info!(lease = %cx.lease, "released the Lease");
                cx.actions.push(Action::Exit(Ok(())));
            }
            (Event::Timer, _) if release.deadline <= cx.now() => {
                let timeout = self.release_timeout();
                self.leave_to_expire(&format!("no answer from the API server within {timeout:?}"));
            }
            (Event::Response(_), _) | (Event::Timer, ReleaseState::Paused { .. }) => {
                release.state = ReleaseState::Reading;
                protocol.read_for_release(cx);
            }
            (event @ Event::Enqueues(_), _) => protocol.step(event, cx),
            _ => {}
        }
    }

    fn release_timeout(&self) -> Duration {
        RELEASE_TIMEOUT.max(self.cx.timings.retry_period)
    }

    fn leave_to_expire(&mut self, reason: &str) {
        tracing::warn!(lease = %self.cx.lease, "leaving the Lease to expire: {reason}");
        self.cx.actions.push(Action::Exit(Ok(())));
    }
}

/// Whether somebody wrote the Lease between this replica's read and its write. If they created the Lease, the server
/// refuses the write for its missing resourceVersion.
pub(crate) fn is_lost_race(error: &ClientError) -> bool {
    let causes = error.status().and_then(|status| status.details.as_ref()).map(|details| &details.causes);
    error.is_conflict()
        || error.is_already_exists()
        || causes.into_iter().flatten().any(|cause| cause.field == "metadata.resourceVersion")
}
