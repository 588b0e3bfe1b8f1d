//! HTTP/2 connections: how many there are, and what happens when one is full, silent or dismissed.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Config, api::ListParams};
use remuda_generic::{
    prelude::*,
    rest::{ErrorKind, Representation, ResourceType},
};
use remuda_testenv::{TestEnv, User, eventually_within};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    controllers::{builder, config_map, namespace, outsider, start, timeouts, until},
    support::env,
};

/// Carries bytes between its clients and the test's server.
struct Relay {
    config: Config,
    accepted: Arc<AtomicUsize>,
    /// Makes the open connections carry nothing more, while they stay open.
    freeze: Arc<Notify>,
    /// Closes the open connections.
    cut: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    async fn to(mut config: Config) -> Self {
        let server: SocketAddr = config.cluster_url.authority().unwrap().as_str().parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        config.cluster_url = format!("https://{}", listener.local_addr().unwrap()).parse().unwrap();
        let (accepted, freeze) = (Arc::<AtomicUsize>::default(), Arc::<Notify>::default());
        let cut = Arc::<Notify>::default();
        let (count, frozen, closed) = (accepted.clone(), freeze.clone(), cut.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                tokio::spawn(carry(client, server, frozen.clone(), closed.clone()));
            }
        });
        Self { config, accepted, freeze, cut, _task: AbortOnDropHandle::new(task) }
    }

    fn connections(&self) -> usize {
        self.accepted.load(SeqCst)
    }
}

async fn carry(
    mut client: TcpStream,
    server: SocketAddr,
    frozen: Arc<Notify>,
    cut: Arc<Notify>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    tokio::select! {
        biased;
        () = frozen.notified() => std::future::pending().await,
        () = cut.notified() => Ok(()),
        carried = tokio::io::copy_bidirectional(&mut client, &mut server) => carried.map(drop),
    }
}

