//! Calls a factory's generating handlers once for each parent, and collects what they would change.
//!
//! Nothing here keeps a write from taking effect. The connection of a preview's factory does that.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use remuda_apply::{Action, ObjectId};
use remuda_rest::{__private::Exchange, DecodeError, ResourceType, Verb};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    CacheError, HandlerError, SharedControllerFactory,
    cache::{Cause, Entry, PlannedChange, Run, RunHistory, RunObserver},
    controller::{ChainedHandler, HandlerDescription, SharedController},
    factory::Core,
    handlers::remove_finalizer,
    support::Verdict,
};

/// How often a handler is called while it meets a conflict, or a cache that its own read has only just started.
const MOST_ATTEMPTS: u32 = 5;

/// One thing that a preview found out.
pub enum Finding {
    /// A handler was called for a parent.
    Handled {
        parent: ObjectId,
        handler: Arc<str>,
        changes: Vec<PlannedChange>,
        error: Option<HandlerError>,
    },
    Paused(ObjectId),
    BeingDeleted(ObjectId),
    Undecodable(ObjectId, DecodeError),
    /// A cache lacks some or all of its objects.
    Unreadable(ResourceType, CacheError),
    /// The preview could not tell whether an optional kind is served, or could not register its handlers.
    OptionalKindsUnknown,
    HandlerLeftOut {
        kind: ResourceType,
        name: Arc<str>,
        is_remove_handler: bool,
    },
    TaskLeftOut(String),
}

/// Fills the caches and calls the handlers. It does nothing unless the factory was built for a preview.
pub async fn preview_handlers(factory: &SharedControllerFactory) -> Vec<Finding> {
    let core = &factory.core;
    let Some(notes) = &core.preview else { return Vec::new() };
    let mut findings = Vec::new();
    factory.start().await;
    notes.undecided_kinds.close();
    if timeout(core.context.options.timeouts.startup, notes.undecided_kinds.wait()).await.is_err() {
        findings.push(Finding::OptionalKindsUnknown);
    }
    core.await_first_lists().await;
    for controller in core.kinds.controllers() {
        findings.extend(preview_kind(core, &controller).await);
    }

    // This comes last, since a handler may have started more caches.
    for informer in core.in_use() {
        findings
            .extend(informer.readable().err().map(|why| Finding::Unreadable(informer.resource.clone(), why)));
    }
    let decoders = notes.decoders.lock().clone();
    for (informer, decode) in decoders.values().filter_map(|(cache, decode)| Some((cache.upgrade()?, decode)))
    {
        for entry in informer.store.all() {
            let id = || ObjectId { resource: informer.resource.clone(), key: entry.key().clone() };
            findings.extend(decode(&entry).err().map(|cause| Finding::Undecodable(id(), cause)));
        }
    }
    findings.extend(notes.tasks.lock().iter().cloned().map(Finding::TaskLeftOut));
    findings
}

async fn preview_kind(core: &Arc<Core>, controller: &Arc<SharedController>) -> Vec<Finding> {
    let informer = &controller.informer;
    let links = controller.links.lock().clone().unwrap_or_default();
    let left_out = links.iter().filter(|link| !link.is_previewed).map(|link| Finding::HandlerLeftOut {
        kind: informer.resource.clone(),
        name: link.name.clone(),
        is_remove_handler: is_remove_handler(link),
    });
    let mut findings: Vec<_> = left_out.collect();
    if !links.iter().any(|link| link.is_previewed || is_remove_handler(link)) {
        return findings;
    }
    let start = |entry| {
        let preview = preview_parent(core.clone(), controller.clone(), links.clone(), entry);
        AbortOnDropHandle::new(tokio::spawn(preview))
    };
    let mut parents =
        stream::iter(informer.store.all()).map(start).buffer_unordered(informer.settings.workers.max(1));
    while let Some(ended) = parents.next().await {
        // A handler's panic is caught as its error, so a task fails only if the runtime is shutting down.
        let stopped = |_| vec![Finding::Unreadable(informer.resource.clone(), CacheError::FactoryStopped)];
        findings.extend(ended.unwrap_or_else(stopped));
    }
    findings
}

