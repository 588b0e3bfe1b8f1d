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
