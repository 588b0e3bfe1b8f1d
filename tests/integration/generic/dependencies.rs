use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use remuda_generic::{CacheOf, prelude::*};
use serde_json::json;
use tokio::sync::Semaphore;

use super::start_filled;
use crate::{
    controllers::{Journal, builder, config_map, from_json, merge, start, value_of},
    logs::Logs,
    support::env,
    toys::{self, Widget, resize, setup, widget},
};

/// One worker takes keys in order, so when a marker has run, all that was queued before it has.
struct Scene {
    ns: String,
    factory: SharedControllerFactory,
    runs: Journal<String>,
}

impl Scene {
    async fn new() -> Self {
        let ns = toys::namespace().await;
        let factory = builder(&ns)
            .kind::<Widget>(KindOptions::new().workers(1))
            .connect(env().await.config())
            .await
            .unwrap();
        Self { ns, factory, runs: Journal::new() }
    }

    fn handle<Fut>(
        &self,
        read: impl FnOnce(CacheOf<ConfigMap>, Key, u8) -> Fut + Clone + Send + Sync + 'static,
    ) where
        Fut: Future<Output = Result<(), HandlerError>> + Send,
    {
        let (cache, runs) = (self.factory.controller::<ConfigMap>().cache(), self.runs.clone());
        self.factory.controller::<Widget>().on_change("read", async move |key, widget| {
            if !key.name().starts_with("marker") {
                read(cache, key.clone(), widget.map_or(1, |widget| widget.spec.size)).await?;
            }
            runs.push(key.name().to_owned());
            Ok(None)
        });
    }

    async fn add(&self, names: &[&str]) {
        for name in names {
            self.factory.controller::<Widget>().create(&widget(&self.ns, name, 1)).await.unwrap();
        }
        self.ran().await;
    }

