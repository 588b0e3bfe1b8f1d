//! What a reflector does when a request fails: how long it waits, whom it tells, and whether it lists again.

use std::time::Duration;

use remuda_rest::{__private::doubled, ErrorKind};
use tokio::time::sleep;

use super::Reflector;
use crate::{ClientError, report::announce, run::Cause};

const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After this many failures in a row that may be due to the version, a list is tried.
const MOST_DOUBTS: u32 = 5;

impl Reflector {
    /// Notes why a request got no successful answer.
    pub(super) fn note_failure(&mut self, error: &ClientError) {
        self.was_refused = is_cut(error);
        if let Some(history) = self.history.as_mut().filter(|_| is_outage(error)) {
            self.was_away = true;
            history.note_outage(self.informer.store.unconfirmed_write(&self.source));
        }
    }

    /// Decides whether a watch's failure calls for a list.
    pub(super) fn judge(&mut self, error: ClientError) -> ClientError {
        let mut causes =
            error.status().into_iter().flat_map(|status| &status.details).flat_map(|details| &details.causes);
        let is_from_the_future = causes.any(|cause| cause.reason == "ResourceVersionTooLarge");
        if error.is_expired() || error.is_not_served() || is_from_the_future {
            self.forget();
        } else if !is_outage(&error) && !has_code(&error, &[401, 403, 429]) {
            return self.doubt(error);
        }
        error
    }

    pub(super) fn doubt(&mut self, error: ClientError) -> ClientError {
        self.doubts += 1;
        if self.doubts >= MOST_DOUBTS {
            self.forget();
        }
        error
    }

    pub(super) async fn back_off(&mut self, error: ClientError) {
        self.restarts.inc();
        let asked = error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER);
        // One expired version or one cut connection is routine, also when it is a gateway that cuts an idle one.
        let is_passing = is_cut(&error) || has_code(&error, &[429, 502, 504]);
        let routine = self.failures == 0
            && self.is_readable()
            && (error.is_expired() || (is_passing && self.history.is_some()));
        if routine || (error.is_not_served() && self.informer.is_optional()) {
            tracing::debug!(%error, "starting the watch again");
        } else {
            announce(format_args!("{error} (retrying)"));
        }
        if !routine {
            self.fail(error);
        }
        self.pause(asked).await;
    }

    pub(super) async fn pause(&mut self, at_least: Duration) {
        self.failures = self.failures.saturating_add(1);
        let longest =
            doubled(FIRST_BACKOFF, self.failures).min(self.informer.context.options.timeouts.reconnect);
        sleep(at_least + longest.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }

    fn fail(&mut self, error: ClientError) {
        // Readiness says nothing of such a namespace, so its cache must not go on answering as if in an outage.
        let is_revoked = error.is_forbidden() && self.informer.store.is_changing() && self.is_readable();
        self.informer.set_problem(&self.source, Some(error));
        if is_revoked {
            self.forget();
            self.informer.store.suspend(&self.source);
            self.informer.health.send_modify(|_| {});
            self.informer.wake_readers_in(&self.source, Cause::Unwatched(self.query.resource.clone()));
        }
        self.informer.stop_waiting_for(&self.source);
    }
}

pub(super) fn has_code(error: &ClientError, codes: &[u16]) -> bool {
    error.status().is_some_and(|status| codes.contains(&status.code))
}

pub(super) fn is_cut(error: &ClientError) -> bool {
    matches!(error.kind(), ErrorKind::Connection(_))
}

/// Whether the server could not be reached, by us or by a gateway.
fn is_outage(error: &ClientError) -> bool {
    is_cut(error) || matches!(error.kind(), ErrorKind::TimedOut(_)) || has_code(error, &[502, 503, 504])
}
