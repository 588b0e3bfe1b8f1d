//! Simulated time, and the messages that are on their way between the replicas and the server.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use crate::lease::machine::{Event, Request, Response};

use super::{cache::CacheInput, server::CacheCall};

/// The index of a replica. A restarted process is a new replica.
pub type ReplicaId = usize;

pub enum Message {
    ToServer(ReplicaId, Call),
    ToReplica(ReplicaId, Input),
}

pub enum Call {
    /// `reply` is `None` if the response is lost, or comes after the client's timeout.
    Lease { request: Request, reply: Option<Reply> },
    /// A handler writes the object with this index.
    Write(usize),
    /// With the time that the response takes.
    Cache(CacheCall, Duration),
}

/// How the response to a request about Leases reaches its replica.
pub struct Reply {
    pub delay: Duration,
    pub event: fn(Response) -> Event,
    pub after_stop: bool,
}

pub enum Input {
    /// The answer to an action. The driver drops the answers to actions that came before the stop.
    Answer {
        event: Event,
        after_stop: bool,
    },
    LeaseChanged,
    /// The Lease machine's timer, with the time that it was set for.
    Timer(Duration),
    /// Some key is enqueued.
    Enqueue,
    /// The handler of this key is ready to write.
    Resume(usize),
    /// `version` is `None` if the write changed nothing.
    Written {
        key: usize,
        version: Option<u64>,
    },
    Cache(CacheInput),
    /// SIGTERM. If it is not `graceful`, the running handlers outlast the shutdown timeout.
    Terminate {
        graceful: bool,
    },
}

/// How the network and the server behave at the moment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Conditions {
    Healthy,
    /// Some requests and responses are lost, and some take longer than the client waits.
    Lossy,
    /// Each request takes this long, and a list up to twice as long.
    SlowEtcd(Duration),
}

pub struct Network {
    /// An `Instant` can only be made from another. The value of this one decides nothing.
    start: Instant,
    pub now: Duration,
    pub random: fastrand::Rng,
    pub conditions: Conditions,
    /// By the time of arrival, and then in the order of sending.
    queue: BTreeMap<(Duration, u64), Message>,
    pub sent: u64,
    is_traced: bool,
}

impl Network {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let (random, conditions) = (fastrand::Rng::with_seed(seed), Conditions::Healthy);
        Self {
            start: Instant::now(),
            now: Duration::ZERO,
            random,
            conditions,
            queue: BTreeMap::new(),
            sent: 0,
            is_traced,
        }
    }

    pub fn instant(&self) -> Instant {
        self.start + self.now
    }

    pub fn send(&mut self, delay: Duration, message: Message) {
        self.sent += 1;
        self.queue.insert((self.now + delay, self.sent), message);
    }

    pub fn deliver(&mut self, delay: Duration, to: ReplicaId, input: Input) {
        self.send(delay, Message::ToReplica(to, input));
    }

    /// Moves the time on to the next message, or to `limit` if none arrives until then.
    pub fn next_until(&mut self, limit: Duration) -> Option<Message> {
        let next = self.queue.first_entry().filter(|next| next.key().0 <= limit);
        self.now = next.as_ref().map_or(limit, |next| next.key().0);
        next.map(|next| next.remove())
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.random.u64(range.start * 1000..range.end * 1000))
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// Whether a request or a response is lost.
    pub fn loses(&mut self) -> bool {
        self.conditions == Conditions::Lossy && self.one_in(12)
    }

    /// How long a request takes to reach etcd, and how long its response takes to come back.
    pub fn latency(&mut self, is_list: bool) -> (Duration, Duration) {
        let conditions = self.conditions;
        let total = match conditions {
            Conditions::Lossy if self.one_in(10) => self.millis(500..12_000),
            Conditions::Lossy => self.millis(1..500),
            Conditions::Healthy => self.millis(1..20),
            Conditions::SlowEtcd(each) if is_list => each.mul_f64(1.0 + self.random.f64()),
            Conditions::SlowEtcd(each) => each,
        };
        let outward = total.mul_f64(self.random.f64());
        (outward, total - outward)
    }

    /// Prints a line about a replica, or else about the server, if this schedule is being replayed.
    pub fn trace(&self, replica: Option<ReplicaId>, what: impl FnOnce() -> String) {
        if self.is_traced {
            let who = replica.map_or("server".to_owned(), |id| format!("r{id}"));
            println!("{:9.3} {who:>6} {}", self.now.as_secs_f64(), what());
        }
    }
}
