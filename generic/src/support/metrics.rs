//! What a factory counts. No metric has a label for each object.
//!
//! The series of a queue, a handler or a watch go when the last that counts into them is dropped. The series of the
//! requests about a kind go with its last [`RequestSeriesOwner`].

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
};
use remuda_rest::{__private::RequestObserver, ResourceType, Verb};

use super::opaque_debug;

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;
type Gauges = Family<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>;

/// Reads a gauge's source at each scrape, and answers `None` once the source is gone.
type Sampler<T> = (Labels, Box<dyn Fn() -> Option<T> + Send>);

#[derive(Clone)]
pub(crate) struct Metrics(Arc<Families>, Arc<Counted>);

/// One of the factories that count into the same families.
#[derive(Default)]
struct Counted {
    /// The label `cluster` of all its series.
    cluster: Option<String>,
    requests: Mutex<RequestCounts>,
}

#[derive(Default)]
struct RequestCounts {
    /// By the label `resource`, which all versions of a kind share.
    kinds: HashMap<String, KindRequests>,
    /// The cluster was removed, so late answers must not create its series again.
    is_closed: bool,
}

#[derive(Default)]
struct KindRequests {
    /// A kind that is not in the factory has no owner, and its series stay.
    owners: usize,
    /// By verb and code, since series are slow to find by their labels.
    series: HashMap<(Verb, Option<u16>), RequestSeries>,
}

type RequestSeries = (Counter, Histogram, [Series; 2]);

/// Owns the series of the requests about one kind. They go when the kind's last owner is dropped.
pub(crate) struct RequestSeriesOwner {
    counted: Arc<Counted>,
    label: String,
}

impl Drop for RequestSeriesOwner {
    fn drop(&mut self) {
        let kinds = &mut self.counted.requests.lock().kinds;
        match kinds.get_mut(&self.label) {
            Some(kind) if kind.owners > 1 => kind.owners -= 1,
            _ => drop(kinds.remove(&self.label)),
        }
    }
}

struct Families {
    adds: Family<Labels, Counter>,
    retries: Family<Labels, Counter>,
    queue_duration: Histograms,
    work_duration: Histograms,
    handler_runs: Family<Labels, Counter>,
    handler_errors: Family<Labels, Counter>,
    handler_duration: Histograms,
    requests: Family<Labels, Counter>,
    request_duration: Histograms,
    watch_restarts: Family<Labels, Counter>,
    drops: Family<Labels, Counter>,
    dropped_events: Counter,
    /// How many hold each [`Series`]. A series is made after it is counted here, and removed under this lock.
    holders: Mutex<HashMap<Labels, usize>>,
    queues: Mutex<Vec<Sampler<QueueLoad>>>,
    caches: Mutex<Vec<Sampler<usize>>>,
    unreadable: Mutex<Vec<Sampler<usize>>>,
}

pub(crate) struct QueueLoad {
    pub depth: usize,
    pub running: Vec<Duration>,
    pub next_due: Option<tokio::time::Instant>,
    pub is_failing: bool,
}

/// A resource as kubectl names it: `deployments.apps`.
pub(crate) fn resource_label(resource: &ResourceType) -> String {
    let api = resource.api();
    if api.group.is_empty() { api.plural.clone() } else { format!("{}.{}", api.plural, api.group) }
}

impl Metrics {
    pub fn new() -> Self {
        // client-go's buckets for the queue, 10 ns to 1000 s; 1 ms to 65 s for the rest.
        let wide =
            || Histograms::new_with_constructor(|| Histogram::new((-8..=3).map(|power| 10f64.powi(power))));
        let fine = || Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        let families = Arc::new(Families {
            adds: Family::default(),
            retries: Family::default(),
            queue_duration: wide(),
            work_duration: wide(),
            handler_runs: Family::default(),
            handler_errors: Family::default(),
            handler_duration: fine(),
            requests: Family::default(),
            request_duration: fine(),
            watch_restarts: Family::default(),
            drops: Family::default(),
            dropped_events: Counter::default(),
            holders: Mutex::default(),
            queues: Mutex::default(),
            caches: Mutex::default(),
            unreadable: Mutex::default(),
        });
        Self(families, Arc::default())
    }

    /// Counts into the same families, so that each is described once.
    pub fn for_cluster(&self, name: &str) -> Self {
        Self(self.0.clone(), Arc::new(Counted { cluster: Some(name.to_owned()), ..Counted::default() }))
    }

    /// Takes out this cluster's series, even those that some handle still counts into.
    pub fn remove_cluster(&self) {
        let Some(cluster) = &self.1.cluster else { return };
        *self.1.requests.lock() = RequestCounts { is_closed: true, ..RequestCounts::default() };
        let label = ("cluster", cluster.clone());
        let holders = self.0.holders.lock();
        holders.keys().filter(|labels| labels.contains(&label)).for_each(|labels| self.0.remove(labels));
        drop(holders);
        self.0.queues.lock().retain(|(labels, _)| !labels.contains(&label));
        for samplers in [&self.0.caches, &self.0.unreadable] {
            samplers.lock().retain(|(labels, _)| !labels.contains(&label));
        }
    }

