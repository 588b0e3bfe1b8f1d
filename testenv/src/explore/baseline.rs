//! Learns what the clean (fault-free) runs agree on after one step, and describes how another run differs. No I/O.
//!
//! A field that differs between the clean runs is called varying. In another run it must still be present, refer to the
//! same objects, and equal the other varying fields that it always equalled, as the copy of a random password does.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    difference::{Difference, DifferenceKind, Wording},
    state::{Counts, Field, FieldIds, Fields, ObjectInfo, State},
};

const LONGEST_VALUE: usize = 60;
/// Shorter values may be equal by chance.
const SHORTEST_COPY: usize = 6;

/// The expected state after one step. Objects are keyed by their label, as in [`State::objects`].
#[derive(Default)]
pub(super) struct Baseline {
    objects: BTreeMap<String, Vec<ExpectedObject>>,
    /// Groups of varying fields that had the same value in each clean run. A field is its object's label and its path.
    copies: Vec<Vec<(String, String)>>,
    /// The highest counts of any clean run.
    counts: Counts,
    info: BTreeMap<String, ObjectInfo>,
    /// The problems that an object has now, and did not have after some earlier step.
    pub new_problems: BTreeSet<(String, String)>,
}

#[derive(Default)]
struct ExpectedObject {
    fields: BTreeMap<String, ExpectedField>,
    /// Path prefixes under which the clean runs have different sets of fields, so that extra fields are allowed.
    open: BTreeSet<String>,
}

enum ExpectedField {
    Exactly(Field),
    /// Holds the objects that the value refers to, if those are the same in every clean run.
    Varying(Option<Vec<String>>),
}

impl Baseline {
    /// Fails with the differences if the runs do not have the same objects. `earlier` are the states after earlier steps.
    pub fn learn(runs: &[State], earlier: &[State]) -> Result<Self, Vec<String>> {
        let mut baseline = Self::default();
        if let Some(first) = runs.first() {
            baseline.info = first.info.clone();
            let is_new = |problem: &&(String, String)| {
                let had_object =
                    |state: &&State| problem.0.is_empty() || state.objects.contains_key(&problem.0);
                earlier.iter().filter(had_object).any(|state| !state.problems.contains(problem))
            };
            baseline.new_problems = first.problems.iter().filter(is_new).cloned().collect();
        }
        let mut values = BTreeMap::<Vec<&str>, Vec<(String, String)>>::new();
        for label in runs.iter().flat_map(|run| run.objects.keys()).collect::<BTreeSet<_>>() {
            let groups: Vec<_> =
                runs.iter().map(|run| run.objects.get(label).map_or(&[][..], Vec::as_slice)).collect();
            let sizes: Vec<_> = groups.iter().map(|group| group.len()).collect();
            if sizes.iter().any(|size| *size != sizes[0]) {
                return Err(vec![format!("{label}: the clean runs have {sizes:?} of them")]);
            }
            let paired: Vec<_> = groups.iter().map(|group| pair(groups[0], group, distance)).collect();
            for index in 0..sizes[0] {
                let versions: Vec<&Fields> = paired.iter().map(|group| group[index]).collect();
                let expected = ExpectedObject::learn(&versions);
                let varying =
                    expected.fields.iter().filter(|(_, want)| matches!(want, ExpectedField::Varying(_)));
                for (path, _) in varying.filter(|_| sizes[0] == 1) {
                    let texts =
                        versions.iter().filter_map(|fields| fields.get(path)).map(|field| &*field.text);
                    values.entry(texts.collect()).or_default().push((label.clone(), path.clone()));
                }
                baseline.objects.entry(label.clone()).or_default().push(expected);
            }
        }
        values
            .retain(|texts, places| places.len() > 1 && texts.iter().all(|text| text.len() >= SHORTEST_COPY));
        baseline.copies = values.into_values().collect();
        for (key, count) in runs.iter().flat_map(|run| &run.counts) {
            let most = baseline.counts.entry(key.clone()).or_default();
            *most = (*most).max(*count);
        }
        Ok(baseline)
    }

    fn difference(&self, state: &State, label: &str, kind: DifferenceKind, text: String) -> Difference {
        let is_clean = self.objects.contains_key(label) || !state.info.contains_key(label);
        let object = if is_clean { &self.info } else { &state.info }.get(label).cloned().unwrap_or_default();
        Difference { label: label.to_owned(), object, kind, text }
    }

