//! The reflector and the catch-up, one decision at a time. `remuda-operator` runs both in a simulation.

use std::time::Duration;

use kube::core::Status;
use remuda_rest::{__private::EventType, ErrorKind};
use tokio::time::Instant;

use super::{ReflectorEvent as Event, ReflectorRequest as Request, *};
use crate::{ClientError, Timeouts, cache::RequiredVersions};

const SECOND: Duration = Duration::from_secs(1);
const OPENED: Event<'_> = Event::WatchOpened { is_held: false, is_awaited: true };

fn refused(code: u16, reason: &str) -> ClientError {
    ClientError::new("watch", ErrorKind::Refused(Status::failure("", reason).with_code(code).boxed()))
}

fn cut() -> ClientError {
    ClientError::new("watch", ErrorKind::Connection("reset".to_owned()))
}

fn ended(error: ClientError) -> Event<'static> {
    Event::WatchEnded { error: Some(error), is_pinged: true }
}

fn listed(version: &str) -> Event<'static> {
    Event::Listed { version: version.to_owned(), count: 2 }
}

struct Rig {
    reflector: Reflector,
    now: Instant,
    effects: Vec<ReflectorEffect>,
}

impl Rig {
    fn listing(has_dynamic_namespaces: bool) -> Self {
        let reflector = Reflector::new(Timeouts::default(), has_dynamic_namespaces, 1);
        let mut rig = Self { reflector, now: Instant::now(), effects: Vec::new() };
        assert_eq!(rig.send([Event::Woke]), Some(Request::List));
        rig
    }

    /// Watching from version 10, at which there are two objects.
    fn watching(has_dynamic_namespaces: bool) -> Self {
        let mut rig = Self::listing(has_dynamic_namespaces);
        assert!(matches!(rig.send([listed("10"), OPENED]), Some(Request::ReadWatch { .. })));
        rig
    }

    /// The request after the last of the events. `effects` collects those of all of them.
    fn send<'a>(&mut self, events: impl IntoIterator<Item = Event<'a>>) -> Option<Request> {
        self.effects.clear();
        events.into_iter().fold(None, |_, event| {
            let step = self.reflector.handle(event, self.now)?;
            self.effects.extend(step.effects);
            Some(step.request)
        })
    }

    fn has_committed(&self) -> bool {
        self.effects.iter().any(|effect| matches!(effect, ReflectorEffect::CommitList(_)))
    }

    fn severity(&self) -> Option<Severity> {
        self.effects.iter().rev().find_map(|effect| match effect {
            ReflectorEffect::ReportFailure(_, severity) => Some(*severity),
            _ => None,
        })
    }
}

fn watches_from(request: Option<Request>, expected: &str) -> bool {
    matches!(request, Some(Request::OpenWatch { version, .. }) if version == expected)
}

#[test]
fn a_first_list_is_committed_only_once_its_watch_is_open() {
    let mut rig = Rig::listing(false);
    assert!(watches_from(
        rig.send([listed("10"), Event::Failed(refused(403, "Forbidden")), Event::Woke]),
        "10"
    ));
    assert!(!rig.has_committed());
    rig.send([OPENED]);
    assert!(rig.has_committed());
}

#[test]
fn a_first_list_that_waited_through_failures_is_dropped_if_a_newer_one_was_requested() {
    let mut rig = Rig::listing(false);
    rig.send([listed("10"), Event::Failed(refused(403, "Forbidden")), Event::Woke, Event::RelistRequested]);
    assert_eq!(rig.send([OPENED]), Some(Request::List));
    assert!(!rig.has_committed());
}

#[test]
fn a_broken_watch_resumes_from_its_last_event_unless_the_server_was_restored() {
    for was_restored in [false, true] {
        let mut rig = Rig::watching(false);
        assert!(watches_from(
            rig.send([Event::Received(EventType::Added, "11"), ended(cut()), Event::Woke]),
            "11"
        ));
        assert_eq!(rig.severity(), Some(Severity::Routine));
        assert_eq!(rig.send([OPENED]), Some(Request::CheckForRestore { version: 11, count: 3 }));
        assert_eq!(rig.send([Event::RestoreChecked { was_restored }]) == Some(Request::List), was_restored);
    }
}

