//! The Markdown reference of CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use remuda_operator::ApiReference;
use serde_json::{Value, json};

use super::crds::{object, strings, version, with};
use crate::controllers::from_json;

fn crd(versions: &[Value]) -> CustomResourceDefinition {
    let names = json!({"kind": "Gadget", "plural": "gadgets", "shortNames": ["gd"]});
    from_json(json!({"spec": {"group": "a.io", "scope": "Namespaced", "names": names, "versions": versions}}))
}

#[test]
fn each_served_version_has_a_table_for_each_object() {
    let port =
        json!({"x-kubernetes-int-or-string": true, "anyOf": [{"type": "integer"}, {"type": "string"}]});
    let choice = json!({"oneOf": [{"required": ["port"]}, {"required": ["host"]}]});
    let spec = object(json!({
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "How it\nruns.\n\nOr:\n- not"},
        "size": {"type": "integer", "minimum": 0, "exclusiveMinimum": true, "maximum": 9, "nullable": true},
        "tags": {"type": "array", "maxItems": 3, "items": {"type": "string", "pattern": "^[a-z]+$"}},
        "targets": {"type": "object", "additionalProperties": with(object(json!({"port": port})), choice)},
    }));
    let rule = json!({"rule": "self.size > 1", "message": "too small"});
    let spec = with(spec, json!({"required": ["size"], "x-kubernetes-validations": [rule]}));
    let conditions = json!({"type": "array", "items": strings(&["status", "type"])});
    let status = object(json!({"status": object(json!({"conditions": conditions}))}));
    let root = with(status, json!({"description": "A small machine."}));
    let extras = json!({"schema": {"openAPIV3Schema": root}, "subresources": {"status": {}}});
    let versions = [
        with(version("v1", true, spec), extras),
        with(
            version("v1beta1", false, json!({"x-kubernetes-preserve-unknown-fields": true})),
            json!({"deprecated": true}),
        ),
        with(version("v1alpha1", false, strings(&["a"])), json!({"served": false})),
    ];
    let page = ApiReference::new([crd(&versions), crd(&versions)]).to_string();
    assert_eq!(page, include_str!("reference.md"), "{page}");
}

#[test]
fn text_from_a_schema_stays_text() {
    let text =
        "1. a|b \\| `c`\r\n\n# <b>&amp; [d](e) ![f] *g* _h_ ~i~ $j$ {{k}} https://l.example www.m.example";
    let field = json!({
        "type": "string", "description": text, "pattern": text, "default": text, "enum": [text],
        "x-kubernetes-validations": [{"rule": text, "message": text}],
    });
    let spec =
        object(json!({text: object(json!({text: field})), "a-b": strings(&["c"]), "a_b": strings(&["c"])}));
    let extras = json!({"deprecated": true, "deprecationWarning": text, "schema": {"openAPIV3Schema": {"description": text}}});
    let page = ApiReference::new([crd(&[with(version("v1", true, spec), extras)])]).to_string();

    for markup in [
        "`c`\r", "<b>", "&amp;", "[d]", "*g*", "_h_", "~i~", "$j$", "{{", "://", "www.", "\n1.", "\n# <",
        "\\",
    ] {
        assert!(!page.contains(markup), "{markup} in {page}");
    }
    for row in page.lines().filter(|line| line.contains('|')) {
        assert!(row.starts_with('|') && row.ends_with('|') && row.matches('|').count() == 7, "{row}");
    }
    assert!(page.contains("\n1&#46; a&#124;b &#92;&#124; &#96;c&#96;<br><br>&#35; &#60;b&#62;"), "{page}");
    let links = page.split("](#").skip(1).map(|rest| rest.split_once(')').unwrap().0);
    let targets = Vec::from_iter(links.map(|link| page.matches(&format!("<a id=\"{link}\">")).count()));
    assert_eq!(targets, [1; 9]);
}
