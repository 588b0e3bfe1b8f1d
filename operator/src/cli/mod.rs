//! The command line of an operator: parses the usual flags beside the program's own, sets up logs, and gives the exit code.

mod flags;
mod setup;
mod tasks;

use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    process::ExitCode,
};

use clap::{Arg, Args, FromArgMatches, Parser, parser::ValueSource};
use flags::UsualFlags;
use remuda_generic::{Key, shutdown_signal};
use remuda_rest::describe_chain;
pub use setup::{Setup, declare_webhooks};
use tracing_subscriber::EnvFilter;

use crate::{Deploy, Operator, error::InvalidFlags};

type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// The exit code for flags that do not fit together, as in clap, and for a preview that failed, as in `kubectl diff`.
const TROUBLE: u8 = 2;

/// Gives an operator the usual flags, such as `--leader-elect`, `--print-manifests`, `--write-chart` and `--preview`.
///
/// ```no_run
/// use remuda_generic::prelude::*;
/// use remuda_operator::{CommandLine, Operator};
///
/// /// Runs the shop.
/// #[derive(clap::Parser)]
/// #[command(name = "shop", version)]
/// struct Args {}
///
/// # async fn example() -> std::process::ExitCode {
/// let command_line = CommandLine::new(std::env::args_os());
/// command_line
///     .run(async |_: Args, setup| {
///         let factory = setup.factory(SharedControllerFactory::builder()).await?;
///         // Register handlers here.
///         Ok(Operator::new(&factory))
///     })
///     .await
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct CommandLine {
    args: Vec<OsString>,
    default_namespace: Option<String>,
}

impl CommandLine {
    /// `args` starts with the program's name, as `std::env::args_os()` does.
    pub fn new(args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { args: args.into_iter().map(Into::into).collect(), default_namespace: None }
    }

    /// Adds the flag `--namespace`, with this default, so that the operator can be deployed with no other flag.
    ///
    /// Its ServiceAccount, and its webhooks' Service and Secret, are then in that namespace under the program's name. It
    /// listens on `:8080`, and serves its webhooks on `:9443`.
    pub fn default_namespace(self, namespace: &str) -> Self {
        Self { default_namespace: Some(namespace.to_owned()), ..self }
    }

    /// Parses the flags, has `set_up` build the operator, and runs it until SIGTERM or Ctrl-C, or does what the flags ask for
    /// instead. `A` has the program's own flags, and gives it its name and version.
    ///
    /// Logs go to standard error as `RUST_LOG` says, unless the program has already set a `tracing` subscriber.
    pub async fn run<A: Parser>(
        self,
        set_up: impl AsyncFnOnce(A, &mut Setup) -> Result<Operator, AnyError>,
    ) -> ExitCode {
        let command = A::command();
        let version = command.get_version().map(str::to_owned);
        let (args, mut setup, deployed_args) = match self.parse::<A>(command) {
            Ok(parsed) => parsed,
            Err(error) => {
                drop(error.print());
                return if error.use_stderr() { TROUBLE.into() } else { ExitCode::SUCCESS };
            }
        };
        start_logs();
        let is_preview = setup.is_preview();
        // Only a running operator has something to finish, so every other task is left to end at the signal.
        let shutdown =
            (!is_preview && !setup.is_offline() && !setup.flags.remove_finalizers).then(shutdown_signal);
        let outcome = async {
            let operator = tasks::configure(set_up(args, &mut setup).await?, &setup)?;
            match shutdown {
                Some(shutdown) => Ok(operator.run(shutdown).await.map(|()| ExitCode::SUCCESS)?),
                None => tasks::perform(operator, setup, deployed_args, version.as_deref()).await,
            }
        };
        outcome.await.unwrap_or_else(|error: AnyError| {
            drop(writeln!(std::io::stderr(), "error: {}", describe_chain(&*error)));
            let mut causes = std::iter::successors(error.source(), |cause| cause.source());
            if is_preview || causes.any(|cause| cause.is::<InvalidFlags>()) {
                TROUBLE.into()
            } else {
                ExitCode::FAILURE
            }
        })
    }

    /// Returns the program's own flags, the usual ones, and the arguments that the deployed operator gets.
    fn parse<A: Parser>(self, command: clap::Command) -> Result<(A, Setup, Vec<OsString>), clap::Error> {
        let name = command.get_name().replace('_', "-");
        let (about, long_about) = (command.get_about().cloned(), command.get_long_about().cloned());
        let mut command = UsualFlags::augment_args(command);
        command = about.into_iter().fold(command, clap::Command::about);
        command = long_about.into_iter().fold(command, clap::Command::long_about);
        if let Some(default) = &self.default_namespace {
            let help = format!("The operator's own namespace [default: {default}]");
            command = command.arg(Arg::new("namespace").long("namespace").value_name("NAMESPACE").help(help));
        }
        let matches = command.try_get_matches_from_mut(&self.args)?;
        let flags = UsualFlags::from_arg_matches(&matches)?;
        // `Deploy::args` leaves out the other flags that are only for printing.
        let mut deployed_args: Vec<_> =
            self.args.into_iter().skip(1).filter(|arg| arg != "--network-policy").collect();
        let home = self.default_namespace.map(|default| {
            // A chart changes this argument to the namespace of its release.
            if matches.value_source("namespace") != Some(ValueSource::CommandLine) {
                deployed_args.insert(0, format!("--namespace={default}").into());
            }
            Key::namespaced(matches.get_one::<String>("namespace").unwrap_or(&default), &name)
        });

        let named = flags.print_manifests.clone().or(flags.as_service_account.clone()).flatten();
        let election = flags.leader_elect.as_ref().or(flags.shard.as_ref().map(|sharding| &sharding.0));
        let namespace = home.as_ref().or(election.map(|election| &election.lease)).and_then(Key::namespace);
        let account =
            named.map_or_else(|| Deploy::new(namespace.unwrap_or(&format!("{name}-system")), &name), Ok);
        let account = account.map_err(|error| command.error(clap::error::ErrorKind::InvalidValue, error))?;
        let setup = Setup { flags, account, home, crds: Vec::new(), webhooks: None, edits: Vec::new() };
        Ok((A::from_arg_matches(&matches)?, setup, deployed_args))
    }
}

fn start_logs() {
    // kube logs each failed request, which Remuda reports again with its context.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    drop(logs.with_ansi(std::io::stderr().is_terminal()).try_init());
}