    pub fn differences(&self, state: &State, wording: Wording) -> Vec<Difference> {
        let mut all = Vec::new();
        let mut add = |label: &str, kind, text| all.push(self.difference(state, label, kind, text));
        for label in self.objects.keys().chain(state.objects.keys()).collect::<BTreeSet<_>>() {
            let expected = self.objects.get(label).map_or(&[][..], Vec::as_slice);
            let found = state.objects.get(label).map_or(&[][..], Vec::as_slice);
            match (expected.len(), found.len()) {
                (clean, here) if clean == here => {
                    let paired =
                        pair(expected, found, |expected, found| expected.differences(found, wording).len());
                    for (expected, found) in expected.iter().zip(paired) {
                        expected
                            .differences(found, wording)
                            .into_iter()
                            .for_each(|text| add(label, DifferenceKind::Field, text));
                    }
                }
                (1, 0) => add(label, DifferenceKind::Missing, wording.missing.to_owned()),
                (0, 1) => add(label, DifferenceKind::Extra, wording.extra.to_owned()),
                (clean, here) => {
                    let kind = if here < clean { DifferenceKind::Missing } else { DifferenceKind::Extra };
                    add(
                        label,
                        kind,
                        format!("there are {here}{}, and {clean} {}", wording.here, wording.clean),
                    );
                }
            }
        }
        for places in &self.copies {
            let mut found = places.iter().filter_map(|(label, path)| match &state.objects.get(label)?[..] {
                [only] => Some((label, path, &only.get(path)?.text)),
                _ => None,
            });
            let Some((first, first_path, value)) = found.next() else { continue };
            for (label, path, _) in found.filter(|(.., other)| *other != value) {
                let Wording { here, clean, .. } = wording;
                add(
                    label,
                    DifferenceKind::Regenerated,
                    format!("{path} differs from {first_path} of {first}{here}, which it equals {clean}"),
                );
            }
        }
        all
    }

    /// The objects that were created or deleted more often than in any clean run.
    pub fn excesses(&self, state: &State) -> Vec<Difference> {
        let times = |count: usize| if count == 1 { "once".to_owned() } else { format!("{count} times") };
        let excess = |(key @ (verb, label), &count): (&(&'static str, String), &usize)| {
            let most = self.counts.get(key).copied().unwrap_or_default();
            let text = || format!("{verb} {}, and {} in the clean run", times(count), times(most));
            (count > most).then(|| self.difference(state, label, DifferenceKind::Extra, text()))
        };
        state.counts.iter().filter_map(excess).collect()
    }

    /// The varying fields that have changed in this run, but for those that change in a clean run too.
    pub fn regenerated(&self, state: &State, changing: &FieldIds) -> Vec<Difference> {
        let is_varying = |(label, path): &&(String, String)| {
            self.fields_of(label)
                .any(|(known, field)| known == path && matches!(field, ExpectedField::Varying(_)))
        };
        let describe = |(label, path): &(String, String)| {
            self.difference(
                state,
                label,
                DifferenceKind::Regenerated,
                format!("{path} has been given a new value"),
            )
        };
        state.changed.difference(changing).filter(is_varying).map(describe).collect()
    }

    /// Whether the field is compared, and has the same value in each clean run.
    pub fn is_constant(&self, label: &str, path: &str) -> bool {
        self.fields_of(label)
            .any(|(known, field)| known == path && matches!(field, ExpectedField::Exactly(_)))
    }

    /// Whether a ConfigMap or a Secret holds a value that differs between the clean runs.
    pub fn has_varying_data(&self, label: &str) -> bool {
        self.fields_of(label)
            .any(|(path, field)| path.starts_with("data.") && matches!(field, ExpectedField::Varying(_)))
    }

    fn fields_of(&self, label: &str) -> impl Iterator<Item = (&String, &ExpectedField)> {
        self.objects.get(label).into_iter().flatten().flat_map(|object| &object.fields)
    }
}

impl ExpectedObject {
    fn learn(versions: &[&Fields]) -> Self {
        let mut expected = Self::default();
        for path in versions.iter().flat_map(|fields| fields.keys()).collect::<BTreeSet<_>>() {
            let found: Vec<_> = versions.iter().filter_map(|fields| fields.get(path)).collect();
            if found.len() < versions.len() {
                expected
                    .open
                    .insert(path[..path.rfind(['.', '[']).map_or(path.len(), |at| at + 1)].to_owned());
                continue;
            }
            let named = references(found[0]);
            let want = match found.iter().all(|field| field.text == found[0].text) {
                true => ExpectedField::Exactly(found[0].clone()),
                false => ExpectedField::Varying(
                    found.iter().all(|field| references(field) == named).then_some(named),
                ),
            };
            expected.fields.insert(path.clone(), want);
        }
        expected
    }

