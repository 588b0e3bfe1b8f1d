//! Why a key is stuck, or keeps running, as data. Start at [`Explainer`](crate::Explainer).
//!
//! An explanation holds names, counts, times and Remuda's own words. The text of a handler's error, a server's message, a
//! condition's message, a selector and an index value may all quote an object, so none of them is ever copied into one.

mod failure;
mod journal;
mod listed;
mod model;
mod record;
mod trace;
mod vocabulary;
mod words;

pub use failure::{Denier, Failure, FieldFault};
pub use journal::MEMORY_BOUND;
pub(crate) use journal::{Journal, Past, Replica};
pub use listed::Listed;
pub use model::{
    Attention, Awaited, CacheFault, Concern, ExplainError, Explanation, Finalizer, Overview, Presence,
    Slowdown, State, Urgency,
};
pub use record::{Child, ChildState, HandlerRun, Outcome, Phase, Read, Request, RunRecord, Waking};
pub(crate) use trace::{Pass, Trace};
