//! How long certificates last, and how long each handover takes.

use std::time::Duration;

use crate::Error;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The times that a [`WebhookServer`](crate::WebhookServer) goes by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timings {
    /// How long a certificate in the Secret is valid. It is renewed after two thirds. The default is 90 days.
    pub certificate_lifetime: Duration,
    /// The same for its CA. The default is 3 years.
    pub ca_lifetime: Duration,
    /// How long a new CA is in every `caBundle` before it is used. The old one stays 30 times as long. The default is 10 s.
    pub overlap: Duration,
    /// How long the operator goes on after its shutdown signal, until the Service has dropped it. The default is 5 s.
    pub linger: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        Self {
            certificate_lifetime: DAY * 90,
            ca_lifetime: DAY * 3 * 365,
            overlap: remuda_operator::__private::DEFAULT_OVERLAP,
            linger: Duration::from_secs(5),
        }
    }
}

impl Timings {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let least = self.overlap.saturating_mul(10).max(Duration::from_secs(6));
        let fits = |lifetime| (least..=DAY * 36_500).contains(&lifetime);
        if self.overlap >= Duration::from_millis(100)
            && fits(self.certificate_lifetime)
            && fits(self.ca_lifetime)
        {
            return Ok(());
        }
        let rule =
            "the overlap must be at least 100 ms, and each lifetime from 6 s and 10 overlaps to 100 years";
        Err(Error::Invalid(rule.to_owned()))
    }
}
