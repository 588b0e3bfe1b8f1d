//! [`ExternalHandler`]: the options for one kind's resources, and the two handlers that it registers.

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::DynamicObject;
use remuda_generic::{
    CacheError, CacheOf, ControllerOf, InvalidHandlerName, Kind, Registration, ResourceType, StatusAccessor,
    StatusHandlerOptions, condition::HasConditions, prelude::*, register_status_handler, rest::Rest,
};
use serde::Serialize;

use crate::{
    External, Provider, SYNCED,
    calls::Caller,
    memory::Memories,
    reconcile::Reconcile,
    record::{self, Records},
};

/// Keeps sums of durations far from overflowing.
const LONGEST: Duration = Duration::from_secs(30 * 86_400);

type SecretName<K> = Box<dyn Fn(&K) -> String + Send + Sync>;
type FillStatus<R, S> = Box<dyn Fn(&R, &mut S) + Send + Sync>;

/// Gives each object of the kind `K` a resource `R` outside the cluster, and reports on it in the status `S`.
#[must_use = "nothing happens until `register` is called"]
pub struct ExternalHandler<K, R, S> {
    pub(crate) name: String,
    pub(crate) external: Box<dyn External<Object = K, Resource = R>>,
    accessor: StatusAccessor<K, S>,
    provider: Provider,
    pub(crate) poll: Duration,
    pub(crate) read_lag: Duration,
    pub(crate) call_timeout: Duration,
    pub(crate) secret_name: Option<SecretName<K>>,
    pub(crate) secret_namespace: Option<String>,
    pub(crate) generates_password: bool,
    pub(crate) fill_status: FillStatus<R, S>,
    pub(crate) former_homes: Vec<String>,
}

/// Why a handler cannot be registered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegisterError {
    /// The name does not fit into a finalizer and two annotations.
    #[error(
        "cannot register the external handler {0:?}: use 1 to 57 letters, digits or '-', with no '-' at either end"
    )]
    Name(String),
    /// Two options contradict each other, or the kind.
    #[error("cannot register the external handler: {0}")]
    Options(&'static str),
    /// The kind already has an external handler of this name.
    #[error("cannot register the external handler: {0}")]
    Cache(#[from] CacheError),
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
    memories: Memories,
}

impl<K, R, S> ExternalHandler<K, R, S>
where
    K: Kind,
    R: Send + Sync + 'static,
    S: HasConditions + Clone + Default + Serialize + Send + Sync + 'static,
{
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

    /// Adds a status handler and a remove handler to the kind's controller, and declares the permissions that they need.
    pub fn register(self, factory: &SharedControllerFactory) -> Result<Registration, RegisterError> {
        self.validate()?;
        self.declare_permissions(factory);
        let objects = factory.dynamic_controller(&ResourceType::of::<K>());
        let claims = objects.cache().skipping_undecodable().skipping_unreadable_namespaces();
        let annotation = format!("remuda-external/{}", self.name);
        let indexed = annotation.clone();
        claims.add_indexer(&annotation, move |object| {
            let record = record::parse(&indexed, &object.metadata).and_then(Result::ok);
            let own = record.filter(|record| record.object == Key::of(object).as_str());
            Ok(own.iter().filter_map(|record| record.claimed_id()).map(ToString::to_string).collect())
        })?;
        let handler = Arc::new(Registered {
            caller: Caller::new(factory, self.provider.clone(), self.call_timeout),
            adopt_annotation: format!("{annotation}.adopt"),
            records: Records { annotation, objects },
            claims,
            claiming: tokio::sync::Mutex::new(()),
            secrets: factory.controller::<Secret>(),
            recorder: factory.recorder(&self.name),
            rest: factory.rest().clone(),
            memories: Memories::default(),
            options: self,
        });
        add_handlers(&factory.controller::<K>(), &handler)
            .map_err(|InvalidHandlerName(name)| RegisterError::Name(name))
    }

    fn validate(&self) -> Result<(), RegisterError> {
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if self.name.len() > 57 || !self.name.split('-').all(is_word) {
            return Err(RegisterError::Name(self.name.clone()));
        }
        let needs_namespace = self.secret_name.is_some() && !ResourceType::of::<K>().is_namespaced();
        if self.generates_password && self.secret_name.is_none() {
            Err(RegisterError::Options("generate_password needs a connection_secret"))
        } else if needs_namespace != self.secret_namespace.is_some() {
            Err(RegisterError::Options(
                "give secret_namespace if, and only if, a cluster-scoped kind has a connection_secret",
            ))
        } else {
            Ok(())
        }
    }

    fn declare_permissions(&self, factory: &SharedControllerFactory) {
        factory.needs_for::<K>(Permission::on::<K>([Verb::Patch]));
        factory.needs(Permission::on::<Namespace>([Verb::Get]).named("kube-system"));
        // Where admission guards owner references, changing one needs the verb `delete`.
        let secrets = Permission::on::<Secret>([Verb::Get, Verb::Create, Verb::Update, Verb::Delete]);
        match &self.secret_namespace {
            Some(namespace) => factory.needs(secrets.in_namespace(namespace)),
            None if self.secret_name.is_some() => factory.needs_for::<K>(secrets),
            None => {}
        }
    }
}

/// The status handler does all the work, also during a deletion. The remove handler after it only holds the finalizer.
fn add_handlers<K, R, S>(
    controller: &ControllerOf<K>,
    handler: &Arc<Registered<K, R, S>>,
) -> Result<Registration, InvalidHandlerName>
where
    K: Kind,
    R: Send + Sync + 'static,
    S: HasConditions + Clone + Default + Serialize + Send + Sync + 'static,
{
    let ExternalHandler { name, accessor, poll, call_timeout, .. } = &handler.options;
    let (poll, lifetime) = (*poll, (*poll + *call_timeout) * 2 + Duration::from_secs(7200));
    let (working, removing, leaving) = (handler.clone(), handler.clone(), handler.clone());
    let work = async move |object: Arc<K>, mut status: S| {
        let uid = object.uid().unwrap_or_default();
        let memory = working.memories.of(&uid, lifetime);
        let mut memory = memory.lock().await;
        match Reconcile::run(&working, object, &mut status, &mut memory).await {
            Ok(()) if memory.waiting_since.is_none() && !memory.is_released => working.memories.forget(&uid),
            Ok(()) => {}
            Err(error) => return Err(error.with_status(status)),
        }
        Ok(status)
    };
    let options = StatusHandlerOptions::new(name).during_deletion();
    let status = register_status_handler(controller, *accessor, SYNCED, options, work);
    let remove = controller.on_remove(name, async move |_, object| {
        let memory = removing.memories.of(&object.uid().unwrap_or_default(), lifetime);
        let is_released = memory.lock().await.is_released;
        if is_released { Ok(None) } else { Err(HandlerError::retry_after(poll)) }
    })?;
    let index = Registration::new(move || drop(leaving.claims.remove_indexer(&leaving.records.annotation)));
    Ok(status.and(remove).and(index))
}

impl<K, R, S> fmt::Debug for ExternalHandler<K, R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExternalHandler").field("name", &self.name).finish_non_exhaustive()
    }
}
