//! One replica's part in the group: joins it, keeps its Lease, and leaves.
//!
//! It works in rounds. Each lists the Leases, decides, and writes what has changed or is due.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::ResourceExt;
use remuda_generic::{
    __private::{Handover, announce, note_replicas},
    ClientError, NotReady,
};
use remuda_rest::Key;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    assignment::Assignment,
    group::{self, Group, LABEL},
    heartbeat::Heartbeat,
    holdings::Holdings,
    news::{deadline_passes, watch_members},
    outbox::Outbox,
    peers::Peers,
    record::{self, Claims, Record},
};
use crate::{
    Error, Loss,
    election::{Lock, Parting, RACE_PAUSE, Standing, holder, is_lost_race, part, unique_identity},
};

/// The least time between two rounds, for each member. When one joins, all the others have news for each other.
const PAUSE_FOR_EACH: Duration = Duration::from_millis(5);

pub(super) struct Member<'a> {
    lock: &'a Lock,
    identity: String,
    /// That of our own Lease.
    name: String,
    selector: String,
    standing: watch::Sender<Standing>,
    leaving: CancellationToken,
    group: Group<'a>,
    peers: Peers,
    holdings: Holdings,
    outbox: Outbox,
    /// The last assignment, with the peers that it was made among.
    assigned: Option<(BTreeSet<String>, Assignment)>,
    /// What our Lease says. `None` after a write that failed, which may still land until another has succeeded.
    written: Option<Record>,
    heartbeat: Arc<Heartbeat<'a>>,
    /// Whether a write of our Lease was ever sent.
    has_joined: bool,
    /// When the last successful list was asked for.
    listed: Instant,
    /// Why the rounds have failed since one last succeeded.
    last_error: Option<ClientError>,
    /// Why we are leaving without having been asked to.
    stale: Option<NotReady>,
}

/// Why a round was not finished.
enum Setback {
    Failed(ClientError),
    Lost(Loss),
}

impl From<ClientError> for Setback {
    fn from(error: ClientError) -> Self {
        Self::Failed(error)
    }
}

/// What one list has shown.
struct Listed {
    ours: Option<Lease>,
    group: Option<Lease>,
}

impl<'a> Member<'a> {
    pub fn new(
        lock: &'a Lock,
        holdings: Holdings,
        standing: watch::Sender<Standing>,
        leaving: CancellationToken,
    ) -> Self {
        let identity = unique_identity();
        let label = group::label_value(lock);
        Self {
            lock,
            name: format!("{label}-{}", identity.rsplit('_').next().unwrap_or_default()),
            identity,
            selector: format!("{LABEL}={label}"),
            heartbeat: Arc::new(Heartbeat::new(lock, standing.clone())),
            standing,
            leaving,
            group: Group::new(lock),
            peers: Peers::default(),
            holdings,
            outbox: Outbox::default(),
            assigned: None,
            written: None,
            has_joined: false,
            listed: Instant::now(),
            last_error: None,
            stale: None,
        }
    }

    /// Takes part until told how to part. If a Lease is lost first, calls `stop_work` at once.
    pub async fn run(
        mut self,
        parting: oneshot::Receiver<Parting>,
        stop_work: impl FnOnce(),
    ) -> Result<(), Error> {
        let lock = self.lock;
        let standing = self.standing.subscribe();
        let news = watch_members(lock, self.selector.clone(), self.name.clone());
        let heartbeat = self.heartbeat.clone();
        let ended = tokio::select! {
            biased;
            parting = parting => Ok(parting.unwrap_or(Parting::LetExpire)),
            () = deadline_passes(standing) => Err(None),
            loss = self.take_part() => Err(Some(loss)),
            never = heartbeat.run() => match never {},
            never = lock.watch() => match never {},
            never = news => match never {},
        };
        let loss = match ended {
            Err(loss) => loss.unwrap_or_else(|| self.not_renewed()),
            Ok(_) if self.is_working() && !self.standing.borrow().may_work() => self.not_renewed(),
            Ok(parting) => {
                self.standing.send_replace(Standing::Standby(None));
                if self.has_joined {
                    part(lock, parting, async |handover| self.leave(handover).await).await;
                }
                return self.stale.map_or(Ok(()), |stale| Err(Error::StaleCaches(stale)));
            }
        };
        self.standing.send_replace(Standing::Lost(loss.clone()));
        stop_work();
        let lease = if self.group.loss().is_some() { lock.key.name() } else { &self.name };
        Err(Error::LeadershipLost { lease: Key::new(lock.key.namespace(), lease), loss })
    }

    fn is_working(&self) -> bool {
        self.standing.borrow().deadline().is_some()
    }

    fn not_renewed(&self) -> Loss {
        Loss::NotRenewed { deadline: self.lock.timings.renew_deadline, last_error: self.last_error.clone() }
    }

    /// How long a member may go without a list and still work.
    fn longest_term(&self) -> Duration {
        self.peers.longest_term().max(self.lock.timings.lease_duration)
    }

