//! Adds and removes a handler's finalizer. A renamed handler also recognizes the finalizers of its former names.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{HandlerError, HandlerName, Object, UpdateClient};

pub(crate) struct Finalizer {
    pub current: String,
    /// The present name, and then the former ones.
    pub names: Vec<String>,
}

impl Finalizer {
    pub fn new(name: &HandlerName, spell: impl Fn(&str) -> String) -> Self {
        Self { current: spell(&name.current), names: name.all().map(spell).collect() }
    }

    pub fn is(&self, name: &str) -> bool {
        self.names.iter().any(|ours| ours == name)
    }

    /// Whether the object has this finalizer, under any name.
    pub fn holds(&self, object: &impl Object) -> bool {
        object.finalizers().iter().any(|name| self.is(name))
    }

    /// If `held`, whether the object has the finalizer under its current name only. Otherwise, whether it has none of
    /// the names.
    pub fn is_set(&self, object: &impl Object, held: bool) -> bool {
        let found = object.finalizers().iter().filter(|name| self.is(name));
        found.eq(held.then_some(&self.current))
    }

    /// Saves the object so that [`is_set`](Self::is_set) holds.
    pub async fn set<K: Object>(
        &self,
        client: &(impl UpdateClient<K> + ?Sized),
        object: &K,
        held: bool,
    ) -> Result<Arc<K>, HandlerError> {
        Self::set_each(client, object, &[(self, held)]).await
    }

    /// The same for several, in one write.
    pub async fn set_each<K: Object>(
        client: &(impl UpdateClient<K> + ?Sized),
        object: &K,
        wanted: &[(&Self, bool)],
    ) -> Result<Arc<K>, HandlerError> {
        let mut changed = object.clone();
        for (finalizer, held) in wanted {
            changed.finalizers_mut().retain(|name| !finalizer.is(name));
            changed.finalizers_mut().extend(held.then(|| finalizer.current.clone()));
        }
        match client.update(&changed).await {
            Ok(saved) => Ok(Arc::new(saved)),
            Err(error) if error.is_not_found() => Err(HandlerError::skip()),
            Err(error) => Err(error.into()),
        }
    }
}
