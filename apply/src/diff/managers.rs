//! Reads `managedFields` to tell which writer (field manager) owns which field of a live object.
//!
//! The server credits a value to the last manager that changed it, and a default to the manager whose request caused
//! it. A value that admission or one of the server's allocators adds has no manager.

use serde_json::Value;

use super::{Path, Segment};
use crate::{
    APPLIED_ANNOTATION, HASH_LABEL,
    kind::{GroupKind, SECRET},
    other_tools::managers as known,
};

pub(crate) struct Managers<'a>(pub Vec<Manager<'a>>);

pub(crate) struct Manager<'a> {
    pub name: &'a str,
    time: Option<&'a str>,
    subresource: Option<&'a str>,
    /// The manager's `fieldsV1`.
    pub fields: &'a Value,
    /// The tool's name, if the manager is another tool that applies manifests, such as Helm.
    pub tool: Option<&'static str>,
    /// The manager counts as apply itself: it has this program's name, or it wrote apply's label or record.
    applies: bool,
}

impl<'a> Managers<'a> {
    /// `us` is the field manager name that this pass writes with.
    pub fn of(live: &'a Value, us: &str) -> Self {
        let entries = live["metadata"]["managedFields"].as_array().into_iter().flatten();
        let managers = entries.filter(|entry| entry["subresource"] != "status").map(|entry| {
            let name = entry["manager"].as_str().unwrap_or_default();
            let subresource = entry["subresource"].as_str();
            let metadata = &entry["fieldsV1"]["f:metadata"];
            let wrote_marks = metadata["f:labels"].get(format!("f:{HASH_LABEL}")).is_some()
                || metadata["f:annotations"].get(format!("f:{APPLIED_ANNOTATION}")).is_some();
            Manager {
                name,
                time: entry["time"].as_str(),
                subresource,
                fields: &entry["fieldsV1"],
                tool: known::applier(name, entry["operation"] == "Apply").filter(|_| subresource.is_none()),
                applies: subresource.is_none() && (name == us || wrote_marks),
            }
        });
        Self(managers.collect())
    }

    /// For an object that is being adopted: makes the tool that applied it before count as apply itself.
    ///
    /// That is the tool which owns the most fields. Any other tool is treated like a person who edited the object.
    pub fn adopting(mut self, kind: GroupKind<'_>) -> Self {
        let is_by_hand = |manager: &&mut Manager<'_>| kind == SECRET && manager.name == known::KUBECTL_CREATE;
        self.0.iter_mut().filter(is_by_hand).for_each(|manager| manager.tool = None);
        let tools = self.0.iter().filter(|manager| manager.tool.is_some());
        let previous =
            tools.max_by_key(|manager| manager.fields.to_string().len()).and_then(|manager| manager.tool);
        for manager in &mut self.0 {
            manager.tool = manager.tool.filter(|tool| Some(*tool) == previous);
            manager.applies |= manager.tool.is_some();
        }
        self
    }

    /// The other writers that own the field at `path`, or something inside it.
    pub fn others(&self, path: &Path) -> impl Iterator<Item = &Manager<'a>> {
        self.0.iter().filter(move |manager| !manager.applies && manager.holds(path))
    }

    pub fn is_foreign(&self, path: &Path) -> bool {
        self.others(path).next().is_some()
    }

    /// Whether only apply's own requests have set the field. True if the object has no `managedFields`.
    pub fn is_ours(&self, path: &Path) -> bool {
        self.0.is_empty() || !self.is_foreign(path) && self.0.iter().any(|manager| manager.holds(path))
    }

    /// The manager that most likely changed the field. A removed field has none, so the last other writer is named.
    pub fn last_changer(&self, path: &Path, us: &str) -> Option<String> {
        let suspects = self.0.iter().filter_map(|manager| {
            let holds = manager.holds(path);
            let is_other = manager.name != us;
            (holds || is_other).then_some((holds, is_other, manager.time, manager.name))
        });
        suspects.max().map(|(.., name)| name.to_owned())
    }
}

impl Manager<'_> {
    pub fn holds(&self, path: &Path) -> bool {
        holds(self.fields, &path.0)
    }

    pub fn is_control_plane(&self) -> bool {
        known::CONTROL_PLANE.contains(&self.name) && !self.scales()
    }

    /// Whether the manager wrote through the `scale` subresource, as autoscalers do.
    pub fn scales(&self) -> bool {
        self.subresource == Some("scale")
    }
}

fn holds(fields: &Value, path: &[Segment<'_>]) -> bool {
    let Value::Object(fields) = fields else { return false };
    match path {
        [] => true,
        [Segment::Field(name), rest @ ..] => match fields.get(&format!("f:{name}")) {
            // An empty set means that the manager owns the whole value.
            Some(inner) => inner.as_object().is_some_and(|inner| inner.is_empty()) || holds(inner, rest),
            None => false,
        },
        [Segment::Item(key), rest @ ..] => fields.iter().any(|(name, inner)| {
            let item = name.get(2..).and_then(|json| serde_json::from_str::<Value>(json).ok());
            item.is_some_and(|item| key.names(&item)) && holds(inner, rest)
        }),
    }
}
