//! Fills in the [`RunRecord`] of a run while it happens, and adds it to the journal at the end. This happens only if
//! the factory keeps a journal.
//!
//! Each list has a fixed limit, past which an item is only counted. Only a failure is formatted.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use remuda_apply::ObjectId;
use remuda_rest::{__private::Exchange, DecodeError, Key, ResourceType};

use serde_json::Value;

use super::{Child, ChildState, Failure, HandlerRun, Journal, Listed, Outcome, Read, Request, RunRecord};
use crate::{
    HandlerError,
    cache::{ApplyPass, CacheQuery, RunObserver},
    support::Verdict,
};

const MOST_NOTES: usize = 8;
const MOST_READS: usize = 16;
const MOST_WRITES: usize = 16;
const MOST_CHILDREN: usize = 32;
const MOST_STATUS_FIELDS: usize = 8;

pub(super) struct Trace {
    pub journal: Arc<Journal>,
    pub controller: u64,
    pub key: Key,
    pub began: Instant,
    /// No other lock is taken under it.
    pub record: Mutex<RunRecord>,
}

impl Trace {
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn so_far(&self) -> RunRecord {
        RunRecord { duration: self.elapsed(), ..self.record.lock().clone() }
    }

    fn add_handler(&self, name: &Arc<str>, outcome: Outcome, failures: Listed<Failure>) {
        let handler = HandlerRun {
            name: name.clone(),
            duration: Duration::ZERO,
            outcome,
            notes: Listed::default(),
            failures,
        };
        self.record.lock().handlers.push(handler);
    }
}

/// Collects the paths at which two statuses differ. A map key that only one of them has may be secret data, so then
/// only the map is named.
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

impl RunObserver for Trace {
    fn handler_started(&self, name: &Arc<str>) {
        self.add_handler(name, Outcome::Running, Listed::default());
    }

    fn noted(&self, text: &'static str) {
        if let Some(handler) = self.record.lock().handlers.last_mut() {
            keep(&mut handler.notes, MOST_NOTES, text, true);
        }
    }

    /// Ends the handler that was entered last.
    fn handler_ended(&self, duration: Duration, error: Option<&HandlerError>) {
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
            if let ([failure @ Failure::Other], Some(note)) =
                (&mut handler.failures.items[..], handler.notes.last())
            {
                *failure = Failure::Noted { note };
            }
        }
    }

    /// Notes that a handler cannot take the object.
    fn undecodable(&self, name: &Arc<str>, cause: &DecodeError) {
        let failure = Failure::of_decoding(Some("the object".to_owned()), cause);
        self.add_handler(name, Outcome::Failed, Listed::first(1, [failure]));
    }

    /// Notes the children of a pass, those that are not ready first.
    fn applied(&self, pass: &ApplyPass<'_>) {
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
        // An apply that held back a stage has checked the readiness of all the earlier stages.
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
                let key = moved.as_ref().unwrap_or(key);
                children.items.push(child(&gvk.group, &gvk.kind, key, state.clone()));
            }
        }
        let total = pass.desired.len() + unpruned.len();
        children.omitted = children.omitted.max(total.saturating_sub(children.len())) + earlier.omitted;
        children.items.extend(earlier.items);
    }

    fn status_changed(&self, old: &Value, new: &Value) {
        differences("status", old, new, &mut self.record.lock().status_fields);
    }

    fn ended(&self, is_present: bool, is_troubled: bool) {
        let run = RunRecord { duration: self.elapsed(), ..std::mem::take(&mut *self.record.lock()) };
        self.journal.ran(self.controller, &self.key, run, is_present, is_troubled);
    }

    fn read(&self, resource: &ResourceType, topic: &CacheQuery) {
        self.record.lock().reads.add(MOST_READS, || {
            let resource = resource.clone();
            match topic {
                CacheQuery::Object(key) => Read::Object { resource, key: key.clone() },
                CacheQuery::List(namespace, selector) => Read::List {
                    resource,
                    namespace: namespace.clone(),
                    has_selector: !selector.0.is_empty(),
                },
                CacheQuery::Index(index, _) => Read::Index { resource, index: index.clone() },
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

/// Adds an item to a list. If the list is full, an important item replaces the last one.
fn keep<T>(list: &mut Listed<T>, most: usize, item: T, is_important: bool) {
    if is_important && list.len() == most {
        list.items.pop();
        list.omitted += 1;
    }
    list.add(most, || item);
}
