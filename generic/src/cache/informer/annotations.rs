//! The annotations by which a person pauses an object or asks for a run. They are kept with the kind's informer, so that
//! they hold for every controller that uses it, and get past its event filter.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cache::{Change, Entry};

/// The name of an annotation, and what it does.
pub(crate) enum ControlAnnotation {
    Pause(String),
    RunNow(String),
}

impl ControlAnnotation {
    pub fn name(&self) -> &str {
        let (Self::Pause(name) | Self::RunNow(name)) = self;
        name
    }

    pub fn value_on(&self, entry: Option<&Entry>) -> Option<String> {
        entry?.bare_metadata().ok()?.annotations?.remove(self.name())
    }
}

/// Whether a pause annotation with this value pauses its object.
pub(crate) fn pauses(value: &str) -> bool {
    !value.trim().eq_ignore_ascii_case("false")
}

/// The control annotations of one kind. Each lasts as long as its handler.
#[derive(Default)]
pub(crate) struct ControlAnnotations(Mutex<Vec<Weak<ControlAnnotation>>>);

impl ControlAnnotations {
    pub fn add(&self, annotation: &Arc<ControlAnnotation>) {
        let mut all = self.0.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(annotation));
    }

    pub fn is_paused(&self, entry: &Entry) -> bool {
        let mut pausing = self.all().filter(|annotation| matches!(**annotation, ControlAnnotation::Pause(_)));
        pausing.any(|annotation| annotation.value_on(Some(entry)).is_some_and(|value| pauses(&value)))
    }

    pub fn differ_in(&self, change: &Change) -> bool {
        self.all().any(|it| it.value_on(change.old.as_deref()) != it.value_on(change.new.as_deref()))
    }

    fn all(&self) -> impl Iterator<Item = Arc<ControlAnnotation>> + use<> {
        self.0.lock().clone().into_iter().filter_map(|annotation| annotation.upgrade())
    }
}
