//! Prints a model as Rust source. Text from a CRD appears only in doc comments and in escaped string literals.

use std::collections::HashSet;

use crate::{
    comment::doc_lines,
    input::Kind,
    kubernetes::MODULES,
    model::{Field, Model, Shape, Struct, Type},
    names::{TypeNames, field_names, serde_camel_case, snake_case, variant_names},
    output::MARK,
};

/// The output is formatted here, and rustfmt is told to leave it, so that it depends on no version or setting of rustfmt.
const ATTRIBUTES: &str = "#![cfg_attr(rustfmt, rustfmt::skip)]
#![allow(dead_code, missing_docs, unused_imports)]
#![allow(clippy::doc_lazy_continuation, clippy::enum_variant_names, clippy::type_complexity)]
#![allow(clippy::upper_case_acronyms, clippy::wrong_self_convention)]";

/// The imports that a file has if it uses their names.
const IMPORTS: [(&str, &str); 6] = [
    ("BTreeMap", "std::collections::BTreeMap"),
    ("ByteString", "k8s_openapi::ByteString"),
    ("DateTime", "remuda_generic::custom::DateTime"),
    ("IntOrString", "k8s_openapi::apimachinery::pkg::util::intstr::IntOrString"),
    ("Quantity", "k8s_openapi::apimachinery::pkg::api::resource::Quantity"),
    ("Value", "serde_json::Value"),
];

const PRELUDE: &str = "/// What nearly every controller uses.
pub mod prelude {
    pub use remuda_generic::prelude::*;

    pub use super::Interface as _;
}";

/// The fields of a condition that `condition_shape!` knows, in JSON and in Rust, and the types that each may have. Any
/// enum of strings will do for a `String`.
const CONDITION_ROLES: [(&str, &str, &[&str]); 7] = [
    ("type", "type_", &["String"]),
    ("status", "status", &["String"]),
    ("reason", "reason", &["String"]),
    ("message", "message", &["String"]),
    ("lastTransitionTime", "last_transition_time", &["DateTime", "String"]),
    ("lastUpdateTime", "last_update_time", &["DateTime", "String"]),
    ("observedGeneration", "observed_generation", &["i64"]),
];

/// A whole file. With several models, each gets a module of its own in it.
pub(crate) fn file(models: &[Model<'_>]) -> String {
    let summary = |model: &Model<'_>| {
        format!("Types and controllers for the API group `{}`. Start with `new`.", model.group.api_version())
    };
    let module = |model: &Model<'_>| {
        let (name, items) = (snake_case(&model.group.crate_name()), Printer::new(model).items());
        format!("/// {}\npub mod {name} {}", summary(model), braced(&items))
    };
    let (summary, items) = match models {
        [only] => (summary(only), Printer::new(only).items()),
        _ => (
            "A module for each API group.".to_owned(),
            models.iter().map(module).collect::<Vec<_>>().join("\n\n"),
        ),
    };
    format!("// {MARK}\n\n//! {summary}\n\n{ATTRIBUTES}\n\n{items}\n")
}

struct Printer<'a> {
    model: &'a Model<'a>,
    names: TypeNames,
}

impl<'a> Printer<'a> {
    fn new(model: &'a Model<'a>) -> Self {
        Self { model, names: TypeNames::of(model) }
    }

    fn items(&self) -> String {
        let kinds = || self.model.group.kinds.iter().zip(&self.model.kinds).zip(&self.names.kinds);
        let entries = kinds().map(|((_, root), name)| match field(root, "status") {
            Some(status) => {
                format!("{}: {name} {{ status: {} }},", snake_case(name), self.type_(&status.type_))
            }
            None => format!("{}: {name},", snake_case(name)),
        });
        let mut items = vec![format!("remuda_generic::api_group! {}", block(entries)), PRELUDE.to_owned()];
        items.extend(kinds().map(|((kind, root), name)| self.kind(kind, root, name)));
        let mut declarations: Vec<_> = self.names.declarations.iter().zip(&self.model.declarations).collect();
        declarations.sort_by_key(|(name, _)| *name);
        items.extend(declarations.iter().map(|(name, declared)| self.declaration(name, &declared.shape)));
        items.extend(self.conditions());
        let items = items.join("\n\n");
        format!("{}\n\n{items}", imports(&items))
    }

