//! Prints a [`Preview`] for a person: as a summary, or with `{:#}` in full.

use std::fmt::{self, Display, Formatter, Write};

use remuda_generic::apply::Action;

use super::{
    Preview, PreviewNote, PreviewTotals,
    groups::{ChangeLine, equal_changes, equal_notes, group_by, lines_of},
};

// The limits of the summary.
const MOST_GROUPS: usize = 20;
const MOST_FIELDS: usize = 20;
const MOST_NAMES: usize = 3;
const MOST_VALUES: usize = 3;
const LONGEST_VALUE: usize = 200;

impl Display for Preview {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut out = Printer { is_full: f.alternate(), f };
        for crd in &self.crds {
            crd.to_string().lines().try_for_each(|line| out.line(format_args!("{line}")))?;
            out.line(format_args!(""))?;
        }
        if out.is_full {
            for changes in &self.parents {
                out.line(format_args!("{}, handler {}:", changes.parent, changes.handler))?;
                lines_of(changes).try_for_each(|line| out.change(&[line]))?;
                out.line(format_args!(""))?;
            }
        } else {
            out.grouped_changes(&equal_changes(&self.parents))?;
        }
        out.notes("Failures", &self.failures)?;
        out.notes("Objects that the new types cannot decode", &self.undecodable)?;
        out.notes("Warnings", &self.warnings)?;
        out.notes("Skipped", &self.skipped)?;
        if !self.left_out.is_empty() {
            out.line(format_args!("Left out of the preview: {}.", self.left_out.join(", ")))?;
            out.line(format_args!(""))?;
        }
        out.totals(self)
    }
}

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    is_full: bool,
}

impl Printer<'_, '_> {
    /// Whoever may write an object chooses its keys and values, so their control characters must not reach a terminal.
    fn line(&mut self, text: fmt::Arguments<'_>) -> fmt::Result {
        for letter in text.to_string().chars() {
            match letter.is_control() {
                true => write!(self.f, "{}", letter.escape_default())?,
                false => self.f.write_char(letter)?,
            }
        }
        self.f.write_char('\n')
    }

