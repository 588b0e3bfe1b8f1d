//! Decodes an `AdmissionReview`, has the webhook decide it, and encodes the response. Even a malformed review gets a
//! response with its UID, if it has one.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use kube::core::Status;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    change::{Operation, RawChange},
    hook::AdmissionHook,
    refusal::Refusal,
};
use crate::metrics::Outcome;

/// An `AdmissionReview` or a `ConversionReview`.
#[derive(Deserialize)]
pub(crate) struct Review<T> {
    pub request: T,
}

#[derive(Deserialize)]
struct OnlyUid {
    uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewRequest<'a> {
    uid: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    kind: GroupKind,
    operation: Operation,
    #[serde(borrow)]
    user_info: Option<&'a RawValue>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    #[serde(borrow)]
    old_object: Option<&'a RawValue>,
    dry_run: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupKind {
    group: String,
    kind: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ReviewResponse<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

impl ReviewResponse<'_> {
    fn encode(self) -> Option<Vec<u8>> {
        let mut review =
            br#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":"#.to_vec();
        serde_json::to_writer(&mut review, &self).ok()?;
        review.push(b'}');
        Some(review)
    }
}

/// `None` if `body` is malformed, or lacks the object of its operation.
fn decode(body: &Bytes) -> Option<(ReviewRequest<'_>, RawChange)> {
    let received: ReviewRequest = serde_json::from_str::<Review<_>>(str::from_utf8(body).ok()?).ok()?.request;
    let slice = |json: &RawValue| body.slice_ref(json.get().as_bytes());
    let (object, old) = match received.operation {
        Operation::Delete => (received.old_object?, None),
        _ => (received.object?, received.old_object),
    };
    let request = RawChange {
        operation: received.operation,
        object: slice(object),
        old: old.map(slice),
        user: received.user_info.map_or(Bytes::from_static(b"{}"), slice),
        dry_run: received.dry_run.unwrap_or_default(),
    };
    Some((received, request))
}

/// The response, and its outcome for metrics. `None` if `body` is not a review.
pub(crate) async fn respond(
    hook: &Arc<AdmissionHook>,
    body: &Bytes,
    server_timeout: Duration,
) -> Option<(Vec<u8>, Outcome)> {
    let Some((received, request)) = decode(body) else {
        let status = Refusal::internal("the review is malformed").status("", "", "", false);
        let response = ReviewResponse { uid: &uid_of(body)?, status: Some(status), ..Default::default() };
        return Some((response.encode()?, Outcome::Failed));
    };
    let decision = hook.decide(&request, server_timeout).await;
    let mut response =
        ReviewResponse { uid: &received.uid, warnings: decision.warnings, ..Default::default() };
    response.allowed = decision.result.is_ok();
    match decision.result {
        Ok(patch) if patch.is_empty() || request.operation == Operation::Delete => {}
        Ok(patch) => {
            response.patch_type = Some("JSONPatch");
            response.patch = Some(BASE64_STANDARD.encode(patch.0));
        }
        Err(refusal) => {
            let GroupKind { group, kind } = &received.kind;
            response.status = Some(refusal.status(group, kind, &received.name, hook.is_for_secrets()));
        }
    }
    Some((response.encode()?, decision.outcome))
}

/// During a rollout, the API server may call a webhook that only the other release has. This admits the request, as
/// would happen if this release ran alone.
pub(crate) fn admit_unknown_webhook(body: &Bytes) -> Option<Vec<u8>> {
    let warnings = vec!["skipped a webhook: the replica is of another release, which lacks it".to_owned()];
    ReviewResponse { uid: &uid_of(body)?, allowed: true, warnings, ..Default::default() }.encode()
}

fn uid_of(body: &[u8]) -> Option<String> {
    serde_json::from_slice::<Review<OnlyUid>>(body).ok().map(|review| review.request.uid)
}
