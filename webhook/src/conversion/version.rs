//! The typed part of a conversion: one version's way to another, on JSON bodies.

use std::{fmt, panic::catch_unwind};

use kube::core::ApiResource;
use remuda_generic::Kind;
use serde_json::{Value, json};

use super::{partial, split};

#[derive(Clone)]
pub(super) struct Version {
    pub api: ApiResource,
    to_other: fn(Value) -> Result<Value, String>,
    to_itself: fn(Value) -> Option<Value>,
}

impl Version {
    pub fn new<K: Kind, Other: Kind + TryFrom<K, Error: fmt::Display>>() -> Self {
        Self {
            api: ApiResource::erase::<K>(&()),
            to_other: |object| {
                let object = partial::decode::<K>(object).map_err(|error| error.to_string())?;
                let other = Other::try_from(object).map_err(|error| error.to_string())?;
                serde_json::to_value(other).map_err(|error| error.to_string())
            },
            to_itself: |object| serde_json::to_value(partial::decode::<K>(object).ok()?).ok(),
        }
    }

    pub fn crd(&self) -> String {
        format!("{}.{}", self.api.plural, self.api.group)
    }

    /// What the user's function alone makes of `body`.
    pub fn convert(&self, metadata: &Value, body: &Value) -> Result<Value, String> {
        let object = self.object(metadata.clone(), body);
        let to_other = self.to_other;
        let converted = catch_unwind(move || to_other(object)).map_err(|_| {
            "it panicked; the panic's message is on the webhook's standard error".to_owned()
        })??;
        Ok(split(converted)?.1)
    }

    /// Drops the fields that are null, unless the type can tell, as it can in free-form JSON.
    pub fn without_nulls(&self, body: Value) -> Value {
        let mut stripped = body.clone();
        strip_nulls(&mut stripped);
        let to_itself = self.to_itself;
        let typed = |body: &Value| {
            let object = self.object(json!({}), body);
            catch_unwind(move || to_itself(object)).ok().flatten()
        };
        if stripped == body || typed(&stripped) == typed(&body) { stripped } else { body }
    }

    fn object(&self, metadata: Value, body: &Value) -> Value {
        let mut object = body.clone();
        object["apiVersion"] = self.api.api_version.as_str().into();
        object["kind"] = self.api.kind.as_str().into();
        object["metadata"] = metadata;
        object
    }
}

fn strip_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(strip_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(strip_nulls),
        _ => {}
    }
}