    fn labels<const N: usize>(&self, pairs: [(&'static str, &str); N]) -> Labels {
        let cluster = self.1.cluster.as_deref().map(|name| ("cluster", name));
        cluster.into_iter().chain(pairs).map(|(name, value)| (name, value.to_owned())).collect()
    }

    pub fn queue(&self, name: &str) -> QueueMetrics {
        let labels = self.labels([("name", name)]);
        QueueMetrics {
            _series: self.hold(&labels),
            adds: self.0.adds.get_or_create_owned(&labels),
            retries: self.0.retries.get_or_create_owned(&labels),
            drops: self.0.drops.get_or_create_owned(&labels),
            waited: self.0.queue_duration.get_or_create_owned(&labels),
            worked: self.0.work_duration.get_or_create_owned(&labels),
        }
    }

    pub fn handler(&self, resource: &ResourceType, name: &str) -> HandlerMetrics {
        let labels = self.labels([("resource", &resource_label(resource)), ("handler", name)]);
        HandlerMetrics {
            _series: self.hold(&labels),
            runs: self.0.handler_runs.get_or_create_owned(&labels),
            errors: self.0.handler_errors.get_or_create_owned(&labels),
            duration: self.0.handler_duration.get_or_create_owned(&labels),
        }
    }

    pub fn watch_restarts(&self, resource: &ResourceType) -> (Series, Counter) {
        let labels = self.labels([("resource", &resource_label(resource))]);
        (self.hold(&labels), self.0.watch_restarts.get_or_create_owned(&labels))
    }

    /// Call before the series are made.
    fn hold(&self, labels: &Labels) -> Series {
        *self.0.holders.lock().entry(labels.clone()).or_default() += 1;
        Series { families: Arc::downgrade(&self.0), labels: labels.clone() }
    }

    pub fn dropped_events(&self) -> Counter {
        self.0.dropped_events.clone()
    }

    pub fn sample_queue(&self, name: &str, load: impl Fn() -> Option<QueueLoad> + Send + 'static) {
        add_sampler(&self.0.queues, (self.labels([("name", name)]), Box::new(load)));
    }

    /// Each queue's load, with its name.
    pub fn queue_loads(&self) -> Vec<(String, QueueLoad)> {
        let name = |labels: &Labels| Some(labels.iter().find(|(key, _)| *key == "name")?.1.clone());
        self.0.queues.lock().iter().filter_map(|(labels, load)| Some((name(labels)?, load()?))).collect()
    }

    pub fn sample_cache(&self, resource: &ResourceType, size: impl Fn() -> Option<usize> + Send + 'static) {
        add_sampler(&self.0.caches, (self.labels([("resource", &resource_label(resource))]), Box::new(size)));
    }

    pub fn sample_unreadable(
        &self,
        resource: &ResourceType,
        count: impl Fn() -> Option<usize> + Send + 'static,
    ) {
        add_sampler(
            &self.0.unreadable,
            (self.labels([("resource", &resource_label(resource))]), Box::new(count)),
        );
    }

    /// The owner also takes over what was counted for the kind before.
    pub fn own_requests(&self, resource: &ResourceType) -> RequestSeriesOwner {
        let label = resource_label(resource);
        self.1.requests.lock().kinds.entry(label.clone()).or_default().owners += 1;
        RequestSeriesOwner { counted: self.1.clone(), label }
    }
}

/// Also drops the samplers whose sources are gone, since a scrape may never come.
fn add_sampler<T>(samplers: &Mutex<Vec<Sampler<T>>>, sampler: Sampler<T>) {
    let mut samplers = samplers.lock();
    samplers.retain(|(_, sample)| sample().is_some());
    samplers.push(sampler);
}

/// Keeps the series with these labels. Queues, handlers, watches and requests each have label names of their own.
pub(crate) struct Series {
    families: Weak<Families>,
    labels: Labels,
}

impl Drop for Series {
    fn drop(&mut self) {
        let Some(all) = self.families.upgrade() else { return };
        let mut holders = all.holders.lock();
        if let Some(count @ 2..) = holders.get_mut(&self.labels) {
            *count -= 1;
            return;
        }
        holders.remove(&self.labels);
        all.remove(&self.labels);
    }
}

impl Families {
    fn remove(&self, labels: &Labels) {
        let of_queues = [&self.adds, &self.retries, &self.drops];
        let others = [&self.handler_runs, &self.handler_errors, &self.watch_restarts, &self.requests];
        for family in of_queues.into_iter().chain(others) {
            family.remove(labels);
        }
        for family in
            [&self.queue_duration, &self.work_duration, &self.handler_duration, &self.request_duration]
        {
            family.remove(labels);
        }
    }
}

pub(crate) struct QueueMetrics {
    _series: Series,
    adds: Counter,
    retries: Counter,
    drops: Counter,
    waited: Histogram,
    worked: Histogram,
}

impl QueueMetrics {
    pub fn added(&self) {
        self.adds.inc();
    }

    pub fn retried(&self) {
        self.retries.inc();
    }

    pub fn dropped(&self) {
        self.drops.inc();
    }

    pub fn waited(&self, time: Duration) {
        self.waited.observe(time.as_secs_f64());
    }

    pub fn worked(&self, time: Duration) {
        self.worked.observe(time.as_secs_f64());
    }
}

pub(crate) struct HandlerMetrics {
    _series: Series,
    runs: Counter,
    errors: Counter,
    duration: Histogram,
}

impl HandlerMetrics {
    pub fn ran(&self, time: Duration, failed: bool) {
        self.runs.inc();
        self.errors.inc_by(failed.into());
        self.duration.observe(time.as_secs_f64());
    }
}

impl RequestObserver for Metrics {
    fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration) {
        let resource = resource.map_or_else(|| "discovery".to_owned(), resource_label);
        let mut requests = self.1.requests.lock();
        if requests.is_closed {
            return;
        }
        let known = &mut requests.kinds.entry(resource.clone()).or_default().series;
        let (count, duration, _) = known.entry((verb, code)).or_insert_with(|| {
            let mut labels = self.labels([("verb", verb.as_str()), ("resource", &resource)]);
            let timed = self.hold(&labels);
            let duration = self.0.request_duration.get_or_create_owned(&labels);
            labels.push(("code", code.map_or_else(|| "none".to_owned(), |code| code.to_string())));
            let counted = self.hold(&labels);
            (self.0.requests.get_or_create_owned(&labels), duration, [timed, counted])
        });
        count.inc();
        duration.observe(took.as_secs_f64());
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let [depth, unfinished, longest, objects, unreadable] = std::array::from_fn(|_| Gauges::default());
        self.0.queues.lock().retain(|(labels, load)| {
            let Some(load) = load() else { return false };
            depth.get_or_create(labels).inc_by(load.depth as f64);
            unfinished.get_or_create(labels).inc_by(load.running.iter().sum::<Duration>().as_secs_f64());
            longest.get_or_create(labels).set(load.running.iter().max().map_or(0.0, Duration::as_secs_f64));
            true
        });
        for (samplers, gauges) in [(&self.0.caches, &objects), (&self.0.unreadable, &unreadable)] {
            samplers.lock().retain(|(labels, count)| {
                count().map(|count| gauges.get_or_create(labels).inc_by(count as f64)).is_some()
            });
        }
        let all = &*self.0;
        let families: [(&str, &str, &dyn EncodeMetric); 17] = [
            ("workqueue_adds", "Keys added to the queue", &all.adds),
            ("workqueue_retries", "Keys queued again after a failure", &all.retries),
            ("workqueue_depth", "Keys that are ready to run", &depth),
            ("workqueue_queue_duration_seconds", "Time that a key waited before it ran", &all.queue_duration),
            ("workqueue_work_duration_seconds", "Time that a key ran", &all.work_duration),
            (
                "workqueue_unfinished_work_seconds",
                "Time that the running keys have run, added up",
                &unfinished,
            ),
            (
                "workqueue_longest_running_processor_seconds",
                "Time that the oldest running key has run",
                &longest,
            ),
            ("remuda_queue_drops", "Keys given up after their last retry", &all.drops),
            ("remuda_handler_runs", "Calls of a handler", &all.handler_runs),
            ("remuda_handler_errors", "Calls of a handler that failed", &all.handler_errors),
            ("remuda_handler_duration_seconds", "Time that a handler took", &all.handler_duration),
            ("remuda_api_requests", "Requests to the API server", &all.requests),
            (
                "remuda_api_request_duration_seconds",
                "Time until the API server answered",
                &all.request_duration,
            ),
            (
                "remuda_events_dropped",
                "Kubernetes Events that were over a limit or refused",
                &all.dropped_events,
            ),
            ("remuda_cache_objects", "Objects in the cache", &objects),
            ("remuda_cache_unreadable_namespaces", "Namespaces that are unlisted or forbidden", &unreadable),
            ("remuda_watch_restarts", "Lists and watches started again after a failure", &all.watch_restarts),
        ];
        families.into_iter().try_for_each(|(name, help, metric)| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        })
    }
}

opaque_debug!(Metrics);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_from_a_removed_cluster_creates_no_series() {
        let home = Metrics::new();
        let cluster = home.for_cluster("east");
        cluster.requested(Verb::Get, None, Some(200), Duration::ZERO);
        cluster.remove_cluster();
        cluster.requested(Verb::List, None, None, Duration::ZERO);
        assert!(home.0.holders.lock().is_empty());
    }
}
