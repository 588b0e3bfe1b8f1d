use std::{str::FromStr, time::Duration};

use remuda_rest::{
    __private::{is_dns_label, is_dns_subdomain},
    Key,
};

use crate::Error;

/// client-go sees a renewal only when `renewTime` reaches another second, so its count may start this much early.
const LEAST_MARGIN: Duration = Duration::from_secs(1);

/// The Lease that a set of replicas competes for. It parses from `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[doc(alias = "LeaderElectionConfig")]
pub struct LeaderElection {
    pub(crate) lease: Key,
    pub(crate) timings: Timings,
}

/// The pace of an election. The defaults are those of Kubernetes' own controllers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timings {
    /// How long standbys wait for a leader that has gone silent, in whole seconds. 15 s.
    pub lease_duration: Duration,
    /// How long a leader works on without a renewal. At least 1 s less than the duration. 10 s.
    pub renew_deadline: Duration,
    /// How often a leader renews, and a standby looks. The deadline must be over 1.2 times this. 2 s.
    pub retry_period: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        let [lease_duration, renew_deadline, retry_period] = [15, 10, 2].map(Duration::from_secs);
        Self { lease_duration, renew_deadline, retry_period }
    }
}

impl Timings {
    fn check(&self) -> Result<(), String> {
        let Self { lease_duration: lease, renew_deadline: renew, retry_period: retry } = *self;
        if lease.subsec_nanos() != 0 || i32::try_from(lease.as_secs()).is_err() {
            Err(format!("the lease duration of {lease:?} is not a whole number of seconds below 2^31"))
        } else if lease.saturating_sub(renew) < LEAST_MARGIN {
            Err(format!(
                "the lease duration of {lease:?} must be at least 1s more than the renew deadline of {renew:?}"
            ))
        } else if retry < Duration::from_millis(10) {
            Err(format!("the retry period of {retry:?} must be at least 10ms"))
        } else if renew <= retry.saturating_add(retry / 5) {
            Err(format!(
                "the renew deadline of {renew:?} must be over 1.2 times the retry period of {retry:?}"
            ))
        } else {
            Ok(())
        }
    }
}

impl LeaderElection {
    /// An election on this Lease, which is created if need be. The namespace must exist.
    pub fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        let problem = if !is_dns_label(namespace) {
            format!("{namespace:?} is not a namespace; use up to 63 lower-case letters, digits or '-'")
        } else if !is_dns_subdomain(name) {
            format!("{name:?} is not a Lease's name; use up to 253 lower-case letters, digits, '-' or '.'")
        } else {
            return Ok(Self { lease: Key::namespaced(namespace, name), timings: Timings::default() });
        };
        Err(Error::InvalidElection(problem))
    }

    /// Sets the pace. Fails if two leaders could overlap, or if a leader could not renew in time.
    pub fn timings(self, timings: Timings) -> Result<Self, Error> {
        timings.check().map_err(Error::InvalidElection)?;
        Ok(Self { timings, ..self })
    }
}

impl FromStr for LeaderElection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::InvalidElection(format!("{text:?} names no Lease; write NAMESPACE/NAME"));
        text.split_once('/').ok_or_else(malformed).and_then(|(namespace, name)| Self::new(namespace, name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_lease_is_named() {
        assert_eq!("shop/a.b-c".parse::<LeaderElection>().unwrap().lease, Key::namespaced("shop", "a.b-c"));
        for bad in ["", "lease", "/lease", "shop/", "shop/a/b", "Shop/a", "a.b/c", "shop/a,b=c", "shop/a..b"]
        {
            assert!(bad.parse::<LeaderElection>().is_err(), "{bad}");
        }
    }

    #[test]
    fn timings_that_cannot_work_are_refused_with_the_cause() {
        let check = |millis: [u64; 3]| {
            let [lease_duration, renew_deadline, retry_period] = millis.map(Duration::from_millis);
            Timings { lease_duration, renew_deadline, retry_period }.check()
        };
        assert_eq!((Timings::default().check(), check([2000, 1000, 800])), (Ok(()), Ok(())));
        for (millis, cause) in [
            ([2500, 1000, 100], "whole number"),
            ([u64::MAX / 1000 * 1000, 1000, 100], "whole number"),
            ([0, 0, 0], "at least 1s more"),
            ([2000, 1500, 100], "at least 1s more"),
            ([2000, u64::MAX, 100], "at least 1s more"),
            ([2000, 1000, 0], "at least 10ms"),
            ([3000, 1200, 1000], "1.2 times"),
            ([3000, 1200, u64::MAX], "1.2 times"),
        ] {
            assert!(check(millis).unwrap_err().contains(cause), "{millis:?}");
        }
    }
}
