//! The settings of the manifests that cannot be derived from the operator's code: its name, image and arguments.

use std::{ffi::OsString, str::FromStr};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_generic::apply::name::safe_concat_name;
use remuda_rest::__private::{is_dns_label, is_dns_subdomain};
use serde_json::{Value, json};

use crate::Error;

/// The flags that ask for manifests, and so are no part of a running operator's arguments.
const PRINTING_FLAGS: [&str; 3] = ["--print-manifests", "--image", "--write-chart"];

/// How an operator is to be deployed, for [`Operator::manifests`](crate::Operator::manifests). It parses from the
/// `NAMESPACE/NAME` of its ServiceAccount.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Deploy {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(super) image: Option<String>,
    pub(super) args: Vec<OsString>,
    pub(super) crds: Vec<CustomResourceDefinition>,
    pub(super) has_network_policy: bool,
}

pub(super) fn check_namespace(namespace: &str) -> Result<(), String> {
    if is_dns_label(namespace) {
        return Ok(());
    }
    Err(format!("{namespace:?} is not a namespace; use up to 63 lower-case letters, digits or '-'"))
}

impl Deploy {
    /// Deploys the operator under this ServiceAccount. The Deployment gets the same name.
    pub fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        check_namespace(namespace).map_err(Error::Manifests)?;
        if !is_dns_subdomain(name) {
            let advice = "use up to 253 lower-case letters, digits, '-' or '.'";
            return Err(Error::Manifests(format!("{name:?} is not a ServiceAccount's name; {advice}")));
        }
        let (namespace, name) = (namespace.to_owned(), name.to_owned());
        Ok(Self {
            namespace,
            name,
            image: None,
            args: Vec::new(),
            crds: Vec::new(),
            has_network_policy: false,
        })
    }

    /// `NAMESPACE.NAME`. A namespace has no dot, so no two accounts share this name.
    pub(super) fn full_name(&self) -> String {
        format!("{}.{}", self.namespace, self.name)
    }

    /// The labels of the operator's pods. The suffix keeps them apart from those of a workload that has the same name.
    pub(super) fn pod_labels(&self) -> Value {
        json!({"app.kubernetes.io/name": safe_concat_name([&*self.name, "operator"])})
    }

    /// Adds a Deployment of this image. Its probes need the operator to [listen](crate::Operator::listen) on `:PORT`.
    pub fn image(self, image: impl Into<Option<String>>) -> Self {
        Self { image: image.into(), ..self }
    }

    /// Sets the container's arguments. `--print-manifests`, `--image` and `--write-chart` are left out with their
    /// values, so a program can pass its own arguments.
    pub fn args(self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let mut given = args.into_iter().map(Into::<OsString>::into).peekable();
        let mut args = Vec::new();
        while let Some(arg) = given.next() {
            let text = arg.to_string_lossy().into_owned();
            if text == "--" {
                args.push(arg);
                args.extend(&mut given);
            } else if PRINTING_FLAGS.contains(&&*text) {
                // `--print-manifests` may come without a value.
                given.next_if(|next| !next.as_encoded_bytes().starts_with(b"-"));
            } else if !text.split_once('=').is_some_and(|(flag, _)| PRINTING_FLAGS.contains(&flag)) {
                args.push(arg);
            }
        }
        Self { args, ..self }
    }

    /// Adds CRDs that the operator does not install. Those that it [does](crate::Operator::crds) are printed anyway.
    pub fn crds(mut self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        self.crds.extend(crds);
        self
    }

    /// Adds a NetworkPolicy for the traffic to the operator's pods. Anyone can reach the probes and the webhooks, and only
    /// namespaces with the label `metrics: enabled` can reach the metrics' own port. Outgoing traffic is not limited.
    pub fn network_policy(self, is_wanted: bool) -> Self {
        Self { has_network_policy: is_wanted, ..self }
    }
}

impl FromStr for Deploy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed =
            || Error::Manifests(format!("{text:?} names no ServiceAccount; write NAMESPACE/NAME"));
        text.split_once('/').ok_or_else(malformed).and_then(|(namespace, name)| Self::new(namespace, name))
    }
}
