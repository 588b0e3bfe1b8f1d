//! The connection Secret of an object, with its generated password.
//!
//! Each run reads the Secret from the API server. So no stale cache can make a run generate a second password, and the
//! operator needs no permission to list Secrets.

use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;
use remuda_generic::{ControllerOf, HandlerError, Key};

use crate::{Details, Id, details::PASSWORD};

/// Names the object that a Secret belongs to. Unlike an owner reference, it still holds after a restore. On a Secret that
/// has outlived its object, the id of the retained resource follows, so that a new resource cannot overwrite it.
const OWNER: &str = "remuda-external/owner";
/// Marks a Secret whose password the provider may not have yet.
const UNSENT: &str = "remuda-external/password-unsent";

/// A connection Secret during one run. Entries are added and changed, and never removed.
#[derive(Default)]
pub(crate) struct Connection {
    pub details: Details,
    pub is_password_unsent: bool,
    /// The Secret gets no owner reference, and so outlives its object.
    pub is_retained: bool,
    /// `None` if the handler has no connection Secret.
    target: Option<Target>,
}

struct Target {
    secrets: ControllerOf<Secret>,
    /// As it is stored. It has no resourceVersion if it does not exist yet.
    stored: Secret,
    owner: OwnerReference,
}

impl Connection {
    /// Reads the Secret `key`, and fails unless it belongs to `owner`, or was retained for the resource `id`.
    pub async fn read(
        secrets: &ControllerOf<Secret>,
        key: &Key,
        owner: OwnerReference,
        id: Option<Id>,
    ) -> Result<Self, HandlerError> {
        let (namespace, ours) = (key.namespace().unwrap_or_default(), owner_value(&owner, None));
        let is_ours = |found: &String| *found == ours || *found == owner_value(&owner, id.as_ref());
        let stored = match secrets.get(namespace, key.name()).await {
            Ok(stored) if stored.annotations().get(OWNER).is_some_and(is_ours) => stored,
            Ok(_) => {
                let message = format!(
                    "the Secret {key} is somebody else's, or is for a retained resource that this object has not adopted; \
                     choose another name, or, if the operator may overwrite and delete it, annotate it with {OWNER}={ours}"
                );
                return Err(HandlerError::from(message).with_reason("SecretTaken"));
            }
            Err(error) if error.is_not_found() => {
                let mut new = Secret::default();
                (new.metadata.namespace, new.metadata.name) =
                    (Some(namespace.into()), Some(key.name().into()));
                new
            }
            Err(error) => return Err(error.into()),
        };
        let entries = stored.data.iter().flatten();
        let details =
            entries.filter_map(|(key, value)| Some((key, str::from_utf8(&value.0).ok()?))).collect();
        let is_password_unsent = stored.annotations().contains_key(UNSENT);
        let target = Some(Target { secrets: secrets.clone(), stored, owner });
        Ok(Self { details, is_password_unsent, is_retained: false, target })
    }

    /// Generates a password unless there is one: 32 letters and digits, which need no escaping anywhere.
    pub fn ensure_password(&mut self) -> Result<(), HandlerError> {
        if self.details.get(PASSWORD).is_none_or(str::is_empty) {
            let mut password = String::new();
            while password.len() < 32 {
                let usable = random::<64>()?.into_iter().filter(u8::is_ascii_alphanumeric);
                password.extend(usable.map(char::from).take(32 - password.len()));
            }
            self.details.0.insert(PASSWORD.into(), password);
            self.is_password_unsent = true;
        }
        Ok(())
    }

    /// Writes the Secret if it differs.
    pub async fn save(&mut self) -> Result<(), HandlerError> {
        let Some(target) = self.target.as_mut().filter(|_| !self.details.0.is_empty()) else { return Ok(()) };
        let mut wanted = target.stored.clone();
        let entries =
            self.details.0.iter().map(|(key, value)| (key.clone(), ByteString(value.clone().into())));
        wanted.data.get_or_insert_default().extend(entries);
        wanted.annotations_mut().remove(UNSENT);
        wanted.annotations_mut().extend(self.is_password_unsent.then(|| (UNSENT.into(), "true".into())));
        target.write(wanted, self.is_retained, None).await
    }

    /// Leaves the Secret behind for the resource `id`, as its object goes.
    pub async fn retain_for(&mut self, id: Option<Id>) -> Result<(), HandlerError> {
        let Some(target) = self.target.as_mut().filter(|it| it.stored.uid().is_some()) else { return Ok(()) };
        target.write(target.stored.clone(), true, id).await
    }
}

impl Target {
    async fn write(
        &mut self,
        mut wanted: Secret,
        is_retained: bool,
        id: Option<Id>,
    ) -> Result<(), HandlerError> {
        let Self { secrets, stored, owner } = self;
        wanted.annotations_mut().insert(OWNER.into(), owner_value(owner, id.as_ref()));
        if wanted.owner_references().contains(owner) == is_retained {
            let references = wanted.owner_references_mut();
            references.retain(|other| other.kind != owner.kind || other.name != owner.name);
            references.extend((!is_retained).then(|| owner.clone()));
        }
        if wanted != *stored {
            *stored = match wanted.uid() {
                Some(_) => secrets.update(&wanted).await?,
                None => secrets.create(&wanted).await?,
            };
        }
        Ok(())
    }
}

/// The value of the annotation [`OWNER`].
fn owner_value(OwnerReference { kind, name, .. }: &OwnerReference, retained: Option<&Id>) -> String {
    retained.map_or_else(|| format!("{kind}/{name}"), |id| format!("{kind}/{name}/{id}"))
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], HandlerError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| format!("cannot get random bytes: {error}"))?;
    Ok(bytes)
}
