//! The memory in which Remuda remembers what each handler has read. No peer does.

use anyhow::Result;

use super::Bench;
use crate::{
    process::Process,
    programs::Contender,
    results::{Figure, Unit},
    seeded::{DEPLOYMENTS, scaled},
};

/// For each Deployment.
const READS: usize = 10;

pub async fn run(bench: &mut Bench) -> Result<()> {
    let objects = scaled(DEPLOYMENTS, bench.scale);
    let trial = async |bench: &Bench, contender| {
        let peak = async |reads: usize| {
            let args = ["tracked", &objects.to_string(), &reads.to_string()];
            let mut process =
                Process::start(bench.programs.at_scale(contender), &args, &bench.seeded()?.kubeconfig)?;
            process.expect("handled").await?;
            anyhow::Ok(process.idle().await?.peak_rss * 1e6)
        };
        let each = (peak(READS).await? - peak(0).await?) / (objects * READS) as f64;
        Ok(vec![(Figure::new("tracked", Unit::Bytes), each)])
    };
    bench.in_turn(|contender| contender == Contender::Remuda, trial).await;
    Ok(())
}
