//! Decides a Website's children and status.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::core::PartialObjectMeta;
use remuda_generic::{
    CacheError, CacheOf,
    apply::{Error, Report},
    condition::Reporter,
    prelude::*,
};

use super::{
    api::{APPLIED, AVAILABLE, SECRET_FOUND, Website, WebsiteStatus},
    children::{children_of, teardown_of},
};

/// Nothing here says what to watch. Reading a cache makes the Website run again when the answer would change.
#[derive(Clone)]
pub(super) struct Handler {
    /// Only metadata, so that the Secrets' data is never fetched.
    pub secrets: CacheOf<PartialObjectMeta<Secret>>,
    pub recorder: Recorder,
}

impl Handler {
    pub fn generate(
        &self,
        website: &Arc<Website>,
        status: &mut WebsiteStatus,
    ) -> Result<Generated<WebsiteStatus>, CacheError> {
        self.follow_secret(website, &website.namespace().unwrap_or_default(), status)?;
        if let Some(generation) = website.metadata.generation.filter(|_| SECRET_FOUND.get(status).is_some()) {
            SECRET_FOUND.set_observed_generation(status, generation);
        }
        let children = children_of(website, status.secret_version.as_deref());
        let generated = Generated::new(children).with_teardown(teardown_of(website));
        if website.metadata.deletion_timestamp.is_some() {
            return Ok(generated);
        }
        let handler = self.clone();
        let website = website.clone();
        Ok(generated.after_apply(move |applied, status| handler.report(&website, applied, status)))
    }

    /// `Available` is the handler's own condition, which is set after this.
    fn report(&self, website: &Website, applied: Result<&Report, &Error>, status: &mut WebsiteStatus) {
        let generation = website.metadata.generation;
        match applied {
            Ok(report) if report.is_complete() => APPLIED.succeeded(status, generation),
            Err(error) if !error.is_pending() => APPLIED.failed(status, generation, None, &error.to_string()),
            _ => APPLIED.waiting(status, generation, Some("Waiting"), "a child waits for its turn"),
        }
        if applied.is_ok_and(Report::is_ready) && !AVAILABLE.is_true(status) {
            self.recorder.normal(website, "Available", "all pods are available");
        }
    }

    /// A digest of the data would let anybody who can read pods test guesses at it, so the version stands in.
    fn follow_secret(
        &self,
        website: &Website,
        namespace: &str,
        status: &mut WebsiteStatus,
    ) -> Result<(), CacheError> {
        let Some(name) = website.secret_name() else {
            SECRET_FOUND.remove(status);
            status.secret_version = None;
            return Ok(());
        };
        let Some(secret) = self.secrets.get(namespace, name)? else {
            // The version stays, so that running pods keep the values that they have.
            let missing = format!("the Secret {name} does not exist");
            if SECRET_FOUND.get_message(status) != Some(&missing) {
                self.recorder.warning(website, "SecretMissing", &missing);
            }
            SECRET_FOUND.set_result(status, Some("SecretMissing"), &Err::<(), _>(missing));
            return Ok(());
        };
        let version = [secret.uid(), secret.resource_version()].map(Option::unwrap_or_default).join("/");
        let first_run = status.conditions.is_empty();
        if status.secret_version.as_ref() != Some(&version) && !first_run {
            self.recorder.normal(
                website,
                "SecretChanged",
                format_args!("rolling the pods for the Secret {name}"),
            );
        }
        status.secret_version = Some(version);
        SECRET_FOUND.set_result(status, None, &Ok::<(), String>(()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use remuda_generic::mock::MockCache;

    use super::*;
    use crate::website::api::WebsiteSpec;

    #[test]
    fn a_missing_secret_is_reported_once() {
        let mut secrets = MockCache::new();
        secrets.expect_get().returning(|_, _| Ok(None));
        let (recorder, events) = Recorder::capturing();
        let handler = Handler { secrets: Arc::new(secrets), recorder };

        let website = Arc::new(Website::new(
            "shop",
            WebsiteSpec { secret_name: Some("db".into()), ..Default::default() },
        ));
        let mut status = WebsiteStatus::default();
        for _ in 0..2 {
            let generated = handler.generate(&website, &mut status).unwrap();
            assert!(matches!(generated.children(), Children::Exactly(children) if children.len() == 3));
            assert!(generated.teardown().is_none());
        }
        let notes: Vec<_> = events.take().into_iter().map(|event| event.note).collect();
        assert_eq!(notes, ["the Secret db does not exist"]);
        assert!(SECRET_FOUND.is_false(&status));
    }
}
