//! Label and field selectors.
//!
//! Each is checked when it is built, so text from a user can never change what a selector means.

mod fields;
mod labels;
mod parse;

pub use fields::FieldSelector;
pub use labels::Selector;
pub(crate) use labels::{Requirement, Test, is_qualified_name};

/// The store indexes an object's owner UIDs like labels with this key. No real label can have it.
pub(crate) const OWNER_TAG: &str = "^";

/// Text that cannot be, or be part of, a selector.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectorError {
    /// A malformed label key.
    #[error(
        "{0:?} is not a label key: use an optional DNS prefix and '/', then up to 63 letters, digits, '-', '_' or '.', \
         starting and ending with a letter or digit"
    )]
    Key(String),
    /// A malformed label value.
    #[error(
        "{0:?} is not a label value: use up to 63 letters, digits, '-', '_' or '.', starting and ending with a letter \
         or digit"
    )]
    Value(String),
    /// A malformed field path.
    #[error("{0:?} is not a field path, such as spec.nodeName")]
    Field(String),
    /// A term that does not follow the syntax.
    #[error("cannot read {term:?} in the selector: {expected}")]
    Syntax {
        /// The term at fault.
        term: String,
        /// What it should look like.
        expected: &'static str,
    },
}

impl SelectorError {
    fn syntax(term: &str, expected: &'static str) -> Self {
        Self::Syntax { term: term.to_owned(), expected }
    }
}
