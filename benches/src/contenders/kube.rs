//! The kube-runtime contender.
//!
//! With `plain` as its first argument, it applies every child and the status on each run. With `stripped` it drops
//! managedFields, caches the children too, and applies only what differs.

use std::{future::ready, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::{Stream, StreamExt, future::try_join_all, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    core::PartialObjectMeta,
};
use kube_runtime::{
    Controller, WatchStreamExt,
    controller::{Action, Config},
    reflector::{self, ObjectRef, Store},
    watcher,
};
use remuda_benches::{
    protocol::{Burden, Digest, Job, RESYNC, Tally, WORKERS, Workload, answer, config, config_from},
    widget::Widget,
};
use serde::de::DeserializeOwned;
use serde_json::json;

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let (variant, job) = args.split_first().context("give a variant and a job")?;
    let strip = match variant.as_str() {
        "plain" => false,
        "stripped" => true,
        _ => bail!("the variant is `plain` or `stripped`"),
    };
    let client = Client::try_from(config().await?)?;
    match Job::parse(job)? {
        Job::CacheDeployments => cache::<Deployment>(client, strip).await,
        Job::CachePods => cache::<Pod>(client, strip).await,
        Job::CacheWidgets => cache::<Widget>(client, strip).await,
        Job::Operator(namespace, tally) => operator(client, &namespace, strip, tally).await,
        Job::Latency(namespace, tally) => latency(Api::namespaced(client, &namespace), strip, tally).await,
        Job::Watches(namespaces) => watches(client, &namespaces, strip).await,
        Job::Busy(namespace, tally, burden) => {
            busy(Api::namespaced(client, &namespace), strip, tally, burden).await
        }
        Job::Lead(_) | Job::Tracked(..) => bail!("kube-runtime neither elects nor tracks reads"),
    }
}

fn reflect<K>(api: Api<K>, strip: bool) -> (Store<K>, impl Stream<Item = watcher::Result<K>>)
where
    K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(api, watcher::Config::default()).default_backoff().modify(move |object| {
        if strip {
            object.meta_mut().managed_fields = None;
        }
    });
    (store, events.reflect(writer).touched_objects())
}

async fn filled<K: Workload>(api: Api<K>, strip: bool) -> Result<Store<K>> {
    let (store, objects) = reflect(api, strip);
    tokio::spawn(objects.for_each(|_| ready(())));
    store.wait_until_ready().await?;
    Ok(store)
}

async fn watches(client: Client, namespaces: &[String], strip: bool) -> Result<()> {
    let each = namespaces.iter().map(|one| filled::<Deployment>(Api::namespaced(client.clone(), one), strip));
    let stores = try_join_all(each).await?;
    println!("ready");
    answer(|_| Ok(stores.iter().map(Store::len).sum::<usize>().to_string())).await
}

async fn cache<K: Workload>(client: Client, strip: bool) -> Result<()> {
    let store = filled(Api::<K>::all(client), strip).await?;
    println!("ready");
    answer(|_| {
        let mut digest = Digest::default();
        store.state().iter().try_for_each(|object| digest.add(&**object))?;
        Ok(digest.to_string())
    })
    .await
}

fn controller<K: Workload>(api: Api<K>, strip: bool) -> Controller<K> {
    let (store, objects) = reflect(api, strip);
    Controller::for_stream(objects, store).with_config(Config::default().concurrency(WORKERS))
}

fn retry<K, C>(_: Arc<K>, error: &kube::Error, _: Arc<C>) -> Action {
    eprintln!("{error}");
    Action::requeue(Duration::from_millis(100))
}

struct Operator {
    parents: Api<Widget>,
    children: Api<ConfigMap>,
    cached: Option<Store<ConfigMap>>,
    tally: Arc<Tally>,
}

async fn operator(client: Client, namespace: &str, strip: bool, tally: Arc<Tally>) -> Result<()> {
    let parents = Api::<Widget>::namespaced(client.clone(), namespace);
    let children = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let controller = controller(parents.clone(), strip);
    let (controller, cached) = if strip {
        let (store, changes) = reflect(children.clone(), strip);
        (controller.owns_stream(changes), Some(store))
    } else {
        let metadata = Api::<PartialObjectMeta<ConfigMap>>::namespaced(client, namespace);
        (controller.owns(metadata, watcher::Config::default()), None)
    };
    let operator = Arc::new(Operator { parents, children, cached, tally: tally.clone() });
    tokio::spawn(controller.run(converge, retry, operator).for_each(|_| ready(())));
    answer(|_| Ok(tally.delays())).await
}

async fn converge(widget: Arc<Widget>, operator: Arc<Operator>) -> kube::Result<Action> {
    let Operator { parents, children, cached, tally } = &*operator;
    if let Some(store) = cached
        && store.wait_until_ready().await.is_err()
    {
        return Ok(Action::await_change());
    }
    tally.note(&*widget);
    let params = PatchParams::apply("widget").force();
    for mut child in widget.children() {
        child.owner_references_mut().extend(widget.controller_owner_ref(&()));
        let live = cached.as_ref().and_then(|store| store.get(&ObjectRef::from_obj(&child)));
        if live
            .is_none_or(|live| live.data != child.data || live.owner_references() != child.owner_references())
        {
            children.patch(&child.name_any(), &params, &Patch::Apply(&child)).await?;
        }
    }
    let status = Some(widget.converged());
    if cached.is_none() || widget.status != status {
        let patch = json!({ "apiVersion": Widget::api_version(&()), "kind": "Widget", "status": status });
        parents.patch_status(&widget.name_any(), &params, &Patch::Apply(patch)).await?;
    }
    Ok(Action::await_change())
}

async fn latency(api: Api<Deployment>, strip: bool, tally: Arc<Tally>) -> Result<()> {
    note_all(controller(api, strip), tally).await
}

async fn busy(api: Api<ConfigMap>, strip: bool, tally: Arc<Tally>, burden: Burden) -> Result<()> {
    let mut controller = controller(api, strip);
    match burden {
        Burden::Idle => {}
        Burden::Resync => {
            let ticks = stream::repeat(()).then(|()| tokio::time::sleep(RESYNC));
            controller = controller.reconcile_all_on(ticks);
        }
        Burden::Relist(path) => {
            filled(Api::<Deployment>::all(config_from(&path).await?.try_into()?), strip).await?;
        }
    }
    note_all(controller, tally).await
}

async fn note_all<K: Workload>(controller: Controller<K>, tally: Arc<Tally>) -> Result<()> {
    let note = |object: Arc<K>, tally: Arc<Tally>| {
        tally.note(&*object);
        ready(Ok(Action::await_change()))
    };
    tokio::spawn(controller.run(note, retry, tally.clone()).for_each(|_| ready(())));
    answer(|_| Ok(tally.delays())).await
}
