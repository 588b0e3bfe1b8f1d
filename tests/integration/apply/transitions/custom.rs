//! A custom resource whose schema has defaults at several depths, both kinds of list, a map and a one-of.

use serde_json::{Value, json};

use super::draw::{Draw, join};

pub const GROUP: &str = "transitions.example.com";

pub fn schema() -> Value {
    let text = json!({"type": "string"});
    let text_or = |default: &str| json!({"type": "string", "default": default});
    let number_or = |default: u32| json!({"type": "integer", "default": default});
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let retry =
        object(json!({"attempts": number_or(3), "backoff": object(json!({"seconds": number_or(1)}))}));
    let listener = object(json!({"name": text, "port": number_or(80), "retry": retry}));
    let source = object(json!({
        "git": object(json!({"url": text, "branch": text_or("main")})),
        "image": object(json!({"name": text, "pull": text_or("Always")})),
        "inline": text,
    }));
    let one_of = json!([{"required": ["git"]}, {"required": ["image"]}, {"required": ["inline"]}]);
    object(json!({
        "mode": text_or("Auto"),
        "size": {"type": "integer"},
        "note": text,
        "retry": retry,
        "logging": join([object(json!({"level": text_or("info"), "file": text})), json!({"default": {}})]),
        "tls": join([object(json!({"issuer": text, "secret": text})), json!({"default": {"issuer": "own"}})]),
        "listeners": {
            "type": "array", "items": join([listener, json!({"required": ["name"]})]),
            "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"],
        },
        "rules": {
            "type": "array", "items": object(json!({"path": text, "action": text_or("Allow")})),
            "x-kubernetes-list-type": "atomic",
        },
        "tags": {"type": "array", "items": text, "x-kubernetes-list-type": "set", "default": ["plain"]},
        "pools": {"type": "object", "additionalProperties": object(json!({"weight": number_or(1), "zone": text}))},
        "source": join([source, json!({"oneOf": one_of})]),
        "values": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
    }))
}

pub fn gadget(draw: Draw) -> Value {
    let pool = |draw: Draw| draw.fields(json!({"weight": [0, 1, 5], "zone": ["a", "b"]}));
    let parts = json!({
        "retry": draw.optional("retry", retry),
        "logging": draw.optional("logging", |draw| draw.fields(json!({"level": ["info", "debug"], "file": ["a"]}))),
        "tls": draw.optional("tls", |draw| draw.fields(json!({"issuer": ["own", "other"], "secret": ["a"]}))),
        "listeners": draw.list("listeners", &["a", "b", "c"], |draw, name| {
            json!({"name": name, "port": draw.maybe("port", json!([80, 443])), "retry": draw.optional("retry", retry)})
        }),
        "rules": draw.list("rules", &["/a", "/b"], |draw, path| {
            json!({"path": path, "action": draw.maybe("action", json!(["Allow", "Deny"]))})
        }),
        "pools": draw.optional("pools", |draw| json!({"a": draw.optional("a", pool), "b": draw.optional("b", pool)})),
        "source": draw.optional("source", |draw| draw.one_of(json!({
            "git": {"url": "a", "branch": draw.maybe("branch", json!(["main", "next"]))},
            "image": {"name": "a", "pull": draw.maybe("pull", json!(["Always", "Never"]))},
            "inline": "a",
        }))),
        "values": draw.optional("values", |draw| {
            draw.fields(json!({"a": [1, "1", {"b": 1}, {"c": {"d": 1}}, [1]], "e": [true, false]}))
        }),
    });
    let plain = json!({"mode": ["Auto", "Manual", ""], "size": [0, 1], "tags": [[], ["a"], ["b", "a"]]});
    join([parts, draw.fields(plain)])
}

fn retry(draw: Draw) -> Value {
    draw.fields(json!({"attempts": [0, 3, 5], "backoff": [{}, {"seconds": 1}, {"seconds": 9}]}))
}
