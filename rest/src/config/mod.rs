//! Loads the client's `Config` from the kubeconfig or the pod's service account, and chooses its proxy as kubectl does.

mod inline;
pub(crate) mod proxy;

pub use inline::{InvalidKubeconfig, inline_config};
use kube::{
    Config,
    config::{Cluster, Context, ExecAuthCluster, KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::{Error, ErrorKind, Result};

/// The current context of the kubeconfig, or else the pod's service account.
pub async fn load() -> Result<Config> {
    let Some((mut config, cluster)) = current().await else {
        return Config::infer().await.map_err(unloadable);
    };
    config.apply_debug_overrides();
    config.proxy_url = proxy::choose(cluster.proxy_url, &config.cluster_url).map_err(unloadable)?;
    Ok(config)
}

async fn current() -> Option<(Config, Cluster)> {
    let file = Kubeconfig::read().ok()?;
    let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let context = context.context.as_ref()?;
    let cluster = file.clusters.iter().find(|named| named.name == context.cluster)?.cluster.clone()?;
    let config = match Config::from_custom_kubeconfig(file.clone(), &KubeConfigOptions::default()).await {
        // kube refuses proxy settings that kubectl accepts, such as a `NO_PROXY` that starts with a comma.
        Err(KubeconfigError::ParseNoProxy(_) | KubeconfigError::ParseProxyUrl(_)) => {
            without_proxy(&file, context, &cluster)?
        }
        loaded => loaded.ok()?,
    };
    Some((config, cluster))
}

/// Builds the `Config` that kube would, but without a proxy. kube's loader has no option to skip the proxy settings.
fn without_proxy(file: &Kubeconfig, context: &Context, cluster: &Cluster) -> Option<Config> {
    let loaded = ExecAuthCluster::try_from(cluster).ok()?;
    let mut config = Config::new(cluster.server.as_ref()?.parse().ok()?);
    if let Some(bundle) = &loaded.certificate_authority_data {
        let certificates =
            pem::parse_many(bundle).ok()?.into_iter().filter(|block| block.tag() == "CERTIFICATE");
        config.root_cert = Some(certificates.map(pem::Pem::into_contents).collect());
    }
    if let Some(namespace) = &context.namespace {
        config.default_namespace.clone_from(namespace);
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.disable_compression = cluster.disable_compression.unwrap_or(false);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    let user = file.auth_infos.iter().find(|named| Some(&named.name) == context.user.as_ref());
    config.auth_info = user.and_then(|named| named.auth_info.clone()).unwrap_or_default();
    if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(loaded);
    }
    Some(config)
}

fn unloadable(why: impl ToString) -> Error {
    // A YAML error goes on to quote the lines around the fault, which may hold credentials.
    let first_line = why.to_string().lines().next().unwrap_or_default().to_owned();
    Error::new("load the kubeconfig", ErrorKind::Invalid(first_line))
}
