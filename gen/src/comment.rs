//! Turns a description into a doc comment that rustdoc reads as plain text: no doctest, no HTML, no link to an item.

/// The lines of the comment, without `///`.
pub(crate) fn doc_lines(description: &str) -> Vec<String> {
    // rustc refuses a lone carriage return in a comment, and the marks that change the direction of text.
    let is_refused =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut lines: Vec<_> =
        description.trim().lines().map(|line| escape_line(&line.replace(is_refused, " "))).collect();
    lines.dedup_by(|line, before| line.is_empty() && before.is_empty());
    lines
}

fn escape_line(line: &str) -> String {
    // Four spaces would begin a block of code.
    let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
    // Text in backticks stays as it is, but only if each pair closes on this line and none can be taken for a fence.
    let has_spans =
        line.matches('`').count().is_multiple_of(2) && !line.contains("``") && !line.contains('|');
    let escaped = match has_spans {
        true => {
            let parts = line.split('`').zip([false, true].into_iter().cycle());
            parts
                .map(|(part, is_code)| if is_code { format!("`{part}`") } else { escape_text(part) })
                .collect()
        }
        false => escape_text(&line),
    };
    // These would begin a heading, a quotation or a rule.
    let is_markup = escaped.starts_with(['#', '>', '=']) || escaped.chars().all(|c| c == '-' || c == ' ');
    if is_markup && !escaped.is_empty() { format!("\\{escaped}") } else { escaped }
}

fn escape_text(mut text: &str) -> String {
    let mut escaped = String::new();
    while let Some(letter) = text.chars().next() {
        let length = url_length(text);
        if length > 0 {
            escaped += &format!("<{}>", &text[..length]);
        } else if matches!(letter, '\\' | '`' | '~' | '*' | '[' | ']' | '<' | '|') {
            escaped.extend(['\\', letter]);
        } else {
            escaped.push(letter);
        }
        text = &text[length.max(letter.len_utf8())..];
    }
    escaped
}

/// The length of the URL that `text` starts with, or 0. rustdoc warns of a URL that is not marked as a link.
fn url_length(text: &str) -> usize {
    if !text.starts_with("http://") && !text.starts_with("https://") {
        return 0;
    }
    let url = text.split(|c: char| !c.is_ascii_alphanumeric() && !"-._~:/?#@!$&+,;=%".contains(c)).next();
    url.unwrap_or_default().trim_end_matches(['.', ',', ';', ':', '!', '?']).len()
}
