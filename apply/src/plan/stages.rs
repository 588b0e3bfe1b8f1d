//! Assigns each child to a stage, and picks the readiness rule that decides when the next stage may be written.
//!
//! `ObjectSet::then` divides a set into parts, and a chart's hooks divide a part into phases. Within a phase, an object
//! is one stage after the last of its `depends-on` targets, and in no earlier stage than its Namespace or CRD.

use foldhash::HashMap;
use serde_json::Value;

use super::hooks;
use crate::{
    Error, READY_WHEN_ANNOTATION, Readiness, ReadyRule, Result, STAGE_ANNOTATION,
    dependency::Dependency,
    json,
    kind::{CRD, GroupKind, NAMESPACE, POD, PVC, is_built_in, write_rank},
    other_tools::chart_hooks::Phase,
    readiness,
    set::{Child, PassMode, Set, crd_name},
};

/// A child waits for the one at `target`, and is at least `gap` stages after it.
#[derive(Clone, Copy)]
struct Edge {
    target: usize,
    gap: u32,
}

/// The position of each child, by its kind, namespace and name.
type Index<'c> = HashMap<(GroupKind<'c>, Option<&'c str>, &'c str), usize>;

/// Gives each child its stage, and sorts by stage. Within a stage the order stays, except that hooks come last.
pub(crate) fn order(set: &Set<'_>, children: &mut [Child]) -> Result<()> {
    children.sort_by_key(|child| (write_rank(child.kind()), child.entry.phase != Phase::Main));
    hooks::bring_forward_what_hooks_need(children);
    let depths = match children.iter().any(|child| child.entry.dependencies.is_some()) {
        true => depths(children, &edges(set, children)?)?,
        false => vec![0; children.len()],
    };
    let mut sorted: Vec<_> = children.iter_mut().zip(depths).collect();
    sorted.sort_by_key(|(child, _)| child.entry.part_and_phase());
    // How many stages there have been, beyond one for each part.
    let mut extra_stages = 0;
    let mut last_part = None;
    for group in sorted.chunk_by_mut(|(a, _), (b, _)| a.entry.part_and_phase() == b.entry.part_and_phase()) {
        let part = group[0].0.entry.part;
        extra_stages += u32::from(last_part.replace(part) == Some(part));
        for (child, depth) in group.iter_mut() {
            child.stage = part.saturating_add(extra_stages + *depth);
        }
        extra_stages += group.iter().map(|(_, depth)| *depth).max().unwrap_or_default();
    }
    children.sort_by_key(|child| child.stage);
    Ok(())
}

/// What each child waits for within its phase. An earlier phase is waited for anyway.
fn edges(set: &Set<'_>, children: &[Child]) -> Result<Vec<Vec<Edge>>> {
    let names = children.iter().map(|child| (child.kind(), child.id.key.namespace(), child.id.key.name()));
    let index: Index<'_> = names.zip(0..).collect();
    let mut all = Vec::new();
    for child in children {
        let mut edges = Vec::new();
        for dependency in child.entry.dependencies.as_deref().unwrap_or_default() {
            let unknown =
                || Error::UnknownDependency { object: child.id.clone(), target: dependency.text.clone() };
            let target = find(set, &index, child, dependency).ok_or_else(unknown)?;
            if children[target].entry.part_and_phase() > child.entry.part_and_phase() {
                return Err(Error::DependencyCycle(vec![child.id.clone(), children[target].id.clone()]));
            }
            edges.push(Edge { target, gap: 1 });
        }
        let namespace =
            child.id.key.namespace().and_then(|name| index.get(&(NAMESPACE, None, name)).copied());
        let crd = index.get(&(CRD, None, &*crd_name(&child.id.resource))).copied();
        edges.extend(namespace.into_iter().chain(crd).map(|target| Edge { target, gap: 0 }));
        edges.retain(|edge| children[edge.target].entry.part_and_phase() == child.entry.part_and_phase());
        all.push(edges);
    }
    Ok(all)
}

