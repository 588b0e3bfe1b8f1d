//! The specs of Services and NetworkPolicies.

use serde_json::{Value, json};

use super::{
    draw::{Draw, join, only_if},
    pod::selector,
};

/// Cases that run at the same time differ in `lane`, and so in the addresses and node ports that they fix.
/// Those lie at the start of their ranges, from which the server allocates last.
pub fn service(draw: Draw, lane: u64) -> Value {
    let kinds =
        json!([null, "ClusterIP", "NodePort", "NodePort", "LoadBalancer", "LoadBalancer", "ExternalName"]);
    let kind = draw.pick("type", kinds);
    let balanced = kind == "LoadBalancer";
    let on_nodes = balanced || kind == "NodePort";
    let alias = kind == "ExternalName";
    let headless = !on_nodes && !alias && draw.chance("headless", 0.4);
    let first_node_port = 30000 + lane * 10;

    let port = |name: &str, offset: u64| {
        let draw = draw.at(name);
        let number = if name == "http" { draw.pick("port", json!([80, 80, 8080])) } else { json!(53) };
        let node_port = only_if(on_nodes && draw.chance("fixed", 0.25), json!(first_node_port + offset));
        let protocol = if name == "dns-udp" { json!("UDP") } else { draw.maybe("protocol", json!(["TCP"])) };
        let plain = draw.fields(json!({"targetPort": [80, 9090, "http"], "appProtocol": ["http"]}));
        join([json!({"name": name, "port": number, "protocol": protocol, "nodePort": node_port}), plain])
    };
    let mut ports = draw.at("ports").ordered(vec![
        port("http", 0),
        only_if(draw.has("dns-tcp"), port("dns-tcp", 1)),
        only_if(draw.has("dns-udp"), port("dns-udp", 2)),
    ]);
    if ports.get(1).is_none() && draw.has("unnamed port") {
        ports[0]["name"] = Value::Null;
    }

    let affinity = draw.maybe("sessionAffinity", json!(["None", "ClientIP", "ClientIP"]));
    let affinity_configs = json!([{}, {"clientIP": {}}, {"clientIP": {"timeoutSeconds": 60}}]);
    let common = json!({
        "type": kind,
        "ports": only_if(!(headless || alias) || draw.has("has ports"), ports),
        "selector": only_if(draw.chance("selects", 0.7), draw.pick("selector", json!([{"app": "web"}, {"tier": "back"}]))),
        "sessionAffinityConfig": only_if(affinity == "ClientIP", draw.maybe("affinity config", affinity_configs)),
        "sessionAffinity": affinity,
    });
    if alias {
        return join([
            common,
            json!({"externalName": draw.pick("externalName", json!(["a.example.com", "b.example.com"]))}),
        ]);
    }

    let addresses = json!(["", format!("10.0.0.{}", 10 + lane * 2), format!("10.0.0.{}", 11 + lane * 2)]);
    let address = only_if(draw.chance("names its address", 0.2), draw.pick("clusterIP", addresses));
    let external_ips = only_if(!headless && draw.chance("externalIPs", 0.2), json!(["192.0.2.1"]));
    let external = on_nodes || !external_ips.is_null();
    let traffic_policy =
        only_if(external, draw.maybe("externalTrafficPolicy", json!(["Cluster", "Local", "Local"])));
    let fixes_health_check = balanced && traffic_policy == "Local" && draw.chance("healthCheckNodePort", 0.2);
    let addressed = json!({
        "clusterIP": if headless { json!("None") } else { address },
        "externalIPs": external_ips,
        "externalTrafficPolicy": traffic_policy,
        "healthCheckNodePort": only_if(fixes_health_check, json!(first_node_port + 3)),
    });
    let plain = draw.fields(json!({
        "internalTrafficPolicy": ["Cluster", "Local"],
        "ipFamilyPolicy": ["SingleStack", "PreferDualStack"],
        "ipFamilies": [["IPv4"]],
        "trafficDistribution": ["PreferClose"],
    }));
    let balancer = draw.fields(json!({
        "allocateLoadBalancerNodePorts": [true, false],
        "loadBalancerClass": ["example.com/a", "example.com/b"],
        "loadBalancerSourceRanges": [["192.0.2.0/24"]],
    }));
    join([common, addressed, plain, only_if(balanced, balancer)])
}

pub fn network_policy(draw: Draw) -> Value {
    let rules = |direction, peers: &'static str| {
        draw.list(direction, &["first", "second"], |draw, _| {
            json!({peers: draw.list("peers", &["a", "b"], peer), "ports": draw.list("ports", &["a", "b"], policy_port)})
        })
    };
    let types = json!([["Ingress"], ["Egress"], ["Ingress", "Egress"], []]);
    json!({
        "podSelector": selector(draw.at("podSelector")),
        "ingress": rules("ingress", "from"),
        "egress": if draw.chance("no egress", 0.3) { draw.maybe("blank", json!([[]])) } else { rules("egress", "to") },
        "policyTypes": only_if(draw.chance("typed", 0.3), draw.pick("policyTypes", types)),
    })
}

fn peer(draw: Draw, _: &str) -> Value {
    draw.one_of(json!({
        "podSelector": selector(draw),
        "namespaceSelector": selector(draw),
        "ipBlock": {"cidr": "192.0.2.0/24", "except": draw.maybe("except", json!([["192.0.2.0/28"]]))},
    }))
}

fn policy_port(draw: Draw, _: &str) -> Value {
    let range = json!([{"port": 80}, {"port": "http"}, {"port": 80, "endPort": 90}]);
    join([draw.maybe("range", range), draw.fields(json!({"protocol": ["TCP", "UDP"]}))])
}
