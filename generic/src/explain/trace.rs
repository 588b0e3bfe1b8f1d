//! Fills in the record of a run as it goes. A run has a trace only while its factory keeps a journal.
//!
//! Each list has a fixed limit, past which an item is only counted. Only a failure is formatted.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use remuda_apply::{ObjectId, ObjectSet, Report};
use remuda_rest::{__private::Exchange, DecodeError, Key, ResourceType};
use serde::Serialize;
use serde_json::Value;

use super::{
    failure::Failure,
    listed::Listed,
    record::{Child, ChildState, HandlerRun, Outcome, Phase, Read, Request, RunRecord, Waking},
};
use crate::{
    HandlerError,
    error::Verdict,
    run::{Observer, Run, Topic},
};

const MOST_READS: usize = 16;
const MOST_WRITES: usize = 16;
const MOST_CHILDREN: usize = 32;
const MOST_STATUS_FIELDS: usize = 8;
/// Statuses are compared from this lap on, so that a key that settles never pays for it.
const SUSPECT_LAPS: u32 = 3;

pub(crate) struct Trace {
    began: Instant,
    /// No other lock is taken under it.
    record: Mutex<RunRecord>,
}

/// A generating handler's pass.
pub(crate) struct Pass<'a> {
    pub phase: Phase,
    pub desired: &'a ObjectSet,
    /// Where a child that names no namespace goes, if not beside its parent.
    pub default_namespace: Option<&'a str>,
    pub result: &'a remuda_apply::Result<Report>,
    /// Whether the pass judges its last stage too.
    pub judges_all: bool,
    /// Whether the children are in the cluster of the factory that runs their parent.
    pub is_local: bool,
}

impl Trace {
    pub fn begin(causes: Listed<Waking>, attempt: u32) -> Arc<Self> {
        let record = RunRecord {
            started: Timestamp::now(),
            duration: Duration::ZERO,
            attempt,
            causes,
            handlers: Vec::new(),
            reads: Listed::default(),
            writes: Listed::default(),
            status_fields: Listed::default(),
            children: None,
        };
        Arc::new(Self { began: Instant::now(), record: Mutex::new(record) })
    }

    pub fn of(run: &Run) -> Option<&Self> {
        (run.observer.as_deref()? as &dyn Any).downcast_ref()
    }

