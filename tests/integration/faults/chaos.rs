//! Random edits, deletes, network faults and restarts, and then a check that nothing is amiss.
//!
//! `CHAOS_SECONDS` makes it run that long instead of for a fixed number of steps, and `CHAOS_SEED` picks the seed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::{ResourceType, prelude::*};
use remuda_testenv::{Fault, Match, eventually_within};
use serde_json::json;

use super::{Rig, status};
use crate::{
    controllers::{Running, builder, config_map, merge, timeouts, value_of},
    toys::{self, READY, ToyStatus, Widget, widget},
};

const PARENTS: u32 = 200;
const SHORT_RUN: u32 = 1000;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

fn wanted(parent: &Widget) -> impl Iterator<Item = (String, String)> {
    (0..parent.spec.size % 4).map(|at| (format!("{}-{at}", parent.name_any()), parent.spec.size.to_string()))
}

fn launch(rig: &Rig) -> (SharedControllerFactory, Running) {
    let seconds = Duration::from_secs;
    let bounds = Timeouts { request: seconds(3), watch: seconds(3), shutdown: seconds(1), ..timeouts() };
    let quick =
        KindOptions::new().page_size(50).backoff(Backoff::exponential(Duration::from_millis(5), seconds(2)));
    let factory = builder(&rig.ns).timeouts(bounds).kind::<Widget>(quick).build(rig.proxy.client().unwrap());
    let (widgets, apply) = (
        factory.controller::<Widget>(),
        factory.apply().with_cache_types(&factory.controller::<ConfigMap>()),
    );
    widgets.on_remove("tidy", async |_, _| Ok(None)).unwrap();
    let generate = async |parent: Arc<Widget>, status| {
        let children = wanted(&parent)
            .fold(ObjectSet::new(), |set, (name, value)| set.with(&config_map("", &name, &value)));
        Ok((children, ToyStatus { size: parent.spec.size, ..status }))
    };
    toys::register_widget_generating_handler(
        &widgets,
        apply,
        READY,
        "parts",
        generate,
        GeneratingHandlerOptions::default(),
    );
    let running = Running::spawn(&factory);
    (factory, running)
}

/// One action by somebody else. It may well find its object missing, or already there.
async fn meddle(rig: &Rig, random: &mut fastrand::Rng) -> &'static str {
    let (widgets, config_maps) =
        (rig.outsider.controller::<Widget>(), rig.outsider.controller::<ConfigMap>());
    let (parent, size) = (format!("p{}", random.u32(..PARENTS)), random.u8(..));
    let (child, patch, delete) =
        (format!("{parent}-{}", random.u8(..3)), PatchParams::default(), DeleteParams::default());
    let (name, result) = match random.u8(..10) {
        0..4 => (
            "edit",
            widgets.patch(&rig.ns, &parent, &merge(json!({"spec": {"size": size}})), &patch).await.map(drop),
        ),
        4 => ("delete", widgets.delete(&rig.ns, &parent, &delete).await),
        5..8 => ("create", widgets.create(&widget(&rig.ns, &parent, size)).await.map(drop)),
        8 => (
            "tamper",
            config_maps
                .patch(&rig.ns, &child, &merge(json!({"data": {"value": "x"}})), &patch)
                .await
                .map(drop),
        ),
        _ => ("delete child", config_maps.delete(&rig.ns, &child, &delete).await),
    };
    match result {
        Ok(()) => name,
        Err(error) if error.is_not_found() || error.is_already_exists() => "no effect",
        Err(error) => panic!("{error}"),
    }
}

fn disturb(rig: &Rig, random: &mut fastrand::Rng) -> &'static str {
    let (name, requests, fault) = match random.u8(..9) {
        0 => ("fault: cut everything", Match::any(), Fault::Cut),
        1 => ("fault: cut watches", Match::watch(), Fault::Cut),
        2 => ("fault: stall", Match::any(), Fault::Stall),
        3 => (
            "fault: late events",
            Match::watch(),
            Fault::DelayEvents(Duration::from_millis(random.u64(100..1500))),
        ),
        4 => {
            ("fault: slow writes", Match::writes(), Fault::Delay(Duration::from_millis(random.u64(10..300))))
        }
        5 => ("fault: 410", Match::watch(), status(410)),
        6 => ("fault: 429", Match::any(), status(429)),
        7 => ("fault: 500", Match::any(), status(500)),
        _ => ("fault: 504 after the write", Match::writes(), Fault::StatusAfterForwarding { code: 504 }),
    };
    rig.proxy.inject(requests.times(random.usize(1..8)), fault);
    name
}

