//! Words the advice that follows an RBAC denial in an error: the `factory.needs(..)` line that declares the missing
//! permission.
//!
//! The verb comes from the server's message, since it can differ from the request's: an apply that creates needs `create`.

use super::message::{RbacDenial, escalated_rules};
use crate::resource::{ResourceType, Verb, is_typed};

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

/// The short advice, for a caller that declares no permissions.
pub(crate) fn grant(message: &str) -> Option<String> {
    RbacDenial::parse(message).map(|denial| format!("grant \"{}\"", denial.verb))
}

/// The advice for a request about `asked`. A declared permission holds in the namespaces `home` by default, or with
/// `None` in all.
pub(crate) fn declare(message: &str, asked: &ResourceType, home: Option<&[String]>) -> Option<String> {
    let Some(RbacDenial { verb, group, resource, namespace }) = RbacDenial::parse(message) else {
        return declare_escalated(message);
    };
    let api = asked.api();
    let has_type = is_typed(asked) && api.group == group && resource.split('/').next() == Some(&*api.plural);
    let scope = match (home, namespace) {
        (Some(home), Some(namespace)) if !home.iter().any(|known| known == namespace) => {
            format!(".in_namespace({namespace:?})")
        }
        (Some(_), None) if asked.is_namespaced() || !has_type => ".in_all_namespaces()".to_owned(),
        _ => String::new(),
    };
    let line = line(has_type.then_some(&*api.kind), group, resource, &[verb], &scope);
    Some(format!("declare it with `{line}` and apply the manifests again, or grant \"{verb}\""))
}

/// The advice for a role or binding that grants more than the caller holds.
fn declare_escalated(message: &str) -> Option<String> {
    let mut lines = Vec::new();
    for rule in escalated_rules(message) {
        let names: String = rule.names.iter().map(|name| format!(".named({name:?})")).collect();
        for group in &rule.groups {
            lines.extend(
                rule.resources.iter().map(|resource| line(None, group, resource, &rule.verbs, &names)),
            );
        }
    }
    let advice =
        format!("to hold what it grants, declare `{}` and apply the manifests again", lines.join(" "));
    (!lines.is_empty()).then_some(advice)
}

/// One declaration as Rust source. `kind` is the name of the Rust type, if there is one.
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
