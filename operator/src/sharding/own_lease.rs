//! Tracks the writes of a shard's own Lease, and decides when the heartbeat renews it. No I/O.
//!
//! A round lists the Leases and may write three of them, so under a slow etcd it takes several times as long as a leader's
//! renewal. The heartbeat needs one request, as a leader does. It repeats what the last round wrote, and decides nothing.

use std::time::Instant;

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use remuda_generic::ClientError;

use crate::lease::machine::{Context, Response, is_lost_race};

#[derive(Default)]
pub(super) struct OwnLease {
    /// The Lease after the last successful write, and when the response came. `None` once it is known to have changed since.
    latest: Option<(Lease, Instant)>,
    /// When the last successful write was sent.
    pub renewed: Option<Instant>,
    /// When the write in flight was sent. A round and the heartbeat never write at once, since they would conflict.
    pub in_flight: Option<Instant>,
    /// After a failed write, the heartbeat waits until this time.
    retry_at: Option<Instant>,
}

impl OwnLease {
    /// Stops the heartbeat, because the Lease is gone or has another holder.
    pub fn forget(&mut self) {
        *self = Self { in_flight: self.in_flight, ..Self::default() };
    }

    /// The Lease after the last successful write, if a list that was sent at `asked` may have missed that write.
    pub fn written_since(&self, asked: Instant) -> Option<Lease> {
        self.latest.as_ref().filter(|(_, answered)| *answered > asked).map(|(lease, _)| lease.clone())
    }

    /// Returns the Lease to send.
    pub fn begin_write(&mut self, mut lease: Lease, cx: &Context) -> Lease {
        self.in_flight = Some(cx.now());
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(cx.readings.wall_clock));
        lease
    }

    pub fn end_write(&mut self, response: Response, cx: &Context) -> Result<(), ClientError> {
        let sent = self.in_flight.take();
        let mut written = response.inspect_err(|error| {
            self.retry_at = sent.map(|sent| sent + cx.timings.retry_period);
            self.latest.take_if(|_| is_lost_race(error) || error.is_not_found());
        })?;
        self.latest = written.pop().map(|lease| (lease, cx.now()));
        self.renewed = sent;
        Ok(())
    }

    /// When the heartbeat should renew the Lease, unless a round does so first.
    pub fn heartbeat_at(&self, cx: &Context) -> Option<Instant> {
        self.latest.as_ref().filter(|_| self.in_flight.is_none())?;
        // A round should renew after one retry period. It gets an eighth of the time from then until the deadline to do so,
        // which is 1 s by default.
        let grace = cx.timings.renew_deadline.saturating_sub(cx.timings.retry_period) / 8;
        Some(self.renewed? + cx.timings.retry_period + grace).max(self.retry_at)
    }

    /// Returns the Lease to send.
    pub fn begin_heartbeat(&mut self, cx: &Context) -> Option<Lease> {
        let (lease, _) = self.latest.clone()?;
        Some(self.begin_write(lease, cx))
    }
}
