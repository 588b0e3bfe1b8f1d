//! Merges repeated events, and bounds how many are kept. No I/O.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::core::ObjectMeta;
use remuda_condition::Timestamp;
use remuda_rest::{__private::doubled, RateLimit};
use tokio::time::Instant;

use super::{EventType, Report};

const CAPACITY: usize = 4096;
const BURST: NonZeroU32 = NonZeroU32::new(25).unwrap();
const REFILL: Duration = Duration::from_secs(60);
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(300);
/// An event that was last written this long ago is forgotten, and its next repeat is a new event.
pub(super) const MEMORY: Duration = Duration::from_secs(600);

/// What events must share to count against one limit.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct RateLimitKey {
    /// API version, kind, namespace, name, UID and field.
    object: [Option<String>; 6],
    component: Arc<str>,
    type_: EventType,
    reason: String,
}

/// What events must share to be one.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Id {
    topic: RateLimitKey,
    note: String,
}

struct EventSeries {
    name: String,
    first: Timestamp,
    last: Timestamp,
    count: i32,
    /// The count that needs no more writing.
    settled: i32,
    /// How often it was written or given up.
    rounds: u32,
    exists: bool,
    not_before: Instant,
}

#[derive(Default)]
pub(super) struct SeriesCache {
    series: HashMap<Arc<Id>, EventSeries>,
    limits: HashMap<RateLimitKey, RateLimit>,
    /// How many series have a count to write.
    waiting: usize,
}

#[derive(Debug, PartialEq)]
pub(super) enum Added {
    /// It is to be written after this delay.
    Due(Arc<Id>, Duration),
    /// A write that is already due will include it.
    Merged,
    Dropped,
}

impl SeriesCache {
    pub fn add(&mut self, component: &Arc<str>, report: Report) -> Added {
        let ObjectReference { api_version, kind, namespace, name, uid, field_path, .. } = report.regarding;
        let object = [api_version, kind, namespace, name, uid, field_path];
        let topic =
            RateLimitKey { object, component: component.clone(), type_: report.type_, reason: report.reason };
        let id = Arc::new(Id { topic, note: report.note });
        let now = Timestamp::now();
        if !self.series.contains_key(&id) && !self.admits(&id.topic) {
            return Added::Dropped;
        }
        let series = self.series.entry(id.clone()).or_insert_with(|| EventSeries {
            name: event_name(id.topic.object[3].as_deref().unwrap_or_default(), now),
            first: now,
            last: now,
            count: 0,
            settled: 0,
            rounds: 0,
            exists: false,
            not_before: Instant::now(),
        });
        let was_waiting = series.is_waiting();
        (series.count, series.last) = (series.count.saturating_add(1), now);
        if was_waiting || !series.is_waiting() {
            return Added::Merged;
        }
        self.waiting += 1;
        Added::Due(id, series.not_before.saturating_duration_since(Instant::now()))
    }

    fn admits(&mut self, topic: &RateLimitKey) -> bool {
        if self.waiting >= CAPACITY {
            return false;
        }
        if self.limits.len() >= CAPACITY && !self.limits.contains_key(topic) {
            self.limits.clear();
        }
        let admitted =
            self.limits.entry(topic.clone()).or_insert_with(|| RateLimit::every(REFILL, BURST)).try_acquire();
        if admitted && self.series.len() >= CAPACITY {
            self.series.retain(|_, series| series.is_waiting());
        }
        admitted
    }

    /// The event as it is to be stored, and whether the server has had an earlier state of it.
    pub fn to_write(&self, id: &Id) -> Option<(Event, bool)> {
        let series = self.series.get(id).filter(|series| series.is_waiting())?;
        let [api_version, kind, namespace, name, uid, field_path] = id.topic.object.clone();
        let home = namespace
            .clone()
            .filter(|namespace| !namespace.is_empty())
            .unwrap_or_else(|| "default".to_owned());
        let component = Some(id.topic.component.to_string());
        let event = Event {
            metadata: ObjectMeta {
                name: Some(series.name.clone()),
                namespace: Some(home),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version,
                kind,
                namespace,
                name,
                uid,
                field_path,
                resource_version: None,
            },
            type_: Some(format!("{:?}", id.topic.type_)),
            reason: Some(id.topic.reason.clone()),
            message: Some(id.note.clone()),
            count: Some(series.count),
            first_timestamp: Some(Time(series.first)),
            last_timestamp: Some(Time(series.last)),
            source: Some(EventSource { component: component.clone(), host: None }),
            reporting_component: component,
            ..Event::default()
        };
        Some((event, series.exists))
    }

