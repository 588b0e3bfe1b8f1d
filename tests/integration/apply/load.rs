//! Reading sets from YAML and JSON.

use remuda_apply::ObjectSet;
use serde_json::{Value, json};

use super::{config_map, with};

const TWO: &str = "\
# A comment
apiVersion: v1
kind: ConfigMap
metadata:
  name: a
data:
  a: |-
    1
---
---
# Only a comment
---
apiVersion: v1
kind: ConfigMap
metadata: {name: b}
data: {a: '1'}
...
";

fn load(manifest: impl AsRef<[u8]>) -> Value {
    serde_json::to_value(ObjectSet::load(manifest).unwrap().objects().unwrap()).unwrap()
}

#[test]
fn every_way_of_saving_a_manifest_gives_the_same_set() {
    let (a, b) = (config_map("a"), config_map("b"));
    let bare = |object| with(object, json!({"apiVersion": null, "kind": null}));
    let forms = [
        TWO.to_owned(),
        format!("{a}\n---\n{b}"),
        format!("{a:#}\n{b:#}\n").replace("  ", "\t"),
        format!("[{a}, {b}]"),
        format!("apiVersion: v1\nkind: List\nitems:\n- {a}\n- {b}\n"),
        json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [bare(&a), bare(&b)]}).to_string(),
    ];
    for form in forms {
        for saved in [form.replace('\n', "\r\n"), format!("\u{feff}{form}"), form] {
            assert_eq!(load(&saved), json!([a, b]), "{saved}");
        }
    }
    let utf16: Vec<_> = format!("\u{feff}{TWO}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load(utf16), json!([a, b]));
    for empty in ["", "\u{feff}", "---\n# nothing\n", "[]", "{\"kind\": \"List\", \"items\": []}"] {
        assert_eq!(load(empty), json!([]));
    }
}

#[test]
fn scalars_mean_what_they_mean_to_kubectl() {
    let loaded =
        load("{apiVersion: v1, kind: X, metadata: {name: a}, spec: {mode: 0644, y: yes, 80: 2024-01-02}}");
    assert_eq!(loaded[0]["spec"], json!({"mode": 420, "y": true, "80": "2024-01-02"}));
}

#[test]
fn an_error_names_the_document_and_the_line_and_quotes_no_value() {
    let faults = [
        ("kind: Secret\napiVersion: v1\n", 19, "metadata.name is missing"),
        ("metadata: {name: a}\n", 19, "apiVersion is missing"),
        ("hunter2\n", 19, "not a Kubernetes object"),
        ("kind: List\nitems: [{}]\n", 19, "item 1"),
        ("kind: list\nitems: []\n", 19, "not \"List\""),
        ("kind: List\n", 19, "items"),
        ("kind: X\napiVersion: v1\nmetadata: {name: a, labels: {b: 1}}\n", 19, "metadata.labels.b"),
        ("a: 1\nb: hunter2\nb: hunter2\n", 21, "duplicate"),
        ("a: 1\nb: hunter2: x\n", 20, ""),
        ("a: 1\nb: *hunter2\n", 20, ""),
        ("a: 1\nb: !!int hunter2\n", 20, ""),
    ];
    for (fault, line, words) in faults {
        let error = ObjectSet::load(format!("{TWO}---\n{fault}")).unwrap_err();
        assert_eq!((error.document, error.line), (3, line), "{error}");
        assert!(error.problem.contains(words) && !error.problem.contains("hunter2"), "{error}");
    }
    let error = ObjectSet::load(format!("{}\n\n{{}}", config_map("a"))).unwrap_err();
    assert_eq!(error.to_string(), "document 2, line 3: apiVersion is missing");
}

#[test]
fn endless_nesting_and_expansion_are_refused() {
    let mut bomb = "a0: &a0 [x, x]\n".to_owned();
    (1..40).for_each(|n| bomb += &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let head = "apiVersion: v1\nkind: X\nmetadata: {name: a}\n";
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for manifest in [format!("{head}{bomb}"), format!("{head}spec: {deep}"), deep] {
        assert!(ObjectSet::load(manifest).is_err());
    }
    assert_eq!(
        ObjectSet::load(format!("{head}spec: {}{}", "{a: ".repeat(60), "}".repeat(60))).unwrap().len(),
        1
    );
}
