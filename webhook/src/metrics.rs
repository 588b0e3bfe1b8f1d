//! Prometheus metrics: the number and duration of reviews by webhook and outcome, and the certificate's expiry.

use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Labels = [(&'static str, String); 2];

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Allowed,
    Refused,
    Failed,
}

pub(crate) struct Metrics {
    requests: Family<Labels, Counter>,
    duration: Family<Labels, Histogram, fn() -> Histogram>,
    pub expiry: Gauge,
}

/// One webhook's series, in the order of [`Outcome`], so that counting a request needs no lookup by label.
pub(crate) struct Series([(Counter, Histogram); 3]);

impl Metrics {
    pub fn new() -> Self {
        Self {
            requests: Family::default(),
            duration: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0001, 4.0, 10))),
            expiry: Gauge::default(),
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("remuda_webhook");
        registry.register("requests", "Reviews that were answered", self.requests.clone());
        registry.register("request_duration_seconds", "Time until the answer", self.duration.clone());
        let expiry = "When the served certificate expires";
        registry.register("certificate_expiry_timestamp_seconds", expiry, self.expiry.clone());
    }

    /// `webhook` is a DNS name, which needs no escaping.
    pub fn series(&self, webhook: &str) -> Series {
        Series(["allowed", "refused", "failed"].map(|outcome| {
            let labels = [("webhook", webhook.to_owned()), ("outcome", outcome.to_owned())];
            let requests = self.requests.get_or_create(&labels).clone();
            (requests, self.duration.get_or_create(&labels).clone())
        }))
    }
}

impl Series {
    pub fn count(&self, outcome: Outcome, took: Duration) {
        let (requests, duration) = &self.0[outcome as usize];
        requests.inc();
        duration.observe(took.as_secs_f64());
    }
}
