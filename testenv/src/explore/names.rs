//! Gives an object the same name in every run, though its own may hold the namespace, a digest or a random part. No I/O.

use std::collections::BTreeSet;

use super::target::ObjectId;

const SEPARATORS: [char; 3] = ['-', '.', ':'];

#[derive(Default)]
pub(super) struct Names {
    /// The parts of names that every clean run had.
    stable: BTreeSet<String>,
    /// The names that varied, with `*` for each other part.
    patterns: BTreeSet<String>,
}

impl Names {
    /// Takes each clean run's namespace and objects.
    pub fn learn(runs: &[(&str, Vec<&ObjectId>)]) -> Self {
        let names_in = |(own, objects): &(&str, Vec<&ObjectId>)| -> Vec<String> {
            objects.iter().flat_map(|id| [&id.namespace, &id.name]).map(|name| without(own, name)).collect()
        };
        let runs: Vec<_> = runs.iter().map(names_in).collect();
        let parts = runs.iter().map(|names| {
            names.iter().flat_map(|name| name.split(SEPARATORS)).map(str::to_owned).collect::<BTreeSet<_>>()
        });
        let mut names = Self { stable: parts.reduce(|a, b| &a & &b).unwrap_or_default(), ..Self::default() };
        names.patterns = runs.iter().flatten().map(|name| names.pattern(name)).collect();
        names
    }

    fn pattern(&self, name: &str) -> String {
        let mask = |piece: &str| {
            let part = piece.trim_end_matches(SEPARATORS);
            if self.stable.contains(part) { piece.to_owned() } else { format!("*{}", &piece[part.len()..]) }
        };
        name.split_inclusive(SEPARATORS).map(mask).collect()
    }

    /// `own` is the run's namespace.
    pub fn alias(&self, own: &str, name: &str) -> String {
        let name = without(own, name);
        Some(self.pattern(&name)).filter(|pattern| self.patterns.contains(pattern)).unwrap_or(name)
    }

    /// The alias, after that of the namespace if it is another than the run's.
    pub fn key(&self, own: &str, id: &ObjectId) -> String {
        let name = if id.name.is_empty() { "*".to_owned() } else { self.alias(own, &id.name) };
        if id.namespace.is_empty() || id.namespace == own {
            return name;
        }
        format!("{}/{name}", self.alias(own, &id.namespace))
    }
}

pub(super) fn without(namespace: &str, text: &str) -> String {
    text.replace(namespace, "<namespace>")
}
