//! Writes any text so that a Markdown reader shows it as it is, on one line, which a table's cell needs.

use std::fmt::Write;

/// Prose. Lines that were only wrapped are joined, and paragraphs and the entries of lists stay apart.
pub(super) fn prose(text: &str) -> String {
    let mut written = String::new();
    let mut starts_paragraph = false;
    for line in text.trim().lines() {
        if line.trim().is_empty() {
            starts_paragraph = true;
            continue;
        }
        let is_entry =
            line.starts_with([' ', '\t', '-', '*']) || line.starts_with(|c: char| c.is_ascii_digit());
        written.push_str(match std::mem::take(&mut starts_paragraph) {
            _ if written.is_empty() => "",
            true => "<br><br>",
            false if is_entry => "<br>",
            false => " ",
        });
        written.push_str(&escaped(line.trim()));
    }
    written
}

/// A value, in a fixed-width font.
pub(super) fn code(text: &str) -> String {
    // Readers disagree on a pipe between backticks, and site generators expand `{{` and `{%` even there.
    let is_plain = !text.contains(|c: char| c.is_control() || "`|".contains(c))
        && !["{{", "{%"].iter().any(|start| text.contains(start))
        && !text.ends_with('\\');
    match is_plain && !text.is_empty() && text.trim() == text {
        true => format!("`{text}`"),
        false => format!("<code>{}</code>", Vec::from_iter(text.lines().map(escaped)).join("<br>")),
    }
}

/// Uses character references, since every Markdown reader knows them, and not every one knows each backslash escape.
fn escaped(line: &str) -> String {
    let mut written = String::with_capacity(line.len());
    for (at, c) in line.char_indices() {
        let (before, after) = (&line[..at], &line[at + c.len_utf8()..]);
        let is_markup = match c {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '&' | '|' | '~' | '$' | '{' | '}' | '#' => true,
            '_' => !(before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)),
            // At the start of a paragraph, these begin a list.
            '-' | '+' => before.is_empty(),
            '.' | ')' if !before.is_empty() && before.bytes().all(|byte| byte.is_ascii_digit()) => true,
            // A reader takes a bare URL for a link, and would show the references in it.
            ':' => after.starts_with("//"),
            '.' => before.ends_with("www"),
            _ => false,
        };
        match c {
            _ if is_markup => drop(write!(written, "&#{};", u32::from(c))),
            _ if c.is_control() || "\u{2028}\u{2029}".contains(c) => written.push(' '),
            _ => written.push(c),
        }
    }
    written
}
