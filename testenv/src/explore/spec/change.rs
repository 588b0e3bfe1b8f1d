//! One change of a spec: what is to be done to a field, and the JSON patch operation that does it to a given object. No I/O.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::values::{Schema, WORDS};

/// One operation of a JSON patch.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Change {
    op: Operation,
    pub path: String,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub value: Value,
    /// The field of the schema, if the change sets nothing beside it.
    #[serde(skip)]
    pub field: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operation {
    Add,
    Replace,
    Remove,
}

/// A field of the schema.
#[derive(Clone)]
pub(super) struct Field<'s> {
    /// Such as `spec.ports[*].name` or `spec.pages.*`.
    pub path: String,
    /// The schemas from `spec` down to the field.
    pub schemas: Vec<Schema<'s>>,
    pub is_optional: bool,
}

#[derive(Clone)]
pub(super) enum Action {
    Set(Value),
    /// Counts a number up or down.
    Count(i64),
    Remove,
    /// Adds an item to a list or a map.
    Grow,
    RemoveFirst,
    RemoveLast,
}

impl Change {
    pub fn set(path: String, value: Value) -> Self {
        Self { op: Operation::Add, path, value, field: None }
    }

    fn remove(path: String) -> Self {
        Self { op: Operation::Remove, ..Self::set(path, Value::Null) }
    }

    /// The name of the spec's own field that this changes, or something within.
    pub fn top_field(&self) -> &str {
        self.path.split('/').nth(2).unwrap_or_default()
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tokens: Vec<_> =
            self.path.split('/').skip(1).map(|token| token.replace("~1", "/").replace("~0", "~")).collect();
        let path = tokens.join(".");
        let value = self.value.to_string();
        let value = format!("{value:.60}{}", if value.chars().count() > 60 { "…" } else { "" });
        match (self.op, path.strip_suffix(".-")) {
            (Operation::Remove, _) => write!(f, "remove {path}"),
            (_, Some(list)) => write!(f, "append {value} to {list}"),
            _ => write!(f, "set {path} to {value}"),
        }
    }
}

impl Field<'_> {
    /// The change that does `action` to this field of `object`. `None` if there is nothing to do.
    pub fn change(&self, action: &Action, object: &Value) -> Option<Change> {
        let mut pointer = String::new();
        for depth in 0..self.schemas.len() {
            let key = self.key(depth, object.pointer(&pointer)?);
            pointer = format!("{pointer}/{}", escaped(&key));
            if object.pointer(&pointer).is_none_or(Value::is_null) {
                let field = (depth + 1 == self.schemas.len()).then(|| self.path.clone());
                return Some(Change { field, ..Change::set(pointer, self.new_value(depth, action)?) });
            }
        }
        let (schema, present) = (*self.schemas.last()?, object.pointer(&pointer)?);
        let keys: Vec<String> = match present {
            Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
            Value::Object(entries) => entries.keys().map(|key| escaped(key)).collect(),
            _ => Vec::new(),
        };
        let replace = |value| Change { op: Operation::Replace, ..Change::set(pointer.clone(), value) };
        let change = match action {
            Action::Set(value) => replace(value.clone()),
            Action::Count(steps) => {
                replace(json!(schema.number(present.as_f64().map(|it| it as i64), *steps)))
            }
            Action::Remove => Change::remove(pointer),
            Action::RemoveFirst => Change::remove(format!("{pointer}/{}", keys.first()?)),
            Action::RemoveLast => Change::remove(format!("{pointer}/{}", keys.last()?)),
            Action::Grow => {
                let item = schema.item()?;
                let (key, value) = match present {
                    Value::Array(items) => {
                        ("-", (0..WORDS.len()).map(|it| item.sample(it)).find(|it| !items.contains(it))?)
                    }
                    _ => (*WORDS.iter().find(|word| present.get(word).is_none())?, item.sample(keys.len())),
                };
                Change::set(format!("{pointer}/{key}"), value)
            }
        };
        Some(Change { field: Some(self.path.clone()), ..change })
    }

    /// The key of the schema at `depth` within `parent`. In a list or a map, the first item stands for all.
    fn key(&self, depth: usize, parent: &Value) -> String {
        match depth.checked_sub(1).map(|above| self.schemas[above]).filter(|above| above.item().is_some()) {
            None => self.schemas[depth].name.to_owned(),
            Some(list) if list.kind() == "array" => "0".to_owned(),
            Some(_) => parent
                .as_object()
                .and_then(|entries| entries.keys().next())
                .map_or(WORDS[0], String::as_str)
                .to_owned(),
        }
    }

    /// The value for the missing field at `depth`, which holds this field and whatever else its schema requires.
    fn new_value(&self, depth: usize, action: &Action) -> Option<Value> {
        let schema = self.schemas[depth];
        let (key, inner) = match action {
            _ if depth + 1 < self.schemas.len() => {
                (self.key(depth + 1, &Value::Null), self.new_value(depth + 1, action)?)
            }
            Action::Grow => (WORDS[0].to_owned(), schema.item()?.sample(0)),
            Action::Set(value) => return Some(value.clone()),
            Action::Count(steps) => return Some(json!(schema.number(None, *steps))),
            Action::Remove | Action::RemoveFirst | Action::RemoveLast => return None,
        };
        if schema.kind() == "array" {
            return Some(json!([inner]));
        }
        let mut parent = schema.sample(0);
        parent.as_object_mut()?.insert(key, inner);
        Some(parent)
    }
}

fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}
