//! Compares resource quantities by amount, since the server rewrites `1000m` as `1`.

use serde_json::Value;

pub(super) fn same(a: &Value, b: &Value) -> bool {
    amount(a).is_some_and(|a| Some(a) == amount(b))
}

/// Like [`nanos`], for a JSON string or number.
pub(crate) fn amount(value: &Value) -> Option<i128> {
    match value {
        Value::String(text) => nanos(text),
        Value::Number(number) => nanos(&number.to_string()),
        _ => None,
    }
}

/// The amount in billionths, rounded away from zero as the server does.
pub(crate) fn nanos(text: &str) -> Option<i128> {
    let (number, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: i128 = [whole, fraction].concat().parse().ok()?;
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|unit| *unit == suffix);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|unit| *unit == suffix);
    let (factor, exponent) = match (binary, decimal) {
        (Some(at), _) => (1 << (10 * (at + 1)), 9),
        (_, Some(at)) => (1, 3 * at as i64),
        _ => (1, 9 + i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?)),
    };
    let exponent = exponent - fraction.len() as i64;
    let scale = 10_i128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
    let amount = digits.checked_mul(factor)?;
    if exponent >= 0 { amount.checked_mul(scale) } else { Some(amount / scale + (amount % scale).signum()) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spellings_of_one_amount_are_the_same() {
        for (a, b) in [("1000m", "1"), ("0.5", "500m"), ("1.5Gi", "1536Mi"), ("1e3", "1k"), ("0.1n", "1n")] {
            assert!(same(&json!(a), &json!(b)), "{a} {b}");
        }
        assert!(same(&json!(0.25), &json!("250m")));
        for (a, b) in [("1M", "1Mi"), ("1m", "1M"), ("", "0"), ("x", "x"), ("1e99", "1e98"), ("-1", "1")] {
            assert!(!same(&json!(a), &json!(b)), "{a} {b}");
        }
    }
}
