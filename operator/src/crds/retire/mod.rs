//! Retires a version of a CRD: rewrites the stored objects, cleans their `managedFields`, and trims `storedVersions`.
//!
//! Trimming `storedVersions` is the only record of progress, and comes last. Every earlier step can be repeated, so a
//! process that is killed leaves nothing to repair, and the next leader starts over.

mod definition;
mod managed_fields;
mod objects;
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

use self::{definition::LiveCrd, objects::Rewriter, progress::RetireError};
use crate::Error;

/// How long the API servers get to learn of a changed CRD. They give each other the same time for a new CRD.
const SETTLE: Duration = Duration::from_secs(5);
/// Admission may change an object at every write, and then every round would store something.
const MOST_ROUNDS: u32 = 3;
const WRITES_AT_ONCE: usize = 4;
/// With more failures than this, the rest of the round is not tried.
const MOST_FAILURES: usize = 100;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Makes the leader retire `version` of the CRD named `crd`, so that a later release can drop the version with
/// [`allow_drops`](crate::allow_drops). Another version must be the storage version.
///
/// The retirement starts with the handlers, runs beside them, logs its progress, and retries until it succeeds. The
/// process may be killed at any point. Once the version is retired, a call only lists the objects' metadata, and cleans
/// the `managedFields` that clients of that version have written since.
///
/// The permissions that it needs are in the operator's [manifests](crate::Operator::manifests).
#[doc(alias = "StorageVersionMigration", alias = "CRDMigrator")]
pub fn retire_version(factory: &SharedControllerFactory, crd: &str, version: &str) -> Retirement {
    declare_needs(factory, crd);
    let (progress, seen) = watch::channel(RetirementProgress::Waiting);
    let rest = factory.rest().clone();
    let task = RetireTask { rest, crd: crd.to_owned(), version: version.to_owned(), progress };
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

/// Reports the progress of [`retire_version`]. The work goes on if this handle is dropped.
#[derive(Debug, Clone)]
pub struct Retirement {
    crd: String,
    version: String,
    progress: watch::Receiver<RetirementProgress>,
}

impl Retirement {
    /// How far the retirement has come.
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

struct RetireTask {
    rest: Rest,
    crd: String,
    version: String,
    progress: watch::Sender<RetirementProgress>,
}

impl RetireTask {
    async fn run(&self) {
        let mut failures = 0;
        while let Err(error) = self.attempt().await {
            announce(format_args!("cannot retire {} of {}: {error} (retrying)", self.version, self.crd));
            self.progress.send_replace(RetirementProgress::Blocked(error.to_string()));
            failures += 1;
            sleep(doubled(FIRST_RETRY, failures).min(LONGEST_RETRY)).await;
        }
        self.report(RetirementProgress::Retired);
    }

    async fn attempt(&self) -> Result<(), RetireError> {
        let mut crd = LiveCrd::read(&self.rest, &self.crd).await?;
        if crd.storage() == self.version {
            return Err(RetireError::StillStorage);
        }
        if !crd.has(&self.version) {
            let Self { crd, version, .. } = self;
            tracing::info!("the CRD {crd} has no version {version}, so only managedFields can name it");
        }
        let resource = crd.resource(&self.version)?;
        let rewriter = Rewriter {
            rest: &self.rest,
            retired: format!("{}/{}", resource.api().group, self.version),
            resource,
            may_be_stored: crd.may_have_stored(&self.version),
        };
        if !rewriter.may_be_stored {
            return self.round(1, &mut crd, &rewriter).await.map(drop);
        }
        // An API server that is behind accepts a rewrite, and stores the old version or nothing. So each round waits
        // first, and the rewrite counts only when a later round has found nothing left to store.
        for round in 1..=MOST_ROUNDS {
            sleep(SETTLE).await;
            crd.refresh().await?;
            crd.check_server(&rewriter.resource).await?;
            let has_stored = self.round(round, &mut crd, &rewriter).await?;
            if round > 1 && !has_stored {
                break;
            }
        }
        crd.trim(&self.version).await
    }

    /// Rewrites all objects, and returns whether the server stored any. An object that fails does not stop the others.
    async fn round(
        &self,
        round: u32,
        crd: &mut LiveCrd<'_>,
        rewriter: &Rewriter<'_>,
    ) -> Result<bool, RetireError> {
        let mut has_stored = false;
        let mut failures = Vec::new();
        let mut done = 0;
        let mut pager = rewriter.pager();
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
                stream::iter(items).map(|head| rewriter.rewrite(head)).buffer_unordered(WRITES_AT_ONCE);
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
            self.report(RetirementProgress::Rewriting { round, done, total });
            if remaining.is_none() || failures.len() > MOST_FAILURES {
                break;
            }
            // The CRD is checked after each page, while the server still has the history since the last check.
            crd.refresh().await?;
        }
        let count = failures.len();
        failures.into_iter().next().map_or(Ok(has_stored), |first| Err(RetireError::Refused { count, first }))
    }

    fn report(&self, progress: RetirementProgress) {
        tracing::info!("retiring {} of {}: {progress}", self.version, self.crd);
        self.progress.send_replace(progress);
    }
}
