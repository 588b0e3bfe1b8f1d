//! What a program's set-up function is told by the command line, and what it tells in return.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_generic::{ClientError, FactoryBuilder, Key, SharedControllerFactory};
use remuda_rest::__private::load_config;

use super::flags::UsualFlags;
use crate::{Deploy, Error, Manifests};

/// What the usual flags say about how to set an operator up. [`CommandLine::run`](crate::CommandLine::run) passes it to the
/// program.
pub struct Setup {
    pub(super) flags: UsualFlags,
    /// The operator's ServiceAccount.
    pub(super) account: Deploy,
    /// The program's name and its `--namespace`, if it has a default namespace.
    pub(super) home: Option<Key>,
    pub(super) crds: Vec<CustomResourceDefinition>,
    /// The name of the webhook configurations, also if this run serves no webhooks.
    pub(super) webhooks: Option<String>,
    pub(super) edits: Vec<ManifestEdit>,
}

type ManifestEdit = Box<dyn FnOnce(&mut Manifests) -> Result<(), Error> + Send + Sync>;

impl Setup {
    /// Builds the factory that the flags ask for: an offline one to print, one that changes nothing to preview, and otherwise one
    /// on the cluster of the kubeconfig or of the Pod.
    pub async fn factory(&self, builder: FactoryBuilder) -> Result<SharedControllerFactory, ClientError> {
        if self.is_offline() {
            return Ok(builder.offline());
        }
        let mut config = load_config().await?;
        if self.flags.as_service_account.is_some() {
            let Deploy { namespace, name, .. } = &self.account;
            config.auth_info.impersonate = Some(format!("system:serviceaccount:{namespace}:{name}"));
        }
        if self.is_preview() { builder.for_preview() } else { builder }.connect(config).await
    }

    /// The operator's own namespace.
    pub fn namespace(&self) -> &str {
        self.home.as_ref().and_then(Key::namespace).unwrap_or(&self.account.namespace)
    }

    /// Whether the program only prints, and so needs no cluster and no credentials.
    pub fn is_offline(&self) -> bool {
        self.flags.is_offline()
    }

    /// Whether the program only previews. The set-up must then change nothing, except through the factory.
    pub fn is_preview(&self) -> bool {
        self.flags.preview.is_some()
    }

    /// Adds CRDs that the operator does not install itself, so that they are printed and previewed too.
    pub fn add_crds(&mut self, crds: impl IntoIterator<Item = CustomResourceDefinition>) {
        self.crds.extend(crds);
    }

    /// Lets `edit` change the manifests before they are printed or written as a chart.
    pub fn edit_manifests(
        &mut self,
        edit: impl FnOnce(&mut Manifests) -> Result<(), Error> + Send + Sync + 'static,
    ) {
        self.edits.push(Box::new(edit));
    }
}

impl std::fmt::Debug for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Setup").field("namespace", &self.namespace()).finish_non_exhaustive()
    }
}

/// Notes the name of the program's webhooks. Returns the default `NAMESPACE/NAME` of their Service and Secret, if there is one.
pub fn declare_webhooks(setup: &mut Setup, name: &str) -> Option<Key> {
    setup.webhooks = Some(name.to_owned());
    setup.home.clone()
}
