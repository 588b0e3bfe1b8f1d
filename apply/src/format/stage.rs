//! A member's stage as it is stored, so that the order of deletion needs neither memory nor the spec.

use serde_json::Value;

use crate::{STAGE_ANNOTATION, json};

const TEARDOWN: &str = "teardown-";

/// Ordered as written, so a teardown comes after every other stage. The default is the first, which is not stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Stage {
    pub is_teardown: bool,
    pub number: u32,
}

impl Stage {
    /// A note that is missing or damaged counts as the first stage, whose members go last.
    pub fn read(live: &Value) -> Self {
        let text = json::annotation(live, STAGE_ANNOTATION).unwrap_or_default();
        let number = text.strip_prefix(TEARDOWN);
        Self { is_teardown: number.is_some(), number: number.unwrap_or(text).parse().unwrap_or_default() }
    }

    pub fn text(self) -> Option<String> {
        let prefix = if self.is_teardown { TEARDOWN } else { "" };
        (self != Self::default()).then(|| format!("{prefix}{}", self.number))
    }
}
