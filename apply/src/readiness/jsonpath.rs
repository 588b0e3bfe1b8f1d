//! A subset of kubectl's JSONPath for the `ready-when` annotation: fields, indexes, slices, `*`, and `==` or `!=`
//! filters.

use serde_json::Value;

use crate::json::{fields, items};

type Parsed<'a, T> = Result<(T, &'a str), &'static str>;

pub(crate) struct JsonPath(Vec<JsonPathStep>);

enum JsonPathStep {
    Field(String),
    All,
    /// The items from one index up to another, or to the end. A negative index counts from the end.
    Slice(isize, Option<isize>),
    /// The items in which the path finds a value. With a test, the value must equal (`true`) or differ from the text.
    Filter(JsonPath, Option<(bool, String)>),
}

impl JsonPath {
    /// Reads a path from the start of `text`, and returns what follows it. As in kubectl, the braces and the first dot
    /// may be left out.
    pub fn parse(text: &str) -> Parsed<'_, Self> {
        let inside = text.strip_prefix('{');
        let start = inside.unwrap_or(text).trim_start().trim_start_matches('$');
        let (first, rest) = name(start);
        let (Self(mut steps), mut rest) = Self::steps(rest, true)?;
        if !first.is_empty() {
            steps.insert(0, JsonPathStep::Field(first));
        }
        if inside.is_some() {
            rest = rest.trim_start().strip_prefix('}').ok_or("write one path between { and }")?;
        }
        if steps.is_empty() { Err("the path is empty") } else { Ok((Self(steps), rest)) }
    }

    fn steps(mut text: &str, may_filter: bool) -> Parsed<'_, Self> {
        let mut steps = Vec::new();
        loop {
            // kubectl takes `.[0]` for `[0]`.
            text = text.strip_prefix('.').filter(|rest| rest.starts_with('[')).unwrap_or(text);
            let (step, rest) = if let Some(rest) = text.strip_prefix(".*").or(text.strip_prefix("[*]")) {
                (JsonPathStep::All, rest)
            } else if let Some(rest) = text.strip_prefix("[?(").filter(|_| may_filter) {
                filter(rest)?
            } else if let Some(rest) = text.strip_prefix('[') {
                bracket(rest)?
            } else if let Some(rest) = text.strip_prefix('.') {
                match name(rest) {
                    (name, _) if name.is_empty() => return Err("a field's name must follow each dot"),
                    (name, rest) => (JsonPathStep::Field(name), rest),
                }
            } else {
                return Ok((Self(steps), text));
            };
            steps.push(step);
            text = rest;
        }
    }

    pub fn begins_with(&self, field: &str) -> bool {
        matches!(self.0.first(), Some(JsonPathStep::Field(first)) if first == field)
    }

    /// Returns the values that the path selects, and every value that it passed through, including the selected ones.
    pub fn find<'a>(&self, root: &'a Value) -> (Vec<&'a Value>, Vec<&'a Value>) {
        let (mut found, mut passed) = (vec![root], Vec::new());
        for step in &self.0 {
            found = found.into_iter().flat_map(|value| step.pick(value)).collect();
            passed.extend(&found);
        }
        (found, passed)
    }
}

impl JsonPathStep {
    fn pick<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        let list = items(value);
        match self {
            Self::Field(name) => value.get(name).into_iter().collect(),
            Self::All => list.iter().chain(fields(value).map(|(_, value)| value)).collect(),
            Self::Slice(from, to) => {
                let place = |at: isize| usize::try_from(at).ok().or(list.len().checked_add_signed(at));
                let range = place(*from).zip(to.map_or(Some(list.len()), place));
                range.and_then(|(from, to)| list.get(from..to)).into_iter().flatten().collect()
            }
            Self::Filter(path, test) => {
                let passes = |found: &&Value| {
                    test.as_ref().is_none_or(|(equal, text)| (scalar(found).as_ref() == Some(text)) == *equal)
                };
                list.iter().filter(|item| path.find(item).0.iter().any(passes)).collect()
            }
        }
    }
}

/// A string, a number or a boolean, as kubectl prints it.
pub(super) fn scalar(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned).or((value.is_number() || value.is_boolean()).then(|| value.to_string()))
}

/// Parses a field's name, in which `\.` is a dot.
fn name(text: &str) -> (String, &str) {
    let (mut name, mut letters) = (String::new(), text.chars());
    loop {
        let rest = letters.as_str();
        match letters.next() {
            Some('\\') => name.extend(letters.next()),
            Some(letter) if !letter.is_whitespace() && !".,[]{}()=!<>@'\"".contains(letter) => {
                name.push(letter)
            }
            _ => return (name, rest),
        }
    }
}

/// Parses text between quotes, which may still have the backslashes that a shell needed.
fn quoted(text: &str) -> Option<(&str, &str)> {
    ["\"", "'", "\\\""].into_iter().find_map(|quote| text.strip_prefix(quote)?.split_once(quote))
}

/// Parses what follows `[`.
fn bracket(text: &str) -> Parsed<'_, JsonPathStep> {
    const WANTED: &str = "write an index, a slice, *, a name in quotes or a filter between [ and ]";
    if let Some((name, rest)) = quoted(text) {
        return Ok((JsonPathStep::Field(name.replace("\\.", ".")), rest.strip_prefix(']').ok_or(WANTED)?));
    }
    let (inside, rest) = text.split_once(']').ok_or(WANTED)?;
    let index =
        |text: &str| (!text.is_empty()).then(|| text.trim().parse::<isize>()).transpose().or(Err(WANTED));
    let step = match inside.split_once(':') {
        Some((from, to)) => JsonPathStep::Slice(index(from)?.unwrap_or(0), index(to)?),
        None => {
            let at = index(inside)?.ok_or(WANTED)?;
            JsonPathStep::Slice(at, (at != -1).then_some(at.saturating_add(1)))
        }
    };
    Ok((step, rest))
}

/// Parses what follows `[?(`.
fn filter(text: &str) -> Parsed<'_, JsonPathStep> {
    const WANTED: &str = r#"write a filter as [?(@.field=="value")], with == or != and one comparison"#;
    let (path, rest) = JsonPath::steps(text.trim_start().strip_prefix('@').ok_or(WANTED)?, false)?;
    let (test, rest) = match rest.trim_start().split_at_checked(2) {
        Some((operator @ ("==" | "!="), rest)) => {
            let rest = rest.trim_start();
            let bare = || rest.split_at_checked(rest.find([')', ' ', '&', '|']).filter(|end| *end > 0)?);
            let (value, rest) = quoted(rest).or_else(bare).ok_or(WANTED)?;
            (Some((operator == "==", value.to_owned())), rest)
        }
        _ => (None, rest),
    };
    Ok((JsonPathStep::Filter(path, test), rest.trim_start().strip_prefix(")]").ok_or(WANTED)?))
}
