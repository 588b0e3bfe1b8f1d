//! The bottom layer: errors, selectors, the work queue, tasks, metrics and Events. Nothing here knows about caches.

pub mod error;
pub mod fault_point;
pub mod hash;
pub mod metrics;
pub mod object;
pub mod query;
pub mod queue;
pub mod recorder;
pub mod registration;
pub mod report;
pub mod selector;
pub mod tasks;

/// Implements `Debug` as the name of the type alone, for a type that holds closures or locks.
macro_rules! opaque_debug {
    ($name:ident $(<$parameter:ident>)?) => {
        impl$(<$parameter>)? std::fmt::Debug for $name$(<$parameter>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use error::{Overdue, Panicked, Verdict, guarded, guarded_async};
pub(crate) use hash::stable_hash;
pub(crate) use metrics::{
    HandlerMetrics, Metrics, QueueLoad, QueueMetrics, RequestSeriesOwner, resource_label,
};
pub(crate) use object::{AnyObject, Document, Head, MetadataOf, Name, equivalent, unchanged};
pub(crate) use opaque_debug;
pub(crate) use query::{Query, Watch, metadata_only};
pub(crate) use queue::{LONGEST_DELAY, Pool, Position, Queue, QueueKey, Worker, YieldQueue, jittered};
pub(crate) use recorder::{EventType, Recorder, Sink};
pub(crate) use registration::{Guard, StartGate, next_number};
pub(crate) use report::{announce, report, report_key};
pub(crate) use selector::{OWNER_TAG, Requirement, Test, is_qualified_name};
pub(crate) use tasks::Tasks;
