//! [`External`], the trait that an author implements, and the types in its calls.

use std::{fmt, ops::Deref, time::Duration};

use async_trait::async_trait;
use remuda_generic::{HandlerError, Kind, apply::Readiness};
use serde::{Deserialize, Serialize};

use crate::{Details, Result};

/// The calls to a provider, for the resource that belongs to one object.
///
/// `observe` and `find` get 30 s. The other calls run in the background, and may take up to the
/// [`call_timeout`](crate::ExternalHandler::call_timeout). Any call may return [`throttled`](crate::throttled).
#[async_trait]
pub trait External: Send + Sync + 'static {
    /// The Kubernetes kind.
    type Object: Kind;
    /// What the provider says about one resource.
    type Resource: Send + Sync + 'static;

    /// How to find out what became of a create that gave no answer.
    fn recovery(&self, object: &Self::Object) -> Recovery;

    /// What may be done to the object's resource.
    fn policy(&self, _object: &Self::Object) -> Policy {
        Policy::Delete
    }

    /// Reads the resource. Return `None` only if the provider says that it does not exist.
    async fn observe(
        &self,
        object: &Self::Object,
        id: &Id,
        secret: &Details,
    ) -> Result<Option<Observed<Self::Resource>>>;

    /// Creates the resource with one request. Leave any further step to `update`, which runs once the id is safe.
    async fn create(
        &self,
        object: &Self::Object,
        token: &Token,
        secret: &Details,
    ) -> Result<Created, CreateError>;

    /// Makes the resource match the object, and gives it the password in `secret` if there is one. It may be repeated.
    async fn update(&self, object: &Self::Object, found: &Self::Resource, secret: &Details) -> Result<()>;

    /// Deletes the resource, or starts to. It may be repeated while `observe` still finds the resource.
    async fn delete(&self, object: &Self::Object, found: &Self::Resource) -> Result<()>;

    /// For [`Recovery::Tag`]: the ids of the resources that were created with `token`.
    async fn find(&self, _object: &Self::Object, _token: &Token) -> Result<Vec<Id>> {
        Err(HandlerError::terminal("Recovery::Tag needs the operator to implement External::find"))
    }
}

/// How the resource of a create is found if its id was not saved, as after a timeout or a crash.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// You choose the id beforehand. While a create is open, a resource with that id counts as the object's own, so
    /// `create` must return "it already exists" as [`CreateError::Refused`].
    Name(Id),
    /// `create` sends the [`Token`] as an idempotency key, so that a repeat returns the same resource.
    Token {
        /// How long the provider remembers a key. After that, a person has to look.
        valid_for: Duration,
    },
    /// `create` puts the [`Token`] on the resource, as a tag or in its name, and [`External::find`] searches for it.
    Tag,
    /// The provider offers none of these, so a person has to look.
    Manual,
}

/// What may be done to a resource.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Policy {
    /// The resource is created, updated, and deleted with its object.
    #[default]
    Delete,
    /// The resource is created and updated. It stays, with its Secret, when the object is deleted.
    Retain,
    /// The resource is only read.
    Observe,
}

macro_rules! text_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(String);

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

text_type! {
    /// All that is needed to find a resource again. Include its region or server if the spec can change that.
    ///
    /// The id is shown in the object, so it must not be secret. It can come from an annotation, so escape it in a URL.
    Id
}

text_type! {
    /// A random UUID that identifies one attempt to create a resource. It is saved in the object before the create.
    Token
}

/// A resource that exists.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Observed<R> {
    /// What `update`, `delete` and the [status function](crate::ExternalHandler::status) get.
    pub resource: R,
    /// Whether the resource matches the object's spec.
    pub is_up_to_date: bool,
    /// What the condition `Ready` says.
    pub readiness: Readiness,
    /// What goes into the connection Secret.
    pub details: Details,
}

impl<R> Observed<R> {
    /// A resource that is ready for use. Unless it `is_up_to_date`, it is updated.
    pub fn new(resource: R, is_up_to_date: bool) -> Self {
        Self { resource, is_up_to_date, readiness: Readiness::Ready, details: Details::default() }
    }

    /// The provider is still working on the resource. It is polled often, and not updated until that has ended.
    #[must_use]
    pub fn in_progress(self, message: impl Into<String>) -> Self {
        Self { readiness: Readiness::InProgress(message.into()), ..self }
    }

    /// The resource cannot be used. It is still updated if it differs from the spec.
    #[must_use]
    pub fn failed(self, message: impl Into<String>) -> Self {
        Self { readiness: Readiness::Failed(message.into()), ..self }
    }

    /// Adds an entry to the connection Secret, such as the host.
    #[must_use]
    pub fn with_detail(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.details.0.insert(key.into(), value.into());
        self
    }
}

/// A resource that was created.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Created {
    /// The resource's id.
    pub id: Id,
    /// What goes into the connection Secret.
    pub details: Details,
}

impl Created {
    /// The resource with this id.
    pub fn new(id: impl Into<Id>) -> Self {
        Self { id: id.into(), details: Details::default() }
    }

    /// Adds an entry to the connection Secret that only a create returns. A crash just then loses it, so prefer a
    /// [generated password](crate::ExternalHandler::generate_password) where the provider takes one.
    #[must_use]
    pub fn with_detail(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.details.0.insert(key.into(), value.into());
        self
    }
}

/// Why a create returned no id. `?` gives `Unknown`, which never leads to a second resource.
#[derive(Debug)]
pub enum CreateError {
    /// It is certain that this call created nothing, as after most answers from 400 to 499.
    Refused(HandlerError),
    /// The call may have created the resource, as after a timeout or an answer of 500.
    Unknown(HandlerError),
}

impl<E> From<E> for CreateError
where
    HandlerError: From<E>,
{
    fn from(error: E) -> Self {
        Self::Unknown(error.into())
    }
}
