//! Merges a user's patch into a desired object, by the rules of Kubernetes' strategic merge patch.
//!
//! An error names the field and never quotes a value, since the object may be a Secret.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    ListRule, one_of,
    path::ItemKey,
    shape::{MergeRule, Shape},
};
use crate::{
    json::{self, Object},
    kind::{GroupKind, is_built_in},
};

const DIRECTIVE: &str = "$patch";
/// Above the depth of any real object, and low enough for the stack.
const DEEPEST: usize = 64;

pub(crate) fn strategic_merge(kind: GroupKind<'_>, object: &mut Value, patch: &Object) -> Result<(), String> {
    Patcher { kind, path: Vec::new() }.map(Shape::of(kind), object, patch)
}

struct Patcher<'a> {
    kind: GroupKind<'a>,
    /// The names of the fields that lead to the value being merged.
    path: Vec<&'a str>,
}

impl<'a> Patcher<'a> {
    fn map(&mut self, shape: &Shape, target: &mut Value, patch: &'a Object) -> Result<(), String> {
        let replaces = match patch.get(DIRECTIVE).map(Value::as_str) {
            None | Some(Some("merge")) => shape.rule == MergeRule::Whole,
            Some(Some("replace")) => true,
            Some(_) => return Err(self.fault("$patch must be merge or replace here")),
        };
        json::edit(target, &[], |fields| {
            // A union holds one alternative, so a patch that brings another displaces it.
            let switches = |(name, value): (&String, &Value)| match name.as_str() {
                "type" => fields.get(name) != Some(value),
                _ => {
                    name != DIRECTIVE
                        && name != "rollingUpdate"
                        && !value.is_null()
                        && !fields.contains_key(name)
                }
            };
            if replaces || shape.rule == MergeRule::Union && patch.iter().any(switches) {
                fields.retain(|name, _| !replaces && patch.contains_key(name));
            }
            for (name, value) in patch.iter().filter(|(name, _)| *name != DIRECTIVE) {
                self.path.push(name);
                self.field(shape.field(name), fields, name, value)?;
                self.path.pop();
            }
            let within = self.path.last().copied().filter(|_| is_built_in(self.kind.0)).unwrap_or_default();
            for name in one_of::displaced(self.kind.1, within, None, patch, fields, true) {
                fields.remove(name);
            }
            Ok(())
        })
    }

    fn field(
        &mut self,
        shape: &Shape,
        fields: &mut Object,
        name: &str,
        patch: &'a Value,
    ) -> Result<(), String> {
        if self.path.len() > DEEPEST {
            return Err(format!("it nests more than {DEEPEST} levels deep"));
        }
        if ["$retainKeys", "$setElementOrder/", "$deleteFromPrimitiveList/"]
            .iter()
            .any(|it| name.starts_with(it))
        {
            return Err(self.fault("of the directives, only $patch is supported"));
        }
        if patch.is_null() || patch[DIRECTIVE] == "delete" {
            fields.remove(name);
            return Ok(());
        }
        let target = fields.entry(name).or_insert(Value::Null);
        match (patch, shape.rule) {
            (Value::Array(items), MergeRule::List(rule, item)) => {
                return self.list(rule, item, target, items);
            }
            (_, MergeRule::List(..)) => return Err(self.fault("it must be a list")),
            (Value::Object(patch), _) => return self.map(shape, target, patch),
            (Value::Array(items), _) if items.iter().any(|item| !item[DIRECTIVE].is_null()) => {
                return Err(self.fault("this list is replaced whole, so $patch has no meaning in it"));
            }
            _ => target.clone_from(patch),
        }
        Ok(())
    }

    fn list(
        &mut self,
        rule: ListRule,
        shape: &Shape,
        target: &mut Value,
        patch: &'a [Value],
    ) -> Result<(), String> {
        let replaces_list = |item: &Value| item[DIRECTIVE] == "replace" && json::fields(item).count() == 1;
        let mut items = match target.take() {
            Value::Array(items) if !patch.iter().any(replaces_list) => items,
            _ => Vec::new(),
        };
        let mut positions = HashMap::<_, Vec<usize>>::new();
        for (at, item) in items.iter().enumerate() {
            positions.entry(ItemKey::of(rule, item)).or_default().push(at);
        }
        for item in patch.iter().filter(|item| !replaces_list(item)) {
            let key = ItemKey::of(rule, item).ok_or_else(|| match rule {
                ListRule::ByField(key) | ListRule::ByPort(key) => {
                    self.fault(&format!("an item lacks its {key}"))
                }
                _ => self.fault("an item is not a string"),
            })?;
            let found = positions.entry(Some(key)).or_default();
            if item[DIRECTIVE] == "delete" {
                found.drain(..).for_each(|at| items[at] = Value::Null);
                continue;
            }
            if found.is_empty() {
                found.push(items.len());
                items.push(Value::Null);
            }
            let at = found[0];
            match item {
                Value::Object(patch) => self.map(shape, &mut items[at], patch)?,
                _ => items[at].clone_from(item),
            }
        }
        *target = items.into_iter().filter(|item| !item.is_null()).collect();
        Ok(())
    }

    fn fault(&self, problem: &str) -> String {
        format!("at .{}: {problem}", self.path.join("."))
    }
}
