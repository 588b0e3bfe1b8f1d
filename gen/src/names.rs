//! Gives Rust names to kinds, types, fields and enum values. Every name is ASCII, and collides with no other.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use heck::{ToSnakeCase, ToUpperCamelCase};

use crate::model::{Declaration, FieldPath, Model, Shape, Step};

const KEYWORDS: &str = "abstract as async await become box break const continue crate do dyn else enum extern false final fn \
    for gen if impl in let loop macro match mod move mut override priv pub ref return self static struct super trait true \
    try type typeof unsafe unsized use virtual where while yield";

/// Names from Rust's prelude, from the generated file's imports, and from `api_group!`.
const RESERVED: &str = "AsMut AsRef BTreeMap Box ByteString Clone Copy D DateTime Debug Default Deserialize Drop Eq Err F Fn \
    FnMut FnOnce From Fut Future GroupControllers IntOrString Interface Into Iterator MockInterface New None Ok Option \
    Ord PartialEq Quantity Result S Self Send Serialize Sized Some Spec String Sync ToString Value Vec Wanted WithTypeMeta";

/// `api_group!` adds these to the name of each kind.
const KIND_SUFFIXES: [&str; 8] =
    ["", "Cache", "Client", "Controller", "GeneratingHandler", "Handler", "Indexer", "StatusHandler"];

/// The names of a model's types, in the model's order.
pub(crate) struct TypeNames {
    pub kinds: Vec<String>,
    pub declarations: Vec<String>,
}

impl TypeNames {
    pub fn of(model: &Model<'_>) -> Self {
        let mut taken: HashSet<_> =
            RESERVED.split_whitespace().chain(KEYWORDS.split_whitespace()).map(String::from).collect();
        let kinds: Vec<_> = model.group.kinds.iter().map(|kind| kind_name(&kind.name, &mut taken)).collect();
        let choices: Vec<_> =
            model.declarations.iter().map(|declared| name_choices(declared, &kinds)).collect();
        Self { declarations: choose_names(&model.declarations, &choices, &mut taken), kinds }
    }
}

/// The kind's own name, unless that is taken, as `KeycloakClient` is by the client of the kind `Keycloak`.
fn kind_name(kind: &str, taken: &mut HashSet<String>) -> String {
    let is_camel = kind.starts_with(|c: char| c.is_ascii_uppercase()) && !kind.contains('-');
    let mut name = if is_camel { kind.to_owned() } else { camel_case(kind) };
    loop {
        let items = KIND_SUFFIXES.iter().flat_map(|end| [format!("{name}{end}"), format!("Mock{name}{end}")]);
        let items: Vec<_> = items.chain([snake_case(&name)]).collect();
        if !items.iter().any(|item| taken.contains(item)) {
            taken.extend(items);
            return name;
        }
        name += "Resource";
    }
}

/// Each type gets its shortest name that no type with as many uses wants. So a name does not depend on the order of the
/// input.
fn choose_names(
    declarations: &[Declaration],
    choices: &[Vec<String>],
    taken: &mut HashSet<String>,
) -> Vec<String> {
    let mut names = vec![None; choices.len()];
    for round in 0..choices.iter().map(Vec::len).max().unwrap_or(0) {
        let mut wanted = HashMap::<&String, Vec<usize>>::new();
        for (index, choices) in choices.iter().enumerate().filter(|(index, _)| names[*index].is_none()) {
            choices.get(round).into_iter().for_each(|name| wanted.entry(name).or_default().push(index));
        }
        for (name, mut by) in wanted {
            let uses = |index: &usize| declarations[*index].uses.len();
            by.sort_by_key(|index| Reverse(uses(index)));
            if by.get(1).is_none_or(|rival| uses(rival) < uses(&by[0])) && taken.insert(name.clone()) {
                names[by[0]] = Some(name.clone());
            }
        }
    }
    let numbered =
        |choices: &[String], taken: &mut _| unique(choices.last().map_or("Type", String::as_str), "", taken);
    names
        .into_iter()
        .zip(choices)
        .map(|(name, choices)| name.unwrap_or_else(|| numbered(choices, taken)))
        .collect()
}

/// The names that would suit a type, the shortest first: `Ca`, `TlsCa`, `GatewayCa`, `GatewayTlsCa`, and so on.
fn name_choices(declaration: &Declaration, kinds: &[String]) -> Vec<String> {
    // A type with several uses is named for the field that has it most often, and then for the shallowest.
    let mut counts = HashMap::<_, usize>::new();
    declaration.uses.iter().for_each(|path| *counts.entry(path.steps.last()).or_default() += 1);
    let best =
        declaration.uses.iter().min_by_key(|path| (Reverse(counts[&path.steps.last()]), path.steps.len()));
    let Some(FieldPath { kind, steps }) = best else { return Vec::new() };
    let (kind, fields) = (&kinds[*kind], steps.iter().map(step_name).collect::<Vec<_>>());
    let fields = match &*fields {
        [only] => return vec![format!("{kind}{only}")],
        [first, inside @ ..] if first == "Spec" => inside,
        all => all,
    };
    let mut choices = Vec::new();
    if let Shape::Struct(declared) = &declaration.shape {
        choices.extend(
            declared.replacement.iter().filter_map(|known| Some(known.path.rsplit_once("::")?.1.to_owned())),
        );
    }
    let endings: Vec<_> = (0..fields.len()).rev().map(|start| fields[start..].concat()).collect();
    for pair in endings.chunks(2) {
        choices.extend(pair.iter().map(|ending| starting_with_letter(ending.clone(), "N")));
        choices.extend(pair.iter().map(|ending| format!("{kind}{ending}")));
    }
    choices
}

