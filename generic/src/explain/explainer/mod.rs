//! Puts explanations together from a factory's controllers, caches and journal. It makes no request, and waits for no run.

mod children;
mod concerns;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use kube::core::ApiResource;
use remuda_rest::{Key, ResourceType};

use super::key_state::{KeyNow, troubled_keys};
use crate::{
    Kind, SharedControllerFactory,
    cache::Entry,
    controller::SharedController,
    explain::{
        Attention, Awaited, CacheFault, Concern, ExplainError, Explanation, Failure, Finalizer, Journal,
        Listed, Overview, Presence, Replica, RunRecord, State, Urgency,
    },
    factory::Core,
    support::resource_label,
};

const MOST_OF_EACH_URGENCY: usize = 50;
const MOST_CACHES: usize = 50;
const MOST_FINALIZERS: usize = 50;
const MOST_OTHER_CHAINS: usize = 50;
const MOST_SUGGESTED: usize = 10;

/// Says why a factory's keys are stuck, or keep running. `/explain` serves the same; see [the data](crate::explain).
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// # use remuda_generic::{Key, SharedControllerFactory, explain::State};
/// # fn check(factory: &SharedControllerFactory) -> Result<(), Box<dyn std::error::Error>> {
/// let explainer = factory.explainer(); // before the factory runs
/// let web = explainer.explain::<Deployment>(&Key::namespaced("default", "web"))?;
/// assert_eq!(web.state, State::Idle, "{:?}", web.concerns);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Explainer {
    core: Arc<Core>,
    journal: Arc<Journal>,
}

/// Makes the explanations of `home` cover the factory of another cluster too, from the same journal.
pub(crate) fn explain_cluster_too(home: &Core, name: &str, cluster: &Arc<Core>) {
    let Some(journal) = Journal::of(&home.context) else { return };
    cluster.context.observer.get_or_init(|| journal.clone());
    let mut clusters = journal.clusters.lock();
    clusters.retain(|(_, known)| known.strong_count() > 0);
    clusters.push((name.to_owned(), Arc::downgrade(cluster)));
}

/// Tells explanations which other replicas are working: each one's identity, and whether it owns a key. `others` is called
/// only if the factory keeps a journal.
pub fn note_replicas<Has>(factory: &SharedControllerFactory, others: impl FnOnce() -> Vec<(String, Has)>)
where
    Has: Fn(&Key) -> bool + Send + Sync + 'static,
{
    if let Some(journal) = Journal::of(&factory.core.context) {
        let replica = |(identity, has): (String, Has)| Replica { identity, has: Box::new(has) };
        let replicas = others().into_iter().map(replica).collect();
        *journal.replicas.lock() = Arc::new(replicas);
    }
}

/// A controller, with the factory that runs it.
struct ExplainedController {
    controller: Arc<SharedController>,
    core: Arc<Core>,
    cluster: Option<String>,
}

impl SharedControllerFactory {
    /// From the first call on, the factory keeps its keys' last runs, in at most
    /// [`MEMORY_BOUND`](crate::explain::MEMORY_BOUND) bytes. An operator that listens calls it.
    pub fn explainer(&self) -> Explainer {
        self.core.context.observer.get_or_init(|| Arc::<Journal>::default());
        Explainer { journal: Journal::of(&self.core.context).unwrap_or_default(), core: self.core.clone() }
    }
}

impl Explainer {
    /// Explains a key of `K`.
    pub fn explain<K: Kind>(&self, key: &Key) -> Result<Explanation, ExplainError> {
        self.explain_resource(&resource_label(&ResourceType::of::<K>()), key)
    }

    /// Explains a key of a kind that is named as for kubectl: by its plural or its kind in any case, and then by
    /// `.GROUP` or `.VERSION.GROUP` unless it is unique without.
    pub fn explain_resource(&self, resource: &str, key: &Key) -> Result<Explanation, ExplainError> {
        let all = self.chains();
        let label = resolve(resource, &all)?;
        let mut chains: Vec<_> = all.iter().filter(|chain| chain.label() == label).collect();
        let is_namespaced = chains.iter().any(|chain| chain.controller.informer.resource.is_namespaced());
        if is_namespaced != key.namespace().is_some() {
            return Err(ExplainError::Scope { resource: label, is_namespaced });
        }
        if chains.iter().any(|chain| chain.controller.has_handlers()) {
            chains.retain(|chain| chain.controller.has_handlers());
        }
        let explained = chains.iter().map(|chain| (*chain, self.describe(chain, key, &all)));
        let mut explained: Vec<_> = explained.filter(|(chain, one)| is_known(chain, one)).collect();
        explained.sort_by_key(|(_, one)| one.concerns.is_empty());
        let omitted = explained.len().saturating_sub(MOST_OTHER_CHAINS + 1);
        let mut explained = explained
            .into_iter()
            .take(MOST_OTHER_CHAINS + 1)
            .map(|(chain, one)| Explanation { children: children::of(chain, key, &one.runs), ..one });
        let Some(first) = explained.next() else { return Err(unknown_key(label, key, &chains)) };
        Ok(Explanation {
            others: Listed { items: explained.collect(), omitted },
            caches: faults(&all),
            ..first
        })
    }

