//! Parses and evaluates the `ready-when` annotation, by which an object overrides the built-in readiness rules.

use serde_json::Value;

use super::{
    Readiness,
    conditions::latest,
    jsonpath::{JsonPath, scalar},
    status::{conditions_are_behind, describe, is_stale, observed_generation, outdated, quote, unobserved},
};
use crate::json::{items, text};

/// Says when an object is ready, in place of the built-in rules. A [`ReadyRule`](crate::ReadyRule) takes precedence.
///
/// It takes the forms of `kubectl wait --for`: `create`, `condition=NAME[=VALUE]` and `jsonpath={.path}[=VALUE]`.
///
/// ```
/// use remuda_apply::{READY_WHEN_ANNOTATION, Readiness};
///
/// let queue = serde_json::json!({
///     "apiVersion": "example.com/v1",
///     "kind": "Queue",
///     "metadata": {"annotations": {READY_WHEN_ANNOTATION: "jsonpath={.status.mode}=Open"}},
///     "status": {"mode": "Open"},
/// });
/// assert!(Readiness::of_json(&queue, true).is_ready());
/// ```
pub const READY_WHEN_ANNOTATION: &str = "objectset.rio.cattle.io/ready-when";

const FORMS: &str = "write create, condition=NAME[=VALUE] or jsonpath={.path}[=VALUE]";
const QUOTES: [char; 2] = ['\'', '"'];

pub(crate) enum ReadyWhen<'a> {
    Exists,
    Condition { name: &'a str, value: &'a str },
    Field { path: JsonPath, value: Option<&'a str>, written: &'a str },
}

impl<'a> ReadyWhen<'a> {
    /// The error does not quote `written`, which may hold a value of a Secret.
    pub fn parse(written: &'a str) -> Result<Self, String> {
        Self::read(written.trim())
            .map_err(|why| format!("the annotation {READY_WHEN_ANNOTATION} is not valid: {why}"))
    }

    fn read(written: &'a str) -> Result<Self, &'static str> {
        match written.split_once('=') {
            None if ["create", "exists"].iter().any(|word| written.eq_ignore_ascii_case(word)) => {
                Ok(Self::Exists)
            }
            Some(("condition", rest)) => {
                let (name, value) = rest.split_once('=').unwrap_or((rest, "True"));
                Ok(Self::Condition { name: unquote(name)?, value: unquote(value)? })
            }
            Some(("jsonpath", rest)) => {
                let (path, rest) = JsonPath::parse(rest.trim_start_matches(QUOTES))?;
                let value = match rest.trim_start_matches(QUOTES).trim_start() {
                    "" => None,
                    rest => Some(unquote(rest.strip_prefix('=').ok_or("only =VALUE may follow the path")?)?),
                };
                Ok(Self::Field { path, value, written })
            }
            _ => Err(FORMS),
        }
    }

    pub fn evaluate(&self, object: &Value) -> Readiness {
        match (self, outdated(object)) {
            (Self::Exists, _) => Readiness::Ready,
            (_, Some(outdated)) => outdated,
            (Self::Condition { name, value }, None) => condition(object, name, value),
            (Self::Field { path, value, written }, None) => field(object, path, *value, written),
        }
    }
}

fn unquote(word: &str) -> Result<&str, &'static str> {
    match word.trim().trim_matches(QUOTES).trim() {
        "" => Err("a name or a value is missing after ="),
        word if word.starts_with('=') => Err("write = before the value, not =="),
        word => Ok(word),
    }
}

/// As in kubectl, case matters in neither the name nor the value.
fn condition(object: &Value, name: &str, value: &str) -> Readiness {
    let conditions = latest(items(&object["status"]["conditions"]));
    let Some(found) = conditions.into_iter().find(|it| text(&it["type"]).eq_ignore_ascii_case(name)) else {
        return Readiness::InProgress(format!("it has no condition {} yet", quote(name)));
    };
    if is_stale(object, found) || observed_generation(found).is_none() && conditions_are_behind(object) {
        return unobserved(object);
    }
    let is_met = scalar(&found["status"]).is_some_and(|status| status.eq_ignore_ascii_case(value));
    if is_met { Readiness::Ready } else { Readiness::InProgress(describe(found)) }
}

/// To keep Secrets out of it, the reason never quotes the value found, and quotes the rule only for a status path.
fn field(object: &Value, path: &JsonPath, value: Option<&str>, written: &str) -> Readiness {
    let (found, passed) = path.find(object);
    let is_in_status = path.begins_with("status");
    if is_in_status && (conditions_are_behind(object) || passed.iter().any(|part| is_stale(object, part))) {
        return unobserved(object);
    }
    let fits = |found: &&Value| match value {
        Some(value) => scalar(found).is_some_and(|found| found.trim() == value),
        None => !found.is_null() && **found != "" && !found.as_array().is_some_and(Vec::is_empty),
    };
    match !found.is_empty() && found.iter().all(fits) {
        true => Readiness::Ready,
        false if is_in_status => Readiness::InProgress(format!("it does not meet {} yet", quote(written))),
        false => {
            Readiness::InProgress(format!("it does not meet its annotation {READY_WHEN_ANNOTATION} yet"))
        }
    }
}