fn step_name(step: &Step) -> String {
    let name = camel_case(&step.key);
    if step.is_item { singular(&name) } else { name }
}

fn singular(name: &str) -> String {
    const ENDINGS: [(&str, &str); 13] = [
        ("ies", "y"),
        ("sses", "ss"),
        ("uses", "us"),
        ("iases", "ias"),
        ("ches", "ch"),
        ("xes", "x"),
        ("ss", "ss"),
        ("us", "us"),
        ("is", "is"),
        ("as", "as"),
        ("Tls", "Tls"),
        ("Dns", "Dns"),
        ("s", ""),
    ];
    let changed =
        ENDINGS.iter().find_map(|(plural, one)| Some(format!("{}{one}", name.strip_suffix(plural)?)));
    changed.unwrap_or_else(|| name.to_owned())
}

/// The name of each field of one struct. `reserved` are the names of its other fields.
pub(crate) fn field_names<'a>(keys: &[&str], reserved: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken = reserved.map(String::from).collect();
    let name_of = |key: &&str| match starting_with_letter(snake_case(key), "n") {
        keyword if KEYWORDS.split_whitespace().any(|word| word == keyword) => keyword + "_",
        name => name,
    };
    let mut names: Vec<_> = keys.iter().map(name_of).collect();
    // Of `status` and `Status`, the one with the usual spelling keeps the plain name. `api_group!` relies on that.
    let mut order: Vec<_> = (0..keys.len()).collect();
    order.sort_by_key(|index| serde_camel_case(&names[*index]) != keys[*index]);
    for index in order {
        names[index] = unique(&names[index], if names[index].ends_with('_') { "" } else { "_" }, &mut taken);
    }
    names
}

/// The key that serde's `rename_all = "camelCase"` gives a field.
pub(crate) fn serde_camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words
        .filter_map(|word| word.split_at_checked(1))
        .fold(first, |key, (initial, rest)| key + &initial.to_uppercase() + rest)
}

/// The name of each value of one enum. The names do not depend on the order of the values, so that a program does not
/// come to write another value when the CRD reorders them.
pub(crate) fn variant_names(values: &[String]) -> Vec<String> {
    let mut taken = ["Self", "Unrecognized"].map(String::from).into();
    let name_of = |value: &String| match camel_case(value) {
        _ if value.is_empty() => "Empty".to_owned(),
        name if name.is_empty() => value.chars().map(symbol_name).collect(),
        name if value.starts_with('-') => format!("Minus{name}"),
        name => starting_with_letter(name, "V"),
    };
    let mut counts = HashMap::<_, usize>::new();
    values.iter().for_each(|value| *counts.entry(value.to_lowercase()).or_default() += 1);
    // Some CRDs allow both `http` and `HTTP`.
    let case_of = |value: &String| match counts[&value.to_lowercase()] {
        2.. if *value == value.to_lowercase() => "Lowercase",
        2.. if *value == value.to_uppercase() => "Uppercase",
        _ => "",
    };
    let mut names: Vec<_> = values.iter().map(|value| name_of(value) + case_of(value)).collect();
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by_key(|index| (names[*index] != values[*index], values[*index].len(), &values[*index]));
    for index in order {
        let separator = if names[index].ends_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
        names[index] = unique(&names[index], separator, &mut taken);
    }
    names
}

fn symbol_name(symbol: char) -> &'static str {
    match symbol {
        '=' => "Equal",
        '!' => "Not",
        '~' => "Match",
        '<' => "Less",
        '>' => "Greater",
        '*' => "Star",
        '+' => "Plus",
        '-' => "Minus",
        _ => "Symbol",
    }
}

/// `name`, or if that is taken, `name` with the first free number.
fn unique(name: &str, separator: &str, taken: &mut HashSet<String>) -> String {
    let mut choice = name.to_owned();
    let mut number = 1;
    while !taken.insert(choice.clone()) {
        number += 1;
        choice = format!("{name}{separator}{number}");
    }
    choice
}

fn starting_with_letter(name: String, prefix: &str) -> String {
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) { name } else { format!("{prefix}{name}") }
}

pub(crate) fn snake_case(text: &str) -> String {
    plain_words(text).to_snake_case()
}

fn camel_case(text: &str) -> String {
    plain_words(text).to_upper_camel_case()
}

/// Drops what is not ASCII, and respells the acronyms that would otherwise be split, as in `clusterIPs`.
fn plain_words(text: &str) -> String {
    let respelt = [
        ("IPs", "Ips"),
        ("IPv", "Ipv"),
        ("IDs", "Ids"),
        ("CIDRs", "Cidrs"),
        ("URLs", "Urls"),
        ("URIs", "Uris"),
    ];
    let text = text.replace(|c: char| !c.is_ascii(), " ");
    respelt.iter().fold(text, |text, (acronym, word)| text.replace(acronym, &format!(" {word}")))
}
