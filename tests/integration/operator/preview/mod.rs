//! `Operator::preview`.

mod website;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::{ConfigMap, Event, Pod, Secret},
};
use kube::Api;
use remuda_generic::{Exec, RunError, When, prelude::*, register_children_handler};
use remuda_operator::{Operator, Preview, PreviewOutcome};
use serde_json::{Value, json};

use crate::{
    controllers::{
        Journal, builder, config_map, deployment, from_json, merge, outsider, start, until, value_of,
    },
    support::env,
    toys::{self, Widget, widget},
};

async fn for_preview(namespace: &str) -> SharedControllerFactory {
    builder(namespace).for_preview().connect(env().await.config()).await.unwrap()
}

async fn preview_of(factory: &SharedControllerFactory) -> Preview {
    Operator::new(factory).preview().await.unwrap()
}

fn generate<Fut>(
    factory: &SharedControllerFactory,
    children: impl FnOnce(Arc<Widget>) -> Fut + Clone + Send + Sync + 'static,
) where
    Fut: Future<Output = Result<ObjectSet, HandlerError>> + Send + 'static,
{
    let options = GeneratingHandlerOptions { dynamic_caches: true, ..Default::default() };
    register_children_handler(
        &factory.controller::<Widget>(),
        factory.apply(),
        "children",
        children,
        options,
    );
}

/// Runs the old release for the one Widget of a new namespace, and previews the new one.
async fn upgrade(old: ObjectSet, new: ObjectSet) -> Preview {
    let (namespace, factory, outsider) = toys::setup().await;
    outsider.controller::<Widget>().create(&widget(&namespace, "shop", 1)).await.unwrap();
    let previewed = async |children: ObjectSet| {
        let factory = for_preview(&namespace).await;
        generate(&factory, async move |_| Ok(children));
        preview_of(&factory).await
    };
    let children = old.clone();
    generate(&factory, async move |_| Ok(children));
    let running = start(&factory).await;
    until("the children", async || previewed(old.clone()).await.outcome() == PreviewOutcome::Unchanged).await;
    running.stop().await.unwrap();
    previewed(new).await
}

