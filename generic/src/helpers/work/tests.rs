use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::*;
use crate::Backoff;

const SECOND: Duration = Duration::from_secs(1);

/// Runs `keys` for `seconds`, with a backoff of one second. Gives each call's key and the second at which it began.
async fn calls<Fut>(
    keys: &[&'static str],
    seconds: u32,
    options: RunOptions,
    reconcile: impl FnOnce(&'static str) -> Fut + Clone + Send + Sync + 'static,
) -> (Vec<(&'static str, u64)>, Result<(), RunError>)
where
    Fut: Future<Output = Result<(), HandlerError>> + Send + 'static,
{
    let queue = Queue::new(Backoff::from_fn(|_| SECOND));
    let started = Instant::now();
    keys.iter().for_each(|key| queue.add(*key));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let journal = seen.clone();
    let noting = move |key| {
        journal.lock().push((key, started.elapsed().as_secs()));
        reconcile(key)
    };
    let outcome = run(sleep(SECOND * seconds + SECOND / 2), "test", &queue, options, noting).await;
    (seen.lock().clone(), outcome)
}

#[tokio::test(start_paused = true)]
async fn a_failing_key_is_given_up_and_comes_back_by_itself() {
    let options = RunOptions::new().max_retries(2);
    let (seen, outcome) = calls(&["a"], 700, options, async |_| Err("no".into())).await;
    assert_eq!((seen, outcome), ([0, 1, 2, 602, 603, 604].map(|second| ("a", second)).to_vec(), Ok(())));
}

#[tokio::test(start_paused = true)]
async fn each_outcome_has_its_own_retries() {
    let reconcile = async |key| match key {
        "done" => Ok(()),
        "skip" => Err(HandlerError::skip()),
        "later" => Err(HandlerError::retry_after(SECOND * 300)),
        "missing" => Err(ClientError::not_found("missing").into()),
        "conflict" => Err(ClientError::conflict("conflict").into()),
        _ => panic!("on purpose"),
    };
    let keys = ["done", "skip", "later", "missing", "conflict", "panic"];
    let (seen, _) = calls(&keys, 900, RunOptions::new().max_retries(1).revisit_after(None), reconcile).await;
    assert_eq!(keys.map(|key| seen.iter().filter(|call| call.0 == key).count()), [1, 1, 4, 2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn shutdown_lets_the_running_keys_finish_and_starts_no_other() {
    let started = Instant::now();
    let slow = async |_| {
        sleep(SECOND * 10).await;
        Ok(())
    };
    let (seen, outcome) = calls(&["a", "b", "c", "d", "e"], 11, RunOptions::new().workers(2), slow).await;
    assert_eq!((seen, outcome), (vec![("a", 0), ("b", 0), ("c", 10), ("d", 10)], Ok(())));
    assert_eq!(started.elapsed(), SECOND * 20);
}

#[tokio::test(start_paused = true)]
async fn routines_are_told_to_stop_and_waited_for() {
    let (started, tidy) = (Instant::now(), async |stop: CancellationToken| {
        stop.cancelled().await;
        sleep(SECOND * 3).await;
    });
    let options = RunOptions::new().routine(async |_| panic!("on purpose")).routine(tidy);
    assert_eq!(calls(&["a"], 5, options, async |_| Ok(())).await, (vec![("a", 0)], Ok(())));
    assert_eq!(started.elapsed().as_secs(), 8);
}

#[tokio::test(start_paused = true)]
async fn what_outlasts_the_grace_period_is_named() {
    let options = RunOptions::new().grace(SECOND).routine(|_| std::future::pending());
    let (_, outcome) = calls(&["a"], 1, options, |_| std::future::pending()).await;
    let running = vec!["test a".into(), "test routine 1".into()];
    assert_eq!(outcome, Err(RunError::GraceExceeded { grace: SECOND, running }));
}

#[tokio::test(start_paused = true)]
async fn stuck_runs_are_replaced_up_to_the_bound() {
    let keys: Vec<&'static str> = (0..200).map(|key| &*key.to_string().leak()).collect();
    let (seen, _) = calls(&keys, 3600, RunOptions::new(), |_| std::future::pending()).await;
    let seconds: Vec<_> = seen.iter().map(|call| call.1).collect();
    assert_eq!(seconds, (0..105).map(|run| run / 5 * 60).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn the_pool_shrinks_again_when_a_stuck_run_returns() {
    let reconcile = async |key| {
        sleep(SECOND * if key == "slow" { 70 } else { 20 }).await;
        Ok(())
    };
    let (seen, _) = calls(&["slow", "a", "b", "c"], 200, RunOptions::new().workers(1), reconcile).await;
    assert_eq!(seen, [("slow", 0), ("a", 60), ("b", 80), ("c", 100)]);
}
