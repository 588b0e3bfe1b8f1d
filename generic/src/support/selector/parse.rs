//! kubectl's syntax for label selectors.

use std::str::FromStr;

use super::{SelectorError, Test};
use crate::Selector;

const FORMS: &str = "write key, !key, key=value, key!=value, key in (a,b), key notin (a,b), key>1 or key<1";

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::everything());
        }
        let mut in_set = false;
        let ends_term = |c: char| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        };
        text.split(ends_term).try_fold(Self::everything(), |selector, term| add_term(selector, term.trim()))
    }
}

fn add_term(selector: Selector, term: &str) -> Result<Selector, SelectorError> {
    let malformed = || SelectorError::syntax(term, FORMS);
    if let Some(key) = term.strip_prefix('!') {
        return selector.absent(key.trim());
    }
    let key_end = term.find(|c: char| c.is_whitespace() || "=!<>(".contains(c)).unwrap_or(term.len());
    let (key, rest) = term.split_at(key_end);
    let rest = rest.trim_start();
    if key.is_empty() {
        return Err(malformed());
    }
    if rest.is_empty() {
        return selector.exists(key);
    }
    let operators = ["==", "!=", "=", ">", "<", "in", "notin"];
    let (operator, operand) = operators
        .into_iter()
        .find_map(|operator| Some((operator, rest.strip_prefix(operator)?.trim())))
        .ok_or_else(malformed)?;
    let set = || {
        let inner = operand.strip_prefix('(').and_then(|operand| operand.strip_suffix(')'));
        inner.map(|inner| inner.split(',').map(str::trim)).ok_or_else(malformed)
    };
    let number = || operand.parse::<i64>().ok().filter(|number| *number >= 0).ok_or_else(malformed);
    match operator {
        "!=" => selector.not_equal(key, operand),
        ">" => selector.and(key, Test::Above(number()?)),
        "<" => selector.and(key, Test::Below(number()?)),
        "in" => selector.one_of(key, set()?),
        "notin" => selector.none_of(key, set()?),
        _ => selector.equal(key, operand),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_parses_and_displays() {
        for (text, shown) in [
            ("  ", ""),
            ("a = b , c==d", "a=b,c=d"),
            ("a!=b,!c, example.com/d", "a!=b,!c,example.com/d"),
            ("a in ( y , x ),b notin(z,w)", "a in (x,y),b notin (w,z)"),
            ("a=,b in ()", "a=,b="),
            ("in in (in),n>1,n<9", "in=in,n>1,n<9"),
        ] {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.to_string(), shown);
            assert_eq!(shown.parse(), Ok(selector));
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in [
            ",",
            "a,",
            "=b",
            "a b",
            "a in b",
            "a in (b",
            "a=b c",
            "a>b",
            "!",
            "!a=b",
            "A.com/b",
            "a=é",
            "a in ((b))",
        ] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_value_cannot_add_a_term() {
        assert_eq!(Selector::everything().equal("a", "b,c=d"), Err(SelectorError::Value("b,c=d".into())));
    }

    #[test]
    fn a_missing_label_passes_only_negative_tests() {
        let labels = [("n".to_owned(), "5".to_owned())].into();
        let selects = |text: &str| text.parse::<Selector>().unwrap().matches(&labels);
        assert!(["a!=b", "a notin (b)", "!a", "n>4,n<6"].into_iter().all(selects));
        assert!(!["a=", "a", "a<9", "n>5", "n!=5"].into_iter().any(selects));
    }
}
