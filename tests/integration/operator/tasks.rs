//! Tasks and work loops under an election.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use remuda_generic::{__private::Leadership, When, prelude::*, queue::Queue, work};
use remuda_operator::{Error, Operator};
use serde_json::json;
use tokio::sync::Semaphore;

use super::{Arena, BRISK, Operating};
use crate::controllers::{Journal, factory, start, until};

/// A work loop that notes when each key begins and ends. Between the two it takes a permit.
fn spawn_loop(
    factory: &SharedControllerFactory,
    when: When,
    permits: &Arc<Semaphore>,
) -> (Queue<&'static str>, Journal<String>) {
    let queue = Queue::default();
    let seen = Journal::new();
    let journal = seen.clone();
    let permits = permits.clone();
    let reconcile = async move |key: &'static str| {
        journal.push(format!("{key} begins"));
        permits.acquire().await?.forget();
        journal.push(format!("{key} ends"));
        Ok(())
    };
    let keys = queue.clone();
    factory.spawn("loop", when, async move |stop| {
        Ok(work::run(stop.cancelled(), "loop", &keys, work::RunOptions::new(), reconcile).await?)
    });
    (queue, seen)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_runs_only_what_runs_always_and_a_leader_drains_both_before_it_lets_go() {
    let arena = Arena::new().await;
    arena.give_to_rival(900).await;
    let factory = factory(&arena.namespace).await;
    let permits = Arc::new(Semaphore::new(1));
    let (leaders_keys, leading) = spawn_loop(&factory, When::Leading, &permits);
    let (everyones_keys, always) = spawn_loop(&factory, When::Always, &permits);
    leaders_keys.add("a");
    everyones_keys.add("a");
    let operating = Operating::spawn(Operator::new(&factory).leader_election(arena.election(BRISK)));
    always.has("a ends").await;
    assert!(leading.all().is_empty());

    arena.edit(json!({"holderIdentity": ""})).await;
    leading.has("a begins").await;
    everyones_keys.add("b");
    always.has("b begins").await;
    operating.shutdown.cancel();
    arena.renewals(2).await;
    permits.add_permits(2);
    operating.stop().await.unwrap();
    assert_eq!(leading.all(), ["a begins", "a ends"]);
    assert_eq!(always.all().last().unwrap(), "b ends");
    assert_eq!(arena.holder().await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn losing_the_lease_cancels_a_work_loop() {
    let arena = Arena::new().await;
    let factory = factory(&arena.namespace).await;
    let permits = Arc::new(Semaphore::new(0));
    let (keys, seen) = spawn_loop(&factory, When::Leading, &permits);
    keys.add("a");
    let operating = Operating::spawn(Operator::new(&factory).leader_election(arena.election(BRISK)));
    seen.has("a begins").await;
    arena.edit(json!({"holderIdentity": "rival"})).await;
    assert!(matches!(operating.ended().await, Err(Error::LeadershipLost { .. })));
    permits.add_permits(1);
    until("the loop to be dropped", async || Arc::strong_count(&permits) == 1).await;
    assert_eq!(seen.all(), ["a begins"]);
}

/// On two threads, the permit may come before the key waits for it, and so in a step that has passed the fence.
#[tokio::test(flavor = "current_thread")]
async fn the_workers_of_a_loop_stand_behind_the_fence() {
    let factory = factory(&Arena::new().await.namespace).await;
    let leads = Arc::new(AtomicBool::new(true));
    let fence = leads.clone();
    factory.fence(move || fence.load(Ordering::SeqCst)).unwrap();
    let permits = Arc::new(Semaphore::new(0));
    let (keys, seen) = spawn_loop(&factory, When::Leading, &permits);
    keys.add("a");
    let _running = start(&factory).await;
    seen.has("a begins").await;
    leads.store(false, Ordering::SeqCst);
    permits.add_permits(1);
    until("the loop to be dropped", async || Arc::strong_count(&permits) == 1).await;
    assert_eq!(seen.all(), ["a begins"]);
}
