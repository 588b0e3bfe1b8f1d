//! The states of one sharded replica: it joins the group, claims its buckets, renews its Lease, and leaves. No I/O.
//!
//! A member works in rounds, and each round goes through [`State`] from top to bottom, skipping what is not needed.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::ResourceExt;
use remuda_generic::{__private::Handover, ClientError, Key};

use super::{
    assignment::assign,
    group_lease::{GroupLease, LABEL, label_value},
    outbox::Outbox,
    own_lease::OwnLease,
    ownership::Ownership,
    peers::Peers,
    record::{self, BitmapCache, Claims, Record},
};
use crate::{
    Loss,
    lease::{
        Status, fields,
        machine::{Action, Command, Context, Event, Protocol, RACE_PAUSE, Request, Response, is_lost_race},
    },
};

/// The least time between two rounds is this for each member, because one member's joining makes all the others write.
const PAUSE_PER_MEMBER: Duration = Duration::from_millis(5);

pub(crate) struct ShardMember {
    state: State,
    /// The holder of this member's own Lease.
    identity: String,
    pub lease_name: String,
    label: String,
    own_lease: OwnLease,
    group: GroupLease,
    peers: Peers,
    ownership: Ownership,
    outbox: Outbox,
    bitmap: BitmapCache,
    /// The last assignment, with the peers that it was computed for.
    assigned: Option<(BTreeSet<String>, Claims)>,
    /// What this member's Lease says. `None` after a failed write, which may still land until another write has succeeded.
    written: Option<Record>,
    /// When the present round sent its list.
    began: Instant,
    /// When the last successful list was sent.
    last_listed: Instant,
    /// This member's Lease in that list.
    listed_lease: Option<Lease>,
    /// Whether the next round should follow at once, because something has changed since the present round began.
    has_changed: bool,
}

#[derive(Clone, Copy)]
enum State {
    Idle {
        until: Instant,
    },
    Listing,
    /// The list lacked the group's Lease, which has no label until the group has held it.
    ReadingGroupLease,
    ClosingBuckets,
    ReadingHandover,
    AwaitingHeartbeat,
    TakingEnqueues,
    WritingOwnLease {
        is_change: bool,
    },
    WritingGroupLease {
        sent: Instant,
    },
    /// Ends a peer's Lease that has expired, or deletes one that has been ended for long enough.
    CleaningUp,
    /// The factory has stopped, and no round follows.
    Leaving,
}

impl ShardMember {
    /// `group` is the name of the group's Lease. The end of `identity`, after its last `_`, goes into this member's Lease name.
    pub fn new(group: &str, identity: String, now: Instant) -> Self {
        let label = label_value(group);
        Self {
            state: State::Idle { until: now },
            lease_name: format!("{label}-{}", identity.rsplit('_').next().unwrap_or_default()),
            identity,
            label,
            own_lease: OwnLease::default(),
            group: GroupLease::default(),
            peers: Peers::default(),
            ownership: Ownership::default(),
            outbox: Outbox::default(),
            bitmap: BitmapCache::default(),
            assigned: None,
            written: None,
            began: now,
            last_listed: now,
            listed_lease: None,
            has_changed: false,
        }
    }

    /// Selects the Leases of the group and of all its members.
    pub fn selector(&self) -> String {
        format!("{LABEL}={}", self.label)
    }

    /// The longest that any member may go without a list and still work.
    fn longest_duration(&self, cx: &Context) -> Duration {
        self.peers.longest_duration().max(cx.timings.lease_duration)
    }

    /// Until when both Leases let this member work.
    fn deadline(&self, cx: &Context) -> Option<Instant> {
        Some(self.group.deadline(cx)?.min(self.own_lease.renewed? + cx.timings.renew_deadline))
    }

    /// Publishes the deadline, unless it has passed already.
    fn extend_deadline(&self, cx: &mut Context) {
        if let Some(until) = self.deadline(cx).filter(|until| cx.now() < *until) {
            let (is_leader, buckets) = (self.ownership.is_leader, self.ownership.open.len());
            cx.status = Status::Active { until, is_leader, buckets };
        }
    }

