//! What is measured. A figure counts only if the contender's result is right.

mod admission;
mod busy;
mod cache;
mod handover;
mod latency;
mod operator;
mod reads;
mod summary;
mod tracked;
mod watches;

use anyhow::{Context, Result};
use clap::ValueEnum;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
pub use operator::PARENTS;
use remuda_benches::widget::Widget;

use crate::{
    programs::{Contender, Programs},
    results::{Figure, Results},
    seeded::{DEPLOYMENTS, PODS, Seeded, WIDGETS},
};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, ValueEnum)]
pub enum Scenario {
    /// Fill a cache with 10,000 Deployments
    Deployments,
    /// Fill a cache with 3,000 Pods
    Pods,
    /// Fill a cache with 3,000 custom resources
    Widgets,
    /// Fill a cache from a replay, then list again
    Relist,
    /// Fill a cache from a replay, then update each object five times
    Updates,
    /// Fill a cache with 10,000, 100,000 and 1,000,000 Deployments from a replay
    Large,
    /// Run the summary example until it is idle
    Summary,
    /// Get, select and list from a full cache
    Reads,
    /// Weigh 100,000 tracked reads
    Tracked,
    /// Pass the lead over 10,000 Deployments to a standby
    Handover,
    /// Converge 1,000 parents, restart, and touch each parent
    Operator,
    /// Time 1,000 writes to the start of their handlers
    Latency,
    /// The same during a resync or a relist of 100,000
    Busy,
    /// Count the connections of 200 watches
    Connections,
    /// Count the requests of 200 watches in a quiet hour. It runs only if it is named
    Idle,
    /// Default and validate 2,000 writes each of Widgets and Deployments
    Admission,
}

pub struct Bench {
    pub programs: Programs,
    pub contenders: Vec<Contender>,
    pub repetitions: u16,
    pub scale: f64,
    pub seeded: Option<Seeded>,
    pub results: Results,
}

type Figures = Vec<(Figure, f64)>;

impl Bench {
    pub async fn run(&mut self, scenario: Scenario) -> Result<()> {
        if scenario >= Scenario::Operator {
            // These start their own, and come last. A second server would only take CPU from them.
            self.seeded = None;
        } else if self.seeded.is_none() {
            self.seeded = Some(Seeded::start(self.scale).await?);
        }
        match scenario {
            Scenario::Deployments => cache::fill::<Deployment>(self, DEPLOYMENTS).await,
            Scenario::Pods => cache::fill::<Pod>(self, PODS).await,
            Scenario::Widgets => cache::fill::<Widget>(self, WIDGETS).await,
            Scenario::Relist => cache::relist(self).await,
            Scenario::Updates => cache::updates(self).await,
            Scenario::Large => cache::large(self).await,
            Scenario::Summary => summary::run(self).await,
            Scenario::Reads => reads::run(self).await,
            Scenario::Tracked => tracked::run(self).await,
            Scenario::Handover => handover::run(self).await,
            Scenario::Operator => operator::run(self).await,
            Scenario::Latency => latency::run(self).await,
            Scenario::Busy => busy::run(self).await,
            Scenario::Connections => watches::connections(self).await,
            Scenario::Idle => watches::idle(self).await,
            Scenario::Admission => admission::run(self).await,
        }
    }

    fn seeded(&self) -> Result<&Seeded> {
        self.seeded.as_ref().context("there is no seeded control plane")
    }

    /// Lets the contenders that `take_part` take turns, so that a slow spell of the machine falls on all of them.
    async fn in_turn(
        &mut self,
        take_part: impl Fn(Contender) -> bool,
        trial: impl AsyncFn(&Self, Contender) -> Result<Figures>,
    ) {
        for _ in 0..self.repetitions {
            for contender in self.contenders.clone().into_iter().filter(|contender| take_part(*contender)) {
                match trial(self, contender).await {
                    Ok(figures) => self.results.add(contender, figures),
                    Err(error) => self.results.fail(format!("{contender}: {error:#}")),
                }
            }
        }
    }
}
