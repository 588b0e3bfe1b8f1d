//! Reads CRDs from files or from a cluster, checks their names, and sorts their kinds by API group and version.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, CustomResourceDefinitionSpec, CustomResourceDefinitionVersion, JSONSchemaProps,
};
use kube::api::ListParams;
use remuda_apply::__private::read_manifest;
use remuda_rest::{
    __private::{PageEnd, Pager, is_dns_label, is_dns_subdomain},
    Representation, ResourceType, Rest, decode_object,
};
use serde_json::Value;

/// A CRD as JSON, which is decoded only if its group is wanted.
pub(crate) struct Found {
    /// The file's name, or "the cluster".
    source: String,
    crd: Value,
}

/// One version of one API group.
pub(crate) struct Group {
    pub name: String,
    pub version: String,
    /// Sorted by name.
    pub kinds: Vec<Kind>,
}

/// One version of one CRD.
pub(crate) struct Kind {
    pub name: String,
    pub plural: String,
    pub is_namespaced: bool,
    pub is_served: bool,
    pub has_status: bool,
    /// The field that the subresource `scale` sets, if the kind has that.
    pub scaled_field: Option<String>,
    pub schema: JSONSchemaProps,
    /// The file, the CRD and the path of the schema in it, for messages.
    pub origin: String,
}

impl Group {
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.name, self.version)
    }

    /// Such as `cert-manager-io-v1`. Cargo allows no digit at the start of a name.
    pub fn crate_name(&self) -> String {
        let prefix = if self.name.starts_with(|c: char| c.is_ascii_digit()) { "crd-" } else { "" };
        format!("{prefix}{}-{}", self.name.replace('.', "-"), self.version)
    }
}

pub(crate) fn read_files(paths: &[PathBuf]) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for path in paths {
        for file in files_in(path).with_context(|| format!("cannot read {}", path.display()))? {
            let source = if file == *"-" { "standard input".to_owned() } else { file.display().to_string() };
            let bytes = contents(&file).with_context(|| format!("cannot read {source}"))?;
            for document in read_manifest(&bytes).with_context(|| source.clone())? {
                collect_crds(document, &source, &mut found);
            }
        }
    }
    Ok(found)
}

/// The manifests directly in a folder, as for `kubectl apply -f`, or else the path itself.
fn files_in(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json"));
    files.sort();
    Ok(files)
}

/// Stops a little past the size that the parser refuses, so that an endless input ends in that error.
fn contents(file: &Path) -> io::Result<Vec<u8>> {
    let reader: Box<dyn io::Read> =
        if file == "-" { Box::new(io::stdin()) } else { Box::new(fs::File::open(file)?) };
    let mut bytes = Vec::new();
    io::copy(&mut io::Read::take(reader, 257 << 20), &mut bytes)?;
    Ok(bytes)
}

fn collect_crds(mut document: Value, source: &str, found: &mut Vec<Found>) {
    if document["kind"] == "CustomResourceDefinition" {
        return found.push(Found { source: source.to_owned(), crd: document });
    }
    // The API server leaves the kind out of a list's items.
    let lists_crds = document["kind"] == "CustomResourceDefinitionList";
    let items = document.get_mut("items").map(Value::take).unwrap_or(document);
    let Value::Array(items) = items else { return };
    for item in items {
        match lists_crds {
            true => found.push(Found { source: source.to_owned(), crd: item }),
            false => collect_crds(item, source, found),
        }
    }
}

pub(crate) fn read_cluster() -> Result<Vec<Found>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (rest, resource) = (Rest::try_default().await?, ResourceType::of::<CustomResourceDefinition>());
        let mut pager =
            Pager::new(&rest, &resource, None, ListParams::default().limit(50), Representation::Whole);
        let mut found = Vec::new();
        loop {
            let page = pager.next_page(|item| {
                found.push(Found { source: "the cluster".to_owned(), crd: decode_object(item.json)? });
                Ok(())
            });
            match page.await? {
                PageEnd::More(_) => {}
                PageEnd::Restarted => found.clear(),
                PageEnd::Last(_) => return Ok(found),
            }
        }
    })
}

