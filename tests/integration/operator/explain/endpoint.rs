//! Paths and formats, failing caches, replicas and clusters.

use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::Role};
use remuda_generic::prelude::*;
use remuda_operator::{Clusters, Operator};
use remuda_testenv::{FaultProxy, Match};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    super::{Arena, GLACIAL, answers},
    fetch, page, says, serve,
};
use crate::{
    controllers::{builder, factory, from_json, until},
    support::env,
    toys::{self, Gadget, Widget, gadget, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_found_as_kubectl_would_find_it_and_no_answer_costs_a_request() {
    let (namespace, _, outsider) = toys::setup().await;
    let proxy = FaultProxy::start(env().await.config()).await.unwrap();
    let factory = toys::factory_on(proxy.config(), &namespace).await;
    factory.controller::<Widget>().on_change("two\nlines\u{1b}[2J", async |_, _| Ok(None));
    factory.controller::<Gadget>().on_change("note", async |_, _| Ok(None));
    factory.controller::<Role>().cache();
    outsider.controller::<Widget>().create(&widget(&namespace, "shop", 1)).await.unwrap();
    outsider.controller::<Gadget>().create(&gadget(&namespace, 1)).await.unwrap();
    let role = json!({"metadata": {"namespace": namespace, "name": "system:a b?"}});
    outsider.controller::<Role>().create(&from_json(role)).await.unwrap();
    let (address, operating) = serve(Operator::new(&factory));
    let shop = page(&namespace, "shop");
    says(address, &shop, &["State:  idle", r"handler two\nlines\u{1b}[2J: ok", "cause: start-up"]).await;
    says(address, &format!("/explain/gadgets/{namespace}"), &["handler note: ok"]).await;
    says(address, &format!("/explain/roles/{namespace}/system%3Aa%20b%3F"), &["exists", "no handler"]).await;

    let about_shop = || proxy.count(Match::method(http::Method::GET).path_contains("/shop"));
    for resource in ["widgets", "Widget", "widget.toys.remuda.test", "widgets.v1.toys.remuda.test"] {
        says(address, &format!("/explain/{resource}/{namespace}/shop"), &["State:  idle"]).await;
    }
    says(address, "/explain/", &["need attention: 0", "gadgets.toys.remuda.test"]).await;
    assert_eq!(about_shop(), 0);
    for (path, part) in [
        (format!("/explain/pods/{namespace}/shop"), "it watches: gadgets.toys.remuda.test, roles".to_owned()),
        ("/explain/widgets".to_owned(), "write /explain/RESOURCE".to_owned()),
        ("/explain/widgets/shop".to_owned(), "write NAMESPACE/NAME".to_owned()),
        ("/explain/gadgets/a/b".to_owned(), "write NAME alone".to_owned()),
        (page(&namespace, "shp"), format!("such as: {namespace}/shop")),
        (page(&namespace, "a%0Ab%2F%FF"), r"a\nb/".to_owned()),
    ] {
        answers(address, &path, 404, &part).await;
    }
    answers(address, "/explain?format=yaml", 400, "text or json").await;

    let mut stream = TcpStream::connect(address).await.unwrap();
    let headers = "Accept: text/html, application/json;q=0.9\r\nX-Forwarded-For: 192.0.2.1";
    stream.write_all(format!("GET {shop} HTTP/1.0\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    let body: Value = serde_json::from_str(body).unwrap();
    assert!(head.contains("content-type: application/json"), "{head}");
    assert_eq!(body["state"], json!({"type": "idle"}));
    assert_eq!(body["runs"][0]["handlers"][0]["outcome"], "succeeded");
    operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_that_may_not_be_listed_is_named_and_its_keys_wait() {
    let open = Arena::new().await;
    let closed = Arena::new().await;
    open.add("a").await;
    let rules = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}]);
    let user = env().await.user("tenant", Some(&open.namespace), from_json(rules)).await.unwrap();
    let namespaces = Namespaces::new();
    namespaces.set([&open.namespace, &closed.namespace]).unwrap();
    let scope = KindOptions::new().namespace_list(&namespaces);
    let factory = builder(&open.namespace).defaults(scope).connect(user.config()).await.unwrap();
    let maps = factory.controller::<ConfigMap>();
    maps.on_change("note", async |_, _| Ok(None));
    let (address, operating) = serve(Operator::new(&factory));

    says(address, &format!("/explain/configmaps/{}/a", open.namespace), &["handler note: ok"]).await;
    maps.enqueue(&closed.namespace, "b");
    let fault = format!("configmaps in namespace {}: cannot list v1 configmaps: 403", closed.namespace);
    let path = format!("/explain/configmaps/{}/b", closed.namespace);
    says(address, "/explain", &[&fault, &format!("stuck: {path}")]).await;
    says(address, &path, &[&fault, "waiting for its namespace"]).await;
    says(address, "/explain/configmaps/default/c", &["not one that this process watches"]).await;
    operating.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn it_answers_before_the_caches_fill() {
    let arena = Arena::new().await;
    let user = env().await.user("nobody", Some(&arena.namespace), Vec::new()).await.unwrap();
    let factory = builder(&arena.namespace).connect(user.config()).await.unwrap();
    factory.controller::<ConfigMap>().on_change("note", async |_, _| Ok(None));
    let (address, operating) = serve(Operator::new(&factory));
    let fault = "cannot list v1 configmaps: 403 Forbidden; no role grants";
    says(address, "/explain", &[fault]).await;
    says(address, &format!("/explain/configmaps/{}/a", arena.namespace), &[fault, "State:  waiting for"])
        .await;
    operating.stop().await.unwrap();
}

async fn replica(arena: &Arena) -> Operator {
    let factory = factory(&arena.namespace).await;
    factory.controller::<ConfigMap>().on_change("note", async |_, _| Ok(None));
    Operator::new(&factory)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_names_the_leader() {
    let arena = Arena::new().await;
    arena.add("a").await;
    let path = format!("/explain/configmaps/{}/a", arena.namespace);
    let (first, leader) = serve(replica(&arena).await.leader_election(arena.election(GLACIAL)));
    says(first, &path, &["handler note: ok"]).await;
    let (second, standby) = serve(replica(&arena).await.leader_election(arena.election(GLACIAL)));
    let holder = arena.holder().await;
    says(second, &path, &[&format!("replica {holder} has it"), "remembers no run"]).await;
    says(second, "/explain", &["runs no handlers", &holder]).await;
    leader.stop().await.unwrap();
    says(second, &path, &["State:  idle", "handler note: ok"]).await;
    standby.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_shard_names_the_other_for_its_keys() {
    let arena = Arena::new().await;
    let (first, one) = serve(replica(&arena).await.sharding(arena.sharding(GLACIAL)));
    let (second, other) = serve(replica(&arena).await.sharding(arena.sharding(GLACIAL)));
    let owner = async |address, number: usize| {
        let path = format!("/explain/configmaps/{}/key-{number}?format=json", arena.namespace);
        let answer: Value = serde_json::from_str(&fetch(address, &path).await.1).unwrap();
        answer["state"]["replica"].as_str().map(str::to_owned)
    };
    let mut named = std::collections::BTreeSet::new();
    until("each key to have one owner, which the other names", async || {
        named.clear();
        for number in 0..48 {
            match (owner(first, number).await, owner(second, number).await) {
                (Some(name), None) | (None, Some(name)) => named.insert(name),
                _ => return false,
            };
        }
        named.len() == 2
    })
    .await;
    let leases = arena.leases.list(&Default::default()).await.unwrap();
    let holders: Vec<_> = leases.into_iter().filter_map(|lease| lease.spec?.holder_identity).collect();
    assert!(named.iter().all(|name| holders.contains(name)), "{named:?} {holders:?}");
    one.stop().await.unwrap();
    other.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_handlers_of_each_cluster_are_explained() {
    let (namespace, factory, outsider) = toys::setup().await;
    let clusters = Clusters::new("fleet", async |cluster| {
        let fails = cluster.name() == "west";
        let parents = cluster.parents::<Widget>()?;
        parents.on_change("copy", async move |_, _| if fails { Err("no".into()) } else { Ok(None) });
        Ok(())
    });
    let clusters = clusters.parents::<Widget>();
    for name in ["east", "west"] {
        clusters.insert(name, env().await.config()).unwrap();
    }
    outsider.controller::<Widget>().create(&widget(&namespace, "shop", 1)).await.unwrap();
    let (address, operating) = serve(Operator::new(&factory).clusters(clusters));
    let path = page(&namespace, "shop");
    says(address, "/explain", &[&format!("failing: {path} (cluster west)"), "need attention: 1"]).await;
    says(address, &path, &["(cluster west)", "handler copy: failed", "(cluster east)", "handler copy: ok"])
        .await;
    operating.stop().await.unwrap();
}
