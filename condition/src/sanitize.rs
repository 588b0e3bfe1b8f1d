//! Rewrites reasons and messages so that the API server accepts them in a `metav1.Condition`.

use std::borrow::Cow;

use crate::{Shape, Status};

const MESSAGE_LIMIT: usize = 32_768;
const REASON_LIMIT: usize = 1024;

/// Truncates a message that is too long.
pub(crate) fn message(text: &str) -> Cow<'_, str> {
    const MARK: &str = "...";
    if text.len() <= MESSAGE_LIMIT {
        return text.into();
    }
    format!("{}{MARK}", &text[..text.floor_char_boundary(MESSAGE_LIMIT - MARK.len())]).into()
}

/// The reason to store for `text`. The status of `condition` must be set first, since the default reason depends on it.
pub(crate) fn reason<'a>(condition: &impl Shape, text: &'a str) -> Cow<'a, str> {
    if !condition.requires_reason() || is_valid_reason(text) {
        return text.into();
    }
    let words = camel_case(text);
    if words.is_empty() { default_reason(condition).into() } else { into_valid_reason(words).into() }
}

/// For a condition that requires a reason and was given none: `Ready`, `NotReady` or `ReadyUnknown`, by its status.
pub(crate) fn default_reason(condition: &impl Shape) -> String {
    let name = camel_case(condition.type_().rsplit('/').next().unwrap_or_default());
    into_valid_reason(match Status::parse(condition.status()) {
        Some(Status::True) => name,
        Some(Status::False) => format!("Not{name}"),
        _ => format!("{name}Unknown"),
    })
}

/// The server's pattern is `^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$`.
fn is_valid_reason(text: &str) -> bool {
    text.len() <= REASON_LIMIT
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.ends_with([',', ':'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | ',' | ':'))
}

fn camel_case(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter_map(|word| word.split_at_checked(1));
    words.map(|(initial, rest)| initial.to_ascii_uppercase() + rest).collect()
}

fn into_valid_reason(mut alphanumeric: String) -> String {
    if !alphanumeric.starts_with(|c: char| c.is_ascii_alphabetic()) {
        alphanumeric.insert_str(0, "Reason");
    }
    alphanumeric.truncate(REASON_LIMIT);
    alphanumeric
}
