//! Writes the webhook configurations and the CRDs' conversion settings (together, the *registration*), and repairs
//! them.
//!
//! A replica that starts writes its registration, annotated with a digest called the *revision*. After that it repairs
//! only objects of its own revision, so releases that run side by side do not fight. A replica that finds another
//! revision marks it as *contested* from time to time, and takes over only if no replica of that release removes the
//! mark. So the release that remains always ends up registered.

mod bundle;
mod live;

use std::time::Duration;

use bundle::CaBundles;
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceConversion, CustomResourceDefinition,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::ResourceExt;
use live::{bundle_patch, bundles, contains};
use remuda_generic::{Apply, Key, ObjectSet, ResourceType};
use remuda_operator::__private::{
    CONTEST_EVERY, CONTESTED, LiveObject, REVISION, configurations_named, webhook_roles,
};
use remuda_rest::Rest;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{Error, Registration, Timings, conversion::crd_name};

/// How long a CA that this replica does not need stays in the bundles, as a multiple of the overlap. The time restarts
/// whenever another release contests the registration.
const KEEP_SPARE: u32 = 30;

pub(crate) struct Registrar {
    rest: Rest,
    apply: Apply,
    registration: Registration,
    revision: String,
    overlap: Duration,
    pub ca_bundles: CaBundles,
    /// The ClusterRole that owns the configurations, so that an uninstall deletes them. Only the printed manifests have
    /// one.
    owner: Option<OwnerReference>,
    /// Set while another release is registered: its object's resourceVersion, and when that was first seen.
    other_release: Option<(Option<String>, Instant)>,
    last_contest: Instant,
}

impl Registrar {
    pub fn new(rest: Rest, registration: Registration, overlap: Duration) -> Self {
        let Registration { name, mutating, validating, converted, conversion, certificates, .. } =
            &registration;
        let content =
            json!([mutating, validating, converted, conversion, certificates.key().map(Key::as_str)]);
        let apply = Apply::new(rest.clone())
            .with_set_id(&format!("remuda-webhook/{name}"))
            .with_kind::<MutatingWebhookConfiguration>()
            .with_kind::<ValidatingWebhookConfiguration>();
        Self {
            revision: hex::encode(&Sha256::digest(content.to_string())[..8]),
            rest,
            apply,
            registration,
            overlap,
            ca_bundles: CaBundles::default(),
            owner: None,
            other_release: None,
            last_contest: Instant::now(),
        }
    }

    /// The objects that can be part of the registration.
    pub fn objects(&self) -> Vec<(ResourceType, Key)> {
        let mut objects = configurations_named(&self.registration.name);
        let crds = self.registration.converted.iter();
        objects.extend(crds.map(|name| (ResourceType::of::<CustomResourceDefinition>(), Key::cluster(name))));
        objects
    }

    /// Whether another release is registered, or the bundles hold CAs that may have to be dropped.
    pub fn is_in_transition(&self) -> bool {
        self.other_release.is_some() || self.ca_bundles.has_spare()
    }

    /// Adds the needed CAs to the bundles that exist, whichever release wrote them.
    pub async fn publish(&mut self) -> Result<(), Error> {
        let live = self.read().await?;
        self.add_cas(&live).await
    }

    /// Points a CRD that is about to be installed at the conversion webhook.
    pub fn prepare(&self, crd: &mut CustomResourceDefinition) {
        if crd.spec.versions.len() > 1 && self.registration.converted.contains(&crd_name(crd)) {
            crd.spec.conversion = Some(self.conversion());
            crd.annotations_mut().insert(REVISION.to_owned(), self.revision.clone());
        }
    }

    /// Writes this release's registration, in place of any other.
    pub async fn claim(&mut self) -> Result<(), Error> {
        self.find_owner().await?;
        if self.owner.is_none() {
            let name = &self.registration.name;
            tracing::warn!(
                "this process does not run under its printed roles, so the webhook configurations {name} will stay \
                 after an uninstall; delete them then, or they will keep refusing writes"
            );
        }
        let live = self.read().await?;
        self.write(&live, false).await
    }

    /// Repairs this release's registration, or contests that of another release.
    pub async fn maintain(&mut self) -> Result<(), Error> {
        let live = self.read().await?;
        let is_foreign = |object: &&LiveObject| {
            object.annotation(REVISION).is_some_and(|revision| revision != self.revision)
        };
        let mark = |value: Option<&str>| json!({"metadata": {"annotations": {CONTESTED: value}}});
        let Some(foreign) = live.iter().find(is_foreign) else {
            self.other_release = None;
            if let Some(contested) = live.iter().find(|object| object.annotation(CONTESTED).is_some()) {
                self.ca_bundles.prolong();
                return self.patch(contested, mark(None)).await;
            }
            return self.write(&live, true).await;
        };

        if self.other_release.is_none() {
            tracing::info!("another release has registered the webhooks {}", self.registration.name);
            self.last_contest = Instant::now();
        }
        self.other_release.take_if(|(version, _)| *version != foreign.version());
        let (_, since) = self.other_release.get_or_insert_with(|| (foreign.version(), Instant::now()));
        let is_unanswered = since.elapsed() >= self.overlap;
        match foreign.annotation(CONTESTED) {
            Some(_) if is_unanswered => self.write(&live, true).await,
            None if self.last_contest.elapsed() >= self.overlap * CONTEST_EVERY => {
                self.patch(foreign, mark(Some(&self.revision))).await?;
                self.last_contest = Instant::now();
                Ok(())
            }
            _ => self.add_cas(&live).await,
        }
    }