    /// What needs attention.
    pub fn overview(&self) -> Overview {
        let chains = self.chains();
        let is_working = self.core.context.working.is_open() && !self.core.context.draining.is_cancelled();
        let mut suspects: BTreeMap<(usize, Key), Urgency> = BTreeMap::new();
        for (at, ExplainedController { controller, .. }) in chains.iter().enumerate() {
            if is_working && controller.has_handlers() {
                for (key, urgency) in
                    [troubled_keys(controller), self.journal.troubled(controller.number)].concat()
                {
                    let known = suspects.entry((at, key)).or_insert(urgency);
                    *known = urgency.min(*known);
                }
            }
        }
        let mut keys = Listed::<Attention>::default();
        let mut listed: BTreeMap<Urgency, usize> = BTreeMap::new();
        for ((at, key), suspected) in suspects {
            let listed = listed.entry(suspected).or_default();
            if *listed == MOST_OF_EACH_URGENCY {
                keys.omitted += 1;
                continue;
            }
            let Explanation { resource, cluster, concerns, .. } = self.describe(&chains[at], &key, &chains);
            if let Some(urgency) = concerns.first().map(Concern::urgency) {
                *listed += 1;
                keys.items.push(Attention { urgency, resource, key, cluster, concerns });
            }
        }
        keys.items.sort_by_key(|key| key.urgency);
        let replicas = self.journal.replicas.lock().iter().map(|replica| replica.identity.clone()).collect();
        Overview { is_working, replicas, caches: faults(&chains), keys, resources: labels(chains.iter()) }
    }

    /// The bytes that the history takes now.
    pub fn memory(&self) -> usize {
        self.journal.bytes()
    }

    /// The controllers whose kinds are watched: first the factory's own, then those of its other clusters.
    fn chains(&self) -> Vec<ExplainedController> {
        let mut members = self.journal.clusters.lock().clone();
        // The explainer of one of those clusters covers only that cluster.
        if members.iter().any(|(_, core)| core.as_ptr() == Arc::as_ptr(&self.core)) {
            members.clear();
        }
        let members = members.into_iter().filter_map(|(name, core)| Some((Some(name), core.upgrade()?)));
        let members = members.filter(|(_, core)| !core.context.caches.is_cancelled());
        let mut chains = Vec::new();
        for (cluster, core) in [(None, self.core.clone())].into_iter().chain(members) {
            let controllers = core.kinds.controllers().into_iter().chain(core.context.unowned());
            for controller in controllers.filter(|controller| controller.informer.is_wanted()) {
                chains.push(ExplainedController { controller, core: core.clone(), cluster: cluster.clone() });
            }
        }
        chains
    }

    /// An explanation without the parts that need a search: the children, the caches and the kind's other controllers.
    fn describe(&self, chain: &ExplainedController, key: &Key, all: &[ExplainedController]) -> Explanation {
        let controller = &chain.controller;
        let now = KeyNow::of(controller, key);
        let past = self.journal.past(controller.number, key);
        let entry = controller.informer.store.get(key);
        let (object, finalizers) =
            entry.map_or((Presence::Absent, Listed::default()), |entry| deletion_state(&entry, chain, all));
        let is_ours = !matches!(now.state, State::Elsewhere { .. } | State::OutOfScope);
        let concerns = if is_ours { concerns::of(&now, &past, object, &finalizers) } else { Vec::new() };
        let has_unready = concerns.iter().any(|concern| matches!(concern, Concern::Unready { .. }));
        let awaited = has_unready.then_some(Awaited::Children);
        let is_held = matches!(object, Presence::Deleting { .. }) && !finalizers.is_empty();
        let state = match (now.state, awaited.or(is_held.then_some(Awaited::Finalizers))) {
            (State::Idle, Some(awaited)) => State::Waiting { awaited, until: None },
            (State::Waiting { awaited: Awaited::Timer, until }, Some(awaited)) => {
                State::Waiting { awaited, until }
            }
            (state, _) => state,
        };
        // A run that ended between reading the state and reading the journal is in both, and must be shown once.
        let running =
            now.running.filter(|run| past.runs.first().is_none_or(|last| last.started != run.started));
        Explanation {
            resource: controller.informer.resource.clone(),
            key: key.clone(),
            cluster: chain.cluster.clone(),
            state,
            concerns,
            object,
            finalizers,
            children: Listed::default(),
            runs: running.into_iter().chain(past.runs.iter().map(|run| RunRecord::clone(run))).collect(),
            caches: Listed::default(),
            others: Listed::default(),
        }
    }
}

