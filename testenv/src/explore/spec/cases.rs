//! Walks a CRD's schema, gives each field its cases, and deals them out to the chains in a seeded order. A *case* is a few
//! changes of one field that belong together, such as setting it and then removing it. No I/O.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    change::{Action, Field},
    values::{DEEPEST, LONGEST, Schema},
};
use crate::{explore::fields::covers, pods::MISSING_IMAGE};

/// Each unit of a number with such a name is likely to be a Pod, so its upper bound is tried only if that is small.
const POD_COUNTS: [&str; 9] =
    ["replica", "instances", "members", "nodes", "shards", "workers", "pods", "parallel", "completions"];
const MOST_PODS: i64 = 20;
const MOST_ITEMS: i64 = 300;
/// Many changes are refused or have nothing to do, so each chain is dealt this many times what it needs.
const SPARE: usize = 8;

/// What the user has said about some fields.
#[derive(Default)]
pub(super) struct FieldRules {
    pub left_alone: Vec<String>,
    pub values: Vec<(String, Vec<Value>)>,
}

/// The fields under `spec`, without those that the user wants left alone. Fails if a rule names no field.
pub(super) fn fields_of<'s>(spec: &'s Value, rules: &FieldRules) -> Result<Vec<Field<'s>>, String> {
    let schemas = vec![Schema { name: "spec", json: spec }];
    let mut fields = vec![Field { path: "spec".to_owned(), schemas, is_optional: false }];
    let mut next = 0;
    while let Some(parent) = fields.get(next).cloned() {
        next += 1;
        let Some(schema) = parent.schemas.last().filter(|_| parent.schemas.len() < DEEPEST) else { continue };
        let mut add = |path: String, inner, is_optional| {
            fields.push(Field { path, schemas: [&parent.schemas[..], &[inner]].concat(), is_optional });
        };
        match schema.item() {
            Some(item) => {
                add(parent.path.clone() + if schema.kind() == "array" { "[*]" } else { ".*" }, item, false)
            }
            None => schema
                .properties()
                .for_each(|it| add(format!("{}.{}", parent.path, it.name), it, !schema.requires(it.name))),
        }
    }
    let mut named = rules.left_alone.iter().chain(rules.values.iter().map(|(path, _)| path));
    if let Some(unknown) = named.find(|path| !fields.iter().any(|field| field.path == **path)) {
        return Err(format!(
            "the schema has no field `{unknown}`; write `spec.ports[*].name` for a list, and `spec.labels.*` for a map"
        ));
    }
    let is_within =
        |outer: &String, field: &Field<'_>| field.path.starts_with(outer) && covers(outer, &field.path);
    fields.retain(|field| {
        !rules.left_alone.iter().any(|path| is_within(path, field))
            && !rules.values.iter().any(|(path, _)| field.path != *path && is_within(path, field))
    });
    Ok(fields)
}

/// Deals at least `changes` actions to each chain. Each field's first case comes early, and so do the fields near the top.
pub(super) fn deal<'f, 's>(
    fields: &'f [Field<'s>],
    rules: &FieldRules,
    runs_pods: bool,
    (chains, changes): (usize, usize),
    random: &mut Rng,
) -> Vec<Vec<(&'f Field<'s>, Action)>> {
    let mut hands = vec![Vec::new(); chains];
    let cases: Vec<_> =
        fields.iter().map(|field| (field, cases_of(field, rules, runs_pods, random))).collect();
    let mut order: Vec<_> = cases
        .iter()
        .flat_map(|(field, cases)| cases.iter().enumerate().map(move |case| (*field, case)))
        .collect();
    while !order.is_empty() {
        // Otherwise a small schema gives each chain the same field again and again.
        random.shuffle(&mut hands);
        order.sort_by_cached_key(|(field, (rank, _))| {
            (rank + field.schemas.len()) * 100 + random.usize(..150)
        });
        for (field, (_, case)) in &order {
            let Some(hand) =
                hands.iter_mut().filter(|hand| hand.len() < changes * SPARE).min_by_key(|hand| hand.len())
            else {
                return hands;
            };
            hand.extend(case.iter().map(|action| (*field, action.clone())));
        }
    }
    hands
}

