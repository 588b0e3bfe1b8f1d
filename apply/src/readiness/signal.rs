//! [`Signal`]: what one condition or status field says about the readiness of a custom resource.

/// The variants are listed strongest first. The text is the reason why the object is not ready.
#[derive(Debug)]
pub(super) enum Signal {
    /// The object has failed, and somebody has to act.
    Failed(String),
    /// The object is not ready, whatever else its status says.
    NotReady(String),
    /// The object as a whole is ready, as `Ready=True` says.
    Ready,
    /// The object is not ready, unless there is a [`Signal::Ready`].
    Inconclusive(String),
    /// A part of the object is ready, as `DatabaseReady=True` says. That is enough if there is no other signal.
    PartReady,
}

impl Signal {
    /// The strongest signal, or the first of several equally strong ones.
    pub fn strongest(signals: impl IntoIterator<Item = Self>) -> Option<Self> {
        signals.into_iter().min_by_key(|signal| match signal {
            Self::Failed(_) => 0,
            Self::NotReady(_) => 1,
            Self::Ready => 2,
            Self::Inconclusive(_) => 3,
            Self::PartReady => 4,
        })
    }
}