fn is_remove_handler(link: &ChainedHandler) -> bool {
    link.hooks.as_ref().is_some_and(|hooks| matches!(hooks.describe(), HandlerDescription::Remove))
}

async fn preview_parent(
    core: Arc<Core>,
    controller: Arc<SharedController>,
    links: Arc<[Arc<ChainedHandler>]>,
    entry: Arc<Entry>,
) -> Vec<Finding> {
    let informer = &controller.informer;
    let parent = ObjectId { resource: informer.resource.clone(), key: entry.key().clone() };
    if entry.is_deleting() {
        return vec![Finding::BeingDeleted(parent)];
    } else if informer.control_annotations.is_paused(&entry) {
        return vec![Finding::Paused(parent)];
    }
    let mut findings = Vec::new();
    for link in links.iter().filter(|link| link.would_add_finalizer(&entry)) {
        let (action, kind, name) = (Action::Create, "finalizer".to_owned(), remove_finalizer(&link.name));
        let changes = vec![PlannedChange::Other { action, kind, name }];
        findings.push(Finding::Handled {
            parent: parent.clone(),
            handler: link.name.clone(),
            changes,
            error: None,
        });
    }
    for link in links.iter().filter(|link| link.is_previewed) {
        for attempt in 1..=MOST_ATTEMPTS {
            let Some(entry) = informer.store.get(&parent.key) else { return findings };
            let changes = Arc::new(ChangeCollector::default());
            let (ObjectId { resource, key }, runner) = (parent.clone(), Arc::downgrade(&controller));
            let run = Run::new(
                runner,
                resource,
                key,
                Cause::Backlog,
                1,
                RunHistory::default(),
                Some(changes.clone()),
            );
            // The check of each cache names an object that does not decode.
            let Ok(result) = run.scope(link.call_alone(informer, entry)).await else { break };
            let error = result.err().filter(|error| error.verdict() != Verdict::Skipped);
            if attempt < MOST_ATTEMPTS
                && error.as_ref().is_some_and(|error| error.verdict() == Verdict::Stale)
            {
                core.await_first_lists().await;
                tokio::time::sleep(Duration::from_millis(20) * attempt).await;
                continue;
            }
            let changes = std::mem::take(&mut *changes.0.lock());
            findings.push(Finding::Handled {
                parent: parent.clone(),
                handler: link.name.clone(),
                changes,
                error,
            });
            break;
        }
    }
    findings
}

#[derive(Default)]
struct ChangeCollector(Mutex<Vec<PlannedChange>>);

impl RunObserver for ChangeCollector {
    fn planned_changes(&self) -> Option<&Mutex<Vec<PlannedChange>>> {
        Some(&self.0)
    }

    /// Notes each write that the handler meant to be real, and that the connection has turned into a dry run.
    fn requested(&self, exchange: &Exchange<'_>) {
        let action = match exchange.verb {
            Verb::Create => Action::Create,
            Verb::Update | Verb::Patch => Action::Update,
            Verb::Delete | Verb::DeleteCollection => Action::Delete,
            _ => return,
        };
        let api = exchange.resource.api();
        let stores_nothing = exchange.is_dry_run()
            || matches!(&*api.group, "authentication.k8s.io" | "authorization.k8s.io")
            || exchange.subresource() == Some("token");
        if !stores_nothing && exchange.code.is_some_and(|code| code < 300) {
            let kind = exchange.subresource().map_or(api.kind.clone(), |name| format!("{}/{name}", api.kind));
            let name = exchange.key.map_or("(several)".to_owned(), ToString::to_string);
            let mut planned = self.0.lock();
            if action == Action::Update && api.group == "apps" && exchange.subresource().is_none() {
                let text = format!(
                    "the handler itself updates {kind} {name}, so the preview cannot tell whether its Pods restart"
                );
                planned.push(PlannedChange::Warning(text));
            }
            planned.push(PlannedChange::Other { action, kind, name });
        }
    }
}
