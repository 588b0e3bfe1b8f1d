//! `AdmissionReview` on the wire. Whatever has a UID gets an answer with that UID.

use std::{borrow::Cow, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use kube::core::Status;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    change::{Operation, Request},
    hook::Hook,
    refusal::Refusal,
};
use crate::metrics::Outcome;

#[derive(Deserialize)]
struct Review<T> {
    request: T,
}

#[derive(Deserialize)]
struct Identified {
    uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Question<'a> {
    #[serde(borrow)]
    uid: Cow<'a, str>,
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    #[serde(borrow, default)]
    kind: KindName<'a>,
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
struct KindName<'a> {
    #[serde(borrow)]
    group: Cow<'a, str>,
    #[serde(borrow)]
    kind: Cow<'a, str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reply<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: Answer<'a>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer<'a> {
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

impl Answer<'_> {
    fn encode(self) -> Option<Vec<u8>> {
        serde_json::to_vec(&Reply {
            api_version: "admission.k8s.io/v1",
            kind: "AdmissionReview",
            response: self,
        })
        .ok()
    }
}

impl Question<'_> {
    fn request(&self, body: &Bytes) -> Option<Request> {
        let slice = |json: &RawValue| body.slice_ref(json.get().as_bytes());
        let (object, old) = match self.operation {
            Operation::Delete => (self.old_object?, None),
            _ => (self.object?, self.old_object),
        };
        Some(Request {
            operation: self.operation,
            object: slice(object),
            old: old.map(slice),
            user: self.user_info.map_or(Bytes::from_static(b"{}"), slice),
            dry_run: self.dry_run.unwrap_or_default(),
        })
    }
}

/// `None` if `body` is no review.
pub(crate) async fn answer(hook: &Arc<Hook>, body: &Bytes, patience: Duration) -> Option<(Vec<u8>, Outcome)> {
    let review =
        str::from_utf8(body).ok().and_then(|text| serde_json::from_str::<Review<Question>>(text).ok());
    let Some((request, question)) =
        review.and_then(|review| Some((review.request.request(body)?, review.request)))
    else {
        let status = Refusal::broken("the review is malformed").status("", "", "", false);
        let answer = Answer { uid: &uid_of(body)?, status: Some(status), ..Answer::default() };
        return Some((answer.encode()?, Outcome::Failed));
    };
    let decision = hook.decide(&request, patience).await;
    let mut answer = Answer { uid: &question.uid, warnings: decision.warnings, ..Answer::default() };
    answer.allowed = decision.result.is_ok();
    match decision.result {
        Ok(patch) if patch.is_empty() || request.operation == Operation::Delete => {}
        Ok(patch) => {
            answer.patch_type = Some("JSONPatch");
            answer.patch = Some(BASE64_STANDARD.encode(patch.0));
        }
        Err(refusal) => {
            let KindName { group, kind } = &question.kind;
            answer.status = Some(refusal.status(group, kind, &question.name, hook.is_for_secrets()));
        }
    }
    Some((answer.encode()?, decision.outcome))
}

/// Admits a request for a webhook that only another release has, as this release does when it runs alone.
pub(crate) fn answer_for_another_release(body: &Bytes) -> Option<Vec<u8>> {
    let warning =
        "a replica of another release answered, which lacks one of the registered webhooks".to_owned();
    Answer { uid: &uid_of(body)?, allowed: true, warnings: vec![warning], ..Answer::default() }.encode()
}

fn uid_of(body: &[u8]) -> Option<String> {
    serde_json::from_slice::<Review<Identified>>(body).ok().map(|review| review.request.uid)
}
