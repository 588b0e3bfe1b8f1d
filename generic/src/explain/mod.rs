//! Why a key is stuck, or keeps running, as data. Start at [`Explainer`](crate::Explainer).
//!
//! An explanation holds names, counts, times and Remuda's own words. The text of a handler's error, a server's message, a
//! condition's message, a selector and an index value may all quote an object, so none of them is ever copied into one.

mod display;
pub(crate) mod explainer;
mod failure;
mod journal;
mod key_state;
mod listed;
mod model;
pub(crate) mod pending;
mod record;
mod trace;
mod vocabulary;

pub(crate) use explainer::explain_cluster_too;
pub use failure::{Denier, Failure, FieldFault};
pub use journal::MEMORY_BOUND;
pub(crate) use journal::{Journal, PastRuns, Replica};
pub use listed::Listed;
pub use model::{
    Attention, Awaited, CacheFault, Concern, ExplainError, Explanation, Finalizer, Overview, Presence, State,
    Urgency,
};
pub use record::{Child, ChildState, HandlerRun, Outcome, Read, Request, RunRecord, Waking};

pub use crate::{cache::run::observer::Phase, controller::Slowdown};
