//! The calls of subresources: eviction, scale, resize, tokens, approval, logs, exec, port-forward, and any other.
//!
//! They are all in one trait that every client has, so that a kind's one mock covers them. A call's `where` clause
//! keeps it from the other kinds, and keeps its code out of their programs.

use std::{borrow::Borrow, fmt};

use async_trait::async_trait;
use futures::stream::BoxStream;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet, StatefulSet},
        authentication::v1::TokenRequestSpec,
        autoscaling::v1::Scale,
        certificates::v1::CertificateSigningRequest,
        core::v1::{Pod, ReplicationController, ServiceAccount},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::api::{DynamicObject, LogParams};
use remuda_rest::{DecodeError, ErrorKind, Key, RawObject, Result, decode_object};
#[cfg(feature = "exec")]
use remuda_rest::{Exec, ExecOutput, PortStream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{ClientError, Object};

/// The API server's answer to a request to evict a Pod.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "a disruption budget may have blocked the eviction"]
pub enum Eviction {
    /// The Pod is being deleted. It may still be running, for its grace period.
    Evicted,
    /// A PodDisruptionBudget does not allow the eviction now. Try again later.
    Blocked {
        /// The server's explanation, which names the budget.
        message: String,
    },
    /// The Pod no longer exists, or another Pod has taken its name.
    Gone,
}

/// A ServiceAccount's token. `Debug` does not show the token itself.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Token {
    /// The bearer token.
    pub token: String,
    /// When the token expires. The server may have chosen another lifetime than the one that was asked for.
    #[serde(rename = "expirationTimestamp")]
    pub expires: Time,
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("expires", &self.expires.0).finish_non_exhaustive()
    }
}

/// A kind that has the subresource `scale`. If your own CRD has it, write `impl Scalable for YourKind {}`.
pub trait Scalable {}

impl Scalable for Deployment {}
impl Scalable for DynamicObject {}
impl Scalable for ReplicaSet {}
impl Scalable for ReplicationController {}
impl Scalable for StatefulSet {}

/// Calls the subresources of a kind. Each method names the permission that it needs.
#[async_trait]
pub trait SubresourceClient<K: Object>: Send + Sync {
    /// Deletes the Pod if its disruption budget allows. If `pod` has a UID, a newer Pod of its name is safe.
    /// Needs `create` on `pods/eviction`.
    async fn evict(&self, pod: &Pod) -> Result<Eviction>
    where
        K: Borrow<Pod>;

    /// Saves the resources of the Pod's containers, which a plain update may not change. A stale resourceVersion is a
    /// conflict. Needs `update` on `pods/resize`, and `get` on `pods` unless the Pod is in a cache.
    async fn resize(&self, pod: &Pod) -> Result<Pod>
    where
        K: Borrow<Pod>;

    /// The lines of a container's log, without their line breaks. With `params.follow`, the stream lasts until the
    /// container or the connection ends. A line over 1 MiB comes in pieces. Needs `get` on `pods/log`.
    async fn logs(&self, pod: &Key, params: &LogParams) -> Result<LogLines>
    where
        K: Borrow<Pod>;

    /// Runs a command in a container, and waits for its end. An exit code other than 0 is no error, but over 64 MiB of
    /// output is. Needs `get` and `create` on `pods/exec`, and the feature `exec`.
    #[cfg(feature = "exec")]
    async fn exec(&self, pod: &Key, exec: &Exec) -> Result<ExecOutput>
    where
        K: Borrow<Pod>;

    /// Connects to a port of the Pod. The Pod sees the end of the writing only when the stream is dropped.
    /// Needs `get` and `create` on `pods/portforward`, and the feature `exec`.
    #[cfg(feature = "exec")]
    async fn port_forward(&self, pod: &Key, port: u16) -> Result<Box<dyn PortStream>>
    where
        K: Borrow<Pod>;

    /// Reads the desired and the present number of replicas. Needs `get` on the subresource `scale`.
    async fn get_scale(&self, key: &Key) -> Result<Scale>
    where
        K: Scalable;

    /// Sets the desired number of replicas, whatever it was. Needs `patch` on the subresource `scale`.
    async fn set_replicas(&self, key: &Key, replicas: i32) -> Result<Scale>
    where
        K: Scalable;

    /// Issues a token for the ServiceAccount. Needs `create` on `serviceaccounts/token`.
    async fn create_token(&self, account: &Key, spec: &TokenRequestSpec) -> Result<Token>
    where
        K: Borrow<ServiceAccount>;

    /// Approves the request as it was read: a stale resourceVersion is a conflict. Needs `update` on
    /// `certificatesigningrequests/approval`, `approve` on the request's signer, and `get` unless the request is in a cache.
    async fn approve(
        &self,
        request: &CertificateSigningRequest,
        reason: &str,
        message: &str,
    ) -> Result<CertificateSigningRequest>
    where
        K: Borrow<CertificateSigningRequest>;

    /// Like [`approve`](Self::approve), but denies the request.
    async fn deny(
        &self,
        request: &CertificateSigningRequest,
        reason: &str,
        message: &str,
    ) -> Result<CertificateSigningRequest>
    where
        K: Borrow<CertificateSigningRequest>;

    /// What [`SubresourceExt::get_subresource`] calls, and so what a mock must expect.
    async fn get_subresource_json(&self, key: &Key, subresource: &str) -> Result<RawObject>;

    /// What [`SubresourceExt::create_subresource`] calls, and so what a mock must expect.
    async fn create_subresource_json(
        &self,
        key: &Key,
        subresource: &str,
        body: &RawObject,
    ) -> Result<RawObject>;
}

/// The lines of a log. The stream ends after an error.
pub type LogLines = BoxStream<'static, Result<String>>;

/// Calls a subresource that has no method of its own, with types of your choice.
pub trait SubresourceExt<K: Object>: SubresourceClient<K> {
    /// Reads the subresource as a `T`.
    fn get_subresource<T: DeserializeOwned>(
        &self,
        key: &Key,
        subresource: &str,
    ) -> impl Future<Output = Result<T>> + Send {
        async move {
            let answer = self.get_subresource_json(key, subresource).await?;
            decode_object(answer.as_bytes()).map_err(|error| undecodable(key, subresource, error))
        }
    }

    /// Posts `body` to the subresource, and reads the answer as a `T`.
    fn create_subresource<T: DeserializeOwned>(
        &self,
        key: &Key,
        subresource: &str,
        body: &(impl Serialize + Sync),
    ) -> impl Future<Output = Result<T>> + Send {
        async move {
            let fail = |error| undecodable(key, subresource, error);
            let body = serde_json::to_vec(body).map_err(|error| fail(DecodeError::new(".", &error)))?;
            decode_object(self.create_subresource_json(key, subresource, &body.into()).await?.as_bytes())
                .map_err(fail)
        }
    }
}

impl<K: Object, C: SubresourceClient<K> + ?Sized> SubresourceExt<K> for C {}

fn undecodable(key: &Key, subresource: &str, error: DecodeError) -> ClientError {
    ClientError::new(format_args!("call the subresource {subresource} of {key}"), ErrorKind::Decode(error))
}
