//! Rewrites the API server's refusals and warnings so that they quote no Secret value and no whole object.

use kube::core::{Status, response::reason};

use super::message::{self, DeniedBy, IMMUTABLE, STRICT_REFUSAL, UNKNOWN_FIELD};

const WITHHELD: &str = "the server's text is withheld, since it may quote the Secret";

/// When a patched object does not decode, the server quotes all of it before the explanation. This keeps only the
/// explanation.
pub(crate) fn drop_echoed_patch(status: &mut Status) {
    // A webhook's cause must not replace the message, whose start shows that a webhook denied the request.
    if DeniedBy::of(status).is_some() {
        return;
    }
    let causes = status.details.iter_mut().flat_map(|details| &mut details.causes);
    for cause in causes.filter(|cause| cause.field == "patch") {
        if let Some(why) = message::after_invalid_value(&cause.message) {
            cause.message = why.to_owned();
            cause.field.clear();
            status.message.clone_from(&cause.message);
        }
    }
}

/// Withholds the text of a warning about a write to a Secret, since an admission webhook may quote the Secret in it.
pub(crate) fn secret_warning(text: String) -> String {
    if message::is_unknown_field_warning(&text) { text } else { WITHHELD.to_owned() }
}

/// Rewrites the server's refusal of a write to a Secret so that it cannot quote the Secret.
///
/// Validation, patch and admission errors may echo a value in any encoding, so free text is dropped and not searched.
/// Field paths and the server's reason codes stay, and so does the start of the message, which [`DeniedBy`] reads.
pub(crate) fn secret_refusal(status: &mut Status) {
    let quotes_no_value = match DeniedBy::of(status) {
        // RBAC does not read the body, and a quota's message holds only amounts.
        Some(DeniedBy::Rbac | DeniedBy::Quota) => true,
        Some(DeniedBy::Webhook | DeniedBy::Policy) => false,
        // These come from authentication and storage.
        None => {
            status.code == 401
                || message::is_storage_conflict(status)
                || matches!(&*status.reason, "NotFound" | "AlreadyExists")
        }
    };
    if quotes_no_value {
        return;
    }

    // A webhook can put any text into the reason codes too.
    if !reason::is_known(&status.reason) {
        status.reason.clear();
    }
    let mut fields = Vec::new();
    for cause in status.details.iter_mut().flat_map(|details| &mut details.causes) {
        let is_code = cause.reason.starts_with("Field") || cause.reason == "NamespaceTerminating";
        if !is_code || !cause.reason.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            cause.reason.clear();
        }
        let immutable = message::is_about_immutable_field(&cause.message);
        cause.message = if immutable { IMMUTABLE.to_owned() } else { cause.reason.clone() };
        if !cause.field.is_empty() {
            fields.push(format!("{}: {}", cause.field, cause.message));
        }
    }
    let admission = message::up_to_admission_name(status).map(|name| format!("{name} denied the request: "));
    let may_be_from_decoder = admission.is_none() && matches!(status.code, 400 | 422);
    // The server's decoder names only keys, so its findings are safe to keep. A webhook's text could imitate them.
    if let Some(unknown) = message::unknown_fields(&status.message).filter(|_| may_be_from_decoder) {
        let named = unknown.into_iter().map(|field| format!("{UNKNOWN_FIELD}{field:?}"));
        fields.push(format!("{STRICT_REFUSAL}{}", named.collect::<Vec<_>>().join(", ")));
    }
    if let Some(field) = message::mistyped_field(&status.message).filter(|_| may_be_from_decoder) {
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
