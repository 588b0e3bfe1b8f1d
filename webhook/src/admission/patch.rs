//! Builds the JSON Patch for a defaulter's edit. The patch applies to the object as the API server sent it, and leaves
//! alone the fields that the Rust type lacks.

use super::refusal::Refusal;
use crate::{
    json,
    merge::{carry_over, carry_over_tree},
};

/// The text of a JSON Patch. The empty text changes nothing.
#[derive(Default)]
pub(crate) struct JsonPatch(pub String);

impl JsonPatch {
    pub fn is_empty(&self) -> bool {
        matches!(&*self.0, "" | "[]")
    }

    /// `sent` is the API server's JSON, `known` is that decoded and encoded again, and `edited` is the defaulter's
    /// result.
    pub(super) fn between(sent: &str, known: &str, edited: &str) -> Result<Self, Refusal> {
        let mut patch = Self::default();
        if known == edited {
            return Ok(patch);
        }
        let (before, after) = (json::sorted_fields(known), json::sorted_fields(edited));
        let is_edited = |name: &str| json::lookup(&before, name) != json::lookup(&after, name);
        let [sent, known, edited] = [sent, known, edited]
            .map(|object| json::object(json::fields(object).filter(|(name, _)| is_edited(name))));
        if let Some([sent, known, edited]) = json::trees([&sent, &known, &edited]) {
            let changes = json_patch::diff(&sent, &carry_over_tree(&sent, &known, edited));
            return Ok(Self(serde_json::to_string(&changes)?));
        }
        let canonical = |json: String| json::canonical(&json).map_err(Refusal::internal);
        let sent = canonical(sent)?;
        let merged = carry_over(&sent, &canonical(known)?, &canonical(edited)?);
        patch.diff("", &sent, &merged);
        Ok(patch)
    }

    /// Sets the field at `pointer`, or removes it.
    pub fn set(&mut self, pointer: &str, value: Option<&str>) {
        let start = if self.0.pop().is_some() { "," } else { "[" };
        self.0.extend([start, r#"{"path":""#, pointer, r#"","op":"#]);
        self.0.extend(value.map_or([r#""remove""#, "", "}]"], |value| [r#""add","value":"#, value, "}]"]));
    }

    /// Compares two objects as text, for those too large for `json_patch::diff`. A list that differs is replaced whole,
    /// since an operation for each item could take many times the list's size.
    fn diff(&mut self, pointer: &str, from: &str, to: &str) {
        for (name, [from, to]) in json::zip([from, to]).filter(|(_, [from, to])| from != to) {
            let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
            match from.zip(to).filter(|(from, to)| json::is_object(from) && json::is_object(to)) {
                Some((from, to)) => self.diff(&pointer, from, to),
                None => self.set(&pointer, to),
            }
        }
    }
}