    /// Calls `note` if the present run has a trace.
    pub fn with(note: impl FnOnce(&Self)) {
        Run::with(|run| Self::of(run).map(note));
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn so_far(&self) -> RunRecord {
        RunRecord { duration: self.elapsed(), ..self.record.lock().clone() }
    }

    pub fn end(&self) -> RunRecord {
        let mut record = self.record.lock();
        RunRecord {
            duration: self.elapsed(),
            causes: std::mem::take(&mut record.causes),
            handlers: std::mem::take(&mut record.handlers),
            reads: std::mem::take(&mut record.reads),
            writes: std::mem::take(&mut record.writes),
            status_fields: std::mem::take(&mut record.status_fields),
            children: record.children.take(),
            ..*record
        }
    }

    pub fn enter(&self, name: &Arc<str>) {
        self.add_handler(name, Outcome::Running, Listed::default());
    }

    /// Notes that a handler cannot take the object.
    pub fn undecodable(&self, name: &Arc<str>, cause: &DecodeError) {
        let failure = Failure::of_decoding(Some("the object".to_owned()), cause);
        self.add_handler(name, Outcome::Failed, Listed::first(1, [failure]));
    }

    fn add_handler(&self, name: &Arc<str>, outcome: Outcome, failures: Listed<Failure>) {
        let handler = HandlerRun { name: name.clone(), duration: Duration::ZERO, outcome, failures };
        self.record.lock().handlers.push(handler);
    }

    /// Ends the handler that was entered last.
    pub fn leave(&self, duration: Duration, error: Option<&HandlerError>) {
        let outcome = match error.map(HandlerError::verdict) {
            None => Outcome::Succeeded,
            Some(Verdict::Skipped) => Outcome::Skipped,
            Some(Verdict::NotYet) => Outcome::NotYet,
            Some(Verdict::Stale) => Outcome::Stale,
            Some(Verdict::Failed) => Outcome::Failed,
        };
        let failed = error.filter(|_| matches!(outcome, Outcome::Stale | Outcome::Failed));
        let failures = failed.map(Failure::all_of).unwrap_or_default();
        if let Some(handler) = self.record.lock().handlers.last_mut() {
            handler.duration = duration;
            handler.outcome = outcome;
            handler.failures = failures;
        }
    }

    /// Notes the children of a pass, those that are not ready first.
    pub fn applied(&self, pass: &Pass<'_>) {
        let (unready, held, unpruned) = match pass.result {
            Ok(report) => (report.unready(), report.held(), report.unpruned()),
            Err(error) => (error.unready(), error.held(), error.unpruned()),
        };
        let child = |group: &str, kind: &str, key: &Key, state| Child {
            group: group.to_owned(),
            kind: kind.to_owned(),
            key: key.clone(),
            phase: pass.phase,
            state,
            is_local: pass.is_local,
        };
        let known =
            |id: &ObjectId, state| child(&id.resource.api().group, &id.resource.api().kind, &id.key, state);
        let mut record = self.record.lock();
        let children = record.children.get_or_insert_default();
        let earlier = std::mem::take(children);
        for has_failed in [true, false] {
            for one in unready.iter().filter(|one| one.readiness.is_failed() == has_failed) {
                children.add(MOST_CHILDREN, || known(&one.object, ChildState::of(&one.readiness)));
            }
        }
        for (ids, state) in [(held, ChildState::Held), (unpruned, ChildState::Unpruned)] {
            ids.iter().for_each(|id| children.add(MOST_CHILDREN, || known(id, state.clone())));
        }
        // A pass that holds something back has judged all the rest.
        let is_judged = pass.result.is_ok() && (pass.judges_all || !held.is_empty());
        let state = if is_judged { ChildState::Ready } else { ChildState::Unknown };
        let special = children.len();
        for (gvk, key) in pass.desired.keys() {
            let is_this = |other: &Child| {
                other.kind == gvk.kind
                    && other.group == gvk.group
                    && other.key.name() == key.name()
                    && key.namespace().is_none_or(|namespace| other.key.namespace() == Some(namespace))
            };
            if children.len() < MOST_CHILDREN && !children[..special].iter().any(is_this) {
                let moved = pass.default_namespace.filter(|_| key.namespace().is_none());
                let moved = moved.map(|namespace| Key::namespaced(namespace, key.name()));
                children.items.push(child(
                    &gvk.group,
                    &gvk.kind,
                    moved.as_ref().unwrap_or(key),
                    state.clone(),
                ));
            }
        }
        let total = pass.desired.len() + unpruned.len();
        children.omitted = children.omitted.max(total.saturating_sub(children.len())) + earlier.omitted;
        children.items.extend(earlier.items);
    }

    /// Notes the fields in which the present run changes its status, if it may be in a loop.
    pub fn status_changes(old: &impl Serialize, new: &impl Serialize) {
        Run::with(|run| {
            let trace = Self::of(run).filter(|_| run.history.lineage.laps >= SUSPECT_LAPS)?;
            let old = serde_json::to_value(old).ok()?;
            let new = serde_json::to_value(new).ok()?;
            differences("status", &old, &new, &mut trace.record.lock().status_fields);
            Some(())
        });
    }
}

/// A key that only one of two maps has may be data, so there the map is named and not the key.
fn differences(path: &str, old: &Value, new: &Value, found: &mut Listed<String>) {
    match (old, new) {
        _ if old == new => {}
        (Value::Object(old), Value::Object(new)) => {
            for (name, (old, new)) in old.iter().filter_map(|(name, old)| Some((name, (old, new.get(name)?))))
            {
                differences(&format!("{path}.{name}"), old, new, found);
            }
            if old.len() != new.len() || old.keys().any(|name| !new.contains_key(name)) {
                found.add(MOST_STATUS_FIELDS, || path.to_owned());
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (at, (old, new)) in old.iter().zip(new).enumerate() {
                differences(&format!("{path}[{at}]"), old, new, found);
            }
        }
        _ => found.add(MOST_STATUS_FIELDS, || path.to_owned()),
    }
}

impl Observer for Trace {
    fn read(&self, resource: &ResourceType, topic: &Topic) {
        self.record.lock().reads.add(MOST_READS, || {
            let resource = resource.clone();
            match topic {
                Topic::Object(key) => Read::Object { resource, key: key.clone() },
                Topic::List(namespace, selector) => Read::List {
                    resource,
                    namespace: namespace.clone(),
                    has_selector: !selector.0.is_empty(),
                },
                Topic::Index(index, _) => Read::Index { resource, index: index.clone() },
            }
        });
    }

    fn requested(&self, exchange: &Exchange<'_>) {
        let request = Request {
            verb: exchange.verb,
            resource: exchange.resource.clone(),
            subresource: exchange.subresource().map(str::to_owned),
            key: exchange.key.filter(|key| !key.name().is_empty()).cloned(),
            is_dry_run: exchange.is_dry_run(),
            code: exchange.code,
        };
        let mut record = self.record.lock();
        let is_refused = request.is_refused();
        match exchange.verb.is_write() {
            true => keep(&mut record.writes, MOST_WRITES, request, is_refused),
            false => keep(&mut record.reads, MOST_READS, Read::Request(request), is_refused),
        }
    }
}

/// A refusal takes the last place of a full list.
fn keep<T>(list: &mut Listed<T>, most: usize, item: T, is_refused: bool) {
    if is_refused && list.len() == most {
        list.items.pop();
        list.omitted += 1;
    }
    list.add(most, || item);
}