    /// Splits `items` into those that are printed and those that are only counted.
    fn limit<'i, T>(&self, items: &'i [T], most: usize) -> (&'i [T], &'i [T]) {
        items.split_at(if self.is_full { items.len() } else { items.len().min(most) })
    }

    fn omitted(&mut self, indent: &str, count: usize, what: &str) -> fmt::Result {
        if count == 0 {
            Ok(())
        } else {
            self.line(format_args!("{indent}and {count} more {what}, which the full preview lists"))
        }
    }

    fn grouped_changes(&mut self, groups: &[Vec<ChangeLine<'_>>]) -> fmt::Result {
        let (shown, omitted) = self.limit(groups, MOST_GROUPS);
        for group in shown {
            let of = group[0].of;
            let parents = group_by(group.iter(), |line| &line.of.parent);
            let parents = names(parents.iter().map(|lines| lines[0].of.parent.key.as_str()));
            self.line(format_args!("{} {parents}, handler {}:", of.parent.resource.api().kind, of.handler))?;
            self.change(group)?;
            self.line(format_args!(""))?;
        }
        self.omitted("", omitted.iter().map(Vec::len).sum(), "changes")
    }

    /// Prints a change that all of `group` share.
    fn change(&mut self, group: &[ChangeLine<'_>]) -> fmt::Result {
        let first = &group[0];
        let restart = if first.restarts_pods { "  (RESTARTS PODS)" } else { "" };
        // The heading has named some parents, so one object is enough. All parents may share it, as they do a finalizer.
        let objects = match group_by(group.iter(), |line| line.name).len() - 1 {
            0 => first.name.to_owned(),
            more => format!("{} and {more} more", first.name),
        };
        self.line(format_args!("  {} {} {objects}{restart}", first.action, first.kind))?;
        first.reason.iter().try_for_each(|reason| self.line(format_args!("    because {reason}")))?;
        if first.is_child && first.fields.is_empty() && first.action == Action::Update {
            self.line(format_args!("    only the labels and annotations in which apply keeps its record"))?;
        }
        let (shown, omitted) = self.limit(first.fields, MOST_FIELDS);
        (0..shown.len()).try_for_each(|position| self.field(group, position))?;
        self.omitted("    ", omitted.len(), "fields")
    }

    /// Prints the most common values of one field.
    fn field(&mut self, group: &[ChangeLine<'_>], position: usize) -> fmt::Result {
        let mut variants =
            group_by(group.iter(), |line| (&line.fields[position].old, &line.fields[position].new));
        variants.sort_by_key(|lines| std::cmp::Reverse(lines.len()));
        let (shown, omitted) =
            self.limit(&variants, if variants.len() > MOST_VALUES { 1 } else { MOST_VALUES });
        let indent = if variants.len() > 1 { "      " } else { "    " };
        for lines in shown {
            let field = &lines[0].fields[position];
            if variants.len() > 1 {
                self.line(format_args!("    in {}:", names(lines.iter().map(|line| line.name))))?;
            }
            for (sign, value) in [('-', &field.old), ('+', &field.new)] {
                let Some(value) = value else { continue };
                let end = if self.is_full { value.len() } else { value.floor_char_boundary(LONGEST_VALUE) };
                let cut = if end < value.len() { "..." } else { "" };
                self.line(format_args!("{indent}{sign} {}: {}{cut}", field.path, &value[..end]))?;
            }
        }
        self.omitted("    ", omitted.iter().map(Vec::len).sum(), "objects with other values")
    }

    fn notes(&mut self, heading: &str, notes: &[PreviewNote]) -> fmt::Result {
        if notes.is_empty() {
            return Ok(());
        }
        self.line(format_args!("{heading}:"))?;
        let groups =
            if self.is_full { notes.iter().map(|note| vec![note]).collect() } else { equal_notes(notes) };
        let (shown, omitted) = self.limit(&groups, MOST_GROUPS);
        for group in shown {
            let keys: Vec<_> =
                group.iter().filter_map(|note| Some(note.object.as_ref()?.key.as_str())).collect();
            let kind = group[0].object.as_ref().map(|object| &object.resource.api().kind);
            let subject = kind.map(|kind| format!("{kind} {}: ", names(keys.into_iter())));
            self.line(format_args!("  {}{}", subject.unwrap_or_default(), group[0].message))?;
        }
        self.omitted("  ", omitted.iter().map(Vec::len).sum(), "objects")?;
        self.line(format_args!(""))
    }

    fn totals(&mut self, preview: &Preview) -> fmt::Result {
        let PreviewTotals {
            previewed_parents,
            changed_parents,
            created,
            updated,
            replaced,
            deleted,
            restarted_workloads,
        } = preview.totals;
        let Preview { crds, failures, undecodable, skipped, .. } = preview;
        let breaking = crds.iter().filter(|crd| crd.is_breaking()).count();
        let refused = crds.iter().filter(|crd| crd.is_refused()).count();
        self.line(format_args!(
            "CRDs:     {} would change, {breaking} breaking, {refused} refused",
            crds.len()
        ))?;
        self.line(format_args!(
            "Parents:  {changed_parents} of {previewed_parents} would change, {} skipped",
            skipped.len()
        ))?;
        self.line(format_args!(
            "Changes:  {created} to create, {updated} to update, {replaced} to replace, {deleted} to delete"
        ))?;
        self.line(format_args!(
            "Restarts: the Pods of {restarted_workloads} {}",
            if restarted_workloads == 1 { "workload" } else { "workloads" }
        ))?;
        self.line(format_args!("Errors:   {}", failures.len() + undecodable.len()))
    }
}

/// Such as `a, b, c and 997 more`.
fn names<'a>(all: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = all.len().saturating_sub(MOST_NAMES);
    let first = all.take(MOST_NAMES).collect::<Vec<_>>().join(", ");
    if more == 0 { first } else { format!("{first} and {more} more") }
}