    fn heartbeat_at(&self, cx: &Context) -> Option<Instant> {
        let due = self.own_lease.heartbeat_at(cx)?;
        match self.state {
            State::TakingEnqueues | State::Leaving => None,
            // This write may enrol the member. If the heartbeat started only then, a slow renewal would miss the deadline.
            State::WritingGroupLease { .. } => Some(due),
            // A member that may not work lets its Lease expire, so that the others take the buckets that it claims.
            _ => (due.max(cx.now()) < self.deadline(cx)?).then_some(due),
        }
    }

    fn next_round_at(&self, cx: &Context) -> Option<Instant> {
        let State::Idle { until } = self.state else { return None };
        let members = u32::try_from(self.peers.count() + 1).unwrap_or(u32::MAX);
        let earliest = self.began + PAUSE_PER_MEMBER.saturating_mul(members).min(cx.timings.retry_period);
        Some(if self.has_changed { earliest } else { until.max(earliest) })
    }

    fn list(&mut self, cx: &mut Context) {
        (self.began, self.has_changed) = (cx.now(), false);
        cx.send(Request::List(self.selector()));
    }

    /// Takes in a list of the Leases, and returns the group's Lease from it.
    fn observe_list(&mut self, mut leases: Vec<Lease>, cx: &mut Context) -> Option<Lease> {
        let mut take = |name: &str| leases.extract_if(.., |lease| lease.name_any() == name).next();
        self.listed_lease = take(&self.lease_name);
        let group_lease = take(cx.lease.name());
        let mut handover = self.peers.observe(leases, cx.timings.lease_duration, cx.now());
        // A handover stays in a Lease for one lease duration, so after a longer gap this member may have missed one.
        if cx.now() >= std::mem::replace(&mut self.last_listed, self.began) + cx.timings.lease_duration {
            handover.merge(&Handover::unknown());
        }
        self.ownership.note_handover(&handover, cx);
        cx.actions.push(Action::NoteOwners(self.peers.owners()));
        cx.command(Command::Enqueue(self.peers.take_enqueues()));
        group_lease
    }

    /// Like the methods below it, this takes the round one step further, and returns the next state.
    fn on_response(&mut self, response: Response, cx: &mut Context) -> Result<State, ClientError> {
        Ok(match self.state {
            State::Listing => match self.observe_list(response?, cx) {
                Some(group_lease) => self.claim_buckets(Some(group_lease), cx),
                None => {
                    cx.send(Request::Get);
                    State::ReadingGroupLease
                }
            },
            State::ReadingGroupLease => self.claim_buckets(response?.pop(), cx),
            State::WritingOwnLease { is_change } => {
                self.own_lease.end_write(response, cx)?;
                // Only a list that follows the write can confirm new claims.
                self.has_changed |= is_change;
                self.written = Some(self.ownership.record.clone());
                self.ownership.note_written(self.longest_duration(cx), cx.now());
                self.renew_group_lease(cx)
            }
            State::WritingGroupLease { sent } => {
                let was_enrolled = self.group.renewed_after.is_some();
                response.iter().flatten().for_each(|written| self.group.note_renewed(written, sent, cx));
                self.extend_deadline(cx);
                response?;
                self.has_changed |= !was_enrolled;
                self.clean_up_peers(cx)
            }
            _ => {
                response?;
                if let Some(member) = self.peers.expired(self.began).map(fields::holder) {
                    tracing::warn!(member, "a replica's Lease has expired, so its buckets move");
                }
                self.has_changed = true;
                self.end_round(cx)
            }
        })
    }

    fn claim_buckets(&mut self, group_lease: Option<Lease>, cx: &mut Context) -> State {
        let handover = self.group.observe(group_lease, self.began, cx);
        self.ownership.note_handover(&handover, cx);
        let others = self.peers.claims();
        if let Some(loss) = self.check_leases(&others, cx).filter(|_| cx.is_active()) {
            cx.status = Status::Lost(loss);
            return State::Leaving;
        }
        let factory = cx.readings.factory;
        let may_join = factory.are_caches_filled && !factory.is_shutting_down;
        if !cx.has_written && (!may_join || self.group.blocked_until.is_some()) {
            return self.end_round(cx);
        }
        let assigned = if factory.is_shutting_down { Claims::default() } else { self.assignment() };
        let unwanted = self.ownership.claim(&assigned, &others);
        self.ownership.record.is_leaving = factory.is_shutting_down;
        let is_enrolled = cx.is_active() && self.group.renewed_after.is_some();
        if let Some(written) = self.written.as_ref().filter(|_| is_enrolled) {
            self.ownership.confirm(&written.claims, &others, cx);
        }
        if unwanted.is_empty() {
            return self.renew_own_lease(cx);
        }
        cx.command(Command::Close(unwanted));
        State::ClosingBuckets
    }

