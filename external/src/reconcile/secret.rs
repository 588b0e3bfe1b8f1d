//! Reads and writes the connection Secret during a run.

use remuda_generic::{Kind, condition::HasConditions, prelude::*, rest::ErrorKind};

use super::Reconcile;
use crate::{Policy, connection::Connection};

impl<K: Kind, R: Send + Sync + 'static, S: HasConditions + 'static> Reconcile<'_, K, R, S> {
    /// The connection Secret, which is read once in a run.
    pub(super) async fn connection(&mut self) -> Result<&mut Connection, HandlerError> {
        if self.connection.is_none() {
            self.connection = Some(self.read_connection().await?);
        }
        Ok(self.connection.get_or_insert_default())
    }

    async fn read_connection(&mut self) -> Result<Connection, HandlerError> {
        let options = &self.handler.options;
        let Some((name, owner)) = options.secret_name.as_ref().zip(self.object.controller_owner_ref(&()))
        else {
            return Ok(Connection::default());
        };
        let key = Key::new(self.key.namespace().or(options.secret_namespace.as_deref()), &name(&self.object));
        let id =
            self.record.id.clone().or_else(|| self.id_to_adopt()).filter(|_| self.policy != Policy::Observe);
        let mut connection = match Connection::read(&self.handler.secrets, &key, owner, id).await {
            // A Secret that is somebody else's, or whose name is invalid, must not hold up a deletion.
            Err(error) if self.is_deleted() && is_permanent(&error) => Connection::default(),
            read => read?,
        };
        connection.details.0.extend(self.memory.unsaved_details.0.clone());
        let sent = self.memory.sent_password.as_deref();
        connection.is_password_unsent &= sent.is_none() || sent != connection.details.password().ok();
        connection.is_retained = self.policy == Policy::Retain;
        if options.generates_password && self.policy != Policy::Observe {
            connection.ensure_password()?;
        }
        Ok(connection)
    }

    pub(super) async fn save_connection(&mut self) -> Result<(), HandlerError> {
        if !self.is_deleted() {
            self.connection().await?.save().await?;
            (self.memory.unsaved_details, self.memory.sent_password) = Default::default();
        }
        Ok(())
    }
}

/// Whether a retry would not help to read the Secret.
fn is_permanent(error: &HandlerError) -> bool {
    error.find::<ClientError>().is_none_or(|error| matches!(error.kind(), ErrorKind::Invalid(_)))
}
