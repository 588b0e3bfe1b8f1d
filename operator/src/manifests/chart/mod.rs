//! Writes the manifests as a Helm chart: each object becomes a template that follows the release's namespace and values.

mod folder;
mod monitoring;
mod namespace;
mod template;
mod values;

use std::path::Path;

use folder::{Files, TEMPLATES};
use namespace::Relocation;
use serde_json::{Value, json};
use template::{Action, Template, quoted, yaml};
use values::Values;

use super::{
    Manifests,
    objects::{complete, id, text},
};
use crate::Error;

impl Manifests {
    /// Writes these objects as a Helm chart that installs into any namespace. The chart has the ServiceAccount's name.
    ///
    /// `version` is the chart's, and must be a semantic version, such as `env!("CARGO_PKG_VERSION")`. The `appVersion`
    /// is the image's tag, or else `version`. Without an image, whoever installs the chart must set `image.repository`.
    ///
    /// The folder must be new or empty, or hold this chart from an earlier call. Files that were added to such a chart
    /// stay, and a change to one of its own files is an error. It is also an error if the program uses its namespace and
    /// none of its [arguments](super::Deploy::args) names that, since the chart could not move the program.
    #[doc(alias = "Helm")]
    pub fn write_chart(&self, folder: impl AsRef<Path>, version: &str) -> Result<(), Error> {
        let folder = folder.as_ref();
        let files = files(self, version).map_err(Error::Manifests)?;
        folder::write(folder, &self.deploy.name, &files)
            .map_err(|error| Error::Manifests(format!("no chart can be written to {folder:?}: {error}")))
    }
}

/// A chart in the making.
struct Chart<'a> {
    manifests: &'a Manifests,
    relocation: Relocation<'a>,
    values: Values,
    files: Files,
}

fn files(manifests: &Manifests, version: &str) -> Result<Files, String> {
    if !is_semantic_version(version) {
        return Err(format!(
            "{version:?} cannot be a chart's version; write MAJOR.MINOR.PATCH, such as 0.1.0"
        ));
    }
    let optional = manifests.chart.optional.as_ref()?;
    let find = |kind| manifests.objects.iter().find(|object| manifests.is_own(object, kind));
    let mut chart = Chart {
        manifests,
        relocation: Relocation::new(manifests),
        values: Values::default(),
        files: Files::new(),
    };

    let deployment =
        find("Deployment").ok_or("a chart needs the operator's Deployment, under its own name")?;
    let mut template = chart.template(deployment.clone());
    chart.relocation.check_arguments()?;
    let tag = chart.values.take_from_deployment(&mut template, manifests)?;
    chart.add(&template, None);

    let policy = find("NetworkPolicy");
    let mut template = chart.template(policy.unwrap_or(&optional.network_policy).clone());
    chart.values.take_from_network_policy(&mut template, policy.is_some());
    chart.add(&template, Some(".Values.networkPolicy.enabled"));

    for object in manifests.objects.iter().filter(|object| Some(*object) != policy && *object != deployment) {
        chart.add_object(object);
    }
    let service = &optional.metrics_service;
    if !manifests.objects.iter().any(|object| id(object) == id(service)) {
        let template = chart.template(service.clone());
        chart.add(&template, Some(".Values.serviceMonitor.enabled"));
    }
    chart.add_service_monitor(service);
    if manifests.chart.authorizes_scrapes {
        chart.add_scrapers_binding();
    }
    Ok(chart.finish(version, tag.as_deref().unwrap_or(version)))
}

