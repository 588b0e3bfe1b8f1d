//! The background loop on every replica that renews the serving certificate and repairs the webhooks' registration.
//!
//! The order matters when the CA changes. A replica switches to a certificate only after its CA has been in every
//! `caBundle` for [`Timings::overlap`], and keeps the CA of the certificate that it serves in those bundles. Only a
//! replica that is starting serves a certificate at once, since it has no other.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::{BoxFuture, join_all};
use k8s_openapi::api::core::v1::Secret;
use prometheus_client::metrics::gauge::Gauge;
use remuda_generic::{__private::announce, ResourceType, prelude::*};
use remuda_operator::__private::{CertificateFiles, CertificateResolver};
use remuda_rest::{__private::doubled, Rest};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{
    Certificates, Error, Registration, Timings,
    certificates::{Certificate, ServingCert, files, secret::SharedSecret},
    registrar::Registrar,
};

const ATTEMPTS_AT_START: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// The longest wait between two passes. Watches report each change, so this only matters if the clock jumps or a watch
/// is forbidden.
const RESYNC: Duration = Duration::from_secs(300);
/// After this many passes in quick succession, as in a fight with another writer, further passes are slowed down.
const BURST: u32 = 20;

enum CertificateSource {
    Secret(SharedSecret),
    Files { files: CertificateFiles, host: String },
}

pub(crate) struct Maintainer {
    rest: Rest,
    source: CertificateSource,
    pub registrar: Registrar,
    overlap: Duration,
    pub resolver: Arc<CertificateResolver>,
    expiry: Gauge,
    current: Option<ServingCert>,
}

impl Maintainer {
    /// Gets a certificate, and adds its CA to the `caBundle`s that already exist.
    pub async fn start(
        rest: Rest,
        registration: Registration,
        timings: Timings,
        expiry: Gauge,
    ) -> Result<Self, Error> {
        let host = registration.endpoint.host();
        let owner = registration.name.clone();
        let source = match registration.certificates.clone() {
            Certificates::Files { folder } => {
                CertificateSource::Files { files: CertificateFiles::open(folder), host }
            }
            Certificates::Secret { key } => {
                CertificateSource::Secret(SharedSecret { key, host, owner, timings })
            }
        };
        let mut maintainer = Self {
            registrar: Registrar::new(rest.clone(), registration, timings.overlap),
            rest,
            source,
            overlap: timings.overlap,
            resolver: Arc::default(),
            expiry,
            current: None,
        };
        maintainer.retry(|this| Box::pin(this.renew())).await?;
        maintainer.retry(|this| Box::pin(this.registrar.publish())).await?;
        // Replicas with another CA may be serving the requests. Give the API servers time to see this replica's CA.
        if maintainer.registrar.ca_bundles.has_spare() {
            sleep(timings.overlap / 5).await;
        }
        Ok(maintainer)
    }

    pub async fn register(&mut self) -> Result<(), Error> {
        self.retry(|this| Box::pin(this.registrar.claim())).await
    }

    pub async fn run(mut self) -> Infallible {
        let changed = Arc::new(Notify::new());
        let mut objects = self.registrar.objects();
        if let CertificateSource::Secret(secret) = &self.source {
            objects.push((ResourceType::of::<Secret>(), secret.key.clone()));
        }
        let client = self.rest.client().clone();
        let watches =
            objects.into_iter().map(|(resource, key)| watch(client.clone(), resource, key, changed.clone()));
        tokio::join!(join_all(watches), self.run_passes(&changed)).1
    }

