use std::{borrow::Cow, fmt};

use serde_json::Value;

use super::ListRule;

/// Where a field is. Displays as `spec.containers[app].image`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Path(pub Vec<Step<'static>>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Step<'a> {
    Field(Cow<'a, str>),
    Item(ItemKey),
}

/// Tells an item from the others in its list.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ItemKey {
    rule: ListRule,
    pub text: String,
}

impl ItemKey {
    pub fn of(rule: ListRule, item: &Value) -> Option<Self> {
        let text = match rule {
            ListRule::Whole => return None,
            ListRule::ByValue => item.as_str()?.to_owned(),
            ListRule::ByField(field) => item[field].as_str()?.to_owned(),
            ListRule::ByPort(field) => {
                let protocol = item["protocol"].as_str().filter(|protocol| !protocol.is_empty());
                format!("{}/{}", item[field].as_i64()?, protocol.unwrap_or("TCP"))
            }
        };
        Some(Self { rule, text })
    }

    pub fn names(&self, item: &Value) -> bool {
        Self::of(self.rule, item).as_ref() == Some(self)
    }
}

impl Step<'_> {
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Field(name) => Some(name),
            Self::Item(_) => None,
        }
    }

    pub fn to_static(&self) -> Step<'static> {
        match self {
            Self::Field(name) => Step::Field(name.to_string().into()),
            Self::Item(key) => Step::Item(key.clone()),
        }
    }
}

impl Path {
    pub fn of(names: &[&str]) -> Self {
        names.iter().fold(Self(Vec::new()), |path, name| path.field(name))
    }

    pub fn field(&self, name: &str) -> Self {
        self.and(Step::Field(name.to_owned().into()))
    }

    /// Where `item` is in the list at this path, if it has a key.
    pub fn item(&self, rule: ListRule, item: &Value) -> Option<Self> {
        Some(self.and(Step::Item(ItemKey::of(rule, item)?)))
    }

    fn and(&self, step: Step<'static>) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    /// `None` for a top-level field.
    pub fn parent(&self) -> Option<Self> {
        let (_, steps) = self.0.split_last()?;
        (!steps.is_empty()).then(|| Self(steps.to_vec()))
    }

    pub fn starts_with(&self, other: &Self) -> bool {
        self.0.starts_with(&other.0)
    }

    pub fn is_item(&self) -> bool {
        matches!(self.0.last(), Some(Step::Item(_)))
    }

    pub fn get<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(object, |value, step| match step {
            Step::Field(name) => value.get(&**name),
            Step::Item(key) => value.as_array()?.iter().find(|item| key.names(item)),
        })
    }

    /// Sets or removes a field, if the map that holds it is there.
    pub fn set(&self, object: &mut Value, value: Option<Value>) {
        let Some((Step::Field(name), way)) = self.0.split_last() else { return };
        let holder = way.iter().try_fold(object, |value, step| match step {
            Step::Field(name) => value.get_mut(&**name),
            Step::Item(key) => value.as_array_mut()?.iter_mut().find(|item| key.names(item)),
        });
        match (holder, value) {
            (Some(Value::Object(map)), Some(value)) => drop(map.insert(name.to_string(), value)),
            (Some(Value::Object(map)), None) => drop(map.remove(&**name)),
            _ => {}
        }
    }

    /// The names of the fields on the way, without list items.
    pub fn fields(&self) -> Vec<&str> {
        self.0.iter().filter_map(Step::field).collect()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        self.0.iter().enumerate().try_for_each(|(at, step)| match step {
            Step::Field(name) if plain(name) => write!(f, "{}{name}", if at == 0 { "" } else { "." }),
            Step::Field(name) => write!(f, "[{}]", Value::from(&**name)),
            Step::Item(key) => write!(f, "[{}]", key.text.replace(char::is_control, "?")),
        })
    }
}