/// Finds a dependency. One with no namespace is cluster-scoped, or else in the namespace of the dependent.
fn find(set: &Set<'_>, index: &Index<'_>, dependent: &Child, dependency: &Dependency) -> Option<usize> {
    let kind = (&*dependency.group, &*dependency.kind);
    let within = |namespace: Option<&str>| index.get(&(kind, namespace, &*dependency.name)).copied();
    let implied = dependent.id.key.namespace().unwrap_or(set.default_namespace());
    match dependency.namespace.as_deref() {
        None => within(None).or_else(|| within(Some(implied))),
        named => within(named),
    }
}

/// The length of the longest path from each child. It does not recurse, since a chain may be of any length.
fn depths(children: &[Child], edges: &[Vec<Edge>]) -> Result<Vec<u32>> {
    let mut depths = vec![None; children.len()];
    let mut is_on_path = vec![false; children.len()];
    for start in 0..children.len() {
        let mut path = vec![(start, edges[start].iter())];
        while let Some((at, unseen)) = path.last_mut() {
            let at = *at;
            is_on_path[at] = true;
            match unseen.find(|edge| depths[edge.target].is_none()).map(|edge| edge.target) {
                Some(next) if is_on_path[next] => {
                    let cycle = path.iter().map(|(at, _)| *at).skip_while(|at| *at != next);
                    return Err(Error::DependencyCycle(cycle.map(|at| children[at].id.clone()).collect()));
                }
                Some(next) => path.push((next, edges[next].iter())),
                None => {
                    let below = edges[at].iter().map(|edge| depths[edge.target].unwrap_or(0) + edge.gap);
                    depths[at] = Some(below.max().unwrap_or(0));
                    is_on_path[at] = false;
                    path.pop();
                }
            }
        }
    }
    Ok(depths.into_iter().map(Option::unwrap_or_default).collect())
}

/// The user's rule for the object, or else that for its kind.
fn rule_for<'a>(set: &Set<'a>, child: &'a Child) -> Option<&'a ReadyRule> {
    child.entry.rule.as_deref().or(set.rules_for(child).ready.as_ref())
}

/// Whether [`readiness`] needs to know if the kind has a status subresource.
pub(crate) fn needs_discovery(set: &Set<'_>, child: &Child, live: &Value) -> bool {
    rule_for(set, child).is_none() && readiness::depends_on_subresource(child.kind(), live)
}

pub(crate) fn readiness(
    set: &Set<'_>,
    child: &Child,
    live: &Value,
    has_status_subresource: bool,
) -> Readiness {
    if let Some(rule) = rule_for(set, child) {
        return rule.evaluate(&child.entry.gvk, live);
    }
    // A hook's Pod runs a task as a Job does, so it is ready only once it has succeeded.
    let is_running_hook = child.kind() == POD
        && child.entry.phase != Phase::Main
        && live["status"]["phase"] != "Succeeded"
        && json::annotation(live, READY_WHEN_ANNOTATION).is_none();
    match Readiness::of_kind(child.kind(), live, has_status_subresource) {
        Readiness::Ready if is_running_hook => Readiness::InProgress("it has not finished".to_owned()),
        readiness => readiness,
    }
}

/// Whether the child is a PVC that may be bound only once a Pod mounts it, and has no readiness rule of the user's.
pub(crate) fn may_await_consumer(set: &Set<'_>, child: &Child, live: &Value) -> bool {
    child.kind() == PVC && rule_for(set, child).is_none() && readiness::may_await_consumer(live)
}

/// Whether a child that lacks only its stage annotation can stay unwritten.
///
/// The annotation orders deletes, which matters only if they take time. A needless write would wake every watcher.
pub(crate) fn annotation_can_wait(set: &Set<'_>, child: &Child, children: &[Child], live: &Value) -> bool {
    child.stage > 0
        && json::annotation(live, STAGE_ANNOTATION).is_none()
        && !set.options.ordered_deletion
        && set.mode != PassMode::Teardown
        && json::is_empty(&live["metadata"]["finalizers"])
        && children.iter().all(|other| is_built_in(other.kind().0) && other.kind() != PVC)
}
