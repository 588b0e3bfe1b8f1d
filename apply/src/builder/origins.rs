//! Preserves each object's stage and readiness rule while a user's injectors rename, copy, add and drop objects.

use kube::{ResourceExt, api::DynamicObject};

use crate::{
    DEPENDS_ON_ANNOTATION, ObjectSet, Result, dependency,
    object_set::{Entry, are_staged},
};

/// A temporary annotation with the object's index in the original set. It is removed after the injectors have run.
const ORIGIN: &str = "objectset.rio.cattle.io/origin";

pub(super) struct Origins<'a>(&'a [Entry]);

impl<'a> Origins<'a> {
    /// Annotates `objects`, which were made from `entries`. `None` if there is no stage or rule to preserve.
    pub fn mark(entries: &'a [Entry], objects: &mut [DynamicObject]) -> Option<Self> {
        if !are_staged(entries) && entries.iter().all(|entry| entry.rule.is_none()) {
            return None;
        }
        for (at, object) in objects.iter_mut().enumerate() {
            object.annotations_mut().insert(ORIGIN.to_owned(), at.to_string());
        }
        Some(Self(entries))
    }

    pub fn restore(self, mut objects: Vec<DynamicObject>) -> Result<ObjectSet> {
        let marks: Vec<_> =
            objects.iter_mut().map(|object| object.annotations_mut().remove(ORIGIN)).collect();
        let mut set: ObjectSet = objects.iter().collect();
        // Fail if an object could not be added, because the indexes below would then be shifted.
        set.entries()?;
        let first_part = self.0.iter().map(|entry| entry.part).min().unwrap_or_default();
        for ((entry, object), mark) in set.entries_mut().iter_mut().zip(&objects).zip(marks) {
            // An injector may have replaced all the annotations, so fall back to matching by kind and key.
            let namesake =
                || self.0.iter().rfind(|origin| origin.gvk == entry.gvk && origin.key == entry.key);
            let origin = mark.and_then(|at| self.0.get(at.parse::<usize>().ok()?)).or_else(namesake);
            entry.part = origin.map_or(first_part, |origin| origin.part);
            entry.rule = origin.and_then(|origin| origin.rule.clone());
            if let Some(loaded) = origin.and_then(|origin| origin.dependencies.clone()) {
                // An injector that renames objects may have rewritten `depends-on` too.
                entry.dependencies = match object.annotations().get(DEPENDS_ON_ANNOTATION) {
                    Some(text) => dependency::parse(Some(text)).map_err(|problem| entry.invalid(problem))?,
                    None => Some(loaded),
                };
            }
        }
        Ok(set)
    }
}
