//! Waits for the Lease, keeps it, and parts with it.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use remuda_generic::{
    __private::{Handover, announce, note_replicas},
    ClientError, Key, SharedControllerFactory,
};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    Expiry, Standing,
    lock::{Lock, holder},
};
use crate::{Error, Loss};

pub(crate) const RACE_PAUSE: Duration = Duration::from_millis(200);
/// The least time for releasing. After the default drain it still fits a pod's 30 s.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(4);

/// What becomes of the Lease when the process stops competing.
pub(crate) enum Parting {
    /// With what the next owner must catch up with.
    Release(Handover),
    /// A handler was cut short, and the next leader must not meet what is left of it.
    LetExpire,
}

pub(super) struct Campaign<'a> {
    lock: &'a Lock,
    factory: &'a SharedControllerFactory,
    standing: watch::Sender<Standing>,
    expiry: Expiry,
    /// Whether a claim was ever sent. One that got no answer may still have won.
    claimed: bool,
    /// Why renewing has failed since it last succeeded.
    last_error: Option<ClientError>,
}

impl<'a> Campaign<'a> {
    pub fn new(
        lock: &'a Lock,
        factory: &'a SharedControllerFactory,
        standing: watch::Sender<Standing>,
    ) -> Self {
        Self { lock, factory, standing, expiry: Expiry::default(), claimed: false, last_error: None }
    }

    /// Competes until told how to part. `won` hears what the last leader left. If the Lease is lost first, calls
    /// `stop_work` at once.
    pub async fn run(
        mut self,
        won: oneshot::Sender<Handover>,
        parting: oneshot::Receiver<Parting>,
        stop_work: impl FnOnce(),
    ) -> Result<(), Error> {
        let lock = self.lock;
        let compete = async {
            let (lease, sent) = self.acquire().await;
            drop(won.send(self.expiry.inherited()));
            self.hold(lease, sent).await
        };
        let ended = tokio::select! {
            biased;
            parting = parting => Ok(parting.unwrap_or(Parting::LetExpire)),
            loss = compete => Err(loss),
            never = lock.watch() => match never {},
        };
        let led = matches!(*self.standing.borrow(), Standing::Leading { .. });
        let loss = match ended {
            Err(loss) => loss,
            Ok(_) if led && !self.standing.borrow().may_work() => self.not_renewed(),
            Ok(parting) => {
                self.standing.send_replace(Standing::Standby(None));
                if self.claimed {
                    part(lock, parting, async |handover| lock.release(handover).await).await;
                }
                return Ok(());
            }
        };
        self.standing.send_replace(Standing::Lost(loss.clone()));
        stop_work();
        Err(Error::LeadershipLost { lease: lock.key.clone(), loss })
    }

    /// Returns the Lease once it is ours, with the time at which the claim was sent.
    async fn acquire(&mut self) -> (Lease, Instant) {
        let lock = self.lock;
        tracing::info!(lease = %lock.key, identity = lock.identity, "competing for the Lease");
        loop {
            let began = Instant::now();
            let problem = match self.try_acquire().await {
                Ok(Some(won)) => return won,
                Ok(None) => None,
                Err(error) if is_lost_race(&error) => {
                    // See who won, without spinning if the server keeps answering so.
                    sleep(RACE_PAUSE).await;
                    lock.changed.notify_one();
                    None
                }
                Err(error) => Some(error),
            };
            let failed = matches!(*self.standing.borrow(), Standing::Standby(Some(_)));
            if let Some(error) = problem.as_ref().filter(|_| !failed) {
                announce(format_args!("{error} (retrying)"));
            }
            self.standing.send_replace(Standing::Standby(problem));

            let poll = Instant::now() + lock.timings.retry_period.mul_f64(1.0 + fastrand::f64() / 5.0);
            let expiry = self.expiry.free_at().filter(|at| *at > began);
            drop(timeout_at(expiry.map_or(poll, |expiry| expiry.min(poll)), lock.changed.notified()).await);
        }
    }

