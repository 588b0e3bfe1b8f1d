//! Decides when a call may be made, runs the slow ones in the background, and says how long the object waits meanwhile.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use remuda_generic::{Kind, condition::HasConditions, fault_point, prelude::*};
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::Instant,
};

use super::{Reconcile, SYNCED};
use crate::{
    calls::{Call, CallError},
    memory::{CallResult, LastCall},
    provider::THROTTLED,
    throttled,
};

const FIRST_CHECK: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// A `read_lag` of this much or more is meant for a real provider, so the explorer uses [`EXPLORED_LAG`] instead.
const REAL_PROVIDERS_LAG: Duration = Duration::from_secs(30);
const EXPLORED_LAG: Duration = Duration::from_secs(5);

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    /// Takes a token of the rate limit. Without one, the run ends with a "not yet".
    pub(super) async fn take_turn(&mut self) -> Result<(), HandlerError> {
        let provider = &self.handler.caller.provider;
        let turn = match self.last_turn.is_some() {
            true => provider.next_call().await,
            false => {
                let is_synced = SYNCED.is_true(self.status)
                    && SYNCED
                        .get_observed_generation(self.status)
                        .is_none_or(|it| Some(it) == self.object.meta().generation);
                provider.admit(&self.record.uid, !is_synced || self.is_deleted())
            }
        };
        self.last_turn = Some(Instant::now());
        turn.map_err(|delay| {
            run::note("the object waits for its turn under the provider's rate limit");
            // The call in the background that was throttled has not been reported yet.
            match self.last_error().is_some_and(|problem| problem.reason == THROTTLED) {
                true => throttled(delay),
                false => HandlerError::retry_after(delay),
            }
        })
    }

    /// Runs `work` in the background, and returns the error with which this run ends.
    pub(super) fn start_in_background(
        &mut self,
        call: Call,
        work: impl Future<Output = CallResult> + Send + 'static,
    ) -> HandlerError {
        let (sender, receiver) = oneshot::channel();
        run::in_background(async move { drop(sender.send(work.await)) });
        self.memory.call = Some((call, receiver));
        let object_hash = self.object_hash();
        let earlier =
            self.memory.last_call.take().filter(|last| last.call == call && last.object_hash == object_hash);
        let first = LastCall { call, problem: None, failures: 0, object_hash, ended: Instant::now() };
        self.memory.last_call = Some(earlier.unwrap_or(first));
        self.await_call(call)
    }

    /// Takes the result of the call in the background. Fails if the call is still running.
    pub(super) fn collect_background_call(&mut self) -> Result<(), HandlerError> {
        let Some((call, receiver)) = &mut self.memory.call else { return Ok(()) };
        let (call, received) = (*call, receiver.try_recv());
        if matches!(received, Err(TryRecvError::Empty)) {
            return Err(self.await_call(call));
        }
        self.memory.call = None;
        let Ok(CallResult { problem, correction, details, sent_password }) = received else { return Ok(()) };
        let (recorder, object) = (&self.handler.recorder, &*self.object);
        match &problem {
            Some(problem) if !problem.is_not_yet => recorder.warning(object, &problem.reason, &problem.text),
            None if call == Call::Update => {
                recorder.normal(object, "Updated", "the provider has accepted the update")
            }
            _ => {}
        }
        let memory = &mut *self.memory;
        memory.absent = None;
        memory.is_delete_accepted |= call == Call::Delete && problem.is_none();
        memory.unsaved_details.0.extend(details.0);
        (memory.correction, memory.sent_password, memory.waiting_since) = (correction, sent_password, None);
        if let Some(last) = &mut memory.last_call {
            last.failures = if problem.is_some() { last.failures.saturating_add(1) } else { 0 };
            (last.problem, last.ended) = (problem, Instant::now());
        }
        Ok(())
    }

    /// The "not yet" for a call that is running. The object runs again when the call ends, so the delay is only a fallback.
    fn await_call(&self, call: Call) -> HandlerError {
        let (reason, message) = progress(call);
        run::note(message);
        let waiting =
            HandlerError::retry_after(self.handler.options.call_timeout.max(self.handler.options.poll));
        // While a failed call is retried, the condition goes on showing the failure.
        match self.last_error() {
            Some(_) => waiting,
            None => waiting.with_reason(reason).with_message(message),
        }
    }

    /// Fails if it is too early to repeat `call`: a failure has a backoff, and a success may take a while to show.
    pub(super) fn check_backoff(&mut self, call: Call) -> Result<(), HandlerError> {
        let last = self
            .memory
            .last_call
            .as_ref()
            .filter(|last| last.call == call && last.object_hash == self.object_hash());
        let Some(last) = last else { return Ok(()) };
        let waited = last.ended.elapsed();
        let Some(problem) = &last.problem else {
            let (reason, message) = progress(call);
            let is_recent = call != Call::Create && waited < self.handler.options.poll;
            return if is_recent { Err(self.wait(reason, message)) } else { Ok(()) };
        };
        // What keeps a delete from working is often changed at the provider, and not in the object.
        if problem.is_terminal && call != Call::Delete {
            return Err(self.report(problem));
        }
        let backoff = Backoff::exponential(FIRST_BACKOFF, LONGEST_BACKOFF).delay(last.failures);
        match problem.delay.unwrap_or(backoff).checked_sub(waited) {
            Some(left) => Err(self.report(&CallError { delay: Some(left), ..problem.clone() })),
            None => Ok(()),
        }
    }

    pub(super) fn last_error(&self) -> Option<&CallError> {
        self.memory.last_call.as_ref()?.problem.as_ref()
    }

    pub(super) fn report(&self, problem: &CallError) -> HandlerError {
        run::note(problem.call.failure().1);
        problem.to_error()
    }

    pub(super) fn read_lag(&self) -> Duration {
        let lag = self.handler.options.read_lag;
        if lag < REAL_PROVIDERS_LAG { lag } else { fault_point::shortened(lag, EXPLORED_LAG) }
    }

    /// Succeeds once the resource of the current record has been missing for `longest`. The caller has just missed it.
    ///
    /// The time counts on this process's own clock, from when this process first missed the resource.
    pub(super) fn await_absence(
        &mut self,
        longest: Duration,
        reason: &str,
        message: &str,
    ) -> Result<(), HandlerError> {
        let absent = self.memory.absent.take().filter(|(record, _)| *record == self.record);
        let (_, since) =
            self.memory.absent.insert(absent.unwrap_or_else(|| (self.record.clone(), Instant::now())));
        // The wait is measured up to the start of the read, since a slow answer may describe that moment.
        let left = longest.saturating_sub(self.last_turn.unwrap_or(*since).saturating_duration_since(*since));
        if left.is_zero() {
            return Ok(());
        }
        let delay = left.min(self.next_check());
        Err(self.wait(reason, message).with_retry_after(delay))
    }

    /// A "not yet" that looks again soon.
    pub(super) fn wait(&mut self, reason: &str, message: &str) -> HandlerError {
        HandlerError::retry_after(self.next_check()).with_reason(reason).with_message(message)
    }

    /// A failure that somebody may cure at the provider, so that the object has to look again.
    pub(super) fn fail(&mut self, reason: &str, message: String) -> HandlerError {
        HandlerError::from(message).with_reason(reason).with_retry_after(self.next_check())
    }

    /// Half the time that the object has waited so far, and at most the poll's period.
    pub(super) fn next_check(&mut self) -> Duration {
        let waited = self.memory.waiting_since.get_or_insert_with(Instant::now).elapsed();
        (waited / 2).max(FIRST_CHECK).min(self.handler.options.poll)
    }

    /// A hash of what a person can change in the object.
    fn object_hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.object.meta().generation, self.object.labels()).hash(&mut hasher);
        let annotations = self.object.annotations().iter();
        annotations
            .filter(|(key, _)| **key != self.handler.records.annotation)
            .for_each(|it| it.hash(&mut hasher));
        hasher.finish()
    }
}

/// The reason and the message for a call that has not taken effect yet.
fn progress(call: Call) -> (&'static str, &'static str) {
    match call {
        Call::Update => ("Updating", "the provider is updating the resource"),
        Call::Delete => ("Deleting", "the provider is deleting the resource"),
        _ => ("Creating", "the provider is creating the resource"),
    }
}