    /// Checks whether somebody has deleted or taken either of the two Leases that this member works under.
    fn check_leases(&mut self, others: &Claims, cx: &mut Context) -> Option<Loss> {
        let loss = match &self.listed_lease {
            Some(lease) => fields::loss(lease, &self.identity),
            None => (self.ownership.is_leader && others.leadership).then_some(Loss::Cleared),
        };
        if self.listed_lease.is_none() || loss.is_some() {
            self.written = None;
            self.own_lease.forget();
            self.ownership.close_all(cx);
            // A member may have left meanwhile and thought itself the last, so this member enrols again.
            self.group.renewed_after = None;
        }
        self.group.loss(cx).or(loss)
    }

    fn assignment(&mut self) -> Claims {
        let candidates = self.peers.candidates();
        let known = self.assigned.take().filter(|(among, _)| *among == candidates);
        let assigned = known.map_or_else(|| assign(&self.lease_name, &candidates), |(_, known)| known);
        self.assigned.insert((candidates, assigned)).1.clone()
    }

    fn renew_own_lease(&mut self, cx: &mut Context) -> State {
        let is_fresh =
            self.own_lease.renewed.is_some_and(|renewed| cx.now() < renewed + cx.timings.retry_period);
        if is_fresh && self.written.as_ref() == Some(&self.ownership.record) {
            return self.renew_group_lease(cx);
        }
        self.take_enqueues(cx)
    }

    fn take_enqueues(&mut self, cx: &mut Context) -> State {
        if self.own_lease.in_flight.is_some() {
            return State::AwaitingHeartbeat;
        }
        cx.command(Command::TakeEnqueues(self.outbox.make_room(self.longest_duration(cx), cx.now())));
        State::TakingEnqueues
    }

    fn write_own_lease(&mut self, cx: &mut Context) -> State {
        let mut lease =
            self.own_lease.written_since(self.began).or(self.listed_lease.take()).unwrap_or_default();
        lease.metadata.name = Some(self.lease_name.clone());
        lease.labels_mut().insert(LABEL.to_owned(), self.label.clone());
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = cx.timings.lease_duration.as_secs().try_into().ok();
        spec.acquire_time.get_or_insert(MicroTime(cx.readings.wall_clock));
        self.ownership.record.write(&mut lease, &mut self.bitmap);
        self.outbox.write(&mut lease);
        let is_change = self.written.take().as_ref() != Some(&self.ownership.record);
        cx.write(self.own_lease.begin_write(lease, cx));
        State::WritingOwnLease { is_change }
    }

    fn renew_group_lease(&mut self, cx: &mut Context) -> State {
        if let Some(lease) = self.group.renewal(self.longest_duration(cx), cx) {
            cx.write(lease);
            return State::WritingGroupLease { sent: cx.now() };
        }
        self.extend_deadline(cx);
        self.clean_up_peers(cx)
    }

    fn clean_up_peers(&mut self, cx: &mut Context) -> State {
        // Only the list shows a peer's silence. Under a slow etcd, the rest of a round can outlast a lease duration.
        if let Some(mut expired) = self.peers.expired(self.began).cloned() {
            let mut handover = Record::read(&expired).handover.unwrap_or_default();
            handover.merge(&Handover::expired());
            record::end(&mut expired, &handover);
            cx.write(expired);
            return State::CleaningUp;
        }
        // Every member that may work has seen such a Lease as ended, and with it the handover.
        let ended =
            self.peers.ended(self.longest_duration(cx), cx.now()).filter(|_| self.ownership.is_leader);
        let Some(ended) = ended else { return self.end_round(cx) };
        cx.send(Request::Delete(Box::new(ended.clone())));
        State::CleaningUp
    }

