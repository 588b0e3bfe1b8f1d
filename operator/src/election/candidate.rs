//! The states of a replica in a leader election: it waits for the Lease, acquires it, and renews it. No I/O.

use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;
use remuda_generic::{
    __private::{Buckets, Handover},
    ClientError,
};

use crate::lease::{
    Status,
    expiry::ExpiryTracker,
    fields,
    machine::{Action, Command, Context, Event, Protocol, RACE_PAUSE, Request, Response, is_lost_race},
};

pub(crate) struct Candidate {
    state: State,
    expiry: ExpiryTracker,
    /// The Lease after the last successful write. `Some` from the moment that this replica leads.
    held: Option<Lease>,
    /// When the present attempt began. For a claim, that is when the write was sent.
    began: Instant,
    /// Whether somebody else has changed the Lease since the present attempt began.
    has_changed: bool,
}

#[derive(Clone, Copy)]
enum State {
    /// Waits for the next attempt, which a change to the Lease starts early.
    Waiting {
        until: Instant,
    },
    /// Another standby's claim came first. The next read shows who won.
    LostRace {
        until: Instant,
    },
    /// A standby reads the Lease.
    Polling,
    /// A standby writes itself into a Lease that is free.
    Claiming,
    /// The leader writes the Lease. After a conflict it reads the Lease and writes once more.
    Renewing {
        is_retry: bool,
    },
    Rereading,
}

impl Candidate {
    pub fn new(now: Instant) -> Self {
        let state = State::Waiting { until: now };
        Self { state, expiry: ExpiryTracker::default(), held: None, began: now, has_changed: false }
    }

    fn begin_attempt(&mut self, cx: &mut Context) {
        (self.began, self.has_changed) = (cx.now(), false);
        if self.held.is_some() {
            claim(self.held.as_ref(), cx);
            self.state = State::Renewing { is_retry: false };
        } else {
            cx.send(Request::Get);
            self.state = State::Polling;
        }
    }

    /// Returns the next state.
    fn on_response(&mut self, response: Response, cx: &mut Context) -> State {
        match (self.state, response.map(|mut leases| leases.pop())) {
            (State::Polling, Ok(seen)) => {
                self.expiry.observe(seen.as_ref(), cx);
                let is_taken = self.expiry.free_at() > Some(cx.now());
                let leader = seen.as_ref().and_then(fields::holder).filter(|_| is_taken);
                let owner = leader.map(|name| (name.to_owned(), Buckets::all()));
                cx.actions.push(Action::NoteOwners(Vec::from_iter(owner)));
                if is_taken {
                    return self.end_attempt(None, cx);
                }
                self.began = cx.now();
                claim(seen.as_ref(), cx);
                State::Claiming
            }
            (State::Polling | State::Claiming, Err(error)) if is_lost_race(&error) => {
                cx.note_attempt(None);
                State::LostRace { until: cx.now() + RACE_PAUSE }
            }
            (State::Renewing { is_retry: false }, Err(error))
                if is_lost_race(&error) || error.is_not_found() =>
            {
                cx.send(Request::Get);
                State::Rereading
            }
            (State::Rereading, Ok(live)) => {
                match live.as_ref().and_then(|live| fields::loss(live, &cx.identity)) {
                    Some(loss) => cx.status = Status::Lost(loss),
                    None => claim(live.as_ref(), cx),
                }
                State::Renewing { is_retry: true }
            }
            (_, Ok(written)) => {
                if std::mem::replace(&mut self.held, written).is_none() {
                    tracing::info!(lease = %cx.lease, identity = cx.identity, "became the leader");
                    cx.command(Command::CatchUp(self.expiry.handover.clone()));
                }
                let until = self.began + cx.timings.renew_deadline;
                cx.status = Status::Active { until, is_leader: true, buckets: 0 };
                self.end_attempt(None, cx)
            }
            (_, Err(error)) => self.end_attempt(Some(error), cx),
        }
    }

    fn end_attempt(&self, error: Option<ClientError>, cx: &mut Context) -> State {
        cx.note_attempt(error);
        if self.held.is_some() {
            return State::Waiting { until: self.began + cx.timings.retry_period };
        }
        let poll = cx.now() + cx.timings.retry_period.mul_f64(1.0 + cx.readings.jitter / 5.0);
        let expiry = self.expiry.free_at().filter(|free_at| *free_at > self.began);
        State::Waiting { until: expiry.map_or(poll, |expiry| expiry.min(poll)) }
    }
}

/// Acquires or renews the Lease, provided that it is still as `seen`.
fn claim(seen: Option<&Lease>, cx: &mut Context) {
    cx.write(fields::claimed(seen, cx.timings.lease_duration, cx));
}

impl Protocol for Candidate {
    fn step(&mut self, event: Event, cx: &mut Context) {
        match event {
            Event::Changed => self.has_changed = true,
            Event::Response(response) => self.state = self.on_response(response, cx),
            _ => {}
        }
        if self.wake_at(cx).is_some_and(|due| due <= cx.now()) {
            self.begin_attempt(cx);
        }
    }

    fn wake_at(&self, cx: &Context) -> Option<Instant> {
        match self.state {
            State::Waiting { .. } if self.has_changed => Some(cx.now()),
            State::Waiting { until } | State::LostRace { until } => Some(until),
            _ => None,
        }
    }

    fn read_for_release(&mut self, cx: &mut Context) {
        cx.send(Request::Get);
    }

    fn release(&mut self, mut leases: Vec<Lease>, handover: &Handover, cx: &mut Context) -> Option<Lease> {
        fields::released(leases.pop()?, handover, cx)
    }
}
