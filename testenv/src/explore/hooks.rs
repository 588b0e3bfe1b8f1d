//! Hooks into each thread of an operator that runs in this process. One hook injects faults into the operator's calls
//! outside the cluster, and the other records its panics.

use std::{
    cell::OnceCell,
    panic,
    sync::{Arc, Once},
};

use remuda_generic::__private::{Fault, FaultInjector, inject_faults};

use super::{interceptor::Interceptor, journal::Attempt, names::mask_namespace, point::Injection};

thread_local! {
    static OPERATOR: OnceCell<Arc<Interceptor>> = const { OnceCell::new() };
}

/// Call this on each thread of the operator's runtime.
pub(super) fn hook_thread(interceptor: &Arc<Interceptor>) {
    static PANIC_HOOK: Once = Once::new();
    PANIC_HOOK.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let _ = OPERATOR.try_with(|operator| {
                // Tasks may panic while the runtime of a crashed operator shuts down.
                if let Some(operator) = operator.get().filter(|operator| !operator.shut.is_cancelled()) {
                    operator.journal.panics.lock().push(info.to_string().replace('\n', " "));
                }
            });
            previous(info);
        }));
    });
    OPERATOR.with(|operator| drop(operator.set(interceptor.clone())));
    inject_faults(interceptor.clone());
}

impl FaultInjector for Interceptor {
    fn begin(self: Arc<Self>, name: String, is_write: bool) -> (Fault, Box<dyn FnOnce() -> Fault + Send>) {
        let unanswered = self.unanswered.token();
        let is_alive = !self.shut.is_cancelled();
        let injection = is_alive
            .then(|| {
                self.journal.attempt(Attempt::call(mask_namespace(&self.journal.namespace, &name), is_write))
            })
            .flatten();
        let before =
            self.fault(injection == Some(Injection::CrashBefore), injection == Some(Injection::Error));
        let after = move || {
            if is_write {
                self.journal.note_change();
            }
            let fault = self
                .fault(injection == Some(Injection::CrashAfter), injection == Some(Injection::LostAnswer));
            drop(unanswered);
            fault
        };
        (before, Box::new(after))
    }
}

impl Interceptor {
    fn fault(&self, crashes: bool, fails: bool) -> Fault {
        if crashes {
            self.shut.cancel();
        }
        match (self.shut.is_cancelled(), fails) {
            (true, _) => Fault::Crash,
            (false, true) => Fault::Error,
            (false, false) => Fault::None,
        }
    }
}
