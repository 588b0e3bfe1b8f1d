//! Tells who denied a request, and words the line that would declare a missing permission. No I/O.
//!
//! The server's text is the source, since it may have asked for another verb than ours: an apply that creates needs `create`.

use kube::core::Status;

use crate::{ResourceType, Verb, redact::unquote};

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

const WEBHOOK: &str = "admission webhook \"";
/// The second is how a MutatingAdmissionPolicy is named.
const POLICIES: [&str; 3] = ["ValidatingAdmissionPolicy '", "policy '", "violates PodSecurity"];

/// The part of the API server that denied a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeniedBy {
    /// No role grants the request, or the request grants more than the caller holds.
    Rbac,
    /// A ResourceQuota.
    Quota,
    /// An admission webhook. It chooses the code, the reason and the causes, so they may read like the server's own.
    Webhook,
    /// An admission policy, or Pod Security.
    Policy,
}

impl DeniedBy {
    /// `None` for any other refusal, such as a conflict. It goes by the start of the message, which the server writes, so
    /// a webhook that relays another denial is still known as a webhook.
    pub fn of(status: &Status) -> Option<Self> {
        if status.message.starts_with(WEBHOOK) {
            return Some(Self::Webhook);
        }
        let cause = cause_of(&status.message)?;
        let starts_with = |leads: &[&str]| leads.iter().any(|lead| cause.starts_with(lead));
        match status.code {
            _ if starts_with(&POLICIES) => Some(Self::Policy),
            403 if starts_with(&["exceeded quota: ", "failed quota: "]) => Some(Self::Quota),
            403 if starts_with(&["User \"", "user \""]) => Some(Self::Rbac),
            _ => None,
        }
    }
}

/// The start of a webhook's or a policy's denial, up to the end of its name. The webhook or the policy wrote what follows.
pub(crate) fn up_to_admission_name(status: &Status) -> Option<&str> {
    let message = &*status.message;
    let following = match DeniedBy::of(status)? {
        DeniedBy::Webhook => message.splitn(3, '"').nth(2)?,
        DeniedBy::Policy => cause_of(message)?.splitn(3, '\'').nth(2)?,
        DeniedBy::Rbac | DeniedBy::Quota => return None,
    };
    message.strip_suffix(following)
}

/// One resource of the ResourceQuota that refused a request. The amounts are Kubernetes quantities.
#[allow(missing_docs, reason = "only `__private` exports it")]
pub struct ExceededQuota<'a> {
    pub resource: &'a str,
    pub requested: &'a str,
    pub used: &'a str,
    pub limit: &'a str,
}

/// Reads `exceeded quota: q, requested: pods=1,cpu=2, used: pods=3,cpu=4, limited: pods=3,cpu=5`.
pub fn exceeded_quota(status: &Status) -> Option<Vec<ExceededQuota<'_>>> {
    let cause = cause_of(&status.message).filter(|_| DeniedBy::of(status) == Some(DeniedBy::Quota))?;
    let (_, rest) = cause.split_once("exceeded quota: ")?.1.split_once(", requested: ")?;
    let (requested, rest) = rest.split_once(", used: ")?;
    let (used, limits) = rest.split_once(", limited: ")?;
    let [requested, used, limits] = [requested, used, limits.split(';').next()?]
        .map(|list| list.split(',').map(|pair| pair.split_once('=')));
    let rows = requested.zip(used).zip(limits).map(|((requested, used), limit)| {
        let (resource, requested) = requested?;
        Some(ExceededQuota { resource, requested, used: used?.1, limit: limit?.1 })
    });
    rows.collect()
}

/// Whether the server refused a write because a port, an IP address or the role of default class is taken.
pub fn is_allocation_failure(status: &Status) -> bool {
    const TAKEN: [&str; 3] = ["is already allocated", "range is full", "is already marked as default"];
    TAKEN.iter().any(|words| status.message.contains(words))
        && DeniedBy::of(status) != Some(DeniedBy::Webhook)
}

/// What RBAC did not allow.
pub(crate) struct Denial<'a> {
    pub verb: &'a str,
    group: &'a str,
    /// With its subresource, as in `pods/log`.
    resource: &'a str,
    namespace: Option<&'a str>,
}

/// What follows `RESOURCE "NAME" is forbidden: `, in which the name or both may be absent. Any other message starts
/// otherwise, whatever it quotes.
fn cause_of(message: &str) -> Option<&str> {
    message.strip_prefix("forbidden: ").or_else(|| {
        let (_resource, rest) = message.split_once(' ')?;
        unquote(rest).map_or(rest, |(_name, rest)| rest.trim_start()).strip_prefix("is forbidden: ")
    })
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
        let is_typed = crate::resource::is_typed(asked)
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