    fn end_round(&self, cx: &mut Context) -> State {
        cx.note_attempt(None);
        let renewal = self.own_lease.renewed.map(|renewed| renewed + cx.timings.retry_period);
        let due = [renewal, self.group.blocked_until, self.peers.next_expiry(self.began)];
        let due = due.into_iter().flatten().filter(|due| *due > self.began);
        State::Idle { until: due.fold(self.began + cx.timings.retry_period, Instant::min) }
    }

    fn fail_round(&self, error: ClientError, cx: &mut Context) -> State {
        let mut pause = cx.timings.retry_period;
        if is_lost_race(&error) {
            // A random pause keeps the members that lost the same race from meeting again.
            pause = RACE_PAUSE.min(pause).mul_f64(cx.readings.jitter / 2.0);
        } else {
            cx.note_attempt(Some(error));
        }
        State::Idle { until: self.began + pause }
    }
}

impl Protocol for ShardMember {
    fn step(&mut self, event: Event, cx: &mut Context) {
        match (event, self.state) {
            (Event::Changed, _) => self.has_changed = true,
            (Event::Response(response), _) => {
                self.state =
                    self.on_response(response, cx).unwrap_or_else(|error| self.fail_round(error, cx));
            }
            (Event::HeartbeatResponse(response), state) => {
                // A round reports any failure, since it meets the same one.
                drop(self.own_lease.end_write(response, cx));
                if matches!(state, State::AwaitingHeartbeat) {
                    self.state = self.take_enqueues(cx);
                }
            }
            (Event::Closed(busy), State::ClosingBuckets) => {
                self.state = if self.ownership.drop_drained(&busy) {
                    cx.command(Command::ReadHandover);
                    State::ReadingHandover
                } else {
                    self.renew_own_lease(cx)
                };
            }
            (Event::Handover(handover), _) => {
                self.ownership.set_handover(handover);
                self.state = self.renew_own_lease(cx);
            }
            (Event::Enqueues(enqueues), state) => {
                self.outbox.post(enqueues, cx.now());
                if matches!(state, State::TakingEnqueues) {
                    self.state = self.write_own_lease(cx);
                }
            }
            (Event::CaughtUp(has_caught_up), _) => {
                self.ownership.end_catch_up(has_caught_up, cx);
                self.has_changed = true;
            }
            _ => {}
        }
        if cx.is_active() {
            self.extend_deadline(cx);
        }
        if self.next_round_at(cx).is_some_and(|due| due <= cx.now()) {
            self.list(cx);
            self.state = State::Listing;
        }
        if self.heartbeat_at(cx).is_some_and(|due| due <= cx.now()) {
            let renewal = self.own_lease.begin_heartbeat(cx);
            cx.actions.extend(renewal.map(Box::new).map(Action::SendHeartbeat));
        }
    }

    fn wake_at(&self, cx: &Context) -> Option<Instant> {
        self.next_round_at(cx).into_iter().chain(self.heartbeat_at(cx)).min()
    }

    fn read_for_release(&mut self, cx: &mut Context) {
        self.state = State::Leaving;
        cx.command(Command::TakeEnqueues(self.outbox.make_room(self.longest_duration(cx), cx.now())));
        self.list(cx);
    }

    /// Ends this member's Lease, and then releases the group's Lease if no other member is left.
    fn release(&mut self, leases: Vec<Lease>, handover: &Handover, cx: &mut Context) -> Option<Lease> {
        let group_lease = self.observe_list(leases, cx);
        if let Some(mut own) = self.listed_lease.take_if(|own| fields::holder(own) == Some(&self.identity)) {
            record::end(&mut own, handover);
            self.outbox.write(&mut own);
            return Some(own);
        }
        let group_lease = group_lease.filter(|_| self.peers.count() == 0)?;
        let mut all = self.group.observe(Some(group_lease.clone()), self.began, cx);
        all.merge(&self.ownership.unseen_handovers());
        all.merge(handover);
        fields::released(group_lease, &all, cx)
    }

    fn lost_lease(&self, cx: &Context) -> Key {
        let name = if self.group.loss(cx).is_some() { cx.lease.name() } else { &self.lease_name };
        Key::new(cx.lease.namespace(), name)
    }
}
