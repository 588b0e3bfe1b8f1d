//! Reads and writes the fields of a Lease as client-go does, and the annotation that holds a [`Handover`]. No I/O.

use std::time::Duration;

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::ResourceExt;
use remuda_generic::__private::Handover;

use super::machine::Context;
use crate::Loss;

/// Says how far the next holder's caches must catch up. In the Lease of an election or a group, the text starts with the
/// Lease's `acquireTime` in microseconds.
pub(crate) const HANDOVER: &str = "remuda/handover";

pub(crate) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// How `identity` has lost the Lease, or `None` if it is the holder.
pub(crate) fn loss(lease: &Lease, identity: &str) -> Option<Loss> {
    let Some(holder) = holder(lease) else { return Some(Loss::Cleared) };
    (holder != identity).then(|| Loss::TakenBy(holder.to_owned()))
}

/// How long other replicas must wait after a renewal. `default` applies if the Lease does not say.
pub(crate) fn duration(lease: &Lease, default: Duration) -> Duration {
    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
    seconds.map_or(default, |seconds| Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

/// The Lease after this replica has acquired or renewed it. `seen` is the Lease as it was read, if it exists.
pub(crate) fn claimed(seen: Option<&Lease>, duration: Duration, cx: &Context) -> Lease {
    let mut lease = seen.cloned().unwrap_or_default();
    lease.metadata.name = Some(cx.lease.name().to_owned());
    let spec = lease.spec.get_or_insert_default();
    spec.lease_duration_seconds = Some(duration.as_secs().try_into().unwrap_or(i32::MAX));
    spec.renew_time = Some(MicroTime(cx.readings.wall_clock));
    if seen.and_then(holder) != Some(&cx.identity) {
        spec.holder_identity = Some(cx.identity.clone());
        spec.acquire_time = Some(MicroTime(cx.readings.wall_clock));
        spec.lease_transitions =
            Some(spec.lease_transitions.unwrap_or(0).saturating_add(seen.is_some().into()));
        lease.annotations_mut().remove(HANDOVER);
    }
    lease
}

/// The Lease after this replica has released it, or `None` if the replica does not hold it.
pub(crate) fn released(mut lease: Lease, handover: &Handover, cx: &Context) -> Option<Lease> {
    let spec = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&cx.identity))?;
    spec.holder_identity = Some(String::new());
    spec.lease_duration_seconds = Some(1);
    spec.acquire_time = Some(MicroTime(cx.readings.wall_clock));
    spec.renew_time = Some(MicroTime(cx.readings.wall_clock));
    set_handover(&mut lease, handover);
    Some(lease)
}

/// The `acquireTime` changes with each new holder and each release. So it exposes an outdated handover, which a client
/// that does not know the annotation leaves in place.
fn acquire_time(lease: &Lease) -> Option<String> {
    Some(lease.spec.as_ref()?.acquire_time.as_ref()?.0.as_microsecond().to_string())
}

pub(crate) fn set_handover(lease: &mut Lease, handover: &Handover) {
    let text = format!("{} {handover}", acquire_time(lease).unwrap_or_default());
    lease.annotations_mut().insert(HANDOVER.to_owned(), text);
}

/// The handover that the Lease's last release, or the claim after that release, has recorded.
pub(crate) fn handover(lease: &Lease) -> Handover {
    let recorded = lease.annotations().get(HANDOVER).and_then(|text| text.split_once(' '));
    let current = recorded.filter(|(written_at, _)| Some(*written_at) == acquire_time(lease).as_deref());
    current.map_or_else(Handover::unknown, |(_, text)| Handover::parse(text))
}
