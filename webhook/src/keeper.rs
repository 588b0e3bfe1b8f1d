//! Keeps the served certificate and the registration right, on every replica.
//!
//! A replica serves a certificate only after its CA has been in every `caBundle` for the overlap, and keeps the CA of
//! the one that it serves in them. Only a replica that is starting has no choice.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use k8s_openapi::{
    api::core::v1::Secret, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use remuda_generic::{__private::announce, ResourceType, prelude::*};
use remuda_rest::{__private::doubled, Rest};
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use crate::{
    Certificates, Error, Registration, Timings,
    certificates::{Certificate, Identity, files::Files, secret::SharedSecret},
    registrar::Registrar,
};

const ATTEMPTS_AT_START: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Watches bring each change. This is for a clock that jumps, and a watch that is not allowed.
const LONGEST_REST: Duration = Duration::from_secs(300);
/// So many passes may follow each other closely before they slow down, as in a fight with another writer.
const BURST: u32 = 20;

/// The certificate for the next handshake.
#[derive(Default)]
pub(crate) struct Served(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Served {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

impl std::fmt::Debug for Served {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Served")
    }
}

enum Source {
    Secret(SharedSecret),
    Files(Files),
}

pub(crate) struct Keeper {
    rest: Rest,
    source: Source,
    registrar: Registrar,
    overlap: Duration,
    pub served: Arc<Served>,
    expiry: Gauge,
    identity: Option<Identity>,
    /// The source's CAs, and that of `identity`.
    needed: BTreeSet<Certificate>,
    /// The time until the source needs another look.
    lasts: Duration,
}

/// What a start does, in this order.
#[derive(Clone, Copy)]
enum Step {
    Certificate,
    Publish,
    Claim,
}

impl Keeper {
    /// Gets a certificate, and has the registration that exists trust it.
    pub async fn start(
        rest: Rest,
        registration: Registration,
        timings: Timings,
        expiry: Gauge,
    ) -> Result<Self, Error> {
        let host = registration.endpoint.host();
        let source = match registration.certificates.clone() {
            Certificates::Files { folder } => Source::Files(Files::open(folder, host)),
            Certificates::Secret { key } => Source::Secret(SharedSecret {
                key,
                host,
                owner: registration.name.clone(),
                leaf_lifetime: timings.certificate_lifetime,
                ca_lifetime: timings.ca_lifetime,
            }),
        };
        let mut keeper = Self {
            registrar: Registrar::new(rest.clone(), registration, timings.overlap),
            rest,
            source,
            overlap: timings.overlap,
            served: Arc::default(),
            expiry,
            identity: None,
            needed: BTreeSet::new(),
            lasts: LONGEST_REST,
        };
        keeper.insist(Step::Certificate).await?;
        keeper.insist(Step::Publish).await?;
        // Replicas with another CA may be taking the requests, and the API servers may not know ours yet.
        if keeper.registrar.has_spare_cas() && !keeper.needed.is_empty() {
            sleep(timings.overlap / 5).await;
        }
        Ok(keeper)
    }

    pub fn prepare(&self, crd: &mut CustomResourceDefinition) {
        self.registrar.prepare(crd, &self.needed);
    }

    pub async fn register(&mut self) -> Result<(), Error> {
        self.insist(Step::Claim).await
    }

    pub async fn run(mut self) -> Infallible {
        let changed = Arc::new(Notify::new());
        let mut objects = self.registrar.objects();
        if let Source::Secret(secret) = &self.source {
            objects.push((ResourceType::of::<Secret>(), secret.key.clone()));
        }
        let watches: Vec<_> = objects
            .into_iter()
            .map(|(resource, key)| watch(self.rest.client().clone(), resource, key, changed.clone()))
            .collect();
        let (_, never) = tokio::join!(join_all(watches), self.keep(&changed));
        never
    }

    async fn keep(&mut self, changed: &Notify) -> Infallible {
        let mut failures = 0;
        let mut in_a_row: u32 = 0;
        loop {
            // Trouble with the source must not keep the served certificate's CA out of the bundles.
            let renewed = self.renew().await;
            let maintained = self.registrar.maintain(&self.needed).await;
            let mut rest = self.rest_time();
            match renewed.and(maintained) {
                Ok(()) => failures = 0,
                Err(error) => {
                    failures += 1;
                    rest = rest.min(doubled(FIRST_PAUSE, failures)).min(LONGEST_PAUSE);
                    // Another replica has usually made the same write.
                    if failures > 3 || is_final(&error) {
                        announce(format_args!("the webhooks go on with what they have: {error}"));
                    }
                    if is_final(&error) {
                        rest = self.rest_time().min(LONGEST_PAUSE);
                    }
                }
            }
            sleep(doubled(FIRST_PAUSE, in_a_row.saturating_sub(BURST)).min(self.overlap / 2)).await;
            let resting = Instant::now();
            tokio::select! {
                () = changed.notified() => {}
                () = self.source.changed() => {}
                () = sleep(rest) => {}
            }
            in_a_row = if resting.elapsed() < FIRST_PAUSE { in_a_row.saturating_add(1) } else { 0 };
        }
    }

    fn rest_time(&self) -> Duration {
        let is_waiting =
            self.registrar.has_rival() || self.registrar.has_spare_cas() && !self.needed.is_empty();
        self.lasts.min(if is_waiting { self.overlap / 2 } else { LONGEST_REST })
    }

    async fn renew(&mut self) -> Result<(), Error> {
        // This holds if the source fails.
        self.lasts = LONGEST_REST;
        let registrar = &self.registrar;
        let (offered, mut needed, mut lasts) = match &self.source {
            Source::Files(files) => {
                let (identity, cas) = files.parse()?;
                (identity, cas, LONGEST_REST)
            }
            Source::Secret(secret) => {
                let contents =
                    secret.renew(&self.rest, self.identity.as_ref(), |ca| registrar.is_trusted(ca)).await?;
                let lasts = if contents.is_rotating() { self.overlap / 2 } else { contents.lasts() };
                (contents.identity.clone(), contents.cas(), lasts)
            }
        };
        let may_switch = self.identity.as_ref().is_none_or(|served| {
            served.issuer == offered.issuer
                || !served.is_valid()
                || offered.issuer.as_ref().is_none_or(|ca| registrar.is_trusted(ca))
        });
        if may_switch {
            *self.served.0.write() = Some(offered.certified.clone());
            self.expiry.set(offered.leaf.not_after);
            self.identity = Some(offered);
        } else {
            lasts = lasts.min(self.overlap / 2);
        }
        needed.extend(self.identity.iter().filter_map(|served| served.issuer.clone()));
        self.needed = needed;
        self.lasts = lasts;
        Ok(())
    }

    /// Replicas that start together get in each other's way, so a step is tried several times.
    async fn insist(&mut self, step: Step) -> Result<(), Error> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let result = match step {
                Step::Certificate => self.renew().await,
                Step::Publish => self.registrar.publish(&self.needed).await,
                Step::Claim => self.registrar.claim(&self.needed).await,
            };
            match result {
                Err(error) if attempts < ATTEMPTS_AT_START && !is_final(&error) => {
                    sleep(doubled(FIRST_PAUSE, attempts)).await;
                }
                ended => return ended,
            }
        }
    }
}

impl Source {
    async fn changed(&mut self) {
        match self {
            Self::Files(files) => files.changed().await,
            Self::Secret(_) => std::future::pending().await,
        }
    }
}

/// Whether it takes somebody's action to end the error.
fn is_final(error: &Error) -> bool {
    match error {
        Error::Client(error) => error.is_forbidden() || error.is_invalid(),
        Error::Apply(_) => false,
        _ => true,
    }
}

/// Each object has a factory of its own, so that the program's caches and their options play no part.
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
