//! Decides which undesired live objects must be deleted before a desired one can be written, because they hold
//! something that it needs: a node port, a cluster IP, quota, or the role of default PriorityClass.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use remuda_rest::__private::is_allocation_failure;
use serde_json::Value;

use super::{
    quota::{self, QuotaLimit},
    removal::LiveMember,
};
use crate::{
    Error, ObjectId, json,
    kind::{GroupKind, SERVICE},
};

const PRIORITY_CLASS: GroupKind<'static> = ("scheduling.k8s.io", "PriorityClass");

/// Whether the server refused a write for lack of something that a delete could free.
pub(crate) fn lacks_capacity(error: &Error) -> bool {
    let Error::Request(refusal) = error else { return false };
    refusal.status().is_some_and(is_allocation_failure) || quota::is_exceeded(refusal)
}

/// Something that only one object in a cluster can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Allocation {
    NodePort(i64),
    Address(IpAddr),
    DefaultPriority,
}

fn allocations(id: &ObjectId, object: &Value) -> HashSet<Allocation> {
    let spec = &object["spec"];
    match id.kind() {
        SERVICE => {
            let ports = json::items(&spec["ports"]).iter().map(|port| &port["nodePort"]);
            let ports = ports.chain([&spec["healthCheckNodePort"]]).filter_map(Value::as_i64);
            let addresses = json::items(&spec["clusterIPs"]).iter().chain([&spec["clusterIP"]]);
            let addresses = addresses.filter_map(|address| address.as_str()?.parse().ok());
            ports.map(Allocation::NodePort).chain(addresses.map(Allocation::Address)).collect()
        }
        PRIORITY_CLASS if object["globalDefault"] == true => [Allocation::DefaultPriority].into(),
        _ => HashSet::new(),
    }
}

/// A child that is to be written. `own` is its live object, if any, whose allocations and quota it may reuse.
#[derive(Clone)]
pub(crate) struct PlannedWrite {
    pub id: ObjectId,
    pub desired: Value,
    pub own: Option<Value>,
}

/// Assigns what the undesired members hold to the children that need it. Nothing is given to two children.
pub(crate) struct EarlyDeletes<'a> {
    candidates: &'a [LiveMember],
    /// The indexes in `candidates` of the members to delete early, in the order in which they were needed.
    pub selected: Vec<usize>,
    /// The children whose allocations and quota count as taken.
    pub admitted: Vec<PlannedWrite>,
}

impl<'a> EarlyDeletes<'a> {
    pub fn new(candidates: &'a [LiveMember]) -> Self {
        Self { candidates, selected: Vec::new(), admitted: Vec::new() }
    }

    /// Selects the members that hold the child's allocations. Returns an object for a dry-run create, and the IP
    /// addresses that the caller must check itself, because a dry run does not.
    ///
    /// The server allocates node ports before it validates, so a port that is still taken would hide any other error. The
    /// returned object leaves such ports out. It keeps a port that is invalid anyway, so that the dry run reports it.
    pub fn reserve(&mut self, planned: &PlannedWrite) -> (Value, BTreeSet<IpAddr>) {
        let mut held = planned.own.as_ref().map(|own| allocations(&planned.id, own)).unwrap_or_default();
        let wanted = allocations(&planned.id, &planned.desired);
        let promised: HashSet<_> =
            self.admitted.iter().flat_map(|other| allocations(&other.id, &other.desired)).collect();
        for (at, member) in self.candidates.iter().enumerate() {
            let freed = &(&allocations(&member.id, &member.live) & &wanted) - &promised;
            if !freed.is_empty() && !self.selected.contains(&at) {
                self.selected.push(at);
            }
            held.extend(freed);
        }

        let mut object = planned.desired.clone();
        let take_out = |map: &mut Value, field: &str| {
            if map[field].as_i64().is_some_and(|port| held.contains(&Allocation::NodePort(port))) {
                json::edit(map, &[], |fields| fields.remove(field));
            }
        };
        if held.contains(&Allocation::DefaultPriority) {
            json::edit(&mut object, &[], |fields| fields.remove("globalDefault"));
        }
        if let Some(spec) = object.get_mut("spec") {
            let is_balanced = spec["type"] == "LoadBalancer";
            if is_balanced && spec["externalTrafficPolicy"] == "Local" {
                take_out(spec, "healthCheckNodePort");
            }
            let has_node_ports = is_balanced || spec["type"] == "NodePort";
            let ports = spec.get_mut("ports").and_then(Value::as_array_mut).filter(|_| has_node_ports);
            let mut seen = HashSet::new();
            for port in ports.into_iter().flatten() {
                let protocol = port["protocol"].as_str().unwrap_or("TCP").to_owned();
                if seen.insert((port["nodePort"].as_i64(), protocol)) {
                    take_out(port, "nodePort");
                }
            }
        }
        let unheld = wanted.difference(&held).filter_map(|allocation| match allocation {
            Allocation::Address(address) => Some(*address),
            _ => None,
        });
        (object, unheld.collect())
    }

    /// Selects further members, in order, until the child is within every limit. False if even all of them are not enough.
    pub fn fit(&mut self, planned: &PlannedWrite, limits: &[QuotaLimit]) -> bool {
        limits.iter().all(|limit| {
            let is_counted = |id: &ObjectId| id.key.namespace() == planned.id.key.namespace();
            let usage = |id: &ObjectId, object: &Value| match is_counted(id) {
                true => quota::usage(&id.resource, object, &limit.name),
                false => 0,
            };
            let own = |planned: &PlannedWrite| planned.own.as_ref().map_or(0, |own| usage(&planned.id, own));
            let requested = limit.requested.unwrap_or_else(|| usage(&planned.id, &planned.desired));
            let spent: i128 =
                self.admitted.iter().map(|other| usage(&other.id, &other.desired) - own(other)).sum();
            let share = |at: usize| usage(&self.candidates[at].id, &self.candidates[at].live);
            let mut free =
                limit.free + own(planned) - spent + self.selected.iter().map(|at| share(*at)).sum::<i128>();
            for at in 0..self.candidates.len() {
                if requested > free.max(0) && share(at) > 0 && !self.selected.contains(&at) {
                    self.selected.push(at);
                    free += share(at);
                }
            }
            requested <= free.max(0)
        })
    }
}
