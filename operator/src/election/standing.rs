//! Where this process stands in the election, for the factory, the probes and the metrics.

use std::{fmt, time::Instant};

use prometheus_client::{collector::Collector, encoding::DescriptorEncoder, metrics::MetricType};
use remuda_generic::ClientError;
use tokio::sync::watch;

use crate::Loss;

#[derive(Debug)]
pub(crate) enum Standing {
    /// There is no election, or its first attempt has not ended.
    Undecided,
    /// With the reason why the last attempt could not be made.
    Standby(Option<ClientError>),
    Leading {
        until: Instant,
    },
    /// One of the replicas that share the work.
    Sharing {
        until: Instant,
        buckets: usize,
        leads: bool,
    },
    Lost(Loss),
}

impl Standing {
    /// Until when it may work without another renewal.
    pub fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Leading { until } | Self::Sharing { until, .. } => Some(*until),
            Self::Undecided | Self::Standby(_) | Self::Lost(_) => None,
        }
    }

    pub fn may_work(&self) -> bool {
        self.deadline().is_some_and(|until| Instant::now() < until)
    }

    /// Moves a shard's deadline on. A renewal that comes late revives nothing: the factory may have seen the deadline pass.
    pub fn prolong(&mut self, deadline: Instant) {
        match self {
            Self::Sharing { until, .. } if Instant::now() < *until => *until = deadline.max(*until),
            _ => {}
        }
    }

    fn leads(&self) -> bool {
        self.may_work() && !matches!(self, Self::Sharing { leads: false, .. })
    }
}

/// The gauge of Kubernetes' own components, under its name there.
#[derive(Debug)]
pub(super) struct LeaderGauge {
    pub name: String,
    pub standing: watch::Receiver<Standing>,
}

impl Collector for LeaderGauge {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let help = "1 while this process leads, and 0 otherwise";
        let leads = i64::from(self.standing.borrow().leads());
        encoder
            .encode_descriptor("leader_election_master_status", help, None, MetricType::Gauge)?
            .encode_family(&[("name", self.name.as_str())])?
            .encode_gauge(&leads)
    }
}
