//! Runs criterion and Go's benchmarks, and takes the mean time of each read from them.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Bench, Figures};
use crate::{
    programs::{Contender, output},
    results::{Figure, Unit},
    seeded::{DEPLOYMENTS, scaled},
};

const READS: [&str; 3] = ["get", "selector", "list"];
/// A peer has no objects that are not in use, since it keeps them all decoded.
const REMUDAS_READS: [&str; 5] =
    ["get-cold-whole", "decode-beside-whole", "get-cold-stripped", "decode-beside-stripped", "selector-cold"];

pub async fn run(bench: &mut Bench) -> Result<()> {
    bench.in_turn(|_| true, async |bench, contender| trial(bench, contender).context("reads")).await;
    Ok(())
}

fn trial(bench: &Bench, contender: Contender) -> Result<Figures> {
    let reports = tempfile::tempdir()?;
    let (mut command, args) = if contender.is_go() {
        (bench.programs.go(&format!("{contender}.test")), ["-test.bench=.", "-test.benchtime=700ms"])
    } else {
        (bench.programs.rust("bench-reads"), ["--bench", "--noplot"])
    };
    command.args(args).env("KUBECONFIG", &bench.seeded()?.kubeconfig).env("CRITERION_HOME", reports.path());
    command.env("BENCH_CONTENDER", contender.to_string());
    let printed = output(command.env("BENCH_OBJECTS", scaled(DEPLOYMENTS, bench.scale).to_string()))?;

    let nanoseconds = |read: &str| {
        if let Some(line) = printed.lines().find(|line| line.starts_with(&format!("BenchmarkReads/{read}"))) {
            return line.split_whitespace().nth(2)?.parse().ok();
        }
        let estimates = fs::read(reports.path().join("reads").join(read).join("new/estimates.json")).ok()?;
        serde_json::from_slice::<Value>(&estimates).ok()?["mean"]["point_estimate"].as_f64()
    };
    let reads = READS.iter().chain(REMUDAS_READS.iter().filter(|_| contender == Contender::Remuda));
    let figure = |read: &&str| {
        let time = nanoseconds(read).with_context(|| format!("it reported no {read}:\n{printed}"))?;
        Ok((Figure::new(&format!("reads/{read}"), Unit::Microseconds), time / 1e3))
    };
    reads.map(figure).collect()
}
