//! The path to a field of an object. A list item is addressed by its merge key and not by its index.

use std::{borrow::Cow, fmt};

use serde_json::Value;

use super::ListRule;

/// The path to a field. Displays as `spec.containers[app].image`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Path(pub Vec<Segment<'static>>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Segment<'a> {
    Field(Cow<'a, str>),
    Item(ItemKey),
}

/// The merge key that identifies an item in its list, such as a container's name.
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

impl Segment<'_> {
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Field(name) => Some(name),
            Self::Item(_) => None,
        }
    }

    pub fn to_static(&self) -> Segment<'static> {
        match self {
            Self::Field(name) => Segment::Field(name.to_string().into()),
            Self::Item(key) => Segment::Item(key.clone()),
        }
    }
}

impl Path {
    pub fn of(names: &[&str]) -> Self {
        names.iter().fold(Self(Vec::new()), |path, name| path.field(name))
    }

    pub fn field(&self, name: &str) -> Self {
        self.and(Segment::Field(name.to_owned().into()))
    }

    /// The path to `item` in the list at this path. `None` if the item has no key.
    pub fn item(&self, rule: ListRule, item: &Value) -> Option<Self> {
        Some(self.and(Segment::Item(ItemKey::of(rule, item)?)))
    }

    fn and(&self, step: Segment<'static>) -> Self {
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
        matches!(self.0.last(), Some(Segment::Item(_)))
    }

    pub fn get<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(object, |value, step| match step {
            Segment::Field(name) => value.get(&**name),
            Segment::Item(key) => value.as_array()?.iter().find(|item| key.names(item)),
        })
    }

    /// Sets or removes a field, if the map that holds it is there.
    pub fn set(&self, object: &mut Value, value: Option<Value>) {
        let Some((Segment::Field(name), way)) = self.0.split_last() else { return };
        let holder = way.iter().try_fold(object, |value, step| match step {
            Segment::Field(name) => value.get_mut(&**name),
            Segment::Item(key) => value.as_array_mut()?.iter_mut().find(|item| key.names(item)),
        });
        match (holder, value) {
            (Some(Value::Object(map)), Some(value)) => drop(map.insert(name.to_string(), value)),
            (Some(Value::Object(map)), None) => drop(map.remove(&**name)),
            _ => {}
        }
    }

    /// The names of the fields on the path, without the list items.
    pub fn fields(&self) -> Vec<&str> {
        self.0.iter().filter_map(Segment::field).collect()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        self.0.iter().enumerate().try_for_each(|(at, step)| match step {
            Segment::Field(name) if plain(name) => write!(f, "{}{name}", if at == 0 { "" } else { "." }),
            Segment::Field(name) => write!(f, "[{}]", Value::from(&**name)),
            Segment::Item(key) => write!(f, "[{}]", key.text.replace(char::is_control, "?")),
        })
    }
}
