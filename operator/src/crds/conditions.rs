//! Keys the lists of conditions in a CRD by `type`. No I/O.
//!
//! The API server then refuses two conditions of one type, and a server-side apply of one condition leaves the others.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};

/// Keys each list named `conditions`, at any depth of the status, whose items have a `type` and a `status`. A list that
/// has a list type already stays as it is.
pub(crate) fn key_conditions(crd: &mut CustomResourceDefinition) {
    let statuses = crd.spec.versions.iter_mut().filter_map(|version| {
        version.schema.as_mut()?.open_api_v3_schema.as_mut()?.properties.as_mut()?.get_mut("status")
    });
    statuses.for_each(key_lists_in);
}

fn key_lists_in(schema: &mut JSONSchemaProps) {
    for (name, field) in schema.properties.iter_mut().flatten() {
        if name == "conditions" {
            key_by_type(field);
        }
        key_lists_in(field);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        key_lists_in(items);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        key_lists_in(values);
    }
}

fn key_by_type(list: &mut JSONSchemaProps) {
    let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut list.items else { return };
    // The API server refuses a keyed list whose items may be null.
    if list.x_kubernetes_list_type.is_some() || item.nullable == Some(true) {
        return;
    }
    let fields = item.properties.as_mut().filter(|fields| fields.contains_key("status"));
    let key = fields.and_then(|fields| fields.get_mut("type"));
    let Some(key) = key.filter(|key| key.type_.as_deref() == Some("string")) else { return };
    key.nullable = None;
    let required = item.required.get_or_insert_default();
    if !required.iter().any(|name| name == "type") {
        required.push("type".to_owned());
    }
    list.x_kubernetes_list_type = Some("map".to_owned());
    list.x_kubernetes_list_map_keys = Some(vec!["type".to_owned()]);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn keyed(fields: &Value) -> Value {
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"properties": fields}}});
        let mut crd = serde_json::from_value(json!({"spec": {"versions": [version]}})).unwrap();
        key_conditions(&mut crd);
        json!(crd.spec.versions[0].schema)["openAPIV3Schema"]["properties"].take()
    }

    fn list_of(fields: Value) -> Value {
        json!({"type": "array", "items": {"type": "object", "properties": fields}})
    }

    #[test]
    fn conditions_are_keyed_at_any_depth_of_the_status() {
        let everywhere = |list: Value| {
            let holder = json!({"properties": {"conditions": list}});
            let (in_list, in_map) = (json!({"items": holder}), json!({"additionalProperties": holder}));
            json!({"status": {"properties": {"conditions": list, "nodes": in_list, "zones": in_map}}})
        };
        let given = list_of(json!({"type": {"type": "string", "nullable": true}, "status": {}}));
        let mut expected = list_of(json!({"type": {"type": "string"}, "status": {}}));
        expected["items"]["required"] = json!(["type"]);
        expected["x-kubernetes-list-type"] = json!("map");
        expected["x-kubernetes-list-map-keys"] = json!(["type"]);
        assert_eq!(keyed(&everywhere(given)), everywhere(expected));
    }

    #[test]
    fn other_lists_stay_as_they_are() {
        let conditions = list_of(json!({"type": {"type": "string"}, "status": {}}));
        let (mut atomic, mut with_nulls) = (conditions.clone(), conditions.clone());
        atomic["x-kubernetes-list-type"] = json!("atomic");
        with_nulls["items"]["nullable"] = json!(true);
        for (part, name, list) in [
            ("spec", "conditions", conditions.clone()),
            ("status", "history", conditions),
            ("status", "conditions", atomic),
            ("status", "conditions", with_nulls),
            ("status", "conditions", list_of(json!({"type": {"type": "string"}}))),
            ("status", "conditions", list_of(json!({"type": {"type": "object"}, "status": {}}))),
        ] {
            let fields = json!({part: {"properties": {name: list}}});
            assert_eq!(keyed(&fields), fields);
        }
    }
}
