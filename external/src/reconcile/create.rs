//! Creates a resource, and recovers the id of one whose create gave no answer.
//!
//! A create is sent only after its mark is saved, by a write that fails if the object has changed. So of two runs that
//! saw no id, only one sends a create. A mark goes only when the id is known, or when it is certain that there is none.

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use remuda_generic::{Kind, condition::HasConditions, fault_point, prelude::*};
use serde_json::Value;
use tokio::time::sleep;

use super::{READY, Reconcile};
use crate::{
    CreateError, Created, Details, Id, Recovery, Token,
    calls::{Call, CallError},
    connection::{Connection, random},
    handler::Registered,
    memory::{CallResult, Correction},
    record::{Attempt, NO_RESOURCE, Record, SavedRecovery},
};

/// A larger spec is not saved with an attempt, since all of an object's annotations must fit in 256 KiB.
const LARGEST_SAVED_SPEC: usize = 64 << 10;
/// The pauses, in milliseconds, between the tries to save an id. After the last, the object's runs go on trying.
const SAVE_PAUSES: [u64; 5] = [0, 100, 500, 2000, 5000];

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    /// Begins a new attempt.
    pub(super) async fn create(&mut self) -> Result<(), HandlerError> {
        READY.set(self.status, false, Some("NotCreated"), "the resource does not exist yet");
        self.check_backoff(Call::Create)?;
        let (token, now) = (new_token()?, run::now());
        let recovery = match self.handler.options.external.recovery(&self.object) {
            Recovery::Name(id) => self.check_name_is_free(&id).await.map(|()| SavedRecovery::Name(id))?,
            Recovery::Token { valid_for } => {
                let spec = spec_of(&*self.object).filter(|spec| spec.to_string().len() <= LARGEST_SAVED_SPEC);
                // The last repeat must still reach the provider in time.
                let expires = now.checked_add(valid_for.saturating_sub(self.handler.options.call_timeout));
                SavedRecovery::Token { expires: expires.unwrap_or(Timestamp::MAX), spec }
            }
            // A search that does not work must show now, and not after a crash.
            Recovery::Tag => self.find(&token).await.map(|_| SavedRecovery::Tag)?,
            Recovery::Manual => SavedRecovery::Manual,
        };
        self.take_turn().await?;
        // The create itself gives the password to the provider.
        self.connection().await?.is_password_unsent = false;
        self.send(Attempt { token, sent: now, sends: 1, recovery }).await
    }

    /// Settles the attempt in the record, if there is one. On success the record has no attempt: it has the id, or nothing
    /// was created.
    pub(super) async fn recover(&mut self) -> Result<(), HandlerError> {
        let Some(attempt) = self.record.attempt.clone() else { return Ok(()) };
        run::note("a create was sent, or about to be, and its id was not saved");
        let found = match &attempt.recovery {
            SavedRecovery::Name(id) => Vec::from_iter(self.observe(id).await?.map(|_| id.clone())),
            SavedRecovery::Tag => self.find(&attempt.token).await?,
            SavedRecovery::Token { expires, .. } if run::now() < *expires => {
                return self.repeat(attempt).await;
            }
            SavedRecovery::Token { .. } | SavedRecovery::Manual => {
                return self.ask_about(&attempt, &[]).await;
            }
        };
        if let [id] = &found[..] {
            self.save(self.record.with_id(Some(id.clone()))).await?;
            let note = format_args!("found the resource {id}, whose create had given no answer");
            self.handler.recorder.normal(&*self.object, "Created", note);
            return Ok(());
        } else if !found.is_empty() {
            return self.ask_about(&attempt, &found).await;
        }
        let message = format!("{}; the resource may still appear", self.unanswered());
        self.await_absence(self.longest_create(), "CreateUnanswered", &message)?;
        self.save(self.record.with_id(None)).await
    }

    /// Sends the create again with the same token.
    async fn repeat(&mut self, attempt: Attempt) -> Result<(), HandlerError> {
        if let Err(error) = self.check_backoff(Call::Create) {
            // A repeat that is refused says nothing about the first send, so only a person can end the attempt.
            if !self.last_error().is_some_and(|problem| problem.is_refusal && !problem.is_not_yet) {
                return Err(error);
            } else if self.id_to_adopt().is_some() {
                return self.ask_about(&attempt, &[]).await;
            }
            let advice = self.advice(&attempt);
            let message = format!("{error}; an earlier create gave no answer, so if this lasts, {advice}");
            return Err(error.with_message(message));
        }
        self.take_turn().await?;
        self.send(Attempt { sends: attempt.sends.saturating_add(1), ..attempt }).await
    }

    /// Saves the password and the mark, and then starts the create.
    async fn send(&mut self, attempt: Attempt) -> Result<(), HandlerError> {
        self.save_connection().await?;
        let connection = std::mem::take(self.connection().await?);
        let before = self.record.clone();
        let mark = Record { id: None, attempt: Some(attempt.clone()), ..before.clone() };
        // If the write's answer is lost, the mark may be stored although no create follows.
        self.memory.correction = Some(Correction { mark: mark.clone(), replacement: before.clone() });
        self.claim(mark.clone()).await?;
        self.memory.correction = None;
        if let Some(old) = &before.id {
            let note = format_args!("the resource {old} is gone, so a new one is created");
            self.handler.recorder.warning(&*self.object, "ResourceMissing", note);
        }
        let work = send_create(self.handler.clone(), self.object.clone(), mark, attempt, connection);
        Err(self.start_in_background(Call::Create, work))
    }

    /// Takes the person's answer from the adopt annotation, or else asks for it.
    async fn ask_about(&mut self, attempt: &Attempt, found: &[Id]) -> Result<(), HandlerError> {
        if let Some(id) = self.id_to_adopt() {
            return self.adopt(&id).await.map(drop);
        }
        let message = match found {
            [] => format!(
                "{}; the operator cannot tell what it did, so {}",
                self.unanswered(),
                self.advice(attempt)
            ),
            _ => format!(
                "{} resources have the token {}, among them {} and {}; put the id of the one that this object is to \
                 manage in the annotation {}, which leaves the others alone",
                found.len(),
                attempt.token,
                found[0],
                found[found.len() - 1],
                self.handler.adopt_annotation
            ),
        };
        Err(self.ask_person("CreateUnknown", message))
    }

    fn unanswered(&self) -> String {
        self.last_error().map_or_else(|| "a create gave no answer".to_owned(), |problem| problem.text.clone())
    }

    fn advice(&self, Attempt { sent, token, .. }: &Attempt) -> String {
        let Registered { records, adopt_annotation, .. } = &**self.handler;
        let minutes = self.longest_create().as_secs() / 60 + 1;
        format!(
            "look at the provider for a resource that this object has created since {sent:.0}, with the token {token}; if \
             there is one, put its id in the annotation {adopt_annotation}; if there is none, and still none {minutes} min \
             later, set the annotation {} to {NO_RESOURCE}",
            records.annotation
        )
    }

    async fn find(&mut self, token: &Token) -> Result<Vec<Id>, HandlerError> {
        self.take_turn().await?;
        let secret = self.connection().await?.details.clone();
        let request = self.handler.options.external.find(&self.object, token);
        self.handler.caller.call(Call::Find, &secret, request).await.map_err(|problem| self.report(&problem))
    }

    pub(super) async fn check_name_is_free(&mut self, id: &Id) -> Result<(), HandlerError> {
        if self.observe(id).await?.is_none() {
            return Ok(());
        }
        run::note("the resource exists, and the object has not been told to adopt it");
        let message = format!(
            "the resource {id} exists, and this object did not create it; choose another name, or, if the operator \
             may change and delete it, put its id in the annotation {}",
            self.handler.adopt_annotation
        );
        Err(self.fail("NotAdopted", message))
    }

    /// How long after a create was sent its resource may first show.
    fn longest_create(&self) -> Duration {
        // In the explorer, a call that gave no answer has either ended or was never made.
        fault_point::shortened(self.handler.options.call_timeout, Duration::from_secs(1)) + self.read_lag()
    }
}

