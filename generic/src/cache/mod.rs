//! The cache of one kind, with no Rust type: its `store` of objects, the `informer` that keeps the store current, the
//! decisions in `sync` that the informer follows, and the tracking in `run` of what each handler reads and writes.

pub mod informer;
pub mod options;
pub mod run;
pub mod store;
pub mod sync;

pub(crate) use informer::{
    CacheContext, ControlAnnotation, LONGEST_START, NamespaceObserver, NamespaceState, Purpose, SWEEP_EVERY,
    SharedInformer, WriteEffect, informer_of, pauses, report_undecodable,
};
pub(crate) use options::{KindSettings, NamespaceScope, Options, OptionsKey};
pub(crate) use run::{
    ApplyPass, CacheQuery, Cause, Departure, KeyRunner, Lineage, Phase, PlannedChange, ReadTracker,
    RequestCounter, Run, RunHistory, RunObserver, Subscription, Trigger, VersionId, Wakeup, Writes,
    WritesInFlight, add_planned, in_event_handler, is_enqueue_local, wake_all,
};
pub(crate) use store::{
    Change, ChangeKind, Entry, KnownChange, Listener, Listing, LogicalTime, Origin, Partition,
    RequiredVersions, Store, version_number,
};
pub(crate) use sync::{
    CacheProgress, CatchUp, CatchUpAction, CatchUpAnswer, Handover, PROMPT_DELIVERY, Reflector,
    ReflectorEffect, ReflectorEvent, ReflectorRequest, ReflectorStep, Severity, Snapshot,
};
