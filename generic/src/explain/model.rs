//! The data types of an explanation: the state and concerns of one key, and the overview of a whole factory.

use k8s_openapi::jiff::Timestamp;
use remuda_rest::{Key, ResourceType};
use serde::Serialize;

use super::{
    Child, Failure, Listed, Request, RunRecord,
    record::{labelled, shown},
};
use crate::{cache::Cause, controller::Slowdown};

/// All that this process knows of one key.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Explanation {
    /// The kind.
    #[serde(serialize_with = "labelled")]
    pub resource: ResourceType,
    /// The key.
    #[serde(serialize_with = "shown")]
    pub key: Key,
    /// The cluster whose handlers this is about. `None` for the factory's own handlers.
    pub cluster: Option<String>,
    /// What the key is doing now.
    pub state: State,
    /// What is wrong, the most urgent first.
    pub concerns: Vec<Concern>,
    /// Whether the cache has its object.
    pub object: Presence,
    /// The object's finalizers.
    pub finalizers: Listed<Finalizer>,
    /// Its children, those that are not ready first.
    pub children: Listed<Child>,
    /// Its last runs, the latest first, which may be under way.
    pub runs: Vec<RunRecord>,
    /// The caches that are not filled or not watching.
    pub caches: Listed<CacheFault>,
    /// The same key in the kind's other chains: those of other clusters, versions, or of its metadata.
    pub others: Listed<Explanation>,
}

/// What a key is doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum State {
    /// A worker has it.
    Running { since: Timestamp, handler: Option<String> },
    /// It runs once a worker is free. `depth` keys are queued in all.
    Queued {
        since: Timestamp,
        #[serde(serialize_with = "shown")]
        cause: Cause,
        depth: usize,
    },
    /// Its last runs failed.
    BackingOff { until: Timestamp, failures: u32 },
    /// A change has woken it, and it is being slowed down.
    Held { until: Timestamp, why: Slowdown },
    /// It runs when something has happened, or at `until` if that is sooner.
    Waiting { awaited: Awaited, until: Option<Timestamp> },
    /// Another replica has it: the one with this identity, which begins with its host name, if one is known.
    Elsewhere { replica: Option<String> },
    /// It runs when something that it depends on changes.
    Idle,
    /// Its namespace is not one that this process watches.
    OutOfScope,
    /// The kind is cached, and has no handler.
    NoHandler,
    /// The factory is shutting down, or has.
    Stopped,
}

/// What a key waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Awaited {
    /// The start of the handlers, which follows the caches' first lists and any election.
    Start,
    /// The first list of its kind.
    Cache,
    /// A list of its kind in its namespace.
    Namespace,
    /// A change of a child that is not ready.
    Children,
    /// The removal of its finalizers.
    Finalizers,
    /// The time that a handler or an `enqueue_after` asked for.
    Timer,
}

/// What a cache has under a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the field is named for what it holds")]
pub enum Presence {
    /// A living object.
    Present,
    /// One that is being deleted.
    Deleting { since: Option<Timestamp> },
    /// Nothing.
    Absent,
}

/// A finalizer on an object.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finalizer {
    /// Its name.
    pub name: String,
    /// The remove or generating handler that takes it off. `None` if no such handler of this process does.
    pub handler: Option<String>,
}

/// Something about a key that needs attention.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what they hold")]
pub enum Concern {
    /// A handler failed in the last run, or was in a [fight](Failure::Fight) within the last two minutes.
    Failed { handler: String, failure: Failure },
    /// The last run failed, and the server had refused it this request.
    Refused { request: Request },
    /// This many runs have failed in a row, and no record says how.
    Failing { failures: u32 },
    /// A child has failed, or is not ready yet. `held` children wait for it.
    Unready { child: Child, held: usize },
    /// The object is being deleted, and this holds it.
    Finalizer { finalizer: Finalizer },
    /// The present run has taken long.
    LongRun { handler: Option<String>, seconds: u64 },
    /// Its namespace cannot be read.
    Parked,
    /// It is being slowed down. These fields of its status changed in its last runs.
    Slowed { why: Slowdown, status_fields: Vec<String> },
    /// It ran this often in a minute.
    Frequent { runs: u32 },
    /// A handler said "not yet" in the last run.
    NotYet { handler: String },
}

/// The classes of concerns, the most urgent first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Urgency {
    /// Its runs fail.
    Failing,
    /// It gets no further until somebody else acts.
    Stuck,
    /// It keeps running.
    Hot,
    /// It may get further with no help.
    Waiting,
}

impl Concern {
    /// Its class.
    pub fn urgency(&self) -> Urgency {
        match self {
            Self::Failed { .. } | Self::Refused { .. } | Self::Failing { .. } => Urgency::Failing,
            Self::Unready { child, .. } => child.state.urgency(),
            Self::Finalizer { .. } | Self::LongRun { .. } | Self::Parked => Urgency::Stuck,
            Self::Slowed { .. } | Self::Frequent { .. } => Urgency::Hot,
            Self::NotYet { .. } => Urgency::Waiting,
        }
    }
}

/// A cache that is not filled or not watching.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CacheFault {
    /// The kind.
    #[serde(serialize_with = "labelled")]
    pub resource: ResourceType,
    /// The namespace, if the cache has a watch for each.
    pub namespace: Option<String>,
    /// The cluster that the cache watches. `None` for the factory's own.
    pub cluster: Option<String>,
    /// Why.
    pub failure: Failure,
}

/// What needs attention in a factory.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Overview {
    /// Whether this process runs handlers.
    pub is_working: bool,
    /// The identities of the other replicas that have keys.
    pub replicas: Vec<String>,
    /// The caches that are not filled or not watching.
    pub caches: Listed<CacheFault>,
    /// The keys, the most urgent first, and up to 50 of each [`Urgency`].
    pub keys: Listed<Attention>,
    /// The kinds that can be asked about, such as `deployments.apps`.
    pub resources: Vec<String>,
}

/// A key that needs attention.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Attention {
    /// That of its first concern.
    pub urgency: Urgency,
    /// The kind.
    #[serde(serialize_with = "labelled")]
    pub resource: ResourceType,
    /// The key.
    #[serde(serialize_with = "shown")]
    pub key: Key,
    /// The cluster whose handlers this is about. `None` for the factory's own handlers.
    pub cluster: Option<String>,
    /// What is wrong, the most urgent first.
    pub concerns: Vec<Concern>,
}

/// Why there is no explanation.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for what the messages say")]
pub enum ExplainError {
    /// The factory watches no such kind.
    #[error("this process watches no resource {asked:?}; it watches: {}", .known.join(", "))]
    UnknownResource { asked: String, known: Vec<String> },
    /// Several groups have such a kind.
    #[error("the resource {asked:?} is ambiguous; write one of: {}", .candidates.join(", "))]
    AmbiguousResource { asked: String, candidates: Vec<String> },
    /// The key has a namespace and the kind has none, or the reverse.
    #[error(
        "{resource} {}",
        if *.is_namespaced { "are namespaced; write NAMESPACE/NAME" } else { "have no namespace; write NAME alone" }
    )]
    Scope { resource: String, is_namespaced: bool },
    /// The filled cache has no such object, and no run of the key is remembered.
    #[error(
        "{resource} {key} is not in the cache, and has not run lately; it does not exist, or the cache's selectors \
         leave it out. The cache has {cached} objects{}{}",
        if .some.is_empty() { "" } else { ", such as: " },
        .some.join(", ")
    )]
    UnknownKey { resource: String, key: Key, cached: usize, some: Vec<String> },
}
