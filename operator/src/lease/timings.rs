//! The three durations that govern a Lease, and the rules that keep two holders from overlapping.

use std::time::Duration;

/// client-go sees a renewal only when `renewTime` reaches another second, so its wait may start this much early.
const LEAST_MARGIN: Duration = Duration::from_secs(1);

/// The timings of leader election or sharding. The defaults are those of Kubernetes' own controllers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timings {
    /// How long standbys wait after the last renewal that they saw, in whole seconds. The default is 15 s.
    pub lease_duration: Duration,
    /// How long a leader may work without a renewal: at least 1 s less than the lease duration. The default is 10 s.
    pub renew_deadline: Duration,
    /// How often a leader renews and a standby polls. The renew deadline must be over 1.2 times this. The default is 2 s.
    pub retry_period: Duration,
}

impl Default for Timings {
    fn default() -> Self {
        let [lease_duration, renew_deadline, retry_period] = [15, 10, 2].map(Duration::from_secs);
        Self { lease_duration, renew_deadline, retry_period }
    }
}

impl Timings {
    pub(crate) fn check(&self) -> Result<(), String> {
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

#[cfg(test)]
mod tests {
    use super::*;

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
