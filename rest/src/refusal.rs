//! Turns an answer that is no success into an error.

use http::{Response, header};
use http_body_util::{BodyExt, Limited};
use kube::core::{Status, response::StatusDetails};

use crate::{ErrorKind, connection::Incoming, redact, transport::Action};

const LARGEST_ERROR_BODY: usize = 16 << 20;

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
    // A 404 about an object names it. Any other is about the path.
    if status.code == 404 && status.details.as_ref().is_none_or(|details| details.name.is_empty()) {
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
