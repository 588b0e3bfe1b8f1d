//! Decides which members must go early, because they hold what a valid child needs: a node port, an address, quota, or the
//! place of the default PriorityClass.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use remuda_rest::{__private::is_allocation_failure, Error};
use serde_json::Value;

use super::{
    quota::{self, Limit},
    removal::Member,
};
use crate::{
    ObjectId, json,
    kind::{GroupKind, Kinded, SERVICE},
};

const PRIORITY_CLASS: GroupKind<'static> = ("scheduling.k8s.io", "PriorityClass");

/// Whether the server refused a write for want of something that a delete could free.
pub(crate) fn is_lacking(refusal: &Error) -> bool {
    refusal.status().is_some_and(is_allocation_failure) || quota::is_exceeded(refusal)
}

/// What only one object in a cluster can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Claim {
    NodePort(i64),
    Address(IpAddr),
    DefaultPriority,
}

fn claims(id: &ObjectId, object: &Value) -> HashSet<Claim> {
    let spec = &object["spec"];
    match id.resource.group_kind() {
        SERVICE => {
            let ports = spec["ports"].as_array().into_iter().flatten().map(|port| &port["nodePort"]);
            let ports = ports.chain([&spec["healthCheckNodePort"]]).filter_map(Value::as_i64);
            let addresses = spec["clusterIPs"].as_array().into_iter().flatten().chain([&spec["clusterIP"]]);
            let addresses = addresses.filter_map(|address| address.as_str()?.parse().ok());
            ports.map(Claim::NodePort).chain(addresses.map(Claim::Address)).collect()
        }
        PRIORITY_CLASS if object["globalDefault"] == true => [Claim::DefaultPriority].into(),
        _ => HashSet::new(),
    }
}

/// A child that is to be written, and its own object if it has one. What that holds is not in its way.
#[derive(Clone)]
pub(crate) struct Need {
    pub id: ObjectId,
    pub desired: Value,
    pub own: Option<Value>,
}

/// Shares out what the members that are due to go hold. Nothing is given to two children.
pub(crate) struct Room<'a> {
    leaving: &'a [Member],
    /// The positions in `leaving` of those that go early, in the order in which they were needed.
    going: Vec<usize>,
    admitted: Vec<Need>,
}

impl<'a> Room<'a> {
    pub fn new(leaving: &'a [Member]) -> Self {
        Self { leaving, going: Vec::new(), admitted: Vec::new() }
    }

    pub fn going(&self) -> &[usize] {
        &self.going
    }

    /// Lets go the members that hold the child's claims. Returns the object with which to try whether the rest is valid,
    /// and the addresses that somebody else may have, which such a trial does not check.
    ///
    /// The server allocates before it validates, so what is held is taken out. A port that would be invalid even if it were
    /// free stays in.
    pub fn reserve(&mut self, need: &Need) -> (Value, BTreeSet<IpAddr>) {
        let mut held = need.own.as_ref().map(|own| claims(&need.id, own)).unwrap_or_default();
        let wanted = claims(&need.id, &need.desired);
        let promised: HashSet<_> =
            self.admitted.iter().flat_map(|other| claims(&other.id, &other.desired)).collect();
        for (at, member) in self.leaving.iter().enumerate() {
            let freed = &(&claims(&member.id, &member.live) & &wanted) - &promised;
            if !freed.is_empty() && !self.going.contains(&at) {
                self.going.push(at);
            }
            held.extend(freed);
        }

        let mut object = need.desired.clone();
        let take_out = |map: &mut Value, field: &str| {
            if map[field].as_i64().is_some_and(|port| held.contains(&Claim::NodePort(port))) {
                json::edit(map, &[], |fields| fields.remove(field));
            }
        };
        if held.contains(&Claim::DefaultPriority) {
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
                if seen.insert((
                    port["nodePort"].as_i64(),
                    port["protocol"].as_str().unwrap_or("TCP").to_owned(),
                )) {
                    take_out(port, "nodePort");
                }
            }
        }
        let unheld = wanted.difference(&held).filter_map(|claim| match claim {
            Claim::Address(address) => Some(*address),
            _ => None,
        });
        (object, unheld.collect())
    }

    /// Lets go as few more members as bring the child within every limit. False if all of them would not do.
    pub fn fit(&mut self, need: &Need, limits: &[Limit]) -> bool {
        limits.iter().all(|limit| {
            let is_counted = |id: &ObjectId| id.key.namespace() == need.id.key.namespace();
            let usage = |id: &ObjectId, object: &Value| match is_counted(id) {
                true => quota::usage(&id.resource, object, &limit.name),
                false => 0,
            };
            let own = |need: &Need| need.own.as_ref().map_or(0, |own| usage(&need.id, own));
            let requested = limit.requested.unwrap_or_else(|| usage(&need.id, &need.desired));
            let spent: i128 =
                self.admitted.iter().map(|other| usage(&other.id, &other.desired) - own(other)).sum();
            let share = |at: usize| usage(&self.leaving[at].id, &self.leaving[at].live);
            let mut free =
                limit.free + own(need) - spent + self.going.iter().map(|at| share(*at)).sum::<i128>();
            for at in 0..self.leaving.len() {
                if requested > free.max(0) && share(at) > 0 && !self.going.contains(&at) {
                    self.going.push(at);
                    free += share(at);
                }
            }
            requested <= free.max(0)
        })
    }

    /// Counts what the child takes as taken.
    pub fn admit(&mut self, need: Need) {
        self.admitted.push(need);
    }
}
