//! What a run is given, and what comes of it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    Exploration,
    baseline::Baseline,
    journal::Entries,
    names::Names,
    secrets::Secrets,
    state::Rules,
    world::{Server, Snapshot},
};
use crate::Error;

/// What all runs of an exploration share.
pub(super) struct Setting<'s, 'a> {
    pub options: &'s Exploration<'a>,
    pub server: Server,
    pub secrets: Arc<Secrets>,
    pub names: Arc<Names>,
    /// As [`Journal::local`](super::journal::Journal::local).
    pub local: BTreeSet<String>,
    /// For the start, each step and the end. `None` where the clean runs have a failing key. Empty during those runs.
    pub baselines: Vec<Option<Baseline>>,
}

/// Why a run ended early.
pub(super) enum Stop {
    /// What went wrong, and then the details.
    Failed(Vec<String>),
    Unsettled(Vec<String>),
    Unreached(&'static str),
    Broken(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

/// A run that came to its end.
pub(super) struct Record {
    pub namespace: String,
    pub entries: Entries,
    /// Like [`Setting::baselines`].
    pub snapshots: Vec<Option<Snapshot>>,
}

impl Setting<'_, '_> {
    pub fn rules(&self) -> Rules<'_> {
        Rules {
            names: &self.names,
            ignored: &self.options.ignored,
            secrets: &self.secrets,
            server: &self.server,
        }
    }
}
