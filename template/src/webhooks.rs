//! Defaults and validates each {{ kind }}, before the API server stores it.

use remuda_webhook::{Change, Refusal, Webhooks};

use crate::{NAME, api::{{ kind }}, handler::DEFAULT_TEXT};

pub fn webhooks() -> Webhooks {
    Webhooks::new(NAME)
        .defaults(async |change: &mut Change<{{ kind }}>| {
            change.object.spec.text.get_or_insert_with(|| DEFAULT_TEXT.into());
            Ok(())
        })
        .validate(async |change: Change<{{ kind }}>| match &change.object.spec.text {
            Some(text) if text.trim().is_empty() => Err(Refusal::invalid("spec.text", text, "is blank")),
            _ => Ok(()),
        })
}
