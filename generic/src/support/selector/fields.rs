//! [`FieldSelector`]: building, parsing and printing field selectors, and testing an object against one.

use std::{fmt, str::FromStr};

use serde_json::Value;

use super::SelectorError;

const FORMS: &str = r"write path=value or path!=value, with \ before , = or \ in a value";

/// Selects objects by the fields that the server allows for their kind, such as `spec.nodeName`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FieldSelector(Vec<Term>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Term {
    path: String,
    equal: bool,
    value: String,
}

impl FieldSelector {
    /// Selects every object.
    pub const fn everything() -> Self {
        Self(Vec::new())
    }

    /// Also requires the object to have this name.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        self.0.push(Term { path: "metadata.name".to_owned(), equal: true, value: name.to_owned() });
        self
    }

    /// Also requires the field to have this value, which may be any text.
    pub fn equal(self, path: &str, value: &str) -> Result<Self, SelectorError> {
        self.and(path, true, value)
    }

    /// Also requires the field to have another value.
    pub fn not_equal(self, path: &str, value: &str) -> Result<Self, SelectorError> {
        self.and(path, false, value)
    }

    fn and(mut self, path: &str, equal: bool, value: &str) -> Result<Self, SelectorError> {
        if path.is_empty() || !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            return Err(SelectorError::Field(path.to_owned()));
        }
        self.0.push(Term { path: path.to_owned(), equal, value: value.to_owned() });
        Ok(self)
    }

    /// Whether it has no requirement.
    pub fn selects_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn only_names(&self) -> Self {
        Self(self.0.iter().filter(|term| term.equal && term.path == "metadata.name").cloned().collect())
    }

    pub(crate) fn to_query(&self) -> Option<String> {
        (!self.selects_everything()).then(|| self.to_string())
    }

    /// Whether `object` is selected. `None` where only the server can tell: how it reads a field that is missing, or
    /// is no string, depends on the kind.
    pub(crate) fn matches(&self, object: &Value) -> Option<bool> {
        self.0.iter().try_fold(true, |all, term| {
            let found = term.path.split('.').try_fold(object, |value, field| value.get(field))?.as_str()?;
            Some(all && (found == term.value) == term.equal)
        })
    }
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, term) in self.0.iter().enumerate() {
            let value = term.value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let comma = if position == 0 { "" } else { "," };
            let operator = if term.equal { "=" } else { "!=" };
            write!(f, "{comma}{}{operator}{value}", term.path)?;
        }
        Ok(())
    }
}

impl FromStr for FieldSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut escaped = false;
        let ends_term = |c: char| {
            let ends = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            ends
        };
        let mut selector = Self::everything();
        for term in text.split(ends_term).filter(|term| !term.trim().is_empty()) {
            let malformed = || SelectorError::syntax(term, FORMS);
            let (path, value) = term.split_once('=').ok_or_else(malformed)?;
            let (path, equal, value) = match path.strip_suffix('!') {
                Some(path) => (path, false, value),
                None => (path, true, value.strip_prefix('=').unwrap_or(value)),
            };
            selector = selector.and(path.trim(), equal, &unescape(value).ok_or_else(malformed)?)?;
        }
        Ok(selector)
    }
}

fn unescape(value: &str) -> Option<String> {
    let mut chars = value.chars();
    let mut plain = String::new();
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => chars.next().filter(|next| r"\,=".contains(*next))?,
            '=' => return None,
            other => other,
        });
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_stays_one_value() {
        let selector = FieldSelector::everything().named(r"a,b=c\").not_equal("spec.nodeName", "").unwrap();
        assert_eq!(selector.to_string(), r"metadata.name=a\,b\=c\\,spec.nodeName!=");
        assert_eq!(selector.to_string().parse(), Ok(selector));
        assert!(["a", "a=b=c", r"a=\x", "a b=c"].iter().all(|text| text.parse::<FieldSelector>().is_err()));
    }

    #[test]
    fn only_a_string_field_is_judged_here() {
        let object = json!({"spec": {"nodeName": "a", "hostNetwork": true}});
        let judge = |text: &str| text.parse::<FieldSelector>().unwrap().matches(&object);
        assert_eq!([judge("spec.nodeName==a"), judge("spec.nodeName!=a")], [Some(true), Some(false)]);
        assert_eq!([judge("spec.hostNetwork=true"), judge("status.phase=")], [None, None]);
    }
}
