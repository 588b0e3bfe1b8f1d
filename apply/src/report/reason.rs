//! The reasons that a report gives for deleting or replacing a member of a set, or for keeping one.

use std::fmt;

use serde::{Serialize, Serializer};

use super::ObjectId;

/// Why an object is deleted or replaced. Displays as a clause, such as `it is no longer desired`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The object is no longer desired.
    Undesired,
    /// The object is no longer desired, and is deleted early because this child needs its port, address or quota.
    MakesRoomFor(ObjectId),
    /// The set's owner is deleted.
    OwnerDeleted,
    /// The server will not change these fields.
    Immutable(Vec<String>),
    /// A reconciler or a patcher asked for the replacement.
    Requested,
}

/// A member that is no longer desired, and stays. Displays as `Namespace shop: it holds PersistentVolumeClaim shop/db,
/// ...`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kept {
    /// The member.
    pub object: ObjectId,
    /// Why the member stays.
    pub reason: KeepReason,
}

/// Why apply does not delete a member.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeepReason {
    /// This protects the member: a mark such as `its annotation helm.sh/resource-policy=keep`, or the no-delete option.
    Protected(&'static str),
    /// The member is a Namespace or a CRD, and contains this member, which stays in the set.
    HoldsMember(ObjectId),
    /// The member is a Namespace or a CRD, and this object would be deleted with it. There may be more.
    HoldsOther(ObjectId),
    /// The member is a Namespace or a CRD, and this failure kept apply from listing its contents.
    Unchecked(String),
    /// The member's owner is in another cluster, and the member does not say in which.
    UnknownHome,
}

impl KeepReason {
    /// Whether somebody should be told, because nothing in the set or the options asks to keep the member.
    pub fn needs_attention(&self) -> bool {
        !matches!(self, Self::Protected(_) | Self::HoldsMember(_))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Undesired => f.write_str("it is no longer desired"),
            Self::MakesRoomFor(child) => {
                write!(f, "it is no longer desired, and {child} needs what it holds")
            }
            Self::OwnerDeleted => f.write_str("its owner is deleted"),
            Self::Immutable(fields) => write!(f, "the server will not change {}", fields.join(", ")),
            Self::Requested => f.write_str("its reconciler or patcher asks for that"),
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.reason)
    }
}

impl fmt::Display for KeepReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protected(protection) => write!(f, "{protection} forbids deleting it"),
            Self::HoldsMember(member) => write!(f, "it holds {member}, which stays in the set"),
            Self::HoldsOther(object) => write!(f, "it holds {object}, which would be deleted with it"),
            Self::Unchecked(failure) => write!(f, "apply cannot see what would be deleted with it: {failure}"),
            Self::UnknownHome => f.write_str(
                "it does not name the cluster of its owner, so it may belong to an owner of the same name in another cluster",
            ),
        }
    }
}
