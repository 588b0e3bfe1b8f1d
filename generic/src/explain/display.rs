//! The `Display` text of each part of an explanation, as `/explain` prints it for a person.

use std::fmt::{self, Display, Formatter};

use k8s_openapi::jiff::Timestamp;

use super::{
    Awaited, CacheFault, Child, ChildState, Concern, Denier, Failure, Finalizer, Outcome, Presence, Read,
    Request, State, Urgency, Waking,
};
use crate::{cache::Phase, controller::Slowdown, support::resource_label};

/// Such as `12:00:05Z (in 4.2s)`.
struct Moment(Timestamp);

impl Display for Moment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ahead = self.0.duration_since(Timestamp::now()).as_secs_f64();
        match ahead > 0.0 {
            true => write!(f, "{:.0} (in {ahead:.1}s)", self.0),
            false => write!(f, "{:.0} ({:.1}s ago)", self.0, ahead.abs()),
        }
    }
}

impl Display for State {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running { since, handler } => {
                write!(f, "running since {}", Moment(*since))?;
                handler.iter().try_for_each(|handler| write!(f, ", now in handler {handler}"))
            }
            Self::Queued { since, cause, depth } => {
                write!(
                    f,
                    "queued since {} for a free worker, with {depth} in all; cause: {cause}",
                    Moment(*since)
                )
            }
            Self::BackingOff { until, failures } => {
                write!(f, "backing off until {}; failed runs in a row: {failures}", Moment(*until))
            }
            Self::Held { until, why } => write!(f, "held until {}, since {why}", Moment(*until)),
            Self::Waiting { awaited, until } => {
                write!(f, "waiting for {awaited}")?;
                until.iter().try_for_each(|until| write!(f, ", until {}", Moment(*until)))
            }
            Self::Elsewhere { replica: Some(replica) } => write!(f, "replica {replica} has it; ask there"),
            Self::Elsewhere { replica: None } => f.write_str("no replica is known to have it just now"),
            Self::Idle => f.write_str("idle, until something that it depends on changes"),
            Self::OutOfScope => f.write_str("its namespace is not one that this process watches"),
            Self::NoHandler => f.write_str("this process caches the kind, and has no handler for it"),
            Self::Stopped => f.write_str("this process is shutting down"),
        }
    }
}

impl Display for Slowdown {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StatusLoop => {
                "it is in a status loop: each run writes another status, which wakes it again"
            }
            Self::SharedLoop => "it is in a status loop with other keys: they keep waking each other",
            Self::Writes => {
                "it keeps writing, and now runs once a second; another writer may be undoing its work"
            }
        })
    }
}

impl Display for Awaited {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Start => "the handlers to start, which follows the caches' first lists and any election",
            Self::Cache => "the cache of its kind to fill",
            Self::Namespace => "its namespace to be listed",
            Self::Children => "a change in a child that is not ready",
            Self::Finalizers => "its finalizers to be removed",
            Self::Timer => "the time that was asked for",
        })
    }
}

impl Display for Presence {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present => f.write_str("exists"),
            Self::Deleting { since: Some(since) } => write!(f, "being deleted since {}", Moment(*since)),
            Self::Deleting { since: None } => f.write_str("being deleted"),
            Self::Absent => f.write_str("not in the cache"),
        }
    }
}

impl Display for Urgency {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Failing => "failing",
            Self::Stuck => "stuck",
            Self::Hot => "hot",
            Self::Waiting => "waiting",
        })
    }
}

impl Display for Finalizer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.handler {
            Some(handler) => write!(f, "{}, which handler {handler} owns", self.name),
            None => write!(f, "{}, which no handler here owns", self.name),
        }
    }
}

