//! Turns an object into fields with paths such as `spec.ports[0].name`, and recognizes the fields that need care. No I/O.

use std::time::SystemTime;

use remuda_generic::apply::ALTERED_ANNOTATION;
use serde_json::Value;

use super::secrets::is_like_a_digest;

/// Whether `path` is at or below `pattern`.
pub(super) fn covers(pattern: &str, path: &str) -> bool {
    match pattern.split_once('*') {
        None => {
            path.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        }
        Some((start, pattern)) => path.strip_prefix(start).is_some_and(|rest| {
            (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| covers(pattern, rest))
        }),
    }
}

pub(super) fn is_bookkeeping(path: &str) -> bool {
    let metadata = path.strip_prefix("metadata.").unwrap_or_default();
    let annotation = metadata.strip_prefix("annotations.").unwrap_or_default();
    matches!(path, "apiVersion" | "kind")
        || matches!(
            metadata,
            "name" | "namespace" | "uid" | "resourceVersion" | "generation" | "creationTimestamp"
        )
        || matches!(annotation, ALTERED_ANNOTATION | "deprecated.daemonset.template.generation")
        || annotation.starts_with("deployment.kubernetes.io/")
}

pub(super) fn may_be_a_credential(path: &str) -> bool {
    let path = path.to_lowercase();
    ["pass", "secret", "token", "key", "credential"].iter().any(|word| path.contains(word))
}

pub(super) fn may_be_a_digest(path: &str, text: &str) -> bool {
    let path = path.to_lowercase();
    ["hash", "checksum", "digest", "sha", "md5", "crc", "fingerprint"].iter().any(|word| path.contains(word))
        || text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric()).any(is_like_a_digest)
}

/// Whether the text is a Unix time within a day of now, in seconds or any finer unit.
pub(super) fn is_about_now(text: &str) -> bool {
    let Ok(number) = text.parse::<f64>() else { return false };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    [1.0, 1e3, 1e6, 1e9].iter().any(|unit| (number / unit - now).abs() < 86_400.0)
}

/// Collects the leaves of `value` with their paths. In a list whose order has no meaning, items are keyed by name.
pub(super) fn flatten<'v>(path: String, value: &'v Value, leaves: &mut Vec<(String, &'v Value)>) {
    match value {
        _ if path == "metadata.managedFields" => {}
        Value::Null => {}
        // `emptyDir: {}` is a volume, an empty selector selects everything, and an empty rule allows everything.
        Value::Object(fields)
            if fields.is_empty() && ["]", "emptyDir", "Selector"].iter().any(|end| path.ends_with(end)) =>
        {
            leaves.push((path, value));
        }
        Value::Object(fields) => {
            let dot = if path.is_empty() { "" } else { "." };
            fields.iter().for_each(|(name, value)| flatten(format!("{path}{dot}{name}"), value, leaves));
        }
        Value::Array(items) => {
            let name = |item: &'v Value| match path.rsplit('.').next() {
                Some("conditions") => item["type"].as_str(),
                Some("ownerReferences") => item["name"].as_str(),
                Some("finalizers") => item.as_str(),
                _ => None,
            };
            for (index, item) in items.iter().enumerate() {
                let is_unique =
                    |wanted: &&str| items.iter().filter(|item| name(item) == Some(wanted)).count() == 1;
                let key = name(item).filter(is_unique).map_or_else(|| index.to_string(), str::to_owned);
                flatten(format!("{path}[{key}]"), item, leaves);
            }
        }
        leaf => leaves.push((path, leaf)),
    }
}