#[test]
fn an_expired_version_and_a_run_of_unexplained_failures_lead_to_a_list() {
    assert_eq!(Rig::watching(false).send([ended(refused(410, "Expired")), Event::Woke]), Some(Request::List));

    let mut rig = Rig::watching(false);
    rig.send([ended(refused(500, "InternalError")), Event::Woke]);
    let lists = [(); 4].map(|()| {
        rig.send([Event::Failed(refused(500, "InternalError")), Event::Woke]) == Some(Request::List)
    });
    assert_eq!(lists, [false, false, false, true]);
}

#[test]
fn a_revoked_permission_suspends_only_a_cache_whose_namespaces_change() {
    for (is_dynamic, severity) in [(true, Severity::Revoked), (false, Severity::Failing)] {
        let mut rig = Rig::watching(is_dynamic);
        assert_eq!(
            rig.send([ended(refused(403, "Forbidden")), Event::Woke]) == Some(Request::List),
            is_dynamic
        );
        assert_eq!(rig.severity(), Some(severity));
    }
}

#[test]
fn a_target_is_tried_with_two_replays_and_then_a_list() {
    let mut rig = Rig::watching(false);
    let mut request = rig.send([Event::TargetRaised(20, None)]);
    for _ in 0..2 {
        assert!(matches!(request, Some(Request::OpenWatch { is_replay: true, .. })), "{request:?}");
        rig.send([OPENED, Event::RestoreChecked { was_restored: false }]);
        rig.now += 3 * SECOND;
        request = rig.send([Event::WatchEnded { error: None, is_pinged: true }]);
    }
    assert_eq!(request, Some(Request::List));
}

#[test]
fn a_snapshot_is_skipped_to_only_when_the_watch_has_exactly_its_objects() {
    let mut rig = Rig::watching(false);
    let snapshot = Snapshot { version: 20, newest: 12, count: 2 };
    rig.send([
        Event::TargetRaised(20, Some(snapshot)),
        OPENED,
        Event::RestoreChecked { was_restored: false },
    ]);
    assert_eq!(rig.send([Event::Received(EventType::Added, "12")]), None);
    assert_eq!(rig.send([Event::Received(EventType::Deleted, "13")]), Some(Request::SkipTo(20)));
    assert!(watches_from(rig.send([Event::Skipped(true)]), "20"));
}

fn at(reached: u64) -> CacheProgress {
    CacheProgress { reached: Some(reached), has_listed: true, has_fresh_list: false, answers_no_read: false }
}

#[test]
fn after_a_release_a_cache_that_keeps_up_needs_no_request() {
    let handover = Handover::of([(7, RequiredVersions { changed: 20, listed: 5 })]);
    let (mut catch_up, now) = (CatchUp::new(&handover, 7, SECOND), Instant::now());
    assert!(catch_up.step(None, at(19), now).is_none() && !catch_up.is_done());
    assert!(catch_up.step(None, at(20), now).is_none() && catch_up.is_done());
}

#[test]
fn after_an_expiry_the_cache_must_reach_the_version_of_etcd_and_lists_if_it_cannot() {
    let (mut catch_up, now) = (CatchUp::new(&Handover::expired(), 7, SECOND), Instant::now());
    assert!(matches!(catch_up.step(None, at(10), now), Some(CatchUpAction::ReadVersion)));
    let version = Some(CatchUpAnswer::Version(Some(30)));
    assert!(matches!(catch_up.step(version, at(10), now), Some(CatchUpAction::TakeSnapshot)));
    let snapshot = Some(CatchUpAnswer::Snapshot(Some(Snapshot::default())));
    assert!(matches!(catch_up.step(snapshot, at(10), now), Some(CatchUpAction::RaiseTarget(30, Some(_)))));
    assert_eq!(catch_up.deadline(), Some(now + SECOND));
    assert!(matches!(catch_up.step(None, at(29), now + SECOND), Some(CatchUpAction::RequestList)));
    assert!(!catch_up.is_done());
    catch_up.step(None, CacheProgress { has_fresh_list: true, ..at(31) }, now + SECOND);
    assert!(catch_up.is_done());
}
