//! Processes join, stop, die and freeze under load. No key may run in two of them at once, and the end is exact.
//!
//! `CHAOS_SECONDS` makes it run that long instead of for one of each step, and `CHAOS_SEED` picks the seed.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, UNIX_EPOCH},
};

use fastrand::Rng;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use remuda_generic::prelude::*;
use remuda_testenv::eventually_within;
use serde_json::json;
use tokio::time::sleep;

use super::Arena;
use crate::{
    controllers::{config_map, merge, value_of},
    program::Program,
    support::env,
};

const KEYS: usize = 40;
const TIMINGS: [&str; 3] = ["5000", "3000", "300"];
/// Longer than the lease duration.
const LONG_FREEZE: Duration = Duration::from_secs(7);

#[derive(Debug, Clone, Copy)]
enum Step {
    Join,
    /// A replica with plain leader election, as in a rolling update.
    JoinPlain,
    Stop,
    Kill,
    Freeze(Duration),
}

const STEPS: [Step; 8] = [
    Step::Join,
    Step::Join,
    Step::Join,
    Step::JoinPlain,
    Step::Stop,
    Step::Kill,
    Step::Freeze(Duration::from_millis(700)),
    Step::Freeze(LONG_FREEZE),
];

struct Replica {
    program: Program,
    is_plain: bool,
    /// When it was let go on after a freeze that cost it its Lease.
    thawed: Option<u128>,
}

struct Fleet<'a> {
    arena: &'a Arena,
    running: Vec<Replica>,
    ended: Vec<Replica>,
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

impl Fleet<'_> {
    async fn join(&mut self, is_plain: bool) {
        let mut args = vec!["replica", &self.arena.namespace, "--mirror"];
        args.extend(TIMINGS.into_iter().chain((!is_plain).then_some("--shard")));
        let program = Program::start(env().await.kubeconfig(), &args);
        program.stdout.has("ready").await;
        self.running.push(Replica { program, is_plain, thawed: None });
    }

    /// Replaces those that have lost their Lease, which on a busy machine any may.
    async fn keep_shards(&mut self, least: usize) {
        self.ended.extend(self.running.extract_if(.., |one| one.program.has_exited()));
        while self.running.iter().filter(|one| !one.is_plain).count() < least {
            self.join(false).await;
        }
    }

    async fn take(&mut self, step: Step, random: &mut Rng) {
        self.keep_shards(2).await;
        let shards: Vec<_> = (0..self.running.len()).filter(|at| !self.running[*at].is_plain).collect();
        let chosen = shards[random.usize(..shards.len())];
        match step {
            Step::Join if shards.len() < 5 => self.join(false).await,
            Step::JoinPlain if shards.len() == self.running.len() => self.join(true).await,
            Step::Join | Step::JoinPlain => {}
            Step::Stop | Step::Kill => {
                let mut replica = self.running.remove(chosen);
                replica.program.signal(if matches!(step, Step::Stop) { "TERM" } else { "KILL" }).await;
                replica.program.exit().await;
                self.ended.push(replica);
            }
            Step::Freeze(length) => {
                let replica = &mut self.running[chosen];
                replica.program.signal("STOP").await;
                sleep(length).await;
                let is_long = length == LONG_FREEZE;
                // One that had yet to join has lost nothing, and may rightly work until the next signal.
                let has_worked = replica.program.stdout.all().iter().any(|line| line != "ready");
                replica.thawed = (is_long && has_worked).then(|| UNIX_EPOCH.elapsed().unwrap().as_micros());
                replica.program.signal("CONT").await;
                if is_long {
                    let mut replica = self.running.remove(chosen);
                    replica.program.signal("TERM").await;
                    replica.program.exit().await;
                    self.ended.push(replica);
                }
            }
        }
    }
}