    /// Notes that `count` was written, or given up. If more came meanwhile, tells when they are due.
    pub fn settle(&mut self, id: &Id, count: i32, written: bool) -> Option<Duration> {
        let series = self.series.get_mut(id)?;
        series.rounds = series.rounds.saturating_add(1);
        let gap = doubled(FIRST_GAP, series.rounds).min(LONGEST_GAP);
        (series.settled, series.not_before) = (count, Instant::now() + gap);
        series.exists |= written;
        self.waiting -= usize::from(!series.is_waiting());
        series.is_waiting().then_some(gap)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Arc<Id>> {
        self.series.iter().filter(|(_, series)| series.is_waiting()).map(|(id, _)| id)
    }

    pub fn is_settled(&self) -> bool {
        self.waiting == 0
    }

    pub fn sweep(&mut self) {
        self.series.retain(|_, series| series.is_waiting() || series.not_before.elapsed() < MEMORY);
        self.limits.retain(|_, limit| !limit.is_idle());
        self.series.shrink_to_fit();
        self.limits.shrink_to_fit();
    }
}

impl EventSeries {
    fn is_waiting(&self) -> bool {
        self.count > self.settled
    }
}

/// A valid name whatever the object's is. The names of one object's events sort by time.
fn event_name(object: &str, now: Timestamp) -> String {
    let plain: String = object
        .chars()
        .take(200)
        .map(|letter| if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '-' })
        .collect();
    let start = Some(plain.trim_matches('-')).filter(|start| !start.is_empty()).unwrap_or("event");
    format!("{start}.{:x}{:04x}", now.as_nanosecond(), fastrand::u16(..))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(series: &mut SeriesCache, object: usize, reason: &str, note: usize) -> Added {
        let regarding = ObjectReference { name: Some(object.to_string()), ..ObjectReference::default() };
        let report =
            Report { regarding, type_: EventType::Normal, reason: reason.into(), note: note.to_string() };
        series.add(&"test".into(), report)
    }

    #[tokio::test(start_paused = true)]
    async fn repeats_are_merged_and_written_ever_less_often() {
        let mut series = SeriesCache::default();
        let Added::Due(id, Duration::ZERO) = add(&mut series, 0, "A", 0) else { panic!() };
        let mut gaps = Vec::new();
        for count in 1..=11 {
            assert_eq!(add(&mut series, 0, "A", 0), Added::Merged);
            gaps.push(series.settle(&id, count, true).unwrap().as_secs());
        }
        assert_eq!(gaps, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!((series.settle(&id, 12, true), series.is_settled()), (None, true));
        assert_eq!(add(&mut series, 0, "A", 0), Added::Due(id, LONGEST_GAP));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_notes_crowds_out_no_other_reason_or_object() {
        let mut series = SeriesCache::default();
        assert_eq!((0..100).filter(|note| add(&mut series, 0, "A", *note) != Added::Dropped).count(), 25);
        assert!(
            add(&mut series, 0, "B", 0) != Added::Dropped && add(&mut series, 1, "A", 0) != Added::Dropped
        );
        tokio::time::advance(REFILL).await;
        assert_eq!((100..200).filter(|note| add(&mut series, 0, "A", *note) != Added::Dropped).count(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn memory_is_bounded_and_given_back() {
        let mut series = SeriesCache::default();
        for round in 0..2 {
            let objects = round * 5000..(round + 1) * 5000;
            assert_eq!(
                objects.filter(|object| add(&mut series, *object, "A", 0) != Added::Dropped).count(),
                CAPACITY
            );
            assert!(series.series.len() <= CAPACITY && series.limits.len() <= CAPACITY);
            for id in series.waiting().cloned().collect::<Vec<_>>() {
                series.settle(&id, 1, true);
            }
        }
        tokio::time::advance(MEMORY * 2).await;
        series.sweep();
        assert_eq!((series.series.capacity(), series.limits.capacity()), (0, 0));
    }
}
