//! The settings of a work loop.

use std::{fmt, future::Future, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use remuda_rest::ResourceType;
use tokio_util::sync::CancellationToken;

use crate::{Kind, Timeouts};

pub(super) type Routine = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, ()> + Send>;

/// How [`run`](super::run) works its queue off.
#[must_use]
pub struct RunOptions {
    pub(super) workers: usize,
    pub(super) stuck: Duration,
    pub(super) grace: Duration,
    pub(super) retries: Retries,
    pub(super) routines: Vec<Routine>,
}

#[derive(Clone, Debug)]
pub(super) struct Retries {
    pub most: u32,
    pub revisit_after: Option<Duration>,
    pub kind: Option<ResourceType>,
}

impl RunOptions {
    /// The defaults.
    pub fn new() -> Self {
        let retries = Retries { most: 10, revisit_after: Some(Duration::from_secs(600)), kind: None };
        let Timeouts { stuck, shutdown: grace, .. } = Timeouts::default();
        Self { workers: 5, stuck, grace, retries, routines: Vec::new() }
    }

    /// Runs this many keys at once, not counting those that are [stuck](Self::stuck). The default is 5, and the least is 1.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: workers.max(1), ..self }
    }

    /// How often a run that has not returned is reported. From the first time it no longer counts against the
    /// workers, for up to 100 runs. The default is 60 s.
    pub fn stuck(self, stuck: Duration) -> Self {
        Self { stuck, ..self }
    }

    /// Gives a key up after this many retries in a row. The default is 10.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.retries.most = retries;
        self
    }

    /// When a key that was given up starts afresh, if no event comes first. The default is 10 min, and `None` is never.
    pub fn revisit_after(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.retries.revisit_after = delay.into();
        self
    }

    /// Says that the keys name objects of `K`. The server's "not found" for a key's own object then counts as success.
    /// For any other object it is a failure.
    pub fn kind<K: Kind>(mut self) -> Self {
        self.retries.kind = Some(ResourceType::of::<K>());
        self
    }

    /// How long running keys and routines get at shutdown. The default is 25 s.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Adds a task that runs once, beside the workers. Its token is cancelled when they are told to stop.
    pub fn routine<Fut>(mut self, routine: impl FnOnce(CancellationToken) -> Fut + Send + 'static) -> Self
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.routines.push(Box::new(|stop| routine(stop).boxed()));
        self
    }
}

impl Default for RunOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RunOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions")
            .field("workers", &self.workers)
            .field("retries", &self.retries)
            .finish_non_exhaustive()
    }
}