impl ExplainedController {
    fn label(&self) -> String {
        resource_label(&self.controller.informer.resource)
    }
}

/// Each kind once, as `deployments.apps`.
fn labels<'a>(chains: impl Iterator<Item = &'a ExplainedController>) -> Vec<String> {
    chains.map(ExplainedController::label).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The label of the one kind that `asked` names. As for kubectl, a core kind goes before one of a group.
fn resolve(asked: &str, chains: &[ExplainedController]) -> Result<String, ExplainError> {
    let lower = asked.to_ascii_lowercase();
    let mut candidates =
        labels(chains.iter().filter(|chain| is_name_of(&lower, chain.controller.informer.resource.api())));
    match candidates.iter().position(|label| !label.contains('.')) {
        Some(core) => Ok(candidates.swap_remove(core)),
        None if candidates.len() > 1 => {
            Err(ExplainError::AmbiguousResource { asked: asked.to_owned(), candidates })
        }
        None => candidates.pop().ok_or_else(|| ExplainError::UnknownResource {
            asked: asked.to_owned(),
            known: labels(chains.iter()),
        }),
    }
}

fn is_name_of(asked: &str, api: &ApiResource) -> bool {
    let (name, qualifier) = asked.split_once('.').unwrap_or((asked, ""));
    let (version, group) = qualifier.split_once('.').unwrap_or((qualifier, ""));
    (name == api.plural || name.eq_ignore_ascii_case(&api.kind))
        && (qualifier.is_empty() || qualifier == api.group || version == api.version && group == api.group)
}

/// Whether there is more to say than that a filled cache lacks the key.
fn is_known(chain: &ExplainedController, explained: &Explanation) -> bool {
    explained.object != Presence::Absent
        || !explained.runs.is_empty()
        || !matches!(explained.state, State::Idle | State::NoHandler)
        || explained.state == State::NoHandler && !chain.controller.informer.store.is_filled()
}

fn unknown_key(resource: String, key: &Key, chains: &[&ExplainedController]) -> ExplainError {
    let cached = chains.first().map(|chain| chain.controller.informer.store.all()).unwrap_or_default();
    let mut near: Vec<_> = cached.iter().map(|entry| entry.key()).collect();
    near.sort_by_key(|other| (other.name() != key.name(), other.namespace() != key.namespace()));
    let some = near.iter().take(MOST_SUGGESTED).map(ToString::to_string).collect();
    ExplainError::UnknownKey { resource, key: key.clone(), cached: cached.len(), some }
}

/// Whether the object is being deleted, and its finalizers. Any chain of its kind in its cluster may own one.
fn deletion_state(
    entry: &Entry,
    chain: &ExplainedController,
    all: &[ExplainedController],
) -> (Presence, Listed<Finalizer>) {
    let metadata = entry.bare_metadata().unwrap_or_default();
    let label = chain.label();
    let home = &chain.controller.informer.context;
    let same_kind = all.iter().filter(|other| Arc::ptr_eq(&other.controller.informer.context, home));
    let same_kind: Vec<_> = same_kind.filter(|other| other.label() == label).collect();
    let finalizers = metadata.finalizers.into_iter().flatten().map(|name| Finalizer {
        handler: same_kind.iter().find_map(|other| Some(other.controller.owner_of(&name)?.to_string())),
        name,
    });
    let presence = match entry.is_deleting() {
        true => Presence::Deleting { since: metadata.deletion_timestamp.map(|time| time.0) },
        false => Presence::Present,
    };
    (presence, Listed::first(MOST_FINALIZERS, finalizers))
}

fn faults(chains: &[ExplainedController]) -> Listed<CacheFault> {
    let mut faults = Listed::default();
    for ExplainedController { controller, cluster, .. } in chains {
        let informer = &controller.informer;
        if controller.secondary.is_some() || !informer.counts_for_readiness() {
            continue;
        }
        let fault = |namespace: Option<&str>, failure| CacheFault {
            resource: informer.resource.clone(),
            namespace: namespace.map(str::to_owned),
            cluster: cluster.clone(),
            failure,
        };
        let problems = informer.health.borrow().clone();
        for (partition, problem) in &problems {
            faults.add(MOST_CACHES, || fault(partition.namespace(), Failure::of_request(problem)));
        }
        if let Some(problem) = informer.readiness().err().filter(|_| problems.is_empty()) {
            faults.add(MOST_CACHES, || fault(None, Failure::of_cache(&problem)));
        }
    }
    faults
}

impl fmt::Debug for Explainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Explainer").field("memory", &self.memory()).finish_non_exhaustive()
    }
}
