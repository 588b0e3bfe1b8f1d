//! Workers under handlers that never wait, or never return.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use remuda_generic::{prelude::*, queue::Queue, work};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};
use tokio_util::sync::CancellationToken;

use crate::{
    controllers::{Journal, builder, start, timeouts},
    support::env,
    toys::{self, Widget, resize, setup, widget},
};

const STUCK: Duration = Duration::from_millis(200);

/// The most keys that ran while a byte crossed a socket, in ten crossings during the work.
async fn most_keys_between_polls(runs: &AtomicUsize) -> usize {
    while runs.load(Ordering::Relaxed) == 0 {
        tokio::task::yield_now().await;
    }
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let mut most = 0;
    for _ in 0..10 {
        let before = runs.load(Ordering::Relaxed);
        let (read, written) = tokio::join!(biased; far.read_u8(), near.write_u8(1));
        read.and(written).unwrap();
        most = most.max(runs.load(Ordering::Relaxed) - before);
    }
    most
}

#[tokio::test(flavor = "current_thread")]
async fn handlers_that_never_wait_leave_the_thread_to_io_between_keys() {
    let (ns, factory, _) = setup().await;
    let widgets = factory.controller::<Widget>();
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    widgets.on_change("busy", async move |_, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(None)
    });
    (0..1500).for_each(|key| widgets.enqueue(&ns, &key.to_string()));
    let shutdown = async {
        let most = most_keys_between_polls(&runs).await;
        assert!((1..=3).contains(&most), "{most}");
    };
    factory.run(shutdown).await.unwrap();
    assert!(runs.load(Ordering::Relaxed) < 50, "{runs:?}");
}

#[tokio::test(flavor = "current_thread")]
async fn a_loop_of_your_own_leaves_the_thread_to_io_between_keys() {
    let queue = Queue::default();
    (0..1500).for_each(|key| queue.add(key));
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let reconcile = async move |_: u32| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(())
    };
    let shutdown = async {
        let most = most_keys_between_polls(&runs).await;
        assert!((1..=3).contains(&most), "{most}");
    };
    work::run(shutdown, "busy", &queue, work::RunOptions::new(), reconcile).await.unwrap();
    assert!(runs.load(Ordering::Relaxed) < 50, "{runs:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn quick_keys_without_end_leave_several_threads_to_io_too() {
    let queue = Queue::default();
    (0..100).for_each(|key| queue.add(key));
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let endless = queue.clone();
    let reconcile = async move |key: u32| {
        counter.fetch_add(1, Ordering::Relaxed);
        endless.add(key);
        Ok(())
    };
    let crossings = tokio::spawn(async move { most_keys_between_polls(&runs).await });
    let shutdown = async { assert!(crossings.await.is_ok()) };
    work::run(shutdown, "busy", &queue, work::RunOptions::new(), reconcile).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn runs_that_never_wait_still_use_every_thread() {
    let queue = Queue::default();
    (0..200).for_each(|key| queue.add(key));
    let marks = Journal::new();
    let journal = marks.clone();
    let reconcile = async move |_: u32| {
        journal.push(1);
        std::thread::sleep(Duration::from_millis(20));
        journal.push(-1);
        Ok(())
    };
    let shutdown = async { drop(marks.until(|all| all.len() == 400).await) };
    work::run(shutdown, "busy", &queue, work::RunOptions::new(), reconcile).await.unwrap();
    let marks = marks.all();
    assert_eq!((200..400).map(|end| marks[..end].iter().sum::<i32>()).max(), Some(4));
}

#[tokio::test(flavor = "multi_thread")]
async fn stuck_runs_leave_their_places_to_other_keys_but_keep_their_own() {
    let (ns, _, outsider) = setup().await;
    let bounds = Timeouts { stuck: STUCK, ..timeouts() };
    let factory = builder(&ns).timeouts(bounds).connect(env().await.config()).await.unwrap();
    let widgets = factory.controller::<Widget>();
    let runs = toys::note_runs(&widgets);
    let release = CancellationToken::new();
    let _release_on_failure = release.clone().drop_guard();
    let released = release.clone();
    widgets.on_change("hang", async move |key, _| {
        if key.name().starts_with("waits") {
            released.cancelled().await;
        }
        while key.name().starts_with("blocks") && !released.is_cancelled() {
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(10)));
        }
        Ok(None)
    });
    let running = start(&factory).await;
    for name in ["waits", "blocks"].iter().flat_map(|how| (0..6).map(move |number| format!("{how}{number}")))
    {
        widgets.create(&widget(&ns, &name, 1)).await.unwrap();
        runs.has(format!("{name}=1")).await;
    }
    resize(&outsider, &ns, "waits0", 2).await;
    outsider.controller::<Widget>().create(&widget(&ns, "fine", 1)).await.unwrap();
    assert_eq!(runs.has("fine=1").await.len(), 13);
    release.cancel();
    runs.has("waits0=2").await;
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_run_of_your_own_loop_leaves_its_place_but_keeps_its_key() {
    let queue = Queue::default();
    queue.add("stuck");
    let runs = Journal::new();
    let journal = runs.clone();
    let reconcile = async move |key| {
        journal.push(key);
        if key == "stuck" { pending().await } else { Ok(()) }
    };
    let shutdown = async {
        runs.until(|all| !all.is_empty()).await;
        queue.add("stuck");
        queue.add("fine");
        runs.until(|all| all.len() >= 2).await;
    };
    let options = work::RunOptions::new().workers(1).stuck(STUCK).grace(Duration::ZERO);
    work::run(shutdown, "own", &queue, options, reconcile).await.unwrap_err();
    assert_eq!(runs.all(), ["stuck", "fine"]);
}