    async fn take_part(&mut self) -> Loss {
        let lock = self.lock;
        tracing::info!(lease = %lock.key, identity = self.identity, "sharing the work");
        loop {
            let began = Instant::now();
            let was_ready = self.holdings.share.is_ready();
            let was_leaving = self.leaving.is_cancelled();
            let retry = began + lock.timings.retry_period;
            let next = match self.round().await {
                Ok(has_news) => {
                    self.note_problem(None);
                    let renewal = self.heartbeat.renewed().map(|renewed| renewed + lock.timings.retry_period);
                    let due = [renewal, self.group.closed_until(), self.peers.next_expiry(began)];
                    let due = due.into_iter().flatten().filter(|due| *due > began).fold(retry, Instant::min);
                    if has_news { began } else { due }
                }
                Err(Setback::Lost(loss)) => return loss,
                Err(Setback::Failed(error)) if is_lost_race(&error) => {
                    // Spread out, so that those who lost together do not meet again.
                    began + RACE_PAUSE.min(lock.timings.retry_period).mul_f64(fastrand::f64() / 2.0)
                }
                Err(Setback::Failed(error)) => {
                    self.note_problem(Some(error));
                    retry
                }
            };
            let ready = self.holdings.share.ready();
            tokio::select! {
                biased;
                changed = self.holdings.changed() => if let Err(stale) = changed {
                    self.stale = Some(stale);
                    self.leaving.cancel();
                },
                () = self.leaving.cancelled(), if !was_leaving => {}
                () = ready, if !was_ready => {}
                () = lock.changed.notified() => {}
                () = sleep_until(next) => {}
            }
            let members = u32::try_from(self.peers.count()).unwrap_or(u32::MAX).saturating_add(1);
            sleep_until(began + PAUSE_FOR_EACH.saturating_mul(members).min(lock.timings.retry_period)).await;
        }
    }

    fn note_problem(&mut self, problem: Option<ClientError>) {
        match &problem {
            Some(error) if self.is_working() => tracing::warn!("{error} (retrying until the renew deadline)"),
            Some(error) if self.last_error.is_none() => announce(format_args!("{error} (retrying)")),
            _ => {}
        }
        if !self.is_working() {
            self.standing.send_replace(Standing::Standby(problem.clone()));
        }
        self.last_error = problem;
    }

    /// Tells whether it has changed something, so that another round should follow at once.
    async fn round(&mut self) -> Result<bool, Setback> {
        let asked = Instant::now();
        let Listed { ours, group } = self.list().await?;
        // It lacks our label until the group has held it.
        let group = if group.is_some() { group } else { self.lock.read().await? };
        let inherited = self.group.observe(group, asked);
        self.holdings.owe(&inherited);
        let others = self.peers.claims();
        self.check(ours.as_ref(), &others)?;
        if self.is_working() {
            self.extend()?;
        }
        let may_join = self.holdings.share.is_ready() && !self.leaving.is_cancelled();
        let is_closed = self.group.closed_until().is_some();
        if !self.has_joined && (!may_join || is_closed) {
            return Ok(false);
        }

        let before = self.written.clone();
        let assigned = self.assignment();
        self.holdings.aim_at(&assigned, &others).await;
        if let Some(before) =
            before.as_ref().filter(|_| self.is_working() && self.group.renewed_after().is_some())
        {
            self.holdings.confirm(&before.claims, &others);
        }
        self.holdings.record.is_leaving = self.leaving.is_cancelled();
        self.renew(ours, asked).await?;
        let was_enrolled = self.group.renewed_after().is_some();
        let kept = if is_closed { Ok(()) } else { self.group.keep(self.longest_term()).await };
        self.extend()?;
        kept?;
        let has_tidied = self.tidy().await?;
        Ok(has_tidied || self.written != before || (!was_enrolled && !is_closed))
    }

    async fn list(&mut self) -> Result<Listed, ClientError> {
        let asked = Instant::now();
        let mut leases = self.lock.list(&self.selector).await?;
        let mut take = |name: &str| leases.extract_if(.., |lease| lease.name_any() == name).next();
        let listed = Listed { ours: take(&self.name), group: take(self.lock.key.name()) };
        let handed_over = self.peers.observe(leases, self.lock.timings.lease_duration);
        self.holdings.owe(&handed_over);
        note_replicas(&self.holdings.factory, || self.peers.owners());
        self.holdings.share.receive(self.peers.take_referrals());
        // A handover is kept for one term, so after a longer gap one may have come and gone.
        if std::mem::replace(&mut self.listed, asked).elapsed() >= self.lock.timings.lease_duration {
            self.holdings.owe(&Handover::unknown());
        }
        Ok(listed)
    }

    /// Looks for what others have done to the two Leases that we work under.
    fn check(&mut self, ours: Option<&Lease>, others: &Claims) -> Result<(), Setback> {
        let loss = match ours.map(holder) {
            Some(Some(holder)) if holder == self.identity => None,
            Some(Some(other)) => Some(Loss::TakenBy(other.to_owned())),
            Some(None) => Some(Loss::Cleared),
            None => (self.holdings.leads && others.lead).then_some(Loss::Cleared),
        };
        if ours.is_none() || loss.is_some() {
            self.written = None;
            self.heartbeat.reset();
            self.holdings.doubt();
            self.group.enrol_again();
        }
        self.group
            .loss()
            .or(loss)
            .filter(|_| self.is_working())
            .map_or(Ok(()), |loss| Err(Setback::Lost(loss)))
    }

