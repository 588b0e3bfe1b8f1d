//! The standard `process_*` metrics, and the `tokio_*` metrics of the program's runtime.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{counter::ConstCounter, gauge::ConstGauge},
};
use tokio::runtime::Handle;

#[derive(Debug)]
pub(super) struct ProcessMetrics {
    pub runtime: Handle,
    /// The names, without `_total`, that the program has registered itself. A name must not appear twice in a scrape.
    pub taken: Vec<String>,
}

impl Collector for ProcessMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let process = metrics_process::collector::collect();
        let runtime = self.runtime.metrics();
        let workers = 0..runtime.num_workers();
        let busy =
            workers.clone().map(|worker| runtime.worker_total_busy_duration(worker).as_secs_f64()).sum();
        let parks = workers.map(|worker| runtime.worker_park_count(worker) as f64).sum();
        let counters = [
            ("process_cpu_seconds", "User and system CPU time", process.cpu_seconds_total),
            ("tokio_worker_busy_seconds", "Time that the runtime's workers spent running tasks", Some(busy)),
            ("tokio_worker_parks", "How often a worker of the runtime ran out of work", Some(parks)),
        ];
        // The crate gives 0 where there is no limit.
        let limit = |limit: Option<u64>| limit.filter(|limit| *limit > 0);
        let count = |count: usize| Some(count as u64);
        let gauges = [
            ("process_resident_memory_bytes", "Resident memory", process.resident_memory_bytes),
            ("process_virtual_memory_bytes", "Virtual memory", process.virtual_memory_bytes),
            (
                "process_virtual_memory_max_bytes",
                "The limit of virtual memory",
                limit(process.virtual_memory_max_bytes),
            ),
            ("process_open_fds", "Open file descriptors", process.open_fds),
            ("process_max_fds", "The limit of open file descriptors", limit(process.max_fds)),
            ("process_threads", "Threads of the operating system", process.threads),
            (
                "process_start_time_seconds",
                "When the process started, since 1970",
                process.start_time_seconds,
            ),
            ("tokio_workers", "Worker threads of the runtime", count(runtime.num_workers())),
            ("tokio_alive_tasks", "Tasks that have not ended", count(runtime.num_alive_tasks())),
            (
                "tokio_global_queue_depth",
                "Tasks in the workers' shared queue",
                count(runtime.global_queue_depth()),
            ),
        ];
        for (name, help, value) in counters {
            self.encode_one(&mut encoder, name, help, value.map(ConstCounter::new))?;
        }
        for (name, help, value) in gauges {
            self.encode_one(&mut encoder, name, help, value.map(|value| ConstGauge::new(value as f64)))?;
        }
        Ok(())
    }
}

impl ProcessMetrics {
    /// `metric` is `None` if the operating system does not tell it.
    fn encode_one(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        help: &str,
        metric: Option<impl EncodeMetric>,
    ) -> fmt::Result {
        match metric.filter(|_| !self.taken.iter().any(|taken| taken == name)) {
            Some(metric) => {
                metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
            }
            None => Ok(()),
        }
    }
}