    fn kind(&self, kind: &Kind, root: &Struct, name: &str) -> String {
        let mut fields = vec!["pub metadata: metav1::ObjectMeta,".to_owned()];
        fields.extend(self.fields(root, Some(kind)));
        let scope = if kind.is_namespaced { "NamespaceResourceScope" } else { "ClusterResourceScope" };
        let facts = [
            format!("group: {:?},", self.model.group.name),
            format!("version: {:?},", self.model.group.version),
            format!("kind: {:?},", kind.name),
            format!("plural: {:?},", kind.plural),
            format!("scope: k8s_openapi::{scope},"),
        ];
        let caution = if kind.is_served { "" } else { "\n\nThe CRD does not serve this version." };
        let mut lines = comment(&(kind.schema.description.clone().unwrap_or_default() + caution));
        lines.push(struct_(name, ", remote = \"Self\"", fields));
        lines.push(format!("\nremuda_generic::custom_resource!({name} {});", block(facts)));
        if let Some(path) = &kind.scaled_field {
            lines.push(String::new());
            lines.extend(comment(&format!("`set_replicas` sets the field `{path}`.")));
            lines.push(format!("impl remuda_generic::Scalable for {name} {{}}"));
        }
        lines.join("\n")
    }

    fn declaration(&self, name: &str, shape: &Shape) -> String {
        match shape {
            Shape::Enum(values) => {
                let variants = variant_names(values).into_iter().zip(values);
                let variants = variants.map(|(variant, value)| format!("{variant} = {value:?},"));
                format!("remuda_generic::string_enum!({name} {});", block(variants))
            }
            Shape::Struct(declared) => {
                let own = struct_(name, "", self.fields(declared, None));
                let Some(known) = &declared.replacement else { return own };
                let (path, since) = (&known.path, known.since);
                format!(
                    "// Before Kubernetes 1.{since}, {path} lacks some of these fields.\n\
                     k8s_openapi::k8s_if_ge_1_{since}! {}\nk8s_openapi::k8s_if_le_1_{}! {}",
                    braced(&format!("pub type {name} = {path};")),
                    since - 1,
                    braced(&own)
                )
            }
        }
    }

    /// The lines of a struct's fields. `kind` is set for the struct of a whole object.
    fn fields(&self, declared: &Struct, kind: Option<&Kind>) -> Vec<String> {
        let mut lines = Vec::new();
        for (field, name) in declared.fields.iter().zip(rust_field_names(declared, kind.is_some())) {
            let (mut options, mut type_) = (Vec::new(), self.type_(&field.type_));
            options
                .extend((serde_camel_case(&name) != field.key).then(|| format!("rename = {:?}", field.key)));
            if field.is_optional {
                options.push("skip_serializing_if = \"Option::is_none\"".to_owned());
                if matches!(field.type_, Type::Nullable(_)) || type_ == "Value" {
                    options.push("deserialize_with = \"remuda_generic::custom::keep_null\"".to_owned());
                }
                type_ = format!("Option<{type_}>");
            }
            lines.extend(comment(&field.description));
            lines.extend((!options.is_empty()).then(|| format!("#[serde({})]", options.join(", "))));
            lines.push(format!("pub {name}: {type_},"));
        }
        if declared.keeps_other_fields {
            let filter =
                kind.map_or("", |_| ", deserialize_with = \"remuda_generic::custom::without_type_meta\"");
            lines.push("/// The fields that the schema allows and does not name.".to_owned());
            lines.push(format!("#[serde(flatten{filter})]"));
            lines.push("pub other_fields: BTreeMap<String, Value>,".to_owned());
        }
        lines
    }

    fn type_(&self, type_: &Type) -> String {
        match type_ {
            Type::Existing(name) => name.clone(),
            Type::Declared(index) => self.names.declarations[*index].clone(),
            Type::List(item) => format!("Vec<{}>", self.type_(item)),
            Type::Map(value) => format!("BTreeMap<String, {}>", self.type_(value)),
            Type::Nullable(value) => format!("Option<{}>", self.type_(value)),
        }
    }

