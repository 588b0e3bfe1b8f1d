//! Carries each object's stage and rule through the injectors, which may rename, copy, add and drop objects.

use kube::{ResourceExt, api::DynamicObject};

use crate::{
    DEPENDS_ON_ANNOTATION, Error, ObjectSet, Result, dependency,
    object_set::{Entry, are_staged},
};

/// Holds an object's position among the entries, while the injectors have it. It is never stored.
const ORIGIN: &str = "objectset.rio.cattle.io/origin";

pub(super) struct Origins<'a>(&'a [Entry]);

impl<'a> Origins<'a> {
    /// Marks `objects`, which were made of `entries`, if there is anything to carry.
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
        // With a fault, an object has no entry, and the positions would not agree.
        set.entries()?;
        let first_part = self.0.iter().map(|entry| entry.part).min().unwrap_or_default();
        for ((entry, object), mark) in set.entries_mut().iter_mut().zip(&objects).zip(marks) {
            // An injector may have replaced all the annotations.
            let namesake =
                || self.0.iter().rfind(|origin| origin.gvk == entry.gvk && origin.key == entry.key);
            let origin = mark.and_then(|at| self.0.get(at.parse::<usize>().ok()?)).or_else(namesake);
            entry.part = origin.map_or(first_part, |origin| origin.part);
            entry.rule = origin.and_then(|origin| origin.rule.clone());
            if let Some(loaded) = origin.and_then(|origin| origin.dependencies.clone()) {
                // It may also have rewritten this one, to follow a change of names.
                entry.dependencies = match object.annotations().get(DEPENDS_ON_ANNOTATION) {
                    Some(text) => dependency::parse(Some(text)).map_err(|problem| {
                        Error::invalid(format_args!("{} {}", entry.gvk.kind, entry.key), problem)
                    })?,
                    None => Some(loaded),
                };
            }
        }
        Ok(set)
    }
}