fn workload<K: serde::de::DeserializeOwned>(name: &str, patches: &[Value]) -> K {
    let mut object = json!({"metadata": {"name": name}, "spec": deployment("", name).spec});
    patches.iter().for_each(|patch| json_patch::merge(&mut object["spec"], patch));
    from_json(object)
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_change_that_replaces_running_pods_counts_as_a_restart() {
    let template = json!({"template": {"metadata": {"annotations": {"a": "b"}}}});
    let release = |is_new: bool| {
        let if_new = |patch: &Value| if is_new { patch.clone() } else { json!({}) };
        let if_old = |patch: Value| if is_new { json!({}) } else { patch };
        let deployment = workload::<Deployment>;
        let stateful = |name, patch| {
            workload::<StatefulSet>(name, &[json!({"serviceName": "s"}), patch, if_new(&template)])
        };
        let settings = ConfigMap {
            metadata: from_json(json!({"name": "settings"})),
            ..config_map("", "", &is_new.to_string())
        };
        ObjectSet::new()
            .with(&settings)
            .with(&deployment("rolled-by-settings", &[]))
            .rolled_by(&settings)
            .with(&deployment("new-template", &[if_new(&template)]))
            .with(&deployment("scaled", &[if_new(&json!({"replicas": 5}))]))
            .with(&deployment("paused", &[json!({"paused": true}), if_new(&template)]))
            .with(&deployment(
                "same-default",
                &[if_old(json!({"template": {"spec": {"dnsPolicy": "ClusterFirst"}}}))],
            ))
            .with(&stateful("rolling", json!({})))
            .with(&stateful("on-delete", json!({"updateStrategy": {"type": "OnDelete"}})))
            .with(&workload::<StatefulSet>("replaced", &[json!({"serviceName": format!("s-{is_new}")})]))
    };
    let preview = upgrade(release(false), release(true)).await;
    let changes = &preview.parents.first().unwrap_or_else(|| panic!("{preview}")).children;
    let mut restarted: Vec<_> =
        changes.iter().filter(|it| it.restarts_pods).map(|it| it.object.key.name()).collect();
    restarted.sort();
    assert_eq!(
        (restarted, changes.len()),
        (vec!["new-template", "rolled-by-settings", "rolling"], 9),
        "{preview}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn no_secret_value_and_no_control_character_is_shown() {
    let release = |value: &str| {
        let secret = |name| {
            from_json::<Secret>(json!({"metadata": {"name": name}, "stringData": {"password": value}}))
        };
        let text = from_json::<ConfigMap>(
            json!({"metadata": {"name": "text"}, "data": {"a": format!("\u{9b}{}", value.len())}}),
        );
        ObjectSet::new()
            .with(&secret("changed"))
            .with(&Secret { immutable: Some(true), ..secret("replaced") })
            .with(&text)
    };
    let preview = upgrade(release("hunter2"), release("hunter33")).await;
    assert_eq!((preview.totals.updated, preview.totals.replaced), (2, 1), "{preview}");
    for text in
        [preview.to_string(), format!("{preview:#}"), format!("{preview:?}"), json!(preview).to_string()]
    {
        assert!(
            text.contains("data.password") && !text.contains("hunter") && !text.contains("aHVudGVy"),
            "{text}"
        );
    }
    assert!(!preview.to_string().contains('\u{9b}'));
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_a_handler_writes_takes_effect() {
    let (namespace, outsider) = (toys::namespace().await, outsider().await);
    let (real, widgets) = (outsider.controller::<ConfigMap>(), outsider.controller::<Widget>());
    let parent = widgets.create(&widget(&namespace, "shop", 1)).await.unwrap();
    let kept = real.create(&config_map(&namespace, "kept", "1")).await.unwrap();
    let pod = json!({"metadata": {"name": "pod", "namespace": namespace}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    let pod = outsider.controller::<Pod>().create(&from_json(pod)).await.unwrap();

    let factory = for_preview(&namespace).await;
    // A write before the preview, as a program's `main` may make one.
    factory.controller::<ConfigMap>().create(&config_map(&namespace, "early", "1")).await.unwrap();
    let (ours, ns, evicted) = (factory.clone(), namespace.clone(), pod.clone());
    generate(&factory, async move |parent| {
        let (config_maps, pods) = (ours.controller::<ConfigMap>(), ours.controller::<Pod>());
        let change = merge(json!({"data": {"value": "2"}}));
        config_maps.create(&config_map(&ns, "new", "1")).await?;
        config_maps.patch(&ns, "kept", &change, &PatchParams::default()).await?;
        config_maps.delete(&ns, "kept", &DeleteParams::foreground()).await?;
        assert!(matches!(pods.evict(&evicted).await?, Eviction::Evicted));
        ours.apply()
            .with_set_id("own")
            .with_dynamic_lookup()
            .apply(&ObjectSet::new().with(&config_map(&ns, "applied", "1")))
            .await?;
        for rest in [ours.rest().clone(), ours.rest().independent()?] {
            let api = Api::<ConfigMap>::namespaced(rest.client().clone(), &ns);
            api.patch("kept", &PatchParams::default(), &change).await?;
            api.delete("kept", &DeleteParams::default()).await?;
            api.delete_collection(&DeleteParams::default(), &Default::default()).await?;
        }
        let refusal = pods.exec(&Key::of(&evicted), &Exec::new(["rm", "-r", "/data"])).await.unwrap_err();
        assert!(refusal.to_string().contains("a preview does not send this request"), "{refusal}");
        assert!(config_maps.cache().get(&ns, "new")?.is_none());
        ours.recorder("test").normal(&*parent, "Previewed", "this is recorded nowhere");
        Ok(ObjectSet::new().with(&config_map(&ns, "child", "1")))
    });
    let preview = preview_of(&factory).await;
    let others = &preview.parents.first().unwrap_or_else(|| panic!("{preview}")).others;
    let others: Vec<_> = others
        .iter()
        .map(|it| format!("{} {} {}", it.action, it.kind, it.name.replace(&namespace, "")))
        .collect();
    let expected = [
        "create ConfigMap /new",
        "update ConfigMap /kept",
        "delete ConfigMap /kept",
        "create Pod/eviction /pod",
        "create ConfigMap /applied",
    ];
    assert_eq!(others, expected);

    let stored = real.list(Some(&namespace), &ListOptions::default()).await.unwrap().items;
    assert_eq!(
        stored.iter().map(|it| (it.resource_version(), value_of(it))).collect::<Vec<_>>(),
        [(kept.resource_version(), "1")].map(|(version, value)| (version, value.to_owned()))
    );
    assert_eq!(widgets.get(&namespace, "shop").await.unwrap(), parent);
    assert_eq!(outsider.controller::<Pod>().get(&namespace, "pod").await.unwrap(), pod);
    assert!(
        outsider
            .controller::<Event>()
            .list(Some(&namespace), &ListOptions::default())
            .await
            .unwrap()
            .items
            .is_empty()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn it_names_what_it_left_out_skipped_or_could_not_preview() {
    let (namespace, outsider) = (toys::namespace().await, outsider().await);
    let widgets = outsider.controller::<Widget>();
    for name in ["fine", "fails-1", "fails-2", "panics", "waits", "paused", "deleted", "too-big"] {
        widgets.create(&widget(&namespace, name, 1)).await.unwrap();
    }
    let edit = async |name, patch| {
        drop(widgets.patch(&namespace, name, &merge(patch), &PatchParams::default()).await)
    };
    edit("paused", json!({"metadata": {"annotations": {"example.com/paused": "true"}}})).await;
    edit("deleted", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    widgets.delete(&namespace, "deleted", &DeleteParams::default()).await.unwrap();
    toys::resize(&outsider, &namespace, "too-big", 300).await;

    let (factory, calls) = (for_preview(&namespace).await, Journal::<&str>::new());
    let (on_change, task) = (calls.clone(), calls.clone());
    factory
        .controller::<Widget>()
        .on_change("plain", async move |_, _| Ok(None).inspect(|_| on_change.push("handler")));
    let on_remove = async |_, _| panic!("a preview calls no remove handler");
    factory.controller::<Widget>().on_remove("cleanup", on_remove).unwrap();
    factory.controller::<Widget>().pause_on("example.com/paused", |_, _| {});
    factory.spawn("sweep", When::Always, async move |_| {
        task.push("task");
        Ok(())
    });
    let (apply, secrets) = (factory.apply().with_dynamic_lookup(), factory.controller::<Secret>());
    // The handlers of an optional kind are registered only after discovery.
    factory.while_served::<Widget>(move |widgets| {
        let secrets = secrets.clone();
        let children = async move |parent: Arc<Widget>| match &*parent.name_any() {
            "panics" => panic!("as planned"),
            "waits" => {
                Err(HandlerError::retry_after(Duration::from_secs(9)).with_message("the backup is running"))
            }
            // This read is the first use of the cache.
            "fine" => Ok(secrets.cache().list(None, &Selector::everything()).map(|_| ObjectSet::new())?),
            name => Err(format!("no plan for {name}").into()),
        };
        register_children_handler(widgets, apply.clone(), "children", children, Default::default());
        Ok(())
    });
    let preview = preview_of(&factory).await;
    assert_eq!(
        (preview.outcome(), preview.totals.previewed_parents, calls.all()),
        (PreviewOutcome::Failed, 6, vec![]),
        "{preview}"
    );
    let text = preview.to_string().replace(&format!("{namespace}/"), "");
    for line in [
        "Widget fails-1, fails-2: the handler children fails: no plan for fails-1",
        "Widget panics: the handler children fails: panicked",
        "cannot decode:\n  Widget too-big: cannot decode field spec.size",
        "Widget waits: the handler children is waiting: the backup is running",
        "Widget paused: it is paused",
        "Widget deleted: it is being deleted",
        "the handler plain of Widget",
        "the remove handler cleanup of Widget",
        "and 3 more, handler cleanup:\n  create finalizer wrangler.cattle.io/cleanup\n",
        "the task sweep",
    ] {
        assert!(text.contains(line), "{line} is not in {text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_that_may_not_be_listed_is_an_error_and_not_an_empty_preview() {
    let namespace = toys::namespace().await;
    let nobody = env().await.user(&namespace, None, Vec::new()).await.unwrap();
    let factory = builder(&namespace).for_preview().connect(nobody.config()).await.unwrap();
    generate(&factory, async |_| Ok(ObjectSet::new()));
    let preview = preview_of(&factory).await;
    assert!(
        preview.outcome() == PreviewOutcome::Failed && preview.to_string().contains("widgets"),
        "{preview}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_factory_either_runs_or_previews() {
    let refusal = Operator::new(&outsider().await).preview().await.unwrap_err();
    assert!(refusal.to_string().contains("for_preview"), "{refusal}");
    assert_eq!(for_preview("default").await.run(async {}).await, Err(RunError::BuiltForPreview));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_child_that_the_server_refuses_does_not_hide_the_restart_of_another() {
    let old = ObjectSet::new().with(&workload::<Deployment>("web", &[]));
    let new = ObjectSet::new()
        .with(&workload::<Deployment>(
            "web",
            &[json!({"template": {"metadata": {"annotations": {"a": "b"}}}})],
        ))
        .with(&workload::<Deployment>("invalid", &[json!({"replicas": -1})]));
    let preview = upgrade(old, new).await;
    assert_eq!(
        (preview.outcome(), preview.totals.restarted_workloads),
        (PreviewOutcome::Failed, 1),
        "{preview}"
    );
}
