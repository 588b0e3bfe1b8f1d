//! What an operator's manifests need for its webhooks. The configurations are not among them: the operator applies those.

use std::time::Duration;

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use remuda_generic::{
    Permission,
    Verb::{Create, Get, List, Patch, Watch},
};
use remuda_operator::__private::Outline;

use crate::{Certificates, Endpoint, Registration};

impl Registration {
    pub(crate) fn outline(self, address: String, linger: Duration) -> Outline {
        Outline {
            permissions: self.permissions(),
            name: self.name,
            address,
            service: match self.endpoint {
                Endpoint::Service { key, port } => Some((key, port)),
                Endpoint::Url { .. } => None,
            },
            folder: match self.certificates {
                Certificates::Files { folder } => Some(folder),
                Certificates::Secret { .. } => None,
            },
            converted: self.converted,
            conversion: self.conversion,
            linger,
        }
    }

    fn permissions(&self) -> Vec<Permission> {
        let mut all = vec![
            // RBAC sees no name in a list by label, nor in a create.
            Permission::on::<MutatingWebhookConfiguration>([List]),
            Permission::on::<ValidatingWebhookConfiguration>([List]),
            Permission::on::<MutatingWebhookConfiguration>(self.mutating.as_ref().map(|_| Create)),
            Permission::on::<ValidatingWebhookConfiguration>(self.validating.as_ref().map(|_| Create)),
        ];
        for name in &self.converted {
            all.push(Permission::on::<CustomResourceDefinition>([Get, List, Watch, Patch]).named(name));
            // For the dry run that checks the fields which a new object brings in its annotations.
            let (plural, group) = name.split_once('.').unwrap_or_default();
            all.push(Permission::on_resource(group, plural, [Create]).in_all_namespaces());
        }
        if let Some(key) = self.certificates.key() {
            let secret = Permission::on::<Secret>([Get, List, Watch, Create, Patch]).named(key.name());
            all.push(secret.in_namespace(key.namespace().unwrap_or_default()));
        }
        all
    }
}
