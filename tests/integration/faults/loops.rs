use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use remuda_generic::prelude::*;
use remuda_testenv::Match;
use serde_json::json;
use tokio::time::Instant;

use super::Rig;
use crate::{
    controllers::{Journal, config_map, merge, start, until, value_of},
    logs::Logs,
    toys::{self, Gadget, READY, ToyStatus, Widget, note_runs, resize, widget},
};

fn gaps(times: &[Instant]) -> Vec<u128> {
    times.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()).collect()
}

#[tokio::test(flavor = "multi_thread")]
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

#[tokio::test(flavor = "multi_thread")]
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

#[tokio::test(flavor = "multi_thread")]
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

#[tokio::test(flavor = "multi_thread")]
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

#[tokio::test(flavor = "multi_thread")]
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

const FIVE: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Five Widgets whose handler lists them all and writes a new status each time. Gives the name and size of each run.
async fn five_that_wake_each_other(rig: &Rig, fail: bool) -> Journal<(String, u8)> {
    let widgets = rig.factory.controller::<Widget>();
    let cache = widgets.cache();
    let runs = Journal::new();
    let journal = runs.clone();
    toys::register_widget_status_handler(&widgets, READY, "list", async move |widget, status| {
        cache.list(None, &Selector::everything())?;
        journal.push((widget.name_any(), widget.spec.size));
        let note = journal.all().len().to_string();
        if fail { Err(note.into()) } else { Ok(ToyStatus { note, ..status }) }
    });
    for name in FIVE {
        rig.outsider.controller::<Widget>().create(&widget(&rig.ns, name, 1)).await.unwrap();
    }
    runs
}

fn an_hour() -> Backoff {
    Backoff::from_fn(|_| Duration::from_secs(3600))
}

fn an_hour_of_backoff(builder: remuda_generic::FactoryBuilder) -> remuda_generic::FactoryBuilder {
    builder.kind::<Widget>(KindOptions::new().backoff(an_hour()))
}

/// Waits until nothing has been added to `journal` for `quiet`, and gives its length.
async fn after_a_lull<T: Clone + std::fmt::Debug>(journal: &Journal<T>, quiet: Duration) -> usize {
    let mut last = (0, Instant::now());
    until("a lull", async || {
        let length = journal.all().len();
        if length != last.0 || length == 0 {
            last = (length, Instant::now());
        }
        last.1.elapsed() >= quiet
    })
    .await;
    last.0
}

/// Runs `check` with one worker, so that the five keys take turns, and with one for each.
async fn in_turn_and_at_once(options: KindOptions, check: impl AsyncFn(Rig, usize)) {
    let with = async |workers| {
        let options = options.clone().workers(workers);
        check(Rig::with(|builder| builder.kind::<Widget>(options)).await, workers).await
    };
    tokio::join!(with(1), with(FIVE.len()));
}