    async fn try_acquire(&mut self) -> Result<Option<(Lease, Instant)>, ClientError> {
        let seen = self.lock.read().await?;
        let is_taken = self.expiry.observe(self.lock, seen.as_ref()) > Instant::now();
        let leader = seen.as_ref().and_then(holder).filter(|_| is_taken);
        note_replicas(self.factory, || {
            Vec::from_iter(leader.map(|leader| (leader.to_owned(), |_: &Key| true)))
        });
        if is_taken {
            return Ok(None);
        }
        self.claimed = true;
        let sent = Instant::now();
        Ok(Some((self.lock.claim(seen.as_ref()).await?, sent)))
    }

    async fn hold(&mut self, mut lease: Lease, mut sent: Instant) -> Loss {
        let deadline = self.lock.timings.renew_deadline;
        self.standing.send_replace(Standing::Leading { until: (sent + deadline).into_std() });
        tracing::info!(lease = %self.lock.key, identity = self.lock.identity, "leading");
        loop {
            (lease, sent) = tokio::select! {
                biased;
                () = sleep_until(sent + deadline) => return self.not_renewed(),
                renewed = self.renew(&lease, sent) => match renewed {
                    Ok(renewed) => renewed,
                    Err(loss) => return loss,
                },
            };
            // A renewal that comes late revives nothing: the factory may have seen the deadline pass.
            let extended = self.standing.send_if_modified(|standing| {
                let in_time = standing.may_work();
                if in_time {
                    *standing = Standing::Leading { until: (sent + deadline).into_std() };
                }
                in_time
            });
            if !extended {
                return self.not_renewed();
            }
            self.last_error = None;
        }
    }

    /// Tries once each retry period, and at once when somebody else touches the Lease.
    async fn renew(&mut self, lease: &Lease, mut sent: Instant) -> Result<(Lease, Instant), Loss> {
        let lock = self.lock;
        loop {
            drop(timeout_at(sent + lock.timings.retry_period, lock.changed.notified()).await);
            sent = Instant::now();
            let renewed = match lock.claim(Some(lease)).await {
                Err(error) if is_lost_race(&error) || error.is_not_found() => match lock.read().await {
                    Ok(Some(live)) if !lock.is_ours(&live) => {
                        return Err(
                            holder(&live).map_or(Loss::Cleared, |other| Loss::TakenBy(other.to_owned()))
                        );
                    }
                    Ok(live) => lock.claim(live.as_ref()).await,
                    Err(error) => Err(error),
                },
                renewed => renewed,
            };
            match renewed {
                Ok(lease) => return Ok((lease, sent)),
                Err(error) => {
                    tracing::warn!("{error} (retrying until the renew deadline)");
                    self.last_error = Some(error);
                }
            }
        }
    }

    fn not_renewed(&self) -> Loss {
        Loss::NotRenewed { deadline: self.lock.timings.renew_deadline, last_error: self.last_error.clone() }
    }
}

/// Calls `release` if the parting allows it, and says why if a Lease is left to expire.
pub(crate) async fn part(
    lock: &Lock,
    parting: Parting,
    release: impl AsyncFnOnce(&Handover) -> Result<(), ClientError>,
) {
    let patience = RELEASE_TIMEOUT.max(lock.timings.retry_period);
    let why = match parting {
        Parting::LetExpire => "a handler may have been cut short".to_owned(),
        Parting::Release(handover) => match timeout(patience, release(&handover)).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer from the API server within {patience:?}"),
        },
    };
    tracing::warn!(lease = %lock.key, "leaving the Lease to expire: {why}");
}

/// Whether somebody wrote the Lease between our read and our write. If they created it, our write lacks a version.
pub(crate) fn is_lost_race(error: &ClientError) -> bool {
    let causes = error.status().and_then(|status| status.details.as_ref()).map(|details| &details.causes);
    error.is_conflict()
        || error.is_already_exists()
        || causes.into_iter().flatten().any(|cause| cause.field == "metadata.resourceVersion")
}
