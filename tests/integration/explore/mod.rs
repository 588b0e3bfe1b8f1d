//! The explorer.

mod bugs;
mod checks;
mod examples;
mod outside;
mod runs;
mod settling;
mod specs;

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::CustomResourceExt;
use remuda_generic::{ControllerOf, prelude::*};
use remuda_testenv::{
    TestEnv,
    explore::{Check, Cluster, Exploration, ExploreError, Finding, Outcome, Report},
};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::{
    controllers::from_json,
    toys::{self, ToyStatus, Widget, WidgetSpec},
};

/// A server for explorations alone, since their operators act on every cluster-scoped object.
pub async fn env() -> &'static TestEnv {
    static ENV: OnceCell<TestEnv> = OnceCell::const_new();
    started(&ENV).await
}

/// The first run of an exploration has the server to itself, so the modules with slow runs each have their own.
async fn started(cell: &'static OnceCell<TestEnv>) -> &'static TestEnv {
    cell.get_or_init(async || {
        let env = TestEnv::builder().garbage_collector(true).start().await.unwrap();
        let toys = [Widget::crd(), toys::Gadget::crd()].map(toys::lenient);
        env.install_crds(toys.into_iter().chain(remuda_node_harvesterhci_v1beta1::crds())).await.unwrap();
        env
    })
    .await
}

/// One run of a small operator's handler.
struct Toy {
    widget: Arc<Widget>,
    namespace: String,
    widgets: ControllerOf<Widget>,
    config_maps: ControllerOf<ConfigMap>,
    secrets: ControllerOf<Secret>,
}

type Handled = Result<(), HandlerError>;

fn operate<Fut: Future<Output = Handled> + Send + 'static>(
    factory: &SharedControllerFactory,
    handler: impl FnOnce(Toy) -> Fut + Clone + Send + Sync + 'static,
) {
    let (factory, _) = (factory.clone(), factory.controller::<ConfigMap>().cache());
    factory.controller::<Widget>().on_change("toy", async move |key, widget| {
        if let Some(widget) = widget {
            let toy = Toy {
                widget,
                namespace: key.namespace().unwrap().to_owned(),
                widgets: factory.controller::<Widget>(),
                config_maps: factory.controller::<ConfigMap>(),
                secrets: factory.controller::<Secret>(),
            };
            handler(toy).await?;
        }
        Ok(None)
    });
}

impl Toy {
    fn note(&self) -> &str {
        self.widget.status.as_ref().map_or("", |status| &status.note)
    }

    async fn set_note(&self, note: &str) -> Handled {
        if self.note() != note {
            let status = Some(ToyStatus { note: note.into(), ..Default::default() });
            self.widgets.update_status(&Widget { status, ..Widget::clone(&self.widget) }).await?;
        }
        Ok(())
    }

    fn child(&self, name: &str, value: &str) -> ConfigMap {
        from_json(json!({"metadata": {"namespace": self.namespace, "name": name}, "data": {"value": value}}))
    }

    /// Like [`child`](Self::child), owned by the Widget.
    fn owned_child(&self, name: &str, value: &str) -> ConfigMap {
        let mut child = self.child(name, value);
        child.owner_references_mut().extend(self.widget.owner_ref(&()));
        child
    }

    /// Creates or updates a ConfigMap, and runs the Widget again when that changes.
    async fn keep(&self, child: &ConfigMap) -> Result<(), ClientError> {
        self.config_maps.cache().get(&self.namespace, &child.name_any()).unwrap();
        self.write(child).await
    }

    async fn write(&self, child: &ConfigMap) -> Result<(), ClientError> {
        match self.config_maps.get(&self.namespace, &child.name_any()).await {
            Ok(live) if live.data == child.data => Ok(()),
            Ok(live) => {
                self.config_maps.update(&ConfigMap { data: child.data.clone(), ..live }).await.map(drop)
            }
            Err(error) if error.is_not_found() => self.config_maps.create(child).await.map(drop),
            Err(error) => Err(error),
        }
    }
}

async fn create(cluster: &Cluster) -> Outcome {
    cluster.create(&Widget::new("toy", WidgetSpec { size: 1, parts: Vec::new() })).await
}

async fn found(exploration: Exploration<'_>) -> Report {
    match exploration.await {
        Err(ExploreError::Found(report)) => *report,
        other => panic!("nothing was found: {other:?}"),
    }
}

fn name_of(finding: &Finding) -> String {
    finding.point.as_ref().map_or_else(|| "none".to_owned(), ToString::to_string)
}

/// Asserts that exactly these points failed, and that one of them says `text`.
#[track_caller]
fn assert_found(report: &Report, points: &[&str], text: &str) {
    assert_eq!(report.findings.iter().map(name_of).collect::<Vec<_>>(), points, "{report}");
    assert!(report.findings.iter().any(|finding| finding.to_string().contains(text)), "{report}");
}

/// Explores both versions. The fixed one must pass, and the other's report is returned.
async fn explore_both(
    register: impl Fn(&SharedControllerFactory, bool),
    scenario: impl AsyncFn(&Cluster) -> Outcome + Copy,
) -> Report {
    let env = env().await;
    let fixed = env.explore(|factory| register(factory, true), scenario).into_future();
    let (fixed, broken) =
        tokio::join!(fixed, found(env.explore(|factory| register(factory, false), scenario)));
    assert!(fixed.unwrap().passed.len() >= 4);
    broken
}

async fn create_and_resize(cluster: &Cluster) -> Outcome {
    create(cluster).await?;
    cluster.update("toy", |widget: &mut Widget| widget.spec.size = 2).await
}

async fn create_and_delete(cluster: &Cluster) -> Outcome {
    create(cluster).await?;
    cluster.delete::<Widget>("toy").await
}

#[track_caller]
fn assert_advises(report: &Report, advice: &str) {
    assert!(report.findings[0].advice.as_ref().is_some_and(|given| given.contains(advice)), "{report}");
}
