use std::collections::{BTreeMap, BTreeSet};

use futures::FutureExt;
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::advance;

use super::*;

const MS: Duration = Duration::from_millis(1);

fn take(queue: &Queue<u8>) -> Option<Work<u8>> {
    tokio::task::unconstrained(queue.next()).now_or_never().flatten()
}

fn drain(queue: &Queue<u8>) -> Vec<u8> {
    std::iter::from_fn(|| take(queue).map(|work| *work)).collect()
}

#[tokio::test(start_paused = true)]
async fn fresh_keys_go_first_and_the_backlog_gets_every_fourth_turn() {
    let queue = Queue::default();
    (100..104).for_each(|key| queue.add_to_backlog(key));
    [1, 2, 103, 3, 4, 5, 6].into_iter().for_each(|key| queue.add(key));
    assert_eq!(drain(&queue), [1, 2, 103, 100, 3, 4, 5, 101, 6, 102]);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_worker_wakes_for_an_earlier_delay() {
    let queue = Queue::default();
    let start = Instant::now();
    queue.add_after(1, 500 * MS);
    let add = async {
        tokio::task::yield_now().await;
        queue.add_after(2, 20 * MS);
        queue.add_after(3, Duration::MAX);
    };
    let (work, ()) = tokio::join!(queue.next(), add);
    assert_eq!((*work.unwrap(), start.elapsed()), (2, 20 * MS));
}

#[tokio::test(start_paused = true)]
async fn events_during_an_outage_do_not_lengthen_the_backoff() {
    let queue = Queue::default();
    let start = Instant::now();
    let mut last_delay = Duration::ZERO;
    for _ in 0..100 {
        advance(100 * MS).await;
        queue.add(1);
        while let Some(work) = take(&queue) {
            last_delay = queue.add_rate_limited(*work);
        }
    }
    assert!(last_delay <= start.elapsed(), "{last_delay:?}");
    queue.forget(&1);
    assert_eq!(queue.add_rate_limited(1), 5 * MS);
}

#[tokio::test(start_paused = true)]
async fn shutting_down_releases_every_worker() {
    let queue = Queue::<u8>::default();
    let close = async {
        tokio::task::yield_now().await;
        queue.shut_down();
        queue.add(1);
    };
    let (first, second, ()) = tokio::join!(queue.next(), queue.next(), close);
    assert!(first.is_none() && second.is_none() && queue.is_empty());
}

#[derive(Debug, Clone)]
enum Step {
    Add(u8),
    AddToBacklog(u8),
    AddAfter(u8, u32),
    Fail(u8),
    Forget(u8),
    Take,
    Finish(u8),
    Wait(u32),
}

fn step() -> impl Strategy<Value = Step> {
    let key = || 0..5u8;
    prop_oneof![
        key().prop_map(Step::Add),
        key().prop_map(Step::AddToBacklog),
        (key(), 1..40u32).prop_map(|(key, delay)| Step::AddAfter(key, delay)),
        key().prop_map(Step::Fail),
        key().prop_map(Step::Forget),
        Just(Step::Take),
        Just(Step::Take),
        key().prop_map(Step::Finish),
        (1..25u32).prop_map(Step::Wait),
    ]
}

/// Checks each answer of the queue against plain sets of what is owed, what runs, and what waits for a time.
async fn check(steps: Vec<Step>) {
    let queue = Queue::new(Backoff::exponential(4 * MS, 32 * MS));
    let mut owed = BTreeSet::new();
    let mut running = BTreeMap::new();
    let (mut timers, mut failures) = (BTreeMap::<u8, u32>::new(), BTreeMap::<u8, (u32, u32)>::new());
    let mut now = 0;
    let finale = [Step::Wait(100)]
        .into_iter()
        .chain((0..12).flat_map(|_| (0..5).map(Step::Finish).chain([Step::Take])));
    for step in steps.into_iter().chain(finale) {
        let mut set_timer = |key, due: u32| {
            timers.entry(key).and_modify(|old| *old = due.min(*old)).or_insert(due);
        };
        match step {
            Step::Add(key) => {
                queue.add(key);
                owed.insert(key);
            }
            Step::AddToBacklog(key) => {
                queue.add_to_backlog(key);
                owed.insert(key);
            }
            Step::AddAfter(key, delay) => {
                queue.add_after(key, delay * MS);
                set_timer(key, now + delay);
            }
            Step::Fail(key) => {
                let (count, due) = failures.entry(key).or_default();
                if now >= *due {
                    (*count, *due) = (*count + 1, now + (4 << (*count).min(3)));
                }
                assert_eq!(
                    (queue.add_rate_limited(key), queue.num_requeues(&key)),
                    ((*due - now) * MS, *count)
                );
                set_timer(key, *due);
            }
            Step::Forget(key) => {
                queue.forget(&key);
                failures.remove(&key);
            }
            Step::Finish(key) => drop(running.remove(&key)),
            Step::Wait(time) => {
                advance(time * MS).await;
                now += time;
            }
            Step::Take => {
                owed.extend(timers.extract_if(.., |_, due| *due <= now).map(|(key, _)| key));
                match take(&queue) {
                    Some(work) => {
                        assert!(owed.remove(&*work), "a key ran that was not owed a run");
                        assert!(running.insert(*work, work).is_none(), "a key ran twice at once");
                    }
                    None => assert!(owed.iter().all(|key| running.contains_key(key)), "a key was lost"),
                }
            }
        }
    }
    assert!(owed.is_empty() && timers.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_owed_run_happens_once_and_never_early_or_in_parallel(steps in prop::collection::vec(step(), 0..80)) {
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(check(steps));
    }
}
