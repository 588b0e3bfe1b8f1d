//! Writes JSON as YAML that is also a Go template, with template actions in place of some values.
//!
//! Helm runs a file as a template, deletes each `<no value>` from the result, and reads that as YAML 1.1. So every string
//! is written on one line, and YAML's escapes hide `{{` and `<no value>` from the first two steps.

use std::collections::BTreeMap;

use serde_json::Value;

/// The words that YAML 1.1 reads as a boolean or as null.
const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];

/// What a template has at one place of an object.
pub(super) enum Action {
    /// This text of the template stands in place of the value.
    Replace(String),
    /// The field has the result of this pipeline, and is left out if that is empty.
    Optional(String),
    /// The map of strings gains the entries of this pipeline's result. Its own entries win.
    Extend(String),
    /// If the pipeline's result is not empty, it stands in place of the map.
    Prefer(String),
}

/// An object, and the actions in it by their JSON pointers.
pub(super) struct Template {
    pub object: Value,
    pub actions: BTreeMap<String, Action>,
}

impl Template {
    /// Puts `action` at the field `key` of the map at `parent`, and returns the value that the field had.
    pub fn set(&mut self, parent: &str, key: &str, action: Action) -> Value {
        self.actions.insert(child(parent, key), action);
        let map = self.object.pointer_mut(parent).and_then(Value::as_object_mut);
        map.map(|map| map.entry(key).or_insert(Value::Null).clone()).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        self.lines(&self.object, "").join("\n") + "\n"
    }

    /// The lines of a map or a list that is not empty. Any other value has none.
    fn lines(&self, value: &Value, pointer: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for (key, field) in value.as_object().into_iter().flatten() {
            lines.extend(self.entry(&format!("{}:", string(key)), field, &child(pointer, key)));
        }
        for (at, item) in value.as_array().into_iter().flatten().enumerate() {
            let mut item = self.entry("-", item, &format!("{pointer}/{at}"));
            if item[0] == "-" && item.get(1).is_some_and(|first| !first.trim_start().starts_with("{{")) {
                item[0] = format!("- {}", item.remove(1).trim_start());
            }
            lines.extend(item);
        }
        lines
    }

    /// The lines of a field or an item, which starts with `head`.
    fn entry(&self, head: &str, value: &Value, pointer: &str) -> Vec<String> {
        let action = self.actions.get(pointer);
        let mut lines = vec![head.to_owned()];
        lines.extend(self.lines(value, pointer).iter().map(|line| format!("  {line}")));
        let with =
            |pipeline| vec![format!("{{{{- with {pipeline} }}}}"), format!("{head} {{{{ toJson . }}}}")];
        let end = || vec!["{{- end }}".to_owned()];
        match action {
            Some(Action::Replace(text)) => vec![format!("{head} {text}")],
            Some(Action::Optional(pipeline)) => [with(pipeline), end()].concat(),
            Some(Action::Prefer(pipeline)) => {
                [with(pipeline), vec!["{{- else }}".to_owned()], lines, end()].concat()
            }
            Some(Action::Extend(pipeline)) => {
                let own: String = value
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(key, _)| format!(" {}", quoted(key)))
                    .collect();
                let is_empty = lines.len() == 1;
                lines.push(format!(
                    "  {{{{- range $key, $value := omit (default (dict) {pipeline}){own} }}}}"
                ));
                lines.push("  {{ toJson $key }}: {{ toString $value | toJson }}".to_owned());
                lines.push("  {{- end }}".to_owned());
                if is_empty {
                    [vec![format!("{{{{- if {pipeline} }}}}")], lines, end()].concat()
                } else {
                    lines
                }
            }
            None if lines.len() > 1 => lines,
            None => vec![format!("{head} {}", value.as_str().map_or_else(|| value.to_string(), string))],
        }
    }
}

/// The JSON pointer of a field.
pub(super) fn child(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// `object` as plain YAML.
pub(super) fn yaml(object: Value) -> String {
    Template { object, actions: BTreeMap::new() }.text()
}

/// `text` as a YAML string.
pub(super) fn string(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c))
        && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text));
    if is_plain { text.to_owned() } else { quoted(text) }
}

/// `text` as a string in double quotes, which YAML and Go read alike.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", escape(text))
}

/// `text` as part of a string in double quotes. An action may follow it.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for (at, c) in text.char_indices() {
        let rest = &text[at..];
        let is_for_helm = rest.starts_with("{{") || rest == "{" || rest.starts_with("<no value>");
        match c {
            '"' | '\\' => escaped.extend(['\\', c]),
            '\n' => escaped.push_str("\\n"),
            _ if is_for_helm || c.is_control() || "\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(c) => {
                escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}
