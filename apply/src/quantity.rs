//! Resource quantities as numbers. Apply compares them so, since the server rewrites `1000m` as `1`.

use std::{
    fmt,
    iter::Sum,
    ops::{Add, Mul, Sub},
    str::FromStr,
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const ONE: i128 = 1_000_000_000;

/// The number that a `Quantity` stands for, exact to a billionth as in Kubernetes. Arithmetic saturates near 10²⁹.
///
/// ```
/// use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
/// use remuda_apply::Amount;
///
/// let requested = Amount::try_from(&Quantity("1.5Gi".into()))?;
/// let grown = requested * 2 + "512Mi".parse()?;
/// assert!(grown > requested && grown.whole() == 3_758_096_384);
/// assert_eq!(Quantity::from(grown).0, "3584Mi");
/// # Ok::<(), remuda_apply::InvalidQuantity>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "Quantity")]
pub struct Amount {
    nanos: i128,
}

/// Text that is not a quantity, or is too large for an [`Amount`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity below 1e29; write a number with an optional suffix, such as 250m or 1.5Gi")]
pub struct InvalidQuantity(String);

impl Amount {
    /// A number of thousandths, such as of a CPU. For whole units there is `From<i64>`.
    pub fn from_millis(millis: i64) -> Self {
        Self { nanos: i128::from(millis) * (ONE / 1000) }
    }

    /// The amount in whole units, such as bytes, rounded away from zero. It saturates at the limits of `i64`.
    #[doc(alias = "Value")]
    pub fn whole(self) -> i64 {
        self.in_units_of(ONE)
    }

    /// Like [`whole`](Self::whole), in thousandths.
    #[doc(alias = "MilliValue")]
    pub fn millis(self) -> i64 {
        self.in_units_of(ONE / 1000)
    }

    /// The amount as a float, for ratios and metrics.
    pub fn to_f64(self) -> f64 {
        self.nanos as f64 / ONE as f64
    }

    fn in_units_of(self, unit: i128) -> i64 {
        divide_away_from_zero(self.nanos, unit).clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }
}

impl FromStr for Amount {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        nanos(text).map(|nanos| Self { nanos }).ok_or_else(|| InvalidQuantity(text.to_owned()))
    }
}

impl TryFrom<&Quantity> for Amount {
    type Error = InvalidQuantity;

    fn try_from(quantity: &Quantity) -> Result<Self, InvalidQuantity> {
        quantity.0.parse()
    }
}

impl From<i64> for Amount {
    fn from(whole: i64) -> Self {
        Self { nanos: i128::from(whole) * ONE }
    }
}

impl From<Amount> for Quantity {
    fn from(amount: Amount) -> Self {
        Self(amount.to_string())
    }
}

/// Writes the smallest whole number that has a suffix, such as `1500m`, `2G` or `1536Mi`.
impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimal = (0..).zip(DECIMAL_SUFFIXES).map(|(power, suffix)| (1000_i128.pow(power), suffix));
        let binary = (1..).zip(BINARY_SUFFIXES).map(|(power, suffix)| (1024_i128.pow(power) * ONE, suffix));
        let exact = decimal.chain(binary).filter(|(unit, _)| self.nanos != 0 && self.nanos % unit == 0);
        let (unit, suffix) = exact.max().unwrap_or((ONE, ""));
        f.pad(&format!("{}{suffix}", self.nanos / unit))
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_add(other.nanos) }
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { nanos: self.nanos.saturating_sub(other.nanos) }
    }
}

impl Mul<i64> for Amount {
    type Output = Self;

    fn mul(self, factor: i64) -> Self {
        Self { nanos: self.nanos.saturating_mul(factor.into()) }
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

pub(crate) fn same(a: &Value, b: &Value) -> bool {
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
    let digits: i128 =
        [whole, fraction].concat().parse().ok().filter(|_| !fraction.starts_with(['+', '-']))?;
    let binary = BINARY_SUFFIXES.iter().position(|unit| *unit == suffix);
    let decimal = DECIMAL_SUFFIXES.iter().position(|unit| *unit == suffix);
    let (factor, exponent) = match (binary, decimal) {
        (Some(at), _) => (1 << (10 * (at + 1)), 9),
        (_, Some(at)) => (1, 3 * at as i64),
        _ => (1, 9 + i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?)),
    };
    let exponent = exponent - fraction.len() as i64;
    let scale = 10_i128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
    let amount = digits.checked_mul(factor)?;
    if exponent >= 0 { amount.checked_mul(scale) } else { Some(divide_away_from_zero(amount, scale)) }
}

fn divide_away_from_zero(amount: i128, unit: i128) -> i128 {
    amount / unit + (amount % unit).signum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_amount_is_exact_and_is_written_with_the_largest_suffix() {
        let amount = |text: &str| text.parse::<Amount>().unwrap();
        for (text, written) in
            [("0Gi", "0"), ("1.5", "1500m"), ("2e9", "2G"), ("1.5Gi", "1536Mi"), ("-1024", "-1Ki")]
        {
            assert_eq!(amount(text).to_string(), written);
        }
        assert_eq!(["0.1"; 10].map(amount).into_iter().sum::<Amount>(), Amount::from(1));
        assert_eq!(amount("1") - amount("1250m"), Amount::from_millis(-250));
        assert_eq!(
            (amount("1001u").millis(), amount("1001u").whole(), amount("250m").to_f64()),
            (2, 1, 0.25)
        );
        assert_eq!((amount("1e28") * i64::MAX).whole(), i64::MAX);
        for text in ["", "Gi", "1GB", "1 Gi", ".-5", "1e30", "1e2147483647", "１"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }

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
