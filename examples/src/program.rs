//! What each example does around its own work.

use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    process::ExitCode,
};

use remuda_generic::{ClientError, FactoryBuilder, SharedControllerFactory};
use remuda_operator::{Deploy, Manifests};
use tracing_subscriber::EnvFilter;

/// Logs to standard error as `RUST_LOG` says, runs `program`, and prints its error if it fails.
pub async fn run(program: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    // kube logs each failed request, which Remuda reports again with its context.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    drop(logs.with_ansi(std::io::stderr().is_terminal()).try_init());
    match program.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Prints `ready` once the caches are full.
pub async fn announce(factory: &SharedControllerFactory) {
    if factory.ready().await.is_ok() {
        println!("ready");
    }
}

/// The flags that print an operator's manifests in place of running it.
#[derive(clap::Args)]
pub struct Printing {
    /// Print all that it takes to run with the other flags as this ServiceAccount, and do nothing else.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    print_manifests: Option<Deploy>,
    /// Also print a Deployment of this image. Its probes need --listen.
    #[arg(long, requires_all = ["print_manifests", "listen"])]
    image: Option<String>,
}

impl Printing {
    /// Printing needs no cluster.
    pub async fn factory(&self, builder: FactoryBuilder) -> Result<SharedControllerFactory, ClientError> {
        match self.print_manifests {
            Some(_) => Ok(builder.offline()),
            None => builder.try_default().await,
        }
    }

    /// What to print, if anything. `args` starts with the program's name.
    pub fn deploy(self, args: &[OsString]) -> Option<Deploy> {
        Some(self.print_manifests?.image(self.image).args(args.iter().skip(1)))
    }
}

/// Unlike `print!`, it does not panic at a closed pipe.
pub fn print(manifests: &Manifests) -> anyhow::Result<()> {
    Ok(write!(std::io::stdout(), "{manifests}")?)
}
