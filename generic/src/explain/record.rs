//! The data types that record one run of a key: its causes, handlers, reads, writes and children.

use std::{fmt::Display, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use remuda_apply::Readiness;
use remuda_rest::{Key, ResourceType, Verb};
use serde::{Serialize, Serializer};

use super::{Failure, Listed, Urgency, vocabulary::known_part};
use crate::{
    cache::{Cause, Phase},
    support::resource_label,
};

/// One run of a key through the handlers.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RunRecord {
    /// When it began.
    pub started: Timestamp,
    /// How long it took, or has taken so far.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// 1, plus the failures in a row before it.
    pub attempt: u32,
    /// The causes that merged into it.
    pub causes: Listed<Waking>,
    /// Each handler, in the order of the chain.
    pub handlers: Vec<HandlerRun>,
    /// Its tracked reads of caches, and its reads of the server.
    pub reads: Listed<Read>,
    /// The writes that it sent, also those that were refused.
    pub writes: Listed<Request>,
    /// The fields in which a status handler changed the status. They are found only for a key that is in a loop.
    pub status_fields: Listed<String>,
    /// What its generating handlers made of their children, if one came to apply them.
    #[serde(skip)]
    pub(crate) children: Option<Listed<Child>>,
}

/// One cause of a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Waking {
    /// What happened.
    #[serde(serialize_with = "shown")]
    pub cause: Cause,
    /// Whether the key's last run did that itself.
    pub is_own_write: bool,
}

/// One call of a handler.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HandlerRun {
    /// The handler's name.
    #[serde(serialize_with = "shown")]
    pub name: Arc<str>,
    /// How long it took. Zero while it runs.
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// How it ended.
    pub outcome: Outcome,
    /// What it [noted](crate::run::note).
    pub notes: Listed<&'static str>,
    /// What went wrong, or what it waits for.
    pub failures: Listed<Failure>,
}

/// How a handler ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Outcome {
    /// It has yet to return.
    Running,
    /// It returned `Ok`.
    Succeeded,
    /// It had nothing to do.
    Skipped,
    /// It asked to run again.
    NotYet,
    /// It met a conflict, or a cache that is not filled, and is retried.
    Stale,
    /// It failed, or could not be called.
    Failed,
}

/// A question that a run asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Read {
    /// One object, of a cache.
    Object {
        #[serde(serialize_with = "labelled")]
        resource: ResourceType,
        #[serde(serialize_with = "shown")]
        key: Key,
    },
    /// A list, of a cache.
    List {
        #[serde(serialize_with = "labelled")]
        resource: ResourceType,
        namespace: Option<String>,
        has_selector: bool,
    },
    /// A value of an index, of a cache.
    Index {
        #[serde(serialize_with = "labelled")]
        resource: ResourceType,
        #[serde(serialize_with = "shown")]
        index: Arc<str>,
    },
    /// A request to the API server.
    Request(Request),
}

/// A request that a run sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Request {
    /// As RBAC names it.
    #[serde(serialize_with = "shown")]
    pub verb: Verb,
    /// The kind.
    #[serde(serialize_with = "labelled")]
    pub resource: ResourceType,
    /// Such as `status`.
    pub subresource: Option<String>,
    /// The object, unless the request was about a collection.
    #[serde(serialize_with = "shown_if_some")]
    pub key: Option<Key>,
    /// Whether it was only a trial.
    pub is_dry_run: bool,
    /// The answer's HTTP status, if one came.
    pub code: Option<u16>,
}

impl Request {
    /// Whether the request failed, other than with "not found" or a conflict.
    pub(crate) fn is_refused(&self) -> bool {
        self.code.is_none_or(|code| code >= 400 && code != 404 && code != 409)
    }
}

/// An object that a key's generating handler applies, or that names the key's object as its owner.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Child {
    /// Its API group, which is empty for the core one.
    pub group: String,
    /// Its kind.
    pub kind: String,
    /// Its namespace and name.
    #[serde(serialize_with = "shown")]
    pub key: Key,
    /// What its parent does with it.
    pub phase: Phase,
    /// Whether it is ready.
    pub state: ChildState,
    /// Whether it is in the cluster of the factory that runs its parent, whose caches can then tell about it.
    #[serde(skip)]
    pub(crate) is_local: bool,
}

/// A child's readiness. `why` has only the words that Remuda or Kubernetes defines, and no free text from the object.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the enum says what the field is")]
pub enum ChildState {
    /// It is not ready, and somebody has to act.
    Failed { why: Option<String> },
    /// It is not ready, and may become so.
    InProgress { why: Option<String> },
    /// The cache of its kind does not have it.
    Missing,
    /// Its stage has not come.
    Held,
    /// It is no longer desired, and stays until every stage is written.
    Unpruned,
    /// The handler did not check its readiness, and no cache has it.
    Unknown,
    /// What depends on it can go ahead.
    Ready,
}

impl ChildState {
    pub(crate) fn of(readiness: &Readiness) -> Self {
        match readiness {
            Readiness::Ready => Self::Ready,
            Readiness::InProgress(reason) => Self::InProgress { why: known_part(reason) },
            Readiness::Failed(reason) => Self::Failed { why: known_part(reason) },
        }
    }

    pub(crate) fn urgency(&self) -> Urgency {
        if matches!(self, Self::Failed { .. }) { Urgency::Stuck } else { Urgency::Waiting }
    }

    pub(crate) fn is_unready(&self) -> bool {
        matches!(self, Self::Failed { .. } | Self::InProgress { .. })
    }
}

impl RunRecord {
    /// Whether some handler ended with `outcome`.
    pub(crate) fn has(&self, outcome: Outcome) -> bool {
        self.handlers.iter().any(|handler| handler.outcome == outcome)
    }

    pub(crate) fn unready(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().flat_map(|children| children.iter()).filter(|child| child.state.is_unready())
    }

    /// The run's fights with other writers. After two minutes they are ignored, since a lasting fight would have
    /// recurred.
    pub(crate) fn recent_fights(&self) -> impl Iterator<Item = (&HandlerRun, &Failure)> {
        let all =
            self.handlers.iter().flat_map(|handler| handler.failures.iter().map(move |one| (handler, one)));
        all.filter(|(_, failure)| matches!(failure, Failure::Fight { .. }))
            .filter(|_| Timestamp::now().duration_since(self.started).as_secs() < 120)
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        let reads = self.reads.iter().filter_map(|read| match read {
            Read::Request(request) => Some(request),
            _ => None,
        });
        reads.chain(self.writes.iter())
    }
}

pub(super) fn shown<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

fn shown_if_some<S: Serializer>(value: &Option<impl Display>, to: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(to)
}

pub(super) fn labelled<S: Serializer>(resource: &ResourceType, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&resource_label(resource))
}

fn seconds<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(duration.as_secs_f64())
}
