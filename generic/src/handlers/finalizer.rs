//! A handler's finalizer, under its present name and its former ones.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{HandlerError, HandlerName, Object, UpdateClient};

pub(crate) struct Finalizer {
    pub current: String,
    former: Vec<String>,
}

impl Finalizer {
    pub fn new(name: &HandlerName, spell: impl Fn(&str) -> String) -> Self {
        let current = spell(&name.current);
        let former = name.former.iter().map(|name| spell(name)).filter(|former| *former != current).collect();
        Self { current, former }
    }

    /// The present name, and then the former ones.
    pub fn names(&self) -> Vec<String> {
        std::iter::once(&self.current).chain(&self.former).cloned().collect()
    }

    pub fn is(&self, name: &str) -> bool {
        self.current == name || self.former.iter().any(|former| former == name)
    }

    /// Whether it holds the object, under any name.
    pub fn holds(&self, object: &impl Object) -> bool {
        object.finalizers().iter().any(|name| self.is(name))
    }

    /// Whether the object has it under the present name alone, or if it is not to be `held`, not at all.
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