    fn shape(&self, type_: &Type) -> Option<&'a Shape> {
        if let Type::Declared(index) = type_ { Some(&self.model.declarations[*index].shape) } else { None }
    }

    /// The macro calls that let a `Cond` read and set the conditions in each kind's status.
    fn conditions(&self) -> Vec<String> {
        let mut calls = Vec::new();
        for status in self.model.kinds.iter().filter_map(|root| field(root, "status")) {
            let Some(Shape::Struct(declared)) = self.shape(&status.type_) else { continue };
            let Some(Type::List(item)) = field(declared, "conditions").map(|list| without_null(&list.type_))
            else {
                continue;
            };
            let condition = self.type_(item);
            if condition != "metav1::Condition" {
                let Some(call) = self.condition_shape(item) else { continue };
                calls.extend((!calls.contains(&call)).then_some(call));
            }
            let status = self.type_(&status.type_);
            calls.push(format!(
                "remuda_generic::condition::has_conditions!({status} {{ conditions: {condition} }});"
            ));
        }
        calls
    }

    /// The call of `condition_shape!` for a struct. `None` unless it has a `type` and a `status` that are text.
    fn condition_shape(&self, condition: &Type) -> Option<String> {
        let Some(Shape::Struct(declared @ Struct { replacement: None, .. })) = self.shape(condition) else {
            return None;
        };
        let has_role = |key: &str, types: &[&str]| {
            field(declared, key).is_some_and(|field| match without_null(&field.type_) {
                // `condition_shape!` takes no `Option<Option<i64>>`.
                Type::Existing(name) if name == "i64" && matches!(field.type_, Type::Nullable(_)) => false,
                Type::Existing(name) => types.contains(&&**name),
                other => matches!(self.shape(other), Some(Shape::Enum(_))) && types == ["String"],
            })
        };
        let roles = CONDITION_ROLES.iter().filter(|(key, _, types)| has_role(key, types));
        let roles: Vec<_> = roles.map(|(_, role, _)| format!("{role},")).collect();
        // The API server refuses an empty time, so one that is required and that no `Cond` sets gets a valid one.
        let times = declared.fields.iter().zip(rust_field_names(declared, false)).filter(|(field, _)| {
            let is_time = !field.is_optional && field.type_ == Type::Existing("DateTime".to_owned());
            is_time && field.key != "lastTransitionTime"
        });
        let times: String = times
            .map(|(_, name)| format!("{name}: generic::condition::Timestamp::UNIX_EPOCH.into(), "))
            .collect();
        let name = self.type_(condition);
        let blank =
            if times.is_empty() { times } else { format!(", {name} {{ {times}..Default::default() }}") };
        let is_condition = roles.starts_with(&["type_,".to_owned(), "status,".to_owned()]);
        is_condition
            .then(|| format!("remuda_generic::condition::condition_shape!({name} {}{blank});", block(roles)))
    }
}

fn field<'a>(declared: &'a Struct, key: &str) -> Option<&'a Field> {
    declared.fields.iter().find(|field| field.key == key)
}

fn without_null(type_: &Type) -> &Type {
    if let Type::Nullable(value) = type_ { value } else { type_ }
}

fn rust_field_names(declared: &Struct, is_kind: bool) -> Vec<String> {
    let reserved = [declared.keeps_other_fields.then_some("other_fields"), is_kind.then_some("metadata")];
    field_names(
        &declared.fields.iter().map(|field| &*field.key).collect::<Vec<_>>(),
        reserved.into_iter().flatten(),
    )
}

/// A field that is missing decodes as its default, since the object may have been stored under an older CRD.
fn struct_(name: &str, more_options: &str, fields: Vec<String>) -> String {
    format!(
        "#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]\n\
         #[serde(default, rename_all = \"camelCase\"{more_options})]\npub struct {name} {}",
        block(fields)
    )
}

fn imports(items: &str) -> String {
    let code = items.lines().filter(|line| !line.trim_start().starts_with("//"));
    let words: HashSet<_> = code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric())).collect();
    let types =
        IMPORTS.iter().filter(|(name, _)| words.contains(name)).map(|(_, path)| format!("use {path};"));
    let modules = MODULES.iter().filter(|(name, _)| words.contains(name));
    let mut lines: Vec<_> =
        types.chain(modules.map(|(name, path)| format!("use k8s_openapi::{path} as {name};"))).collect();
    lines.extend([
        "pub use remuda_generic as generic;".to_owned(),
        "use serde::{Deserialize, Serialize};".to_owned(),
    ]);
    lines.sort_by(|one, other| one.trim_start_matches("pub ").cmp(other.trim_start_matches("pub ")));
    lines.join("\n")
}

fn comment(description: &str) -> Vec<String> {
    doc_lines(description).iter().map(|line| format!("/// {line}").trim_end().to_owned()).collect()
}

fn block(lines: impl IntoIterator<Item = String>) -> String {
    braced(&lines.into_iter().collect::<Vec<_>>().join("\n"))
}

fn braced(text: &str) -> String {
    let indented =
        text.lines().map(|line| if line.is_empty() { "\n".to_owned() } else { format!("    {line}\n") });
    format!("{{\n{}}}", indented.collect::<String>())
}
