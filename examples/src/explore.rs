//! Crash-tests the `website` operator, or one with a planted bug, on a server of its own.

use std::{collections::BTreeMap, ffi::OsString, process::ExitCode, sync::Arc};

use clap::Parser;
use kube::CustomResourceExt;
use remuda_core_v1::{self as core, Secret, prelude::*};
use remuda_testenv::{
    TestEnv,
    explore::{Cluster, ExploreError, Outcome},
};
use tracing_subscriber::EnvFilter;

use crate::website::{self, api::Website};

const SAMPLE: &str = include_str!("../manifests/website/sample.yaml");
const ADMIN_SECRET: &str = "example.com/admin-secret";

/// Creates the Website `shop` and its Secret.
pub async fn open_shop(cluster: &Cluster) -> Outcome {
    let metadata = ObjectMeta { name: Some("shop".into()), ..Default::default() };
    cluster
        .create(&Secret { metadata, string_data: password("first-password"), ..Default::default() })
        .await?;
    let mut shop: Website = serde_saphyr::from_str(SAMPLE)?;
    shop.spec.replicas = Some(1);
    cluster.create(&shop).await
}

/// A Website's whole life: its stages, a roll of its pods, and its teardown.
pub async fn scenario(cluster: &Cluster) -> Outcome {
    open_shop(cluster).await?;
    cluster.update("shop", |secret: &mut Secret| secret.string_data = password("second-password")).await?;
    cluster.delete::<Website>("shop").await
}

fn password(value: &str) -> Option<BTreeMap<String, String>> {
    Some([("PASSWORD".to_owned(), value.to_owned())].into())
}

/// Gives each Website a Secret, and notes its name. The bug: if the note is never written, it makes a second Secret.
fn register_broken(factory: &SharedControllerFactory) {
    let secrets = core::new(factory).secret();
    let websites = website::api::new(factory).website();
    websites.clone().on_change("admin-secret", async move |_, website| {
        let Some(website) = website.filter(|website| !website.annotations().contains_key(ADMIN_SECRET))
        else {
            return Ok(None);
        };
        let metadata = ObjectMeta {
            namespace: website.namespace(),
            generate_name: Some(format!("{}-admin-", website.name_any())),
            owner_references: website.controller_owner_ref(&()).map(|owner| vec![owner]),
            ..Default::default()
        };
        let secret = secrets.create(&Secret { metadata, ..Default::default() }).await?;
        let mut website = Arc::unwrap_or_clone(website);
        website.annotations_mut().insert(ADMIN_SECRET.into(), secret.name_any());
        websites.update(&website).await?;
        Ok(None)
    });
}

/// Runs the website operator through a scenario with one fault at a time, on a local API server. Exits with 1 if a fault
/// changes the result.
#[derive(Parser)]
#[command(name = "explore")]
struct Args {
    /// Explore an operator with a planted bug instead.
    #[arg(long)]
    broken: bool,
    /// Instead of faults, try this many changes of a Website's spec.
    #[arg(long, value_name = "COUNT")]
    spec_changes: Option<usize>,
    /// Chooses the spec changes.
    #[arg(long, default_value_t = 0, requires = "spec_changes")]
    seed: u64,
}

/// Prints the findings, if there are any.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    // The operator logs each fault that it meets, so its log is shown only if RUST_LOG asks for it.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("off"));
    drop(tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).try_init());
    match explore(Args::parse_from(args)).await {
        Ok(()) => return ExitCode::SUCCESS,
        Err(ExploreError::Found(report)) => println!("{report}"),
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}

async fn explore(args: Args) -> Result<(), ExploreError> {
    let env = TestEnv::builder().workloads(true).start().await?;
    env.install_crds([Website::crd()]).await?;
    let register = if args.broken { register_broken } else { website::register };
    if let Some(count) = args.spec_changes {
        env.explore(register, open_shop)
            .change_spec::<Website>("shop")
            .changes(count)
            .seed(args.seed)
            .await?;
        println!("the operator followed each spec change");
    } else {
        env.explore(register, scenario).await?;
        println!("no fault changed the result");
    }
    Ok(())
}
