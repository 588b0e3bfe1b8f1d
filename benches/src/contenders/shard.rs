//! A sharded replica whose handler mostly waits.
//!
//! Each ConfigMap's work begins when the Secret `go` appears. Asked `seen` or `done`, it tells for how many keys.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use remuda_benches::protocol::{answer, config};
use remuda_generic::prelude::*;
use remuda_operator::{Operator, Sharding};

const WORKERS: usize = 10;
const WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Progress {
    seen: HashSet<Key>,
    done: usize,
}

#[tokio::main]
async fn main() -> Result<()> {
    let namespace = std::env::args().nth(1).context("name a namespace")?;
    let sharding = Sharding::new(&namespace, "bench")?;
    let options = KindOptions::new().namespace(&namespace).workers(WORKERS);
    let factory = SharedControllerFactory::builder().defaults(options).connect(config().await?).await?;
    let secrets = factory.controller::<Secret>().cache();
    let progress = Arc::new(Mutex::new(Progress::default()));
    let noted = progress.clone();
    factory.controller::<ConfigMap>().on_change("wait", async move |key, _| {
        noted.lock().seen.insert(key);
        if secrets.get(&namespace, "go")?.is_some() {
            tokio::time::sleep(WAIT).await;
            noted.lock().done += 1;
        }
        Ok(None)
    });
    let reply = |question: &str| {
        let progress = progress.lock();
        Ok(if question == "seen" { progress.seen.len() } else { progress.done }.to_string())
    };
    let mut answered = Ok(());
    Operator::new(&factory).sharding(sharding).run(async { answered = answer(reply).await }).await?;
    answered
}
