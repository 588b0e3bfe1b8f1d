//! The Rust types that a condition struct's text and time fields may have, and how each is read and written.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

/// Whether a condition holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[doc(alias = "ConditionStatus")]
pub enum Status {
    /// It holds.
    True,
    /// It does not hold.
    False,
    /// It is not known yet, or no longer.
    #[default]
    Unknown,
}

impl Status {
    /// The text that Kubernetes stores.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        [Self::True, Self::False, Self::Unknown].into_iter().find(|status| status.as_str() == text)
    }
}

impl From<bool> for Status {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A type for a condition's type, status, reason or message. Implement it to use an enum of your own.
pub trait TextField {
    /// Whether the field is stored even when empty.
    fn is_required(&self) -> bool {
        true
    }

    /// The text, empty if there is none.
    fn as_text(&self) -> &str;

    /// Makes the field's value from text.
    fn from_text(text: &str) -> Self;
}

impl TextField for String {
    fn as_text(&self) -> &str {
        self
    }

    fn from_text(text: &str) -> Self {
        text.to_owned()
    }
}

impl TextField for Status {
    fn as_text(&self) -> &str {
        self.as_str()
    }

    fn from_text(text: &str) -> Self {
        Self::parse(text).unwrap_or_default()
    }
}

impl<T: TextField> TextField for Option<T> {
    fn is_required(&self) -> bool {
        false
    }

    fn as_text(&self) -> &str {
        self.as_ref().map_or("", T::as_text)
    }

    fn from_text(text: &str) -> Self {
        (!text.is_empty()).then(|| T::from_text(text))
    }
}

/// A type for a condition's times.
pub trait TimeField: Clone {
    /// The time, if the field holds one.
    fn to_time(&self) -> Option<Timestamp>;

    /// Makes the field's value from a time.
    fn from_time(time: Timestamp) -> Self;
}

impl TimeField for Timestamp {
    fn to_time(&self) -> Option<Timestamp> {
        Some(*self)
    }

    fn from_time(time: Timestamp) -> Self {
        time
    }
}

impl TimeField for Time {
    fn to_time(&self) -> Option<Timestamp> {
        Some(self.0)
    }

    fn from_time(time: Timestamp) -> Self {
        Self(time)
    }
}

impl TimeField for String {
    fn to_time(&self) -> Option<Timestamp> {
        self.parse().ok()
    }

    fn from_time(time: Timestamp) -> Self {
        time.to_string()
    }
}

impl<T: TimeField> TimeField for Option<T> {
    fn to_time(&self) -> Option<Timestamp> {
        self.as_ref()?.to_time()
    }

    fn from_time(time: Timestamp) -> Self {
        Some(T::from_time(time))
    }
}
