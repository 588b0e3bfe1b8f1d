//! Retires a version of a CRD: rewrites the stored objects, cleans their `managedFields`, and trims `storedVersions`.
//!
//! The trim is the only record, and comes last. Every step before it can be taken any number of times, so a process
//! that is killed leaves nothing to repair, and the next one starts from the top.

mod definition;
mod managed_fields;
mod objects;
mod obstacle;
mod progress;

use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
pub use progress::RetirementProgress;
use remuda_generic::{__private::announce, Permission, SharedControllerFactory, Verb, When};
use remuda_rest::{
    __private::{PageEnd, doubled},
    Rest,
};
use tokio::{sync::watch, time::sleep};

use self::{definition::Definition, objects::Objects, obstacle::Obstacle};
use crate::Error;

/// What the API servers are given to learn of a changed CRD. They give each other as long for a new one.
const SETTLE: Duration = Duration::from_secs(5);
/// Admission may change an object at every write, so that no round ever finds nothing to store.
const MOST_ROUNDS: u32 = 3;
const WRITES_AT_ONCE: usize = 4;
/// With more failures than this, the rest of the round is not tried.
const MOST_FAILURES: usize = 100;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Has the leader retire `version` of the CRD named `crd`, so that a later release can drop it with
/// [`allow_drops`](crate::allow_drops). Another version must be the storage version.
///
/// It starts when the handlers do, runs beside them, logs its progress, and retries until it succeeds. It is safe to kill
/// at any point. Once the version is retired, a call only lists the objects' metadata, and cleans what clients of that
/// version have written since.
///
/// Its permissions are in the operator's [manifests](crate::Operator::manifests).
#[doc(alias = "StorageVersionMigration", alias = "CRDMigrator")]
pub fn retire_version(factory: &SharedControllerFactory, crd: &str, version: &str) -> Retirement {
    declare_needs(factory, crd);
    let (progress, seen) = watch::channel(RetirementProgress::Waiting);
    let task =
        Task { rest: factory.rest().clone(), crd: crd.to_owned(), version: version.to_owned(), progress };
    factory.spawn(&format!("retire {version} of {crd}"), When::Leading, async move |stop| {
        stop.run_until_cancelled(task.run()).await;
        Ok(())
    });
    Retirement { crd: crd.to_owned(), version: version.to_owned(), progress: seen }
}

fn declare_needs(factory: &SharedControllerFactory, crd: &str) {
    let definition = |verbs| Permission::on::<CustomResourceDefinition>(verbs).named(crd);
    factory.needs(definition(vec![Verb::List, Verb::Watch]));
    factory.needs(definition(vec![Verb::Patch]).subresource("status"));
    let (plural, group) = crd.split_once('.').unwrap_or((crd, ""));
    let objects = |verbs| Permission::on_resource(group, plural, verbs).in_all_namespaces();
    factory.needs(objects(vec![Verb::Get, Verb::List, Verb::Patch]));
    factory.needs(objects(vec![Verb::Patch]).subresource("status"));
}

/// Tells how [`retire_version`] is doing. The work goes on if this is dropped.
#[derive(Debug, Clone)]
pub struct Retirement {
    crd: String,
    version: String,
    progress: watch::Receiver<RetirementProgress>,
}

impl Retirement {
    /// How far it has come.
    pub fn progress(&self) -> RetirementProgress {
        self.progress.borrow().clone()
    }

    /// Waits until this process has retired the version. Fails if the factory stops first.
    pub async fn finished(&self) -> Result<(), Error> {
        let mut progress = self.progress.clone();
        let is_retired = progress.wait_for(|progress| *progress == RetirementProgress::Retired).await.is_ok();
        is_retired.then_some(()).ok_or_else(|| Error::NotRetired {
            crd: self.crd.clone(),
            version: self.version.clone(),
            progress: self.progress().to_string(),
        })
    }
}

struct Task {
    rest: Rest,
    crd: String,
    version: String,
    progress: watch::Sender<RetirementProgress>,
}

impl Task {
    async fn run(&self) {
        let mut failures = 0;
        while let Err(obstacle) = self.attempt().await {
            announce(format_args!("cannot retire {} of {}: {obstacle} (retrying)", self.version, self.crd));
            self.progress.send_replace(RetirementProgress::Blocked(obstacle.to_string()));
            failures += 1;
            sleep(doubled(FIRST_RETRY, failures).min(LONGEST_RETRY)).await;
        }
        self.show(RetirementProgress::Retired);
    }

    async fn attempt(&self) -> Result<(), Obstacle> {
        let mut crd = Definition::read(&self.rest, &self.crd).await?;
        if crd.storage() == self.version {
            return Err(Obstacle::StillStorage);
        }
        if !crd.has(&self.version) {
            tracing::info!(
                "the CRD {} has no version {}, so only managedFields can name it",
                self.crd,
                self.version
            );
        }
        let resource = crd.resource(&self.version)?;
        let objects = Objects {
            rest: &self.rest,
            retired: format!("{}/{}", resource.api().group, self.version),
            resource,
            may_be_stored: crd.may_have_stored(&self.version),
        };
        if !objects.may_be_stored {
            return self.round(1, &mut crd, &objects).await.map(drop);
        }
        // An API server that is behind accepts a rewrite, and stores the old version or nothing. So each round waits
        // first, and the rewrite counts only when a later round has found nothing left to store.
        for round in 1..=MOST_ROUNDS {
            sleep(SETTLE).await;
            crd.refresh().await?;
            crd.check_server(&objects.resource).await?;
            let has_stored = self.round(round, &mut crd, &objects).await?;
            if round > 1 && !has_stored {
                break;
            }
        }
        crd.trim(&self.version).await
    }

    /// Goes through all objects, and tells whether the server stored any. One that fails stops no other.
    async fn round(
        &self,
        round: u32,
        crd: &mut Definition<'_>,
        objects: &Objects<'_>,
    ) -> Result<bool, Obstacle> {
        let mut has_stored = false;
        let mut failures = Vec::new();
        let mut done = 0;
        let mut pager = objects.pager();
        loop {
            let mut items = Vec::new();
            let page = pager.next_page(|item| remuda_rest::decode(item.json).map(|head| items.push(head)));
            let remaining = match page.await? {
                PageEnd::More(page) => Some(page.remaining_item_count.unwrap_or_default().unsigned_abs()),
                PageEnd::Last(_) => None,
                PageEnd::Restarted => continue,
            };
            let total = done + items.len() as u64 + remaining.unwrap_or_default();
            let mut writes =
                stream::iter(items).map(|head| objects.rewrite(head)).buffer_unordered(WRITES_AT_ONCE);
            while let Some(outcome) = writes.next().await {
                match outcome {
                    Ok(is_stored) => {
                        has_stored |= is_stored;
                        done += 1;
                    }
                    Err(error) => failures.push(error),
                }
                self.progress.send_replace(RetirementProgress::Rewriting { round, done, total });
            }
            self.show(RetirementProgress::Rewriting { round, done, total });
            if remaining.is_none() || failures.len() > MOST_FAILURES {
                break;
            }
            // After each page, while the server still has the history in between.
            crd.refresh().await?;
        }
        let count = failures.len();
        failures.into_iter().next().map_or(Ok(has_stored), |first| Err(Obstacle::Refused { count, first }))
    }

    fn show(&self, progress: RetirementProgress) {
        tracing::info!("retiring {} of {}: {progress}", self.version, self.crd);
        self.progress.send_replace(progress);
    }
}
