//! A factory's settings, and its connection.

use kube::core::GroupVersionKind;
use remuda_rest::{__private::RestInternals, RateLimit, Representation, ResourceType, Rest};

use super::{SharedControllerFactory, representation_of};
use crate::{
    ClientError, Kind, KindOptions, Timeouts,
    cache::{Options, OptionsKey},
    run::TestClock,
    support::Metrics,
};

/// Sets up a [`SharedControllerFactory`].
#[derive(Debug, Default)]
#[must_use]
#[doc(alias = "SharedControllerFactoryOptions", alias = "FactoryOptions")]
pub struct FactoryBuilder {
    options: Options,
    rate_limit: Option<RateLimit>,
}

impl FactoryBuilder {
    /// Settings for every kind.
    pub fn defaults(mut self, options: KindOptions) -> Self {
        self.options.defaults = options;
        self
    }

    /// Settings for `K`, which take precedence. `T` and `PartialObjectMeta<T>` have a cache each, and so settings each.
    pub fn kind<K: Kind>(mut self, options: KindOptions) -> Self {
        self.options
            .kinds
            .insert(OptionsKey::new(ResourceType::of::<K>().gvk(), representation_of::<K>()), options);
        self
    }

    /// Settings for the whole objects of a kind that has no Rust type. They hold for all of its versions.
    pub fn dynamic_kind(mut self, gvk: &GroupVersionKind, options: KindOptions) -> Self {
        self.options.kinds.insert(OptionsKey::new(gvk.clone(), Representation::Whole), options);
        self
    }

    /// The bounds on waiting.
    pub fn timeouts(mut self, timeouts: Timeouts) -> Self {
        self.options.timeouts = timeouts;
        self
    }

    /// Limits the rate of all requests. By default only the server does.
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(limit), ..self }
    }

    /// Sets the time that handlers see, for a test. Timers, Leases and the times in conditions keep the real time.
    pub fn clock(mut self, clock: TestClock) -> Self {
        self.options.clock = Some(clock);
        self
    }

    /// Makes a factory that changes nothing, on which an operator can preview its handlers.
    ///
    /// Every write through it is a dry run, and a request that has no dry run, such as an exec, fails. It records no event,
    /// starts no task, and cannot [run](SharedControllerFactory::run).
    pub fn for_preview(mut self) -> Self {
        self.options.is_preview = true;
        self
    }

    pub(crate) fn metrics(mut self, metrics: Metrics) -> Self {
        self.options.metrics = Some(metrics);
        self
    }

    /// Connects as the kubeconfig or the pod's service account says. Fails within 10 s if the server does not answer.
    pub async fn try_default(self) -> Result<SharedControllerFactory, ClientError> {
        Ok(self.finish(Rest::try_default().await?))
    }

    /// Connects as `config` says. Fails within 10 s if the server does not answer.
    pub async fn connect(self, config: kube::Config) -> Result<SharedControllerFactory, ClientError> {
        Ok(self.finish(Rest::connect(config).await?))
    }

    /// Uses `client`, and makes no request yet.
    pub fn build(self, client: kube::Client) -> SharedControllerFactory {
        self.finish(Rest::new(client))
    }

    /// Reaches no cluster and reads no kubeconfig. Register handlers on it as usual, and an operator can print what they
    /// need in order to be deployed. Every request fails.
    pub fn offline(mut self) -> SharedControllerFactory {
        self.options.offline = true;
        self.finish(Rest::disconnected())
    }

    fn finish(self, rest: Rest) -> SharedControllerFactory {
        let rest = self.rate_limit.into_iter().fold(rest, Rest::with_rate_limit);
        let rest = if self.options.is_preview { rest.with_dry_runs_only() } else { rest };
        SharedControllerFactory::assemble(rest, self.options)
    }
}
