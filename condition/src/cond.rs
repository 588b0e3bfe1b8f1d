//! [`Cond`], which reads and sets one condition in a status, and decides when the condition's timestamps change.

use std::{borrow::Cow, fmt};

use jiff::Timestamp;

use crate::{HasConditions, Shape, Status, list::same_status_reason_and_message, sanitize};

/// The name of a condition, through which that condition is read and set.
///
/// If the list has several entries of this type, the first is used. If it has none, every setter first appends one with
/// the status `Unknown`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cond(Cow<'static, str>);

impl Cond {
    /// Names the condition whose `type` is `name`. For a name made at run time, use `From<String>`.
    pub const fn new(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    /// The condition's `type`.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// The condition's entry in the list, if it is present.
    pub fn get<'a, S: HasConditions>(&self, status: &'a S) -> Option<&'a S::Condition> {
        status.conditions().get(self.position(status)?)
    }

    /// The condition's status, if the condition is present and is `True`, `False` or `Unknown`.
    #[doc(alias = "GetStatus")]
    pub fn get_status(&self, status: &impl HasConditions) -> Option<Status> {
        Status::parse(self.get(status)?.status())
    }

    /// Whether the condition is present and `True`.
    #[doc(alias = "IsTrue")]
    pub fn is_true(&self, status: &impl HasConditions) -> bool {
        self.get_status(status) == Some(Status::True)
    }

    /// Whether the condition is present and `False`.
    #[doc(alias = "IsFalse")]
    pub fn is_false(&self, status: &impl HasConditions) -> bool {
        self.get_status(status) == Some(Status::False)
    }

    /// Whether the condition is present and `Unknown`.
    #[doc(alias = "IsUnknown")]
    pub fn is_unknown(&self, status: &impl HasConditions) -> bool {
        self.get_status(status) == Some(Status::Unknown)
    }

    /// The reason, unless it is empty.
    #[doc(alias = "GetReason")]
    pub fn get_reason<'a>(&self, status: &'a impl HasConditions) -> Option<&'a str> {
        self.get(status).map(Shape::reason).filter(|text| !text.is_empty())
    }

    /// The message, unless it is empty.
    #[doc(alias = "GetMessage")]
    pub fn get_message<'a>(&self, status: &'a impl HasConditions) -> Option<&'a str> {
        self.get(status).map(Shape::message).filter(|text| !text.is_empty())
    }

    /// Reads `lastUpdateTime`.
    #[doc(alias = "GetLastUpdated")]
    pub fn get_last_updated(&self, status: &impl HasConditions) -> Option<Timestamp> {
        self.get(status)?.update_time()
    }

    /// Reads `lastTransitionTime`.
    pub fn get_last_transition(&self, status: &impl HasConditions) -> Option<Timestamp> {
        self.get(status)?.transition_time()
    }

    /// Reads `observedGeneration`.
    pub fn get_observed_generation(&self, status: &impl HasConditions) -> Option<i64> {
        self.get(status)?.observed_generation()
    }

    /// Sets the status to a [`Status`] or a `bool`. The reason and the message stay.
    #[doc(alias("SetStatus", "SetStatusBool", "set_status_bool"))]
    pub fn set_status(&self, status: &mut impl HasConditions, value: impl Into<Status>) {
        write_status(self.entry(status), value.into());
    }

    /// Sets the status to `True`.
    #[doc(alias = "True")]
    pub fn set_true(&self, status: &mut impl HasConditions) {
        self.set_status(status, Status::True);
    }

    /// Sets the status to `False`.
    #[doc(alias = "False")]
    pub fn set_false(&self, status: &mut impl HasConditions) {
        self.set_status(status, Status::False);
    }

    /// Sets the status to `Unknown`.
    #[doc(alias = "Unknown")]
    pub fn set_unknown(&self, status: &mut impl HasConditions) {
        self.set_status(status, Status::Unknown);
    }

    /// Appends the condition as `Unknown` if it is missing.
    #[doc(alias = "CreateUnknownIfNotExists")]
    pub fn create_unknown_if_not_exists(&self, status: &mut impl HasConditions) {
        self.entry(status);
    }

    /// Sets the reason; an empty string clears it. No timestamp changes.
    #[doc(alias = "Reason")]
    pub fn set_reason(&self, status: &mut impl HasConditions, reason: &str) {
        write_reason(self.entry(status), reason);
    }

    /// Sets the message; an empty string clears it.
    #[doc(alias = "Message")]
    pub fn set_message(&self, status: &mut impl HasConditions, message: &str) {
        write_message(self.entry(status), message);
    }

    /// Sets the message unless there is one.
    #[doc(alias = "SetMessageIfBlank")]
    pub fn set_message_if_blank(&self, status: &mut impl HasConditions, message: &str) {
        if self.get_message(status).is_none() {
            self.set_message(status, message);
        }
    }

    /// Sets `lastUpdateTime`, to the second.
    #[doc(alias = "LastUpdated")]
    pub fn set_last_updated(&self, status: &mut impl HasConditions, time: Timestamp) {
        self.entry(status).set_update_time(whole_seconds(time));
    }

    /// Sets `observedGeneration`. No timestamp changes.
    pub fn set_observed_generation(&self, status: &mut impl HasConditions, generation: i64) {
        self.entry(status).set_observed_generation(generation);
    }

    /// Sets status, reason and message together.
    pub fn set(
        &self,
        status: &mut impl HasConditions,
        value: impl Into<Status>,
        reason: Option<&str>,
        message: &str,
    ) {
        let condition = self.entry(status);
        write_status(condition, value.into());
        write_reason(condition, reason.unwrap_or_default());
        write_message(condition, message);
    }

    /// Records an outcome. `Ok` is `True` with no message. `Err` is `False` with the error's text as the
    /// message, and with the reason `Error` unless one is given.
    #[doc(alias("SetError", "set_error"))]
    pub fn set_result<T, E: fmt::Display>(
        &self,
        status: &mut impl HasConditions,
        reason: Option<&str>,
        result: &Result<T, E>,
    ) {
        match result {
            Ok(_) => self.set(status, true, reason, ""),
            Err(error) => self.set(status, false, failure_reason(reason), &error.to_string()),
        }
    }

    /// Whether the condition already says what [`set_result`](Self::set_result) would make it say.
    #[doc(alias("MatchesError", "matches_error"))]
    pub fn matches_result<T, E: fmt::Display>(
        &self,
        status: &impl HasConditions,
        reason: Option<&str>,
        result: &Result<T, E>,
    ) -> bool {
        self.get(status).is_some_and(|present| {
            let mut trial = vec![present.clone()];
            self.set_result(&mut trial, reason, result);
            trial.iter().all(|wanted| same_status_reason_and_message(present, wanted))
        })
    }

    /// Removes every entry of this type. An optional list that is left empty becomes `None`.
    pub fn remove(&self, status: &mut impl HasConditions) {
        if self.position(status).is_some() {
            status.conditions_mut().retain(|condition| condition.type_() != self.name());
            status.drop_empty_list();
        }
    }

    pub(crate) fn position(&self, status: &impl HasConditions) -> Option<usize> {
        status.conditions().iter().position(|condition| condition.type_() == self.name())
    }

    /// The condition's entry, which is appended as `Unknown` if it is missing.
    fn entry<'a, S: HasConditions>(&self, status: &'a mut S) -> &'a mut S::Condition {
        let position = self.position(status);
        let list = status.conditions_mut();
        let index = position.unwrap_or_else(|| {
            let mut condition = S::Condition::blank();
            condition.set_type(self.name());
            condition.set_status(Status::Unknown.as_str());
            condition.set_transition_time(now());
            write_reason(&mut condition, "");
            list.push(condition);
            list.len() - 1
        });
        &mut list[index]
    }
}

