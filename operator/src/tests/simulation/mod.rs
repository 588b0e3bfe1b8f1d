//! Runs the real state machines of several replicas against a model of the API server, with no I/O and no real time.
//!
//! A seed decides everything in one *schedule*: the replicas, the faults, and the delay of each message.
//!
//! | Variable | Effect |
//! |---|---|
//! | `REMUDA_SIM_SEEDS=10000` | Runs the seeds below this number, on all cores. Use `--release` for many. |
//! | `REMUDA_SIM_REPLAY=42` | Runs only this seed, and prints each step. |

mod cache;
mod checks;
mod network;
mod replica;
mod schedule;
mod server;

use std::{panic::catch_unwind, thread, time::Instant};

use schedule::Schedule;

const DEFAULT_SEEDS: u64 = 100;

fn number_in(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect(variable))
}

#[test]
fn replicas_keep_their_promises_in_every_schedule() {
    let replay = number_in("REMUDA_SIM_REPLAY");
    let seeds =
        replay.map_or(0..number_in("REMUDA_SIM_SEEDS").unwrap_or(DEFAULT_SEEDS), |seed| seed..seed + 1);
    let began = Instant::now();
    let fails = |seed: &u64| catch_unwind(|| Schedule::new(*seed, replay.is_some()).run()).is_err();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let failing = thread::scope(|scope| {
        let share = |core| seeds.clone().skip(core).step_by(cores);
        let threads: Vec<_> =
            (0..cores).map(share).map(|mut seeds| scope.spawn(move || seeds.find(fails))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).min()
    });
    if let Some(seed) = failing {
        panic!("seed {seed} fails; replay it with REMUDA_SIM_REPLAY={seed}");
    }
    println!("{} schedules in {:.1?}", seeds.count(), began.elapsed());
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..5 {
        assert_eq!(Schedule::new(seed, false).run(), Schedule::new(seed, false).run(), "seed {seed}");
    }
}
