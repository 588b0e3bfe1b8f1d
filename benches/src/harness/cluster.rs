//! Starts a control plane, and reads and writes many objects.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, CustomResourceExt,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
    core::Request,
};
use remuda_benches::{
    protocol::{STAMP, Workload},
    widget::Widget,
};
use remuda_testenv::TestEnv;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::objects::Seed;

const TMPFS: &str = "/dev/shm";

/// An empty control plane that serves Widgets.
pub async fn start() -> Result<TestEnv> {
    let builder = TestEnv::builder().apiserver_arg("--enable-priority-and-fairness=false");
    let env = if Path::new(TMPFS).is_dir() { builder.data_dir(TMPFS) } else { builder }.start().await?;
    env.install_crds([Widget::crd()]).await?;
    Ok(env)
}

/// Runs a few at a time, and gives the results in order.
pub async fn for_each<T>(numbers: Range<usize>, work: impl AsyncFn(usize) -> Result<T>) -> Result<Vec<T>> {
    stream::iter(numbers).map(|number| work(number)).buffered(16).try_collect().await
}

pub async fn create_namespace(client: &Client, name: &str) -> Result<()> {
    let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    Api::all(client.clone())
        .create(&Default::default(), &Namespace { metadata, ..Namespace::default() })
        .await?;
    Ok(())
}

/// Creates the object, in `namespace` if one is given, and returns its name.
pub async fn create<K: Workload>(client: &Client, seed: &Seed, namespace: Option<&str>) -> Result<String> {
    let (manager, mut object) = seed.object.clone();
    if let Some(namespace) = namespace {
        object["metadata"]["namespace"] = namespace.into();
    }
    let params = PostParams { field_manager: Some(manager.into()), ..PostParams::default() };
    let collection = Request::new(K::url_path(&(), object["metadata"]["namespace"].as_str()));
    client.request_text(collection.create(&params, serde_json::to_vec(&object)?)?).await?;
    Ok(object["metadata"]["name"].as_str().context("no name")?.into())
}

pub async fn create_with_status<K: Workload>(
    client: &Client,
    seed: &Seed,
    namespace: Option<&str>,
) -> Result<String> {
    let name = create::<K>(client, seed, namespace).await?;
    let (manager, status) = &seed.status;
    let params = PatchParams { field_manager: Some((*manager).into()), ..PatchParams::default() };
    let collection =
        Request::new(K::url_path(&(), namespace.or(seed.object.1["metadata"]["namespace"].as_str())));
    client
        .request_text(collection.patch_subresource("status", &name, &params, &Patch::Merge(status))?)
        .await?;
    Ok(name)
}

pub async fn stamp<K: Workload>(api: &Api<K>, name: &str, time: u128) -> Result<()> {
    let patch = json!({ "metadata": { "annotations": { STAMP: time.to_string() } } });
    api.patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}

/// The JSON of every object of the kind, as the server lists it.
pub async fn record<K: Workload>(client: &Client) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Box<RawValue>>,
    }
    let list: List = client.request(Request::new(K::url_path(&(), None)).list(&Default::default())?).await?;
    Ok(list.items.iter().map(|item| item.get().to_owned()).collect())
}
