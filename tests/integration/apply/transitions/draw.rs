//! Random choices that are named, so that a second manifest can repeat most choices of the first.

use fastrand::Rng;
use serde_json::{Map, Value};

/// The source of the choices for one part of a manifest.
///
/// A choice depends on the seed and on the names that lead to it, and on no other choice. So asking for the
/// same name twice gives the same answer, which is how one field is made to agree with another.
#[derive(Clone, Copy)]
pub struct Draw {
    part: u64,
    /// The chance that an optional field is there.
    density: f64,
    /// The chance that a choice is made anew. It is zero for the first manifest.
    change: f64,
    keeps_template: bool,
}

impl Draw {
    pub fn new(seed: u64, density: f64) -> Self {
        Self { part: seed, density, change: 0.0, keeps_template: false }
    }

    pub fn mutated(self, change: f64, keeps_template: bool) -> Self {
        Self { change, keeps_template, ..self }
    }

    pub fn at(self, name: &str) -> Self {
        let part = name.bytes().fold(self.part, |part, byte| Rng::with_seed(part ^ u64::from(byte)).u64(..));
        Self { part, ..self }
    }

    /// Where every choice that shows in the pod template must be made.
    pub fn template(self) -> Self {
        Self { change: if self.keeps_template { 0.0 } else { self.change }, ..self.at("template") }
    }

    fn rng(self, name: &str) -> Rng {
        let mut rng = Rng::with_seed(self.at(name).part);
        let first = rng.fork();
        if rng.f64() < self.change { rng } else { first }
    }

    pub fn chance(self, name: &str, chance: f64) -> bool {
        self.rng(name).f64() < chance
    }

    pub fn has(self, name: &str) -> bool {
        self.chance(name, self.density)
    }

    /// One item of the array `options`.
    pub fn pick(self, name: &str, options: Value) -> Value {
        self.at(name).rng("value").choice(options.as_array().unwrap()).unwrap().clone()
    }

    /// One item of `options`, or null.
    pub fn maybe(self, name: &str, options: Value) -> Value {
        only_if(self.has(name), self.pick(name, options))
    }

    /// What `part` draws, or null.
    pub fn optional(self, name: &str, part: impl FnOnce(Self) -> Value) -> Value {
        only_if(self.has(name), part(self.at(name)))
    }

    /// An object of optional fields. `options` has an array of values for each.
    pub fn fields(self, options: Value) -> Value {
        let options = options.as_object().unwrap().iter();
        options.map(|(name, values)| (name.clone(), self.maybe(name, values.clone()))).collect()
    }

    /// An object with exactly one of the fields of `members`.
    pub fn one_of(self, members: Value) -> Value {
        let (name, value) = self.rng("member").choice(members.as_object().unwrap()).unwrap();
        Value::Object(Map::from_iter([(name.clone(), value.clone())]))
    }

    /// An item for some of `names`, or null if for none.
    pub fn list(self, name: &str, names: &[&str], item: impl Fn(Self, &str) -> Value) -> Value {
        let list = self.at(name);
        let items = names.iter().filter(|name| list.has(name)).map(|name| item(list.at(name), name));
        list.ordered(items.collect())
    }

    /// Those of `items` that are not null, now and then in reverse. Null if there are none.
    pub fn ordered(self, mut items: Vec<Value>) -> Value {
        items.retain(|item| !item.is_null());
        if self.chance("reversed", 0.2) {
            items.reverse();
        }
        only_if(!items.is_empty(), items.into())
    }
}

pub fn only_if(condition: bool, value: Value) -> Value {
    if condition { value } else { Value::Null }
}

/// The fields of all `parts`. A part may be null.
pub fn join<const N: usize>(parts: [Value; N]) -> Value {
    let fields = parts.into_iter().flat_map(|part| part.as_object().cloned().unwrap_or_default());
    fields.filter(|(_, value)| !value.is_null()).collect()
}

/// Generators write null for a field that is left out.
pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        scalar => scalar,
    }
}
