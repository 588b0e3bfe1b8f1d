//! Keeps values out of error text.

use kube::{
    client::AuthError,
    core::{Status, response::reason},
};

use crate::denial::{DeniedBy, up_to_admission_name};

const UNKNOWN_FIELD: &str = "unknown field ";
pub(crate) const STRICT_REFUSAL: &str = "strict decoding error: ";
const WRONG_TYPE: &str = " into Go struct field ";
const WITHHELD: &str = "the server's text is withheld, since it may quote the Secret";

/// serde's message, cut down to the parts that come from the type and not from the data.
pub(crate) fn serde_message(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text =
        text.rsplit_once(" at line ").filter(|_| error.line() > 0).map_or(&*text, |(message, _)| message);
    if !error.is_data() || text.starts_with("missing field") || text.starts_with("duplicate field") {
        return text.to_owned();
    }
    let problem = ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"]
        .into_iter()
        .find(|problem| text.starts_with(problem));
    match (problem, text.rsplit_once(", expected ")) {
        (Some(problem), Some((_, expected))) => format!("{problem}, expected {expected}"),
        _ => problem.unwrap_or("invalid value").to_owned(),
    }
}

/// The text of a failure of kube's client, without what a credential plugin printed.
pub(crate) fn client_failure(error: &kube::Error) -> String {
    let (auth, cause): (_, &(dyn std::error::Error + 'static)) = match error {
        kube::Error::Auth(auth) => (Some(auth), error),
        kube::Error::Service(cause) => (cause.downcast_ref(), cause.as_ref()),
        _ => (None, error),
    };
    match auth {
        Some(AuthError::AuthExecRun { out, .. }) => {
            format!("the credential plugin failed with {}; run it yourself to see why", out.status)
        }
        Some(AuthError::AuthExecParse(_)) => "the credential plugin printed no ExecCredential".to_owned(),
        _ => crate::describe_chain(cause),
    }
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

/// The fields that a refusal under strict validation, or a warning, calls unknown.
pub(crate) fn unknown_fields(text: &str) -> Vec<String> {
    text.split(UNKNOWN_FIELD).skip(1).filter_map(unquote).map(|(field, _)| field).collect()
}

/// When a patched object does not decode, the server quotes all of it before it says why. Only the why is kept.
pub(crate) fn drop_echoed_patch(status: &mut Status) {
    // A webhook's cause must not take the place of the message, which says that a webhook spoke.
    if DeniedBy::of(status).is_some() {
        return;
    }
    let causes = status.details.iter_mut().flat_map(|details| &mut details.causes);
    for cause in causes.filter(|cause| cause.field == "patch") {
        if let Some((_, why)) = cause.message.strip_prefix("Invalid value: ").and_then(unquote) {
            cause.message = why.trim_start_matches(": ").to_owned();
            cause.field.clear();
            status.message.clone_from(&cause.message);
        }
    }
}

/// A warning about a write to a Secret. Admission may quote the Secret in one.
pub(crate) fn secret_warning(text: String) -> String {
    match text.strip_prefix(UNKNOWN_FIELD).and_then(unquote) {
        Some((_, "")) => text,
        _ => WITHHELD.to_owned(),
    }
}

/// Rewrites the server's refusal of a write to a Secret so that it cannot quote the Secret.
///
/// Validation, patch and admission errors echo values in any encoding, so free text is dropped, not searched.
/// Field paths and the server's reason codes stay, and so does the start of the message, which [`DeniedBy`] reads.
pub(crate) fn secret_refusal(status: &mut Status) {
    let quotes_no_value = match DeniedBy::of(status) {
        // RBAC does not read the body, and a quota speaks only of counts.
        Some(DeniedBy::Rbac | DeniedBy::Quota) => true,
        Some(DeniedBy::Webhook | DeniedBy::Policy) => false,
        // These come from authentication and storage.
        None => {
            status.code == 401
                || status.code == 409 && status.message.starts_with("Operation cannot be fulfilled")
                || matches!(&*status.reason, "NotFound" | "AlreadyExists")
        }
    };
    if quotes_no_value {
        return;
    }

    // A webhook chooses these texts too.
    if !reason::is_known(&status.reason) {
        status.reason.clear();
    }
    let mut fields = Vec::new();
    for cause in status.details.iter_mut().flat_map(|details| &mut details.causes) {
        let is_code = cause.reason.starts_with("Field") || cause.reason == "NamespaceTerminating";
        if !is_code || !cause.reason.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            cause.reason.clear();
        }
        let immutable = cause.message.contains("field is immutable");
        cause.message = if immutable { "field is immutable".to_owned() } else { cause.reason.clone() };
        if !cause.field.is_empty() {
            fields.push(format!("{}: {}", cause.field, cause.message));
        }
    }
    let admission = up_to_admission_name(status).map(|name| format!("{name} denied the request: "));
    let may_be_from_decoder = admission.is_none() && matches!(status.code, 400 | 422);
    // The decoder names only keys. It runs before admission, whose text could be anything.
    if let Some((_, unknown)) = status.message.split_once(STRICT_REFUSAL).filter(|_| may_be_from_decoder) {
        let named = unknown_fields(unknown).into_iter().map(|field| format!("{UNKNOWN_FIELD}{field:?}"));
        fields.push(format!("{STRICT_REFUSAL}{}", named.collect::<Vec<_>>().join(", ")));
    }
    // Any value comes before this, and only the names of a field and a type after it.
    if let Some((_, field)) = status.message.rsplit_once(WRONG_TYPE).filter(|_| may_be_from_decoder) {
        fields.push(format!("wrong type for the field {field}"));
    }
    fields.push(WITHHELD.to_owned());
    let code = format!("{} {}", status.code, status.reason);
    status.message = format!("{}{}: {}", admission.unwrap_or_default(), code.trim_end(), fields.join("; "));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refusal_keeps_the_field_and_loses_the_value() {
        let mut status: Status = serde_json::from_value(json!({
            "code": 422, "reason": "Invalid", "message": "Secret \"s\" is invalid: data[k]: Invalid value: \"hunter2\"",
            "details": {"causes": [{"reason": "FieldValueInvalid", "field": "data[k]", "message": "bad \"hunter2\""}]},
        }))
        .unwrap();
        secret_refusal(&mut status);
        assert!(!format!("{status:?}").contains("hunter2"));
        assert!(status.is_invalid() && status.message.contains("data[k]: FieldValueInvalid"), "{status}");
    }

    #[test]
    fn no_code_or_relayed_text_lets_admission_quote_a_secret_or_pass_for_the_server() {
        let rbac =
            r#"secrets "s" is forbidden: User "u" cannot get resource "secrets" in API group "": hunter2"#;
        let quota = r#"secrets "s" is forbidden: exceeded quota: hunter2"#;
        for (start, denier) in [
            (r#"admission webhook "guard" denied the request"#, Some(DeniedBy::Webhook)),
            (
                r#"secrets "s" is forbidden: ValidatingAdmissionPolicy 'guard' denied request"#,
                Some(DeniedBy::Policy),
            ),
        ] {
            for (code, reason) in
                [(401, "Unauthorized"), (403, "Forbidden"), (404, "NotFound"), (422, "Invalid")]
            {
                for relayed in [rbac, quota, "x into Go struct field hunter2"] {
                    let cause =
                        json!({"field": "patch", "message": format!("Invalid value: \"\": {relayed}")});
                    let message = format!("{start}: {relayed}");
                    let status = json!({"code": code, "reason": reason, "message": message, "details": {"causes": [cause]}});
                    let mut status: Status = serde_json::from_value(status).unwrap();
                    drop_echoed_patch(&mut status);
                    secret_refusal(&mut status);
                    assert!(
                        status.message.contains("guard") && !format!("{status:?}").contains("hunter2"),
                        "{status}"
                    );
                    assert_eq!(DeniedBy::of(&status), denier);
                }
            }
        }
        let echoed = format!(r#"Secret "s" is invalid: type: Invalid value: {quota:?}"#);
        let mut status = Status::failure(&echoed, "Invalid").with_code(422);
        secret_refusal(&mut status);
        assert!(!status.message.contains("hunter2"), "{status}");
    }

    #[test]
    fn a_webhook_is_named_but_not_quoted() {
        let message = "admission webhook \"guard.example.com\" denied the request: cannot use hunter2";
        let mut status = Status::failure(message, "cannot use hunter2").with_code(403);
        secret_refusal(&mut status);
        assert!(
            status.message.contains("guard.example.com") && !format!("{status:?}").contains("hunter2"),
            "{status}"
        );
    }
}