/// The most telling case comes first.
fn cases_of(field: &Field<'_>, rules: &FieldRules, runs_pods: bool, random: &mut Rng) -> Vec<Vec<Action>> {
    use Action::{Count, Grow, Remove, RemoveFirst, RemoveLast, Set};
    let Some(&schema) = field.schemas.last() else { return Vec::new() };
    let given = rules.values.iter().rfind(|(path, _)| *path == field.path).map(|(_, values)| values.clone());
    let mut choices = given.clone().unwrap_or_else(|| schema.choices());
    random.shuffle(&mut choices);
    let mut cases: Vec<Vec<Action>> = match schema.kind() {
        _ if given.is_some() || !choices.is_empty() => {
            choices.chunks(5).map(|some| some.iter().cloned().map(Set).collect()).collect()
        }
        "boolean" => {
            vec![vec![Set(json!(true)), Set(json!(false))], vec![Set(json!(false)), Set(json!(true))]]
        }
        "integer" | "number" => vec![
            vec![Count(2), Count(-1)],
            bounds_of(schema).into_iter().map(|bound| Set(json!(bound))).collect(),
        ],
        "string" | "int-or-string" => {
            let longest =
                schema.json["maxLength"].as_u64().map(|length| "x".repeat((length as usize).min(LONGEST)));
            let edges =
                [Some(String::new()), longest].into_iter().flatten().filter(|text| schema.pattern()(text));
            let is_image = runs_pods && schema.name.to_lowercase().ends_with("image");
            let missing = is_image.then(|| MISSING_IMAGE.to_owned());
            let set = |texts: Vec<String>| texts.into_iter().map(|text| Set(text.into())).collect();
            vec![set(schema.texts().into_iter().take(2).chain(missing).collect()), set(edges.collect())]
        }
        kind if schema.item().is_some() => {
            let empty = if kind == "array" { json!([]) } else { json!({}) };
            vec![vec![Grow, Grow, RemoveFirst], vec![Grow, RemoveLast, Set(empty)]]
        }
        _ if field.is_optional => vec![vec![Set(schema.sample(0))]],
        _ => Vec::new(),
    };
    if field.is_optional {
        match cases.first_mut() {
            Some(first) => first.push(Remove),
            None => cases.push(vec![Remove]),
        }
    }
    cases.retain(|case| !case.is_empty());
    cases
}

/// The bounds of a number, and then an ordinary value again. Without a lower bound, zero and a negative number stand in.
fn bounds_of(schema: Schema<'_>) -> Vec<i64> {
    let (lowest, highest) = schema.bounds();
    let most = match (schema.is_named(&POD_COUNTS), schema.is_named(&["count", "size"])) {
        (true, _) => MOST_PODS,
        (_, true) => MOST_ITEMS,
        _ => i64::from(u16::MAX),
    };
    let low = lowest.map_or(vec![0, -1], |lowest| vec![lowest]);
    low.into_iter()
        .chain(highest.filter(|highest| *highest <= most))
        .chain([schema.number(None, 0)])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schema() -> Value {
        let port = json!({"type": "object", "required": ["port"], "properties": {
            "port": {"type": "integer", "minimum": 1, "maximum": 65535},
            "protocol": {"type": "string", "enum": ["TCP", "UDP", null]},
        }});
        json!({"type": "object", "required": ["replicas"], "properties": {
            "replicas": {"type": "integer", "minimum": 0, "maximum": 1000},
            "disk": {"type": "string", "pattern": "^\\d+Gi$"},
            "ports": {"type": "array", "items": port},
            "labels": {"type": "object", "additionalProperties": {"type": "string", "maxLength": 3}},
        }})
    }

    /// What each dealt action would do to `object`.
    fn changes(rules: &FieldRules, seed: u64, object: &Value) -> Vec<String> {
        let schema = schema();
        let fields = fields_of(&schema, rules).unwrap();
        let hands = deal(&fields, rules, false, (2, 10), &mut Rng::with_seed(seed));
        hands
            .iter()
            .flatten()
            .filter_map(|(field, action)| Some(field.change(action, object)?.to_string()))
            .collect()
    }

    #[test]
    fn the_cases_follow_the_schema_and_the_seed() {
        let object = json!({"spec": {"replicas": 1, "labels": {"a/b": "c"}}});
        let all = changes(&FieldRules::default(), 1, &object);
        for expected in [
            "set spec.replicas to 3",
            "set spec.replicas to 0",
            r#"set spec.disk to "2Gi""#,
            r#"set spec.ports to [{"port":65535}]"#,
            r#"set spec.ports to [{"port":8080,"protocol":"UDP"}]"#,
            r#"set spec.labels.a/b to "xxx""#,
            r#"set spec.labels.alpha to "bet""#,
            "remove spec.labels.a/b",
            "remove spec.labels",
        ] {
            assert!(all.iter().any(|change| change == expected), "no `{expected}` in {all:#?}");
        }
        assert!(!all.iter().any(|change| change.contains("1000")
            || change == "remove spec.replicas"
            || change.contains("null")));
        assert_eq!(all, changes(&FieldRules::default(), 1, &object));
        assert_ne!(all, changes(&FieldRules::default(), 2, &object));
    }

    #[test]
    fn a_user_can_leave_a_field_alone_or_give_its_values() {
        let left_alone = ["spec.ports", "spec.labels", "spec.disk"].map(String::from).into();
        let rules = FieldRules { left_alone, values: vec![("spec.replicas".into(), vec![json!(7)])] };
        let mut all = changes(&rules, 1, &json!({"spec": {"replicas": 1}}));
        all.dedup();
        assert_eq!(all, ["set spec.replicas to 7"]);

        let rules = FieldRules { left_alone: vec!["spec.port".into()], ..FieldRules::default() };
        assert!(fields_of(&schema(), &rules).err().unwrap().contains("no field `spec.port`"));
    }
}
