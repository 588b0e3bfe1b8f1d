//! `remuda-gen`, a program that writes Rust types and Remuda controllers for anybody's CustomResourceDefinitions.
//!
//! Run `remuda-gen --help` for its options. It works in these steps, each of which is a module:
//!
//! ```text
//! input (files or a cluster) -> model (types) -> names -> source (text) -> output (files)
//! ```

mod comment;
mod input;
mod kubernetes;
mod manifest;
mod model;
mod names;
mod output;
mod source;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{ArgGroup, Parser};

use crate::{input::Group, model::Model, output::File};

/// Writes Rust types and Remuda controllers for CustomResourceDefinitions.
///
/// The exit code is 0 on success, 1 if --check finds that the output is out of date, and 2 on an error.
#[derive(Parser)]
#[command(name = "remuda-gen", version, group(ArgGroup::new("output").required(true)))]
struct Options {
    /// Writes one crate for each API group and version, each into a folder of its own under FOLDER.
    #[arg(long, value_name = "FOLDER", group = "output")]
    out: Option<PathBuf>,
    /// Writes one module for a crate of your own instead, such as src/crds.rs.
    #[arg(long, value_name = "FILE", group = "output")]
    module: Option<PathBuf>,
    /// Where the crates find Remuda: the path of a clone, or a git URL, which may end in ?tag=, ?branch= or ?rev=. Use
    /// the source that your program uses.
    #[arg(long, value_name = "PATH_OR_GIT_URL", conflicts_with = "module")]
    remuda: Option<String>,
    /// Reads the CRDs from the cluster of the current kubeconfig, instead of from files.
    #[arg(long, conflicts_with = "files")]
    cluster: bool,
    /// Takes only the CRDs of this API group, such as cert-manager.io. It may be repeated.
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// Writes nothing, and reports each file that is out of date.
    #[arg(long)]
    check: bool,
    /// YAML or JSON files, folders of them, or - for standard input. Objects other than CRDs are ignored.
    #[arg(value_name = "FILE", required_unless_present = "cluster")]
    files: Vec<PathBuf>,
}

/// Runs the program. The first of `args` is the program's name.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match Options::try_parse_from(args) {
        Ok(options) => run(&options).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }),
        Err(usage) => {
            drop(usage.print());
            ExitCode::from(if usage.use_stderr() { 2 } else { 0 })
        }
    }
}

fn run(options: &Options) -> Result<ExitCode> {
    let crds = if options.cluster { input::read_cluster()? } else { input::read_files(&options.files)? };
    let groups = input::into_groups(crds, &options.groups)?;
    // Every file is made in memory first, so that bad input leaves earlier output alone.
    let outdated = output::outdated(files(options, &groups)?)?;
    if !options.check {
        output::write(&outdated)?;
    }
    for File { path, .. } in &outdated {
        eprintln!("{} {}", if options.check { "out of date:" } else { "wrote" }, path.display());
    }
    Ok(ExitCode::from(u8::from(options.check && !outdated.is_empty())))
}

fn files(options: &Options, groups: &[Group]) -> Result<Vec<File>> {
    let models = groups.iter().map(Model::of).collect::<Result<Vec<_>>>()?;
    for warning in models.iter().flat_map(|model| &model.warnings) {
        eprintln!("warning: {warning}");
    }
    let Some(out) = &options.out else {
        let path = options.module.clone().unwrap_or_default();
        return Ok(vec![File { path, text: source::file(&models) }]);
    };
    let mut files = Vec::new();
    for model in &models {
        let folder = out.join(model.group.crate_name());
        let manifest = manifest::cargo_toml(model.group, &folder, options.remuda.as_deref())?;
        files.push(File { path: folder.join("Cargo.toml"), text: manifest });
        files.push(File { path: folder.join("src/lib.rs"), text: source::file(std::slice::from_ref(model)) });
    }
    if options.remuda.is_none() {
        eprintln!(
            "warning: Remuda is not on a registry yet, so pass --remuda with the path or git URL of your clone"
        );
    }
    Ok(files)
}
