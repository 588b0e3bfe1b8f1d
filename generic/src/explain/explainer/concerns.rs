//! Derives a key's concerns, the things that are wrong with it, from its current state and its last runs.

use std::collections::BTreeSet;

use crate::explain::{
    ChildState, Concern, Failure, Finalizer, HandlerRun, Outcome, PastRuns, Presence, RunRecord,
    key_state::KeyNow,
};

/// Of each sort.
const MOST_NAMED: usize = 5;

/// The most urgent first.
pub(super) fn of(now: &KeyNow, past: &PastRuns, object: Presence, finalizers: &[Finalizer]) -> Vec<Concern> {
    let mut concerns = past.runs.first().map(|last| of_run(last, now.failures)).unwrap_or_default();
    let is_fight =
        |concern: &Concern| matches!(concern, Concern::Failed { failure: Failure::Fight { .. }, .. });
    if object != Presence::Absent && !concerns.iter().any(is_fight) {
        let fight = past.runs.iter().find_map(|run| run.recent_fights().next());
        concerns.extend(fight.map(|(handler, failure)| failed(handler, failure)));
    }
    if now.failures > 0 && !concerns.iter().any(|concern| matches!(concern, Concern::Failed { .. })) {
        concerns.push(Concern::Failing { failures: now.failures });
    }
    if matches!(object, Presence::Deleting { .. }) {
        let (foreign, ours): (Vec<_>, Vec<_>) = finalizers.iter().partition(|one| one.handler.is_none());
        let holders = foreign.into_iter().chain(ours).take(MOST_NAMED);
        concerns.extend(holders.map(|finalizer| Concern::Finalizer { finalizer: finalizer.clone() }));
    }
    if let Some(run) = now.running.as_ref().filter(|_| now.is_long_run) {
        let handler = run.handlers.last().map(|handler| handler.name.to_string());
        concerns.push(Concern::LongRun { handler, seconds: run.duration.as_secs() });
    }
    concerns.extend(now.is_parked.then_some(Concern::Parked));
    if let Some(why) = now.slowdown {
        let fields: BTreeSet<_> =
            past.runs.iter().flat_map(|run| run.status_fields.iter().cloned()).collect();
        concerns.push(Concern::Slowed { why, status_fields: fields.into_iter().collect() });
    }
    concerns.extend(past.hot.map(|runs| Concern::Frequent { runs }));
    concerns.sort_by_key(Concern::urgency);
    concerns
}

/// `failures` counts the key's failed runs in a row.
fn of_run(run: &RunRecord, failures: u32) -> Vec<Concern> {
    let mut concerns = Vec::new();
    for handler in &run.handlers {
        match handler.outcome {
            Outcome::Stale if failures == 0 => {}
            Outcome::Failed | Outcome::Stale => {
                concerns
                    .extend(handler.failures.iter().take(MOST_NAMED).map(|failure| failed(handler, failure)));
            }
            Outcome::NotYet => concerns.push(Concern::NotYet { handler: handler.name.to_string() }),
            Outcome::Running | Outcome::Succeeded | Outcome::Skipped => {}
        }
    }
    // A handler's own error may have been made from a refused request, so the run's refused requests are listed too.
    if concerns.iter().any(|concern| {
        matches!(concern, Concern::Failed { failure: Failure::Other | Failure::Noted { .. }, .. })
    }) {
        let refused = run.requests().filter(|request| request.is_refused()).take(MOST_NAMED);
        concerns.extend(refused.map(|request| Concern::Refused { request: request.clone() }));
    }
    let children = run.children.iter().flat_map(|children| children.iter());
    let held = children.filter(|child| child.state == ChildState::Held).count();
    concerns
        .extend(run.unready().take(MOST_NAMED).map(|child| Concern::Unready { child: child.clone(), held }));
    concerns
}

fn failed(handler: &HandlerRun, failure: &Failure) -> Concern {
    Concern::Failed { handler: handler.name.to_string(), failure: failure.clone() }
}
