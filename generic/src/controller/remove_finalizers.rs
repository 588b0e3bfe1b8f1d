//! The finalizers of a factory's remove handlers. A parent's children stay until these have come off it.

use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::Mutex;
use remuda_rest::ResourceType;

use crate::{Object, Registration};

#[derive(Default)]
pub(crate) struct RemoveFinalizers(Mutex<Vec<(ResourceType, Arc<[String]>)>>);

impl RemoveFinalizers {
    /// Whether one of them has yet to finish with the object, as any version or Rust type of its kind.
    pub fn hold(&self, resource: &ResourceType, object: &impl Object) -> bool {
        let api = resource.api();
        let all = self.0.lock();
        let mut of_kind =
            all.iter().filter(|(kind, _)| kind.api().group == api.group && kind.api().kind == api.kind);
        of_kind.any(|(_, names)| object.finalizers().iter().any(|name| names.contains(name)))
    }

    /// Adds one handler's finalizer, under all of its names.
    pub fn add(self: &Arc<Self>, resource: ResourceType, names: Vec<String>) -> Registration {
        let names: Arc<[String]> = names.into();
        self.0.lock().push((resource, names.clone()));
        let all = self.clone();
        Registration::new(move || all.0.lock().retain(|(_, other)| !Arc::ptr_eq(other, &names)))
    }
}