/// Sends the create of `mark`, and saves its result at once. This runs in the background, so it does not wait for a worker,
/// and it finishes even if the key has moved to another replica.
async fn send_create<K: Kind, R: Send + Sync + 'static, S>(
    handler: Arc<Registered<K, R, S>>,
    object: Arc<K>,
    mark: Record,
    attempt: Attempt,
    mut connection: Connection,
) -> CallResult {
    let (key, is_repeat) = (Key::of(&*object), attempt.sends > 1);
    let first_version = match &attempt.recovery {
        SavedRecovery::Token { spec: Some(spec), .. } if is_repeat => with_other_spec(&*object, spec),
        _ => None,
    };
    let (token, secret) = (&attempt.token, &connection.details);
    let mut result = call_create(&handler, first_version.as_ref().unwrap_or(&object), token, secret).await;
    // The first spec may have been invalid, and since been corrected. With the same token, trying the new one is safe.
    if first_version.is_some()
        && result.as_ref().is_err_and(|problem| problem.is_refusal)
        && handler.caller.provider.next_call().await.is_ok()
    {
        result = call_create(&handler, &object, token, secret).await;
    }
    match result {
        Ok(Created { id, details }) => {
            let replacement = mark.with_id(Some(id.clone()));
            for pause in SAVE_PAUSES {
                sleep(Duration::from_millis(pause)).await;
                let Err(error) = handler.records.save(&key, &replacement, None).await else { break };
                tracing::warn!(%key, %id, %error, "cannot save the id of a resource that was just created");
            }
            connection.details.0.extend(details.0.clone());
            if object.meta().deletion_timestamp.is_none() {
                // If this write fails, a later run makes it.
                drop(connection.save().await);
            }
            handler.recorder.normal(&*object, "Created", format_args!("created the resource {id}"));
            CallResult {
                correction: Some(Correction { mark, replacement }),
                details,
                ..CallResult::default()
            }
        }
        Err(problem) if problem.is_refusal && !is_repeat => {
            let correction = Some(Correction { replacement: mark.with_id(None), mark });
            CallResult { problem: Some(problem), correction, ..CallResult::default() }
        }
        // The attempt is still open, so its recovery must go on.
        Err(problem) => {
            CallResult { problem: Some(CallError { is_terminal: false, ..problem }), ..CallResult::default() }
        }
    }
}

async fn call_create<K: Kind, R: Send + Sync + 'static, S>(
    handler: &Registered<K, R, S>,
    object: &K,
    token: &Token,
    secret: &Details,
) -> Result<Created, CallError> {
    let request = async {
        let created = handler.options.external.create(object, token, secret).await?;
        if created.id.is_empty() {
            Err(CreateError::from("the id that it returned is empty"))
        } else {
            Ok(created)
        }
    };
    handler.caller.call(Call::Create, secret, request).await
}

fn spec_of(object: &impl Kind) -> Option<Value> {
    serde_json::to_value(object).ok()?.get_mut("spec").map(Value::take)
}

/// `object` with `spec` in place of its own. `None` if they are the same.
fn with_other_spec<K: Kind>(object: &K, spec: &Value) -> Option<K> {
    let mut json = serde_json::to_value(object).ok()?;
    json.get_mut("spec").filter(|own| *own != spec)?.clone_from(spec);
    serde_json::from_value(json).ok()
}

/// A version 4 UUID, since some providers take no other form of idempotency key.
fn new_token() -> Result<Token, HandlerError> {
    let mut bytes = random::<16>()?;
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-").into())
}
