//! A factory's Prometheus metrics. No metric has a label for each object.
//!
//! Series are removed when they are no longer needed. Those of a queue, a handler or a watch are removed with their
//! last handle. Those of the requests about a kind are removed with its last [`RequestSeriesOwner`].

use std::{
    any::Any,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder},
    metrics::{
        MetricType, TypedMetric,
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
};
use remuda_rest::{ResourceType, Verb};

use super::opaque_debug;

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>;

/// Reads a gauge's source at each scrape, and answers `None` once the source is gone.
type Sampler<T> = (Labels, Box<dyn Fn() -> Option<T> + Send>);

#[derive(Clone, Default)]
pub(crate) struct Metrics(Arc<Families>, Arc<Counted>);

/// The part of the metrics that belongs to one factory. The factories of other clusters share their home's metric
/// families.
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

type RequestSeries = (Arc<Counter>, Arc<Histogram>);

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

/// A metric family in which each series lasts for as long as somebody holds it.
struct WeakFamily<M>(Mutex<HashMap<Labels, Weak<M>>>);

impl<M> Default for WeakFamily<M> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<M> WeakFamily<M> {
    /// Also forgets the labels of the series that nobody holds any more.
    fn get_or_create(&self, labels: &Labels, new: fn() -> M) -> Arc<M> {
        let mut all = self.0.lock();
        all.retain(|_, series| series.strong_count() > 0);
        let series = all.get(labels).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(new()));
        all.insert(labels.clone(), Arc::downgrade(&series));
        series
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for WeakFamily<M> {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let all = self.0.lock();
        let mut held = all.iter().filter_map(|(labels, series)| Some((labels, series.upgrade()?)));
        held.try_for_each(|(labels, series)| series.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

#[derive(Default)]
struct Families {
    adds: WeakFamily<Counter>,
    retries: WeakFamily<Counter>,
    queue_duration: WeakFamily<Histogram>,
    work_duration: WeakFamily<Histogram>,
    handler_runs: WeakFamily<Counter>,
    handler_errors: WeakFamily<Counter>,
    handler_duration: WeakFamily<Histogram>,
    requests: WeakFamily<Counter>,
    request_duration: WeakFamily<Histogram>,
    watch_restarts: WeakFamily<Counter>,
    drops: WeakFamily<Counter>,
    dropped_events: Counter,
    queues: Mutex<Vec<Sampler<QueueLoad>>>,
    caches: Mutex<Vec<Sampler<CacheLoad>>>,
    /// The metrics that a program or another library has added.
    others: Mutex<Vec<AddedMetric>>,
}

/// A metric with its name and its help text.
type AddedMetric = (&'static str, &'static str, Arc<dyn AnyMetric>);

trait AnyMetric: EncodeMetric + Any + Send + Sync {}

impl<M: EncodeMetric + Any + Send + Sync> AnyMetric for M {}

/// The number of objects in a cache, and of its unreadable namespaces if it watches them separately.
type CacheLoad = (usize, Option<usize>);

pub(crate) struct QueueLoad {
    pub depth: usize,
    pub running: Vec<Duration>,
    pub next_due: Option<tokio::time::Instant>,
    pub is_failing: bool,
    pub is_waiting: bool,
}

/// A resource as kubectl names it: `deployments.apps`.
pub(crate) fn resource_label(resource: &ResourceType) -> String {
    let api = resource.api();
    if api.group.is_empty() { api.plural.clone() } else { format!("{}.{}", api.plural, api.group) }
}

/// client-go's buckets for a queue, from 10 ns to 1000 s.
fn wide_histogram() -> Histogram {
    Histogram::new((-8..=3).map(|power| 10f64.powi(power)))
}

/// Buckets from 1 ms to 65 s.
fn fine_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 9))
}

impl Metrics {
    /// Metrics for another cluster's factory. They share these metric families, so a scrape describes each family once.
    pub fn for_cluster(&self, name: &str) -> Self {
        Self(self.0.clone(), Arc::new(Counted { cluster: Some(name.to_owned()), ..Counted::default() }))
    }

    /// Removes this cluster's series, even those that some handle still updates.
    pub fn remove_cluster(&self) {
        let Some(cluster) = &self.1.cluster else { return };
        *self.1.requests.lock() = RequestCounts { is_closed: true, ..RequestCounts::default() };
        let label = ("cluster", cluster.clone());
        let all = &*self.0;
        let of_queues = [&all.adds, &all.retries, &all.drops];
        let others = [&all.handler_runs, &all.handler_errors, &all.watch_restarts, &all.requests];
        for family in of_queues.into_iter().chain(others) {
            family.0.lock().retain(|labels, _| !labels.contains(&label));
        }
        for family in [&all.queue_duration, &all.work_duration, &all.handler_duration, &all.request_duration]
        {
            family.0.lock().retain(|labels, _| !labels.contains(&label));
        }
        all.queues.lock().retain(|(labels, _)| !labels.contains(&label));
        all.caches.lock().retain(|(labels, _)| !labels.contains(&label));
    }

