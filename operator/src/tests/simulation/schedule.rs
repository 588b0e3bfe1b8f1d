//! One run of the simulation: starts the replicas, injects the faults, delivers the messages, and calls the checks.

use std::time::Duration;

use jiff::SignedDuration;

use super::{
    checks,
    network::{Call, Conditions, Input, Message, Network, ReplicaId},
    replica::{Milestone, Replica},
    server::{KEYS, Server},
};

/// Well above the longest wait, which is that of a candidate for the group's Lease after the last shard was killed.
const SETTLE_SECONDS: u32 = 200;

pub struct Schedule {
    network: Network,
    server: Server,
    replicas: Vec<Replica>,
    /// How many replicas should run, and whether new ones are shards.
    size: usize,
    is_sharded: bool,
    last_started_by: [Option<ReplicaId>; KEYS],
    /// Whether handlers have stopped changing objects, so that the caches can converge.
    is_quiet: bool,
}

impl Schedule {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut network = Network::new(seed, is_traced);
        let (size, is_sharded) = (network.random.usize(2..=3), network.random.bool());
        let (server, replicas) = (Server::default(), Vec::new());
        Self { network, server, replicas, size, is_sharded, last_started_by: [None; KEYS], is_quiet: false }
    }

    /// Returns the time at the end and the number of messages, by which two runs can be compared.
    pub fn run(mut self) -> (Duration, u64) {
        (0..KEYS).for_each(|key| _ = self.server.change(key, None, false, &mut self.network));
        self.replace_replicas();
        if self.network.one_in(4) {
            self.slow_etcd()
        } else {
            self.faults()
        }
        self.set_conditions(Conditions::Healthy);
        self.settle();
        (self.network.now, self.network.sent)
    }

    /// Each request takes up to half the renew deadline, which the docs promise that leaders and shards survive.
    fn slow_etcd(&mut self) {
        self.wait(0..6000);
        let latency = self.network.millis(1000..4950);
        self.set_conditions(Conditions::SlowEtcd(latency));
        self.wait(10_000..60_000);
        if self.network.one_in(2) {
            self.size += 1;
            self.replace_replicas();
        }
        self.wait(60_000..120_000);
        checks::all_survive(&self.replicas);
    }

    fn faults(&mut self) {
        for _ in 0..self.network.random.usize(3..10) {
            self.wait(0..8000);
            self.inject_fault();
            if self.network.one_in(2) {
                self.replace_replicas();
            }
        }
    }

    fn inject_fault(&mut self) {
        let network = &mut self.network;
        // The faults that matter most are those of a replica at work.
        let prefers_working = !network.one_in(3);
        let staying = self.replicas.iter_mut().filter(|replica| replica.is_staying());
        let Some(replica) = staying
            .max_by_key(|replica| (prefers_working && replica.may_work(network), network.random.u8(..)))
        else {
            return;
        };
        match network.random.u8(..12) {
            0..=2 => {
                let graceful = !network.one_in(5);
                replica
                    .trace(network, || format!("FAULT: gets SIGTERM (handlers finish in time: {graceful})"));
                network.deliver(Duration::ZERO, replica.id, Input::Terminate { graceful });
            }
            3 | 4 => {
                replica.trace(network, || "FAULT: is killed".into());
                replica.exit = Some(Ok(()));
            }
            // A second freeze would reorder the messages that wait for the end of the first.
            5 if replica.frozen_until > network.now => {}
            5 => {
                replica.frozen_until = network.now + network.millis(0..25_000);
                replica.trace(network, || format!("FAULT: is frozen until {:.3?}", replica.frozen_until));
            }
            6 => {
                // The wall clock may do anything. The monotonic clocks must agree within the margin of the timings.
                replica.wall_clock_offset = SignedDuration::from_secs(network.random.i64(-100_000..100_000));
                replica.clock_ahead = replica.clock_ahead.max(network.millis(0..3000));
                replica.trace(network, || {
                    format!(
                        "FAULT: clocks jump, by {:#} and {:.3?}",
                        replica.wall_clock_offset, replica.clock_ahead
                    )
                });
            }
            7 => {
                let (key, may_delete) = (network.random.usize(..KEYS), network.random.bool());
                self.server.change(key, None, may_delete, network);
            }
            8 => {
                network.trace(None, || "a rollout between election and sharding begins".into());
                self.is_sharded = !self.is_sharded;
                self.size += 1;
            }
            _ if network.conditions == Conditions::Lossy => self.set_conditions(Conditions::Healthy),
            _ => self.set_conditions(Conditions::Lossy),
        }
    }

    fn set_conditions(&mut self, conditions: Conditions) {
        self.network.trace(None, || format!("conditions are {conditions:.3?}"));
        self.network.conditions = conditions;
    }

    /// Does what a ReplicaSet does.
    fn replace_replicas(&mut self) {
        for _ in self.replicas.iter().filter(|replica| replica.is_staying()).count()..self.size.min(4) {
            self.replicas.push(Replica::start(self.replicas.len(), self.is_sharded, &mut self.network));
        }
    }

    fn settle(&mut self) {
        let mut problem = None;
        for _ in 0..SETTLE_SECONDS {
            self.replace_replicas();
            self.wait(1000..1001);
            problem = checks::unsettled(&self.replicas, &self.server, &self.network);
            if problem.is_none() {
                return;
            }
            self.is_quiet = true;
        }
        panic!("not settled {SETTLE_SECONDS} s after the last fault: {}", problem.unwrap_or_default());
    }

    /// Delivers messages for a random number of milliseconds.
    fn wait(&mut self, millis: std::ops::Range<u64>) {
        let limit = self.network.now + self.network.millis(millis);
        while let Some(message) = self.network.next_until(limit) {
            match message {
                Message::ToServer(from, call) => self.serve(from, call),
                Message::ToReplica(id, input) => {
                    self.replicas[id].receive(input, &mut self.network);
                    self.check_milestones(id);
                }
            }
        }
    }

    fn check_milestones(&mut self, id: ReplicaId) {
        for milestone in std::mem::take(&mut self.replicas[id].milestones) {
            match milestone {
                Milestone::TookOver => {
                    checks::is_the_only_owner(&self.replicas[id], &self.replicas, &self.network)
                }
                Milestone::StartedKey(key) => {
                    self.last_started_by[key] = Some(id);
                    checks::has_seen_earlier_owners(&self.replicas[id], key, &self.server);
                }
            }
        }
    }

    fn serve(&mut self, from: ReplicaId, call: Call) {
        let network = &mut self.network;
        match call {
            Call::Lease { request, reply } => {
                let is_news = self.server.serve_lease(from, request, reply, network);
                for watcher in self
                    .replicas
                    .iter()
                    .filter(|replica| is_news && replica.id != from && replica.exit.is_none())
                {
                    if !network.loses() {
                        let (_, delay) = network.latency(false);
                        network.deliver(delay, watcher.id, Input::LeaseChanged);
                    }
                }
            }
            Call::Write(key) => {
                checks::write_comes_from_the_owner(from, key, self.last_started_by[key]);
                let version = (!self.is_quiet).then(|| self.server.change(key, Some(from), false, network));
                let delay = network.millis(0..500);
                network.deliver(delay, from, Input::Written { key, version });
            }
            Call::Cache(call, delay) => self.server.serve_cache(from, call, delay, network),
        }
    }
}
