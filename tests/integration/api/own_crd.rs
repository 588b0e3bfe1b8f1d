//! A user's own kind, from one derive and one `api_group!`.

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, CustomResourceExt};
use remuda_generic::{condition::has_conditions, prelude::*};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    controllers::{Journal, config_map, factory, namespace, start, until, value_of},
    support::env,
};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "own-crd.example.com",
    version = "v1",
    kind = "Greeting",
    namespaced,
    status = "GreetingStatus"
)]
pub struct GreetingSpec {
    text: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GreetingStatus {
    #[serde(default)]
    conditions: Vec<Condition>,
}
has_conditions!(GreetingStatus { conditions: Condition });

remuda_generic::api_group! {
    greeting: Greeting { status: GreetingStatus },
}

#[tokio::test(flavor = "multi_thread")]
async fn an_own_kind_gets_children_a_condition_and_a_finalizer() {
    const READY: Cond = Cond::new("Ready");
    env().await.install_crds([Greeting::crd()]).await.unwrap();
    let (namespace, removed) = (namespace().await, Journal::new());
    let factory = factory(&namespace).await;
    let (greetings, config_maps, journal) =
        (new(&factory).greeting(), factory.controller::<ConfigMap>(), removed.clone());
    let remove = async move |key, _| {
        journal.push(key);
        Ok(None)
    };
    greetings.on_remove("farewell", remove).unwrap();
    register_greeting_generating_handler(
        &greetings,
        factory.apply().with_cache_types(&config_maps),
        READY,
        "greet",
        async |greeting, status| {
            let child = config_map(&greeting.namespace().unwrap(), "card", &greeting.spec.text);
            Ok((ObjectSet::new().with(&child), status))
        },
        GeneratingHandlerOptions::default(),
    );
    let running = start(&factory).await;

    let mut greeting = Greeting::new("a", GreetingSpec { text: "hello".into() });
    greeting.metadata.namespace = Some(namespace.clone());
    greetings.create(&greeting).await.unwrap();
    until("Ready", async || READY.is_true(&greetings.get(&namespace, "a").await.unwrap().status)).await;
    assert_eq!(value_of(&config_maps.get(&namespace, "card").await.unwrap()), "hello");
    greetings.delete(&namespace, "a", &DeleteParams::default()).await.unwrap();
    until("the child to go", async || config_maps.get(&namespace, "card").await.is_err()).await;
    removed.has(Key::of(&greeting)).await;
    running.stop().await.unwrap();
}
