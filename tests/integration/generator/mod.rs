//! `remuda-gen`: the program, the types that it writes, and other projects' CRDs.

mod objects;
mod program;
mod published;
mod types;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;

use crate::controllers::from_json;

const AWKWARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/crds/awkward.yaml");

fn awkward_json() -> Vec<Value> {
    let mut documents: Vec<Value> =
        serde_saphyr::from_multiple(&std::fs::read_to_string(AWKWARD).unwrap()).unwrap();
    documents.retain(|document| document["kind"] == "CustomResourceDefinition");
    documents
}

fn awkward_crds() -> Vec<CustomResourceDefinition> {
    awkward_json().into_iter().map(from_json).collect()
}