    fn differences(&self, found: &Fields, wording: Wording) -> Vec<String> {
        let Wording { here: this_side, clean: other_side, .. } = wording;
        let mut lines = Vec::new();
        for (path, want) in &self.fields {
            lines.extend(match (want, found.get(path)) {
                (ExpectedField::Exactly(clean), Some(here)) if clean.text == here.text => None,
                (ExpectedField::Exactly(clean), Some(here)) if clean.is_secret || here.is_secret => {
                    Some(format!("{path} differs (the values are hidden)"))
                }
                (ExpectedField::Exactly(clean), here) => {
                    let skipped = here.map_or(0, |here| common_start(clean, here));
                    let here = here.map_or_else(|| "missing".to_owned(), |here| shown(here, skipped));
                    Some(format!("{path} is {here}{this_side}, and {} {other_side}", shown(clean, skipped)))
                }
                (ExpectedField::Varying(_), None) => {
                    Some(format!("{path} is missing{this_side}, and set {other_side}"))
                }
                (ExpectedField::Varying(Some(named)), Some(here)) if references(here) != *named => {
                    Some(format!(
                        "{path} refers to {:?}{this_side}, and to {named:?} {other_side}",
                        references(here)
                    ))
                }
                (ExpectedField::Varying(_), Some(_)) => None,
            });
        }
        for (path, here) in found.iter().filter(|(path, _)| !self.fields.contains_key(*path)) {
            if !self.open.iter().any(|open| path.starts_with(open)) {
                lines.push(format!("{path} is {}{this_side}, and missing {other_side}", shown(here, 0)));
            }
        }
        lines
    }
}

fn references(field: &Field) -> Vec<String> {
    field.text.split('«').skip(1).filter_map(|rest| Some(rest.split_once('»')?.0.to_owned())).collect()
}

/// How many leading characters to leave out of two long values, so that the place where they differ is shown.
fn common_start(a: &Field, b: &Field) -> usize {
    let common = a.text.chars().zip(b.text.chars()).take_while(|(a, b)| a == b).count();
    if common < LONGEST_VALUE * 2 / 3 { 0 } else { common - LONGEST_VALUE / 3 }
}

fn shown(field: &Field, skipped: usize) -> String {
    if field.is_secret {
        return "set".to_owned();
    }
    let mut letters = field.text.chars().skip(skipped);
    let part: String = letters.by_ref().take(LONGEST_VALUE).collect();
    let dots = |is_cut: bool| if is_cut { "…" } else { "" };
    format!("{}{part:?}{}", dots(skipped > 0), dots(letters.next().is_some()))
}

fn distance(a: &Fields, b: &Fields) -> usize {
    let missing =
        |a: &Fields, b: &Fields| a.iter().filter(|(path, field)| b.get(*path) != Some(field)).count();
    missing(a, b) + missing(b, a)
}

/// Orders `found` to line up with `wanted`, which has the same length. The most similar pairs are matched first.
fn pair<'f, W>(wanted: &[W], found: &'f [Fields], cost: impl Fn(&W, &Fields) -> usize) -> Vec<&'f Fields> {
    let mut candidates: Vec<_> =
        (0..wanted.len()).flat_map(|a| (0..found.len()).map(move |b| (a, b))).collect();
    candidates.sort_by_cached_key(|(a, b)| cost(&wanted[*a], &found[*b]));
    let mut pairs = BTreeMap::new();
    let mut taken = BTreeSet::new();
    for (a, b) in candidates {
        if !pairs.contains_key(&a) && taken.insert(b) {
            pairs.insert(a, &found[b]);
        }
    }
    pairs.into_values().collect()
}
