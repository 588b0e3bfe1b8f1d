//! Answers a scrape in Prometheus' text format.

use std::{fmt, sync::Arc};

use axum::{
    http::{StatusCode, header},
    routing::{MethodRouter, get},
};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tokio::runtime::Handle;

use super::process::ProcessMetrics;

/// The handler that serves `registry`, and the metrics of the process and of the caller's runtime.
pub(crate) fn scrape(registry: Registry) -> MethodRouter {
    let (registry, runtime) = (Arc::new(registry), Handle::current());
    get(async move || match encode(&registry, runtime) {
        Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)),
        Err(_) => Err((StatusCode::INTERNAL_SERVER_ERROR, "a collector failed to encode its metrics\n")),
    })
}

fn encode(registry: &Registry, runtime: Handle) -> Result<String, fmt::Error> {
    let mut text = String::new();
    prometheus_text::encode(&mut text, registry)?;
    let names = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let taken = names.map(|name| name.trim_end_matches("_total").to_owned()).collect();
    let mut process = Registry::default();
    process.register_collector(Box::new(ProcessMetrics { runtime, taken }));
    prometheus_text::encode(&mut text, &process)?;
    Ok(text)
}
