//! Writes JSON as YAML that every reader takes alike.
//!
//! kubectl reads YAML 1.1, in which `on`, `0644` and `1e3` are no strings. So only plain words go without quotes.

use std::fmt::{Result, Write};

use serde_json::Value;

const KEYWORDS: [&str; 11] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null", "inf", "nan"];
/// A longer list has a line for each item.
const LONGEST_INLINE: usize = 80;

/// A reader takes these for a line break, or refuses them.
fn is_unprintable(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{a0}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

pub(super) fn comment(out: &mut impl Write, text: &str) -> Result {
    writeln!(out, "# {}", text.replace(is_unprintable, " "))
}

pub(super) fn document(out: &mut impl Write, object: &Value) -> Result {
    writeln!(out, "---")?;
    block(out, object, 0)
}

fn string(text: &str) -> String {
    let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text));
    if is_word {
        return text.to_owned();
    }
    let escape = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        '\n' => "\\n".to_owned(),
        _ if is_unprintable(letter) => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// The value on one line, if it is a scalar, empty, or a short list of such.
fn inline(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(string(text)),
        Value::Object(fields) => fields.is_empty().then(|| "{}".to_owned()),
        Value::Array(items) => {
            let items = items.iter().map(inline).collect::<Option<Vec<_>>>()?.join(", ");
            (items.len() <= LONGEST_INLINE).then(|| format!("[{items}]"))
        }
        scalar => Some(scalar.to_string()),
    }
}

/// The first line goes on where the last write ended. The others are indented.
fn block(out: &mut impl Write, value: &Value, indent: usize) -> Result {
    let margin = |position: usize| " ".repeat(if position == 0 { 0 } else { indent });
    match (inline(value), value) {
        (None, Value::Object(fields)) => {
            fields.iter().enumerate().try_for_each(|(position, (key, field))| {
                write!(out, "{}{}:", margin(position), string(key))?;
                match inline(field) {
                    Some(line) => writeln!(out, " {line}"),
                    None => {
                        write!(out, "\n{}", " ".repeat(indent + 2))?;
                        block(out, field, indent + 2)
                    }
                }
            })
        }
        (None, Value::Array(items)) => items.iter().enumerate().try_for_each(|(position, item)| {
            write!(out, "{}- ", margin(position))?;
            block(out, item, indent + 2)
        }),
        (line, _) => writeln!(out, "{}", line.unwrap_or_default()),
    }
}
