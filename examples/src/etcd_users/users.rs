//! The calls for an EtcdUser.

use std::collections::BTreeSet;

use remuda_external::prelude::*;
use serde::Deserialize;
use serde_json::json;

use super::{api::EtcdUser, client::Etcd, create_error, in_own_namespace, name_in_etcd};

pub struct Users(pub Etcd);

#[derive(Deserialize)]
pub struct User {
    #[serde(skip)]
    name: String,
    #[serde(default)]
    roles: BTreeSet<String>,
}

fn wanted_roles(user: &EtcdUser) -> BTreeSet<String> {
    user.spec.roles.iter().map(|role| name_in_etcd(user, role)).collect()
}

#[async_trait]
impl External for Users {
    type Object = EtcdUser;
    type Resource = User;

    fn recovery(&self, user: &EtcdUser) -> Recovery {
        Recovery::Name(name_in_etcd(user, &user.name_any()).into())
    }

    fn policy(&self, user: &EtcdUser) -> Policy {
        if user.spec.retain { Policy::Retain } else { Policy::Delete }
    }

    async fn observe(&self, user: &EtcdUser, id: &Id, secret: &Details) -> Result<Option<Observed<User>>> {
        let name = in_own_namespace(user, id)?;
        let found = self.0.root().await?.get("auth/user/get", json!({"name": name})).await?;
        let Some(User { roles, .. }) = found else { return Ok(None) };
        let has_password = self.0.log_in(&name, secret.get("password").unwrap_or_default()).await?.is_some();
        let is_up_to_date = has_password && roles == wanted_roles(user);
        Ok(Some(
            Observed::new(User { name: name.clone(), roles }, is_up_to_date).with_detail("username", name),
        ))
    }

    /// The roles take further requests, so `update` grants them.
    async fn create(&self, user: &EtcdUser, _: &Token, secret: &Details) -> Result<Created, CreateError> {
        let name = name_in_etcd(user, &user.name_any());
        let root = self.0.root().await.map_err(|error| CreateError::Refused(error.into()))?;
        root.call("auth/user/add", json!({"name": name, "password": secret.password()?}))
            .await
            .map_err(create_error)?;
        Ok(Created::new(name))
    }

    async fn update(&self, user: &EtcdUser, found: &User, secret: &Details) -> Result<()> {
        let (root, wanted, User { name, roles }) = (self.0.root().await?, wanted_roles(user), found);
        // A change of the password ends the user's sessions, so it is made only if the password differs.
        if self.0.log_in(name, secret.password()?).await?.is_none() {
            root.call("auth/user/changepw", json!({"name": name, "password": secret.password()?})).await?;
        }
        for role in roles.difference(&wanted) {
            root.call("auth/user/revoke", json!({"name": name, "role": role})).await?;
        }
        for role in wanted.difference(roles) {
            root.call("auth/user/grant", json!({"user": name, "role": role})).await?;
        }
        Ok(())
    }

    async fn delete(&self, _: &EtcdUser, found: &User) -> Result<()> {
        self.0.root().await?.call("auth/user/delete", json!({"name": found.name})).await?;
        Ok(())
    }
}
