//! What a factory that is built for a preview notes while the program registers its handlers.

use std::{
    any::TypeId,
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use remuda_rest::DecodeError;
use tokio_util::task::TaskTracker;

use crate::{
    Object,
    cache::{Entry, SharedInformer},
    controller::SharedController,
};

type Decoder = (Weak<SharedInformer>, fn(&Entry) -> Result<(), DecodeError>);

#[derive(Default)]
pub(crate) struct PreviewNotes {
    /// The names of the tasks that were not started.
    pub tasks: Mutex<Vec<String>>,
    /// Each Rust type as which the program reads a cache, by the controller's number and the type.
    pub decoders: Mutex<HashMap<(u64, TypeId), Decoder>>,
    /// Has a token for each optional kind whose handlers may still be registered.
    pub undecided_kinds: TaskTracker,
}

impl PreviewNotes {
    pub fn note_type<K: Object>(&self, controller: &SharedController) {
        let decoder: Decoder = (Arc::downgrade(&controller.informer), |entry| entry.decode::<K>().map(drop));
        self.decoders.lock().insert((controller.number, TypeId::of::<K>()), decoder);
    }
}
