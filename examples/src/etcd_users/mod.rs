//! An operator for a service outside the cluster: each EtcdUser and EtcdRole is a user or a role of an etcd. Each user gets
//! a generated password in a Secret.

pub mod api;
pub mod client;
mod roles;
mod users;

use std::{ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use api::{EtcdRole, EtcdUser};
use clap::Parser;
use client::Etcd;
use kube::CustomResourceExt;
use remuda_external::{CreateError, ExternalHandler, Id, Provider, RegisterError};
use remuda_generic::prelude::*;
use remuda_operator::{CommandLine, Operator, Setup};
use roles::Roles;
use users::Users;

const PAUSED: Cond = Cond::new("Paused");

/// Adds both controllers to `factory`.
pub fn register(factory: &SharedControllerFactory, etcd: &Etcd, poll: Duration) -> Result<(), RegisterError> {
    let provider = Provider::new("etcd");
    // etcd gives up on a request within seconds, and shows a write at once on the member that took it.
    let (call_timeout, read_lag) = (Duration::from_secs(30), Duration::from_secs(2));
    ExternalHandler::new("etcd-role", Roles(etcd.clone()), |role| &mut role.status)
        .provider(&provider)
        .poll(poll)
        .call_timeout(call_timeout)
        .read_lag(read_lag)
        .register(factory)?;
    ExternalHandler::new("etcd-user", Users(etcd.clone()), |user| &mut user.status)
        .provider(&provider)
        .poll(poll)
        .call_timeout(call_timeout)
        .read_lag(read_lag)
        .connection_secret(|user| format!("{}-etcd", user.name_any()))
        .generate_password()
        .register(factory)?;
    let users = factory.controller::<EtcdUser>();
    users.pause_on("example.com/paused", |user, is_paused| PAUSED.set_status(&mut user.status, is_paused));
    Ok(())
}

/// A namespace has no dot, so two namespaces never share a name, and no name is `root`.
fn name_in_etcd(object: &impl kube::Resource, name: &str) -> String {
    format!("{}.{name}", object.namespace().unwrap_or_default())
}

/// An id can come from an annotation, so this keeps a tenant from adopting `root`, or another tenant's user.
fn in_own_namespace(object: &impl kube::Resource, id: &Id) -> Result<String, HandlerError> {
    let prefix = name_in_etcd(object, "");
    match id.starts_with(&prefix) {
        true => Ok(id.to_string()),
        false => Err(HandlerError::terminal(format!("its name in etcd must start with {prefix}"))),
    }
}

fn create_error(error: client::Error) -> CreateError {
    match error {
        client::Error::Refused(_) => CreateError::Refused(error.into()),
        client::Error::Unclear(_) => CreateError::Unknown(error.into()),
    }
}

/// Keeps a user or a role in etcd for each EtcdUser and EtcdRole in the cluster of the current kubeconfig.
#[derive(Parser)]
#[command(name = "etcd_users", version)]
struct Args {
    /// An etcd that has authentication on, such as https://etcd.example.com:2379.
    #[arg(long, value_name = "URL")]
    #[allow(rustdoc::bare_urls, reason = "the comment is the help text")]
    etcd: http::Uri,
    /// A file with the password of etcd's user root.
    #[arg(long, value_name = "FILE")]
    root_password_file: PathBuf,
    /// How often to look for changes that somebody made in etcd.
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    poll: u64,
    /// Create or update the CRDs first.
    #[arg(long)]
    install_crds: bool,
}

/// Runs until SIGTERM or Ctrl-C.
pub async fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    CommandLine::new(args).run(async |args, setup| Ok(set_up(args, setup).await?)).await
}

async fn set_up(args: Args, setup: &mut Setup) -> anyhow::Result<Operator> {
    let factory = setup.factory(SharedControllerFactory::builder()).await?;
    let file = &args.root_password_file;
    let password = match setup.is_offline() {
        true => String::new(),
        false => std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?,
    };
    // Editors add a line break, and some a byte-order mark.
    let password = password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    register(&factory, &Etcd::new(args.etcd, password)?, Duration::from_secs(args.poll))?;
    let crds = [EtcdRole::crd(), EtcdUser::crd()];
    setup.add_crds(crds.clone());
    Ok(Operator::new(&factory).crds(crds.into_iter().filter(|_| args.install_crds)))
}
