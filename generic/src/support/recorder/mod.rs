//! Kubernetes Events, as `kubectl describe` shows them.
//!
//! Recording never waits and never fails. One task writes the events, so they are best effort:
//!
//! - An event that equals an earlier one, note included, raises that one's count. Repeats are written after 1 s, then
//!   ever less often, and at least every 5 minutes.
//! - One object and reason get 25 distinct events at once, and then one a minute. The rest are dropped.
//! - At most 4,096 events wait, and 50 are written a second after the first 100.
//! - What waits at shutdown gets 2 s to be written.
//!
//! `remuda_events_dropped_total` counts what was lost. The events are core `v1`, like those of client-go's `record`
//! package, and need `create` and `patch` on `events`. Those about a cluster-scoped object go to `default`.

mod series;
mod sink;

use std::{fmt::Display, sync::Arc};

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use parking_lot::Mutex;
pub(crate) use sink::Sink;

use super::opaque_debug;

/// The limits of `events.k8s.io`, which serves the same objects.
const LONGEST_NOTE: usize = 1024;
const LONGEST_REASON: usize = 128;

/// Whether an event calls for attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum EventType {
    /// Things go as they should.
    Normal,
    /// Something is wrong.
    Warning,
}

/// Something that happened to an object.
#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    /// The object.
    pub regarding: ObjectReference,
    /// Whether it calls for attention.
    pub type_: EventType,
    /// What happened, for programs, such as `SecretMissing`. It is cut to 128 bytes.
    pub reason: String,
    /// What happened, for people. It is cut to 1,024 bytes. Whoever may list events can read it.
    pub note: String,
}

/// Records events; see [the module](self). Cheap to clone.
///
/// A handler's unit test needs no server:
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use remuda_generic::recorder::Recorder;
///
/// let (recorder, captured) = Recorder::capturing();
/// recorder.warning(&ConfigMap::default(), "Empty", "it has no data");
/// assert_eq!(captured.take()[0].reason, "Empty");
/// ```
#[derive(Clone)]
#[doc(alias = "EventRecorder")]
pub struct Recorder(Target);

#[derive(Clone)]
enum Target {
    Cluster { component: Arc<str>, sink: Arc<Sink> },
    Memory(Captured),
}

/// What a [capturing](Recorder::capturing) recorder was given.
#[derive(Debug, Clone, Default)]
pub struct Captured(Arc<Mutex<Vec<Report>>>);

impl Captured {
    /// The events since the last call, in order, with no repeat merged and none dropped.
    pub fn take(&self) -> Vec<Report> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Recorder {
    pub(crate) fn of(sink: Arc<Sink>, component: &str) -> Self {
        Self(Target::Cluster { component: component.into(), sink })
    }

    /// A recorder for tests, which keeps its events in memory.
    #[doc(alias = "FakeRecorder", alias = "NewFakeRecorder")]
    pub fn capturing() -> (Self, Captured) {
        let captured = Captured::default();
        (Self(Target::Memory(captured.clone())), captured)
    }

    /// Records that something happened to `object` as it should.
    pub fn normal(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: impl Display) {
        self.about(object.object_ref(&()), EventType::Normal, reason, &note);
    }

    /// Records that something is wrong with `object`.
    pub fn warning(&self, object: &impl Resource<DynamicType = ()>, reason: &str, note: impl Display) {
        self.about(object.object_ref(&()), EventType::Warning, reason, &note);
    }

    pub(crate) fn about(
        &self,
        regarding: ObjectReference,
        type_: EventType,
        reason: &str,
        note: &dyn Display,
    ) {
        self.record(Report { regarding, type_, reason: reason.to_owned(), note: note.to_string() });
    }

    /// Records an event about any object, typed or not.
    #[doc(alias = "Event", alias = "Eventf")]
    pub fn record(&self, mut report: Report) {
        report.reason = cut(report.reason, LONGEST_REASON);
        report.note = cut(report.note, LONGEST_NOTE);
        match &self.0 {
            Target::Cluster { component, sink } => sink.add(component, report),
            Target::Memory(captured) => captured.0.lock().push(report),
        }
    }
}

fn cut(text: String, longest: usize) -> String {
    const MARK: &str = "...";
    if text.len() <= longest {
        return text;
    }
    [&text[..text.floor_char_boundary(longest - MARK.len())], MARK].concat()
}

opaque_debug!(Recorder);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_text_is_cut_and_never_within_a_character() {
        assert_eq!(cut("a".repeat(8), 8), "aaaaaaaa");
        assert_eq!(cut("a".repeat(9), 8), "aaaaa...");
        assert_eq!(cut("é".repeat(5), 8), "éé...");
    }
}
