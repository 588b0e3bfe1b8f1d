//! Decides a Website's children and status.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use kube::core::PartialObjectMeta;
use remuda_generic::{CacheError, CacheOf, prelude::*};

use super::{
    api::{AVAILABLE, SECRET_FOUND, Website, WebsiteStatus},
    children::{child_name, children_of},
};

/// Nothing here says what to watch. Reading a cache makes the Website run again when the answer would change.
#[derive(Clone)]
pub(super) struct Handler {
    /// Only metadata, so that the Secrets' data is never fetched.
    pub secrets: CacheOf<PartialObjectMeta<Secret>>,
    pub deployments: CacheOf<Deployment>,
    pub recorder: Recorder,
}

impl Handler {
    pub fn generate(&self, website: &Website, status: &mut WebsiteStatus) -> Result<ObjectSet, CacheError> {
        let namespace = website.namespace().unwrap_or_default();
        self.follow_secret(website, &namespace, status)?;
        self.follow_deployment(website, &namespace, status)?;
        for condition in [SECRET_FOUND, AVAILABLE] {
            if let Some(generation) = website.metadata.generation.filter(|_| condition.get(status).is_some())
            {
                condition.set_observed_generation(status, generation);
            }
        }
        Ok(children_of(website, status.secret_version.as_deref()))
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

    fn follow_deployment(
        &self,
        website: &Website,
        namespace: &str,
        status: &mut WebsiteStatus,
    ) -> Result<(), CacheError> {
        let deployment = self.deployments.get(namespace, &child_name(&website.name_any()))?;
        let available = deployment.and_then(|found| found.status.as_ref()?.available_replicas).unwrap_or(0);
        let wanted = website.spec.replicas.unwrap_or(1);
        if available < wanted {
            let shortfall = Err::<(), _>(format!("{available} of {wanted} pods are available"));
            AVAILABLE.set_result(status, Some("PodsUnavailable"), &shortfall);
        } else if !AVAILABLE.is_true(status) {
            self.recorder.normal(website, "Available", "all pods are available");
            AVAILABLE.set_result(status, None, &Ok::<(), String>(()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use remuda_generic::mock::MockCache;

    use super::*;
    use crate::website::api::WebsiteSpec;

    #[test]
    fn a_missing_secret_is_reported_once() {
        let (mut secrets, mut deployments) = (MockCache::new(), MockCache::new());
        secrets.expect_get().returning(|_, _| Ok(None));
        deployments.expect_get().returning(|_, _| Ok(None));
        let (recorder, events) = Recorder::capturing();
        let handler = Handler { secrets: Arc::new(secrets), deployments: Arc::new(deployments), recorder };

        let website =
            Website::new("shop", WebsiteSpec { secret_name: Some("db".into()), ..Default::default() });
        let mut status = WebsiteStatus::default();
        for _ in 0..2 {
            assert_eq!(handler.generate(&website, &mut status).unwrap().len(), 3);
        }
        let notes: Vec<_> = events.take().into_iter().map(|event| event.note).collect();
        assert_eq!(notes, ["the Secret db does not exist"]);
        assert!(SECRET_FOUND.is_false(&status) && AVAILABLE.is_false(&status));
    }
}
