use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use kube::api::DynamicObject;
use remuda_generic::{Handler, prelude::*};

use crate::{
    controllers::{Journal, start, until},
    toys::{Gadget, Widget, gadget, note_runs, resize, setup, widget},
};

#[tokio::test(flavor = "multi_thread")]
async fn the_finalizer_holds_an_object_until_its_cleanup_succeeds() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, others) = (factory.controller::<Widget>(), outsider.controller::<Widget>());
    let (calls, works) = (Journal::new(), Arc::new(AtomicBool::new(false)));
    let (journal, working) = (calls.clone(), works.clone());
    let cleanup = async move |key: Key, _| {
        journal.push(key);
        if working.load(Ordering::SeqCst) { Ok(None) } else { Err("not today".into()) }
    };
    widgets.on_remove("tidy", cleanup).unwrap();
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;

    let mut shared = widget(&ns, "a", 1);
    shared.finalizers_mut().push("example.com/other".into());
    others.create(&shared).await.unwrap();
    let finalizers = async || others.get(&ns, "a").await.unwrap().finalizers().join(" ");
    runs.has("a=1").await;
    assert_eq!(
        (&*finalizers().await, calls.all()),
        ("example.com/other wrangler.cattle.io/tidy", Vec::new())
    );

    others.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    calls.until(|all| all.len() >= 3).await;
    assert!(finalizers().await.contains("tidy"));
    works.store(true, Ordering::SeqCst);
    until("the release", async || finalizers().await == "example.com/other").await;

    let cleanups = calls.all().len();
    resize(&outsider, &ns, "a", 2).await;
    runs.has("a=2").await;
    assert_eq!((calls.all().len(), &*finalizers().await), (cleanups, "example.com/other"));
}

#[tokio::test(flavor = "multi_thread")]
async fn typed_and_untyped_cleanups_release_a_cluster_scoped_object() {
    let (ns, factory, outsider) = setup().await;
    let (gadgets, others, calls) =
        (factory.controller::<Gadget>(), outsider.controller::<Gadget>(), Journal::new());
    let (typed, untyped) = (calls.clone(), calls.clone());
    let cleanup = async move |_, _| {
        typed.push("typed");
        Ok(None)
    };
    gadgets.on_remove("typed", cleanup).unwrap();
    let cleanup = Handler::new(async move |_, _: Option<Arc<DynamicObject>>| {
        untyped.push("untyped");
        Ok(None)
    });
    gadgets.add_generic_remove_handler("untyped", cleanup).unwrap();
    let _running = start(&factory).await;

    others.create(&gadget(&ns, 1)).await.unwrap();
    until("both finalizers", async || others.get(&ns).await.unwrap().finalizers().len() == 2).await;
    others.delete(&ns, &DeleteParams::default()).await.unwrap();
    until("the delete", async || others.get(&ns).await.is_err()).await;
    assert_eq!(calls.all(), ["typed", "untyped"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cleanup_that_skips_is_called_again() {
    let (ns, factory, _) = setup().await;
    let (widgets, calls) = (factory.controller::<Widget>(), Journal::new());
    let journal = calls.clone();
    let cleanup = async move |_, _| {
        journal.push(());
        if journal.all().len() == 1 { Err(HandlerError::skip()) } else { Ok(None) }
    };
    widgets.on_remove("tidy", cleanup).unwrap();
    let mut held = widget(&ns, "a", 1);
    held.finalizers_mut().push("wrangler.cattle.io/tidy".into());
    widgets.create(&held).await.unwrap();
    widgets.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    let _running = start(&factory).await;
    until("the delete", async || widgets.get(&ns, "a").await.is_err()).await;
    assert_eq!(calls.all().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_that_makes_no_finalizer_is_refused_at_registration() {
    let widgets = setup().await.1.controller::<Widget>();
    for name in ["", "a b", "a/b", "-a", &"a".repeat(64)] {
        assert_eq!(widgets.on_remove(name, async |_, _| Ok(None)).unwrap_err().0, name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_leaves_the_scope_is_cleaned_up_and_released() {
    let (ns, factory, outsider) = setup().await;
    let (widgets, others, calls) =
        (factory.controller::<Widget>(), outsider.controller::<Widget>(), Journal::new());
    let journal = calls.clone();
    let cleanup = async move |_, widget: Arc<Widget>| {
        journal.push(widget.spec.size);
        Ok(None)
    };
    widgets.on_remove_scoped("small", |widget| widget.spec.size < 10, cleanup).unwrap();
    let runs = note_runs(&widgets);
    let _running = start(&factory).await;
    let is_held = async |name| !others.get(&ns, name).await.unwrap().finalizers().is_empty();

    others.create(&widget(&ns, "large", 50)).await.unwrap();
    others.create(&widget(&ns, "a", 1)).await.unwrap();
    runs.has("large=50").await;
    until("the finalizer", async || is_held("a").await).await;
    resize(&outsider, &ns, "a", 20).await;
    until("the release", async || !is_held("a").await).await;
    others.delete(&ns, "a", &DeleteParams::default()).await.unwrap();
    runs.has("a gone").await;
    assert_eq!((calls.all(), is_held("large").await), (vec![20], false));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_object_moves_between_instances_with_no_cleanup_and_can_leave_with_or_without_one() {
    let (ns, first, outsider) = setup().await;
    let second = crate::toys::factory_on(crate::support::env().await.config(), &ns).await;
    let cleanups = Journal::new();
    let mut instances = Vec::new();
    for (factory, own_size) in [(&first, 1), (&second, 2)] {
        let scope = move |widget: &Widget| match widget.spec.size {
            size if size == own_size => RemoveScope::Mine,
            3 if own_size == 1 => RemoveScope::CleanUp,
            4 => RemoveScope::Release,
            _ => RemoveScope::Elsewhere,
        };
        let journal = cleanups.clone();
        let cleanup = async move |key: Key, _| {
            journal.push(format!("{} by {own_size}", key.name()));
            Ok(None)
        };
        factory.controller::<Widget>().on_remove_scoped("shared", scope, cleanup).unwrap();
        instances.push((note_runs(&factory.controller::<Widget>()), start(factory).await));
    }
    let others = outsider.controller::<Widget>();
    let is_held = async |name: &str| !others.get(&ns, name).await.unwrap().finalizers().is_empty();
    for name in ["moved", "cleaned", "released"] {
        others.create(&widget(&ns, name, 1)).await.unwrap();
        until("the finalizer", async || is_held(name).await).await;
    }

    resize(&outsider, &ns, "moved", 2).await;
    let version = others.get(&ns, "moved").await.unwrap().resource_version();
    for (runs, _) in &instances {
        runs.has("moved=2").await;
    }
    assert_eq!(others.get(&ns, "moved").await.unwrap().resource_version(), version);
    for (name, size) in [("released", 4), ("cleaned", 3)] {
        resize(&outsider, &ns, name, size).await;
        until("the release", async || !is_held(name).await).await;
    }
    others.delete(&ns, "moved", &DeleteParams::default()).await.unwrap();
    instances[0].0.has("moved gone").await;
    assert_eq!(cleanups.all(), ["cleaned by 1", "moved by 2"]);
}