    fn labels<const N: usize>(&self, pairs: [(&'static str, &str); N]) -> Labels {
        let cluster = self.1.cluster.as_deref().map(|name| ("cluster", name));
        cluster.into_iter().chain(pairs).map(|(name, value)| (name, value.to_owned())).collect()
    }

    pub fn queue(&self, name: &str) -> QueueMetrics {
        let labels = self.labels([("name", name)]);
        QueueMetrics {
            adds: self.0.adds.get_or_create(&labels, Counter::default),
            retries: self.0.retries.get_or_create(&labels, Counter::default),
            drops: self.0.drops.get_or_create(&labels, Counter::default),
            waited: self.0.queue_duration.get_or_create(&labels, wide_histogram),
            worked: self.0.work_duration.get_or_create(&labels, wide_histogram),
        }
    }

    pub fn handler(&self, resource: &ResourceType, name: &str) -> HandlerMetrics {
        let labels = self.labels([("resource", &resource_label(resource)), ("handler", name)]);
        HandlerMetrics {
            runs: self.0.handler_runs.get_or_create(&labels, Counter::default),
            errors: self.0.handler_errors.get_or_create(&labels, Counter::default),
            duration: self.0.handler_duration.get_or_create(&labels, fine_histogram),
        }
    }

    pub fn watch_restarts(&self, resource: &ResourceType) -> Arc<Counter> {
        let labels = self.labels([("resource", &resource_label(resource))]);
        self.0.watch_restarts.get_or_create(&labels, Counter::default)
    }

    pub fn get_or_add<M>(&self, name: &'static str, help: &'static str, new: M) -> Arc<M>
    where
        M: EncodeMetric + Send + Sync + 'static,
    {
        let mut others = self.0.others.lock();
        let mut namesakes = others.iter().filter(|(known, ..)| *known == name);
        let known = namesakes.find_map(|(.., it)| (it.clone() as Arc<dyn Any + Send + Sync>).downcast().ok());
        known.unwrap_or_else(|| {
            let added = Arc::new(new);
            others.push((name, help, added.clone()));
            added
        })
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

    pub fn sample_cache(&self, kind: &ResourceType, load: impl Fn() -> Option<CacheLoad> + Send + 'static) {
        add_sampler(&self.0.caches, (self.labels([("resource", &resource_label(kind))]), Box::new(load)));
    }

    /// Ties the request series of a kind to the result. That includes any series that exist already.
    pub fn own_requests(&self, resource: &ResourceType) -> RequestSeriesOwner {
        let label = resource_label(resource);
        self.1.requests.lock().kinds.entry(label.clone()).or_default().owners += 1;
        RequestSeriesOwner { counted: self.1.clone(), label }
    }

    pub fn requested(&self, verb: Verb, resource: Option<&ResourceType>, code: Option<u16>, took: Duration) {
        let resource = resource.map_or_else(|| "discovery".to_owned(), resource_label);
        let mut requests = self.1.requests.lock();
        if requests.is_closed {
            return;
        }
        let known = &mut requests.kinds.entry(resource.clone()).or_default().series;
        let (count, duration) = known.entry((verb, code)).or_insert_with(|| {
            let mut labels = self.labels([("verb", verb.as_str()), ("resource", &resource)]);
            let duration = self.0.request_duration.get_or_create(&labels, fine_histogram);
            labels.push(("code", code.map_or_else(|| "none".to_owned(), |code| code.to_string())));
            (self.0.requests.get_or_create(&labels, Counter::default), duration)
        });
        count.inc();
        duration.observe(took.as_secs_f64());
    }
}

/// Also drops the samplers whose sources are gone, since a scrape may never come.
fn add_sampler<T>(samplers: &Mutex<Vec<Sampler<T>>>, sampler: Sampler<T>) {
    let mut samplers = samplers.lock();
    samplers.retain(|(_, sample)| sample().is_some());
    samplers.push(sampler);
}

pub(crate) struct QueueMetrics {
    pub adds: Arc<Counter>,
    pub retries: Arc<Counter>,
    pub drops: Arc<Counter>,
    pub waited: Arc<Histogram>,
    pub worked: Arc<Histogram>,
}

pub(crate) struct HandlerMetrics {
    runs: Arc<Counter>,
    errors: Arc<Counter>,
    duration: Arc<Histogram>,
}

impl HandlerMetrics {
    pub fn ran(&self, time: Duration, failed: bool) {
        self.runs.inc();
        self.errors.inc_by(failed.into());
        self.duration.observe(time.as_secs_f64());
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
        self.0.caches.lock().retain(|(labels, load)| {
            let Some((size, namespaces)) = load() else { return false };
            objects.get_or_create(labels).inc_by(size as f64);
            namespaces.inspect(|count| _ = unreadable.get_or_create(labels).inc_by(*count as f64));
            true
        });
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
        let others = all.others.lock().clone();
        let others = others.iter().map(|(name, help, metric)| (*name, *help, &**metric as &dyn EncodeMetric));
        families.into_iter().chain(others).try_for_each(|(name, help, metric)| {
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
        let home = Metrics::default();
        let cluster = home.for_cluster("east");
        cluster.requested(Verb::Get, None, Some(200), Duration::ZERO);
        cluster.remove_cluster();
        cluster.requested(Verb::List, None, None, Duration::ZERO);
        assert!(home.0.requests.0.lock().is_empty() && home.0.request_duration.0.lock().is_empty());
    }
}