async fn load(arena: &Arena, mut random: Rng) {
    loop {
        let name = format!("key-{}", random.usize(..KEYS));
        let value = random.u32(..).to_string();
        // Each of these fails if the key is, or is not, there.
        match random.u8(..10) {
            0 => drop(arena.config_maps.delete(&name, &DeleteParams::default()).await),
            1..4 => drop(
                arena
                    .config_maps
                    .create(&Default::default(), &config_map(&arena.namespace, &name, &value))
                    .await,
            ),
            _ => drop(
                arena
                    .config_maps
                    .patch(&name, &Default::default(), &merge(json!({"data": {"value": value}})))
                    .await,
            ),
        }
        sleep(Duration::from_millis(20)).await;
    }
}

/// For each key, when each run began and took its last step, and in which process.
fn runs(replicas: &[Replica]) -> BTreeMap<String, Vec<(u128, u128, usize)>> {
    let mut runs = BTreeMap::<_, Vec<(u128, u128, usize)>>::new();
    for (process, replica) in replicas.iter().enumerate() {
        let mut late = 0;
        for line in replica.program.stdout.all() {
            let [what, key, time] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let time = time.parse().unwrap();
            if replica.thawed.is_some_and(|thawed| time >= thawed) {
                late += 1;
                continue;
            }
            let runs = runs.entry(key.to_owned()).or_default();
            match runs.last_mut() {
                Some((_, end, last)) if what == "step" && *last == process => *end = time,
                _ => runs.push((time, time, process)),
            }
        }
        // Each thread may have been frozen between two awaits, where a run prints at most three lines.
        let threads = std::thread::available_parallelism().unwrap().get();
        assert!(late <= 3 * threads, "process {process} took {late} steps after its freeze");
    }
    runs
}

#[tokio::test(flavor = "multi_thread")]
async fn through_chaos_no_key_runs_in_two_processes_at_once_and_the_end_is_exact() {
    let mut random = Rng::with_seed(setting("CHAOS_SEED").unwrap_or(1));
    let length = Duration::from_secs(setting("CHAOS_SECONDS").unwrap_or(0));
    let arena = Arena::new().await;
    let mut fleet = Fleet { arena: &arena, running: Vec::new(), ended: Vec::new() };
    fleet.keep_shards(3).await;
    let edits = load(&arena, random.fork());
    let chaos = async {
        let began = Instant::now();
        loop {
            let mut steps = STEPS;
            random.shuffle(&mut steps);
            for step in steps {
                sleep(Duration::from_millis(random.u64(..1500))).await;
                fleet.take(step, &mut random).await;
            }
            if began.elapsed() >= length {
                break;
            }
        }
    };
    tokio::select! {
        () = edits => {}
        () = chaos => {}
    }

    let secrets = Api::<Secret>::namespaced(env().await.client().unwrap(), &arena.namespace);
    let mut last = None;
    let exact = eventually_within(Duration::from_secs(90), "a Secret for each ConfigMap", async || {
        fleet.keep_shards(2).await;
        let wanted = arena.config_maps.list(&Default::default()).await.unwrap().items;
        let is_deleting = wanted.iter().any(|one| one.metadata.deletion_timestamp.is_some());
        let wanted: Vec<_> = wanted.iter().map(|one| (one.name_any(), value_of(one))).collect();
        let found = secrets.list(&Default::default()).await.unwrap().items;
        let found: Vec<_> = found.iter().map(|one| (one.name_any(), one.labels()["value"].clone())).collect();
        let (wanted, found) = last.insert((wanted, found));
        (wanted == found && !is_deleting).then_some(())
    });
    assert!(exact.await.is_ok(), "{last:?}");

    for mut replica in std::mem::take(&mut fleet.running) {
        replica.program.signal("KILL").await;
        replica.program.exit().await;
        fleet.ended.push(replica);
    }
    let mut moves = 0;
    let mut total = 0;
    for (key, mut runs) in runs(&fleet.ended) {
        runs.sort_unstable();
        total += runs.len();
        for pair in runs.windows(2) {
            assert!(pair[0].1 <= pair[1].0, "{key} ran twice at once: {pair:?}");
            moves += usize::from(pair[0].2 != pair[1].2);
        }
    }
    println!("{} processes, {total} runs, {moves} moves of a key", fleet.ended.len());
    assert!(moves > 0);
}
