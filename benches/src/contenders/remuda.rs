//! The Remuda contender. It sets the namespace and the number of workers, as its peers do, and nothing else.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod},
};
use remuda_benches::{
    protocol::{Digest, Job, Tally, WORKERS, Workload, answer, config},
    widget::{Widget, WidgetStatus},
};
use remuda_generic::prelude::*;

remuda_generic::api_group! {
    widget: Widget { status: WidgetStatus },
}

#[tokio::main]
async fn main() -> Result<()> {
    match Job::parse(&std::env::args().skip(1).collect::<Vec<_>>())? {
        Job::CacheDeployments => cache::<Deployment>().await,
        Job::CachePods => cache::<Pod>().await,
        Job::CacheWidgets => cache::<Widget>().await,
        Job::Operator(namespace, tally) => handle(&namespace, tally, operator).await,
        Job::Latency(namespace, tally) => handle(&namespace, tally, latency).await,
        _ => bail!("that is a job for bench-scale"),
    }
}

async fn cache<K: Workload>() -> Result<()> {
    let factory = SharedControllerFactory::builder().connect(config().await?).await?;
    let cache = factory.controller::<K>().cache();
    run(&factory, async {
        factory.ready().await?;
        println!("ready");
        answer(|namespaces| {
            let mut digest = Digest::default();
            for namespace in namespaces.split(' ') {
                let objects = cache.list(Some(namespace), &Selector::everything())?;
                objects.iter().try_for_each(|object| digest.add(&**object))?;
            }
            Ok(digest.to_string())
        })
        .await
    })
    .await
}

async fn handle(
    namespace: &str,
    tally: Arc<Tally>,
    register: fn(&SharedControllerFactory, Arc<Tally>),
) -> Result<()> {
    let options = KindOptions::new().namespace(namespace).workers(WORKERS.into());
    let factory = SharedControllerFactory::builder().defaults(options).connect(config().await?).await?;
    register(&factory, tally.clone());
    run(&factory, answer(|_| Ok(tally.delays()))).await
}

async fn run(factory: &SharedControllerFactory, until: impl Future<Output = Result<()>>) -> Result<()> {
    let mut outcome = Ok(());
    factory.run(async { outcome = until.await }).await?;
    outcome
}

fn operator(factory: &SharedControllerFactory, tally: Arc<Tally>) {
    register_widget_generating_handler(
        &new(factory).widget(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
        NoCondition,
        "widget",
        async move |widget, _| {
            tally.note(&*widget);
            Ok((widget.children().iter().fold(ObjectSet::new(), ObjectSet::with), widget.converged()))
        },
        GeneratingHandlerOptions::default(),
    );
}

fn latency(factory: &SharedControllerFactory, tally: Arc<Tally>) {
    factory.controller::<Deployment>().on_change("latency", async move |_, deployment| {
        deployment.inspect(|deployment| tally.note(&**deployment));
        Ok(None)
    });
}
