//! Groups the changes and notes that are equal for many parents.

use std::{cmp::Reverse, collections::HashMap, hash::Hash};

use remuda_generic::apply::{Action, FieldChange, ObjectId};

use super::{ParentChanges, PreviewNote};

/// One change to a child or to something else, in the form in which it is printed.
pub(super) struct ChangeLine<'a> {
    pub of: &'a ParentChanges,
    pub action: Action,
    pub kind: &'a str,
    pub name: &'a str,
    pub fields: &'a [FieldChange],
    pub reason: Option<String>,
    pub restarts_pods: bool,
    pub is_child: bool,
}

pub(super) fn lines_of(of: &ParentChanges) -> impl Iterator<Item = ChangeLine<'_>> {
    let children = of.children.iter().map(move |change| ChangeLine {
        of,
        action: change.action,
        kind: &change.object.resource.api().kind,
        name: change.object.key.as_str(),
        fields: &change.fields,
        reason: change.reason.as_ref().map(ToString::to_string),
        restarts_pods: change.restarts_pods,
        is_child: true,
    });
    children.chain(of.others.iter().map(move |change| ChangeLine {
        of,
        action: change.action,
        kind: &change.kind,
        name: &change.name,
        fields: &[],
        reason: None,
        restarts_pods: false,
        is_child: false,
    }))
}

/// Two changes are equal if one handler does the same to the same fields of one kind. Their values may differ. The groups that
/// can cause an outage come first, and then the largest.
pub(super) fn equal_changes(parents: &[ParentChanges]) -> Vec<Vec<ChangeLine<'_>>> {
    let mut groups = group_by(parents.iter().flat_map(lines_of), |line| {
        let ParentChanges { parent, handler, .. } = line.of;
        let paths: Vec<_> = line.fields.iter().map(|field| without_names(&field.path, parent)).collect();
        let reason = line.reason.as_ref().map(|reason| without_names(reason, parent));
        (&parent.resource, handler, line.action, line.kind, line.is_child, line.restarts_pods, paths, reason)
    });
    let is_disruptive =
        |line: &ChangeLine<'_>| line.restarts_pods || matches!(line.action, Action::Replace | Action::Delete);
    groups.sort_by_key(|group| Reverse((group.iter().any(is_disruptive), group.len())));
    groups
}

/// Two notes are equal if they differ only in the names of their objects. The largest groups come first.
pub(super) fn equal_notes(notes: &[PreviewNote]) -> Vec<Vec<&PreviewNote>> {
    let mut groups = group_by(notes.iter(), |note| match &note.object {
        Some(object) => (Some(&object.resource), without_names(&note.message, object)),
        None => (None, note.message.clone()),
    });
    groups.sort_by_key(|group| Reverse(group.len()));
    groups
}

/// The groups are in the order of their first members, and none is empty.
pub(super) fn group_by<T, K: Hash + Eq>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let (mut positions, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(item);
    }
    groups
}

/// Takes the object's name and namespace out of `text`, wherever they are not part of a longer word.
fn without_names(text: &str, object: &ObjectId) -> String {
    let remove = |text: String, name: &str| {
        let (mut kept, mut from) = (String::new(), 0);
        for (start, _) in text.match_indices(name) {
            let end = start + name.len();
            if !text[..start].ends_with(char::is_alphanumeric)
                && !text[end..].starts_with(char::is_alphanumeric)
            {
                kept += &text[from..start];
                from = end;
            }
        }
        kept + &text[from..]
    };
    let mut names: Vec<_> = object.key.namespace().into_iter().chain([object.key.name()]).collect();
    // One name may be a part of the other.
    names.sort_by_key(|name| Reverse(name.len()));
    names.into_iter().fold(text.to_owned(), remove)
}