    /// Writes a ConfigMap with a label, and tells which keys that ran.
    async fn set(&self, name: &str, value: &str) -> Vec<String> {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"value": value}}, "data": {"value": value}});
        self.factory
            .controller::<ConfigMap>()
            .patch(&self.ns, name, &Patch::Apply(object), &PatchParams::apply("test"))
            .await
            .unwrap();
        self.ran().await
    }

    async fn ran(&self) -> Vec<String> {
        self.factory.controller::<Widget>().enqueue(&self.ns, "marker");
        self.runs.has("marker").await;
        let mut ran: Vec<_> = self.runs.take().into_iter().filter(|name| name != "marker").collect();
        ran.sort();
        ran
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_runs_when_an_answer_that_it_read_would_change() {
    let scene = Scene::new().await;
    let by_value = |config_map: &ConfigMap| Ok(vec![value_of(config_map)]);
    scene.factory.controller::<ConfigMap>().cache().add_indexer("value", by_value).unwrap();
    scene.handle(async |cache, key, _| {
        let namespace = key.namespace().unwrap();
        match key.name() {
            "get" => drop(cache.get(namespace, "a")?),
            "list" => drop(cache.list(Some(namespace), &"value=red".parse()?)?),
            "index" => drop(cache.get_by_index("value", "blue")?),
            _ => drop(run::untracked(|| cache.list(None, &Selector::everything()))?),
        }
        Ok(())
    });
    let _running = start(&scene.factory).await;
    scene.add(&["get", "list", "index", "untracked"]).await;

    assert!(scene.set("b", "green").await.is_empty());
    assert_eq!(scene.set("a", "green").await, ["get"], "a miss is an answer too");
    assert_eq!(scene.set("b", "red").await, ["list"]);
    assert_eq!(scene.set("b", "blue").await, ["index", "list"]);
    scene.factory.controller::<ConfigMap>().delete(&scene.ns, "b", &DeleteParams::default()).await.unwrap();
    assert_eq!(scene.ran().await, ["index"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_run_replaces_the_subscriptions_and_a_deleted_key_frees_them() {
    let scene = Scene::new().await;
    scene.handle(async |cache, key, size| {
        Ok(cache.get(key.namespace().unwrap(), &format!("c{size}")).map(drop)?)
    });
    let _running = start(&scene.factory).await;
    scene.add(&["a"]).await;
    assert_eq!(scene.set("c1", "x").await, ["a"]);
    resize(&scene.factory, &scene.ns, "a", 2).await;
    scene.ran().await;
    assert_eq!([scene.set("c1", "y").await.len(), scene.set("c2", "y").await.len()], [0, 1]);
    scene.factory.controller::<Widget>().delete(&scene.ns, "a", &DeleteParams::default()).await.unwrap();
    scene.ran().await;
    assert_eq!([scene.set("c1", "z").await.len(), scene.set("c2", "z").await.len()], [0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spawned_task_is_tracked_only_when_carried() {
    let scene = Scene::new().await;
    scene.handle(async |cache, key, _| {
        let carried = key.name() == "carried";
        let read = async move { cache.get(key.namespace().unwrap(), "a").map(drop) };
        Ok(if carried { tokio::spawn(run::carry(read)) } else { tokio::spawn(read) }.await??)
    });
    let _running = start(&scene.factory).await;
    scene.add(&["carried", "plain"]).await;
    assert_eq!(scene.set("a", "x").await, ["carried"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_between_the_read_and_the_end_of_the_run_is_not_missed() {
    let (ns, factory, _) = setup().await;
    let (config_maps, gate, reads) =
        (factory.controller::<ConfigMap>(), Arc::new(Semaphore::new(0)), Journal::new());
    let (cache, waiting, journal) = (config_maps.cache(), gate.clone(), reads.clone());
    factory.controller::<Widget>().on_change("read", async move |key, _| {
        journal.push(cache.get(key.namespace().unwrap(), "a")?.is_some());
        drop(waiting.acquire().await?);
        Ok(None)
    });
    let _running = start(&factory).await;
    factory.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    reads.has(false).await;
    config_maps.create(&config_map(&ns, "a", "")).await.unwrap();
    gate.add_permits(1);
    assert_eq!(reads.has(true).await, [false, true]);
}

/// On two threads, the cache may fill between the handler's asking for it and its read.
#[tokio::test(flavor = "current_thread")]
async fn a_cache_first_used_in_a_handler_wakes_it_once_filled() {
    let (ns, factory, _) = setup().await;
    let (config_maps, reads) = (factory.controller::<ConfigMap>(), Journal::new());
    let journal = reads.clone();
    factory.controller::<Widget>().on_change("read", async move |_, _| {
        journal.push((
            config_maps.cache().list(None, &Selector::everything()).is_ok(),
            run::cause().unwrap().to_string(),
        ));
        Ok(None)
    });
    let _running = start(&factory).await;
    factory.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    let expected = [(false, format!("Widget {ns}/a created")), (true, "ConfigMap cache filled".to_owned())];
    assert_eq!(reads.until(|all| all.len() == 2).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn among_500_keys_one_secret_runs_one_key_and_its_span_says_why() {
    let (scene, outsider) = (Scene::new().await, crate::controllers::outsider().await);
    let (ns, secrets) = (&scene.ns, outsider.controller::<Secret>());
    let create = async |number: u32| {
        secrets
            .create(&from_json(json!({"metadata": {"namespace": ns, "name": format!("k{number}")}})))
            .await?;
        outsider.controller::<Widget>().create(&widget(ns, &format!("k{number}"), 1)).await.map(drop)
    };
    futures::stream::iter(0..500).map(create).buffer_unordered(8).try_collect::<()>().await.unwrap();
    let cache = scene.factory.controller::<Secret>().cache();
    scene.handle(async move |_, key, _| {
        tracing::info!("reading");
        Ok(cache.get(key.namespace().unwrap(), key.name()).map(drop)?)
    });
    let _running = start_filled(&scene.factory).await;
    scene.runs.until(|all| all.len() == 500).await;
    scene.runs.take();

    let logs = Logs::capture();
    secrets
        .patch(ns, "k123", &merge(json!({"stringData": {"a": "b"}})), &PatchParams::default())
        .await
        .unwrap();
    scene.runs.has("k123").await;
    assert_eq!(scene.ran().await, ["k123"]);
    let span = format!(
        r#"run{{kind="Widget" key={ns}/k123 handler="read" attempt=1 cause=Secret {ns}/k123 changed}}"#
    );
    assert_eq!(logs.lines(&[&span, "reading"]).len(), 1, "{:?}", logs.lines(&["reading"]));
}
