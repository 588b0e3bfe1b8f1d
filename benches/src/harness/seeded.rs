//! The control plane that holds the workloads. Scenarios leave it as they found it, so runs can share one.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{Client, Config, config::Kubeconfig};
use remuda_benches::{protocol::Workload, widget::Widget};
use remuda_testenv::TestEnv;

use crate::{
    cluster,
    objects::{self, Seed},
};

pub const DEPLOYMENTS: usize = 10_000;
pub const PODS: usize = 3_000;
pub const WIDGETS: usize = 3_000;

/// Where `keep` notes its kubeconfig and scale.
const NOTE: &str = "kept.json";

/// In whole tens, so that each suite has its ten.
pub fn scaled(count: usize, scale: f64) -> usize {
    (count as f64 * scale / 10.0).round() as usize * 10
}

pub struct Seeded {
    pub kubeconfig: PathBuf,
    pub client: Client,
    pub scale: f64,
    /// None if another process keeps it.
    pub env: Option<TestEnv>,
}

impl Seeded {
    pub async fn start(scale: f64) -> Result<Self> {
        eprintln!("Starting and seeding a control plane");
        let env = cluster::start().await?;
        let seeded =
            Self { kubeconfig: env.kubeconfig().into(), client: env.client()?, scale, env: Some(env) };
        for name in objects::namespaces() {
            cluster::create_namespace(&seeded.client, &name).await?;
        }
        seeded.seed::<Deployment>(DEPLOYMENTS, objects::deployment).await?;
        seeded.seed::<Pod>(PODS, objects::pod).await?;
        seeded.seed::<Widget>(WIDGETS, objects::widget).await?;
        Ok(seeded)
    }

    async fn seed<K: Workload>(&self, count: usize, make: fn(usize) -> Seed) -> Result<()> {
        let (start, count) = (Instant::now(), scaled(count, self.scale));
        let create = async |number| cluster::create_with_status::<K>(&self.client, &make(number), None).await;
        cluster::for_each(0..count, create)
            .await
            .with_context(|| format!("cannot seed {}", K::plural(&())))?;
        let bytes: usize = self.record::<K>(count).await?.iter().map(String::len).sum();
        eprintln!(
            "  {count} {} of {} bytes on average, in {:.0?}",
            K::plural(&()),
            bytes / count,
            start.elapsed()
        );
        Ok(())
    }

    /// Every object of the kind, of which there must be `count`.
    pub async fn record<K: Workload>(&self, count: usize) -> Result<Vec<String>> {
        let objects = cluster::record::<K>(&self.client).await?;
        ensure!(objects.len() == count, "the server has {} {}, not {count}", objects.len(), K::plural(&()));
        Ok(objects)
    }

    pub async fn keep(scale: f64, work: &Path) -> Result<()> {
        let seeded = Self::start(scale).await?;
        fs::write(work.join(NOTE), serde_json::to_vec(&(&seeded.kubeconfig, scale))?)?;
        println!("KUBECONFIG={}", seeded.kubeconfig.display());
        eprintln!("Run with --reuse from another terminal. Ctrl-C removes the control plane.");
        remuda_generic::shutdown_signal().await;
        Ok(fs::remove_file(work.join(NOTE))?)
    }

    pub async fn reuse(work: &Path) -> Result<Self> {
        const NONE: &str = "no control plane is kept; run `remuda-bench keep` in another terminal";
        let (kubeconfig, scale): (PathBuf, f64) =
            serde_json::from_slice(&fs::read(work.join(NOTE)).context(NONE)?)?;
        let file = Kubeconfig::read_from(&kubeconfig).context(NONE)?;
        let client = Config::from_custom_kubeconfig(file, &Default::default()).await?.try_into()?;
        Ok(Self { kubeconfig, client, scale, env: None })
    }
}
