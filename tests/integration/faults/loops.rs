use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_testenv::Match;
use tokio::time::Instant;

use super::Rig;
use crate::{
    controllers::{Journal, config_map, start, value_of},
    logs::Logs,
    toys::{self, READY, ToyStatus, Widget, note_runs, resize, widget},
};

fn gaps(times: &[Instant]) -> Vec<u128> {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect()
}

#[tokio::test]
async fn our_own_status_write_does_not_cut_a_backoff_short_and_an_idle_key_writes_nothing() {
    let (rig, failures) = (Rig::new().await, Journal::new());
    let (widgets, journal) = (rig.factory.controller::<Widget>(), failures.clone());
    toys::register_widget_status_handler(&widgets, READY, "vary", async move |widget, status| {
        if widget.name_any() == "idle" {
            return Ok(status);
        }
        journal.push(Instant::now());
        Err(format!("failure {}", journal.all().len()).into())
    });
    let _running = start(&rig.factory).await;
    for name in ["failing", "idle"] {
        rig.outsider.controller::<Widget>().create(&widget(&rig.ns, name, 1)).await.unwrap();
    }
    let gaps = gaps(&failures.until(|all| all.len() >= 9).await);
    assert!(gaps.iter().zip(0..).all(|(gap, earlier)| *gap >= 5 << earlier), "{gaps:?}");
    assert!(rig.proxy.count(Match::writes().path_contains("failing")) >= 8);
    assert_eq!(rig.proxy.count(Match::writes().path_contains("idle")), 1);
}

#[tokio::test]
async fn a_status_that_differs_on_every_run_is_slowed_down_until_a_real_change() {
    let (logs, rig, runs) = (Logs::capture(), Rig::new().await, Journal::new());
    let journal = runs.clone();
    toys::register_widget_status_handler(
        &rig.factory.controller::<Widget>(),
        NoCondition,
        "count",
        async move |widget, status| {
            journal.push(Instant::now());
            Ok(ToyStatus { size: widget.spec.size, note: journal.all().len().to_string(), ..status })
        },
    );
    let _running = start(&rig.factory).await;
    rig.outsider.controller::<Widget>().create(&widget(&rig.ns, "a", 1)).await.unwrap();
    let gaps = gaps(&runs.until(|all| all.len() >= 10).await);
    assert!(gaps[6] >= 250 && gaps[7] >= 500 && gaps[8] >= 1000, "{gaps:?}");
    logs.has(&["WARN", "the status differs on every run", &format!("{}/a", rig.ns)]).await;
    resize(&rig.outsider, &rig.ns, "a", 2).await;
    // At the old pace, these would take minutes.
    runs.until(|all| all.len() >= 17).await;
}

#[tokio::test]
async fn two_controllers_that_undo_each_other_slow_down() {
    let (logs, rig) = (Logs::capture(), Rig::new().await);
    let (rival, writes) = (crate::controllers::factory(&rig.ns).await, Journal::new());
    let mut running = Vec::new();
    for (factory, wanted) in [(&rig.factory, "ours"), (&rival, "theirs")] {
        let (config_maps, journal) = (factory.controller::<ConfigMap>(), writes.clone());
        config_maps.clone().on_change("insist", async move |key, found| {
            if found.is_some_and(|found| value_of(&found) != wanted) {
                config_maps.update(&config_map(key.namespace().unwrap(), key.name(), wanted)).await?;
                (wanted == "ours").then(|| journal.push(Instant::now()));
            }
            Ok(None)
        });
        running.push(start(factory).await);
    }
    rig.outsider.controller::<ConfigMap>().create(&config_map(&rig.ns, "prize", "")).await.unwrap();
    logs.has(&["WARN", "keeps writing", &format!("{}/prize", rig.ns)]).await;
    writes.take();
    let later = writes.until(|all| all.len() >= 5).await;
    assert!(later[4] - later[0] >= Duration::from_millis(2500), "{:?}", gaps(&later));
}

#[tokio::test]
async fn a_hundred_events_during_an_outage_do_not_inflate_the_backoff() {
    let (rig, attempts) = (Rig::new().await, Journal::new());
    let (widgets, config_maps) = (rig.factory.controller::<Widget>(), rig.factory.controller::<ConfigMap>());
    let (cache, journal) = (config_maps.cache(), attempts.clone());
    widgets.on_change("fail", async move |_, _| {
        cache.list(None, &Selector::everything())?;
        journal.push(run::attempt().unwrap());
        Err("it broke".into())
    });
    let _running = start(&rig.factory).await;
    let began = Instant::now();
    widgets.create(&widget(&rig.ns, "a", 1)).await.unwrap();
    for number in 0..100 {
        let before = attempts.all().len();
        config_maps.create(&config_map(&rig.ns, &format!("c{number}"), "")).await.unwrap();
        attempts.until(|all| all.len() > before).await;
    }
    let delay = Backoff::default().delay(attempts.all().pop().unwrap() - 1);
    assert!(delay <= began.elapsed() + Duration::from_millis(5), "{delay:?} after {:?}", began.elapsed());
}

#[tokio::test]
async fn a_key_that_only_reads_is_never_slowed_down() {
    let rig = Rig::new().await;
    let widgets = rig.factory.controller::<Widget>();
    let runs = note_runs(&widgets);
    let (logs, _running) = (Logs::capture(), start(&rig.factory).await);
    widgets.create(&widget(&rig.ns, "a", 0)).await.unwrap();
    for size in 1..=50 {
        resize(&rig.outsider, &rig.ns, "a", size).await;
        runs.has(format!("a={size}")).await;
    }
    assert!(logs.lines(&["WARN"]).is_empty());
}
