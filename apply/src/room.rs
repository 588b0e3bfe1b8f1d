//! What stands in a valid object's way only because another object holds it: a node port, an address, or quota. No I/O.

use std::collections::{BTreeSet, HashSet};

use remuda_rest::{Error, ResourceType};
use serde_json::Value;

use crate::{
    json,
    kind::{Kinded, SERVICE},
    merge::quantity,
};

/// One object, in the billionths in which quantities are counted.
const ONE: i128 = 1_000_000_000;

/// Whether the server refused a write for want of something that a delete could free.
pub(crate) fn is_lacking(refusal: &Error) -> bool {
    let is_taken = |text: &str| text.contains("is already allocated") || text.ends_with("range is full");
    refusal.status().is_some_and(|status| is_taken(&status.message)) || !shortfalls(refusal).is_empty()
}

/// Takes out of a Service the node ports that `holders` have, and tells which holders have one, or its address.
///
/// The server allocates ports before it validates, so only the rest of the Service can be tried. A port that would be
/// invalid even if it were free is left in.
pub(crate) fn yield_claims(
    resource: &ResourceType,
    object: &mut Value,
    holders: &[&Value],
) -> BTreeSet<usize> {
    let mut needed = BTreeSet::new();
    let Some(spec) = object.get_mut("spec").filter(|_| resource.group_kind() == SERVICE) else {
        return needed;
    };
    for address in addresses(spec) {
        needed.extend(holders.iter().position(|holder| addresses(&holder["spec"]).contains(&address)));
    }
    let mut yield_port = |map: &mut Value, field: &str| {
        let holder = holders.iter().position(|holder| node_ports(holder).any(|port| *port == map[field]));
        if holder.is_some() {
            json::edit(map, &[], |fields| fields.remove(field));
        }
        needed.extend(holder);
    };
    let is_balanced = spec["type"] == "LoadBalancer";
    if is_balanced && spec["externalTrafficPolicy"] == "Local" {
        yield_port(spec, "healthCheckNodePort");
    }
    if is_balanced || spec["type"] == "NodePort" {
        let mut seen = HashSet::new();
        for port in spec.get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten() {
            if seen.insert((port["nodePort"].as_i64(), port["protocol"].as_str().unwrap_or("TCP").to_owned()))
            {
                yield_port(port, "nodePort");
            }
        }
    }
    needed
}

/// The cluster IPs that a Service's spec names.
pub(crate) fn addresses(spec: &Value) -> BTreeSet<std::net::IpAddr> {
    let all = spec["clusterIPs"].as_array().into_iter().flatten().chain([&spec["clusterIP"]]);
    all.filter_map(|address| address.as_str()?.parse().ok()).collect()
}

fn node_ports(service: &Value) -> impl Iterator<Item = &Value> {
    let ports = service["spec"]["ports"].as_array().into_iter().flatten().map(|port| &port["nodePort"]);
    ports.chain([&service["spec"]["healthCheckNodePort"]]).filter(|port| port.is_number())
}

/// Adds to `going` as few of the first `holders` as make up for the quota that `refusal` says is lacking in `namespace`.
///
/// False if it is no refusal by a quota, or if all of them would not do. Quota is the last thing that the server checks, so
/// an object that it refuses is otherwise valid.
pub(crate) fn free_quota(
    resource: &ResourceType,
    namespace: &str,
    refusal: &Error,
    holders: &[&Value],
    going: &mut BTreeSet<usize>,
) -> bool {
    let shortfalls = shortfalls(refusal);
    let covers = |(name, lacking): &(&str, i128)| {
        let share = |at: usize| match json::meta(holders[at], "namespace") == namespace {
            true => usage(resource, holders[at], name),
            false => 0,
        };
        let mut freed: i128 = going.iter().map(|at| share(*at)).sum();
        for at in 0..holders.len() {
            if freed < *lacking && share(at) > 0 && going.insert(at) {
                freed += share(at);
            }
        }
        freed >= *lacking
    };
    !shortfalls.is_empty() && shortfalls.iter().all(covers)
}