impl Chart<'_> {
    fn template(&mut self, mut object: Value) -> Template {
        complete(&mut object, &self.manifests.deploy);
        self.relocation.template(&object)
    }

    fn add_object(&mut self, object: &Value) {
        let (_, kind, _, name) = id(object);
        let mut template = self.template(object.clone());
        match kind {
            // Helm keeps the release in that namespace, so it must exist first.
            "Namespace" if name == self.manifests.deploy.namespace => {}
            "CustomResourceDefinition" => {
                template.object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into();
                if self.manifests.chart.installed_crds.contains(name) {
                    let (chart, name) = (&self.manifests.deploy.name, quoted(name));
                    let versions = object["spec"]["versions"].as_array().into_iter().flatten();
                    let versions: String =
                        versions.map(|one| format!(" {}", quoted(text(&one["name"])))).collect();
                    let helper = format!("include `{chart}.liveSpec` (list . {name}{versions}) | fromJson");
                    template.set("", "spec", Action::Prefer(helper));
                }
                self.add(&template, Some(".Values.crds.enabled"));
            }
            _ if self.manifests.is_own(object, "PodDisruptionBudget") => {
                self.add(&template, Some("gt (int .Values.replicas) 1"));
            }
            _ => self.add(&template, None),
        }
    }

    /// Each CRD has a file, since Helm limits a file's size. The other objects have one for each kind.
    fn add(&mut self, template: &Template, condition: Option<&str>) {
        let (_, kind, _, name) = id(&template.object);
        let stem =
            if kind == "CustomResourceDefinition" { format!("crd-{name}") } else { kind.to_lowercase() };
        let stem = stem.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let file = self.files.entry(format!("{TEMPLATES}/{stem}.yaml")).or_default();
        *file += &match condition {
            Some(condition) => format!("{{{{ if {condition} -}}}}\n---\n{}{{{{ end -}}}}\n", template.text()),
            None => format!("---\n{}", template.text()),
        };
    }

    fn finish(mut self, version: &str, app_version: &str) -> Files {
        let name = &self.manifests.deploy.name;
        let comment = "Whether the release installs and upgrades the CRDs. It never deletes one.";
        self.values.add(comment, "crds", json!({"enabled": true}));
        let metadata = json!({
            "apiVersion": "v2",
            "name": name,
            "description": format!("The operator {name}"),
            "type": "application",
            "version": version,
            "appVersion": app_version,
        });
        let heading = "# Derived from the operator's code. After a change to that, write the chart again.\n";
        for (path, text) in [
            ("Chart.yaml".to_owned(), format!("{heading}{}", yaml(metadata))),
            ("values.yaml".to_owned(), format!("{heading}\n{}\n", self.values.0.trim_end())),
            ("values.schema.json".to_owned(), include_str!("values.schema.json").to_owned()),
            (format!("{TEMPLATES}/_helpers.tpl"), include_str!("helpers.tpl").replace("CHART", name)),
            (format!("{TEMPLATES}/NOTES.txt"), self.notes()),
        ] {
            self.files.insert(path, text);
        }
        self.files
    }

    /// What Helm prints after an install or an upgrade.
    fn notes(&self) -> String {
        let Manifests { deploy, objects, chart, .. } = self.manifests;
        let mut lines = vec![format!(
            "The operator is the Deployment {} in the namespace {{{{ .Release.Namespace }}}}.",
            deploy.name
        )];
        lines.extend(self.manifests.all_notes().iter().map(|note| format!("{{{{ {} }}}}", quoted(note))));
        if !chart.installed_crds.is_empty() {
            lines.push("The operator also installs its CRDs, so their upgrade is complete once a new pod has started.".to_owned());
        }
        let crds = || objects.iter().filter(|object| object["kind"] == "CustomResourceDefinition");
        if crds().next().is_some() {
            lines.push("\nAn uninstall keeps the CRDs and their objects. Delete the objects first if they are to go, since".to_owned());
            lines.push(
                "only a running operator cleans up after them and takes its finalizers off.".to_owned(),
            );
        }
        if crds().any(|crd| crd["spec"]["conversion"]["strategy"] == "Webhook") {
            lines.push("A CRD that stays still names the operator's conversion webhook. Until the operator is installed".to_owned());
            lines.push("again or the CRD is deleted, each request that needs a conversion fails.".to_owned());
        }
        lines.join("\n") + "\n"
    }
}

fn is_semantic_version(version: &str) -> bool {
    let is_number = |part: &str| part.parse::<u64>().is_ok_and(|number| number.to_string() == part);
    let is_word = |part: &str| {
        !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let (rest, build) = version.split_once('+').unwrap_or((version, "0"));
    let (core, pre_release) = rest.split_once('-').unwrap_or((rest, "0"));
    core.split('.').map(is_number).eq([true; 3])
        && pre_release.split('.').chain(build.split('.')).all(is_word)
}
