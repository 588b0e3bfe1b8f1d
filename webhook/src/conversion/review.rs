//! `ConversionReview` on the wire.

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::Conversions;
use crate::{Error, metrics::Outcome};

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Question<'a>,
}

#[derive(Deserialize)]
struct Question<'a> {
    uid: String,
    #[serde(default, rename = "desiredAPIVersion")]
    wanted: String,
    #[serde(borrow)]
    objects: Option<Vec<&'a RawValue>>,
}

/// `None` if `body` is no review.
pub(crate) fn answer(conversions: &Conversions, body: &[u8]) -> Option<(Vec<u8>, Outcome)> {
    let question = serde_json::from_slice::<Review>(body).ok()?.request;
    let convert = |json: &&RawValue| {
        let object = remuda_rest::decode(json.get().as_bytes());
        conversions.convert(object.map_err(|error| Error::Conversion(error.to_string()))?, &question.wanted)
    };
    let mut response = json!({"uid": question.uid});
    let outcome = match question.objects.iter().flatten().map(convert).collect::<Result<Value, Error>>() {
        Ok(objects) => {
            response["result"] = json!({"status": "Success"});
            response["convertedObjects"] = objects;
            Outcome::Allowed
        }
        Err(error) => {
            tracing::warn!("{error}");
            response["result"] = json!({"status": "Failure", "message": error.to_string()});
            Outcome::Failed
        }
    };
    let mut reply = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview"});
    reply["response"] = response;
    Some((serde_json::to_vec(&reply).ok()?, outcome))
}
