//! [`Shape`], through which this crate reads and writes any condition struct, and the macro that implements it.

use jiff::Timestamp;

/// A struct that is one condition. Implement it with [`condition_shape!`](crate::condition_shape).
///
/// These are plain accessors, and [`Cond`](crate::Cond) decides when to call them. The default methods are for fields
/// that the struct lacks.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not known as a condition",
    note = "name its fields: `condition_shape!({Self} {{ type_, status, reason, message, last_transition_time }});`"
)]
pub trait Shape: Clone {
    /// Whether the API server requires a well-formed reason.
    fn requires_reason(&self) -> bool {
        false
    }

    /// The value from which a new condition starts.
    fn blank() -> Self;

    /// Reads `type`.
    fn type_(&self) -> &str;
    /// Writes `type`.
    fn set_type(&mut self, text: &str);

    /// Reads `status`.
    fn status(&self) -> &str;
    /// Writes `status`.
    fn set_status(&mut self, text: &str);

    /// Reads `reason`.
    fn reason(&self) -> &str {
        ""
    }
    /// Writes `reason`.
    fn set_reason(&mut self, _text: &str) {}

    /// Reads `message`.
    fn message(&self) -> &str {
        ""
    }
    /// Writes `message`.
    fn set_message(&mut self, _text: &str) {}

    /// Reads `observedGeneration`.
    fn observed_generation(&self) -> Option<i64> {
        None
    }
    /// Writes `observedGeneration`.
    fn set_observed_generation(&mut self, _generation: i64) {}

    /// Reads `lastTransitionTime`.
    fn transition_time(&self) -> Option<Timestamp> {
        None
    }
    /// Writes `lastTransitionTime`.
    fn set_transition_time(&mut self, _time: Timestamp) {}
    /// Takes another condition's `lastTransitionTime` exactly as it is, even if absent or not a time.
    fn copy_transition_time(&mut self, _from: &Self) {}

    /// Reads `lastUpdateTime`.
    fn update_time(&self) -> Option<Timestamp> {
        None
    }
    /// Writes `lastUpdateTime`.
    fn set_update_time(&mut self, _time: Timestamp) {}
    /// Takes another condition's `lastUpdateTime` exactly as it is, even if absent or not a time.
    fn copy_update_time(&mut self, _from: &Self) {}
}

/// Makes a struct of yours usable as a condition, by naming the fields that it has.
///
/// | Role | Field's type, or an `Option` of it |
/// |---|---|
/// | `type_`, `status` (both required), `reason`, `message` | `String`, [`Status`](crate::Status) or another [`TextField`](crate::TextField) |
/// | `last_transition_time`, `last_update_time` | `Time`, `String` or another [`TimeField`](crate::TimeField) |
/// | `observed_generation` | `i64` |
///
/// Write `role: field` where a field has another name. Other fields are left alone. The struct must be `Clone`.
/// A new condition starts from `Default`, or from an expression given after the braces.
///
/// ```
/// use remuda_condition::{Cond, Status, condition_shape};
///
/// #[derive(Clone, Default)]
/// struct Check {
///     kind: String,
///     status: Status,
///     since: Option<String>,
/// }
/// condition_shape!(Check { type_: kind, status, last_transition_time: since });
///
/// let mut checks: Vec<Check> = Vec::new();
/// Cond::new("Synced").set_true(&mut checks);
/// assert!(checks[0].kind == "Synced" && checks[0].status == Status::True && checks[0].since.is_some());
/// ```
///
/// A misspelt role does not compile:
///
/// ```compile_fail
/// # #[derive(Clone, Default)]
/// # struct Check { type_: String, status: String, note: String }
/// remuda_condition::condition_shape!(Check { type_, status, note });
/// ```
#[macro_export]
macro_rules! condition_shape {
    ($shape:ty { $($roles:tt)* } $(,)?) => {
        $crate::condition_shape!($shape { $($roles)* }, ::core::default::Default::default());
    };
    ($shape:ty { $($role:ident $(: $field:ident)?),+ $(,)? }, $blank:expr $(,)?) => {
        impl $crate::Shape for $shape {
            fn blank() -> Self {
                $blank
            }
            $($crate::condition_shape!(@role $role, $($field)? $role);)+
        }
    };
    // The remaining rules are internal. `@role` makes the accessors of one role, for the first name after the comma.
    (@role type_, $field:ident $($_:ident)?) => { $crate::condition_shape!(@text $field type_ set_type); };
    (@role status, $field:ident $($_:ident)?) => { $crate::condition_shape!(@text $field status set_status); };
    (@role message, $field:ident $($_:ident)?) => { $crate::condition_shape!(@text $field message set_message); };
    (@role reason, $field:ident $($_:ident)?) => {
        $crate::condition_shape!(@text $field reason set_reason);
        fn requires_reason(&self) -> bool {
            $crate::TextField::is_required(&self.$field)
        }
    };
    (@role last_transition_time, $field:ident $($_:ident)?) => {
        $crate::condition_shape!(@time $field transition_time set_transition_time copy_transition_time);
    };
    (@role last_update_time, $field:ident $($_:ident)?) => {
        $crate::condition_shape!(@time $field update_time set_update_time copy_update_time);
    };
    (@role observed_generation, $field:ident $($_:ident)?) => {
        fn observed_generation(&self) -> ::core::option::Option<i64> {
            ::core::convert::From::from(self.$field)
        }
        fn set_observed_generation(&mut self, generation: i64) {
            self.$field = ::core::convert::From::from(generation);
        }
    };
    (@text $field:ident $get:ident $set:ident) => {
        fn $get(&self) -> &str {
            $crate::TextField::as_text(&self.$field)
        }
        fn $set(&mut self, text: &str) {
            self.$field = $crate::TextField::from_text(text);
        }
    };
    (@time $field:ident $get:ident $set:ident $copy:ident) => {
        fn $get(&self) -> ::core::option::Option<$crate::Timestamp> {
            $crate::TimeField::to_time(&self.$field)
        }
        fn $set(&mut self, time: $crate::Timestamp) {
            self.$field = $crate::TimeField::from_time(time);
        }
        fn $copy(&mut self, from: &Self) {
            ::core::clone::Clone::clone_from(&mut self.$field, &from.$field);
        }
    };
    (@role $role:ident, $($_:ident)+) => {
        ::core::compile_error!(::core::concat!(
            "`", ::core::stringify!($role), "` is not a role; the roles are type_, status, reason, message, ",
            "last_transition_time, last_update_time and observed_generation, each with an optional `: field`",
        ));
    };
}
