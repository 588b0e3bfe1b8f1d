//! Writes a member's own Lease, and renews it between rounds when those are slow.
//!
//! A round lists the Leases and may write three of them, so under a slow etcd it takes several times as long as a leader's
//! renewal. The heartbeat needs one request, as a leader does. It repeats what the last round wrote, and decides nothing.

use std::convert::Infallible;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use parking_lot::Mutex;
use remuda_generic::ClientError;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use crate::election::{Lock, Standing, is_lost_race};

pub(super) struct Heartbeat<'a> {
    lock: &'a Lock,
    /// Each successful write moves the deadline in it.
    standing: watch::Sender<Standing>,
    /// Held during each write, so that a round and the heartbeat do not conflict with each other.
    writing: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The answer to the last successful write, and when it came. `None` once the Lease is known to have changed since.
    answer: Option<(Lease, Instant)>,
    /// When the last successful write was sent.
    renewed: Option<Instant>,
    /// Until when the group's Lease lets this member work.
    group_deadline: Option<Instant>,
}

impl<'a> Heartbeat<'a> {
    pub fn new(lock: &'a Lock, standing: watch::Sender<Standing>) -> Self {
        Self { lock, standing, writing: tokio::sync::Mutex::default(), state: Mutex::default() }
    }

    pub fn renewed(&self) -> Option<Instant> {
        self.state.lock().renewed
    }

    /// Until when both Leases let this member work.
    pub fn deadline(&self) -> Option<Instant> {
        let state = self.state.lock();
        Some(state.group_deadline?.min(state.renewed? + self.lock.timings.renew_deadline))
    }

    pub fn set_group_deadline(&self, deadline: Option<Instant>) {
        self.state.lock().group_deadline = deadline;
    }

    /// Stops renewing, since the Lease is gone or no longer ours.
    pub fn reset(&self) {
        *self.state.lock() = State::default();
    }

    /// Writes the Lease as `edit` leaves it. `listed` is the Lease in a list that was asked for at `asked`.
    pub async fn write(
        &self,
        listed: Option<Lease>,
        asked: Instant,
        edit: impl FnOnce(&mut Lease),
    ) -> Result<(), ClientError> {
        let _writing = self.writing.lock().await;
        let renewed_since = self.state.lock().answer.clone().filter(|(_, answered)| *answered > asked);
        let mut lease = renewed_since.map(|(lease, _)| lease).or(listed).unwrap_or_default();
        edit(&mut lease);
        self.send(lease).await
    }

    async fn send(&self, mut lease: Lease) -> Result<(), ClientError> {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let sent = Instant::now();
        let written = self.lock.write(&lease).await;
        let mut state = self.state.lock();
        if written.as_ref().is_err_and(|error| is_lost_race(error) || error.is_not_found()) {
            state.answer = None;
        }
        state.answer = Some((written?, Instant::now()));
        state.renewed = Some(sent);
        drop(state);
        if let Some(deadline) = self.deadline() {
            self.standing.send_modify(|standing| standing.prolong(deadline.into_std()));
        }
        Ok(())
    }

    /// Renews the Lease whenever a round is late with that.
    pub async fn run(&self) -> Infallible {
        let timings = self.lock.timings;
        // A round should renew after one retry period. The heartbeat gives it an eighth of the time from then until the
        // deadline, which is 1 s by default.
        let longest_gap =
            timings.retry_period + timings.renew_deadline.saturating_sub(timings.retry_period) / 8;
        loop {
            let writing = self.writing.lock().await;
            let began = Instant::now();
            let due = self.renewed().unwrap_or(began) + longest_gap;
            // A member that may not work lets its Lease run out, so that the others take the buckets that it names.
            let may_work = self.deadline().is_some_and(|deadline| began < deadline);
            let answer = self.state.lock().answer.clone().filter(|_| may_work && due <= began);
            let is_renewed = match answer {
                // The round reports a failure, since it meets the same one.
                Some((lease, _)) => self.send(lease).await.is_ok(),
                None => false,
            };
            drop(writing);
            if !is_renewed {
                sleep_until(if due > began { due } else { began + timings.retry_period }).await;
            }
        }
    }
}
