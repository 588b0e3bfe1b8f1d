//! The ConfigMap, Deployment and Service of a Website.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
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

    ObjectSet::new()
        .with(&pages)
        .with(&Deployment { metadata: metadata.clone(), spec: Some(deployment), status: None })
        .with(&Service { metadata, spec: Some(service), status: None })
}

fn pod_of(website: &Website, config_map: String) -> PodSpec {
    let secret =
        website.secret_name().map(|name| SecretEnvSource { name: name.to_owned(), optional: Some(true) });
    let mount = VolumeMount {
        name: "pages".into(),
        mount_path: "/usr/share/nginx/html".into(),
        ..Default::default()
    };
    let server = Container {
        name: "server".into(),
        image: Some(website.spec.image.clone()),
        ports: Some(vec![ContainerPort { container_port: PORT, ..Default::default() }]),
        env_from: secret.map(|secret| vec![EnvFromSource { secret_ref: Some(secret), ..Default::default() }]),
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
