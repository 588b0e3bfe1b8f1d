//! Turns the settings of the operator's objects into the chart's values. What the objects had becomes the default.

use serde_json::{Value, json};

use super::template::{Action, Template, yaml};
use crate::manifests::{Manifests, objects::text, workload::CONTAINER};

const POD: &str = "/spec/template/spec";

/// The text of `values.yaml`.
#[derive(Default)]
pub(super) struct Values(pub String);

impl Values {
    pub fn add(&mut self, comment: &str, name: &str, default: Value) {
        self.0.extend(comment.lines().map(|line| format!("# {line}\n")));
        self.0 += &yaml(json!({name: default}));
        self.0.push('\n');
    }

    /// Adds the Deployment's values, and returns the tag of its image.
    pub fn take_from_deployment(
        &mut self,
        template: &mut Template,
        manifests: &Manifests,
    ) -> Result<Option<String>, String> {
        let include = |helper: &str| {
            Action::Replace(format!("{{{{ include `{}.{helper}` . }}}}", manifests.deploy.name))
        };
        let or = |value: Value, empty: Value| if value.is_null() { empty } else { value };
        let containers = template.object["spec"]["template"]["spec"]["containers"].as_array();
        let at = containers.and_then(|all| all.iter().position(|container| container["name"] == CONTAINER));
        let container = format!(
            "{POD}/containers/{}",
            at.ok_or(format!("the Deployment has no container {CONTAINER:?}"))?
        );

        let image = template.set(&container, "image", include("image"));
        let (repository, tag, digest) = split_image(text(&image));
        let policy = template.set(
            &container,
            "imagePullPolicy",
            Action::Optional(".Values.image.pullPolicy".to_owned()),
        );
        self.add(
            "The operator's image. The repository is required. With neither a tag nor a digest, the tag is the chart's appVersion.\n\
             A digest wins over a tag, so clear it to choose the image by its tag.",
            "image",
            // An empty tag lets `helm upgrade --reuse-values` move on to the new chart's image.
            json!({"repository": repository, "tag": if digest.is_empty() { "" } else { tag }, "digest": digest, "pullPolicy": text(&policy)}),
        );

        let replicas = template.object["spec"]["replicas"].as_u64().unwrap_or(1);
        // A program that sets several replicas by itself knows that they can run side by side.
        let (comment, action) = match manifests.chart.has_lease || replicas > 1 {
            true => ("The number of pods.", Action::Replace("{{ int .Values.replicas }}".to_owned())),
            false => (
                "The number of pods. This operator holds no Lease, so it can have at most 1.",
                include("singleReplica"),
            ),
        };
        template.set("/spec", "replicas", action);
        self.add(comment, "replicas", replicas.into());

        for (parent, name, empty, comment) in [
            (&*container, "resources", json!({}), "The container's requests and limits."),
            (
                &*container,
                "securityContext",
                json!({}),
                "The container's security context. On OpenShift, set runAsUser to null.",
            ),
            (
                POD,
                "imagePullSecrets",
                json!([]),
                "The Secrets with which the image is pulled, each as {name: NAME}.",
            ),
            (
                POD,
                "nodeSelector",
                json!({}),
                "This and the next four values are the pod's fields of the same names.",
            ),
            (POD, "tolerations", json!([]), ""),
            (POD, "affinity", json!({}), ""),
            (POD, "topologySpreadConstraints", json!([]), ""),
            (POD, "priorityClassName", json!(""), ""),
        ] {
            let default = template.set(parent, name, Action::Optional(format!(".Values.{name}")));
            self.add(comment, name, or(default, empty));
        }
        for (field, name) in [("labels", "podLabels"), ("annotations", "podAnnotations")] {
            template.set("/spec/template/metadata", field, Action::Extend(format!(".Values.{name}")));
            self.add(
                &format!("More {field} for the pods. They cannot replace the chart's own."),
                name,
                json!({}),
            );
        }
        Ok((!tag.is_empty()).then(|| tag.to_owned()))
    }

    pub fn take_from_network_policy(&mut self, template: &mut Template, is_enabled: bool) {
        let mut comment = "A NetworkPolicy that closes every port of the pods but those of the probes, the webhooks and the metrics.".to_owned();
        let mut default = json!({"enabled": is_enabled});
        let rules = template.object["spec"]["ingress"].as_array();
        if let Some(at) = rules.and_then(|rules| rules.iter().position(|rule| rule["from"].is_array())) {
            let rule = format!("/spec/ingress/{at}");
            template.set(&rule, "from", Action::Prefer(".Values.networkPolicy.metricsFrom".to_owned()));
            default["metricsFrom"] = json!([]);
            comment += "\nmetricsFrom lists the peers that may reach the metrics, in place of the namespaces with the label metrics=enabled.";
        }
        self.add(&comment, "networkPolicy", default);
    }
}

/// The repository, the tag and the digest. Each is empty if the image lacks it.
fn split_image(image: &str) -> (&str, &str, &str) {
    let (named, digest) = image.split_once('@').unwrap_or((image, ""));
    // A colon before the last slash belongs to the registry's port.
    let (repository, tag) =
        named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, ""));
    (repository, tag, digest)
}
