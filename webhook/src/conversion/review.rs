//! Decodes a `ConversionReview`, converts its objects one by one, and encodes the response.

use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::Conversions;
use crate::{Error, admission::review::Review, json, metrics::Outcome};

/// A response may take four times the size of its request, and this much more. Compressed annotations could otherwise
/// expand to any size.
const MOST_GROWTH: usize = 16 << 20;

#[derive(Deserialize)]
struct ReviewRequest<'a> {
    uid: String,
    #[serde(default, rename = "desiredAPIVersion")]
    wanted: String,
    #[serde(borrow)]
    objects: Option<&'a RawValue>,
}

/// The response, and its outcome for metrics. `None` if `body` is not a review.
pub(crate) fn respond(conversions: &Conversions, body: &[u8]) -> Option<(Vec<u8>, Outcome)> {
    let request = serde_json::from_slice::<Review<ReviewRequest>>(body).ok()?.request;
    let uid = json::quoted(&request.uid);
    let mut reply = format!(
        r#"{{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview","response":{{"uid":{uid},"#
    );
    let head = reply.len();
    reply.push_str(r#""result":{"status":"Success"},"convertedObjects":["#);
    let converted = json::items(request.objects.map_or("[]", RawValue::get)).try_for_each(|object| {
        reply.extend([json::separator(&reply), &conversions.convert(object, &request.wanted)?]);
        if reply.len() > body.len() * 4 + MOST_GROWTH {
            return Err(Error::Conversion(
                "the converted objects are too large; list fewer at once".to_owned(),
            ));
        }
        Ok(())
    });
    let Err(error) = converted else { return Some(((reply + "]}}").into_bytes(), Outcome::Allowed)) };
    tracing::warn!("{error}");
    let result = json!({"status": "Failure", "message": error.to_string()});
    Some((format!(r#"{}"result":{result}}}}}"#, &reply[..head]).into_bytes(), Outcome::Failed))
}