/// What is still wrong, if anything is.
async fn discrepancy(rig: &Rig, factory: &SharedControllerFactory) -> Option<String> {
    let everything = ListOptions::default();
    for kind in [ResourceType::of::<Widget>(), ResourceType::of::<ConfigMap>()] {
        let live =
            rig.outsider.dynamic_controller(&kind).list(Some(&rig.ns), &everything).await.unwrap().items;
        let cached = factory.dynamic_controller(&kind).cache().list(None, &Selector::everything());
        if !cached.is_ok_and(|cached| cached.iter().map(|object| &**object).eq(&live)) {
            return Some(format!("the cache of {kind} differs from the server"));
        }
    }
    let parents = rig.outsider.controller::<Widget>().list(Some(&rig.ns), &everything).await.unwrap().items;
    let is_done = |parent: &Widget| {
        let status = parent.status.clone().unwrap_or_default();
        parent.metadata.deletion_timestamp.is_none()
            && parent.finalizers().len() == 1
            && READY.is_true(&status)
            && status.size == parent.spec.size
    };
    if let Some(parent) = parents.iter().find(|parent| !is_done(parent)) {
        return Some(format!("{parent:?} is not done"));
    }
    let children =
        rig.outsider.controller::<ConfigMap>().list(Some(&rig.ns), &everything).await.unwrap().items;
    let owner = |child: &ConfigMap| {
        child.owner_references().iter().map(|owner| owner.uid.clone()).collect::<String>()
    };
    let found: Vec<_> =
        children.iter().map(|child| (child.name_any(), value_of(child), owner(child))).collect();
    let expected = parents
        .iter()
        .flat_map(|parent| wanted(parent).map(|(name, value)| (name, value, parent.uid().unwrap())));
    let expected: Vec<_> = expected.collect();
    let odd = found
        .iter()
        .find(|child| !expected.contains(child))
        .or(expected.iter().find(|child| !found.contains(child)));
    odd.map(|child| format!("the child {child:?} is missing or unwanted"))
}

async fn settle(rig: &Rig, factory: &SharedControllerFactory, moment: &str) {
    rig.proxy.clear();
    let check = async || discrepancy(rig, factory).await.is_none().then_some(());
    if eventually_within(Duration::from_secs(120), "calm", check).await.is_err() {
        panic!("{moment}: {:?}", discrepancy(rig, factory).await);
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    println!(
        "{moment}: {}",
        status.lines().find(|line| line.starts_with("VmRSS")).unwrap_or("VmRSS unknown")
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_chaos_the_cache_equals_the_server_and_exactly_the_wanted_children_exist() {
    let (rig, mut random) = (Rig::new().await, fastrand::Rng::with_seed(setting("CHAOS_SEED").unwrap_or(1)));
    for parent in 0..PARENTS {
        rig.outsider
            .controller::<Widget>()
            .create(&widget(&rig.ns, &format!("p{parent}"), random.u8(..)))
            .await
            .unwrap();
    }
    let (mut factory, mut running) = launch(&rig);
    settle(&rig, &factory, "at the start").await;

    let (began, length, mut done) = (Instant::now(), setting("CHAOS_SECONDS"), BTreeMap::<&str, u32>::new());
    let mut pace = tokio::time::interval(Duration::from_millis(10));
    for step in 1.. {
        if length.map_or(step > SHORT_RUN, |seconds| began.elapsed().as_secs() >= seconds) {
            break;
        }
        pace.tick().await;
        // The last steps of each thousand have no restart, which would hide a cache that has gone wrong.
        let what = match random.u16(..300) {
            0..2 if step % 1000 < 600 => {
                let killed = random.bool();
                killed.then(|| factory.abort());
                drop(running.stop().await);
                (factory, running) = launch(&rig);
                if killed { "restart: killed" } else { "restart: drained" }
            }
            2..10 => disturb(&rig, &mut random),
            _ => meddle(&rig, &mut random).await,
        };
        *done.entry(what).or_default() += 1;
        if step % 5000 == 0 {
            settle(&rig, &factory, &format!("after {step} steps")).await;
        }
    }
    settle(&rig, &factory, "at the end").await;
    println!("{done:#?}");
    assert!(
        done.keys().any(|what| what.starts_with("restart"))
            && done.keys().any(|what| what.starts_with("fault"))
    );
}
