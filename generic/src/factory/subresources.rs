//! The requests behind [`SubresourceClient`].

use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use k8s_openapi::api::{
    authentication::v1::TokenRequestSpec, autoscaling::v1::Scale,
    certificates::v1::CertificateSigningRequest, core::v1::Pod,
};
use kube::api::{LogParams, PatchParams};
use remuda_condition::Cond;
use remuda_rest::{
    __private::{blocking_budget, is_uid_mismatch},
    Key, RawObject, Result,
};
#[cfg(feature = "exec")]
use remuda_rest::{ErrorKind, Exec, ExecOutput, PortStream};
use serde::Deserialize;
use serde_json::json;

use super::TypedController;
use crate::{Eviction, LogLines, Object, Patch, SubresourceClient, SubresourceExt, Token};

#[async_trait]
impl<K: Object> SubresourceClient<K> for TypedController<K> {
    async fn evict(&self, pod: &Pod) -> Result<Eviction> {
        let key = Key::of(pod);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": key.name()},
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
        });
        let Err(error) = self.create_subresource_json(&key, "eviction", &eviction.to_string().into()).await
        else {
            return Ok(Eviction::Evicted);
        };
        // A webhook may refuse with any code, and its refusal says nothing about the Pod or its budget.
        let Some(status) = error.status().filter(|_| !error.is_denied_by_webhook()) else {
            return Err(error);
        };
        match blocking_budget(status) {
            Some(message) => Ok(Eviction::Blocked { message: message.to_owned() }),
            None if error.is_not_found() || is_uid_mismatch(status) => Ok(Eviction::Gone),
            None => Err(error),
        }
    }

    async fn resize(&self, pod: &Pod) -> Result<Pod> {
        self.cast().replace(pod, Some("resize")).await
    }

    async fn logs(&self, pod: &Key, params: &LogParams) -> Result<LogLines> {
        let mut body = self.rest.open_logs(self.resource(), pod, params).await?;
        if params.follow {
            body.allow(Duration::MAX);
        }
        Ok(stream::try_unfold(body, async |mut body| Ok(body.line().await?.map(|line| (line, body)))).boxed())
    }

    #[cfg(feature = "exec")]
    async fn exec(&self, pod: &Key, exec: &Exec) -> Result<ExecOutput> {
        self.refuse_dry_run(pod)?;
        self.rest.exec(self.resource(), pod, exec).await
    }

    #[cfg(feature = "exec")]
    async fn port_forward(&self, pod: &Key, port: u16) -> Result<Box<dyn PortStream>> {
        self.refuse_dry_run(pod)?;
        self.rest.port_forward(self.resource(), pod, port).await
    }

    async fn get_scale(&self, key: &Key) -> Result<Scale> {
        self.get_subresource(key, "scale").await
    }

    async fn set_replicas(&self, key: &Key, replicas: i32) -> Result<Scale> {
        let patch = Patch::Merge(json!({"spec": {"replicas": replicas}}));
        self.patch_by_key(key, Some("scale"), &patch, &PatchParams::default()).await
    }

    async fn create_token(&self, account: &Key, spec: &TokenRequestSpec) -> Result<Token> {
        #[derive(Deserialize)]
        struct Issued {
            status: Token,
        }
        Ok(self.create_subresource::<Issued>(account, "token", &json!({"spec": spec})).await?.status)
    }

    async fn approve(
        &self,
        request: &CertificateSigningRequest,
        reason: &str,
        message: &str,
    ) -> Result<CertificateSigningRequest> {
        self.cast().replace(&decided(request, "Approved", reason, message), Some("approval")).await
    }

    async fn deny(
        &self,
        request: &CertificateSigningRequest,
        reason: &str,
        message: &str,
    ) -> Result<CertificateSigningRequest> {
        self.cast().replace(&decided(request, "Denied", reason, message), Some("approval")).await
    }

    async fn get_subresource_json(&self, key: &Key, subresource: &str) -> Result<RawObject> {
        self.rest.get_subresource(self.resource(), key, subresource).await
    }

    async fn create_subresource_json(
        &self,
        key: &Key,
        subresource: &str,
        body: &RawObject,
    ) -> Result<RawObject> {
        self.rest.create_subresource(self.resource(), key, subresource, body, &self.post_params()).await
    }
}

#[cfg(feature = "exec")]
impl<K> TypedController<K> {
    /// The server has no dry run for a command or a connection, either of which may change things.
    fn refuse_dry_run(&self, pod: &Key) -> Result<()> {
        let why =
            || ErrorKind::Invalid("the client is set to a dry run, which this call does not have".to_owned());
        match self.options.dry_run {
            true => Err(crate::ClientError::new(format_args!("connect to the Pod {pod}"), why())),
            false => Ok(()),
        }
    }
}

fn decided(
    request: &CertificateSigningRequest,
    decision: &'static str,
    reason: &str,
    message: &str,
) -> CertificateSigningRequest {
    let mut request = request.clone();
    Cond::new(decision).set(&mut request.status, true, Some(reason), message);
    request
}
