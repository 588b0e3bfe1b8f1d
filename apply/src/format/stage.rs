//! The annotation that stores a member's stage. With it, members can be deleted in reverse stage order even after a
//! restart, or after the owner's spec has changed.

use serde_json::Value;

use crate::{STAGE_ANNOTATION, json};

const TEARDOWN: &str = "teardown-";

/// Stages sort in the order of writing, so teardown stages come last. The default is the first, which is not stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Stage {
    pub is_teardown: bool,
    pub number: u32,
}

impl Stage {
    /// A missing or damaged annotation counts as the first stage, whose members are deleted last.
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
