//! What a preview says about one CRD: the data types, and their text.

use std::fmt;

use serde::Serialize;

/// The text lists this many of the differences that break nothing, and counts the rest.
const MOST_LISTED: usize = 12;
/// The text cuts a value to this many characters.
const LONGEST_VALUE: usize = 100;

/// What an install would do to one CRD. It displays as a few lines, and its JSON leaves nothing out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CrdChange {
    /// The CRD's name, such as `websites.example.com`.
    pub name: String,
    /// The write that the install would try.
    pub action: CrdAction,
    /// Why the install would fail. The CRD would then stay as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// What an update would change, or would try to change if it is refused.
    pub differences: Vec<CrdDifference>,
    /// What would change besides if kubectl or Helm replaced the CRD. The operator's own install keeps what the program's CRD
    /// lacks, unless it has [`allow_drops`](crate::allow_drops).
    pub if_applied: Vec<CrdDifference>,
}

impl CrdChange {
    /// Whether the cluster lacks the CRD.
    pub fn is_create(&self) -> bool {
        self.action == CrdAction::Create
    }

    /// Whether the install would fail.
    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Whether any difference can break stored objects or existing clients, however the CRD is installed.
    pub fn is_breaking(&self) -> bool {
        self.breakages().next().is_some()
    }

    pub(crate) fn breakages(&self) -> impl Iterator<Item = CrdBreakage> {
        self.differences.iter().chain(&self.if_applied).filter_map(|difference| difference.breakage)
    }
}

/// The write that installs a CRD.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum CrdAction {
    /// The cluster lacks the CRD.
    Create,
    /// The cluster has the CRD.
    Update,
}

/// One difference between the cluster's CRD and the CRD after the install. It displays as
/// `v1: spec.replicas: maximum changes from 10 to 5`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CrdDifference {
    /// The API version. `None` for a setting of the whole CRD.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The field's path in an object. `[]` stands for a list's items, and `.*` for a map's values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// What differs, such as `scope`, `subresources.status` or the schema's keyword `maximum`. It is `version` or
    /// `field` if the version or the field itself is added or removed.
    pub setting: String,
    /// The value before, as JSON. For a version it is the name, and for a field the type. `None` if the setting is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old: Option<String>,
    /// The value after, in the same form. `None` if the setting is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new: Option<String>,
    /// How the difference can break stored objects or existing clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub breakage: Option<CrdBreakage>,
}

/// A change to a CRD that can break stored objects or existing clients. It displays as its consequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum CrdBreakage {
    /// The kind changes between namespaced and cluster-scoped.
    ScopeChanged,
    /// A name, a short name or a category of the kind goes.
    NameRemoved,
    /// A served or stored version is removed, or a version is no longer served.
    VersionRemoved,
    /// Several versions lose their conversion webhook.
    ConversionRemoved,
    /// A subresource is removed or changed, or an existing status becomes a subresource.
    SubresourceChanged,
    /// A field can no longer be used in a field selector.
    SelectableFieldRemoved,
    /// A field is removed.
    FieldRemoved,
    /// A field has another type.
    TypeChanged,
    /// A field with no default becomes required.
    NewlyRequired,
    /// An enum is new, or loses a value.
    EnumNarrowed,
    /// A limit on a number, a length or a count is new, or tighter.
    BoundNarrowed,
    /// A pattern, a format, a CEL rule or a choice such as `oneOf` is new, or changed.
    RuleChanged,
    /// A field starts or stops accepting null.
    NullabilityChanged,
    /// An existing field's default is new, changed or removed.
    DefaultChanged,
    /// A list's type or keys change, or a map's type.
    ListTypeChanged,
    /// Unknown fields are no longer preserved.
    UnknownFieldsPruned,
}

impl fmt::Display for CrdBreakage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ScopeChanged => "every object would have another URL",
            Self::NameRemoved => "clients that use the old name fail",
            Self::VersionRemoved => "clients of this version fail",
            Self::ConversionRemoved => "objects are no longer converted between the versions",
            Self::SubresourceChanged => "existing clients' writes may fail or be ignored",
            Self::SelectableFieldRemoved => "clients that select by the field fail",
            Self::FieldRemoved | Self::UnknownFieldsPruned => "objects lose these values",
            Self::TypeChanged => "stored values may not fit, and clients may not decode new ones",
            Self::NewlyRequired => "objects without the field become invalid",
            Self::EnumNarrowed | Self::BoundNarrowed | Self::RuleChanged => "valid values may become invalid",
            Self::NullabilityChanged => "a null is treated differently",
            Self::DefaultChanged => "objects that omit the field get another value",
            Self::ListTypeChanged => "server-side apply merges it differently, and duplicates may be refused",
        })
    }
}

impl fmt::Display for CrdDifference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, field, setting, old, new, breakage } = self;
        version.iter().chain(field).try_for_each(|place| write!(f, "{place}: "))?;
        let shows_values = !["version", "field", "description"].contains(&setting.as_str());
        match (old.as_deref().map(shortened), new.as_deref().map(shortened)) {
            (Some(old), Some(new)) if shows_values => write!(f, "{setting} changes from {old} to {new}"),
            (Some(_), Some(_)) => write!(f, "{setting} changes"),
            (None, Some(new)) if shows_values => write!(f, "{setting} is set to {new}"),
            (None, _) => write!(f, "{setting} is added"),
            (Some(old), None) if shows_values => write!(f, "{setting} is removed, and was {old}"),
            (Some(_), None) => write!(f, "{setting} is removed"),
        }?;
        breakage.map_or(Ok(()), |breakage| write!(f, " (breaking: {breakage})"))
    }
}

/// Writes every breaking difference, and the first few others.
fn list(f: &mut fmt::Formatter<'_>, differences: &[CrdDifference], indent: &str) -> fmt::Result {
    let (breaking, mut others): (Vec<_>, Vec<_>) = differences.iter().partition(|it| it.breakage.is_some());
    others.sort_by_key(|difference| difference.setting == "description");
    breaking.iter().chain(others.iter().take(MOST_LISTED)).try_for_each(|it| write!(f, "\n{indent}{it}"))?;
    if others.len() > MOST_LISTED {
        write!(f, "\n{indent}and {} more, with nothing breaking", others.len() - MOST_LISTED)?;
    }
    Ok(())
}

impl fmt::Display for CrdChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} CustomResourceDefinition {}",
            if self.is_create() { "create" } else { "update" },
            self.name
        )?;
        if let Some(refusal) = &self.refusal {
            write!(f, "\n  the install would fail: {}", refusal.replace(char::is_control, " "))?;
        }
        list(f, &self.differences, "  ")?;
        if !self.if_applied.is_empty() {
            write!(
                f,
                "\n  if kubectl or Helm replaces the CRD, or the operator installs it with allow_drops:"
            )?;
            list(f, &self.if_applied, "    ")?;
        }
        Ok(())
    }
}

fn shortened(text: &str) -> String {
    text.char_indices()
        .nth(LONGEST_VALUE)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}
