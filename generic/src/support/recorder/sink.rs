//! The task that writes events.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Event;
use kube::api::{Patch, PatchParams, PostParams};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use remuda_rest::{__private::doubled, ErrorKind, Key, RateLimit, ResourceType, Rest};
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Report,
    series::{Added, Id, MEMORY, SeriesCache},
};
use crate::{
    Backoff, ClientError,
    support::{Metrics, Queue, Tasks, report},
};

const SPACING: Duration = Duration::from_millis(20);
const BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// These span about a minute.
const ATTEMPTS: u32 = 9;
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Sink {
    series: Mutex<SeriesCache>,
    due: Queue<Arc<Id>>,
    /// Cancelled at shutdown, from when nothing is held back.
    flushing: CancellationToken,
    settled: Notify,
    dropped: Counter,
    /// Keeps a lasting failure from filling the log.
    complaints: RateLimit,
}

impl Sink {
    pub fn spawn(tasks: &Tasks, rest: &Rest, metrics: &Metrics) -> Arc<Self> {
        let sink = Arc::new(Self {
            series: Mutex::default(),
            due: Queue::new(Backoff::default()),
            flushing: CancellationToken::new(),
            settled: Notify::new(),
            dropped: metrics.dropped_events(),
            complaints: RateLimit::every(Duration::from_secs(60), NonZeroU32::MIN),
        });
        tasks.spawn(sink.clone().write_all(rest.clone()));
        let swept = sink.clone();
        tasks.spawn(async move {
            loop {
                sleep(MEMORY).await;
                swept.series.lock().sweep();
            }
        });
        sink
    }

    pub(super) fn add(&self, component: &Arc<str>, report: Report) {
        let added = self.series.lock().add(component, report);
        match added {
            Added::Due(id, delay) => self.schedule(id, delay),
            Added::Merged => {}
            Added::Dropped => drop(self.dropped.inc()),
        }
    }

    fn schedule(&self, id: Arc<Id>, delay: Duration) {
        self.due.add_after(id, if self.flushing.is_cancelled() { Duration::ZERO } else { delay });
    }

    /// Writes what waits, for a short while at most.
    pub async fn flush(&self) {
        self.flushing.cancel();
        self.series.lock().waiting().for_each(|id| self.due.add(id.clone()));
        let settled = async {
            while !self.series.lock().is_settled() {
                self.settled.notified().await;
            }
        };
        if timeout(FLUSH_TIME, settled).await.is_err() {
            tracing::warn!(
                events = self.series.lock().waiting().count(),
                "shutting down with events unwritten"
            );
        }
    }

    async fn write_all(self: Arc<Self>, rest: Rest) {
        let limiter = RateLimit::every(SPACING, BURST);
        while let Some(id) = self.due.next().await {
            let Some((event, exists)) = self.series.lock().to_write(&id) else { continue };
            self.flushing.run_until_cancelled(limiter.acquire()).await;
            let written = self.write_with_retries(&rest, &event, exists).await;
            if let Err(error) = &written {
                self.dropped.inc();
                if self.complaints.try_acquire() {
                    report!(WARN, "recorder", {}, "dropping an event: {error}");
                }
            }
            let again = self.series.lock().settle(&id, event.count.unwrap_or(1), written.is_ok());
            again.into_iter().for_each(|delay| self.schedule(Arc::clone(&id), delay));
            self.settled.notify_one();
        }
    }

    /// The other events wait meanwhile, since they would meet the same outage.
    async fn write_with_retries(&self, rest: &Rest, event: &Event, exists: bool) -> Result<(), ClientError> {
        let mut attempt = 1;
        loop {
            match write(rest, event, exists).await {
                Err(error) if is_transient(&error) && attempt < ATTEMPTS && !self.flushing.is_cancelled() => {
                    self.flushing.run_until_cancelled(sleep(doubled(FIRST_RETRY, attempt))).await;
                }
                ended => return ended,
            }
            attempt += 1;
        }
    }
}

/// The server deletes events after an hour, and may have stored one whose answer was lost.
async fn write(rest: &Rest, event: &Event, exists: bool) -> Result<(), ClientError> {
    let resource = ResourceType::of::<Event>();
    let key = Key::of(event);
    let create = async || rest.create(&resource, &key, event, &PostParams::default()).await.map(drop);
    let count = Patch::Merge(json!({"count": event.count, "lastTimestamp": event.last_timestamp}));
    let raise = async || rest.patch(&resource, &key, None, &count, &PatchParams::default()).await.map(drop);
    match if exists { raise().await } else { create().await } {
        Err(error) if exists && error.is_not_found() => create().await,
        Err(error) if error.is_already_exists() => raise().await,
        written => written,
    }
}

fn is_transient(error: &ClientError) -> bool {
    match error.kind() {
        ErrorKind::Refused(status) => status.code == 429 || status.code >= 500,
        kind => matches!(kind, ErrorKind::TimedOut(_) | ErrorKind::Connection(_)),
    }
}
