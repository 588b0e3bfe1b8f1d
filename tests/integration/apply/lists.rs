//! Holds the table of keyed lists against the server's OpenAPI documents.

use kube::core::GroupVersionKind;
use remuda_apply::{ListRule, list_rule};
use serde_json::Value;

use crate::support::env;

struct Walk<'a> {
    schemas: &'a Value,
    gvk: GroupVersionKind,
    keyed: usize,
    wrong: Vec<String>,
}

impl<'a> Walk<'a> {
    fn target(&self, schema: &'a Value) -> &'a Value {
        let reference = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str());
        reference.map_or(schema, |reference| &self.schemas[reference.rsplit('/').next().unwrap()])
    }

    fn visit(&mut self, schema: &'a Value, path: &[&str]) {
        let fields = self.target(schema)["properties"].as_object().into_iter().flatten();
        for (name, field) in fields.filter(|(name, _)| !path.is_empty() || *name != "status") {
            let path = [path, &[name]].concat();
            if field["type"] != "array" {
                // A CRD's schema contains itself.
                if name != "openAPIV3Schema" {
                    self.visit(field, &path);
                }
                continue;
            }
            let merges =
                field["x-kubernetes-patch-strategy"].as_str().is_some_and(|how| how.contains("merge"));
            let expected = merges.then(|| field["x-kubernetes-patch-merge-key"].as_str());
            // Platforms append their own pull secrets, though the server would replace the list.
            let is_shared = self.gvk.kind == "ServiceAccount" && name == "imagePullSecrets";
            let expected = expected.or(is_shared.then_some(Some("name")));
            let actual = match list_rule(&self.gvk, &path) {
                ListRule::Whole => None,
                ListRule::ByValue => Some(None),
                ListRule::ByField(key) | ListRule::ByPort(key) => Some(Some(key)),
            };
            if actual != expected {
                self.wrong.push(format!(
                    "{} {}: {actual:?}, not {expected:?}",
                    self.gvk.kind,
                    path.join(".")
                ));
            }
            if merges {
                self.keyed += 1;
                self.visit(&field["items"], &path);
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_built_in_list_merges_as_the_server_says() {
    let client = env().await.client().unwrap();
    let get = async |path: &str| -> Value {
        client.request(http::Request::get(path).body(Vec::new()).unwrap()).await.unwrap()
    };
    let (mut keyed, mut wrong) = (0, Vec::new());
    let index = get("/openapi/v3").await;
    let built_in = |path: &&String| match path.split('/').collect::<Vec<_>>()[..] {
        ["api", _] => true,
        ["apis", group, _] => !group.contains('.') || group.ends_with(".k8s.io"),
        _ => false,
    };
    for path in index["paths"].as_object().unwrap().keys().filter(built_in) {
        let document = get(&format!("/openapi/v3/{path}")).await;
        let schemas = &document["components"]["schemas"];
        for schema in schemas.as_object().into_iter().flat_map(|schemas| schemas.values()) {
            let Ok(gvk) = serde_json::from_value(schema["x-kubernetes-group-version-kind"][0].clone()) else {
                continue;
            };
            if schema["properties"]["metadata"].to_string().contains("ObjectMeta") {
                let mut walk = Walk { schemas, gvk, keyed: 0, wrong: Vec::new() };
                walk.visit(schema, &[]);
                keyed += walk.keyed;
                wrong.extend(walk.wrong);
            }
        }
    }
    assert_eq!(wrong, Vec::<String>::new());
    assert!(keyed > 300, "only {keyed} keyed lists were checked");
}
