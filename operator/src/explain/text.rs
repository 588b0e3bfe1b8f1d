//! Formats the answers of `/explain` as plain text. Every line is escaped, so that no name can break a line or control
//! a terminal.

use std::fmt::Display;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use remuda_generic::{
    Key, ResourceType,
    explain::{Explanation, Listed, Outcome, Overview, RunRecord},
};

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

pub(super) fn escaped(text: &str) -> String {
    let controls_layout = |letter| matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter.is_control() || controls_layout(letter) {
            true => safe.extend(letter.escape_default()),
            false => safe.push(letter),
        }
    }
    safe
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, depth: usize, text: impl Display) {
        self.0 += &"  ".repeat(depth);
        self.0 += &escaped(&text.to_string());
        self.0.push('\n');
    }

    fn heading(&mut self, text: impl Display) {
        self.0.push('\n');
        self.line(0, text);
    }

    fn items(&mut self, depth: usize, prefix: &str, list: &Listed<impl Display>) {
        list.iter().for_each(|item| self.line(depth, format_args!("{prefix}{item}")));
        self.more(depth, prefix, list.omitted);
    }

    fn more(&mut self, depth: usize, prefix: &str, omitted: usize) {
        if omitted > 0 {
            self.line(depth, format_args!("{prefix}and {omitted} more"));
        }
    }

    fn section(&mut self, heading: &str, list: &Listed<impl Display>) {
        if !list.is_empty() {
            self.heading(heading);
            self.items(1, "", list);
        }
    }
}

pub(super) fn overview(overview: &Overview) -> String {
    let mut page = Page::default();
    let count = overview.keys.len() + overview.keys.omitted;
    match overview.is_working {
        true => page.line(0, format_args!("Keys that need attention: {count}")),
        false => page.line(0, "This process runs no handlers now: it is starting, standing by or stopping."),
    }
    if !overview.replicas.is_empty() {
        let replicas = overview.replicas.join(", ");
        page.line(0, format_args!("Other replicas, which explain their own keys: {replicas}"));
    }
    page.section("Failing caches:", &overview.caches);
    for key in overview.keys.iter() {
        let path = path(&key.resource, &key.key);
        page.heading(format_args!("{}: {path}{}", key.urgency, in_cluster(key.cluster.as_deref())));
        key.concerns.iter().for_each(|concern| page.line(1, concern));
    }
    page.more(0, "", overview.keys.omitted);
    let resources = overview.resources.join(", ");
    page.heading(format_args!("Ask /explain/RESOURCE/[NAMESPACE/]NAME about: {resources}"));
    page.0
}

pub(super) fn explanation(explanation: &Explanation) -> String {
    let mut page = Page::default();
    chain(&mut page, explanation);
    for other in explanation.others.iter() {
        page.0.push('\n');
        chain(&mut page, other);
    }
    page.more(0, "", explanation.others.omitted);
    page.0
}

fn chain(page: &mut Page, explanation: &Explanation) {
    let Explanation { resource, key, cluster, .. } = explanation;
    page.line(0, format_args!("{} {key}{}", label(resource), in_cluster(cluster.as_deref())));
    page.line(0, format_args!("State:  {}", explanation.state));
    page.line(0, format_args!("Object: {}", explanation.object));
    if !explanation.concerns.is_empty() {
        page.heading("Needs attention:");
        for concern in &explanation.concerns {
            page.line(1, format_args!("{}: {concern}", concern.urgency()));
        }
    }
    page.section("Failing caches:", &explanation.caches);
    page.section("Finalizers:", &explanation.finalizers);
    page.section("Children:", &explanation.children);
    match explanation.runs.is_empty() {
        true => page.heading("This process remembers no run of it."),
        false => page.heading("Last runs, the latest first:"),
    }
    explanation.runs.iter().for_each(|record| run(page, record));
}

fn run(page: &mut Page, run: &RunRecord) {
    page.line(1, format_args!("{:.3}, {:.1?}, attempt {}", run.started, run.duration, run.attempt));
    page.items(2, "cause: ", &run.causes);
    for handler in &run.handlers {
        let took = match handler.outcome {
            Outcome::Running => String::new(),
            _ => format!(", {:.1?}", handler.duration),
        };
        page.line(2, format_args!("handler {}: {}{took}", handler.name, handler.outcome));
        page.items(3, "note: ", &handler.notes);
        page.items(3, "", &handler.failures);
    }
    page.items(2, "read: ", &run.reads);
    page.items(2, "write: ", &run.writes);
    page.items(2, "changed: ", &run.status_fields);
}

fn label(resource: &ResourceType) -> String {
    let api = resource.api();
    if api.group.is_empty() { api.plural.clone() } else { format!("{}.{}", api.plural, api.group) }
}

/// The URL path that explains `key`.
fn path(resource: &ResourceType, key: &Key) -> String {
    let parts = key.namespace().into_iter().chain([key.name()]);
    let parts: Vec<_> = parts.map(|part| utf8_percent_encode(part, ENCODED).to_string()).collect();
    format!("/explain/{}/{}", label(resource), parts.join("/"))
}

fn in_cluster(cluster: Option<&str>) -> String {
    cluster.map(|cluster| format!(" (cluster {cluster})")).unwrap_or_default()
}
