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
    Lost(Loss),
}

impl Standing {
    pub fn may_work(&self) -> bool {
        matches!(self, Self::Leading { until } if Instant::now() < *until)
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
        let leads = i64::from(self.standing.borrow().may_work());
        encoder
            .encode_descriptor("leader_election_master_status", help, None, MetricType::Gauge)?
            .encode_family(&[("name", self.name.as_str())])?
            .encode_gauge(&leads)
    }
}
