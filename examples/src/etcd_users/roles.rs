//! The calls for an EtcdRole.

use base64::{Engine, engine::general_purpose::STANDARD};
use remuda_external::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    api::{Access, EtcdRole},
    client::Etcd,
    create_error, in_own_namespace, name_in_etcd,
};

pub struct Roles(pub Etcd);

#[derive(Deserialize)]
pub struct Role {
    #[serde(skip)]
    name: String,
    #[serde(default, rename = "perm")]
    ranges: Vec<Range>,
}

/// Access to a range of keys, which are in base64. etcd leaves out the access `READ`.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Range {
    #[serde(rename = "permType", skip_serializing_if = "Option::is_none")]
    access: Option<String>,
    key: String,
    range_end: String,
}

fn wanted_range(role: &EtcdRole) -> Range {
    let prefix = format!("/{}/{}", role.namespace().unwrap_or_default(), role.spec.prefix);
    let mut end = prefix.clone().into_bytes();
    // UTF-8 never has the byte 255, so this cannot overflow.
    end.last_mut().into_iter().for_each(|last| *last += 1);
    let access = match role.spec.access {
        Access::Read => None,
        Access::Write => Some("WRITE".into()),
        Access::ReadWrite => Some("READWRITE".into()),
    };
    Range { access, key: STANDARD.encode(prefix), range_end: STANDARD.encode(end) }
}

#[async_trait]
impl External for Roles {
    type Object = EtcdRole;
    type Resource = Role;

    fn recovery(&self, role: &EtcdRole) -> Recovery {
        Recovery::Name(name_in_etcd(role, &role.name_any()).into())
    }

    async fn observe(&self, role: &EtcdRole, id: &Id, _: &Details) -> Result<Option<Observed<Role>>> {
        let name = in_own_namespace(role, id)?;
        let found = self.0.root().await?.get("auth/role/get", json!({"role": name})).await?;
        let Some(Role { ranges, .. }) = found else { return Ok(None) };
        let is_up_to_date = ranges == [wanted_range(role)];
        Ok(Some(Observed::new(Role { name, ranges }, is_up_to_date)))
    }

    async fn create(&self, role: &EtcdRole, _: &Token, _: &Details) -> Result<Created, CreateError> {
        let name = name_in_etcd(role, &role.name_any());
        let root = self.0.root().await.map_err(|error| CreateError::Refused(error.into()))?;
        root.call("auth/role/add", json!({"name": name})).await.map_err(create_error)?;
        Ok(Created::new(name))
    }

    async fn update(&self, role: &EtcdRole, found: &Role, _: &Details) -> Result<()> {
        let (root, wanted) = (self.0.root().await?, wanted_range(role));
        // A grant replaces the access to the same range.
        root.call("auth/role/grant", json!({"name": found.name, "perm": wanted})).await?;
        for Range { key, range_end, .. } in &found.ranges {
            if (key, range_end) != (&wanted.key, &wanted.range_end) {
                root.call(
                    "auth/role/revoke",
                    json!({"role": found.name, "key": key, "range_end": range_end}),
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn delete(&self, _: &EtcdRole, found: &Role) -> Result<()> {
        self.0.root().await?.call("auth/role/delete", json!({"role": found.name})).await?;
        Ok(())
    }
}
