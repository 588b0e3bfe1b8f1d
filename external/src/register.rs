//! Registers an [`ExternalHandler`] with a factory, as a status handler and a remove handler.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Secret};
use remuda_generic::{
    CacheError, ControllerOf, InvalidHandlerName, Kind, Registration, ResourceType, StatusHandlerOptions,
    condition::HasConditions, prelude::*, register_status_handler,
};
use serde::Serialize;

use crate::{
    ExternalHandler, SYNCED,
    calls::Caller,
    handler::Registered,
    memory::Memories,
    reconcile::Reconcile,
    record::{self, Records},
};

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

impl<K, R, S> ExternalHandler<K, R, S>
where
    K: Kind,
    R: Send + Sync + 'static,
    S: HasConditions + Clone + Default + Serialize + Send + Sync + 'static,
{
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
    // An object that is waiting runs again within a poll or a call, so its memory is never unused for `lifetime`.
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
    let options = StatusHandlerOptions::new(name).during_deletion().during_preview();
    let status = register_status_handler(controller, *accessor, SYNCED, options, work);
    let remove = controller.on_remove(name, async move |_, object| {
        let memory = removing.memories.of(&object.uid().unwrap_or_default(), lifetime);
        let is_released = memory.lock().await.is_released;
        if is_released { Ok(None) } else { Err(HandlerError::retry_after(poll)) }
    })?;
    let index = Registration::new(move || drop(leaving.claims.remove_indexer(&leaving.records.annotation)));
    Ok(status.and(remove).and(index))
}
