//! Reading sets from YAML and JSON.

use remuda_apply::ObjectSet;
use serde_json::{Value, json};

use super::{Bench, config_map, with};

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
    assert_eq!(load(format!("\u{feff}{a}\n---\n\u{feff}# Another file\n{b}")), json!([a, b]));
    let utf16: Vec<_> = format!("\u{feff}{a}{b}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    assert_eq!(load(utf16), json!([a, b]));
}

#[test]
fn the_empty_set_must_be_written_out() {
    for nothing in [
        "",
        " \r\n\t\n",
        "\u{feff}",
        "# a\n",
        "---",
        "---\n# a\n---\n...\n",
        "null",
        "~\n---\nnull",
        "kind: List\nitems:\n# none\n",
    ] {
        let error = ObjectSet::load(nothing).unwrap_err();
        assert!(error.problem.contains("write []"), "{nothing:?}: {error}");
    }
    for empty in ["[]", "# a\n---\n[]\n---\n", "{\"kind\": \"List\", \"items\": []}", "kind: List\nitems: []"]
    {
        assert_eq!(load(empty), json!([]));
    }
}

/// The expected values are those that kubectl 1.34 stores.
#[test]
fn yaml_means_what_it_means_to_kubectl() {
    let cases = [
        (
            "[y, No, ON, yEs, tRUE, nULL, Null, 'y', !!str y]",
            json!([true, false, true, "yEs", "tRUE", "nULL", null, "y", "y"]),
        ),
        ("[0644, 0o17, 08, 0x1F, -0b11, 1_000, _1, '0X1F']", json!([420, 15, 8, 31, -3, 1000, "_1", "0X1F"])),
        ("[2.0, 1e3, -0.0, .5, 1e21, !!float 1]", json!([2, 1000, 0, 0.5, 1e21, 1])),
        (
            "[é😀, 12e45678, inf, 1:30, 2024-01-02, !!binary aGk=]",
            json!(["é😀", "12e45678", "inf", "1:30", "2024-01-02", "hi"]),
        ),
        (
            "{on: a, 'y': b, 0644: c, 1.10: d, 80: e}",
            json!({"true": "a", "y": "b", "420": "c", "1.1": "d", "80": "e"}),
        ),
        ("[&a oN, *a]", json!(["oN", "oN"])),
        ("{<<: {a: 1}, a: 2}", json!({"a": 2})),
        ("{a: 2, <<: {a: 1}}", json!({"a": 1})),
        ("{<<: [{a: 1}, {a: 2, b: 2}]}", json!({"a": 1, "b": 2})),
        ("{<<: {a: 1}, <<: {a: 2}}", json!({"a": 2})),
        ("|-\n  Note:\u{a0}1", json!("Note:\u{a0}1")),
        ("|\r\r\n  a\r\r\n  b", json!("a\nb\n")),
        ("{'<<': {a: 1}}", json!({"<<": {"a": 1}})),
        ("|\n  no final newline", json!("no final newline\n")),
    ];
    for (yaml, expected) in cases {
        let loaded = load(format!("apiVersion: v1\nkind: X\nmetadata: {{name: a}}\nspec: {yaml}"));
        assert_eq!(loaded[0]["spec"], expected, "{yaml}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nulls_are_stored_as_kubectl_stores_them() {
    let bench = Bench::new().await;
    let manifest = "{apiVersion: v1, kind: ConfigMap, data: {a: null, b: c}, binaryData: null,
        metadata: {name: a, creationTimestamp: null, labels: {a: null, b: c}, annotations: {a: null}}}";
    let desired = ObjectSet::load(manifest).unwrap();
    let apply = bench.apply();
    apply.apply(&desired).await.unwrap();
    let live = bench.get(&config_map("a")).await;
    assert_eq!(live["data"], json!({"b": "c"}));
    assert_eq!(live["metadata"]["labels"].get("a"), None);
    assert_eq!(live["metadata"]["labels"]["b"], "c");
    assert_eq!(live["metadata"]["annotations"]["a"], "");
    bench.assert_settled(&apply, &desired).await;

    bench.edit(&live, json!({"data": {"a": "theirs"}})).await;
    apply.apply(&desired).await.unwrap();
    assert_eq!(bench.get(&live).await["data"], json!({"b": "c"}));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_null_in_an_item_of_a_list_is_absent_whether_the_item_comes_with_a_create_or_an_update() {
    let bench = Bench::new().await;
    let apply = bench.apply();
    for names in [&["a"][..], &["a", "b"]] {
        let limits = json!({"limits": {"cpu": null, "memory": "1Gi"}});
        let containers: Vec<_> =
            names.iter().map(|name| json!({"name": name, "image": "a", "resources": limits})).collect();
        let spec = json!({"containers": containers, "nodeSelector": {"a": null}});
        let template = super::object("v1", "PodTemplate", "a", json!({"template": {"spec": spec}}));
        let desired = ObjectSet::load(template.to_string()).unwrap();
        apply.apply(&desired).await.unwrap();
        let spec = &bench.get(&template).await["template"]["spec"];
        assert_eq!(spec["containers"][names.len() - 1]["resources"], json!({"limits": {"memory": "1Gi"}}));
        assert_eq!(spec.get("nodeSelector"), None);
        bench.assert_settled(&apply, &desired).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secret_with_a_field_of_the_wrong_type_is_refused_by_its_name_alone() {
    let bench = Bench::new().await;
    let secret = |kind: &str| {
        let head = "apiVersion: v1\nkind: Secret\nmetadata: {name: a}\nstringData: {a: hunter2}";
        ObjectSet::load(format!("{head}\ntype: {kind}")).unwrap()
    };
    for _create_then_update in 0..2 {
        let error = bench.apply().apply(&secret("[hunter2]")).await.unwrap_err();
        let debug = format!("{error:?}");
        assert!(error.to_string().contains("field Secret.type"), "{error}");
        assert!(!debug.contains("hunter2") && !debug.contains("aHVudGVyMg"), "{debug}");
        bench.apply().apply(&secret("Opaque")).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_misspelt_field_of_the_metadata_reaches_the_server() {
    let bench = Bench::new().await;
    let desired = ObjectSet::load("{apiVersion: v1, kind: ConfigMap, metadata: {name: a, lables: {a: b}}}");
    let strict =
        super::rest(bench.env.config()).with_field_validation(kube::api::ValidationDirective::Strict);
    let apply = remuda_apply::Apply::new(strict).with_set_id(&bench.namespace).with_dynamic_lookup();
    let error = apply.with_default_namespace(&bench.namespace).apply(&desired.unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("metadata.lables"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_of_the_wrong_type_is_refused_briefly_on_create_and_on_update() {
    let bench = Bench::new().await;
    let deployment = |replicas: &str| {
        let manifest = format!(
            "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: a}}, spec: {{replicas: {replicas},
              selector: {{matchLabels: &labels {{a: b}}}},
              template: {{metadata: {{labels: *labels}}, spec: {{containers: [{{name: a, image: unquoted}}]}}}}}}}}"
        );
        ObjectSet::load(manifest).unwrap()
    };
    for _create_then_update in 0..2 {
        let error = bench.apply().apply(&deployment("'2'")).await.unwrap_err();
        let text = error.to_string();
        assert!(text.len() < 300 && text.contains("spec.replicas of type int32"), "{text}");
        assert!(!format!("{error:?}").contains("unquoted"), "{error:?}");
        bench.apply().apply(&deployment("2.0")).await.unwrap();
    }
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
        ("a: 1\nb: !hunter2\n", 20, "unknown tag"),
        ("a: 1\nb: 'hunter2\u{85}'\n", 20, "line breaks"),
        ("a:\u{a0}hunter2\nb: 1\n", 19, "no-break space"),
        ("a: 1\n# hunter2\u{2028}b: 1\n", 20, "line breaks"),
        ("a: 1\nb: .inf\n", 20, "infinity"),
        ("a: 1\nb: 0X1F\n", 20, "number"),
        ("a: 1\nb: 1_0.5\n", 20, "number"),
        ("a: 1\n~: hunter2\n", 20, "not a string"),
        ("1: a\n'1': hunter2\n", 20, "duplicate"),
        ("a: 1\n<<: hunter2\n", 20, "takes a mapping"),
        ("a:\n  b:\u{a0}hunter2\n", 20, "no-break space"),
        ("a:\n  b:\u{a0}hunter2\n  c: 1\n", 21, "line 20 has a no-break space"),
    ];
    for (fault, line, words) in faults {
        let error = ObjectSet::load(format!("{TWO}---\n{fault}")).unwrap_err();
        assert_eq!((error.document, error.line), (3, line), "{error}");
        assert!(error.problem.contains(words) && !error.problem.contains("hunter2"), "{error}");
    }
    let error = ObjectSet::load([TWO.as_bytes(), b"---\na: 1\nb: caf\xe9\n"].concat()).unwrap_err();
    assert!(error.to_string().starts_with("document 3, line 20: the text is not valid UTF-8"), "{error}");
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