    async fn run_passes(&mut self, changed: &Notify) -> Infallible {
        let mut failures = 0;
        let mut quick_passes: u32 = 0;
        loop {
            // Even if the renewal fails, the bundles must keep the CA of the certificate that is being served.
            let renewed = self.renew().await;
            let maintained = self.registrar.maintain().await;
            let longest = if self.registrar.is_in_transition() { self.overlap / 2 } else { RESYNC };
            let mut wait = longest.min(*renewed.as_ref().unwrap_or(&RESYNC));
            match renewed.and(maintained) {
                Ok(()) => failures = 0,
                Err(error) => {
                    failures += 1;
                    wait = wait.min(LONGEST_PAUSE);
                    if !is_permanent(&error) {
                        wait = wait.min(doubled(FIRST_PAUSE, failures));
                    }
                    // The first few failures are usually conflicts with a replica that made the same write.
                    if failures > 3 || is_permanent(&error) {
                        announce(format_args!(
                            "the webhooks keep their current certificate and registration: {error}"
                        ));
                    }
                }
            }
            sleep(doubled(FIRST_PAUSE, quick_passes.saturating_sub(BURST)).min(self.overlap / 2)).await;
            let idle_since = Instant::now();
            tokio::select! {
                () = changed.notified() => {}
                () = self.source.changed() => {}
                () = sleep(wait) => {}
            }
            quick_passes =
                if idle_since.elapsed() < FIRST_PAUSE { quick_passes.saturating_add(1) } else { 0 };
        }
    }

    /// Returns the time until the certificate's source must be read again.
    async fn renew(&mut self) -> Result<Duration, Error> {
        let is_trusted = |ca: &Certificate| self.registrar.ca_bundles.is_trusted(ca, self.overlap);
        let (offered, mut needed, mut recheck_after) = match &self.source {
            CertificateSource::Files { files, host } => {
                let (serving, cas) = files::check(files, host)?;
                (serving, cas, RESYNC)
            }
            CertificateSource::Secret(secret) => {
                let contents = secret.renew(&self.rest, self.current.as_ref(), is_trusted).await?;
                let recheck_after = contents.until_renewal().unwrap_or(self.overlap / 2);
                (contents.serving.clone(), contents.cas(), recheck_after)
            }
        };
        let may_switch = self.current.as_ref().is_none_or(|served| {
            served.issuer == offered.issuer
                || !served.is_valid()
                || offered.issuer.as_ref().is_none_or(is_trusted)
        });
        if may_switch {
            self.resolver.set(&offered);
            self.expiry.set(offered.leaf.not_after);
            self.current = Some(offered);
        } else {
            recheck_after = recheck_after.min(self.overlap / 2);
        }
        needed.extend(self.current.iter().filter_map(|served| served.issuer.clone()));
        self.registrar.ca_bundles.needed = needed;
        Ok(recheck_after)
    }

    /// Replicas that start together conflict with each other, so each step of the start is retried.
    async fn retry<T>(&mut self, step: fn(&mut Self) -> BoxFuture<'_, Result<T, Error>>) -> Result<T, Error> {
        for attempt in 1..ATTEMPTS_AT_START {
            match step(self).await {
                Err(error) if !is_permanent(&error) => sleep(doubled(FIRST_PAUSE, attempt)).await,
                ended => return ended,
            }
        }
        step(self).await
    }
}

impl CertificateSource {
    async fn changed(&mut self) {
        match self {
            Self::Files { files, .. } => files.changed().await,
            Self::Secret(_) => std::future::pending().await,
        }
    }
}

/// Whether a person must act to end the error, so that quick retries are useless.
fn is_permanent(error: &Error) -> bool {
    match error {
        Error::Client(error) => error.is_forbidden() || error.is_invalid(),
        Error::Apply(_) => false,
        _ => true,
    }
}

/// Notifies `changed` whenever one object changes. It uses its own factory, so that the program's caches and their
/// options have no effect on it.
async fn watch(client: kube::Client, resource: ResourceType, key: Key, changed: Arc<Notify>) {
    let mut options = KindOptions::new().workers(1).fields(FieldSelector::default().named(key.name()));
    if let Some(namespace) = key.namespace() {
        options = options.namespace(namespace);
    }
    let factory = SharedControllerFactory::builder().defaults(options).build(client);
    factory.dynamic_controller(&resource).on_change("webhooks", async move |_, _| {
        changed.notify_one();
        Ok(None)
    });
    drop(factory.run(std::future::pending()).await);
}