/// Reads `exceeded quota: q, requested: pods=1,cpu=2, used: pods=3,cpu=4, limited: pods=3,cpu=5`.
fn shortfalls(refusal: &Error) -> Vec<(&str, i128)> {
    fn amounts(list: &str) -> impl Iterator<Item = Option<(&str, i128)>> {
        list.split(',').map(|pair| {
            let (name, amount) = pair.split_once('=')?;
            Some((name, quantity::nanos(amount)?))
        })
    }
    let read = || {
        let status = refusal.status().filter(|_| refusal.is_forbidden())?;
        let (_, rest) = status.message.split_once("exceeded quota: ")?.1.split_once(", requested: ")?;
        let (requested, rest) = rest.split_once(", used: ")?;
        let (used, limited) = rest.split_once(", limited: ")?;
        let limited = limited.split(';').next()?;
        let rows = amounts(requested).zip(amounts(used)).zip(amounts(limited));
        rows.map(|((requested, used), limited)| Some((requested?.0, requested?.1 + used?.1 - limited?.1)))
            .collect()
    };
    let rows: Option<Vec<_>> = read();
    rows.unwrap_or_default()
}

/// How much of the quota's resource `name` the object takes, at least.
fn usage(resource: &ResourceType, object: &Value, name: &str) -> i128 {
    let api = resource.api();
    let spec = &object["spec"];
    let counted = name.strip_prefix("count/").unwrap_or(name);
    let (class, of_class) = name.split_once(".storageclass.storage.k8s.io/").unwrap_or(("", name));
    let in_class = class.is_empty() || spec["storageClassName"] == class;
    match (resource.group_kind(), of_class) {
        (("", "Pod"), _) if matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => {
            ONE * i128::from(name == "count/pods")
        }
        _ if counted.split_once('.').unwrap_or((counted, "")) == (&api.plural, &api.group) => ONE,
        (SERVICE, "services.loadbalancers") => ONE * i128::from(spec["type"] == "LoadBalancer"),
        (SERVICE, "services.nodeports") => {
            let ports = spec["ports"].as_array().into_iter().flatten();
            ports.filter(|port| port["nodePort"].is_number()).map(|_| ONE).sum()
        }
        (("", "PersistentVolumeClaim"), "persistentvolumeclaims") if in_class => ONE,
        (("", "PersistentVolumeClaim"), "requests.storage") if in_class => {
            quantity::amount(&spec["resources"]["requests"]["storage"]).unwrap_or(0)
        }
        (("", "Pod"), _) => {
            let (side, name) = match name.split_once('.') {
                Some((side @ ("requests" | "limits"), name)) => (side, name),
                _ => ("requests", name),
            };
            let containers = spec["containers"].as_array().into_iter().flatten();
            containers.filter_map(|container| quantity::amount(&container["resources"][side][name])).sum()
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Service};
    use kube::core::Status;
    use remuda_rest::ErrorKind;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_as_many_holders_go_as_free_what_is_lacking() {
        let claim = |namespace: &str, size: &str| json!({"metadata": {"namespace": namespace}, "spec": {"resources": {"requests": {"storage": size}}}});
        let holders = [claim("other", "9Gi"), claim("a", "1Gi"), claim("a", "2Gi"), claim("a", "4Gi")];
        let going = |requested: &str| {
            let text = format!(
                "forbidden: exceeded quota: q, requested: requests.storage={requested}, \
                 used: requests.storage=9Gi, limited: requests.storage=10Gi"
            );
            let refusal = Error::new(
                "",
                ErrorKind::Refused(Status::failure(&text, "Forbidden").with_code(403).boxed()),
            );
            let mut going = BTreeSet::new();
            let resource = ResourceType::of::<PersistentVolumeClaim>();
            free_quota(&resource, "a", &refusal, &holders.each_ref(), &mut going)
                .then_some(Vec::from_iter(going))
        };
        assert_eq!([going("2Gi"), going("2049Mi"), going("9Gi")], [Some(vec![1]), Some(vec![1, 2]), None]);
    }

    #[test]
    fn a_port_that_is_invalid_anyway_is_left_for_the_server_to_refuse() {
        let service = |kind: &str, ports: &[Value]| json!({"spec": {"type": kind, "ports": ports}});
        let (held, free) = (json!({"nodePort": 30001}), json!({}));
        let holder = service("NodePort", std::slice::from_ref(&held));
        for (kind, left) in [("NodePort", [free, held.clone()]), ("ClusterIP", [held.clone(), held.clone()])]
        {
            let mut object = service(kind, &[held.clone(), held.clone()]);
            yield_claims(&ResourceType::of::<Service>(), &mut object, &[&holder]);
            assert_eq!(object, service(kind, &left));
        }
    }
}
