//! Sends HTTP requests with one fixed set of credentials, and describes the failures of doing so.
//!
//! With the feature `ring`, the module `pooled` manages the connections. Without it, kube's client does.

#[cfg(feature = "ring")]
mod pooled;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use kube::client::{AuthError, Body};
#[cfg(feature = "ring")]
pub(crate) use pooled::build;
use tower::util::BoxCloneSyncService;

use crate::{DeniedBy, ErrorKind, describe_chain};

pub(crate) type ResponseBody = UnsyncBoxBody<Bytes, kube::Error>;
pub(crate) type Transport = BoxCloneSyncService<Request<Body>, Response<ResponseBody>, kube::Error>;

/// A request extension for a later page of a list, which gets an HTTP/1.1 connection to itself.
#[derive(Clone)]
pub(crate) struct LaterPage;
/// A response extension: HTTP/2 pings reach the API server, so the body fails within 30 s if the connection dies.
#[derive(Clone)]
pub(crate) struct Pinged;

/// Uses kube's client, which alone knows the TLS library that the program chose. Also returns when the client
/// certificate expires.
#[cfg(not(feature = "ring"))]
pub(crate) fn build(config: kube::Config) -> kube::Result<(Transport, Option<k8s_openapi::jiff::Timestamp>)> {
    let client = kube::Client::try_from(config)?;
    let expiry = *client.valid_until();
    let service = tower::service_fn(move |request| {
        let client = client.clone();
        async move { Ok(client.send(request).await?.map(ResponseBody::new)) }
    });
    Ok((Transport::new(service), expiry))
}

/// Marks an error that may mean a refused certificate. In TLS 1.3 the server checks the client's certificate after the
/// client has finished its part of the handshake, so the client may see the connection close before it reads the alert.
const CLOSED_UNUSED: &str = "the server closed a new connection before any request was sent";

/// The TLS alerts by which a server refuses a client certificate, as rustls names them. They occur only in a handshake.
const CERTIFICATE_ALERTS: [&str; 6] =
    ["Certificate", "BadCertificate", "UnknownCA", "AccessDenied", "DecryptError", "HandshakeFailure"];

/// Whether the server or a gateway refused the credentials. If so, it has not acted on the request.
pub(crate) fn refuses_credentials(failure: &ErrorKind) -> bool {
    match failure {
        ErrorKind::Refused(status) => status.code == 401 && DeniedBy::of(status).is_none(),
        // h2 keeps only the text of a TLS error.
        ErrorKind::Connection(text) => match text.split_once("received fatal alert: ") {
            Some((_, alert)) => CERTIFICATE_ALERTS.iter().any(|name| alert.starts_with(name)),
            None => text.contains(CLOSED_UNUSED),
        },
        _ => false,
    }
}

pub(crate) fn connection_error(error: &kube::Error) -> ErrorKind {
    ErrorKind::Connection(describe_failure(error))
}

/// The text of a failure of kube's client, without what a credential plugin printed.
pub(crate) fn describe_failure(error: &kube::Error) -> String {
    let (auth, cause): (_, &(dyn std::error::Error + 'static)) = match error {
        kube::Error::Auth(auth) => (Some(auth), error),
        kube::Error::Service(cause) => (cause.downcast_ref(), cause.as_ref()),
        _ => (None, error),
    };
    match auth {
        Some(AuthError::AuthExecRun { out, .. }) => {
            format!("the credential plugin failed with {}; run it yourself to see why", out.status)
        }
        Some(AuthError::AuthExecParse(_)) => "the credential plugin printed no ExecCredential".to_owned(),
        _ => describe_chain(cause),
    }
}