    fn assignment(&mut self) -> Assignment {
        if self.leaving.is_cancelled() {
            return Assignment::default();
        }
        let candidates = self.peers.candidates();
        let known = self.assigned.take().filter(|(among, _)| *among == candidates);
        let assigned = known.map_or_else(|| Assignment::of(&self.name, &candidates), |(_, known)| known);
        self.assigned.insert((candidates, assigned)).1.clone()
    }

    /// Writes our Lease if it has changed or is due. `seen` is the Lease in a list that was asked for at `asked`.
    async fn renew(&mut self, seen: Option<Lease>, asked: Instant) -> Result<(), ClientError> {
        let timings = self.lock.timings;
        let is_fresh =
            self.heartbeat.renewed().is_some_and(|renewed| renewed.elapsed() < timings.retry_period);
        if is_fresh && self.written.as_ref() == Some(&self.holdings.record) {
            return Ok(());
        }
        self.has_joined = true;
        self.written = None;
        let heartbeat = self.heartbeat.clone();
        let edit = |lease: &mut Lease| {
            lease.metadata.name = Some(self.name.clone());
            lease.labels_mut().insert(LABEL.to_owned(), group::label_value(self.lock));
            let spec = lease.spec.get_or_insert_default();
            spec.holder_identity = Some(self.identity.clone());
            spec.lease_duration_seconds = timings.lease_duration.as_secs().try_into().ok();
            spec.acquire_time.get_or_insert_with(|| MicroTime(Timestamp::now()));
            self.holdings.record.write(lease);
            self.post_referrals(lease);
        };
        heartbeat.write(seen, asked, edit).await?;
        self.written = Some(self.holdings.record.clone());
        let term = self.longest_term();
        self.holdings.note_written(term);
        Ok(())
    }

    fn post_referrals(&mut self, lease: &mut Lease) {
        let term = self.longest_term();
        self.outbox.write(lease, term, || self.holdings.share.next_forwarded());
    }

    /// Moves the deadline to what both Leases allow.
    fn extend(&self) -> Result<(), Setback> {
        self.heartbeat.set_group_deadline(self.group.deadline());
        let Some(until) = self.heartbeat.deadline().map(Instant::into_std) else { return Ok(()) };
        let buckets = self.holdings.share.opened().len();
        let extended = Standing::Sharing { until, buckets, leads: self.holdings.leads };
        let mut is_late = false;
        self.standing.send_modify(|standing| {
            // A renewal that comes late revives nothing: the factory may have seen the deadline pass.
            is_late = standing.deadline().is_some() && !standing.may_work();
            if !is_late && extended.may_work() {
                *standing = extended;
            }
        });
        if is_late { Err(Setback::Lost(self.not_renewed())) } else { Ok(()) }
    }

    /// Ends one Lease that has run out, or deletes one that every member has seen ended. Tells whether it did.
    async fn tidy(&self) -> Result<bool, ClientError> {
        if let Some(expired) = self.peers.expired() {
            let mut ended = expired.clone();
            let mut handover = Record::read(expired).handover.unwrap_or_default();
            handover.merge(&Handover::expired());
            record::end(&mut ended, Some(&handover));
            self.lock.write(&ended).await?;
            tracing::warn!(member = holder(expired), "a replica's Lease has run out, so its share moves");
            return Ok(true);
        }
        let Some(ended) = self.peers.ended(self.longest_term()).filter(|_| self.holdings.leads) else {
            return Ok(false);
        };
        self.lock.delete(ended).await.map(|()| true)
    }

    /// Ends our Lease, and releases the group's if no other member is left.
    async fn leave(&mut self, handover: &Handover) -> Result<(), ClientError> {
        let lock = self.lock;
        // A conflict means that a renewal that we stopped waiting for has landed.
        while let Some(mut ours) = self.list().await?.ours.filter(|ours| holder(ours) == Some(&self.identity))
        {
            record::end(&mut ours, Some(handover));
            self.post_referrals(&mut ours);
            match lock.write(&ours).await {
                Err(error) if error.is_conflict() => sleep(PAUSE_FOR_EACH).await,
                Err(error) => return Err(error),
                Ok(_) => break,
            }
        }
        loop {
            let asked = Instant::now();
            let Some(group) = self.list().await?.group.filter(|_| self.peers.count() == 0) else {
                return Ok(());
            };
            let mut all = self.group.observe(Some(group.clone()), asked);
            all.merge(&self.holdings.debts());
            all.merge(handover);
            match lock.release_if_unchanged(group, &all).await {
                Err(error) if error.is_conflict() => sleep(PAUSE_FOR_EACH).await,
                released => return released,
            }
        }
    }
}
