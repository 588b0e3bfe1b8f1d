//! Times the reads of a Rust contender's cache of Deployments with criterion.
//!
//! The environment names the contender (`BENCH_CONTENDER`) and the number of objects (`BENCH_OBJECTS`). The arguments
//! are criterion's.
#![allow(
    clippy::expect_used,
    reason = "criterion's closures cannot return an error, and a wrong answer must fail"
)]

use std::{
    hint::black_box,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use criterion::{BenchmarkGroup, Criterion, SamplingMode, measurement::WallTime};
use futures::TryStreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, Client};
use kube_runtime::{
    WatchStreamExt,
    reflector::{self, ObjectRef},
    watcher,
};
use remuda_benches::protocol::{SUITE, config};
use remuda_generic::{CacheOf, prelude::*};
use tokio::runtime::Runtime;

/// How many objects the gets of objects in use go round.
const IN_USE: usize = 100;
/// How many reads of objects not in use are timed at a stretch.
const STRETCH: usize = 100;

type Group<'a> = BenchmarkGroup<'a, WallTime>;

fn main() -> Result<()> {
    let contender = std::env::var("BENCH_CONTENDER").context("set BENCH_CONTENDER")?;
    let objects = std::env::var("BENCH_OBJECTS").context("set BENCH_OBJECTS")?.parse()?;
    let runtime = Runtime::new()?;
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();
    let mut group = criterion.benchmark_group("reads");
    group.sampling_mode(SamplingMode::Flat);
    match contender.as_str() {
        "remuda" => remuda(&runtime, &mut group, objects)?,
        other => kube(&runtime, &mut group, objects, other.ends_with("stripped"))?,
    }
    group.finish();
    Ok(())
}

/// Times `read` on each input in turn, round and round.
fn in_turn<T>(group: &mut Group<'_>, name: &str, inputs: &[T], read: impl Fn(&T)) {
    let mut inputs = inputs.iter().cycle();
    group.bench_function(name, |bencher| bencher.iter(|| inputs.next().map(&read)));
}

/// Times `read` on each input once for each cache, and fills a new cache, untimed, when they are used up.
/// `between` runs, untimed, after each stretch, and is told its length.
fn once_each<T>(
    group: &mut Group<'_>,
    name: &str,
    runtime: &Runtime,
    options: &KindOptions,
    inputs: &[T],
    read: impl Fn(&Filled, &T),
    mut between: impl FnMut(usize),
) {
    let (mut filled, mut unread) = (None, &inputs[..0]);
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            let (mut left, mut spent) = (count as usize, Duration::ZERO);
            while left > 0 {
                if unread.is_empty() {
                    (filled, unread) =
                        (Some(Filled::new(runtime, options.clone()).expect("a new cache")), inputs);
                }
                let (batch, filled) =
                    (left.min(unread.len()).min(STRETCH), filled.as_ref().expect("a cache"));
                let start = Instant::now();
                unread[..batch].iter().for_each(|input| read(filled, input));
                spent += start.elapsed();
                between(batch);
                (left, unread) = (left - batch, &unread[batch..]);
            }
            spent
        });
    });
}

struct Filled {
    factory: SharedControllerFactory,
    cache: CacheOf<Deployment>,
}

impl Filled {
    fn new(runtime: &Runtime, options: KindOptions) -> Result<Self> {
        runtime.block_on(async {
            let factory =
                SharedControllerFactory::builder().defaults(options).connect(config().await?).await?;
            let (cache, running) = (factory.controller::<Deployment>().cache(), factory.clone());
            tokio::spawn(async move { running.run(std::future::pending()).await });
            factory.ready().await?;
            Ok(Self { factory, cache })
        })
    }

    fn get(&self, (namespace, name): &(String, String)) {
        assert!(black_box(self.cache.get(namespace, name)).is_ok_and(|found| found.is_some()));
    }

    fn list(&self, selector: &Selector, matches: usize) {
        assert!(black_box(self.cache.list(None, selector)).is_ok_and(|found| found.len() == matches));
    }
}

impl Drop for Filled {
    fn drop(&mut self) {
        self.factory.abort();
    }
}

fn remuda(runtime: &Runtime, group: &mut Group<'_>, objects: usize) -> Result<()> {
    let whole = KindOptions::new();
    let (filled, everything) = (Filled::new(runtime, whole.clone())?, Selector::everything());
    let mut all = filled.cache.list(None, &everything)?;
    ensure!(all.len() == objects, "the cache has {} objects, not {objects}", all.len());
    fastrand::Rng::with_seed(0).shuffle(&mut all);
    let keys: Vec<_> = all.iter().map(|one| (one.namespace().unwrap_or_default(), one.name_any())).collect();
    let texts = all.into_iter().map(|one| serde_json::to_vec(&*one)).collect::<Result<Vec<_>, _>>()?;
    let suites =
        (0..objects / 10).map(|suite| Selector::everything().equal(SUITE, &format!("suite-{suite}")));
    let suites = suites.collect::<Result<Vec<_>, _>>()?;

    // The speed of a shared machine changes from second to second, so the decodes take turns with the gets.
    for (suffix, options) in [("whole", &whole), ("stripped", &whole.clone().without_managed_fields())] {
        let (mut texts, mut decodes, mut spent) = (texts.iter().cycle(), 0, Duration::ZERO);
        once_each(group, &format!("get-cold-{suffix}"), runtime, options, &keys, Filled::get, |count| {
            let start = Instant::now();
            for text in texts.by_ref().take(count) {
                assert!(black_box(serde_json::from_slice::<Deployment>(text)).is_ok());
            }
            (decodes, spent) = (decodes + count, spent + start.elapsed());
        });
        // This is the form in which Go's benchmarks report.
        let each = spent.as_nanos() as f64 / decodes as f64;
        println!("BenchmarkReads/decode-beside-{suffix} {decodes} {each} ns/op");
    }
    let select = |filled: &Filled, suite: &Selector| filled.list(suite, 10);
    once_each(group, "selector-cold", runtime, &whole, &suites, select, |_| {});
    in_turn(group, "get", &keys[..IN_USE.min(objects)], |key| filled.get(key));
    in_turn(group, "selector", &suites[..1], |suite| filled.list(suite, 10));
    // The row is for repeated lists, and the first ones outlast criterion's warm-up.
    (0..3).for_each(|_| filled.list(&everything, objects));
    in_turn(group, "list", &[everything], |everything| filled.list(everything, objects));
    Ok(())
}

fn kube(runtime: &Runtime, group: &mut Group<'_>, objects: usize, strip: bool) -> Result<()> {
    let (store, writer) = reflector::store();
    runtime.block_on(async {
        let api = Api::<Deployment>::all(Client::try_from(config().await?)?);
        let events = watcher(api, watcher::Config::default()).modify(|deployment| {
            if strip {
                deployment.metadata.managed_fields = None;
            }
        });
        let mut events = pin!(events.reflect(writer));
        while !matches!(events.try_next().await?, Some(watcher::Event::InitDone) | None) {}
        anyhow::Ok(())
    })?;
    let keys: Vec<_> = store.state().iter().take(IN_USE).map(|one| ObjectRef::from_obj(&**one)).collect();
    let suite = kube::core::Selector::from_iter([(SUITE, "suite-0")]);

    in_turn(group, "get", &keys, |key| assert!(black_box(store.get(key)).is_some()));
    in_turn(group, "selector", &[suite], |suite| {
        assert_eq!(black_box(store.state_filter_selector(suite)).len(), 10)
    });
    in_turn(group, "list", &[()], |()| assert_eq!(black_box(store.state()).len(), objects));
    Ok(())
}
