//! Gives an object the same alias in every explorer run, although its name may contain the run's namespace, a digest or
//! a random part. The varying parts are learned from the clean runs, and replaced by `*`. No I/O.

use std::collections::BTreeSet;

use super::request::ObjectId;

const SEPARATORS: [char; 3] = ['-', '.', ':'];

#[derive(Default)]
pub(super) struct Names {
    /// The parts of names, between separators, that occurred in every clean run.
    stable: BTreeSet<String>,
    /// The names in the clean runs, with `*` for each part that is not stable.
    patterns: BTreeSet<String>,
}

impl Names {
    /// Takes the names that occurred in each clean run, with the run's namespace [masked](mask_namespace).
    pub fn learn(runs: &[Vec<String>]) -> Self {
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

    /// The pattern of `name` if a clean run had that pattern, or else the name itself. `own` is the run's namespace.
    pub fn alias(&self, own: &str, name: &str) -> String {
        let name = mask_namespace(own, name);
        Some(self.pattern(&name)).filter(|pattern| self.patterns.contains(pattern)).unwrap_or(name)
    }

    /// The object's alias. Outside the run's namespace, the alias of the object's namespace comes first.
    pub fn key(&self, own: &str, id: &ObjectId) -> String {
        let name = if id.name.is_empty() { "*".to_owned() } else { self.alias(own, &id.name) };
        if id.namespace.is_empty() || id.namespace == own {
            return name;
        }
        format!("{}/{name}", self.alias(own, &id.namespace))
    }

    /// The object's resource and key, by which messages name it.
    pub fn label(&self, own: &str, id: &ObjectId) -> String {
        format!("{} {}", id.resource, self.key(own, id))
    }
}

/// Replaces the run's namespace in `text` by a placeholder.
pub(super) fn mask_namespace(namespace: &str, text: &str) -> String {
    text.replace(namespace, "<namespace>")
}
