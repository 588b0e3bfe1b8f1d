//! How the program uses an informer. That decides how long it lives, and whether its failures make the process unready.

/// Why a kind is in a factory. A later variant takes precedence over an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// The cache only saves list requests. Readiness ignores it.
    #[default]
    Optimization,
    /// The kind is watched for a while, and its CRD may be deleted meanwhile.
    Temporary,
    /// The program asked for the kind in the ordinary way, so it stays until the factory stops.
    Permanent,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub purpose: Purpose,
    /// Whether the informer was added while its factory was already running.
    pub is_late: bool,
    /// Whether anybody has asked for the list and the watch.
    pub is_wanted: bool,
    /// Whether some reader needs the kind to be served.
    pub is_required: bool,
    /// Whether the handlers were removed together with the kind's CRD.
    pub is_abandoned: bool,
}

impl Usage {
    /// Whether it is no fault if the server does not serve the kind.
    pub fn is_optional(self) -> bool {
        self.is_abandoned || !self.is_required || self.purpose != Purpose::Permanent
    }

    /// Whether a process that was ready stays ready during this informer's first list.
    pub fn may_be_filling(self) -> bool {
        self.is_late && self.purpose != Purpose::Permanent
    }
}