/// Every version of the `wanted` groups, or of all groups if none is named.
pub(crate) fn into_groups(found: Vec<Found>, wanted: &[String]) -> Result<Vec<Group>> {
    let mut groups = BTreeMap::<String, Group>::new();
    for Found { source, crd } in found {
        if wanted.is_empty() || wanted.iter().any(|group| crd["spec"]["group"] == **group) {
            let origin = format!("{source}: the CRD {}", crd["metadata"]["name"]);
            add_crd(&mut groups, &crd, &origin).context(origin)?;
        }
    }
    if let Some(absent) = wanted.iter().find(|name| groups.values().all(|group| group.name != **name)) {
        bail!("the input has no CRD in the group {absent:?}");
    }
    ensure!(!groups.is_empty(), "the input has no CustomResourceDefinition");
    Ok(groups.into_values().collect())
}

fn add_crd(groups: &mut BTreeMap<String, Group>, crd: &Value, origin: &str) -> Result<()> {
    ensure!(
        crd.get("apiVersion").is_none_or(|version| version == "apiextensions.k8s.io/v1"),
        "apiVersion is {}, and Kubernetes serves only apiextensions.k8s.io/v1",
        crd["apiVersion"]
    );
    let spec = decode_object::<CustomResourceDefinition>(crd.to_string().as_bytes())?.spec;
    // These names become folders and identifiers, so they are held to the API server's rules.
    let is_valid = is_dns_subdomain(&spec.group) && spec.group.contains('.');
    ensure!(is_valid, "spec.group is {:?}, and must be a lower-case domain such as example.com", spec.group);
    check_name("spec.names.kind", &spec.names.kind.to_ascii_lowercase())?;
    check_name("spec.names.plural", &spec.names.plural)?;
    ensure!(matches!(&*spec.scope, "Namespaced" | "Cluster"), "spec.scope must be Namespaced or Cluster");
    ensure!(!spec.versions.is_empty(), "spec.versions is empty");

    for (index, version) in spec.versions.iter().enumerate() {
        let path = format!("spec.versions[{index}]");
        check_name(&format!("{path}.name"), &version.name)?;
        let new = Group { name: spec.group.clone(), version: version.name.clone(), kinds: Vec::new() };
        let api_version = new.api_version();
        let group = groups.entry(new.crate_name()).or_insert(new);
        ensure!(
            group.api_version() == api_version,
            "{api_version} and {} would both be named {}; generate them into different folders, with --group",
            group.api_version(),
            group.crate_name()
        );
        let kind = kind_of(&spec, version, origin, &format!("{path}.schema.openAPIV3Schema"))?;
        match group.kinds.binary_search_by(|known| known.name.cmp(&kind.name)) {
            Err(position) => group.kinds.insert(position, kind),
            Ok(position) => check_repeat(&group.kinds[position], &kind)?,
        }
    }
    Ok(())
}

fn kind_of(
    spec: &CustomResourceDefinitionSpec,
    version: &CustomResourceDefinitionVersion,
    origin: &str,
    path: &str,
) -> Result<Kind> {
    let schema = version.schema.as_ref().and_then(|schema| schema.open_api_v3_schema.clone());
    Ok(Kind {
        name: spec.names.kind.clone(),
        plural: spec.names.plural.clone(),
        is_namespaced: spec.scope == "Namespaced",
        is_served: version.served,
        has_status: version.subresources.as_ref().is_some_and(|served| served.status.is_some()),
        scaled_field: version
            .subresources
            .as_ref()
            .and_then(|served| Some(served.scale.as_ref()?.spec_replicas_path.clone())),
        schema: schema.with_context(|| format!("{path} is missing"))?,
        origin: format!("{origin}: {path}"),
    })
}

fn check_name(field: &str, name: &str) -> Result<()> {
    let is_valid = is_dns_label(name) && name.starts_with(|c: char| c.is_ascii_alphabetic());
    ensure!(
        is_valid,
        "{field} is {name:?}, and must be a letter and then at most 62 letters, digits or hyphens"
    );
    Ok(())
}

/// A project often has a CRD both in a file of its own and in a bundle. That is harmless unless the copies differ.
fn check_repeat(first: &Kind, second: &Kind) -> Result<()> {
    let facts = |kind: &Kind| {
        (kind.plural.clone(), kind.is_namespaced, kind.is_served, kind.has_status, kind.scaled_field.clone())
    };
    let is_same = first.schema == second.schema && facts(first) == facts(second);
    ensure!(
        is_same,
        "the kind {} is defined differently in {}; pass only one of the two",
        first.name,
        first.origin
    );
    Ok(())
}