/// The URIs of the user's requests for ConfigMaps with this verb.
async fn asked(user: &User, verb: &str) -> Vec<String> {
    let all = env().await.requests_by(user).await.unwrap().into_iter();
    all.filter(|one| one.resource == "configmaps" && one.verb == verb).map(|one| one.uri).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_hundred_watches_share_four_connections_and_leave_room_for_a_write() {
    let (ns, user) = (namespace().await, env().await.admin("watcher").await.unwrap());
    let relay = Relay::to(user.config()).await;
    let namespaces = (1..200).map(|number| format!("{ns}-{number}")).chain([ns.clone()]);
    let factory = SharedControllerFactory::builder().defaults(KindOptions::new().namespaces(namespaces));
    let factory = factory.connect(relay.config.clone()).await.unwrap();
    let config_maps = factory.controller::<ConfigMap>();
    let cache = config_maps.cache();
    let _running = start(&factory).await;
    until("every watch", async || asked(&user, "watch").await.len() >= 200).await;

    config_maps.create(&config_map(&ns, "ours", "")).await.unwrap();
    outsider().await.controller::<ConfigMap>().create(&config_map(&ns, "theirs", "")).await.unwrap();
    until("the event", async || cache.get(&ns, "theirs").is_ok_and(|found| found.is_some())).await;
    assert!(relay.connections() <= 4, "{}", relay.connections());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_list_delays_no_other_request() {
    let (ns, relay) = (namespace().await, Relay::to(env().await.config()).await);
    let factory = builder(&ns).connect(relay.config.clone()).await.unwrap();
    let (config_maps, resource) = (factory.controller::<ConfigMap>(), ResourceType::of::<ConfigMap>());
    for name in ["a", "b", "c"] {
        config_maps.create(&config_map(&ns, name, &"x".repeat(900_000))).await.unwrap();
    }
    let first = ListParams::default().limit(2);
    let unread = factory.rest().open_list(&resource, Some(&ns), &first, Representation::Whole).await.unwrap();
    config_maps.get(&ns, "c").await.unwrap();
    assert_eq!(relay.connections(), 1);
    drop(unread);

    let api = kube::Api::<ConfigMap>::namespaced(factory.rest().client().clone(), &ns);
    let second = first.clone().continue_token(&api.list(&first).await.unwrap().metadata.continue_.unwrap());
    factory.rest().list(&resource, Some(&ns), &second).await.unwrap();
    assert_eq!(relay.connections(), 2, "a later page has a connection to itself");
}

#[tokio::test(flavor = "multi_thread")]
async fn later_pages_reuse_their_connection_and_outlive_it() {
    let (ns, relay) = (namespace().await, Relay::to(env().await.config()).await);
    let factory = builder(&ns).connect(relay.config.clone()).await.unwrap();
    let (config_maps, resource) = (factory.controller::<ConfigMap>(), ResourceType::of::<ConfigMap>());
    let text = "x".repeat(200_000);
    for name in ["a", "b"] {
        config_maps.create(&config_map(&ns, name, &text)).await.unwrap();
    }
    let (api, first) = (
        kube::Api::<ConfigMap>::namespaced(factory.rest().client().clone(), &ns),
        ListParams::default().limit(1),
    );
    let second = first.clone().continue_token(&api.list(&first).await.unwrap().metadata.continue_.unwrap());
    let read_second = async || {
        let mut body =
            factory.rest().open_list(&resource, Some(&ns), &second, Representation::Whole).await.unwrap();
        let mut json = Vec::new();
        while let Some(chunk) = body.chunk().await.unwrap() {
            json.extend_from_slice(&chunk);
        }
        let page: kube::core::ObjectList<ConfigMap> = serde_json::from_slice(&json).unwrap();
        assert_eq!(page.items[0].data, config_map(&ns, "b", &text).data);
    };
    read_second().await;
    read_second().await;
    assert_eq!(relay.connections(), 2);

    relay.cut.notify_waiters();
    until("a new connection", async || {
        read_second().await;
        relay.connections() == 3
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_watch_is_left_alone_and_one_on_a_silent_connection_resumes() {
    let (ns, user) = (namespace().await, env().await.admin("watcher").await.unwrap());
    let relay = Relay::to(user.config()).await;
    let bounds = Timeouts { silence: Duration::from_secs(1), ..timeouts() };
    let factory = builder(&ns).timeouts(bounds).connect(relay.config.clone()).await.unwrap();
    let cache = factory.controller::<ConfigMap>().cache();
    let _running = start(&factory).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(asked(&user, "list").await.len(), 1, "each new watch would look for a restore");

    relay.freeze.notify_waiters();
    outsider().await.controller::<ConfigMap>().create(&config_map(&ns, "a", "")).await.unwrap();
    eventually_within(Duration::from_secs(90), "the event", async || cache.get(&ns, "a").unwrap())
        .await
        .unwrap();
    assert_eq!(asked(&user, "list").await.iter().filter(|uri| uri.contains("limit=500")).count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_request_after_one_that_got_no_answer_takes_a_new_connection() {
    let (ns, relay) = (namespace().await, Relay::to(env().await.config()).await);
    let factory = builder(&ns).connect(relay.config.clone()).await.unwrap();
    relay.freeze.notify_waiters();
    let (hasty, key) =
        (factory.rest().clone().with_timeout(Duration::from_secs(1)), Key::namespaced(&ns, "a"));
    let error = hasty.get(&ResourceType::of::<ConfigMap>(), &key).await.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::TimedOut(_)), "{error}");
    factory.controller::<ConfigMap>().create(&config_map(&ns, "a", "")).await.unwrap();
    assert_eq!(relay.connections(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_write_fails_or_is_repeated_when_the_server_dismisses_connections() {
    let env = TestEnv::builder().apiserver_arg("--goaway-chance=0.02").start().await.unwrap();
    let (ns, relay) = (env.namespace().await.unwrap(), Relay::to(env.config()).await);
    let factory = builder(&ns).connect(relay.config.clone()).await.unwrap();
    let config_maps = factory.controller::<ConfigMap>();
    for round in 0..100 {
        let batch: Vec<_> =
            (0..10).map(|number| config_map(&ns, &format!("c{round}-{number}"), "")).collect();
        try_join_all(batch.iter().map(|object| config_maps.create(object))).await.unwrap();
        if relay.connections() > 4 {
            return;
        }
    }
    panic!("only {} connections were needed", relay.connections());
}
