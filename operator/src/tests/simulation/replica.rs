//! One simulated process: the real Lease machine, a cache, and handlers that write objects.
//!
//! This file plays the parts of the Lease driver and of the controller factory.

use std::{
    collections::BTreeSet,
    sync::LazyLock,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use remuda_generic::{
    __private::{Buckets, Handover},
    ClientError, Key,
};
use remuda_rest::ErrorKind;

use super::{
    cache::Cache,
    network::{Call, Input, Message, Network, ReplicaId, Reply},
    server::{KEYS, LEASE},
};
use crate::{
    Error, Timings,
    election::Candidate,
    lease::machine::{Action, Command, Event, FactoryState, Machine, Protocol, Readings, Request, Response},
    sharding::{ShardMember, group_identity},
};

/// The bucket of each object.
pub static BUCKETS: LazyLock<[usize; KEYS]> =
    LazyLock::new(|| std::array::from_fn(|key| Buckets::of(&Key::namespaced("shop", &format!("web-{key}")))));

/// What a replica has just begun to do, which the checks then compare with the other replicas and the server.
pub enum Milestone {
    TookOver,
    StartedKey(usize),
}

pub struct Replica {
    pub id: ReplicaId,
    pub is_shard: bool,
    machine: Machine,
    /// When the machine's timer fires.
    timer: Option<Duration>,
    pub cache: Cache,
    /// The buckets whose keys may start. An elected leader has all.
    pub open: Buckets,
    pub is_leader: bool,
    /// The keys whose handlers are running.
    pub running: BTreeSet<usize>,
    is_shutting_down: bool,
    has_stopped: bool,
    /// `Some` once the process has ended.
    pub exit: Option<Result<(), Error>>,
    /// The process is frozen until this time, while its clocks go on.
    pub frozen_until: Duration,
    /// How far the monotonic clock is ahead.
    pub clock_ahead: Duration,
    pub wall_clock_offset: SignedDuration,
    pub milestones: Vec<Milestone>,
}

impl Replica {
    pub fn start(id: ReplicaId, is_shard: bool, network: &mut Network) -> Self {
        let now = network.instant();
        let identity = format!("r{id}_{:04x}{id}", network.random.u16(..));
        let (protocol, holder): (Box<dyn Protocol>, _) = match is_shard {
            true => (Box::new(ShardMember::new(LEASE, identity, now)), group_identity()),
            false => (Box::new(Candidate::new(now)), identity),
        };
        let readings = Readings {
            now,
            wall_clock: Timestamp::UNIX_EPOCH,
            jitter: 0.0,
            factory: FactoryState::default(),
        };
        network.trace(Some(id), || format!("starts as a {}", if is_shard { "shard" } else { "candidate" }));
        network.deliver(Duration::ZERO, id, Input::LeaseChanged);
        network.deliver(Duration::ZERO, id, Input::Enqueue);
        Self {
            id,
            is_shard,
            machine: Machine::new(
                protocol,
                Key::namespaced("shop", LEASE),
                holder,
                Timings::default(),
                readings,
            ),
            timer: None,
            cache: Cache::new(id, network),
            open: Buckets::default(),
            is_leader: false,
            running: BTreeSet::new(),
            is_shutting_down: false,
            has_stopped: false,
            exit: None,
            frozen_until: Duration::ZERO,
            clock_ahead: Duration::ZERO,
            wall_clock_offset: SignedDuration::ZERO,
            milestones: Vec::new(),
        }
    }

    fn clock(&self, network: &Network) -> Instant {
        network.instant() + self.clock_ahead
    }

    /// The check that the factory makes before each step of a handler.
    pub fn may_work(&self, network: &Network) -> bool {
        self.exit.is_none() && self.machine.status().may_work(self.clock(network))
    }

    /// Whether the process runs, and has not been told to end.
    pub fn is_staying(&self) -> bool {
        self.exit.is_none() && !self.is_shutting_down
    }

    pub fn trace(&self, network: &Network, what: impl FnOnce() -> String) {
        network.trace(Some(self.id), what);
    }

    pub fn receive(&mut self, input: Input, network: &mut Network) {
        match input {
            _ if self.exit.is_some() => return,
            _ if network.now < self.frozen_until => {
                return network.deliver(self.frozen_until - network.now, self.id, input);
            }
            Input::Answer { event, after_stop } if after_stop == self.has_stopped => {
                self.step(event, network)
            }
            Input::Timer(due) if self.timer == Some(due) => {
                self.timer = None;
                self.step(Event::Timer, network);
            }
            Input::Answer { .. } | Input::Timer(_) => {}
            Input::LeaseChanged => self.step(Event::Changed, network),
            Input::Enqueue => {
                self.start_key(network.random.usize(..KEYS), network);
                let pause = network.millis(0..3000);
                network.deliver(pause, self.id, Input::Enqueue);
            }
            Input::Resume(key) if self.may_work(network) => {
                // A Lease cannot stop a request that was sent. The timings leave a margin of 5 s for such a request.
                let delay = network.millis(0..1000);
                network.send(delay, Message::ToServer(self.id, Call::Write(key)));
            }
            Input::Resume(_) => {}
            Input::Written { key, version } => {
                self.cache.note_own_write(version.unwrap_or_default());
                self.running.remove(&key);
                if self.is_shard && !self.open.contains(BUCKETS[key]) {
                    self.step(Event::Changed, network);
                }
            }
            Input::Cache(input) => {
                let was_filled = self.cache.is_filled();
                self.cache.receive(input, network);
                if self.cache.is_filled() && !was_filled {
                    self.step(Event::Changed, network);
                }
            }
            Input::Terminate { graceful } => {
                self.is_shutting_down = true;
                self.step(
                    if graceful || self.has_stopped { Event::Changed } else { Event::Stop(None) },
                    network,
                );
            }
        }
        self.follow_factory(network);
    }

    /// Reports the end of a catch-up, or of the drain at shutdown.
    fn follow_factory(&mut self, network: &mut Network) {
        if self.has_stopped {
            return;
        }
        if self.is_shutting_down && self.running.is_empty() {
            let has_caught_up = self.is_shard || self.is_leader;
            let handover = if has_caught_up { self.cache.handover() } else { Handover::unknown() };
            self.step(Event::Stop(Some(handover)), network);
        } else if self.cache.take_caught_up() {
            if self.is_shard {
                self.step(Event::CaughtUp(true), network);
            } else {
                self.execute(Command::Lead, network);
                self.execute(Command::Open(Buckets::all()), network);
            }
        }
    }

    fn start_key(&mut self, key: usize, network: &mut Network) {
        if self.open.contains(BUCKETS[key])
            && self.is_staying()
            && self.may_work(network)
            && self.running.insert(key)
        {
            self.trace(network, || format!("starts key {key}"));
            self.milestones.push(Milestone::StartedKey(key));
            let work = network.millis(0..3000);
            network.deliver(work, self.id, Input::Resume(key));
        }
    }

    fn step(&mut self, event: Event, network: &mut Network) {
        if self.exit.is_some() {
            return;
        }
        self.has_stopped |= matches!(event, Event::Stop(_));
        let factory = FactoryState {
            have_caches_started: self.cache.has_started,
            are_caches_filled: self.cache.is_filled(),
            is_shutting_down: self.is_shutting_down,
        };
        let wall_clock = Timestamp::UNIX_EPOCH + network.now + self.wall_clock_offset;
        let readings =
            Readings { now: self.clock(network), wall_clock, jitter: network.random.f64(), factory };
        for action in self.machine.step(event, readings) {
            match action {
                Action::Send(request) => self.send(request, Event::Response, network),
                Action::SendHeartbeat(lease) => {
                    self.send(Request::Write(lease), Event::HeartbeatResponse, network)
                }
                Action::NoteOwners(_) => {}
                Action::Factory(command) => self.execute(command, network),
                Action::Exit(result) => {
                    self.trace(network, || {
                        result.as_ref().map_or_else(|error| format!("exits: {error}"), |()| "exits".into())
                    });
                    self.exit = Some(result);
                }
            }
        }
        if let Some(wake_at) = self.machine.wake_at() {
            let delay = wake_at.saturating_duration_since(readings.now);
            if self.timer.is_none_or(|timer| network.now + delay < timer || timer < network.now) {
                self.timer = Some(network.now + delay);
                network.deliver(delay, self.id, Input::Timer(network.now + delay));
            }
        }
    }

    fn send(&self, request: Request, event: fn(Response) -> Event, network: &mut Network) {
        let is_list = matches!(request, Request::List(_));
        let timeout = Timings::default().renew_deadline / if is_list { 1 } else { 2 };
        let (outward, back) = network.latency(is_list);
        let (is_request_lost, after_stop) = (network.loses(), self.has_stopped);
        let is_answered = !is_request_lost && !network.loses() && outward + back < timeout;
        self.trace(network, || {
            let what = match &request {
                Request::Get => "get",
                Request::List(_) => "list",
                Request::Write(_) => "write",
                Request::Delete(_) => "delete",
            };
            let fate = if is_answered {
                format!("is answered in {:.3?}", outward + back)
            } else {
                "will time out".into()
            };
            format!("sends a {what} of Leases, which {fate}")
        });
        if !is_answered {
            let error = ClientError::new("reach the server", ErrorKind::TimedOut(timeout));
            network.deliver(timeout, self.id, Input::Answer { event: event(Err(error)), after_stop });
        }
        if !is_request_lost {
            let reply = is_answered.then_some(Reply { delay: back, event, after_stop });
            network.send(outward, Message::ToServer(self.id, Call::Lease { request, reply }));
        }
    }

    fn execute(&mut self, command: Command, network: &mut Network) {
        let event = match command {
            Command::Enqueue(_) => return,
            Command::CatchUp(handover) => {
                self.trace(network, || format!("catches up with \"{handover}\""));
                return self.cache.catch_up(&handover, network);
            }
            Command::Open(buckets) => {
                self.trace(network, || format!("opens {buckets:?}"));
                self.open = self.open.union(&buckets);
                self.milestones.push(Milestone::TookOver);
                return (0..KEYS)
                    .filter(|key| buckets.contains(BUCKETS[*key]))
                    .for_each(|key| self.start_key(key, network));
            }
            Command::Lead => {
                self.trace(network, || "leads".into());
                self.is_leader = true;
                return self.milestones.push(Milestone::TookOver);
            }
            Command::Close(buckets) => {
                self.trace(network, || format!("closes {buckets:?}"));
                self.open = self.open.difference(&buckets);
                Event::Closed(self.running.iter().map(|key| BUCKETS[*key]).collect())
            }
            Command::ReadHandover => Event::Handover(self.cache.handover()),
            Command::TakeEnqueues(_) => Event::Enqueues(Vec::new()),
        };
        network.deliver(Duration::ZERO, self.id, Input::Answer { event, after_stop: self.has_stopped });
    }
}
