//! Runs the contenders on a control plane of its own, and compares them. See `docs/performance.md`.

mod chart;
mod cluster;
mod objects;
mod process;
mod programs;
mod replay;
mod results;
mod reviews;
mod scenarios;
mod seeded;
mod sharding;
mod swap;
mod targets;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use programs::{Contender, Programs};
use results::Results;
use scenarios::{Bench, Scenario};
use seeded::Seeded;

/// Measures Remuda beside its peers, and judges it against its targets.
#[derive(Parser)]
#[command(name = "remuda-bench")]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The scenarios to run, with commas between them [default: all but idle]
    #[arg(long, short, value_delimiter = ',')]
    scenarios: Vec<Scenario>,
    /// The contenders, with commas between them [default: all, or the Rust ones if Go is not installed]
    #[arg(long, short, value_delimiter = ',')]
    contenders: Vec<Contender>,
    /// How often each figure is measured
    #[arg(long, short, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repetitions: u16,
    /// Multiplies the number of objects. The targets are set for 1
    #[arg(long, global = true, default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// Uses the control plane of a running `keep`, at its scale
    #[arg(long, conflicts_with = "scale")]
    reuse: bool,
    /// Uses the contenders as they were last built
    #[arg(long, global = true)]
    no_build: bool,
    /// Where results.json and chart.svg go [default: target/bench]
    #[arg(long)]
    out: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Seeds a control plane, and keeps it for runs with --reuse until it is interrupted
    Keep,
    /// Checks that Go wrangler and Remuda can take over from each other, and share a Lease
    Swap,
    /// Checks that four sharded replicas finish at least 3.2 times as fast as one
    Sharding,
}

fn scale(text: &str) -> Result<f64> {
    let scale = text.parse()?;
    ensure!((0.01..=10.0).contains(&scale), "it must be from 0.01 to 10");
    Ok(scale)
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    let programs = Programs::beside_this_one()?;
    match args.command {
        Some(Command::Keep) => Seeded::keep(args.scale, &programs.work).await,
        Some(Command::Swap) => {
            if !args.no_build {
                programs.build_go(&["build"], "swap", "swap")?;
                programs.build_rust(&["bench-swap"])?;
            }
            swap::check(&programs).await
        }
        Some(Command::Sharding) => {
            if !args.no_build {
                programs.build_rust(&["bench-shard"])?;
            }
            sharding::compare(&programs).await
        }
        None => measure(args, programs).await,
    }
}

async fn measure(args: Args, programs: Programs) -> Result<()> {
    let chosen = |contender: &Contender| match args.contenders.as_slice() {
        [] => !contender.is_go() || programs.go.is_some(),
        named => named.contains(contender),
    };
    let contenders: Vec<_> = Contender::value_variants().iter().copied().filter(chosen).collect();
    let out = args.out.unwrap_or_else(|| programs.work.clone());
    std::fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let seeded = if args.reuse { Some(Seeded::reuse(&programs.work).await?) } else { None };
    if !args.no_build {
        programs.build(&contenders)?;
    }

    let scale = seeded.as_ref().map_or(args.scale, |seeded| seeded.scale);
    let results = Results::new(scale, args.repetitions, programs.versions(&contenders)?);
    let mut bench = Bench { programs, contenders, repetitions: args.repetitions, scale, seeded, results };
    for scenario in Scenario::value_variants() {
        if args.scenarios.is_empty() && *scenario != Scenario::Idle || args.scenarios.contains(scenario) {
            let start = Instant::now();
            if let Err(error) = bench.run(*scenario).await {
                bench.results.fail(format!("{scenario:?}: {error:#}"));
            }
            eprintln!("{scenario:?} took {:.0?}", start.elapsed());
        }
    }

    let (results, verdicts) = (&bench.results, targets::judge(&bench.results));
    println!("{}\n{}", results.table(), targets::table(&verdicts));
    std::fs::write(out.join("results.json"), results.json(&verdicts)?)?;
    std::fs::write(out.join("chart.svg"), chart::draw(results))?;
    println!("results.json and chart.svg are in {}", out.display());
    ensure!(results.failures.is_empty(), "these runs failed:\n{}", results.failures.join("\n"));
    Ok(())
}
