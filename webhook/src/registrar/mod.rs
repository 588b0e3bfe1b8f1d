//! Keeps the registration in the cluster.
//!
//! A replica that starts writes its own. After that it repairs only its own, so releases that run side by side do not
//! fight. One whose registration was replaced contests the other from time to time, and takes over only if no replica
//! of the other answers. So the release that remains always ends up registered.

mod live;
mod trust;

use std::{collections::BTreeSet, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceConversion, CustomResourceDefinition,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::ResourceExt;
use live::Live;
use remuda_generic::{Apply, Key, ObjectSet, ResourceType};
use remuda_operator::__private::{CONTEST_EVERY, CONTESTED, REVISION, configurations_named, webhook_roles};
use remuda_rest::Rest;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use trust::Trust;

use crate::{Error, Registration, Timings, certificates::Certificate, conversion::crd_name};

/// In overlaps: how long a spare CA stays. A contest prolongs that stay.
const KEEP_SPARE: u32 = 30;

type Cas = BTreeSet<Certificate>;

pub(crate) struct Registrar {
    rest: Rest,
    apply: Apply,
    registration: Registration,
    revision: String,
    overlap: Duration,
    trust: Trust,
    /// The ClusterRole with which the configurations go at an uninstall. Only the printed manifests have one.
    owner: Option<OwnerReference>,
    /// While another release's registration stands: its object's version, and since when that has been seen.
    rival: Option<(serde_json::Value, Instant)>,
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
            trust: Trust::default(),
            owner: None,
            rival: None,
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

    /// Whether every API server should know `ca` by now.
    pub fn is_trusted(&self, ca: &Certificate) -> bool {
        self.trust.has_published(ca, self.overlap)
    }

    pub fn has_spare_cas(&self) -> bool {
        self.trust.has_spare()
    }

    pub fn has_rival(&self) -> bool {
        self.rival.is_some()
    }

    /// Adds `needed` to the bundles that exist, whoever's they are.
    pub async fn publish(&mut self, needed: &Cas) -> Result<(), Error> {
        let live = self.read(needed).await?;
        self.add_cas(&live, needed).await
    }

    /// Points a CRD that is about to be installed at the conversion webhook.
    pub fn prepare(&self, crd: &mut CustomResourceDefinition, needed: &Cas) {
        if crd.spec.versions.len() > 1 && self.registration.converted.contains(&crd_name(crd)) {
            crd.spec.conversion = Some(self.conversion(needed));
            crd.annotations_mut().insert(REVISION.to_owned(), self.revision.clone());
        }
    }

    /// Makes the registration ours.
    pub async fn claim(&mut self, needed: &Cas) -> Result<(), Error> {
        self.find_owner().await?;
        if self.owner.is_none() {
            let name = &self.registration.name;
            tracing::warn!(
                "this process does not run under its printed roles, so the webhook configurations {name} stay when it is \
                 uninstalled; delete them then, or they refuse writes"
            );
        }
        let live = self.read(needed).await?;
        self.write(&live, needed).await
    }

    pub async fn maintain(&mut self, needed: &Cas) -> Result<(), Error> {
        let live = self.read(needed).await?;
        let is_foreign = |one: &&Live| one.annotation(REVISION).is_some_and(|its| its != self.revision);
        let Some(foreign) = live.iter().find(is_foreign) else {
            self.rival = None;
            if let Some(contested) = live.iter().find(|one| one.annotation(CONTESTED).is_some()) {
                self.trust.prolong();
                return contested.annotate(&self.rest, CONTESTED, None).await;
            }
            return self.write(&live, needed).await;
        };

        if self.rival.is_none() {
            tracing::info!("another release has registered the webhooks {}", self.registration.name);
            self.last_contest = Instant::now();
        }
        self.rival.take_if(|(version, _)| version != foreign.version());
        let (_, since) = self.rival.get_or_insert_with(|| (foreign.version().clone(), Instant::now()));
        let has_stood = since.elapsed() >= self.overlap;
        match foreign.annotation(CONTESTED) {
            Some(_) if has_stood => self.write(&live, needed).await,
            None if self.last_contest.elapsed() >= self.overlap * CONTEST_EVERY => {
                foreign.annotate(&self.rest, CONTESTED, Some(&self.revision)).await?;
                self.last_contest = Instant::now();
                Ok(())
            }
            _ => self.add_cas(&live, needed).await,
        }
    }

    /// A configuration of our name that no release of ours made is not read, and apply refuses to take it.
    async fn read(&mut self, needed: &Cas) -> Result<Vec<Live>, Error> {
        let mut live = Vec::new();
        for (resource, key) in self.objects() {
            live.extend(Live::read(&self.rest, resource, key).await?);
        }
        live.retain(
            |one| if one.is_crd() { one.needs_conversion() } else { one.annotation(REVISION).is_some() },
        );
        self.trust.observe(needed, &live.iter().flat_map(Live::bundles).collect::<Vec<_>>());
        Ok(live)
    }

    async fn add_cas(&self, live: &[Live], needed: &Cas) -> Result<(), Error> {
        let bundle = BASE64_STANDARD.encode(self.trust.bundle(needed, Duration::MAX));
        for one in live {
            if one.bundles().any(|cas| !cas.is_superset(needed)) {
                one.set_bundle(&self.rest, &bundle).await?;
            }
        }
        Ok(())
    }

    /// Makes no request if `live` is right, so that it cannot undo what a starting release has written since the read.
    async fn write(&mut self, live: &[Live], needed: &Cas) -> Result<(), Error> {
        let mut conversion = json!({
            "metadata": {"annotations": {REVISION: self.revision}},
            "spec": {"conversion": self.conversion(needed)},
        });
        // A merge patch must take out the other way of being reached.
        let config = &mut conversion["spec"]["conversion"]["webhook"]["clientConfig"];
        let other = if config.get("url").is_some() { "service" } else { "url" };
        config[other] = serde_json::Value::Null;
        let (crds, configurations): (Vec<_>, Vec<_>) = live.iter().partition(|one| one.is_crd());
        for crd in crds {
            if !crd.has(&conversion) {
                crd.patch(&self.rest, conversion.clone()).await?;
            }
        }

        let failed = |error| Error::Apply(Box::new(error));
        let desired = self.configurations(needed, None);
        let objects = desired.objects().map_err(failed)?;
        // Any owner will do, so that two Deployments with the same webhooks do not fight over it.
        let is_owned = |live: &&Live| live.object["metadata"]["ownerReferences"][0].is_object();
        let is_right = objects.len() == configurations.len()
            && objects.iter().all(|object| configurations.iter().any(|live| live.has(&json!(object))))
            && (self.owner.is_none() || configurations.iter().all(is_owned));
        if !is_right {
            // The role may have been created anew, and the garbage collector has then deleted the configurations.
            self.find_owner().await?;
            self.apply.apply(&self.configurations(needed, self.owner.as_ref())).await.map_err(failed)?;
        }
        Ok(())
    }

    /// An owner that has gone stays the owner, so that an uninstall leaves no configuration behind.
    async fn find_owner(&mut self) -> Result<(), Error> {
        let roles = webhook_roles(&self.rest).await?;
        if let Some(role) = roles.into_iter().find(|role| role.webhooks == self.registration.name) {
            self.owner = Some(role.owner);
        }
        Ok(())
    }

    fn bundle(&self, needed: &Cas) -> Option<ByteString> {
        Some(self.trust.bundle(needed, self.overlap * KEEP_SPARE))
            .filter(|pem| !pem.is_empty())
            .map(ByteString)
    }

    fn conversion(&self, needed: &Cas) -> CustomResourceConversion {
        let mut conversion = self.registration.conversion.clone();
        if let Some(config) = conversion.webhook.as_mut().and_then(|webhook| webhook.client_config.as_mut()) {
            config.ca_bundle = self.bundle(needed);
        }
        conversion
    }

    fn configurations(&self, needed: &Cas, owner: Option<&OwnerReference>) -> ObjectSet {
        let bundle = self.bundle(needed);
        let mut desired = ObjectSet::new();
        if let Some(mut mutating) = self.registration.mutating.clone() {
            mutating.annotations_mut().insert(REVISION.to_owned(), self.revision.clone());
            mutating
                .webhooks
                .iter_mut()
                .flatten()
                .for_each(|one| one.client_config.ca_bundle.clone_from(&bundle));
            mutating.metadata.owner_references = owner.map(|owner| vec![owner.clone()]);
            desired.add(&mutating);
        }
        if let Some(mut validating) = self.registration.validating.clone() {
            validating.annotations_mut().insert(REVISION.to_owned(), self.revision.clone());
            validating
                .webhooks
                .iter_mut()
                .flatten()
                .for_each(|one| one.client_config.ca_bundle.clone_from(&bundle));
            validating.metadata.owner_references = owner.map(|owner| vec![owner.clone()]);
            desired.add(&validating);
        }
        desired
    }
}

/// Deletes the configurations of the [`Webhooks`](crate::Webhooks) called `name`, once no replica serves them, and ends when
/// they are gone. An operator under its printed roles does this by itself when it has given up its webhooks.
///
/// A replica has the overlap of `timings` to object. A CRD keeps its conversion, since versions that differ would lose
/// data without. It needs `get`, `patch` and `delete` on both configurations, and fails only for lack of those.
pub async fn withdraw(rest: &Rest, name: &str, timings: Timings) -> Result<(), Error> {
    timings.check()?;
    Ok(remuda_operator::__private::withdraw(rest, name, timings.overlap).await?)
}
