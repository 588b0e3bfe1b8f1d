//! Turns an answer that is no success into an error, and tells which errors call for new credentials.

use http::{Response, header};
use http_body_util::{BodyExt, Limited};
use kube::core::{Status, response::StatusDetails};

use crate::{DeniedBy, ErrorKind, connection::Incoming, redact, transport::Action};

const LARGEST_ERROR_BODY: usize = 16 << 20;

/// In TLS 1.3 the server checks the client's certificate after the client has finished its part of the handshake. The
/// client may then see the connection close before it reads the alert.
pub(crate) const CLOSED_UNUSED: &str = "the server closed a new connection before any request was sent";

/// The TLS alerts by which a server refuses a client certificate, as rustls names them. Only a handshake has these.
const CERTIFICATE_ALERTS: [&str; 6] =
    ["Certificate", "BadCertificate", "UnknownCA", "AccessDenied", "DecryptError", "HandshakeFailure"];

/// Whether the server or a gateway refused the credentials. It has then not looked at the request.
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

pub(crate) async fn refusal(action: &Action, answer: Response<Incoming>) -> ErrorKind {
    let (head, body) = answer.into_parts();
    let body = Limited::new(body, LARGEST_ERROR_BODY)
        .collect()
        .await
        .map(|body| body.to_bytes())
        .unwrap_or_default();
    let mut status = serde_json::from_slice::<Status>(&body)
        .ok()
        .filter(|status| !status.message.is_empty())
        .unwrap_or_else(|| Status::failure(&format!("the server answered {}", head.status), ""));
    status.code = head.status.as_u16();
    // A 404 about an object names it. Any other is about the path, unless a webhook chose the code.
    let names_nothing = status.details.as_ref().is_none_or(|details| details.name.is_empty());
    if status.code == 404 && names_nothing && DeniedBy::of(&status).is_none() {
        return ErrorKind::NotServed;
    }
    if let Some(seconds) =
        head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok())
    {
        status.details.get_or_insert_with(no_details).retry_after_seconds = seconds;
    }
    redact::drop_echoed_patch(&mut status);
    if action.writes_a_secret() {
        redact::secret_refusal(&mut status);
    }
    ErrorKind::Refused(status.boxed())
}

fn no_details() -> StatusDetails {
    let text = String::new;
    StatusDetails {
        name: text(),
        group: text(),
        kind: text(),
        uid: text(),
        causes: Vec::new(),
        retry_after_seconds: 0,
    }
}
