//! Parses the text of the API server's refusals: who denied a request, which permission or quota was lacking, and which
//! fields were at fault.
//!
//! The server gives these facts only as prose. No other file of this crate depends on its wording.

use kube::core::Status;

pub(super) const UNKNOWN_FIELD: &str = "unknown field ";
pub(super) const STRICT_REFUSAL: &str = "strict decoding error: ";
pub(super) const IMMUTABLE: &str = "field is immutable";
const WEBHOOK: &str = "admission webhook \"";
/// How a policy's denial starts. The second entry is for a MutatingAdmissionPolicy.
const POLICIES: [&str; 3] = ["ValidatingAdmissionPolicy '", "policy '", "violates PodSecurity"];

/// The part of the API server that denied a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeniedBy {
    /// No role grants the request, or the request grants more than the caller holds.
    Rbac,
    /// A ResourceQuota.
    Quota,
    /// An admission webhook. It chooses the code, the reason and the causes, so they may look like the API server's
    /// own.
    Webhook,
    /// An admission policy, or Pod Security.
    Policy,
}

impl DeniedBy {
    /// `None` for any other refusal, such as a conflict. Only the start of the message counts, since the API server
    /// writes that. So a webhook that quotes another denial is still recognized as a webhook.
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

/// The message of a webhook's or a policy's denial, up to the end of its name. The rest was written by that webhook or
/// policy.
pub(super) fn up_to_admission_name(status: &Status) -> Option<&str> {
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

/// If a PodDisruptionBudget refused an eviction, the server's explanation.
pub fn blocking_budget(status: &Status) -> Option<&str> {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.find(|cause| cause.reason == "DisruptionBudget").map(|cause| &*cause.message)
}

/// Whether a delete or an eviction was refused because the name now belongs to an object with another UID.
pub fn is_uid_mismatch(status: &Status) -> bool {
    is_storage_conflict(status)
        && ["UID in the precondition", "UID in precondition"]
            .iter()
            .any(|words| status.message.contains(words))
}

/// The request that RBAC denied.
pub(super) struct RbacDenial<'a> {
    pub verb: &'a str,
    pub group: &'a str,
    /// The plural, with any subresource, as in `pods/log`.
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
}

impl<'a> RbacDenial<'a> {
    pub fn parse(message: &'a str) -> Option<Self> {
        let (_user, rest) = cause_of(message)?.strip_prefix("User \"")?.split_once("\" cannot ")?;
        let (verb, rest) = rest.split_once(' ')?;
        let (resource, rest) = quoted_after(rest, "resource ")?;
        let (group, rest) = quoted_after(rest, " in API group ")?;
        let namespace = quoted_after(rest, " in the namespace ").map(|(namespace, _)| namespace);
        Some(Self { verb, group, resource, namespace })
    }
}

/// The rules that a refused role or binding would grant, and that the caller does not hold.
pub(super) fn escalated_rules(message: &str) -> Vec<EscalatedRule<'_>> {
    let rules = cause_of(message)
        .filter(|cause| cause.starts_with("user \""))
        .and_then(|cause| cause.split_once("is attempting to grant RBAC permissions not currently held:"));
    // Each line reads `{APIGroups:[""], Resources:["pods"], Verbs:["get" "list"]}`.
    let rules = rules.into_iter().flat_map(|(_, rules)| rules.lines()).map(|rule| {
        let [groups, resources, names, verbs] = ["APIGroups:[", "Resources:[", "ResourceNames:[", "Verbs:["]
            .map(|field| {
                let items = rule.split_once(field).and_then(|(_, rest)| rest.split_once(']'));
                items.into_iter().flat_map(|(items, _)| items.split('"').skip(1).step_by(2)).collect()
            });
        EscalatedRule { groups, resources, names, verbs }
    });
    rules.collect()
}

pub(super) struct EscalatedRule<'a> {
    pub groups: Vec<&'a str>,
    pub resources: Vec<&'a str>,
    pub names: Vec<&'a str>,
    pub verbs: Vec<&'a str>,
}

/// The fields that strict validation calls unknown. `None` if the message is about something else.
pub(crate) fn unknown_fields(message: &str) -> Option<Vec<String>> {
    let (_, fields) = message.split_once(STRICT_REFUSAL)?;
    Some(fields.split(UNKNOWN_FIELD).skip(1).filter_map(unquote).map(|(field, _)| field).collect())
}

/// Whether a warning names an unknown field, and says nothing else.
pub(super) fn is_unknown_field_warning(text: &str) -> bool {
    matches!(text.strip_prefix(UNKNOWN_FIELD).and_then(unquote), Some((_, "")))
}

/// The field and the Go type that a value did not decode into. The value itself stands earlier in the message.
pub(super) fn mistyped_field(message: &str) -> Option<&str> {
    Some(message.rsplit_once(" into Go struct field ")?.1)
}

/// The explanation in `Invalid value: "VALUE": explanation`.
pub(super) fn after_invalid_value(message: &str) -> Option<&str> {
    Some(unquote(message.strip_prefix("Invalid value: ")?)?.1.trim_start_matches(": "))
}

/// Whether the storage layer found a stale resourceVersion or a failed precondition.
pub(super) fn is_storage_conflict(status: &Status) -> bool {
    status.code == 409 && status.message.starts_with("Operation cannot be fulfilled")
}

pub(super) fn is_about_immutable_field(message: &str) -> bool {
    message.contains(IMMUTABLE)
}

/// The text of the quoted string at the start of `text`, and what follows it.
pub(crate) fn unquote(text: &str) -> Option<(String, &str)> {
    let mut rest = text.strip_prefix('"')?.chars();
    let mut inside = String::new();
    loop {
        match rest.next()? {
            '"' => return Some((inside, rest.as_str())),
            '\\' => inside.push(rest.next()?),
            other => inside.push(other),
        }
    }
}

/// The text after the prefix `RESOURCE "NAME" is forbidden: `, in which the name, or the resource and the name, may be
/// absent. Only the start of the message is matched, so quoted text cannot pass for the prefix.
fn cause_of(message: &str) -> Option<&str> {
    message.strip_prefix("forbidden: ").or_else(|| {
        let (_resource, rest) = message.split_once(' ')?;
        unquote(rest).map_or(rest, |(_name, rest)| rest.trim_start()).strip_prefix("is forbidden: ")
    })
}

fn quoted_after<'a>(text: &'a str, lead: &str) -> Option<(&'a str, &'a str)> {
    text.strip_prefix(lead)?.strip_prefix('"')?.split_once('"')
}