/// A round ends when each key has run. The others may run again while one key's write is slow, so the rounds bound the
/// number of runs only where the keys take turns. They count from the last outside cause, which is a key's first run.
#[track_caller]
fn assert_rounds(runs: &[(String, u8)], workers: usize, most: usize) {
    let order: String = runs.iter().map(|(name, _)| name.as_str()).collect();
    let counted = &order[FIVE.iter().map(|name| order.find(name).unwrap()).max().unwrap()..];
    let (mut rounds, mut round) = (0, HashSet::new());
    for name in counted.chars() {
        rounds += usize::from(round.is_empty());
        round.insert(name);
        if round.len() == FIVE.len() {
            round.clear();
        }
    }
    assert!(rounds <= most, "{rounds} rounds: {order}");
    assert!(workers > 1 || counted.len() <= FIVE.len() * most, "{} runs: {order}", counted.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_wake_each_other_with_new_statuses_are_held_as_one_alone_is() {
    in_turn_and_at_once(KindOptions::new(), async |rig, workers| {
        let runs = five_that_wake_each_other(&rig, false).await;
        let _running = start(&rig.factory).await;
        // One key alone has run 11 times before it first waits for 4 s.
        let count = after_a_lull(&runs, Duration::from_secs(3)).await;
        assert_rounds(&runs.all()[..count], workers, 15);
        resize(&rig.outsider, &rig.ns, "a", 2).await;
        // At the old pace, these would take minutes.
        runs.until(|all| all.len() >= count + 5 * 6).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn failing_keys_that_wake_each_other_wait_for_their_backoff_or_for_somebody_else() {
    in_turn_and_at_once(KindOptions::new().backoff(an_hour()), async |rig, workers| {
        let runs = five_that_wake_each_other(&rig, true).await;
        let _running = start(&rig.factory).await;
        let count = after_a_lull(&runs, Duration::from_secs(2)).await;
        assert_rounds(&runs.all()[..count], workers, 11);
        resize(&rig.outsider, &rig.ns, "a", 2).await;
        runs.until(|all| FIVE.iter().all(|name| all[count..].iter().any(|run| run.0 == *name))).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_do_not_set_a_loop_of_failing_keys_going_again() {
    in_turn_and_at_once(KindOptions::new(), async |rig, workers| {
        let runs = five_that_wake_each_other(&rig, true).await;
        let _running = start(&rig.factory).await;
        // One key alone has run 11 times before it first waits for 5 s.
        let count = after_a_lull(&runs, Duration::from_secs(3)).await;
        assert_rounds(&runs.all()[..count], workers, 20);
        assert!(count <= 5 * 20, "{count}");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn somebody_else_s_change_is_not_taken_for_a_write_of_ours_that_is_on_its_way() {
    let rig = Rig::with(an_hour_of_backoff).await;
    let runs = five_that_wake_each_other(&rig, true).await;
    let _running = start(&rig.factory).await;
    let count = after_a_lull(&runs, Duration::from_secs(2)).await;
    let widgets = rig.factory.controller::<Widget>();
    let hold = rig.proxy.hold(Match::writes());
    widgets.enqueue(&rig.ns, "a");
    hold.arrived().await.unwrap();
    // No later write gets through, so nothing but this change can wake the others.
    rig.proxy.inject(Match::writes(), super::status(500));
    resize(&rig.outsider, &rig.ns, "a", 2).await;
    until("the change", async || widgets.cache().get(&rig.ns, "a").unwrap().unwrap().spec.size == 2).await;
    hold.release();
    runs.until(|all| FIVE.iter().all(|name| all[count + 1..].iter().any(|run| run.0 == *name))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_kinds_that_outbid_each_other_are_held() {
    let logs = Logs::capture();
    let (ns, factory, outsider) = toys::setup().await;
    let widgets = factory.controller::<Widget>();
    let gadgets = factory.controller::<Gadget>();
    let bids = Journal::new();
    let journal = bids.clone();
    let outbid = move |own: ToyStatus, other: Option<&ToyStatus>| {
        let size = other.map_or(0, |other| other.size) + 1;
        if size <= own.size {
            return own;
        }
        journal.push(size);
        ToyStatus { size, ..own }
    };
    let (cache, name, bid) = (gadgets.cache(), ns.clone(), outbid.clone());
    toys::register_widget_status_handler(&widgets, NoCondition, "bid", async move |_, own| {
        Ok(bid(own, cache.get(&name)?.as_ref().and_then(|other| other.status.as_ref())))
    });
    let (cache, home) = (widgets.cache(), ns.clone());
    toys::register_gadget_status_handler(&gadgets, NoCondition, "bid", async move |_, own| {
        Ok(outbid(own, cache.get(&home, "a")?.as_ref().and_then(|other| other.status.as_ref())))
    });
    outsider.controller::<Widget>().create(&widget(&ns, "a", 1)).await.unwrap();
    outsider.controller::<Gadget>().create(&toys::gadget(&ns, 1)).await.unwrap();
    let _running = start(&factory).await;
    let count = after_a_lull(&bids, Duration::from_secs(3)).await;
    assert!(count <= 2 * 28, "{count}");
    logs.has(&["WARN", "slowed down"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_chain_that_settles_is_not_slowed_down() {
    let logs = Logs::capture();
    let rig = Rig::with(an_hour_of_backoff).await;
    let widgets = rig.factory.controller::<Widget>();
    let cache = widgets.cache();
    // Each takes the size of the one before it, and fails while there is none.
    toys::register_widget_status_handler(&widgets, READY, "follow", async move |widget, status| {
        let all = cache.list(None, &Selector::everything())?;
        let size = match all.iter().rfind(|other| other.name_any() < widget.name_any()) {
            Some(before) => before.status.as_ref().map_or(0, |status| status.size),
            None => widget.spec.size,
        };
        if size == 0 { Err("not yet".into()) } else { Ok(ToyStatus { size, ..status }) }
    });
    for place in 10..40 {
        rig.outsider.controller::<Widget>().create(&widget(&rig.ns, &format!("w{place}"), 0)).await.unwrap();
    }
    let _running = start(&rig.factory).await;
    for size in 1..=10 {
        resize(&rig.outsider, &rig.ns, "w10", size.into()).await;
        toys::status_where(&rig.outsider, &rig.ns, "w39", |status| status.size == size).await;
    }
    assert_eq!(logs.lines(&["WARN"]), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_recovers_runs_the_failing_keys_that_it_no_longer_woke() {
    let rig = Rig::with(an_hour_of_backoff).await;
    let widgets = rig.factory.controller::<Widget>();
    let client = widgets.clone();
    let repaired = Arc::new(AtomicBool::new(false));
    let is_repaired = repaired.clone();
    let runs = Journal::new();
    let journal = runs.clone();
    widgets.on_change("count", async move |key, _| {
        client.cache().list(None, &Selector::everything())?;
        let works = is_repaired.load(Ordering::Relaxed);
        journal.push((key.name().to_owned(), works));
        let count = if works { 0 } else { journal.all().len() };
        let patch = merge(json!({"metadata": {"annotations": {"count": count.to_string()}}}));
        client.patch(key.namespace().unwrap(), key.name(), &patch, &PatchParams::default()).await?;
        if works { Ok(None) } else { Err("it broke".into()) }
    });
    for name in ["a", "b"] {
        rig.outsider.controller::<Widget>().create(&widget(&rig.ns, name, 1)).await.unwrap();
    }
    let _running = start(&rig.factory).await;
    assert!(after_a_lull(&runs, Duration::from_secs(2)).await <= 2 * 11);
    repaired.store(true, Ordering::Relaxed);
    // A timer, unlike an enqueue, carries the key's laps on.
    widgets.enqueue_after(&rig.ns, "a", Duration::from_millis(1));
    runs.has(("b".to_owned(), true)).await;
}
