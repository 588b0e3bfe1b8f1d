//! Turns an unsuccessful HTTP response into an [`ErrorKind`], and removes from it what could quote an object or a
//! Secret.

use http::{Response, header};
use http_body_util::{BodyExt, Limited};
use kube::core::{Status, response::StatusDetails};

use crate::{DeniedBy, ErrorKind, action::Action, refusal::redact, transport::ResponseBody};

const LARGEST_ERROR_BODY: usize = 16 << 20;

pub(super) async fn error_of(action: &Action, response: Response<ResponseBody>) -> ErrorKind {
    let (head, body) = response.into_parts();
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
    // A 404 about an object names the object. Any other 404 means that the path is not served, unless a webhook chose
    // the code.
    let names_nothing = status.details.as_ref().is_none_or(|details| details.name.is_empty());
    if status.code == 404 && names_nothing && DeniedBy::of(&status).is_none() {
        return ErrorKind::NotServed;
    }
    if let Some(seconds) =
        head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok())
    {
        // `StatusDetails` has no `Default`.
        let details = status.details.or_else(|| serde_json::from_str("{}").ok());
        status.details = details.map(|details| StatusDetails { retry_after_seconds: seconds, ..details });
    }
    redact::drop_echoed_patch(&mut status);
    if action.writes_a_secret() {
        redact::secret_refusal(&mut status);
    }
    ErrorKind::Refused(status.boxed())
}
