//! Builds the JSON body of a create or an update, keeping stored fields that the Rust type does not know.

use std::collections::BTreeMap;

use kube::core::ApiResource;
use remuda_rest::{DecodeError, decode, decode_object};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{
    Object,
    lossless::{restore, restore_unknown},
};

/// An object's top-level fields, each as JSON text. Only a field that was edited is parsed into a tree.
#[derive(Serialize)]
pub(crate) struct Document(BTreeMap<String, Box<RawValue>>);

fn encode(value: &impl Serialize) -> Result<Box<RawValue>, DecodeError> {
    to_raw_value(value).map_err(|error| DecodeError::new(".", &error))
}

fn fields(json: &[u8]) -> Result<BTreeMap<String, &RawValue>, DecodeError> {
    decode(json)
}

fn text(json: &RawValue) -> &[u8] {
    json.get().as_bytes()
}

impl Document {
    pub fn of(object: &impl Serialize) -> Result<Self, DecodeError> {
        decode(text(&encode(object)?)).map(Self)
    }

    /// `edited`, plus the fields of `stored` that `K` drops when it decodes.
    pub fn over<K: Object>(stored: &[u8], edited: &K) -> Result<Self, DecodeError> {
        let (known, edited) = (encode(&decode_object::<K>(stored)?)?, encode(edited)?);
        if known.get() == edited.get() {
            return decode(stored).map(Self);
        }
        let known = fields(text(&known))?;
        let mut edited = fields(text(&edited))?;
        let mut kept = BTreeMap::new();
        for (field, stored) in fields(stored)? {
            let value = match (known.get(&field), edited.remove(&field)) {
                (Some(_), None) => continue,
                (None, None) => stored.to_owned(),
                (Some(known), Some(edited)) if known.get() == edited.get() => stored.to_owned(),
                (Some(known), Some(edited)) => {
                    encode(&restore(decode(text(stored))?, &decode(text(known))?, decode(text(edited))?))?
                }
                (None, Some(edited)) => {
                    encode(&restore_unknown(decode(text(stored))?, decode(text(edited))?))?
                }
            };
            kept.insert(field, value);
        }
        kept.extend(edited.into_iter().map(|(field, added)| (field, added.to_owned())));
        Ok(Self(kept))
    }

    pub fn has_kind(&self) -> bool {
        self.0.contains_key("kind")
    }

    pub fn set_kind(&mut self, api: &ApiResource) -> Result<(), DecodeError> {
        self.0.insert("apiVersion".into(), encode(&api.api_version)?);
        self.0.insert("kind".into(), encode(&api.kind)?);
        Ok(())
    }

    pub fn decode<K: Object>(&self) -> Result<K, DecodeError> {
        decode_object(text(&encode(self)?))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;
    use kube::api::DynamicObject;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn unknown_fields_stay_in_the_edited_parts_and_in_the_others() {
        let stored = json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "x": 1, "metadata": {"name": "a", "x": 2},
            "spec": {"replicas": 1, "selector": {}, "template": {"x": 3}}, "status": {"x": 4},
        });
        let edit = |stored: &Value, edit: fn(&mut Deployment)| {
            let mut object = serde_json::from_value(stored.clone()).unwrap();
            edit(&mut object);
            serde_json::to_value(Document::over(stored.to_string().as_bytes(), &object).unwrap()).unwrap()
        };
        assert_eq!(edit(&stored, |_| {}), stored);

        let mut expected = stored.clone();
        expected["spec"]["replicas"] = 2.into();
        assert_eq!(edit(&stored, |object| object.spec.as_mut().unwrap().replicas = Some(2)), expected);
        let mut bare = stored.clone();
        bare.as_object_mut().unwrap().remove("status");
        assert_eq!(edit(&stored, |object| object.status = None), bare);
        assert_eq!(edit(&bare, |object| object.status = Some(Default::default()))["status"], json!({}));
    }

    #[test]
    fn a_float_keeps_its_last_digit_whether_it_is_edited_or_not() {
        let stored = r#"{"metadata":{},"status":{"a":0.09090909090909091,"b":0}}"#;
        let mut object: DynamicObject = decode(stored.as_bytes()).unwrap();
        object.data["status"]["b"] = (1.0 / 11.0).into();
        let sent = Document::over(stored.as_bytes(), &object).unwrap();
        assert_eq!(encode(&sent).unwrap().get().matches(":0.09090909090909091").count(), 2);
    }
}
