//! Allowlists for the text that an explanation may copy from a readiness message or an API server's error. Any other
//! text could quote a Secret, and is left out.

/// The phrases of a readiness message. `#` stands for a count, and `*` for the name of a container or a finalizer.
const READINESS: &str = "\
    # of # available|# of # updated|# of # ready|# of # completed|# old replica left|# old replicas left|\
    # extra replica left|# extra replicas left|after # failed attempt|after # failed attempts|and it is paused|\
    and it is suspended|its new revision is not current yet|its controller has not seen generation # yet|it failed|\
    it has no status yet|it does not exist yet|it has not started|it is not ready|it is being deleted|\
    after its dependents|and the finalizer * holds it|the old object is being deleted|not scheduled|Unschedulable|\
    container * waits|container * is not ready|container * exited with code #|its load balancer has no address yet|\
    its volume is lost|it is not bound yet|and may be waiting for a Pod to use it|it is not signed yet|\
    it is not approved yet|status.ready is false|its phase is Failed|its phase is Pending|its rule cannot read it|\
    it has no condition Ready yet|it has no condition Available yet|it has no condition Established yet|\
    its status has no known sign of readiness|old replicas are left|status.readyToUse is false|status.error is set|\
    it has not finished|\
    BackoffLimitExceeded|DeadlineExceeded|PodFailurePolicy|FailedIndexes|MaxFailedIndexesExceeded|\
    ProgressDeadlineExceeded|FailedCreate|FailedDelete|CrashLoopBackOff|ImagePullBackOff|ErrImagePull|\
    ErrImageNeverPull|InvalidImageName|ContainerCreating|PodInitializing|CreateContainerConfigError|OOMKilled|Evicted";

/// The conditions that readiness goes by.
const CONDITIONS: &str = "\
    Stalled|Failed|Reconciling|Ready|Available|Succeeded|Complete|Programmed|Established|Healthy|Accepted|Degraded|\
    Error|Progressing|Applied|Deployed|Installed|Reconciled|Synced|NamesAccepted|DisruptionAllowed|Denied";

/// Kubernetes' `StatusReason` and `CauseType`. An admission webhook may put anything in their place.
const REASONS: &str = "\
    Unauthorized|Forbidden|NotFound|AlreadyExists|Conflict|Gone|Invalid|ServerTimeout|Timeout|TooManyRequests|\
    BadRequest|MethodNotAllowed|NotAcceptable|RequestEntityTooLarge|UnsupportedMediaType|InternalError|Expired|\
    ServiceUnavailable|FieldValueNotFound|FieldValueRequired|FieldValueDuplicate|FieldValueInvalid|\
    FieldValueNotSupported|FieldValueForbidden|FieldValueTooLong|FieldValueTooMany|FieldValueTypeInvalid|\
    FieldManagerConflict";

pub(super) fn known_reason(reason: &str) -> Option<&'static str> {
    REASONS.split('|').find(|known| *known == reason)
}

/// The start of a readiness message, up to the first phrase that is not on the allowlist.
pub(super) fn known_part(reason: &str) -> Option<String> {
    let parts = reason.split_inclusive([':', ',']);
    let known: String = parts.take_while(|part| is_known(part.trim_matches([':', ',', ' ']))).collect();
    Some(known.trim_end_matches([':', ',']).to_owned()).filter(|known| !known.is_empty())
}

fn is_known(part: &str) -> bool {
    let is_condition = part.split_once(" is ").is_some_and(|(name, state)| {
        CONDITIONS.split('|').any(|known| known == name) && matches!(state, "True" | "False" | "Unknown")
    });
    is_condition || READINESS.split('|').any(|pattern| fits(pattern, part))
}

fn fits(pattern: &str, part: &str) -> bool {
    let mut words = part.split(' ');
    let all_fit = pattern.split(' ').all(|wanted| {
        words.next().is_some_and(|word| match wanted {
            "#" => word.parse::<i64>().is_ok(),
            "*" => true,
            _ => word == wanted,
        })
    });
    all_fit && words.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_readiness_is_cut_where_somebody_elses_words_begin() {
        for (reason, known) in [
            ("0 of 1 completed, after 2 failed attempts", Some("0 of 1 completed, after 2 failed attempts")),
            ("BackoffLimitExceeded: Job has reached its limit", Some("BackoffLimitExceeded")),
            ("Ready is False: BadPassword: it failed", Some("Ready is False")),
            ("0 of 1 completed hunter2", None),
            ("its phase is hunter2", None),
        ] {
            assert_eq!(known_part(reason).as_deref(), known);
        }
    }
}
