//! The ConfigMap, Deployment and Service of a Website, and the Job that runs when it is deleted.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        batch::v1::{Job, JobSpec},
        core::v1::{
            ConfigMap, ConfigMapVolumeSource, Container, ContainerPort, EnvFromSource, PodSpec,
            PodTemplateSpec, SecretEnvSource, Service, ServicePort, ServiceSpec, Volume, VolumeMount,
        },
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use remuda_generic::{apply::name, prelude::*};

use super::api::Website;

/// On the pod template, so that the pods roll when its value changes.
pub const SECRET_VERSION: &str = "example.com/secret-version";

const LABEL: &str = "example.com/website";
const PORT: i32 = 8080;

/// The name of all three children. A Website whose name a Service cannot have gets one made from a digest.
pub fn child_name(website: &str) -> String {
    let fits = website.len() <= 63 && !website.contains('.') && website.starts_with(char::is_alphabetic);
    if fits { website.to_owned() } else { format!("website-{}", name::hex(website, 16)) }
}

pub(super) fn children_of(website: &Website, secret_version: Option<&str>) -> ObjectSet {
    let name = child_name(&website.name_any());
    let labels = BTreeMap::from([(LABEL.to_owned(), name.clone())]);
    let metadata =
        ObjectMeta { name: Some(name.clone()), labels: Some(labels.clone()), ..ObjectMeta::default() };

    let pages = ConfigMap {
        metadata: metadata.clone(),
        data: Some(website.spec.pages.clone()),
        ..Default::default()
    };
    let annotations = secret_version.map(|version| [(SECRET_VERSION.to_owned(), version.to_owned())].into());
    let template = PodTemplateSpec {
        metadata: Some(ObjectMeta { labels: Some(labels.clone()), annotations, ..ObjectMeta::default() }),
        spec: Some(pod_of(website, name)),
    };
    let deployment = DeploymentSpec {
        replicas: Some(website.spec.replicas.unwrap_or(1)),
        selector: LabelSelector { match_labels: Some(labels.clone()), ..Default::default() },
        template,
        ..Default::default()
    };
    let port = ServicePort { port: 80, target_port: Some(IntOrString::Int(PORT)), ..Default::default() };
    let service = ServiceSpec { selector: Some(labels), ports: Some(vec![port]), ..Default::default() };

    // No pod starts for pages that the server refused. In a teardown, the pods are gone before what they mount.
    ObjectSet::new()
        .with(&pages)
        .then()
        .with(&Deployment { metadata: metadata.clone(), spec: Some(deployment), status: None })
        .with(&Service { metadata, spec: Some(service), status: None })
}

/// Its pod has no labels, so the Service sends it nothing. It mounts no other child, which a foreground delete would take.
pub(super) fn teardown_of(website: &Website) -> Option<ObjectSet> {
    let command = website.spec.teardown.clone().filter(|command| !command.is_empty())?;
    let container = Container {
        name: "teardown".into(),
        image: Some(website.spec.image.clone()),
        command: Some(command),
        env_from: environment_of(website),
        ..Default::default()
    };
    let pod = PodSpec {
        containers: vec![container],
        restart_policy: Some("Never".into()),
        automount_service_account_token: Some(false),
        ..Default::default()
    };
    let spec = JobSpec {
        template: PodTemplateSpec { metadata: None, spec: Some(pod) },
        backoff_limit: Some(2),
        // A pod that cannot start then shows as a failure.
        active_deadline_seconds: Some(600),
        ..Default::default()
    };
    let name = safe_concat_name([&*child_name(&website.name_any()), "teardown"]);
    let metadata = ObjectMeta { name: Some(name), ..ObjectMeta::default() };
    Some(ObjectSet::new().with(&Job { metadata, spec: Some(spec), status: None }))
}

fn environment_of(website: &Website) -> Option<Vec<EnvFromSource>> {
    let secret = SecretEnvSource { name: website.secret_name()?.to_owned(), optional: Some(true) };
    Some(vec![EnvFromSource { secret_ref: Some(secret), ..Default::default() }])
}

fn pod_of(website: &Website, config_map: String) -> PodSpec {
    let mount = VolumeMount {
        name: "pages".into(),
        mount_path: "/usr/share/nginx/html".into(),
        ..Default::default()
    };
    let server = Container {
        name: "server".into(),
        image: Some(website.spec.image.clone()),
        ports: Some(vec![ContainerPort { container_port: PORT, ..Default::default() }]),
        env_from: environment_of(website),
        volume_mounts: Some(vec![mount]),
        ..Default::default()
    };
    let pages = Some(ConfigMapVolumeSource { name: config_map, ..Default::default() });
    PodSpec {
        containers: vec![server],
        volumes: Some(vec![Volume { name: "pages".into(), config_map: pages, ..Default::default() }]),
        automount_service_account_token: Some(false),
        ..Default::default()
    }
}
