//! Whether this replica may work under its Lease. The Lease driver publishes it for the factory, probes and metrics.

use std::{fmt, time::Instant};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use remuda_generic::{__private::Buckets, ClientError};
use tokio::sync::watch;

use crate::Loss;

#[derive(Debug, Clone)]
pub(crate) enum Status {
    /// The operator uses no Lease, or its first attempt at the Lease has not ended.
    Undecided,
    /// Waits for the Lease. Holds the error if the last attempt failed.
    Standby(Option<ClientError>),
    /// A leader or a shard, which may work until `until` without another renewal. Only a shard counts `buckets`.
    Active {
        until: Instant,
        is_leader: bool,
        buckets: usize,
    },
    Lost(Loss),
}

impl Status {
    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Active { until, .. } = self { Some(*until) } else { None }
    }

    pub fn may_work(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|until| now < until)
    }

    pub fn has_expired(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|until| until <= now)
    }
}

/// Reports the status of the Lease `name` in `/metrics`.
#[derive(Debug)]
pub(crate) struct LeaseGauges {
    pub name: String,
    pub is_sharded: bool,
    pub status: watch::Receiver<Status>,
}

impl Collector for LeaseGauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (is_leader, buckets) = match *self.status.borrow() {
            Status::Active { until, is_leader, buckets } if Instant::now() < until => (is_leader, buckets),
            _ => (false, 0),
        };
        let labels = [("name", self.name.as_str())];
        // Kubernetes' own components use this name.
        let help = "1 while this process leads, and 0 otherwise";
        let mut gauge =
            encoder.encode_descriptor("leader_election_master_status", help, None, MetricType::Gauge)?;
        gauge.encode_family(&labels)?.encode_gauge(&i64::from(is_leader))?;
        if self.is_sharded {
            let help = "The part of all keys that this process may run, from 0 to 1";
            let mut gauge = encoder.encode_descriptor("remuda_shard_share", help, None, MetricType::Gauge)?;
            gauge.encode_family(&labels)?.encode_gauge(&(buckets as f64 / Buckets::COUNT as f64))?;
        }
        Ok(())
    }
}
