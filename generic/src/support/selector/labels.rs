use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;

use remuda_rest::__private::is_dns_subdomain;

use super::{OWNER_TAG, SelectorError};

/// Selects objects by label. Parses from kubectl's syntax, and displays in it.
///
/// ```
/// # use remuda_generic::Selector;
/// let parsed: Selector = "app=web,tier in (a,b),!canary".parse()?;
/// let built = Selector::everything().equal("app", "web")?.one_of("tier", ["a", "b"])?.absent("canary")?;
/// assert_eq!(parsed, built);
/// # Ok::<(), remuda_generic::SelectorError>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub(crate) Vec<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Requirement {
    pub key: String,
    pub test: Test,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Test {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

type Built = Result<Selector, SelectorError>;

impl Selector {
    /// Selects every object.
    pub const fn everything() -> Self {
        Self(Vec::new())
    }

    /// Selects the objects that have all of these labels.
    pub fn from_labels(labels: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Built {
        labels
            .into_iter()
            .try_fold(Self::everything(), |all, (key, value)| all.equal(key.as_ref(), value.as_ref()))
    }

    /// Also requires the label to have this value.
    pub fn equal(self, key: &str, value: &str) -> Built {
        self.one_of(key, [value])
    }

    /// Also requires the label to be missing or to have another value.
    pub fn not_equal(self, key: &str, value: &str) -> Built {
        self.none_of(key, [value])
    }

    /// Also requires the label to have one of these values, of which there must be at least one.
    pub fn one_of(self, key: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Built {
        self.and(key, Test::In(checked_values(key, values)?))
    }

    /// Also requires the label to be missing or to have none of these values, of which there must be at least one.
    pub fn none_of(self, key: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> Built {
        self.and(key, Test::NotIn(checked_values(key, values)?))
    }

    /// Also requires the label to be there.
    pub fn exists(self, key: &str) -> Built {
        self.and(key, Test::Exists)
    }

    /// Also requires the label to be missing.
    pub fn absent(self, key: &str) -> Built {
        self.and(key, Test::Absent)
    }

    /// Selects by owner reference. Only the store understands it.
    pub(crate) fn owned_by(uid: &str) -> Self {
        Self(vec![Requirement { key: OWNER_TAG.into(), test: Test::In([uid.into()].into()) }])
    }

    pub(super) fn and(mut self, key: &str, test: Test) -> Built {
        if !is_qualified_name(key) {
            return Err(SelectorError::Key(key.to_owned()));
        }
        self.0.push(Requirement { key: key.to_owned(), test });
        Ok(self)
    }

    /// Whether it has no requirement.
    pub fn selects_everything(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an object with these labels is selected.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.matches_with(|key| labels.get(key).map(String::as_str))
    }

    pub(crate) fn matches_with<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|requirement| requirement.test.passes(label(&requirement.key)))
    }

    /// The text for a request, if there is anything to say.
    pub(crate) fn to_query(&self) -> Option<String> {
        (!self.selects_everything()).then(|| self.to_string())
    }
}

impl Test {
    pub fn passes(&self, value: Option<&str>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl TryFrom<&LabelSelector> for Selector {
    type Error = SelectorError;

    fn try_from(selector: &LabelSelector) -> Built {
        let labels = Self::from_labels(selector.match_labels.iter().flatten())?;
        selector.match_expressions.iter().flatten().try_fold(labels, |all, expression| {
            let key = &expression.key;
            let values = expression.values.iter().flatten();
            match &*expression.operator {
                "In" => all.one_of(key, values),
                "NotIn" => all.none_of(key, values),
                "Exists" => all.exists(key),
                "DoesNotExist" => all.absent(key),
                other => {
                    Err(SelectorError::syntax(other, "the operators are In, NotIn, Exists and DoesNotExist"))
                }
            }
        })
    }
}

/// Fails on a malformed key or value, which kube's selector does not check.
impl TryFrom<&kube::core::Selector> for Selector {
    type Error = SelectorError;

    fn try_from(selector: &kube::core::Selector) -> Built {
        selector.clone().into_iter().try_fold(Self::everything(), |all, expression| match expression {
            Expression::In(key, values) => all.one_of(&key, values),
            Expression::NotIn(key, values) => all.none_of(&key, values),
            Expression::Equal(key, value) => all.equal(&key, &value),
            Expression::NotEqual(key, value) => all.not_equal(&key, &value),
            Expression::Exists(key) => all.exists(&key),
            Expression::DoesNotExist(key) => all.absent(&key),
        })
    }
}

/// Fails on `>` and `<`, which kube's selector lacks.
impl TryFrom<&Selector> for kube::core::Selector {
    type Error = SelectorError;

    fn try_from(selector: &Selector) -> Result<Self, SelectorError> {
        let expressions = selector.0.iter().cloned().map(|Requirement { key, test }| match test {
            Test::In(values) => Ok(Expression::In(key, values)),
            Test::NotIn(values) => Ok(Expression::NotIn(key, values)),
            Test::Exists => Ok(Expression::Exists(key)),
            Test::Absent => Ok(Expression::DoesNotExist(key)),
            Test::Above(_) | Test::Below(_) => {
                Err(SelectorError::syntax(&key, "kube's selector cannot compare numbers"))
            }
        });
        expressions.collect()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined =
            |values: &BTreeSet<String>| values.iter().map(String::as_str).collect::<Vec<_>>().join(",");
        for (position, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if position == 0 { "" } else { "," })?;
            match test {
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", joined(values)),
                Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", joined(values)),
                Test::In(values) => write!(f, "{key} in ({})", joined(values)),
                Test::NotIn(values) => write!(f, "{key} notin ({})", joined(values)),
                Test::Exists => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

fn checked_values(
    key: &str,
    values: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<BTreeSet<String>, SelectorError> {
    let values: BTreeSet<String> = values.into_iter().map(|value| value.as_ref().to_owned()).collect();
    match values.iter().find(|value| !value.is_empty() && !is_name(value)) {
        Some(bad) => Err(SelectorError::Value(bad.clone())),
        None if values.is_empty() => Err(SelectorError::syntax(key, "a set needs at least one value")),
        None => Ok(values),
    }
}

/// The form of label keys and finalizers.
pub(crate) fn is_qualified_name(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_name(name),
        None => is_name(text),
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= 63
        && has_plain_ends(text)
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn has_plain_ends(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}
