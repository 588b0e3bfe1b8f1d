//! [`ExternalHandler`]: the options for one kind's resources.

use std::{fmt, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use remuda_generic::{CacheOf, ControllerOf, Kind, StatusAccessor, recorder::Recorder, rest::Rest};

use crate::{External, Provider, calls::Caller, memory::Memories, record::Records};

/// Keeps sums of durations far from overflowing.
const LONGEST: Duration = Duration::from_secs(30 * 86_400);

type SecretName<K> = Box<dyn Fn(&K) -> String + Send + Sync>;
type FillStatus<R, S> = Box<dyn Fn(&R, &mut S) + Send + Sync>;

/// Gives each object of the kind `K` a resource `R` outside the cluster, and reports on it in the status `S`.
#[must_use = "nothing happens until `register` is called"]
pub struct ExternalHandler<K, R, S> {
    pub(crate) name: String,
    pub(crate) external: Box<dyn External<Object = K, Resource = R>>,
    pub(crate) accessor: StatusAccessor<K, S>,
    pub(crate) provider: Provider,
    pub(crate) poll: Duration,
    pub(crate) read_lag: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) secret_name: Option<SecretName<K>>,
    pub(crate) secret_namespace: Option<String>,
    pub(crate) generates_password: bool,
    pub(crate) fill_status: FillStatus<R, S>,
    pub(crate) former_homes: Vec<String>,
}

/// A registered handler: its options, and what it has from the factory.
pub(crate) struct Registered<K, R, S> {
    pub options: ExternalHandler<K, R, S>,
    pub caller: Caller,
    pub records: Records,
    /// The annotation by which a person names the resource to adopt.
    pub adopt_annotation: String,
    /// The objects, indexed under the name of the record's annotation by the ids that they claim.
    pub claims: CacheOf<DynamicObject>,
    /// Held from checking that no object claims an id until the claim is saved.
    pub claiming: tokio::sync::Mutex<()>,
    pub secrets: ControllerOf<Secret>,
    pub recorder: Recorder,
    pub rest: Rest,
    pub memories: Memories,
}

impl<K: Kind, R: Send + Sync + 'static, S> ExternalHandler<K, R, S> {
    /// `name` is stored in each object's finalizer and annotations, so it must never change. `status` finds an object's
    /// status, as `|database| &mut database.status` does.
    pub fn new(
        name: &str,
        external: impl External<Object = K, Resource = R>,
        status: StatusAccessor<K, S>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            external: Box::new(external),
            accessor: status,
            provider: Provider::new(name),
            poll: Duration::from_secs(60),
            read_lag: Duration::from_secs(120),
            call_timeout: Duration::from_secs(300),
            secret_name: None,
            secret_namespace: None,
            generates_password: false,
            fill_status: Box::new(|_, _| ()),
            former_homes: Vec::new(),
        }
    }

    /// Shares the rate limit of `provider`. By default the handler has its own, of 10 calls a second.
    pub fn provider(self, provider: &Provider) -> Self {
        Self { provider: provider.clone(), ..self }
    }

    /// Looks for drift this often, with up to a tenth added at random. The default is 1 minute, and the least 100 ms.
    pub fn poll(self, period: Duration) -> Self {
        Self { poll: period.clamp(Duration::from_millis(100), LONGEST), ..self }
    }

    /// The longest time for which the provider's reads may miss a resource that exists. A resource counts as gone only
    /// when it has been missing for this long. The default is 2 minutes.
    pub fn read_lag(self, longest: Duration) -> Self {
        Self { read_lag: longest.min(LONGEST), ..self }
    }

    /// The longest time that the provider may work on a create, an update or a delete before it answers. A create that
    /// gave no answer counts as failed only after this time and the [`read_lag`](Self::read_lag). The default is 5 minutes.
    pub fn call_timeout(self, longest: Duration) -> Self {
        Self { call_timeout: longest.min(LONGEST), ..self }
    }

    /// Writes the connection details to the Secret that `name` gives, in the object's namespace.
    pub fn connection_secret(self, name: impl Fn(&K) -> String + Send + Sync + 'static) -> Self {
        Self { secret_name: Some(Box::new(name)), ..self }
    }

    /// For a cluster-scoped kind: the namespace of the connection Secrets.
    pub fn secret_namespace(self, namespace: impl Into<String>) -> Self {
        Self { secret_namespace: Some(namespace.into()), ..self }
    }

    /// Saves a random password in the connection Secret before the create. If the Secret loses it, a new one is generated,
    /// and `update` is called.
    pub fn generate_password(self) -> Self {
        Self { generates_password: true, ..self }
    }

    /// Calls `fill` whenever the resource has been read, to copy values such as its address into the status.
    pub fn status(self, fill: impl Fn(&R, &mut S) + Send + Sync + 'static) -> Self {
        Self { fill_status: Box::new(fill), ..self }
    }

    /// Takes over the resources of objects that were restored from these clusters, which must no longer run the operator.
    /// A cluster is named by the UID of its Namespace `kube-system`.
    pub fn former_homes(self, homes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { former_homes: homes.into_iter().map(Into::into).collect(), ..self }
    }
}

impl<K, R, S> fmt::Debug for ExternalHandler<K, R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExternalHandler").field("name", &self.name).finish_non_exhaustive()
    }
}