impl Display for Concern {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed { handler, failure } => write!(f, "handler {handler}: {failure}"),
            Self::Refused { request } => write!(f, "a request of the failed run was refused: {request}"),
            Self::Failing { failures } => write!(f, "failed runs in a row: {failures}; see the log"),
            Self::Unready { child, held: 0 } => write!(f, "child {child}"),
            Self::Unready { child, held } => {
                write!(f, "child {child}; children of later stages that wait for it: {held}")
            }
            Self::Finalizer { finalizer } => write!(f, "its deletion is held by the finalizer {finalizer}"),
            Self::LongRun { handler: Some(handler), seconds } => {
                write!(f, "its run has taken {seconds}s, and handler {handler} has not returned")
            }
            Self::LongRun { handler: None, seconds } => write!(f, "its run has taken {seconds}s"),
            Self::Parked => f.write_str("it cannot run until its namespace can be listed"),
            Self::Slowed { why, status_fields } if status_fields.is_empty() => write!(f, "{why}"),
            Self::Slowed { why, status_fields } => {
                write!(f, "{why}; what changes: {}", status_fields.join(", "))
            }
            Self::Frequent { runs } => write!(f, "it ran {runs} times in a minute"),
            Self::NotYet { handler } => write!(f, "handler {handler} is not done yet"),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { action, code, reason, denier, fields } => {
                write!(f, "cannot {action}: {code}")?;
                reason.iter().try_for_each(|reason| write!(f, " {reason}"))?;
                denier.iter().try_for_each(|denier| write!(f, "; {denier}"))?;
                fields.iter().try_for_each(|fault| write!(f, "; {}: {}", fault.field, fault.reason))
            }
            Self::Unanswered { action, why } => write!(f, "cannot {action}: {why}"),
            Self::Cache { resource, cause } => write!(f, "the cache of {resource} is failing: {cause}"),
            Self::Undecodable { object, field } => {
                write!(
                    f,
                    "{} does not fit its Rust type at {field}",
                    object.as_deref().unwrap_or("an object")
                )
            }
            Self::Fight { object, field, manager: Some(manager) } => {
                write!(f, "a fight: manager \"{manager}\" keeps changing {field} of {object}")
            }
            Self::Fight { object, field, manager: None } => {
                write!(f, "a fight: another writer keeps changing {field} of {object}")
            }
            Self::Declined { message } => f.write_str(message),
            Self::Overdue => f.write_str("it passed its deadline, and was cancelled"),
            Self::Panicked => f.write_str("it panicked; the message is on standard error"),
            Self::Noted { note } => write!(f, "{note}; the log has the error's text"),
            Self::Other => f.write_str("an error of its own, whose text is in the log"),
        }
    }
}

impl Display for Denier {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rbac => "no role grants the operator this right, and the log shows how to declare it",
            Self::Quota => "a ResourceQuota forbids it",
            Self::Admission => "an admission webhook or policy refused it",
            Self::TerminatingNamespace => "the namespace is being deleted",
        })
    }
}

impl Display for CacheFault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&resource_label(&self.resource))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in namespace {namespace}"))?;
        self.cluster.iter().try_for_each(|cluster| write!(f, " of cluster {cluster}"))?;
        write!(f, ": {}", self.failure)
    }
}

impl Display for Child {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        let phase = match self.phase {
            Phase::Rollout => "",
            Phase::Teardown => " (of the teardown)",
            Phase::Deletion => " (to be deleted)",
        };
        write!(f, "{}{dot}{} {}{phase}: {}", self.kind, self.group, self.key, self.state)
    }
}

impl Display for ChildState {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let see = "see its status";
        match self {
            Self::Failed { why } => write!(f, "failed ({})", why.as_deref().unwrap_or(see)),
            Self::InProgress { why } => write!(f, "not ready ({})", why.as_deref().unwrap_or(see)),
            Self::Missing => f.write_str("does not exist"),
            Self::Held => f.write_str("held back until its stage comes"),
            Self::Unpruned => {
                f.write_str("no longer desired, and kept until the other children are ready or gone")
            }
            Self::Unknown => f.write_str("readiness unknown"),
            Self::Ready => f.write_str("ready"),
        }
    }
}

impl Display for Waking {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.cause, if self.is_own_write { " (by this key's own write)" } else { "" })
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "still running",
            Self::Succeeded => "ok",
            Self::Skipped => "skipped",
            Self::NotYet => "not done yet",
            Self::Stale => "worked from stale data",
            Self::Failed => "failed",
        })
    }
}

impl Display for Read {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Object { resource, key } => write!(f, "cached {} {key}", resource_label(resource)),
            Self::List { resource, namespace, has_selector } => {
                let which = if *has_selector { "a selection of" } else { "all" };
                write!(f, "{which} cached {}", resource_label(resource))?;
                namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
            }
            Self::Index { resource, index } => {
                write!(f, "cached {} by index {index}", resource_label(resource))
            }
            Self::Request(request) => request.fmt(f),
        }
    }
}

impl Display for Request {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, resource_label(&self.resource))?;
        self.subresource.iter().try_for_each(|subresource| write!(f, "/{subresource}"))?;
        self.key.iter().try_for_each(|key| write!(f, " {key}"))?;
        f.write_str(if self.is_dry_run { " (dry run)" } else { "" })?;
        match self.code {
            Some(403) => f.write_str(": 403 Forbidden"),
            Some(code) => write!(f, ": {code}"),
            None => f.write_str(": no answer"),
        }
    }
}
