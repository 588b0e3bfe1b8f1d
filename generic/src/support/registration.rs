//! Handles that undo the registration of a handler, a listener or a task, and ways to postpone a registration.
//!
//! Users get a [`Registration`], which does nothing when dropped. Within the crate, a [`Guard`] unregisters when
//! dropped.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

use super::opaque_debug;

type Action = Box<dyn FnOnce() + Send>;

/// A number above 0 and above all earlier ones. It names an entry of a collection, and tells which came first.
pub(crate) fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Unregisters a handler. Dropping it leaves the handler in place.
#[derive(Clone, Default)]
pub struct Registration(Arc<Mutex<Vec<Action>>>);

impl Registration {
    /// A registration of your own, whose first [`unregister`](Self::unregister) calls `undo`.
    pub fn new(undo: impl FnOnce() + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(vec![Box::new(undo)])))
    }

    /// One handle for both.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self::new(move || [self, other].iter().for_each(Self::unregister))
    }

    /// Takes the handler out. A call of it that is under way finishes.
    pub fn unregister(&self) {
        let actions = std::mem::take(&mut *self.0.lock());
        actions.into_iter().for_each(|undo| undo());
    }

    pub(crate) fn guard(self) -> Guard {
        Guard(self)
    }

    /// Registers now, or inside a [`handler_transaction`] when that commits.
    pub(crate) fn staged(register: impl FnOnce() -> Self + Send + 'static) -> Self {
        if HELD.with_borrow(Option::is_none) {
            return register();
        }
        let (handle, commit) = Self::later(register);
        HELD.with_borrow_mut(|held| held.get_or_insert_default().push(commit));
        handle
    }

    /// Postpones `register`. Returns its handle, and the action that performs it unless the handle was unregistered
    /// first.
    pub(crate) fn later(register: impl FnOnce() -> Self + Send + 'static) -> (Self, Action) {
        let handle = Self::new(|| {});
        let kept = handle.clone();
        let action = move || {
            if kept.0.lock().is_empty() {
                return;
            }
            // `register` may call a user's code, so no lock is held. The handle may be unregistered meanwhile.
            let registered = register();
            let mut actions = kept.0.lock();
            if actions.is_empty() {
                drop(actions);
                return registered.unregister();
            }
            actions.push(Box::new(move || registered.unregister()));
        };
        (handle, Box::new(action))
    }
}

/// Unregisters when dropped.
#[must_use]
pub(crate) struct Guard(Registration);

impl Guard {
    /// Whether it was unregistered through another handle.
    pub fn is_spent(&self) -> bool {
        self.0.0.lock().is_empty()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.unregister();
    }
}

/// Postpones registrations until the gate is opened. A registration that is unregistered before then never happens.
#[derive(Clone, Default)]
pub(crate) struct StartGate(Arc<Mutex<Waiting>>);

/// No action is called or dropped under the lock around it.
#[derive(Default)]
struct Waiting {
    is_open: bool,
    /// By number, and so in the order of registration.
    actions: BTreeMap<u64, Action>,
}

impl StartGate {
    pub fn register(&self, register: impl FnOnce() -> Registration + Send + 'static) -> Registration {
        let mut waiting = self.0.lock();
        if waiting.is_open {
            drop(waiting);
            return register();
        }
        let (handle, action) = Registration::later(register);
        let number = next_number();
        waiting.actions.insert(number, action);
        let gate = Arc::downgrade(&self.0);
        handle.and(Registration::new(move || {
            let _dropped = gate.upgrade().and_then(|gate| gate.lock().actions.remove(&number));
        }))
    }

    pub fn is_open(&self) -> bool {
        self.0.lock().is_open
    }

    pub fn open(&self) {
        let mut waiting = self.0.lock();
        waiting.is_open = true;
        let actions = std::mem::take(&mut waiting.actions);
        drop(waiting);
        actions.into_values().for_each(|register| register());
    }
}

opaque_debug!(Registration);

thread_local! {
    static HELD: RefCell<Option<Vec<Action>>> = const { RefCell::new(None) };
}

/// Holds back the controller handlers that `register` adds. They all join their chains if it succeeds, and none does
/// if it fails.
#[doc(alias = "HandlerTransaction")]
pub fn handler_transaction<T, E>(register: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    struct Outer(Option<Vec<Action>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            drop(HELD.replace(self.0.take()));
        }
    }
    let outer = Outer(HELD.replace(Some(Vec::new())));
    let value = register()?;
    let mut held = HELD.take().unwrap_or_default();
    drop(outer);
    HELD.with_borrow_mut(|outer| outer.iter_mut().for_each(|outer| outer.append(&mut held)));
    held.into_iter().for_each(|commit| commit());
    Ok(value)
}