    async fn read(&mut self) -> Result<Vec<LiveObject>, Error> {
        let live = LiveObject::read_all(&self.rest, self.objects()).await?;
        self.ca_bundles.observe(&live.iter().flat_map(bundles).collect::<Vec<_>>());
        Ok(live)
    }

    async fn add_cas(&self, live: &[LiveObject]) -> Result<(), Error> {
        let pem = self.ca_bundles.bundle(Duration::MAX);
        for object in live {
            if bundles(object).any(|cas| !cas.is_superset(&self.ca_bundles.needed)) {
                self.patch(object, bundle_patch(object, &pem)).await?;
            }
        }
        Ok(())
    }

    /// Writes only what is wrong, so that it cannot undo what a starting release has written since `live` was read.
    async fn write(&mut self, live: &[LiveObject], refresh_owner: bool) -> Result<(), Error> {
        let mut desired = json!({
            "metadata": {"annotations": {REVISION: self.revision}},
            "spec": {"conversion": self.conversion()},
        });
        // A client config has a URL or a Service, so the merge patch must remove the other one.
        let config = &mut desired["spec"]["conversion"]["webhook"]["clientConfig"];
        let other = if config.get("url").is_some() { "service" } else { "url" };
        config[other] = Value::Null;
        for crd in live {
            if crd.is_crd() && !contains(&crd.json, &desired) {
                self.patch(crd, desired.clone()).await?;
            }
        }

        let live: Vec<_> = live.iter().filter(|object| !object.is_crd()).map(|object| &object.json).collect();
        let desired = self.configurations(None).objects().map_err(Box::new)?;
        // Any owner will do, so that two Deployments with the same webhooks do not fight over the reference.
        let is_owned = |live: &&Value| live["metadata"]["ownerReferences"][0].is_object();
        let is_current = desired.len() == live.len()
            && desired.iter().all(|desired| live.iter().any(|live| contains(live, &json!(desired))))
            && (self.owner.is_none() || live.iter().all(is_owned));
        if !is_current {
            // If the role was recreated with a new UID, the garbage collector has deleted the configurations.
            if refresh_owner {
                self.find_owner().await?;
            }
            self.apply.apply(&self.configurations(self.owner.as_ref())).await.map_err(Box::new)?;
        }
        Ok(())
    }

    async fn patch(&self, object: &LiveObject, patch: Value) -> Result<(), Error> {
        Ok(object.patch(&self.rest, patch, Some("remuda-webhook")).await.map(drop)?)
    }

    /// If the role is gone, the old reference stays, so that configurations written during an uninstall are collected
    /// too.
    async fn find_owner(&mut self) -> Result<(), Error> {
        let roles = webhook_roles(&self.rest).await?;
        if let Some((_, owner)) = roles.into_iter().find(|(name, _)| *name == self.registration.name) {
            self.owner = Some(owner);
        }
        Ok(())
    }

    fn bundle(&self) -> Option<ByteString> {
        let pem = self.ca_bundles.bundle(self.overlap * KEEP_SPARE);
        (!pem.is_empty()).then_some(ByteString(pem))
    }

    fn conversion(&self) -> CustomResourceConversion {
        let mut conversion = self.registration.conversion.clone();
        if let Some(config) = conversion.webhook.as_mut().and_then(|webhook| webhook.client_config.as_mut()) {
            config.ca_bundle = self.bundle();
        }
        conversion
    }

    fn configurations(&self, owner: Option<&OwnerReference>) -> ObjectSet {
        let bundle = self.bundle();
        let complete = |metadata: &mut ObjectMeta| {
            metadata.annotations = Some([(REVISION.to_owned(), self.revision.clone())].into());
            metadata.owner_references = owner.map(|owner| vec![owner.clone()]);
        };
        let mut desired = ObjectSet::new();
        if let Some(mut mutating) = self.registration.mutating.clone() {
            complete(&mut mutating.metadata);
            for webhook in mutating.webhooks.iter_mut().flatten() {
                webhook.client_config.ca_bundle.clone_from(&bundle);
            }
            desired.add(&mutating);
        }
        if let Some(mut validating) = self.registration.validating.clone() {
            complete(&mut validating.metadata);
            for webhook in validating.webhooks.iter_mut().flatten() {
                webhook.client_config.ca_bundle.clone_from(&bundle);
            }
            desired.add(&validating);
        }
        desired
    }
}

/// Deletes the configurations of the [`Webhooks`](crate::Webhooks) called `name` once no replica serves them, and
/// returns when they are gone. An operator that runs under its printed roles does this by itself after a release has
/// dropped its webhooks.
///
/// A replica that still serves them has [`Timings::overlap`] to say so. A CRD keeps its conversion webhook, since its
/// versions would otherwise lose data. The caller needs `get`, `patch` and `delete` on both configurations. Other
/// failures of a request are retried.
pub async fn withdraw(rest: &Rest, name: &str, timings: Timings) -> Result<(), Error> {
    timings.check()?;
    Ok(remuda_operator::__private::withdraw(rest, name, timings.overlap).await?)
}