/// The reason to store for a failure: `Error`, unless the caller gave one.
pub(crate) fn failure_reason(given: Option<&str>) -> Option<&str> {
    given.filter(|reason| !reason.is_empty()).or(Some("Error"))
}

fn write_status(condition: &mut impl Shape, value: Status) {
    if condition.status() == value.as_str() {
        return;
    }
    let has_default_reason =
        condition.requires_reason() && condition.reason() == sanitize::default_reason(condition);
    condition.set_status(value.as_str());
    if has_default_reason {
        write_reason(condition, "");
    }
    let now = now();
    condition.set_transition_time(now);
    condition.set_update_time(now);
}

fn write_reason(condition: &mut impl Shape, reason: &str) {
    let reason = sanitize::reason(condition, reason);
    if condition.reason() != reason {
        condition.set_reason(&reason);
    }
}

fn write_message(condition: &mut impl Shape, message: &str) {
    let message = sanitize::message(message);
    if condition.message() != message {
        condition.set_message(&message);
        // A struct that has no message field ignores the write, and so keeps its update time.
        if condition.message() == message {
            condition.set_update_time(now());
        }
    }
}

fn now() -> Timestamp {
    whole_seconds(Timestamp::now())
}

/// The API server drops fractions of a second, so a time that had one would look changed when it is read back.
fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

impl From<&'static str> for Cond {
    fn from(name: &'static str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Cond {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for Cond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
