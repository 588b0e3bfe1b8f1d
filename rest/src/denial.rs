//! Tells a refusal by RBAC from one by admission or a quota, and words the line that would declare what is missing. No I/O.
//!
//! The server's text is the source, since it may have asked for another verb than ours: an apply that creates needs `create`.

use crate::{ResourceType, Verb};

const VERBS: [Verb; 8] = [
    Verb::Get,
    Verb::List,
    Verb::Watch,
    Verb::Create,
    Verb::Update,
    Verb::Patch,
    Verb::Delete,
    Verb::DeleteCollection,
];

/// What RBAC did not allow.
pub(crate) struct Denial<'a> {
    pub verb: &'a str,
    group: &'a str,
    /// With its subresource, as in `pods/log`.
    resource: &'a str,
    namespace: Option<&'a str>,
}

/// What follows `RESOURCE "NAME" is forbidden: `. A webhook's text starts otherwise, whatever it quotes.
fn cause_of(message: &str) -> Option<&str> {
    let (object, cause) = message.split_once(" is forbidden: ")?;
    object.split_once(' ').is_none_or(|(_, name)| name.starts_with('"')).then_some(cause)
}

fn quoted_after<'a>(text: &'a str, lead: &str) -> Option<(&'a str, &'a str)> {
    text.strip_prefix(lead)?.strip_prefix('"')?.split_once('"')
}

impl<'a> Denial<'a> {
    pub fn parse(message: &'a str) -> Option<Self> {
        let (_user, rest) = cause_of(message)?.strip_prefix("User \"")?.split_once("\" cannot ")?;
        let (verb, rest) = rest.split_once(' ')?;
        let (resource, rest) = quoted_after(rest, "resource ")?;
        let (group, rest) = quoted_after(rest, " in API group ")?;
        let namespace = quoted_after(rest, " in the namespace ").map(|(namespace, _)| namespace);
        Some(Self { verb, group, resource, namespace })
    }

    /// The declaration, for a factory whose permissions hold in `home` by default. `None` stands for everywhere.
    pub fn line(&self, asked: &ResourceType, home: Option<&[String]>) -> String {
        let is_typed = asked.is_typed()
            && asked.api().group == self.group
            && self.resource.split('/').next() == Some(&*asked.api().plural);
        let kind = is_typed.then_some(&*asked.api().kind);
        let place = match (home, self.namespace) {
            (Some(home), Some(namespace)) if !home.iter().any(|known| known == namespace) => {
                format!(".in_namespace({namespace:?})")
            }
            (Some(_), None) if asked.is_namespaced() || !is_typed => ".in_all_namespaces()".to_owned(),
            _ => String::new(),
        };
        line(kind, self.group, self.resource, &[self.verb], &place)
    }
}

fn line(kind: Option<&str>, group: &str, resource: &str, verbs: &[&str], tail: &str) -> String {
    let known = VERBS.iter().filter(|verb| verbs.contains(&verb.as_str()));
    let known = known.map(|verb| format!("Verb::{verb:?}")).collect::<Vec<_>>().join(", ");
    let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let mut permission = match kind {
        Some(kind) => format!("Permission::on::<{kind}>([{known}])"),
        None => format!("Permission::on_resource({group:?}, {plural:?}, [{known}])"),
    };
    for other in verbs.iter().filter(|verb| VERBS.iter().all(|known| known.as_str() != **verb)) {
        permission += &format!(".verb({other:?})");
    }
    if !subresource.is_empty() {
        permission += &format!(".subresource({subresource:?})");
    }
    format!("factory.needs({permission}{tail});")
}

/// The declarations of what a refused role or binding grants, and the caller does not hold.
pub(crate) fn lines_to_hold(message: &str) -> Vec<String> {
    let rules = cause_of(message)
        .filter(|cause| cause.starts_with("user \""))
        .and_then(|cause| cause.split_once("is attempting to grant RBAC permissions not currently held:"));
    let mut lines = Vec::new();
    // Each reads `{APIGroups:[""], Resources:["pods"], Verbs:["get" "list"]}`.
    for rule in rules.into_iter().flat_map(|(_, rules)| rules.lines()) {
        let list = |field: &str| -> Vec<&str> {
            let items = rule.split_once(field).and_then(|(_, rest)| rest.split_once(']'));
            items.into_iter().flat_map(|(items, _)| items.split('"').skip(1).step_by(2)).collect()
        };
        let names: String = list("ResourceNames:[").iter().map(|name| format!(".named({name:?})")).collect();
        for group in list("APIGroups:[") {
            for resource in list("Resources:[") {
                lines.push(line(None, group, resource, &list("Verbs:["), &names));
            }
        }
    }
    lines
}
