//! Writes the `Cargo.toml` of a generated crate.

use std::path::{self, Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::{input::Group, output::MARK};

/// `folder` is the crate's, and `remuda` the value of `--remuda`.
pub(crate) fn cargo_toml(group: &Group, folder: &Path, remuda: Option<&str>) -> Result<String> {
    let (name, api_version) = (group.crate_name(), group.api_version());
    let source = match remuda {
        None => format!("version = {}", quoted(env!("CARGO_PKG_VERSION"))),
        Some(url) if url.contains("://") => git_source(url)?,
        Some(clone) => path_source(Path::new(clone), folder)?,
    };
    Ok(format!(
        r#"# {MARK}

[package]
name = "{name}"
description = "Remuda types and controllers for the API group {api_version}"
version = "0.1.0"
edition = "2024"

[features]
default = ["ring"]
anyhow = ["remuda-generic/anyhow"]
kube-runtime = ["remuda-generic/kube-runtime"]
mock = ["remuda-generic/mock"]
ring = ["remuda-generic/ring"]

[dependencies]
k8s-openapi = "0.29"
remuda-generic = {{ {source}, default-features = false }}
serde = {{ version = "1", features = ["derive"] }}
serde_json = "1"
"#
    ))
}

fn git_source(url: &str) -> Result<String> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let authority = url.split('/').nth(2).unwrap_or_default();
    let has_credentials = authority.contains('@') && url.starts_with("http");
    ensure!(
        !has_credentials,
        "--remuda has a user or a token, which would be written into Cargo.toml; leave that to git"
    );
    match query.split_once('=') {
        None if query.is_empty() => Ok(format!("git = {}", quoted(url))),
        Some((key @ ("tag" | "branch" | "rev"), value)) => {
            Ok(format!("git = {}, {key} = {}", quoted(url), quoted(value)))
        }
        _ => bail!("the URL in --remuda may end only in ?tag=, ?branch= or ?rev="),
    }
}

/// A relative path stays relative, so that the output is the same in every checkout of the user's project.
fn path_source(clone: &Path, folder: &Path) -> Result<String> {
    let generic = clone.join("generic");
    ensure!(
        generic.join("Cargo.toml").is_file(),
        "--remuda is neither a URL with :// nor a clone of Remuda: {} has no Cargo.toml",
        generic.display()
    );
    let mut path = normalized(&generic)?;
    if clone.is_relative() {
        let folder = normalized(folder)?;
        let shared =
            folder.components().zip(path.components()).take_while(|(one, other)| one == other).count();
        let up = folder.components().skip(shared).map(|_| Component::ParentDir);
        path = up.chain(path.components().skip(shared)).collect();
    }
    Ok(format!("path = {}", quoted(path.to_str().context("the path in --remuda is not UTF-8")?)))
}

/// Makes the path absolute, and resolves `..` by its text, as Cargo does.
fn normalized(path: &Path) -> Result<PathBuf> {
    let mut normal = PathBuf::new();
    for component in path::absolute(path)?.components() {
        match component {
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    Ok(normal)
}

/// TOML reads a JSON string.
fn quoted(text: &str) -> String {
    json!(text).to_string()
}
